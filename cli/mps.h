/* An MPS server for one launch, with pipe and log folders of its own.
 *
 * NVIDIA's control daemon detaches itself, and would outlive a launch that was killed. So a second
 * process, the MPS supervisor, starts it, and stops it once the launch has closed their socket.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct mps {
    pid_t pid; /* the MPS supervisor's; 0 for none */
    int socket;
};

/* Also sets the environment, so that the processes started from now on are the server's clients. */
int mps_start(struct mps *mps);
/* Waits until the server has gone. Logs that are kept are named on standard error. */
void mps_stop(struct mps *mps, bool keeps_logs);

/* Another process, as /proc shows it. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* These travel between daemons. /proc does not show the last two. */
enum process_state {
    PROCESS_UNKNOWN,
    PROCESS_COMPUTING,
    PROCESS_STOPPED,
    PROCESS_GONE,
    PROCESS_SLEEPING,
    PROCESS_ON_DISK,
    PROCESS_ON_GPU,
    PROCESS_IN_COLLECTIVE,
    PROCESS_STATE_COUNT
};

struct process {
    pid_t pid; /* 0 if it is in a PID namespace that this process cannot see into */
    enum process_state state;
    char name[16];
};

/* Reads its name and its main thread's state anew. */
void process_look(struct process *process);
enum process_state process_state_of_own_thread(pid_t thread);
/* What waitpid would say of a process that has just ended, or -1 where the kernel does not tell
 * this user. `pidfd` may be -1. */
int process_wait_status(pid_t pid, int pidfd);
const char *process_state_name(unsigned state);
/* The same, with "running" for every state in which it is known to be live. */
const char *process_coarse_state_name(unsigned state);

/* Whether the state is that of a process which can run. */
static inline bool process_is_live(unsigned state) {
    return state != PROCESS_STOPPED && state != PROCESS_GONE;
}

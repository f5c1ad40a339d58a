/* Starts a job's ranks, and supervises them until all have ended. */
#pragma once

#include <stdbool.h>

#include "base/clock.h"

#define DEFAULT_GRACE_NS (5 * NS_PER_S)

struct launch {
    const char *name; /* the prefix of the supervisor's own messages */
    char **command;
    int64_t ranks;
    int64_t local_nodes; /* 0: the ranks use this machine's one daemon */
    uint32_t max_restarts;
    uint64_t grace_ns;
    bool keeps_going, tags_output;
    bool has_mps; /* its GPU worker is a client only if the launch starts the daemon */
};

/* Returns the exit status. */
int supervisor_run(const struct launch *launch);

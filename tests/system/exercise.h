/* Runs one collective on one rank and compares the outcome with the reference. */
#pragma once

#include "tests/system/harness.h"

enum collective_kind {
    ALLREDUCE,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST, /* from here on they do not reduce */
    ALLGATHER,
    ALLTOALL,
    GATHER,
    SCATTER,
    COLLECTIVE_KINDS
};

enum mix { ALL_DAEMON, ALL_ORDINARY, ALL_NON_BLOCKING, MIXED, MIXES };

/* What all ranks agree on. With MIXED, each draws its own memory, placement and manner. */
struct exercise {
    enum collective_kind kind;
    gradbus_dtype dtype;
    gradbus_op op;
    size_t count;
    bool is_in_place;
    enum mix mix;
    uint32_t channel;
    uint64_t seed;
};

/* A rank's memory for exercises. */
struct gym {
    gradbus_group *group;
    char *daemon_memory, *ordinary_memory;
    size_t half_bytes;
};

/* `bytes` is the most that either buffer of an exercise takes. */
struct gym gym_open(gradbus_client *client, gradbus_group *group, size_t bytes);
void gym_close(gradbus_client *client, struct gym *gym);
void gym_run(const struct gym *gym, const struct exercise *exercise);
/* Any kind, type and operator, with up to `bytes` in each cell. */
struct exercise exercise_draw(uint64_t seed, size_t bytes);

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

/* What all ranks agree on. With MIXED, each draws its own memory, placement and way to call. */
struct test_case {
    enum collective_kind kind;
    gradbus_dtype dtype;
    gradbus_op op;
    size_t count;
    bool is_in_place;
    enum mix mix;
    uint32_t channel;
    uint64_t seed;
    bool is_weighted; /* if it is a sum */
};

enum { GUARD_BYTES = 64 };

/* One rank's call. Its buffers lie in the two areas, which have guard bytes on both sides. */
struct attempt {
    const struct test_case *test_case;
    size_t rank, ranks, root;
    char *areas[2];
    size_t area_bytes;
    char *send, *recv;
    size_t send_count, recv_count; /* 0 where the rank has no such buffer */
    const struct checker *checker;
};

int attempt_submit(gradbus_group *group, const struct attempt *attempt, const gradbus_call *call);

struct checker;
typedef void checker_perform_fn(const struct checker *checker, const struct attempt *attempt,
                                uint64_t *rng);

/* A rank's memory for test cases. */
struct checker {
    gradbus_group *group;
    checker_perform_fn *perform;
    char *daemon_memory, *ordinary_memory;
    size_t half_bytes;
    const uint32_t *nodes; /* by rank, as reference_reduce_across takes them; NULL on one node */
    bool is_wide;
    bool rounds_like_nccl; /* so integers stand in where the order of operands would show */
};

/* `bytes` is the most that either buffer of a test case takes. */
struct checker checker_open(gradbus_client *client, gradbus_group *group, size_t bytes);
void checker_close(gradbus_client *client, struct checker *checker);
void checker_run(const struct checker *checker, const struct test_case *test_case);
/* Every kind, type and operator once, each with a drawn size, mix and placement. */
void checker_run_every_kind(const struct checker *checker, size_t most_bytes);
/* The mean of each integer type by each collective that reduces, with `bytes` in each cell. */
void checker_run_integer_means(const struct checker *checker, size_t bytes);
/* Any kind, type and operator, with up to `bytes` in each cell. */
struct test_case test_case_draw(uint64_t seed, size_t bytes);

/* What `gradbus bench` has been asked to measure, and what it found. */
#pragma once

#include <stdbool.h>

#include "collective/shape.h"

enum { NO_GPU = -1, EVERY_GPU = -2 };
/* The test patterns do not fit in the 8-bit floats. */
enum { BENCH_DTYPES = GRADBUS_U64 + 1 };

struct bench {
    enum kind kind;
    uint64_t min_bytes, max_bytes, step_bytes;
    uint32_t dtypes, ops;       /* bit sets */
    int64_t iterations, warmup; /* -1: chosen by size */
    int64_t step_factor, root, checks;
    int64_t device; /* an ordinal, NO_GPU or EVERY_GPU */
    bool uses_ordinary_memory, skips_pinning, prints_json, keeps_gpu_busy, uses_nccl;
    bool uses_graph, compares_engines;
};

/* The GPUs that a run is on. */
struct gpus_in_use {
    uint32_t gpus;      /* 0 for a run on the host */
    char gpu_name[128]; /* of this rank's GPU */
    char engine[16];    /* empty for plain NCCL */
    int nccl_version;
};

enum placement { OUT_OF_PLACE, IN_PLACE, PLACEMENT_COUNT };

struct row {
    struct descriptor call;
    uint64_t bytes; /* the larger of a rank's two buffers */
    double time_us[PLACEMENT_COUNT];
    uint64_t wrong[PLACEMENT_COUNT];
    double copy_time_us; /* to copy `bytes` within a GPU; 0 if that was not timed */
};

static inline int64_t bench_warmup(const struct bench *bench, int64_t iterations) {
    return bench->warmup < 0 ? (iterations + 3) / 4 : bench->warmup;
}

/* NCCL does not define the result of an alltoall in place. */
static inline bool bench_checks(const struct bench *bench, enum placement placement) {
    return bench->checks &&
           !(bench->uses_nccl && bench->kind == KIND_ALLTOALL && placement == IN_PLACE);
}

struct report;

/* Runs in each rank, on a new group of that name (NULL: the default). Rank 0 begins the report and
 * adds its rows. Returns a failure if the engine cannot start; any other ends the process. */
int bench_measure(const struct bench *bench, const char *group_name, struct report *report);
/* Runs in each rank: measures every GPU engine and plain NCCL. Returns the exit status. */
int bench_compare_engines(const struct bench *bench);

/* What `gradbus bench` has been asked to measure, and what it found. */
#pragma once

#include <stdbool.h>

#include "collective/shape.h"

struct bench {
    enum kind kind;
    uint64_t min_bytes, max_bytes, step_bytes, step_factor;
    uint32_t dtypes, ops;       /* bit sets */
    int64_t iterations, warmup; /* -1: chosen by size */
    int root;
    bool checks, uses_ordinary_memory, pins, prints_json;
};

/* One collective call, as each rank makes it. */
struct trial {
    struct descriptor call;
    uint32_t rank, ranks;
    char *send, *recv;
};

enum placement { OUT_OF_PLACE, IN_PLACE, PLACEMENT_COUNT };

struct row {
    struct descriptor call;
    uint64_t bytes; /* the larger of a rank's two buffers */
    double time_us[PLACEMENT_COUNT];
    uint64_t wrong[PLACEMENT_COUNT];
};

/* Runs in each rank. Returns the exit status. */
int bench_measure(const struct bench *bench);

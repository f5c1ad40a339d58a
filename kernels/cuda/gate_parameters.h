/* What the kernels that run on a rank's own stream share with the library. gate.cuh has the
 * protocol. Both C and CUDA include this. */
#pragma once

#include <stdint.h>

enum {
    GATE_MOST_RANKS = 16,
    GATE_MOST_BLOCKS = 32,
    GATE_BLOCK_THREADS = 512,
    /* A rank's scratch is a struct gate_page of this size, and then two halves for each block. */
    GATE_PAGE_BYTES = 64 << 10,
};

/* The offsets in a struct signal_slot, which has atomic types and so cannot be used here. */
enum {
    GATE_SLOT_READY = 0,
    GATE_SLOT_DONE = 4,
    GATE_SLOT_CANCELLED = 8,
    GATE_SLOT_SITE = 12,
    GATE_SLOT_PASSED = 16,
    GATE_SLOT_OVERLAP = 24,
    GATE_SLOT_AGREED = 28,
    GATE_SLOT_KEYS = 32,
    GATE_SLOT_ABORTS = 48,
    GATE_SLOT_CLOCK = 52,
    GATE_SLOT_LEASE_END = 56,
    GATE_SLOT_BYTES = 64,
    GATE_SLOTS = 1024,
};

/* The gate's clock is the GPU's nanoseconds, shifted by this and cut to 32 bits. */
enum { GATE_CLOCK_SHIFT = 20 };

/* An operation's ticks, above its base. `done` and `cancelled` take only the first. */
enum { GATE_TICK_ARRIVED = 1, GATE_TICK_LEFT = 2 };

/* What one rank's block tells the same block of another rank. */
struct gate_flag {
    uint64_t key; /* releases the rest */
    uint64_t weight;
    char *send, *recv; /* as the reader maps them, or NULL for data that is in scratch */
};

struct gate_lane {
    struct gate_flag flags[2][GATE_MOST_RANKS]; /* by the parity of `exchanges`, and the writer */
    /* Only the owner uses the rest. */
    uint64_t exchanges; /* that have succeeded */
    uint64_t is_broken; /* one was given up after the group had failed */
    uint64_t padding[14];
};

struct gate_page {
    struct gate_lane lanes[GATE_MOST_BLOCKS]; /* by block */
    uint64_t replays;                         /* that have ended */
    uint32_t replaying_site, has_overlapped;
    uint32_t blocks_ended, has_given_up; /* in the running kernel */
    /* For the check before first use: each rank reads `pattern`, adds its own, and writes back. */
    uint32_t pattern, sums[GATE_MOST_RANKS];
};

struct gate_parameters {
    char *scratch[GATE_MOST_RANKS]; /* every rank's, as this one maps it */
    char *slots;                    /* this rank's signal slots, in host memory */
    char *failed_by;                /* the group page's word, in host memory */
    uint64_t half_bytes;
    uint32_t rank, ranks;
    /* Around NCCL, which needs no other rank's scratch, so that `rank` is 0. */
    char *node_slots; /* those of all local ranks */
    uint32_t local_rank, local_ranks, spans_nodes;

    uint64_t key; /* a hash of all that the ranks must agree on, and of the call's position */
    /* From 1, if the call was captured in a graph. The next three are then counted on the GPU. */
    uint32_t site;
    uint32_t slot, base;
    uint64_t number;
    uint32_t holds_stream; /* it is the program's; others wait for the channel's own by `done` */

    /* A buffer is one cell, or one for each rank. A block takes `lane_bytes` of each, in rounds of
     * `span_bytes`. */
    uint64_t cell_bytes, lane_bytes, span_bytes;
    char *send, *recv; /* NULL if the rank has no such side */
    char *send_for[GATE_MOST_RANKS], *recv_for[GATE_MOST_RANKS]; /* for each reader's flag */
    uint32_t senders;                                            /* a set of ranks */
    uint8_t send_has_cells, recv_has_cells;
    uint8_t has_two_phases; /* each rank makes one slice of the result, and then fetches the rest */
    uint8_t reduces;

    uint32_t reduction; /* its place in CUDA_SAME_TYPE_REDUCTIONS */
    uint32_t element_bytes;
    uint64_t weight;
    uint32_t multiplies; /* as in struct cuda_parameters */
    float factor_f32;
    double factor_f64;
};

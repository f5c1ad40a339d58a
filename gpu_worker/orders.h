/* The messages between the daemon and a job's GPU worker, which are the same program.
 *
 * The daemon sends one order at a time, and the worker answers each with a report.
 */
#pragma once

#include "collective/placement.h"
#include "kernels/weighted_sum.h"
#include "proto/wire.h"

#define WORKER_FLAG "--gpu-worker"

enum { WORKER_SOCKET_FD = 3, WORKER_DOORBELL_FD = 4 };

enum order_type {
    /* Zeroes a range of a block. If the block is new, the report has its share and any
     * descriptor. */
    ORDER_ALLOCATE,
    ORDER_ADOPT, /* comes with the descriptor of a block that an earlier worker made */
    ORDER_DROP,
    /* Opens a channel, which the worker closes once the group fails. Comes with the group page, the
     * rings, the signals and the doorbell. */
    ORDER_ATTACH,
    ORDER_WAKE, /* only makes the worker check the group pages again */
    ORDER_WEIGHTED_SUM,
    ORDER_COPY, /* from the first source; comes with the segment of a side that is on the host */
};

#define NO_PLACE UINT64_MAX

struct order_source {
    uint64_t place;
    double weight;
    bool is_wide;
};

struct order_message {
    enum order_type type;
    struct {
        uint32_t number;
        bool may_create, wants_ipc;
        struct gpu_id gpu;
        uint64_t bytes;
        uint64_t zero_offset, zero_bytes;
    } block;
    union {
        struct {
            uint64_t serial, slot_bytes;
            uint32_t index, ranks;
            char group[NAME_BYTES];
            /* The rest is set only if the group spans nodes. */
            uint64_t group_id;
            uint32_t options;
            bool avoids_nccl;
            struct placement placement;
        } channel;
        struct {
            struct weighted_sum shape; /* without its pointers */
            uint64_t to, copy_bytes;
            struct order_source sources[WEIGHTED_SUM_MOST_SOURCES];
        } weighted_sum;
    };
};

struct report {
    enum {
        REPORT_ANSWER,
        REPORT_CHANNEL_FAILED, /* the daemon is to fail the channel's group */
        REPORT_FINAL_ERROR,
    } type;
    int32_t status;
    uint64_t channel_serial;
    bool is_flawed;         /* a weighted sum was not finite */
    struct gpu_share share; /* of 0 bytes if no block was made */
    char text[ERROR_TEXT_BYTES];
};

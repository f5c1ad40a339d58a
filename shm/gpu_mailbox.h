/* How the GPU workers of a group that spans nodes talk to each other, on one channel.
 *
 * A worker has no network of its own but NCCL. So it posts a notice, its daemon's proxy exchanges
 * that with the other nodes' proxies, and it reads everyone's. In memory, the mailbox follows the
 * channel's signal page. Where NCCL may not be used, a notice may come with a parcel of data for
 * each node, and those follow the mailbox. */
#pragma once

#include "shm/signals.h"

enum { MAX_GPU_NODES = 128, MAX_RAILS = 8, RAIL_ID_BYTES = 128 };

struct notice {
    uint64_t words[2];
    char rail_ids[MAX_RAILS][RAIL_ID_BYTES];
};

/* Bytes of scratch that a thread or process needs in all, and that the daemon's loop has charged to
 * the job. Both only grow. Scratch is allocated once it has been charged. */
struct scratch_budget {
    _Atomic uint64_t wanted, charged;
};

/* Returns whether that much has been charged, and otherwise asks for it. */
static inline bool scratch_budget_covers(struct scratch_budget *budget, uint64_t bytes) {
    if (bytes <= atomic_load_explicit(&budget->charged, memory_order_relaxed))
        return true;
    atomic_store_explicit(&budget->wanted, bytes, memory_order_relaxed);
    return false;
}

struct gpu_mailbox {
    _Atomic uint64_t asked;    /* how many notices the worker has posted; releases `own` */
    _Atomic uint64_t answered; /* how many the proxy has exchanged; releases `all` */
    /* The worker's last operation plus 1, stored before its commit and after it. */
    _Atomic uint64_t finished_until, ended_until;
    _Atomic uint32_t is_closed;    /* no other node needs anything of this one any more */
    struct scratch_budget scratch; /* the worker's, on all GPUs */
    uint32_t own_bytes;
    struct notice own;
    struct notice all[]; /* by node */
};

enum parcel_direction { PARCEL_OUT, PARCEL_IN, PARCEL_DIRECTIONS };
enum { PARCEL_AREA_BYTES = 1 << 20 };

struct parcels {
    _Atomic uint64_t bytes[PARCEL_DIRECTIONS][MAX_GPU_NODES]; /* the worker sets both, or 0 */
    char data[PARCEL_DIRECTIONS][PARCEL_AREA_BYTES];
};

static inline size_t gpu_mailbox_bytes(uint32_t nodes, bool has_parcels) {
    return sizeof(struct gpu_mailbox) + nodes * sizeof(struct notice) +
           (has_parcels ? sizeof(struct parcels) : 0);
}

static inline struct parcels *parcels_of(struct gpu_mailbox *mailbox, uint32_t nodes) {
    return (struct parcels *)&mailbox->all[nodes];
}

static inline uint64_t parcel_capacity(uint32_t nodes) {
    return PARCEL_AREA_BYTES / nodes / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
}

static inline char *parcel_data(struct parcels *parcels, uint32_t nodes,
                                enum parcel_direction direction, uint32_t node) {
    return parcels->data[direction] + node * parcel_capacity(nodes);
}

static inline struct gpu_mailbox *gpu_mailbox_of(struct signal_page *page, uint32_t local_ranks) {
    return (struct gpu_mailbox *)((char *)page + signals_bytes(local_ranks));
}

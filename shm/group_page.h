/* A group's shared page: who its ranks are, and whether it has failed.
 *
 * It has an entry for each rank on this node, whose index is the local rank. On one node, that is
 * the rank itself. In a group that spans nodes, blame goes by rank and not by local rank, and the
 * entries are followed by every rank's parent rank.
 *
 * Any rank, or the daemon, may fail the group, and needs nobody's help to do it. Each has a record
 * of its own to fill in, and one compare-and-swap then names the record that counts. So a writer
 * that dies half-way leaves nothing half-written in view. */
#pragma once

#include <stdatomic.h>

#include "base/rank_set.h"
#include "proto/wire.h"
#include "shm/gpu_engine.h"

struct failure {
    int32_t status;
    struct rank_set blamed; /* ranks that a shrink does not wait for */
    char text[ERROR_TEXT_BYTES];
};

/* Completes "rank 2 (pid 8113) ..." for a rank that has left in the normal way. */
#define FATE_LEFT "left the group"

struct local_rank_entry {
    int32_t pid, parent_rank;
    _Atomic uint32_t gone; /* it has left or died, and runs no more tasks */
    struct failure failure;
};

/* How the job fits the CPUs that it may use. */
struct crowding {
    uint32_t ranks;
    uint32_t cpus;      /* in the ranks' affinity masks, taken together */
    uint32_t cpu_quota; /* the most that any rank's cgroup allows */
};

#define LEASES_CLOSED (UINT64_C(1) << 63)

struct group_page_layout {
    _Atomic uint32_t failed_by; /* 0, or 1 + the local rank whose record counts */
    struct crowding crowding;
    _Atomic uint32_t
        gpu_has_failed; /* set by the daemon once the worker is dead; releases the next */
    char gpu_failure[105];
    _Atomic uint8_t has_failed_everywhere;         /* every other node has said so */
    _Atomic uint8_t gpu_engine, gpu_engine_reason; /* the latest choice, for the monitor */
    /* See libclient/gpu/nccl_lease.h. The first two are numbers of this node's requests. */
    _Alignas(128) _Atomic uint32_t lease_requested;
    _Atomic uint32_t lease_granted;
    _Atomic uint64_t
        leases_given; /* a count, to which a rank adds LEASES_CLOSED before it aborts */
    _Alignas(128) struct local_rank_entry local_ranks[]; /* one per rank, then the daemon's */
};

_Static_assert(sizeof(struct group_page_layout) == 256, "a new layout needs a new WIRE_VERSION");

/* Transfers run in a group of their two ranks, or of one that sends to itself. Its channel 2c + s
 * carries what its rank s sends on the parent's channel c. */
struct pair {
    bool is_one;
    uint32_t ranks[2]; /* in the parent, the lower first */
};

static inline struct pair pair_of(uint32_t a, uint32_t b) {
    return (struct pair){true, {MIN(a, b), MAX(a, b)}};
}

/* A process's own view. Nothing in it is read back from shared memory. */
struct group_page {
    struct group_page_layout *shared;
    uint32_t size;
    char name[NAME_BYTES];
    const char **node_names; /* by local rank, or NULL */
    struct pair pair;
};

/* The rank's number in messages. For a rank of a pair, that is its number in the parent. */
static inline uint32_t group_page_title(const struct group_page *group_page, uint32_t rank) {
    return group_page->pair.is_one ? group_page->pair.ranks[rank % 2] : rank;
}

static inline size_t group_page_bytes(uint32_t size) {
    return sizeof(struct group_page_layout) + (size + 1) * sizeof(struct local_rank_entry);
}

static inline int32_t *group_page_parent_ranks(const struct group_page *group_page) {
    return (int32_t *)&group_page->shared->local_ranks[group_page->size + 1];
}

/* Sequentially consistent: see the claim in collective/operation.c. */
static inline bool group_page_has_failed(const struct group_page *group_page) {
    return atomic_load_explicit(&group_page->shared->failed_by, memory_order_seq_cst) != 0;
}

/* The group's GPU operations fail from then on, and its host operations do not. */
static inline bool group_page_gpu_has_failed(const struct group_page *group_page) {
    return atomic_load_explicit(&group_page->shared->gpu_has_failed, memory_order_acquire) != 0;
}

void group_page_fail_gpu(const struct group_page *group_page, const char *text);
/* Makes the cause this thread's last error, and returns GRADBUS_EDEVICE. */
int group_page_gpu_failure(const struct group_page *group_page);

/* `author` is a rank, or the size for the daemon. One author's calls must not overlap. Returns
 * whether this is the group's first failure. */
bool group_page_fail(const struct group_page *group_page, uint32_t author, int status,
                     const char *text, const struct rank_set *blamed);
/* A checked copy of a failed group's record. */
void group_page_read_failure(const struct group_page *group_page, struct failure *failure);
/* Appends "rank 2 (pid 8113)", or "ranks 0, 1 and 3". */
void group_page_describe(const struct group_page *group_page, const struct rank_set *ranks,
                         struct text *text);

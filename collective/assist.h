/* How a node's ranks share the work of an allreduce between nodes. As with cut.h, this is part of
 * the protocol.
 *
 * Each round is cut into a lane for each rank. A rank stages its ordinary memory, except for its
 * own lane. Once the calls are agreed it packs that lane: it reduces all ranks' parts of it into
 * the channel's outbox.
 * The daemon exchanges the outbox and leaves the result there, which each rank copies out. A rank
 * counts a round as staged only once it has copied out the one that had the same slot. */
#pragma once

#include "collective/operation.h"
#include "collective/route.h"

#define LEAST_ASSISTED_BYTES (256 * KIB)

/* For a valid call. A rank that wants to assist with such a call sets DESCRIPTOR_OWNS_LANE. */
static inline bool assist_suits(const struct descriptor *call, uint32_t options) {
    return call->kind == KIND_ALLREDUCE && !(call->tag & TAG_GPU) &&
           call->count * dtype_size(call->dtype) >= LEAST_ASSISTED_BYTES &&
           !route_has_wide_partials(call, options & GRADBUS_JOIN_F32_PARTIALS);
}

/* Otherwise none assists. */
static inline bool assist_is_unanimous(const struct operation *operation) {
    unsigned flags = DESCRIPTOR_OWNS_LANE;
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        flags &= operation->descriptors[rank].flags;
    return flags != 0;
}

/* The fewest rounds that any of the node's ranks has staged, and packed. Acquires their data. */
struct assist_rounds {
    uint64_t staged, packed;
};

static inline struct assist_rounds assist_rounds(const struct channel_map *map, uint64_t sequence) {
    struct assist_rounds least = {UINT64_MAX, UINT64_MAX};
    for (uint32_t rank = 0; rank < map->group_page->size; rank++) {
        const struct ring_entry *entry = ring_entry(map, rank, sequence);
        uint64_t staged = atomic_load_explicit(&entry->staged_rounds, memory_order_acquire);
        uint64_t packed = atomic_load_explicit(&entry->packed_rounds, memory_order_acquire);
        least = (struct assist_rounds){MIN(least.staged, staged), MIN(least.packed, packed)};
    }
    return least;
}

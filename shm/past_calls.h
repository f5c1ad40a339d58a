/* A rank's last operations. It notes each just after publishing it, when it would only wait for the
 * others. Nothing waits for a reader, who checks afterwards that the rank has not come round to the
 * same place again. */
#pragma once

#include "shm/ring.h"

/* The rest are for those under way, and a margin, since the writer has no fence. */
enum { KEPT_PAST_CALLS = PAST_CALLS - RING_ENTRIES - 16 };

/* A summary has the site, the kind, the type, the operator and these, from its lowest bits up. */
#define PAST_ON_GPU (UINT64_C(1) << 56)
#define PAST_GATED (UINT64_C(1) << 57)
#define PAST_REFUSED (UINT64_C(1) << 58)
#define PAST_MISMATCH (UINT64_C(1) << 59)

/* The rank's `retired` releases what these two write. */

static inline void past_call_begin(struct rank_area *area, uint64_t sequence,
                                   const struct descriptor *call, uint32_t site, uint64_t ticks) {
    struct past_call *past = &area->past[sequence_number(sequence) % PAST_CALLS];
    uint64_t summary = site | (uint64_t)call->kind << 32 | (uint64_t)call->dtype << 40 |
                       (uint64_t)call->op << 48 | (call->tag & TAG_GPU ? PAST_ON_GPU : 0) |
                       (descriptor_is_gated(call) ? PAST_GATED : 0) |
                       (call->flags & DESCRIPTOR_REFUSED ? PAST_REFUSED : 0);
    atomic_store_explicit(&past->summary, summary, memory_order_relaxed);
    atomic_store_explicit(&past->count, call->count, memory_order_relaxed);
    atomic_store_explicit(&past->submitted_ticks, ticks, memory_order_relaxed);
    atomic_store_explicit(&past->finished_ticks, 0, memory_order_relaxed);
}

/* Needed only for a mismatch, or if `ticks` is not 0. */
static inline void past_call_end(struct rank_area *area, uint64_t sequence, uint64_t ticks,
                                 bool is_mismatch) {
    struct past_call *past = &area->past[sequence_number(sequence) % PAST_CALLS];
    atomic_store_explicit(&past->finished_ticks, ticks, memory_order_relaxed);
    if (is_mismatch)
        atomic_fetch_or_explicit(&past->summary, PAST_MISMATCH, memory_order_relaxed);
}

struct past_call_copy {
    uint64_t submitted_ticks, finished_ticks;
    uint64_t flags;
    uint16_t site;
    struct descriptor call; /* as far as it is kept */
};

/* For an operation that the rank was seen to have retired. */
static inline struct past_call_copy past_call_read(const struct rank_area *area,
                                                   uint64_t sequence) {
    const struct past_call *past = &area->past[sequence_number(sequence) % PAST_CALLS];
    uint64_t summary = atomic_load_explicit(&past->summary, memory_order_acquire);
    return (struct past_call_copy){
        atomic_load_explicit(&past->submitted_ticks, memory_order_acquire),
        atomic_load_explicit(&past->finished_ticks, memory_order_acquire),
        summary,
        (uint16_t)summary,
        {.count = atomic_load_explicit(&past->count, memory_order_acquire),
         .tag = summary & PAST_ON_GPU ? TAG_GPU : 0,
         .kind = (uint8_t)(summary >> 32),
         .dtype = (uint8_t)(summary >> 40),
         .op = (uint8_t)(summary >> 48),
         .flags = summary & PAST_REFUSED ? DESCRIPTOR_REFUSED : 0}};
}

/* Call after reading. */
static inline bool past_call_is_kept(const struct ring *ring, uint64_t sequence) {
    return atomic_load_explicit(&ring->retired, memory_order_relaxed) - sequence - 1 <
           KEPT_PAST_CALLS;
}

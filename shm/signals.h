/* The words through which ranks' CUDA streams and the job's GPU worker wait for each other.
 *
 * Each GPU operation of a rank has a slot, and a range of ticks that starts at its base. The
 * stream writes `ready` as it gets on, and waits for `done`, which only CPUs write: the worker when
 * the work is done, or the rank itself after a failure. A stream's wait has no timeout.
 *
 * Under the other engines the rank's own kernels write `ready` and `done`, and the worker takes no
 * part: see kernels/cuda/gate.cuh.
 *
 * A rank that stages counts a tick for each round, and any other one tick for the whole operation.
 * Ticks are 32 bits and compared cyclically, as the driver does.
 */
#pragma once

#include "shm/ring.h"

enum {
    MAX_GPU_RANKS = 128,
    /* More than a ring's entries, since a stream gets its words before its entry is free. */
    SIGNAL_SLOTS = 1024,
    LARGEST_PAGE_BYTES = 64 << 10,
};

#define FIRST_TICK (UINT32_C(0) - 8)

struct signal_slot {
    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t ready;
    _Atomic uint32_t done;
    /* For the gate. */
    _Atomic uint32_t cancelled;      /* a tick: it is to stop waiting for the other ranks */
    _Atomic uint32_t site;           /* of a replay; `ready` releases it */
    _Atomic uint64_t passed;         /* the number of the last operation that has succeeded here */
    _Atomic uint32_t has_overlapped; /* in a rank's first slot: two replays have run at once */
    /* For the gate around NCCL. All but the first are used only in a rank's first slot. */
    _Atomic uint32_t agreed; /* a tick: all ranks have made the same call */
    _Atomic uint64_t keys[2];
    _Atomic uint32_t aborts; /* 1 once the rank's communicator is about to be aborted */
    _Atomic uint32_t gpu_clock, lease_end; /* in the units of GATE_CLOCK_SHIFT; 0 for none */
};

struct signal_page {
    _Atomic uint64_t wanted_until;  /* the worker is needed for operations before this */
    _Atomic uint32_t worker_asleep; /* as engine_asleep in doorbell.h */
    /* By rank. Each registers its own pages with the driver. */
    _Alignas(LARGEST_PAGE_BYTES) struct signal_slot slots[][SIGNAL_SLOTS];
};

/* The payload of a ring entry that has DESCRIPTOR_STREAM. */
struct signal_note {
    uint64_t staging; /* a place, if the rank stages */
    uint32_t slot, base;
};

_Static_assert(sizeof(struct signal_page) == 65536 &&
                   SIGNAL_SLOTS * sizeof(struct signal_slot) == 65536,
               "a new layout needs a new WIRE_VERSION");

static inline size_t signals_bytes(uint32_t ranks) {
    return sizeof(struct signal_page) + ranks * SIGNAL_SLOTS * sizeof(struct signal_slot);
}

static inline struct signal_slot *signals_slot(struct signal_page *page, uint32_t rank,
                                               const struct signal_note *note) {
    return &page->slots[rank][note->slot % SIGNAL_SLOTS];
}

/* What `ready` is once a round may start, and `done` once it has ended. */
static inline uint32_t signal_tick(const struct signal_note *note, unsigned flags, uint64_t round) {
    return note->base + 1 + (flags & DESCRIPTOR_STAGED ? (uint32_t)round : 0);
}

static inline bool signal_has_reached(const _Atomic uint32_t *word, uint32_t tick) {
    return (int32_t)(atomic_load_explicit(word, memory_order_acquire) - tick) >= 0;
}

static inline struct signal_note signal_note_of(const struct ring_entry *entry) {
    struct signal_note note;
    memcpy(&note, entry->payload, sizeof note);
    return note;
}

/* Whether a rank's stream has got to that round. */
static inline bool signals_is_ready(struct signal_page *page, uint32_t rank,
                                    struct signal_note note, unsigned flags, uint64_t round) {
    return signal_has_reached(&signals_slot(page, rank, &note)->ready,
                              signal_tick(&note, flags, round));
}

/* Never lowers the word: a late worker must not take back a rank's release of its own stream. */
void signal_raise(_Atomic uint32_t *word, uint32_t tick);

/* The number of the last operation that has succeeded in any local rank's gate, or 0. */
uint64_t signals_last_passed(const struct signal_page *page, uint32_t ranks);

/* Call after publishing an operation that has DESCRIPTOR_STREAM. */
void signals_call_worker(struct signal_page *page, int doorbell, uint64_t sequence);

/* Sleeping and waking on a channel, with a system call only when someone sleeps.
 *
 * Ranks sleep on the `signal` futex, whose low bit says that one may be there. The daemon sleeps on
 * the doorbell, an eventfd, or through io_uring on `engine_asleep` itself, and says there which. In
 * all cases the sleeper sets its flag, fences, and looks for work once more; whoever makes progress
 * stores it, fences, and looks at the flags. One of the two sees the other. */
#pragma once

#include "shm/ring.h"

enum { DOORBELL_SLEEPER = 1 };

static inline void doorbell_fence(void) {
    atomic_thread_fence(memory_order_seq_cst);
}

static inline bool doorbell_is_delegated(const struct channel_map *map, uint64_t sequence) {
    return sequence_before(sequence,
                           atomic_load_explicit(&map->page->delegated_until, memory_order_relaxed));
}

/* Whether every rank has come to wait for all that was left to the daemon. An engine would then
 * only take a rank's CPU, and hold up the task that the rank had claimed. */
bool doorbell_is_attended(const struct channel_map *map);

static inline bool doorbell_engine_listens(const struct channel_map *map, uint64_t sequence) {
    return map->doorbell >= 0 && doorbell_is_delegated(map, sequence) &&
           atomic_load_explicit(&map->page->engine_asleep, memory_order_relaxed) &&
           !doorbell_is_attended(map);
}

/* Call after storing progress on an operation: would anyone sleep through it? */
static inline bool doorbell_has_listeners(const struct channel_map *map, uint64_t sequence) {
    doorbell_fence();
    return (atomic_load_explicit(&map->page->signal, memory_order_relaxed) & DOORBELL_SLEEPER) ||
           doorbell_engine_listens(map, sequence);
}

void doorbell_ring(const struct channel_map *map, uint64_t sequence);
/* The same for the last rank to publish. If all others wait, it is likely to wait next, and the
 * engine is left asleep. Should it not, they call the engine after their first round. */
void doorbell_announce(const struct channel_map *map, uint64_t sequence, uint32_t rank);
/* Call after storing progress that concerns only the daemon. */
void doorbell_call_engine(const struct channel_map *map, uint64_t sequence);
/* The same for the ranks. */
void doorbell_call_ranks(const struct channel_map *map);
/* For an operation that is not moving: the rank that had to ring may have been stopped first. */
void doorbell_ring_again(const struct channel_map *map, uint64_t sequence);
/* Wakes the ranks whatever the flag says, as after a failure. */
void doorbell_wake_ranks(const struct channel_map *map);
/* Call before publishing an operation that the daemon must run. */
void doorbell_delegate(const struct channel_map *map, uint64_t sequence);

/* A rank arms, looks for work once more, and then sleeps on the value that arming returned. */
uint32_t doorbell_arm(const struct channel_map *map);
void doorbell_sleep(const struct channel_map *map, uint32_t armed, uint64_t timeout_ns);

/* After setting it, the engine looks for work once more. */
void doorbell_set_engine_asleep(const struct channel_map *map, enum engine_state state);

#include "shm/doorbell.h"

#include <sys/eventfd.h>

#include "base/clock.h"
#include "shm/futex.h"

static bool is_attended_but_by(const struct channel_map *map, uint32_t excused) {
    uint64_t last = sequence_number(
        atomic_load_explicit(&map->page->delegated_until, memory_order_relaxed) - 1);
    for (uint32_t rank = 0; rank < map->group_page->size; rank++)
        if (rank != excused &&
            atomic_load_explicit(&map->page->rings[rank].attended, memory_order_relaxed) < last)
            return false;
    return true;
}

NOINLINE bool doorbell_is_attended(const struct channel_map *map) {
    return is_attended_but_by(map, UINT32_MAX);
}

static void wake_engine(const struct channel_map *map, uint64_t sequence) {
    if (!doorbell_engine_listens(map, sequence))
        return;
    _Atomic uint32_t *word = &map->page->engine_asleep;
    uint32_t state = atomic_exchange_explicit(word, ENGINE_AWAKE, memory_order_relaxed);
    if (state == ENGINE_ON_FUTEX)
        futex_wake_all(word);
    else if (state != ENGINE_AWAKE)
        eventfd_write(map->doorbell, 1);
}

void doorbell_call_engine(const struct channel_map *map, uint64_t sequence) {
    doorbell_fence();
    wake_engine(map, sequence);
}

static void wake_sleepers(struct channel_page *page) {
    /* Adding one clears the flag and changes the value. If that fails, another waker has done it.
     */
    uint32_t signal = atomic_load_explicit(&page->signal, memory_order_relaxed);
    if ((signal & DOORBELL_SLEEPER) &&
        atomic_compare_exchange_strong_explicit(&page->signal, &signal, signal + 1,
                                                memory_order_release, memory_order_relaxed))
        futex_wake_all(&page->signal);
}

void doorbell_call_ranks(const struct channel_map *map) {
    doorbell_fence();
    wake_sleepers(map->page);
}

NOINLINE void doorbell_ring(const struct channel_map *map, uint64_t sequence) {
    wake_engine(map, sequence);
    wake_sleepers(map->page);
}

NOINLINE void doorbell_announce(const struct channel_map *map, uint64_t sequence, uint32_t rank) {
    if (map->group_page->size == 1 || !is_attended_but_by(map, rank))
        wake_engine(map, sequence);
    wake_sleepers(map->page);
}

void doorbell_ring_again(const struct channel_map *map, uint64_t sequence) {
    if (doorbell_is_delegated(map, sequence))
        eventfd_write(map->doorbell, 1);
}

void doorbell_wake_ranks(const struct channel_map *map) {
    atomic_fetch_add_explicit(&map->page->signal, 2, memory_order_seq_cst);
    futex_wake_all(&map->page->signal);
}

void doorbell_delegate(const struct channel_map *map, uint64_t sequence) {
    sequence_raise(&map->page->delegated_until, sequence + 1);
}

uint32_t doorbell_arm(const struct channel_map *map) {
    uint32_t signal =
        atomic_fetch_or_explicit(&map->page->signal, DOORBELL_SLEEPER, memory_order_seq_cst);
    doorbell_fence();
    return signal | DOORBELL_SLEEPER;
}

void doorbell_sleep(const struct channel_map *map, uint32_t armed, uint64_t timeout_ns) {
    struct timespec timeout = ns_to_timespec(timeout_ns);
    futex_wait(&map->page->signal, armed, &timeout);
}

void doorbell_set_engine_asleep(const struct channel_map *map, enum engine_state state) {
    atomic_store_explicit(&map->page->engine_asleep, state, memory_order_relaxed);
    doorbell_fence();
}

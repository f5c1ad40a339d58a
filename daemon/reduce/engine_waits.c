#include "daemon/reduce/engine_waits.h"

#include "shm/doorbell.h"
#include "shm/futex.h"

/* The other tokens are the addresses of cursors. */
enum { CALL_TOKEN = 1 };

void engine_waits_init(struct engine_waits *waits, bool uses_io_uring) {
    if (uses_io_uring)
        wait_ring_open(&waits->ring);
}

void engine_waits_deinit(struct engine_waits *waits) {
    wait_ring_close(&waits->ring);
}

/* One place is kept for the wait for a call. */
bool engine_waits_has_room(struct engine_waits *waits) {
    if (waits->ring.queues && wait_ring_room(&waits->ring) < 2)
        wait_ring_enter(&waits->ring, 0);
    return waits->ring.queues && wait_ring_room(&waits->ring) >= 2;
}

void engine_waits_watch(struct engine_waits *waits, struct engine_cursor *cursor) {
    cursor->is_watched = true;
    waits->watched++;
    wait_ring_add_futex(&waits->ring, &cursor->channel->map.page->engine_asleep, ENGINE_ON_FUTEX,
                        (uintptr_t)cursor);
}

void engine_waits_cancel(struct engine_waits *waits, struct engine_cursor *cursor) {
    wait_ring_cancel(&waits->ring, (uintptr_t)cursor);
}

void engine_waits_poll(struct engine_waits *waits) {
    if (waits->watched && wait_ring_has_news(&waits->ring))
        wait_ring_enter(&waits->ring, 0);
}

struct engine_cursor *engine_waits_next(struct engine_waits *waits) {
    int result;
    uint64_t token = 0;
    while (waits->ring.queues && (token = wait_ring_next(&waits->ring, &result)) == CALL_TOKEN)
        waits->awaits_call = false;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel hands the address back as a number
    struct engine_cursor *cursor = (struct engine_cursor *)(uintptr_t)token;
    if (cursor) {
        cursor->is_watched = false;
        waits->watched--;
    }
    return cursor;
}

void engine_waits_sleep(struct engine_waits *waits, pthread_mutex_t *lock) {
    /* The lock orders this before the look of whoever next brings news. */
    atomic_store_explicit(&waits->is_asleep, 1, memory_order_relaxed);
    pthread_mutex_unlock(lock);
    if (!waits->watched) {
        futex_wait(&waits->is_asleep, 1, NULL);
    } else {
        if (!waits->awaits_call)
            wait_ring_add_futex(&waits->ring, &waits->is_asleep, 1, CALL_TOKEN);
        waits->awaits_call = true;
        wait_ring_enter(&waits->ring, NEVER_NS);
    }
    atomic_store_explicit(&waits->is_asleep, 0, memory_order_relaxed);
    pthread_mutex_lock(lock);
}

void engine_waits_wake(struct engine_waits *waits) {
    if (atomic_exchange_explicit(&waits->is_asleep, 0, memory_order_relaxed))
        futex_wake_all(&waits->is_asleep);
}

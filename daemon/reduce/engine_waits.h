/* What an engine's thread sleeps on: a call from another thread of the daemon and, with io_uring,
 * the futexes of the channels that it has left idle. A rank then wakes the engine itself, where the
 * doorbell's eventfd would first wake the event loop. Only engine_waits_wake is for other threads.
 */
#pragma once

#include "daemon/reduce/engine_channel.h"
#include "shm/wait_ring.h"

struct engine_waits {
    _Atomic uint32_t is_asleep; /* a futex */
    struct wait_ring ring;
    bool awaits_call;
    uint32_t watched; /* cursors */
};

/* If no ring can be had, the engine watches nothing. */
void engine_waits_init(struct engine_waits *waits, bool uses_io_uring);
void engine_waits_deinit(struct engine_waits *waits);

/* Whether either of the next two can be called. */
bool engine_waits_has_room(struct engine_waits *waits);
/* The channel's word says ENGINE_ON_FUTEX. The cursor must last until engine_waits_next gives it.
 */
void engine_waits_watch(struct engine_waits *waits, struct engine_cursor *cursor);
/* Has engine_waits_next give it soon. */
void engine_waits_cancel(struct engine_waits *waits, struct engine_cursor *cursor);
/* For an engine that does not sleep. It makes a system call only if there is news. */
void engine_waits_poll(struct engine_waits *waits);
/* A cursor that is no longer watched, or NULL. */
struct engine_cursor *engine_waits_next(struct engine_waits *waits);

/* Like a wait on a condition variable, and its signal. */
void engine_waits_sleep(struct engine_waits *waits, pthread_mutex_t *lock);
void engine_waits_wake(struct engine_waits *waits);

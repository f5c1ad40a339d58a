#include "libclient/core/sleep.h"

#include "base/clock.h"
#include "shm/doorbell.h"
#include "shm/wait_ring.h"

#define SHORT_SLEEP_NS (2 * NS_PER_MS)
/* The other tokens are the serial numbers of connections. */
#define FUTEX_TOKEN UINT64_MAX

/* A ring lasts as long as its thread, since closing one interrupts the thread's system calls. */
static _Thread_local struct sleeper {
    struct wait_ring ring;
    bool was_tried;
    uint64_t watched; /* the connection whose daemon it polls, from one sleep to the next; or 0 */
} own;

static pthread_key_t key;
static bool has_key;

static void close_ring(UNUSED void *sleeper) {
    wait_ring_close(&own.ring);
}

static void forget_ring(void) {
    own = (struct sleeper){0};
}

static void watch_threads_and_forks(void) {
    has_key =
        pthread_key_create(&key, close_ring) == 0 && pthread_atfork(NULL, NULL, forget_ring) == 0;
}

static bool has_ring(void) {
    if (!own.was_tried) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, watch_threads_and_forks);
        own.was_tried = true;
        if (has_key && pthread_setspecific(key, &own) == 0)
            wait_ring_open(&own.ring);
    }
    return own.ring.queues != NULL;
}

/* Returns whether the wait for the futex has ended. */
static bool reap(struct connection *connection) {
    bool has_ended = false;
    int result;
    for (uint64_t token; (token = wait_ring_next(&own.ring, &result));) {
        has_ended |= token == FUTEX_TOKEN;
        if (token == own.watched)
            own.watched = 0;
        if (token == connection->serial && result > 0)
            connection_note_exit(connection);
    }
    return has_ended;
}

static bool sleep_in_ring(const struct channel_map *map, uint32_t armed, uint64_t timeout_ns,
                          struct connection *connection) {
    if (own.watched != connection->serial) {
        if (own.watched)
            wait_ring_cancel(&own.ring, own.watched);
        own.watched = connection->serial;
        wait_ring_add_hang_up(&own.ring, connection->exit_pipe, own.watched);
    }
    wait_ring_add_futex(&own.ring, &map->page->signal, armed, FUTEX_TOKEN);
    bool works = wait_ring_enter(&own.ring, timeout_ns);
    while (works && !reap(connection)) {
        wait_ring_cancel(&own.ring, FUTEX_TOKEN);
        works = wait_ring_enter(&own.ring, timeout_ns);
    }
    return works;
}

void sleep_on_channel(const struct channel_map *map, uint32_t armed, uint64_t timeout_ns,
                      struct connection *connection) {
    if (timeout_ns <= SHORT_SLEEP_NS || connection->exit_pipe < 0 || !has_ring())
        doorbell_sleep(map, armed, timeout_ns);
    else if (!sleep_in_ring(map, armed, timeout_ns, connection))
        wait_ring_close(&own.ring);
}

#include "libclient/progress.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "collective/match.h"
#include "collective/stall.h"
#include "shm/bell.h"

/* A sleeper wakes this often to look at the daemon and at its timeout. */
#define SLEEP_NS (50 * NS_PER_MS)
/* Nobody rings for a free ring entry, since that would cost every operation a fence. */
#define SLEEP_FOR_ROOM_NS (200 * NS_PER_US)
/* A longer gap between two looks may mean that the whole job was suspended, as by Ctrl-Z. The first
 * one is not held against the others. */
#define SUSPENSION_NS NS_PER_S
#define LATEST_WARNING_NS (30 * NS_PER_S)
/* After a failure, how long a worker gets to finish its task before the buffer is quarantined. */
#define LATE_WORKER_GRACE_NS (500 * NS_PER_MS)

enum { GRACE_POLL_US = 200 };

static void lock(struct channel *channel) {
    if (pthread_mutex_trylock(&channel->lock) == 0)
        return;
    atomic_fetch_add_explicit(&channel->contenders, 1, memory_order_relaxed);
    pthread_mutex_lock(&channel->lock);
    atomic_fetch_sub_explicit(&channel->contenders, 1, memory_order_relaxed);
    atomic_fetch_add_explicit(&channel->turns, 1, memory_order_relaxed);
}

static void unlock(struct channel *channel) {
    pthread_mutex_unlock(&channel->lock);
}

/* A mutex is not fair. Without this, a long operation would hold up a non-blocking call. */
static void give_way(struct channel *channel) {
    if (!atomic_load_explicit(&channel->contenders, memory_order_relaxed))
        return;
    uint32_t turns = atomic_load_explicit(&channel->turns, memory_order_relaxed);
    unlock(channel);
    while (atomic_load_explicit(&channel->turns, memory_order_relaxed) == turns)
        sched_yield();
    pthread_mutex_lock(&channel->lock);
}

static bool must_await_late_workers(struct channel *channel) {
    uint64_t now_ns = clock_now_ns();
    if (!channel->grace_until_ns)
        channel->grace_until_ns = now_ns + LATE_WORKER_GRACE_NS;
    connection_check(&channel->group->client->connection);
    return now_ns < channel->grace_until_ns && channel_has_late_workers(channel);
}

NOINLINE static bool settle_if_failed(struct channel *channel) {
    if (!roster_has_failed(channel->map.roster))
        return false;
    /* What any rank has seen succeed needs no more tasks, and succeeds here too. */
    while (channel_advance(channel, true)) {
    }
    if (!channel_oldest(channel))
        return true;
    while (must_await_late_workers(channel))
        usleep(GRACE_POLL_US);
    channel_fail_all(channel, channel_has_late_workers(channel));
    return true;
}

static void describe_stall(const struct channel *channel, uint64_t waited_ns,
                           struct rank_set *blamed, struct text *text) {
    match_name_operation(&channel->map, channel->operation.sequence,
                         channel_oldest(channel)->descriptor.kind, text);
    text_append(text, " has waited %.3g s for ", ns_to_seconds(waited_ns));
    stall_explain(&channel->operation, channel->is_bound, blamed, text);
}

/* Counts the time for which the oldest collective has not moved; warns, and then fails the group.
 */
static void watch_stall(struct channel *channel, const struct collective *awaited) {
    struct stall_clock *stall = &channel->stall;
    uint64_t now_ns = clock_now_ns();
    uint64_t fingerprint = channel->is_bound ? stall_fingerprint(&channel->operation) : 0;
    if (!stall->last_look_ns || fingerprint != stall->fingerprint)
        *stall = (struct stall_clock){.last_look_ns = now_ns, .fingerprint = fingerprint};
    uint64_t gap_ns = now_ns - stall->last_look_ns;
    stall->last_look_ns = now_ns;
    if (gap_ns > SUSPENSION_NS && !stall->was_suspended) {
        stall->was_suspended = true;
        return;
    }
    uint64_t sleeps_before = stall->waited_ns / SLEEP_NS;
    stall->waited_ns += gap_ns;
    if (channel->is_bound && stall->waited_ns / SLEEP_NS != sleeps_before)
        bell_ring_again(&channel->map, channel->operation.sequence);

    uint64_t timeout_ns = channel_oldest(channel)->timeout_ns;
    timeout_ns = awaited ? MIN(timeout_ns, awaited->timeout_ns) : timeout_ns;
    bool has_timed_out = stall->waited_ns >= timeout_ns;
    if (!has_timed_out &&
        (stall->has_warned || stall->waited_ns < MIN(timeout_ns / 2, LATEST_WARNING_NS)))
        return;
    struct rank_set blamed;
    struct text text = {0};
    describe_stall(channel, stall->waited_ns, &blamed, &text);
    stall->has_warned = true;
    if (!has_timed_out) {
        group_warn(channel->group, text.chars);
        return;
    }
    text_append(&text, "; if that is only slow, raise GRADBUS_TIMEOUT");
    group_fail(channel->group, GRADBUS_ETIMEOUT, text.chars, &blamed);
}

static bool needs_thread(const struct channel *channel) {
    return !channel->waiters && (channel->staged_in_flight || channel_has_unpublished(channel));
}

/* `awaited` is NULL for the channel's thread. */
static bool must_go_on(const struct channel *channel, const struct collective *awaited) {
    return awaited ? !collective_is_done(awaited) : needs_thread(channel);
}

/* Returns whether there was something to do after all. */
NOINLINE static bool sleep_once(struct channel *channel, const struct collective *awaited) {
    uint32_t armed = bell_arm(&channel->map);
    if (channel_advance(channel, true))
        return true;
    group_watch_daemon(channel->group);
    watch_stall(channel, awaited);
    if (settle_if_failed(channel))
        return true;
    bool lacks_room = channel->unpublished == channel->queue.next;
    unlock(channel);
    bell_sleep(&channel->map, armed, lacks_room ? SLEEP_FOR_ROOM_NS : SLEEP_NS);
    lock(channel);
    return false;
}

NOINLINE static bool yield_once(struct channel *channel, struct backoff *backoff) {
    /* A CPU on which a rank yields looks busy, and the scheduler keeps the engines off it. */
    if (channel->is_bound && !channel->group->client->assists &&
        !(channel_oldest(channel)->descriptor.flags & DESCRIPTOR_STAGED) &&
        plan_is_large(&channel->operation.plan))
        return false;
    unlock(channel);
    bool has_yielded = backoff_yield(backoff, &channel->patience);
    lock(channel);
    return has_yielded;
}

/* The lock is held, except during a yield or a sleep. */
static void drive(struct channel *channel, const struct collective *awaited) {
    struct backoff backoff = {0};
    while (must_go_on(channel, awaited)) {
        bool has_moved = channel_advance(channel, true);
        if (!has_moved && !backoff_spin(&backoff, &channel->patience) &&
            !settle_if_failed(channel) && !yield_once(channel, &backoff) &&
            must_go_on(channel, awaited))
            has_moved = sleep_once(channel, awaited);
        if (has_moved) {
            backoff = (struct backoff){0};
            give_way(channel);
        }
    }
}

static void *run_thread(void *argument) {
    struct channel *channel = argument;
    lock(channel);
    while (!channel->is_closed) {
        if (needs_thread(channel))
            drive(channel, NULL);
        else
            pthread_cond_wait(&channel->needed, &channel->lock);
    }
    unlock(channel);
    return NULL;
}

static void unlock_and_hand_over(struct channel *channel) {
    if (needs_thread(channel) && !settle_if_failed(channel)) {
        int status = channel->has_thread
                         ? 0
                         : thread_start(&channel->thread, "gradbus", run_thread, channel);
        channel->has_thread = status == 0;
        if (status < 0) {
            group_fail_here(channel->group, status);
            settle_if_failed(channel);
        }
        pthread_cond_signal(&channel->needed);
    }
    unlock(channel);
}

static void wait_locked(struct channel *channel, const struct collective *collective) {
    channel->waiters++;
    drive(channel, collective);
    channel->waiters--;
}

void progress_submit(struct channel *channel, struct collective *collective) {
    bool is_blocking = collective->mode == COLLECTIVE_BLOCKING;
    lock(channel);
    channel_enqueue(channel, collective);
    if (is_blocking)
        wait_locked(channel, collective);
    else
        /* Makes room in the ring, in case the caller never gets round to testing. */
        while (channel_has_unpublished(channel) && channel_advance(channel, false)) {
        }
    unlock_and_hand_over(channel);
}

void progress_wait(struct channel *channel, const struct collective *collective) {
    lock(channel);
    wait_locked(channel, collective);
    unlock_and_hand_over(channel);
}

void progress_test(struct channel *channel, const struct collective *collective) {
    /* Whoever holds the lock is doing all that could be done here. */
    if (pthread_mutex_trylock(&channel->lock) != 0)
        return;
    while (!collective_is_done(collective) && channel_advance(channel, false)) {
    }
    if (!collective_is_done(collective)) {
        group_watch_daemon(channel->group);
        watch_stall(channel, collective);
        if (roster_has_failed(channel->map.roster) && !must_await_late_workers(channel))
            settle_if_failed(channel);
    }
    unlock(channel);
}

void progress_settle(struct channel *channel) {
    lock(channel);
    settle_if_failed(channel);
    bool has_thread = channel->has_thread;
    channel->has_thread = false;
    channel->is_closed = true;
    pthread_cond_signal(&channel->needed);
    unlock(channel);
    if (has_thread) {
        bell_wake_ranks(&channel->map);
        pthread_join(channel->thread, NULL);
    }
}

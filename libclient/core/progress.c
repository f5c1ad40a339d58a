#include "libclient/core/progress.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "libclient/core/channel_failure.h"
#include "libclient/core/publishing.h"
#include "libclient/core/sleep.h"
#include "libclient/core/watchdog.h"
#include "shm/doorbell.h"

/* How long to sleep while waiting for a free ring entry or for a stream. Neither wakes a sleeper:
 * for an entry, that would cost every operation a fence. */
#define NAP_NS (200 * NS_PER_US)
/* The same for the channel's thread, while nothing waits for it to see a gate's kernels end. */
#define LONG_NAP_NS (2 * NS_PER_MS)
#define REPLAY_NAP_NS (20 * NS_PER_US)
/* After a failure, how long a worker gets to finish its task before the buffer is quarantined. */
#define LATE_WORKER_GRACE_NS (500 * NS_PER_MS)

/* How long the last copies of an operation that has succeeded get, once its group has failed. They
 * never come if the rank's own context has faulted. */
#define COPY_OUT_GRACE_NS (3 * NS_PER_S)
/* After the GPU worker's death, how long ranks get to catch up with the calls of the fastest. */
#define CATCH_UP_NS (2 * NS_PER_S)

#define LONG_INTERNODE_BYTES (256 * KIB)

enum { GRACE_POLL_US = 200, RANKS_PER_WATCHDOG_INTERVAL = 128 };

static struct goal goal_of(const struct collective *collective) {
    return (struct goal){collective->sequence + 1, collective->timeout_ns};
}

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
static void yield_lock(struct channel *channel) {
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

/* What any rank has seen succeed needs no more tasks, and succeeds here too. */
static void end_what_succeeded(struct channel *channel) {
    uint64_t began_ns = clock_now_ns();
    for (;;) {
        while (channel_advance(channel, true)) {
        }
        if (channel->gpu_phase != GPU_COPIES_OUT || clock_now_ns() - began_ns >= COPY_OUT_GRACE_NS)
            return;
        usleep(GRACE_POLL_US);
    }
}

/* A rank that stops at its first error leaves the channel out of step, for host memory too. */
static void handle_gpu_worker_death(struct channel *channel) {
    const struct group_page_layout *page = channel->map.group_page->shared;
    /* The gate's kernels look only for the failure of the whole group. */
    LIST_FOR_EACH_OF (struct collective, collective, &channel->queue) {
        if (descriptor_is_gated(&collective->descriptor)) {
            struct text text = {0};
            text_append(&text, "%.*s; gradbus_shrink gives a new group, with a new worker",
                        (int)sizeof page->gpu_failure, page->gpu_failure);
            group_fail(channel->group, GRADBUS_EDEVICE, text.chars, NULL);
            return;
        }
    }
    channel_release_streams(channel);
    while (channel_advance(channel, false)) {
    }
    uint64_t now_ns = clock_now_ns();
    if (!channel->catch_up_until_ns)
        channel->catch_up_until_ns = now_ns + CATCH_UP_NS;
    const struct collective *oldest = channel_oldest(channel);
    if (!oldest || !collective_has_stream(oldest) || channel->gpu_phase ||
        now_ns < channel->catch_up_until_ns)
        return;
    struct text text = {0};
    text_append(&text,
                "%.*s, and the ranks' calls are out of step; gradbus_shrink gives a new group",
                (int)sizeof page->gpu_failure, page->gpu_failure);
    group_fail(channel->group, GRADBUS_EDEVICE, text.chars, NULL);
}

/* Returns whether that has ended any collective, or the group has failed. */
NOINLINE static bool settle_if_failed(struct channel *channel) {
    uint64_t sequence = channel->operation.sequence;
    if (group_page_gpu_has_failed(channel->map.group_page))
        handle_gpu_worker_death(channel);
    if (!group_page_has_failed(channel->map.group_page))
        return channel->operation.sequence != sequence;
    end_what_succeeded(channel);
    if (!channel_oldest(channel))
        return true;
    /* Before the streams go on, so that their later work does not race with a kernel. */
    while (must_await_late_workers(channel))
        usleep(GRACE_POLL_US);
    bool quarantines = channel_has_late_workers(channel);
    uint64_t deadline_ns = clock_now_ns() + LATE_WORKER_GRACE_NS;
    while (channel_release_streams(channel) && clock_now_ns() < deadline_ns)
        usleep(GRACE_POLL_US);
    channel_fail_all(channel, quarantines);
    return true;
}

static bool needs_thread(const struct channel *channel) {
    return !channel->waiters &&
           (channel->unattended || channel->dependents || channel_has_unpublished(channel));
}

/* `goal` is NULL for the channel's thread. */
static bool must_go_on(const struct channel *channel, const struct goal *goal) {
    if (goal && goal->until_agreed && stream_is_agreed(goal->until_agreed))
        return false;
    return goal ? sequence_before(channel->operation.sequence, goal->until) : needs_thread(channel);
}

static void mark_blocked(const struct channel *channel) {
    struct ring *ring = channel_own_ring(channel);
    uint64_t number = sequence_number(channel->operation.sequence);
    if (atomic_load_explicit(&ring->blocked, memory_order_relaxed) == number)
        return;
    atomic_store_explicit(&ring->blocked_ticks, clock_ticks(), memory_order_relaxed);
    atomic_store_explicit(&ring->blocked_kind, channel_oldest(channel)->descriptor.kind,
                          memory_order_relaxed);
    atomic_store_explicit(&ring->blocked_site, channel_oldest(channel)->site, memory_order_relaxed);
    atomic_store_explicit(&ring->blocked, number, memory_order_release);
}

/* A check by the watchdog reads every ring. In a large group, the checks of waiting ranks would
 * leave no CPU for the ranks that they wait for. */
static uint64_t watchdog_interval_ns(const struct channel *channel) {
    return WATCHDOG_INTERVAL_NS * divide_up(channel->operation.ranks, RANKS_PER_WATCHDOG_INTERVAL);
}

static bool holds_streams(const struct channel *channel) {
    return channel->hold && channel->hold->count;
}

/* A long gap between two looks may mean that the process was stopped, and counts for little. */
static void time_held_streams(struct channel *channel) {
    uint64_t now_ns = clock_now_ns();
    uint64_t gap_ns = MIN(now_ns - channel->hold_look_ns, 2 * WATCHDOG_INTERVAL_NS);
    channel->hold_look_ns = now_ns;
    /* Whoever waits here is about to be told. */
    const struct group_page *group_page = channel->map.group_page;
    if (channel->waiters &&
        (group_page_has_failed(group_page) || group_page_gpu_has_failed(group_page)))
        return;
    hold_count_time(channel->hold, gap_ns, channel->group->client->settings.failure_grace_ns);
}

/* Between nodes, a replay waits until the thread has found it and the daemons have matched it. */
static uint64_t long_nap_ns(const struct channel *channel) {
    return channel->replays && channel->group->spans_nodes &&
                   clock_now_ns() - channel->replays->last_taken_ns < NS_PER_S
               ? REPLAY_NAP_NS
               : LONG_NAP_NS;
}

static uint64_t sleep_ns(const struct channel *channel, const struct goal *goal,
                         bool is_ring_full) {
    bool is_awaited = goal || channel->dependents || channel_has_unpublished(channel);
    if (channel->gpu_phase == GPU_IN_GATE && !is_awaited)
        return long_nap_ns(channel);
    return is_ring_full || channel->gpu_phase > GPU_AWAITS_WORKER ? NAP_NS
                                                                  : watchdog_interval_ns(channel);
}

/* Returns whether there was something to do after all. */
NOINLINE static bool sleep_once(struct channel *channel, const struct goal *goal) {
    uint32_t armed = doorbell_arm(&channel->map);
    if (channel_advance(channel, true))
        return true;
    group_watch_daemon(channel->group);
    watchdog_look(channel, goal, goal != NULL);
    if (settle_if_failed(channel))
        return true;
    if (holds_streams(channel))
        time_held_streams(channel);
    bool is_ring_full = channel->unpublished == channel->queue.next && !channel_is_held(channel);
    if (is_ring_full && channel_oldest(channel))
        mark_blocked(channel);
    uint64_t longest_ns = sleep_ns(channel, goal, is_ring_full);
    bool is_long = goal && channel->stall.waited_ns >= WATCHDOG_INTERVAL_NS;
    unlock(channel);
    if (is_long)
        group_abort_if_interrupted(channel->group);
    sleep_on_channel(&channel->map, armed, longest_ns, &channel->group->client->connection);
    lock(channel);
    return false;
}

static bool is_long_job_for_daemon(const struct channel *channel) {
    const struct collective *oldest = channel_oldest(channel);
    if (oldest && channel->staging.offer == OFFER_TAKEN && oldest->mode == COLLECTIVE_BLOCKING)
        return false;
    if (oldest && channel->group->spans_nodes)
        return oldest->descriptor.count * dtype_size(oldest->descriptor.dtype) >=
               LONG_INTERNODE_BYTES;
    return oldest && channel->is_bound && !(oldest->descriptor.flags & DESCRIPTOR_STAGED) &&
           plan_is_large(&channel->operation.plan);
}

NOINLINE static bool yield_once(struct channel *channel, const struct goal *goal,
                                struct backoff *backoff) {
    /* No stream waits for the thread, except after a failure. */
    if (!goal && channel_oldest(channel) && collective_has_stream(channel_oldest(channel)))
        return false;
    /* A CPU on which a rank yields looks busy, and the scheduler keeps the engines off it. */
    if (!channel->group->assists && is_long_job_for_daemon(channel))
        return false;
    unlock(channel);
    bool has_yielded = backoff_yield(backoff, &channel->patience);
    lock(channel);
    return has_yielded;
}

/* The lock is held, except during a yield or a sleep. */
static void drive(struct channel *channel, const struct goal *goal) {
    struct backoff backoff = {0};
    while (must_go_on(channel, goal)) {
        bool has_moved = channel_advance(channel, true);
        if (!has_moved && !backoff_spin(&backoff, &channel->patience) &&
            !settle_if_failed(channel) && !yield_once(channel, goal, &backoff) &&
            must_go_on(channel, goal))
            has_moved = sleep_once(channel, goal);
        if (has_moved) {
            backoff = (struct backoff){0};
            yield_lock(channel);
        }
    }
}

static void await_need(struct channel *channel) {
    if (replays_take(channel))
        return;
    if (!holds_streams(channel) && !channel->replays) {
        pthread_cond_wait(&channel->needed, &channel->lock);
        return;
    }
    if (holds_streams(channel))
        time_held_streams(channel);
    struct timespec until = ns_to_timespec(
        clock_now_ns() + (channel->replays ? long_nap_ns(channel) : WATCHDOG_INTERVAL_NS));
    pthread_cond_clockwait(&channel->needed, &channel->lock, CLOCK_MONOTONIC, &until);
}

static void *run_thread(void *argument) {
    struct channel *channel = argument;
    lock(channel);
    while (!channel->is_closed) {
        if (needs_thread(channel))
            drive(channel, NULL);
        else
            await_need(channel);
    }
    unlock(channel);
    return NULL;
}

static void unlock_and_hand_over(struct channel *channel) {
    if (needs_thread(channel))
        settle_if_failed(channel);
    if (needs_thread(channel) || holds_streams(channel) ||
        (channel->replays && !channel->is_closed)) {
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

static void wait_locked(struct channel *channel, struct goal goal) {
    channel->waiters++;
    drive(channel, &goal);
    channel->waiters--;
}

void progress_submit(struct channel *channel, struct collective *collective) {
    bool is_blocking = collective->mode == COLLECTIVE_BLOCKING;
    lock(channel);
    channel_enqueue(channel, collective);
    if (is_blocking)
        wait_locked(channel, goal_of(collective));
    else
        /* Frees ring entries, in case the caller never tests its requests. */
        while (channel_has_unpublished(channel) && channel_advance(channel, false)) {
        }
    unlock_and_hand_over(channel);
}

void progress_wait_until(struct channel *channel, uint64_t until, uint64_t timeout_ns) {
    lock(channel);
    _Atomic uint64_t *attended = &channel_own_ring(channel)->attended;
    if (channel->group->assists &&
        atomic_load_explicit(attended, memory_order_relaxed) < sequence_number(until - 1))
        atomic_store_explicit(attended, sequence_number(until - 1), memory_order_relaxed);
    wait_locked(channel, (struct goal){until, timeout_ns});
    unlock_and_hand_over(channel);
}

void progress_wait(struct channel *channel, const struct collective *collective) {
    progress_wait_until(channel, collective->sequence + 1, collective->timeout_ns);
}

bool progress_await_match(struct channel *channel, struct collective *collective) {
    struct goal goal = goal_of(collective);
    goal.until_agreed = &collective->stream;
    lock(channel);
    wait_locked(channel, goal);
    bool is_agreed = !collective_is_done(collective);
    collective->stream.is_deferred = !is_agreed;
    /* The channel's next call may be told to wait for this word. */
    if (!is_agreed)
        signal_raise(&collective->stream.slot->ready, collective->stream.last_ready);
    unlock_and_hand_over(channel);
    return is_agreed;
}

int progress_find_conflict(struct channel *channel, const struct footprint *footprint,
                           const struct channel *dependent, uint64_t *number) {
    lock(channel);
    int status = footprints_find(&channel->footprints, &channel->queue, footprint, number);
    /* The daemon may have done it long ago. */
    while (*number >= sequence_number(channel->operation.sequence) &&
           channel_advance(channel, false)) {
    }
    if (*number < sequence_number(channel->operation.sequence))
        *number = 0;
    if (*number && dependent)
        channel_add_dependent(channel, dependent, FIRST_SEQUENCE + *number);
    ERROR_KEEP();
    unlock_and_hand_over(channel);
    return status;
}

void progress_test(struct channel *channel, const struct collective *collective) {
    /* Whoever holds the lock is doing all that could be done here. */
    if (pthread_mutex_trylock(&channel->lock) != 0)
        return;
    while (!collective_is_done(collective) && channel_advance(channel, false)) {
    }
    if (!collective_is_done(collective)) {
        group_watch_daemon(channel->group);
        struct goal goal = goal_of(collective);
        watchdog_look(channel, &goal, false);
        /* With streams, settling may take a while, and the thread is there to do it. */
        if (group_page_has_failed(channel->map.group_page) &&
            !atomic_load_explicit(&channel->streams.in_flight, memory_order_relaxed) &&
            !must_await_late_workers(channel))
            settle_if_failed(channel);
    }
    if (holds_streams(channel))
        pthread_cond_signal(&channel->needed);
    unlock(channel);
}

void progress_watch(struct channel *channel, struct collective *collective) {
    lock(channel);
    channel_watch(channel, collective);
    unlock_and_hand_over(channel);
}

bool progress_release_streams(struct channel *channel, const struct stream_part *only) {
    if (!atomic_load_explicit(&channel->streams.signals, memory_order_acquire))
        return false;
    lock(channel);
    bool is_copying = hold_release(channel->hold, only);
    unlock(channel);
    return is_copying;
}

int progress_sync(struct channel *channel, bool waits, uint64_t timeout_ns) {
    lock(channel);
    replays_take(channel);
    if (waits)
        wait_locked(channel, (struct goal){channel_end(channel), timeout_ns});
    const struct failure *failure = &channel->kept_failure;
    int status = failure->status < 0 ? ERROR(failure->status, "%s", failure->text) : 0;
    /* They have failed, though they may not have ended. */
    if (status == 0 && group_page_gpu_has_failed(channel->map.group_page) &&
        atomic_load_explicit(&channel->streams.in_flight, memory_order_relaxed))
        status = group_page_gpu_failure(channel->map.group_page);
    struct error_copy reason = error_save();
    unlock_and_hand_over(channel);
    error_restore(&reason);
    return status < 0 ? group_report_failure(channel->group, status) : 0;
}

int progress_add_replay_site(struct channel *channel, const struct replay_site *site,
                             uint32_t *number) {
    lock(channel);
    int status = replays_add_site(channel, site, number);
    ERROR_KEEP();
    unlock_and_hand_over(channel);
    return status;
}

void progress_settle(struct channel *channel) {
    lock(channel);
    replays_take(channel);
    settle_if_failed(channel);
    replays_close(channel);
    bool has_thread = channel->has_thread;
    channel->has_thread = false;
    channel->is_closed = true;
    pthread_cond_signal(&channel->needed);
    unlock(channel);
    if (has_thread) {
        doorbell_wake_ranks(&channel->map);
        pthread_join(channel->thread, NULL);
    }
}

#include "libclient/core/watchdog.h"

#include "base/thread.h"
#include "collective/match.h"
#include "collective/stall.h"
#include "shm/doorbell.h"

/* A longer gap between two looks may mean that the whole job was suspended, as by Ctrl-Z. The first
 * one is not held against the others. */
#define SUSPENSION_NS NS_PER_S
#define LATEST_WARNING_NS (30 * NS_PER_S)
/* How long the daemon gets to ask the other nodes who is late. */
#define STALL_QUERY_NS (2 * NS_PER_S)
/* How long it gets to say where late ranks on this node are. */
#define LOCATE_NS (600 * NS_PER_MS)
/* After these times the daemon is told of a collective that waits for another channel, and of a
 * caller that blocks, so that it can look for a deadlock. */
#define TELL_OVERLAP_NS (100 * NS_PER_MS)
#define TELL_WAIT_NS NS_PER_S

static void tell(const struct channel *channel, struct wait_report wait_report) {
    const gradbus_group *group = channel->group;
    struct wire_request request = {.type = WIRE_WAIT_REPORT, .member = group->member, .text = ""};
    request.wait_report = wait_report;
    connection_tell(&group->client->connection, &request);
}

/* With no goal, no caller waits, and nothing is held back. Nor is anything on the channels where a
 * gradient set's thread may yet call. */
static void tell_wait(const struct channel *channel, const struct goal *goal, bool has_timed_out) {
    const gradbus_group *group = channel->group;
    struct wait_report wait_report = {
        .head = sequence_number(channel->operation.sequence),
        .awaited = goal ? sequence_number(goal->until - 1) : 0,
        .channel = channel->map.index,
        .cause = thread_is_the_only_caller() ? WAIT_REPORT_PROCESS_WAITS : WAIT_REPORT_THREAD_WAITS,
        .has_timed_out = has_timed_out,
    };
    uint32_t polling = atomic_load_explicit(&group->polling_channels, memory_order_acquire);
    for (uint32_t index = 0; goal && index < MAX_CHANNELS; index++) {
        const struct channel *other = group_open_channel(group, index);
        if (!(polling >> index & 1))
            wait_report.held[index] = sequence_number(other ? channel_end(other) : FIRST_SEQUENCE);
    }
    tell(channel, wait_report);
}

static struct channel *first_blocker(const struct channel *channel) {
    const struct blockers *blockers = channel_oldest(channel)->blockers;
    return group_open_channel(channel->group, (uint32_t)__builtin_ctz(blockers->channels));
}

/* Whoever holds the other channel up is to blame, so its watchdog is the one to run out. */
static void watch_blocker(struct channel *channel, uint64_t timeout_ns) {
    struct channel *blocker = first_blocker(channel);
    if (timeout_ns < atomic_load_explicit(&blocker->borrowed_timeout_ns, memory_order_relaxed))
        atomic_store_explicit(&blocker->borrowed_timeout_ns, timeout_ns, memory_order_relaxed);
    struct stall_clock *stall = &channel->stall;
    struct ring *ring = channel_own_ring(channel);
    atomic_store_explicit(&ring->held, sequence_number(channel->operation.sequence),
                          memory_order_relaxed);
    atomic_store_explicit(&ring->held_progress, stall->fingerprint, memory_order_relaxed);
    if (stall->has_told_overlap || stall->waited_ns < TELL_OVERLAP_NS)
        return;
    uint64_t head = atomic_load_explicit(&blocker->ended_until, memory_order_relaxed);
    uint64_t until = channel_oldest(channel)->blockers->until[blocker->map.index];
    if (!sequence_before(head, until))
        return;
    stall->has_told_overlap = true;
    struct wait_report wait_report = {sequence_number(head), sequence_number(until - 1),
                                      .channel = blocker->map.index, .cause = WAIT_REPORT_OVERLAP};
    wait_report.held[channel->map.index] = sequence_number(channel->operation.sequence);
    tell(channel, wait_report);
}

static void describe_stall(const struct channel *channel, uint64_t waited_ns,
                           struct rank_set *blamed, struct text *text) {
    match_name_operation(&channel->map, channel->operation.sequence,
                         channel_oldest(channel)->descriptor.kind, text);
    text_append(text, " has waited %.3g s for ", ns_to_seconds(waited_ns));
    if (channel->group->spans_nodes)
        text_append(text, "the daemon");
    else if (channel->gpu_phase)
        stall_explain_gpu(&channel->operation,
                          atomic_load_explicit(&channel->streams.signals, memory_order_acquire),
                          blamed, text);
    else
        stall_explain(&channel->operation, channel->is_bound, blamed, text);
}

static struct locate choose_located(const struct channel *channel, const struct rank_set *blamed) {
    struct locate locate = {channel->map.index, channel->last_locate};
    for (uint32_t rank = 0; rank < channel->operation.ranks && locate.count < MOST_LOCATED; rank++)
        if (rank_set_has(blamed, rank))
            locate.local_ranks[locate.count++] = rank;
    return locate;
}

static bool has_location(const struct channel *channel) {
    return atomic_load_explicit(&channel_own_ring(channel)->located, memory_order_acquire) ==
           channel->last_locate;
}

/* Asks the daemon where the late ranks are, and returns true until it has said so or run out of
 * time. */
static bool awaits_location(struct channel *channel, const struct rank_set *blamed) {
    struct stall_clock *stall = &channel->stall;
    if (stall->locating_until_ns)
        return !has_location(channel) && stall->waited_ns < stall->locating_until_ns;
    channel->last_locate++;
    struct wire_request request = {
        .type = WIRE_LOCATE, .member = channel->group->member, .text = ""};
    request.locate = choose_located(channel, blamed);
    stall->locating_until_ns = stall->waited_ns + LOCATE_NS;
    return request.locate.count && connection_tell(&channel->group->client->connection, &request);
}

static void describe_places(const struct channel *channel, const struct rank_set *blamed,
                            struct text *text) {
    const struct channel_map *map = &channel->map;
    struct waiters waiters = {0};
    uint32_t own = channel->group->local_rank;
    waiters_add(&waiters, call_site_text(map, own, channel_oldest(channel)->site),
                group_page_title(map->group_page, channel->group->rank));
    for (uint32_t rank = 0; !channel->group->spans_nodes && rank < channel->operation.ranks; rank++)
        if (!rank_set_has(blamed, rank))
            waiters_add(&waiters, call_site_of(map, rank, channel->operation.sequence),
                        group_page_title(map->group_page, rank));
    waiters_describe(&waiters, text);
    if (has_location(channel)) {
        text_append(text, "%.*s", ERROR_TEXT_BYTES,
                    channel_area(&channel->map, channel->group->local_rank)->location);
        return;
    }
    struct locate late = choose_located(channel, blamed);
    for (const uint32_t *rank = late.local_ranks; rank < late.local_ranks + late.count; rank++) {
        text_append(text, "; the daemon does not say at which line rank %u is",
                    group_page_title(map->group_page, *rank));
        struct last_call last = {0};
        last_call_consider(&last, map, *rank);
        last_call_describe(&last, ", and its last call here was ", text);
    }
}

/* Changes whenever the collective, or the one that it is held for, gets on. Odd while it is
 * held. */
static uint64_t fingerprint_of(const struct channel *channel) {
    if (channel_is_held(channel)) {
        const struct channel *blocker = first_blocker(channel);
        uint64_t ended = atomic_load_explicit(&blocker->ended_until, memory_order_relaxed);
        return (ended * MAX_CHANNELS + blocker->map.index) * 2 + 1;
    }
    bool has_begun = channel->is_bound || channel->gpu_phase || channel->group->spans_nodes;
    return has_begun ? stall_fingerprint(&channel->operation) * 2
                     : stall_held_fingerprint(&channel->operation) * 2;
}

/* False if the time since the last look does not count. */
static bool run_clock(struct channel *channel) {
    struct stall_clock *stall = &channel->stall;
    uint64_t now_ns = clock_now_ns();
    uint64_t fingerprint = fingerprint_of(channel);
    if (!stall->last_look_ns || fingerprint != stall->fingerprint)
        *stall = (struct stall_clock){.last_look_ns = now_ns, .fingerprint = fingerprint};
    uint64_t gap_ns = now_ns - stall->last_look_ns;
    stall->last_look_ns = now_ns;
    if (gap_ns > SUSPENSION_NS && !stall->was_suspended) {
        stall->was_suspended = true;
        return false;
    }
    uint64_t sleeps_before = stall->waited_ns / WATCHDOG_INTERVAL_NS;
    stall->waited_ns += gap_ns;
    if ((channel->is_bound || channel->group->spans_nodes) &&
        stall->waited_ns / WATCHDOG_INTERVAL_NS != sleeps_before)
        doorbell_ring_again(&channel->map, channel->operation.sequence);
    return true;
}

static void watch_ranks(struct channel *channel, uint64_t timeout_ns) {
    gradbus_group *group = channel->group;
    struct stall_clock *stall = &channel->stall;
    bool has_timed_out = stall->waited_ns >= timeout_ns;
    if (!has_timed_out &&
        (stall->has_warned || stall->waited_ns < MIN(timeout_ns / 2, LATEST_WARNING_NS)))
        return;
    /* Between nodes, the daemon finds out who is late, and warns or fails the group. */
    if (group->spans_nodes && stall->waited_ns < timeout_ns + STALL_QUERY_NS) {
        struct wire_request request = {.type = WIRE_OVERDUE, .member = group->member, .text = ""};
        request.overdue =
            (struct overdue){channel->operation.sequence, stall->waited_ns, channel->map.index,
                             channel_oldest(channel)->descriptor.kind, has_timed_out};
        if (!stall->has_asked)
            connection_tell(&group->client->connection, &request);
        stall->has_warned = true;
        stall->has_asked = has_timed_out;
        return;
    }
    struct rank_set blamed = {0};
    struct text text = {0};
    describe_stall(channel, stall->waited_ns, &blamed, &text);
    if (awaits_location(channel, &blamed))
        return;
    describe_places(channel, &blamed, &text);
    stall->has_warned = true;
    stall->locating_until_ns = 0;
    if (has_timed_out)
        group_fail(group, GRADBUS_ETIMEOUT, text.chars, &blamed);
    else
        connection_tell_text(&group->client->connection, WIRE_STALLED, group->member, text.chars);
}

void watchdog_look(struct channel *channel, const struct goal *goal, bool waits) {
    struct stall_clock *stall = &channel->stall;
    if (!run_clock(channel))
        return;
    uint64_t timeout_ns = channel_oldest(channel)->timeout_ns;
    if (channel->dependents)
        timeout_ns = MIN(timeout_ns,
                         atomic_load_explicit(&channel->borrowed_timeout_ns, memory_order_relaxed));
    timeout_ns = goal ? MIN(timeout_ns, goal->timeout_ns) : timeout_ns;
    const struct goal *awaited = waits && !thread_is_ours() ? goal : NULL;
    if (awaited)
        atomic_store_explicit(&channel_own_ring(channel)->awaited,
                              sequence_number(channel->operation.sequence), memory_order_relaxed);
    if (awaited && !stall->has_told_wait && stall->waited_ns >= TELL_WAIT_NS) {
        stall->has_told_wait = true;
        tell_wait(channel, awaited, false);
    }
    if (channel_is_held(channel)) {
        watch_blocker(channel, timeout_ns);
        return;
    }
    /* The daemon gets one interval to explain the timeout by a cycle. */
    if ((stall->has_told_wait || channel->dependents) && !stall->timeout_delayed_until_ns &&
        stall->waited_ns >= MAX(timeout_ns, TELL_WAIT_NS)) {
        stall->timeout_delayed_until_ns = stall->waited_ns + WATCHDOG_INTERVAL_NS;
        tell_wait(channel, awaited, true);
    }
    if (stall->waited_ns >= stall->timeout_delayed_until_ns)
        watch_ranks(channel, timeout_ns);
}

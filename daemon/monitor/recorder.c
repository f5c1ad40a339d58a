#include "daemon/monitor/recorder.h"

#include "collective/match.h"
#include "collective/stall.h"
#include "daemon/internode/proxy_channel.h"
#include "shm/past_calls.h"

/* So that garbage cannot overflow a sum, or a number in JSON. */
#define MOST_COUNTED (UINT64_C(1) << 57)

/* Bounds the time of a walk, which is made at each look. */
enum { MOST_WALKED_CALLS = 32 * RECORDED_OPERATIONS };

_Static_assert((int)RECORDED_OPERATIONS < (int)KEPT_PAST_CALLS, "a walk reads one more");

struct throughput recorder_count(const struct channel *channel) {
    struct throughput most = {0};
    for (uint32_t local_rank = 0; local_rank < channel->map.group_page->size; local_rank++) {
        uint64_t operations =
            (ring_retired(&channel->map, local_rank) - FIRST_SEQUENCE) % MOST_COUNTED;
        uint64_t bytes = atomic_load_explicit(&channel->map.page->rings[local_rank].bytes,
                                              memory_order_relaxed) %
                         MOST_COUNTED;
        most = (struct throughput){MAX(most.operations, operations), MAX(most.bytes, bytes)};
    }
    return most;
}

uint64_t recorder_count_past(const struct channel *channel) {
    return (ring_first_needed(&channel->map) - FIRST_SEQUENCE) % MOST_COUNTED;
}

void recorder_visit(struct group *group, const struct timebase *timebase,
                    void (*visit)(struct recorder *recorder, void *context), void *context) {
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        struct channel *channel = group->channels[index];
        struct recorder recorder = {channel, timebase};
        if (!channel || operation_init(&recorder.operation, &channel->map, WORKER_ENGINE, 0) < 0)
            continue;
        recorder.retired = FIRST_SEQUENCE + recorder_count(channel).operations;
        visit(&recorder, context);
        operation_deinit(&recorder.operation);
    }
}

static uint64_t read_time(const struct recorder *recorder, const _Atomic uint64_t *ticks) {
    return timebase_ns(recorder->timebase, atomic_load_explicit(ticks, memory_order_relaxed));
}

/* A rank notes the time just after it has published, and until then the entry has an old one. */
static uint64_t read_arrival(const struct recorder *recorder, uint32_t local_rank,
                             uint64_t sequence) {
    const struct channel_map *map = &recorder->channel->map;
    const struct ring_entry *previous = ring_entry(map, local_rank, sequence - 1);
    uint64_t ns = read_time(recorder, &ring_entry(map, local_rank, sequence)->submitted_ticks);
    bool is_old = !ns || (ring_entry_holds(previous, sequence - 1) &&
                          ns < read_time(recorder, &previous->submitted_ticks));
    return is_old ? recorder->timebase->now_ns : ns;
}

static void add_arrival(struct recorded_operation *recorded, uint32_t local_rank, uint64_t ns,
                        const struct descriptor *call) {
    if (!recorded->arrivals++ || (recorded->call.flags & DESCRIPTOR_REFUSED))
        recorded->call = *call;
    recorded->first_ns = recorded->first_ns ? MIN(recorded->first_ns, ns) : ns;
    recorded->second_last_ns = MAX(recorded->second_last_ns, MIN(recorded->last_ns, ns));
    recorded->last_local_rank = ns > recorded->last_ns ? local_rank : recorded->last_local_rank;
    recorded->last_ns = MAX(recorded->last_ns, ns);
}

static void read_arrivals(struct recorder *recorder, struct recorded_operation *recorded,
                          uint64_t *arrivals_ns) {
    struct operation *operation = &recorder->operation;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        const struct ring_entry *entry = operation_entry(operation, local_rank);
        uint64_t ns = ring_entry_holds(entry, operation->sequence)
                          ? read_arrival(recorder, local_rank, operation->sequence)
                          : 0;
        if (arrivals_ns)
            arrivals_ns[local_rank] = ns;
        recorder->sites[local_rank] =
            ns ? (uint16_t)atomic_load_explicit(&entry->site, memory_order_relaxed) : 0;
        if (!ns)
            continue;
        ring_entry_copy(entry, &operation->descriptors[local_rank]);
        add_arrival(recorded, local_rank, ns, &operation->descriptors[local_rank]);
    }
}

/* For one that no rank has retired, since they may all have gone back to computing. */
static bool has_ended_unseen(struct recorder *recorder, const struct recorded_operation *recorded) {
    struct operation *operation = &recorder->operation;
    unsigned flags = operation_flags(operation);
    if (recorder->channel->group->placement && !descriptor_is_gated(operation->descriptors))
        return sequence_before(operation->sequence,
                               proxy_channel_ended_until(proxy_channel_of(recorder->channel)));
    operation->plan = (struct plan){0};
    if (flags & DESCRIPTOR_STREAM)
        return false;
    if (recorded->is_mismatch || operation->descriptors->purpose != PURPOSE_RUN ||
        shape_check(operation->descriptors, operation->ranks) || operation_is_eager(operation))
        return true;
    plan_init(&operation->plan, operation->descriptors, operation->ranks,
              flags & DESCRIPTOR_STAGED);
    return operation_has_done(operation, operation->plan.rounds);
}

static void read_agreement(const struct recorder *recorder, struct recorded_operation *recorded) {
    const struct timing *timing = channel_timing(recorder->channel, recorded->sequence);
    uint64_t agreed_ns =
        recorder->channel->group->placement ? read_time(recorder, &timing->agreed_ticks) : 0;
    recorded->agreed_ns = MAX(recorded->last_ns, agreed_ns);
}

/* It ended when anyone first saw that, which for the ranks was at `seen_ns`, or NEVER_NS. One that
 * had no tasks ended when the last rank came. */
static void read_end(const struct recorder *recorder, struct recorded_operation *recorded,
                     bool is_gated, uint64_t seen_ns) {
    const struct timing *timing = channel_timing(recorder->channel, recorded->sequence);
    uint64_t began_ns = recorded->agreed_ns;
    uint64_t end_ns = read_time(recorder, &timing->ended_ticks);
    /* The daemon's part in one on the ranks' own streams ends with the match. */
    end_ns = MIN(end_ns < began_ns || is_gated ? NEVER_NS : end_ns, MAX(seen_ns, began_ns));
    recorded->ended_ns = end_ns == NEVER_NS ? began_ns : end_ns;
    recorded->work_ns = recorded->ended_ns - began_ns;
    double work_ns = (double)atomic_load_explicit(&timing->work_ticks, memory_order_relaxed) *
                     recorder->timebase->ns_per_tick;
    if (recorder->channel->group->placement && !is_gated)
        recorded->work_ns = MIN(recorded->work_ns, (uint64_t)work_ns);
}

static uint64_t read_first_finish(const struct recorder *recorder) {
    const struct operation *operation = &recorder->operation;
    uint64_t first_ns = NEVER_NS;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        if (!sequence_before(operation->sequence, ring_retired(operation->map, local_rank)))
            continue;
        uint64_t ns = read_time(recorder, &operation_entry(operation, local_rank)->finished_ticks);
        first_ns = ns ? MIN(first_ns, ns) : first_ns;
    }
    return first_ns;
}

static void read_outcome(struct recorder *recorder, struct recorded_operation *recorded) {
    const struct operation *operation = &recorder->operation;
    bool spans_nodes = recorder->channel->group->placement != NULL;
    enum verdict verdict = ring_entry_verdict(operation_entry(operation, 0));
    if (spans_nodes && !verdict)
        return;
    recorded->is_mismatch = spans_nodes ? verdict == VERDICT_MISMATCH
                                        : !match_agrees(operation->descriptors, operation->ranks);
    read_agreement(recorder, recorded);
    if (sequence_before(operation->sequence, recorder->retired) ||
        has_ended_unseen(recorder, recorded))
        read_end(recorder, recorded, descriptor_is_gated(operation->descriptors),
                 read_first_finish(recorder));
}

/* A rank writes over an entry only once all have retired it, and it has published the operation
 * before the new one. */
static bool was_reused(const struct recorder *recorder, uint64_t sequence) {
    const struct channel_map *map = &recorder->channel->map;
    if (!sequence_before(sequence, ring_first_needed(map)))
        return false;
    for (uint32_t local_rank = 0; local_rank < map->group_page->size; local_rank++) {
        uint64_t stamp = atomic_load_explicit(&ring_entry(map, local_rank, sequence - 1)->stamp,
                                              memory_order_acquire);
        /* Fresh memory holds 0, which is a later operation's number too. */
        bool is_fresh = !stamp && sequence_number(sequence) <= RING_ENTRIES;
        if (!is_fresh && sequence_before(sequence, stamp))
            return true;
    }
    return false;
}

static void clear_invalid_count(const struct recorder *recorder,
                                struct recorded_operation *recorded) {
    if (shape_check(&recorded->call, recorder->channel->group->size) ||
        (recorded->call.flags & DESCRIPTOR_REFUSED))
        recorded->call.count = 0;
}

bool recorder_read(struct recorder *recorder, uint64_t sequence,
                   struct recorded_operation *recorded, uint64_t *arrivals_ns) {
    *recorded = (struct recorded_operation){sequence, recorder->channel->map.index};
    operation_begin(&recorder->operation, sequence);
    read_arrivals(recorder, recorded, arrivals_ns);
    if (recorded->arrivals == recorder->operation.ranks)
        read_outcome(recorder, recorded);
    clear_invalid_count(recorder, recorded);
    atomic_thread_fence(memory_order_acquire);
    return recorded->arrivals && !was_reused(recorder, sequence);
}

bool recorder_read_past(struct recorder *recorder, uint64_t sequence,
                        struct recorded_operation *recorded, uint64_t *arrivals_ns) {
    const struct channel_map *map = &recorder->channel->map;
    *recorded = (struct recorded_operation){sequence, map->index};
    uint64_t flags = 0;
    uint64_t seen_ns = NEVER_NS;
    for (uint32_t local_rank = 0; local_rank < map->group_page->size; local_rank++) {
        const struct ring *ring = &map->page->rings[local_rank];
        const struct past_call_copy past = past_call_read(channel_area(map, local_rank), sequence);
        uint64_t ns = timebase_ns(recorder->timebase, past.submitted_ticks);
        if (!ns || !past_call_is_kept(ring, sequence))
            return false;
        add_arrival(recorded, local_rank, ns, &past.call);
        if (arrivals_ns)
            arrivals_ns[local_rank] = ns;
        recorder->sites[local_rank] = past.site;
        flags |= past.flags;
        if (past.finished_ticks)
            seen_ns = MIN(seen_ns, timebase_ns(recorder->timebase, past.finished_ticks));
    }
    recorded->is_mismatch = flags & PAST_MISMATCH;
    read_agreement(recorder, recorded);
    read_end(recorder, recorded, flags & PAST_GATED, seen_ns);
    clear_invalid_count(recorder, recorded);
    return true;
}

void recorder_walk_past(struct channel *channel, uint64_t end, uint64_t most, past_visitor *visit,
                        void *context) {
    const struct timebase timebase = timebase_now();
    struct recorder recorder = {channel, &timebase};
    most = MIN(most, MOST_WALKED_CALLS / channel->map.group_page->size);
    struct recorded_operation older;
    bool has_older = end != FIRST_SEQUENCE && recorder_read_past(&recorder, end - 1, &older, NULL);
    for (uint64_t left = MIN(most, RECORDED_OPERATIONS); left && has_older; left--) {
        const struct recorded_operation recorded = older;
        has_older = recorded.sequence != FIRST_SEQUENCE &&
                    recorder_read_past(&recorder, recorded.sequence - 1, &older, NULL);
        visit(&recorded, has_older ? older.ended_ns : 0, context);
    }
}

void recorder_explain_mismatch(const struct recorder *recorder, struct text *text) {
    const struct operation *operation = &recorder->operation;
    match_name_operation(operation->map, operation->sequence, operation->descriptors->kind, text);
    text_append(text, ": ");
    if (recorder->channel->group->placement)
        text_append(text, "%.*s", INLINE_BYTES, operation_entry(operation, 0)->payload);
    else
        match_explain_here(operation->descriptors, operation->map, operation->sequence, text);
}

static enum tardiness assess(const struct recorder *recorder, uint32_t local_rank) {
    const struct operation *operation = &recorder->operation;
    if (recorder->channel->group->placement)
        return proxy_channel_assess(recorder->channel, local_rank, operation->sequence);
    if (ring_entry_holds(operation_entry(operation, local_rank), operation->sequence))
        return TARDY_NOT;
    return ring_is_held(operation->map, local_rank, operation->sequence) ? TARDY_HELD
                                                                         : TARDY_ABSENT;
}

void recorder_blame(const struct recorder *recorder, struct rank_set *absent,
                    struct rank_set *slow) {
    const struct operation *operation = &recorder->operation;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        enum tardiness tardiness = assess(recorder, local_rank);
        if (tardiness & TARDY_ABSENT)
            rank_set_add(absent, local_rank);
        if (tardiness & TARDY_SLOW)
            rank_set_add(slow, local_rank);
    }
    if (recorder->channel->group->placement || rank_set_count(absent))
        return;
    if (operation_flags(operation) & DESCRIPTOR_STREAM)
        stall_blame_streams(
            operation, atomic_load_explicit(&recorder->channel->signal_page, memory_order_acquire),
            slow);
    else
        stall_blame_workers(operation, slow);
}

#include "libclient/core/channel.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "collective/eager.h"
#include "collective/match.h"
#include "collective/stall.h"
#include "libclient/core/internode.h"
#include "libclient/core/replays.h"
#include "libclient/core/sites.h"
#include "shm/doorbell.h"
#include "shm/past_calls.h"

COLD int channel_new(gradbus_group *group, uint32_t index, uint64_t timeout_ns,
                     struct channel **created) {
    struct wire_request request = {.type = WIRE_CHANNEL, .member = group->member, .text = ""};
    request.channel = index;
    struct wire_reply reply;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1, -1}};
    int status = connection_ask(&group->client->connection, &request, timeout_ns, &reply, &fds);
    if (status < 0)
        return status;
    struct channel *channel = malloc(sizeof *channel);
    if (!channel)
        return ERROR_NO_MEMORY();
    *channel = (struct channel){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .group = group,
        .map = {NULL, &group->group_page, index, fd_take(&fds.fds[1])},
        .patience = patience_for(group->group_page.shared->crowding, !group->assists),
        .unpublished = &channel->queue,
        .end_sequence = FIRST_SEQUENCE,
        .next_sequence = FIRST_SEQUENCE,
        .free_until = FIRST_SEQUENCE,
        .ended_until = FIRST_SEQUENCE,
        .host_staging_until = FIRST_SEQUENCE,
        .borrowed_timeout_ns = UINT64_MAX,
        .needed = PTHREAD_COND_INITIALIZER,
        .segment = SEGMENT_NONE,
        .streams = {.segment = SEGMENT_NONE, .doorbell = -1},
        .gpu_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    list_init(&channel->queue);
    status = segment_attach(
        &channel->segment, fds.fds[0],
        (group->spans_nodes ? channel_network_bytes : channel_bytes)(group->group_page.size));
    if (status == 0)
        status = operation_init(&channel->operation, &channel->map, group->local_rank,
                                group->local_rank);
    if (status < 0) {
        channel_free(channel);
        return status;
    }
    segment_hide_from_children(&channel->segment);
    channel->map.page = (void *)channel->segment.base;
    *created = channel;
    return 0;
}

void channel_free(struct channel *channel) {
    operation_deinit(&channel->operation);
    segment_deinit(&channel->segment);
    fd_close(&channel->map.doorbell);
    streams_deinit(&channel->streams);
    free(channel->hold);
    if (channel->replays)
        free(channel->replays->sites);
    free(channel->replays);
    footprints_deinit(&channel->footprints);
    pthread_mutex_destroy(&channel->gpu_lock);
    pthread_cond_destroy(&channel->needed);
    pthread_mutex_destroy(&channel->lock);
    free(channel);
}

static bool has_host_work(const struct descriptor *descriptor) {
    return descriptor->count && descriptor->purpose == PURPOSE_RUN &&
           !(descriptor->flags & (DESCRIPTOR_REFUSED | DESCRIPTOR_STREAM));
}

static bool is_unattended(const struct collective *collective) {
    return collective->mode != COLLECTIVE_BLOCKING &&
           (collective->is_watched ||
            (collective->descriptor.flags & (DESCRIPTOR_STAGED | DESCRIPTOR_STREAM)));
}

static bool has_free_entry(struct channel *channel) {
    if (sequence_before(channel->next_sequence, channel->free_until))
        return true;
    uint64_t oldest = ring_first_needed(&channel->map);
    if (sequence_before(channel->operation.sequence, oldest))
        oldest = channel->operation.sequence;
    channel->free_until = oldest + RING_ENTRIES;
    return sequence_before(channel->next_sequence, channel->free_until);
}

static bool have_all_published(const struct channel *channel, uint64_t sequence) {
    for (uint32_t rank = 0; rank < channel->operation.ranks; rank++)
        if (!ring_entry_holds(ring_entry(&channel->map, rank, sequence), sequence))
            return false;
    return true;
}

static void bind_own_buffers(struct channel *channel, const struct collective *collective) {
    for (enum side side = SEND; side < SIDE_COUNT; side++)
        channel->operation.buffers[side][channel->group->local_rank] = collective->addresses[side];
}

/* The input of a blocking call with nothing before it is final, so it can be copied at once. */
static void send_input_ahead(struct channel *channel, struct collective *collective) {
    struct descriptor *descriptor = &collective->descriptor;
    struct operation *operation = &channel->operation;
    if (channel->group->assists && eager_fits(descriptor, operation->ranks)) {
        descriptor->flags |= DESCRIPTOR_EAGER;
        channel->publishes_no_more = true;
        eager_offer(&channel->map, operation->worker, operation->sequence, descriptor,
                    collective->addresses[SEND]);
    } else if (channel->group->assists &&
               direct_offer(&channel->direct, operation, descriptor, collective->addresses)) {
        channel->reads_directly = channel->publishes_no_more = true;
    } else if (descriptor->flags & DESCRIPTOR_STAGED) {
        operation->descriptors[operation->worker] = *descriptor;
        bind_own_buffers(channel, collective);
        staging_prefill(&channel->staging, operation, channel->patience.spins ? 1 : STAGING_SLOTS);
    }
}

NOINLINE static void call_gpu_worker(const struct channel *channel, uint64_t sequence) {
    const struct streams *streams = &channel->streams;
    signals_call_worker(atomic_load_explicit(&streams->signals, memory_order_relaxed),
                        streams->doorbell, sequence);
}

static void publish(struct channel *channel, struct collective *collective) {
    const struct channel_map *map = &channel->map;
    struct descriptor *descriptor = &collective->descriptor;
    uint64_t sequence = channel->next_sequence++;
    struct ring_entry *entry = ring_entry(map, channel->group->local_rank, sequence);
    /* The stamp releases these. They come first so that the stores to the stamp's line are back to
     * back, and a polling rank cannot take the line away between them. */
    atomic_store_explicit(&entry->lane, lane_make(sequence, 0), memory_order_relaxed);
    atomic_store_explicit(&entry->staged_rounds, 0, memory_order_relaxed);
    atomic_store_explicit(&entry->direct, DIRECT_NOT_OFFERED, memory_order_relaxed);
    atomic_store_explicit(&entry->site, collective->site, memory_order_relaxed);
    if (channel->group->spans_nodes) {
        atomic_store_explicit(&entry->verdict, VERDICT_NONE, memory_order_relaxed);
        if (collective->mode != COLLECTIVE_BLOCKING)
            descriptor->flags |= DESCRIPTOR_CALLER_AWAY;
        atomic_store_explicit(&entry->packed_rounds, 0, memory_order_relaxed);
        if (has_host_work(descriptor) && internode_offers_to_assist(channel, collective))
            descriptor->flags |= DESCRIPTOR_OWNS_LANE;
        doorbell_delegate(map, sequence);
    } else if (has_host_work(descriptor)) {
        bool assists = channel->group->assists;
        bool is_blocking = collective->mode == COLLECTIVE_BLOCKING;
        bool is_staged = descriptor->flags & DESCRIPTOR_STAGED;
        if (assists && is_staged)
            descriptor->flags |= DESCRIPTOR_OWNS_LANE;
        if (!assists || !(is_blocking || is_staged))
            doorbell_delegate(map, sequence);
        if (is_blocking && collective == channel_oldest(channel))
            send_input_ahead(channel, collective);
    }
    if (collective_has_stream(collective)) {
        memcpy(entry->payload, &collective->stream.note, sizeof collective->stream.note);
        if (collective->blockers)
            stream_admit(&collective->stream);
    }
    ring_entry_publish(entry, sequence, descriptor);
    uint64_t ticks = clock_ticks();
    atomic_store_explicit(&entry->submitted_ticks, ticks, memory_order_relaxed);
    group_watch_daemon(channel->group);
    /* Sleepers have nothing to do until the last rank arrives, so only that one wakes them. */
    if (doorbell_has_listeners(map, sequence) && have_all_published(channel, sequence)) {
        if (channel->group->spans_nodes)
            doorbell_call_engine(map, sequence);
        else
            doorbell_announce(map, sequence, channel->group->local_rank);
    }
    if (descriptor->flags & DESCRIPTOR_EAGER)
        eager_prepare_next(map, channel->group->local_rank, sequence, descriptor);
    else if (collective_has_stream(collective) && !descriptor_is_gated(descriptor))
        call_gpu_worker(channel, sequence);
    past_call_begin(channel_area(map, channel->group->local_rank), sequence, descriptor,
                    collective->site, ticks);
}

/* Acquires the blockers' results. */
NOINLINE static bool is_unblocked(const gradbus_group *group, struct blockers *blockers) {
    for (; blockers->channels; blockers->channels &= blockers->channels - 1) {
        uint32_t index = (uint32_t)__builtin_ctz(blockers->channels);
        const struct channel *other = group_open_channel(group, index);
        if (sequence_before(atomic_load_explicit(&other->ended_until, memory_order_acquire),
                            blockers->until[index]))
            return false;
    }
    return true;
}

static bool publish_waiting(struct channel *channel) {
    bool has_published = false;
    while (channel_has_unpublished(channel) && !channel->publishes_no_more) {
        struct collective *collective = CONTAINER_OF(channel->unpublished, struct collective, link);
        if ((collective->blockers && !is_unblocked(channel->group, collective->blockers)) ||
            !has_free_entry(channel) || group_page_has_failed(channel->map.group_page))
            break;
        channel->unpublished = collective->link.next;
        publish(channel, collective);
        has_published = true;
    }
    return has_published;
}

NOINLINE static bool channel_publish(struct channel *channel) {
    return publish_waiting(channel);
}

/* Clearing the bit releases the collectives' results. */
NOINLINE static void count_async(struct channel *channel, bool is_new) {
    _Atomic uint32_t *busy = &channel->group->busy_channels;
    if (is_new && channel->async_count++ == 0)
        atomic_fetch_or_explicit(busy, 1U << channel->map.index, memory_order_release);
    if (!is_new && --channel->async_count == 0)
        atomic_fetch_and_explicit(busy, ~(1U << channel->map.index), memory_order_release);
}

void channel_add_dependent(struct channel *channel, const struct channel *dependent,
                           uint64_t until) {
    if (!channel->dependents)
        atomic_store_explicit(&channel->borrowed_timeout_ns, UINT64_MAX, memory_order_relaxed);
    if (!channel->dependents || sequence_before(channel->awaited_until, until))
        channel->awaited_until = until;
    channel->dependents |= 1U << dependent->map.index;
    atomic_store_explicit(&channel->ended_until, channel->operation.sequence, memory_order_release);
}

NOINLINE static void tell_dependents(struct channel *channel) {
    atomic_store_explicit(&channel->ended_until, channel->operation.sequence, memory_order_release);
    atomic_store_explicit(&channel->borrowed_timeout_ns, UINT64_MAX, memory_order_relaxed);
    for (uint32_t left = channel->dependents; left; left &= left - 1)
        doorbell_call_ranks(
            &group_open_channel(channel->group, (uint32_t)__builtin_ctz(left))->map);
    if (channel->operation.sequence == channel->awaited_until)
        channel->dependents = 0;
}

void channel_enqueue(struct channel *channel, struct collective *collective) {
    collective->is_watched = false;
    if (collective->site >= channel->copied_site_bytes)
        sites_copy(collective->site, channel_area(&channel->map, channel->group->local_rank)->sites,
                   &channel->copied_site_bytes);
    collective->sequence = channel_end(channel);
    atomic_store_explicit(&channel->end_sequence, collective->sequence + 1, memory_order_relaxed);
    if (collective->mode != COLLECTIVE_BLOCKING)
        count_async(channel, true);
    list_append(&channel->queue, &collective->link);
    if (!channel_has_unpublished(channel))
        channel->unpublished = &collective->link;
    channel->unattended += is_unattended(collective);
    if (is_unattended(collective) && !collective_has_stream(collective))
        atomic_store_explicit(&channel->host_staging_until, collective->sequence + 1,
                              memory_order_relaxed);
    publish_waiting(channel);
}

void channel_watch(struct channel *channel, struct collective *collective) {
    if (collective->is_watched)
        return;
    if (collective_is_done(collective))
        completions_add(&channel->group->client->completions, &collective->is_done);
    else
        channel->unattended += !is_unattended(collective);
    collective->is_watched = true;
}

COLD static void keep_failure(struct channel *channel, const struct collective *collective) {
    struct failure *failure = &channel->kept_failure;
    bool is_ownerless =
        collective->mode == COLLECTIVE_STREAMED || collective->mode == COLLECTIVE_DETACHED;
    if (is_ownerless && !(collective->descriptor.flags & DESCRIPTOR_REFUSED) && !failure->status) {
        failure->status = collective->status;
        text_copy(failure->text, collective->text, sizeof failure->text);
    }
}

static bool must_hold_stream(const struct channel *channel, const struct collective *failed) {
    return failed->stream.is_holdable && !channel->group->is_failure_known;
}

COLD static void hold_or_release(struct channel *channel, const struct collective *failed) {
    if (must_hold_stream(channel, failed))
        hold_add(channel->hold, &failed->stream, failed->text);
    else
        stream_release(&failed->stream);
}

/* Ends the oldest collective, which its owner may free from then on. `cause` is for a failure. */
static void finish(struct channel *channel, int status, const char *cause) {
    if (channel->unpublished == channel->queue.next)
        channel->unpublished = channel->unpublished->next;
    struct collective *collective =
        CONTAINER_OF(list_pop(&channel->queue), struct collective, link);
    struct operation *operation = &channel->operation;
    collective->status = status;
    if (status < 0) {
        struct text text = {0};
        match_name_operation(&channel->map, operation->sequence, collective->descriptor.kind,
                             &text);
        /* A timeout's text starts with the name of the operation that ran into it. */
        bool is_named = strncmp(cause, text.chars, text.length) == 0;
        text_append(&text, ": %s", cause);
        text_copy(collective->text, is_named ? cause : text.chars, sizeof collective->text);
        keep_failure(channel, collective);
        if (collective_has_stream(collective))
            hold_or_release(channel, collective);
    }
    operation_begin(operation, operation->sequence + 1);
    channel->staging = (struct staging){0};
    channel->stall.last_look_ns = 0;
    channel->is_bound = channel->reads_directly = channel->publishes_no_more = false;
    channel->gpu_phase = GPU_NOT_INVOLVED;
    channel->unattended -= is_unattended(collective);
    collective_release(collective);
    if (collective->mode != COLLECTIVE_BLOCKING)
        count_async(channel, false);
    if (channel->dependents)
        tell_dependents(channel);
    enum collective_mode mode = collective->mode;
    /* The last use of a streamed collective, whose record goes with its slot. */
    if (collective_has_stream(collective))
        atomic_fetch_sub_explicit(&channel->streams.in_flight, 1, memory_order_release);
    if (mode == COLLECTIVE_DETACHED)
        free(collective);
    else if (mode != COLLECTIVE_STREAMED && collective->is_watched)
        completions_add(&channel->group->client->completions, &collective->is_done);
    else if (mode != COLLECTIVE_STREAMED)
        atomic_store_explicit(&collective->is_done, true, memory_order_release);
}

/* Ends an operation that no worker will touch again. */
static bool retire(struct channel *channel, int status, const char *cause) {
    const struct operation *operation = &channel->operation;
    /* An operation with no tasks ends when its last rank arrives, so the clock is not read. */
    uint64_t ticks = channel->is_bound || channel->gpu_phase ? clock_ticks() : 0;
    atomic_store_explicit(&operation_entry(operation, operation->worker)->finished_ticks, ticks,
                          memory_order_relaxed);
    struct ring *ring = &channel->map.page->rings[operation->worker];
    const struct descriptor *call = &channel_oldest(channel)->descriptor;
    channel->bytes += status == 0 ? call->count * dtype_size(call->dtype) : 0;
    atomic_store_explicit(&ring->bytes, channel->bytes, memory_order_relaxed);
    if (ticks || status == GRADBUS_EMISMATCH)
        past_call_end(channel_area(&channel->map, operation->worker), operation->sequence, ticks,
                      status == GRADBUS_EMISMATCH);
    /* Releases this rank's reads of the entries, and comes before its buffers can be freed. */
    atomic_store_explicit(&ring->retired, operation->sequence + 1, memory_order_release);
    finish(channel, status, cause);
    if (channel_has_unpublished(channel))
        channel_publish(channel);
    return true;
}

static void explain_mismatch(const struct channel *channel, struct text *text) {
    const struct operation *operation = &channel->operation;
    if (channel->group->spans_nodes)
        text_append(text, "%.*s", INLINE_BYTES,
                    operation_entry(operation, operation->worker)->payload);
    else
        match_explain_here(operation->descriptors, &channel->map, operation->sequence, text);
}

COLD static bool retire_mismatch(struct channel *channel) {
    struct text text = {0};
    explain_mismatch(channel, &text);
    return retire(channel, GRADBUS_EMISMATCH, text.chars);
}

static int resolve(void *context, uint64_t place, uint64_t bytes, char **address) {
    const struct channel *channel = context;
    return buffers_resolve(&channel->group->client->buffers, place, bytes,
                           channel_oldest(channel)->timeout_ns, address);
}

/* With nobody to return the mismatch to, a later call would carry on with a wrong result. */
COLD static void fail_for_mismatch(struct channel *channel, const struct collective *collective) {
    struct text text = {0};
    match_name_operation(&channel->map, collective->sequence, collective->descriptor.kind, &text);
    text_append(&text, ": ");
    explain_mismatch(channel, &text);
    group_fail(channel->group, GRADBUS_EMISMATCH, text.chars, NULL);
}

/* Takes a step in an operation that involves a stream, once all descriptors are there. The GPU
 * worker is dead before its failure shows, so what it has committed by then is final. */
NOINLINE static bool follow_gpu(struct channel *channel, const struct collective *collective,
                                bool agrees) {
    const struct group_page *group_page = channel->map.group_page;
    bool has_failed = group_page_gpu_has_failed(group_page);
    bool is_done = agrees && streams_is_committed(&channel->streams, &channel->operation,
                                                  channel->group->size);
    channel->gpu_phase = GPU_AWAITS_WORKER;
    if (!agrees && !has_failed && collective->mode == COLLECTIVE_STREAMED) {
        fail_for_mismatch(channel, collective);
        return false;
    }
    if (agrees && !is_done && !has_failed)
        return false;
    if (collective_has_stream(collective)) {
        channel->gpu_phase = is_done ? GPU_COPIES_OUT : GPU_UNWINDS;
        bool releases = is_done || !must_hold_stream(channel, collective);
        if (releases)
            stream_release(&collective->stream);
        if (releases && !stream_has_passed(&collective->stream))
            return false;
        /* Even a mismatch keeps the later calls behind its stream's earlier work. */
        if (!has_failed && !stream_has_arrived(&collective->stream))
            return false;
    }
    if (is_done)
        return retire(channel, 0, NULL);
    if (!has_failed)
        return retire_mismatch(channel);
    ERROR_KEEP();
    int status = group_page_gpu_failure(group_page);
    return retire(channel, status, error_text());
}

/* Equal calls of different graphs never pass the gate. */
static void check_replays(struct channel *channel) {
    const struct operation *operation = &channel->operation;
    struct text text = {0};
    match_name_operation(&channel->map, operation->sequence, operation->descriptors->kind, &text);
    text_append(&text, ": ");
    if (match_explain_replays(operation->descriptors, channel->map.group_page, &text))
        group_fail(channel->group, GRADBUS_EMISMATCH, text.chars, NULL);
}

/* Nobody passes the gate, so it can be cancelled without failing the group, unless a kernel of
 * NCCL's is queued behind it. */
COLD static bool unwind_gate(struct channel *channel, const struct collective *collective) {
    if (collective->stream.is_deferred)
        return retire_mismatch(channel);
    if (collective->mode == COLLECTIVE_STREAMED ||
        collective->descriptor.engine == GPU_ENGINE_NCCL) {
        fail_for_mismatch(channel, collective);
        return false;
    }
    channel->gpu_phase = GPU_UNWINDS;
    stream_cancel(&collective->stream);
    return stream_has_passed(&collective->stream) && retire_mismatch(channel);
}

static enum verdict find_verdict(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    if (channel->group->spans_nodes)
        return ring_entry_verdict(operation_entry(operation, operation->worker));
    if (!operation_gather(operation))
        return VERDICT_NONE;
    operation->descriptors[operation->worker] = collective->descriptor;
    if (!match_agrees(operation->descriptors, operation->ranks))
        return VERDICT_MISMATCH;
    if (channel->is_for_replays && !channel->gpu_phase)
        check_replays(channel);
    return VERDICT_AGREED;
}

/* Takes a step in an operation that runs on the ranks' own streams. On one node they need no ring,
 * so it may have succeeded before it is published. */
NOINLINE static bool follow_gate(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    const struct stream_part *part = &collective->stream;
    uint64_t number = sequence_number(operation->sequence);
    bool is_published = channel->unpublished != &collective->link;
    if (channel->is_for_replays)
        replays_check_overlap(channel);
    bool has_failed = group_page_has_failed(channel->map.group_page);
    if (stream_has_passed(part) &&
        atomic_load_explicit(&part->slot->passed, memory_order_acquire) == number) {
        /* For a replay, this frees the slot. */
        if (is_published || has_failed)
            stream_cancel(part);
        channel->gpu_phase = is_published ? GPU_IN_GATE : GPU_NOT_INVOLVED;
        if (!is_published && has_failed)
            finish(channel, 0, NULL);
        return is_published ? retire(channel, 0, NULL) : has_failed;
    }
    enum verdict verdict = is_published ? find_verdict(channel, collective) : VERDICT_NONE;
    if (verdict == VERDICT_MISMATCH)
        return unwind_gate(channel, collective);
    if (verdict == VERDICT_AGREED)
        channel->gpu_phase = GPU_IN_GATE;
    if (verdict == VERDICT_AGREED && part->is_deferred && !stream_is_agreed(part)) {
        signal_raise(&part->slot->agreed, part->note.base + 1);
        return true;
    }
    /* What a rank saw succeed before the failure, as before it left, is about to succeed here. */
    if (has_failed && streams_any_has_succeeded(&channel->streams, operation->ranks, number))
        channel->gpu_phase = GPU_COPIES_OUT;
    return false;
}

/* Compares the ranks' descriptors, which have all arrived, and starts or ends the operation. */
static bool begin(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    operation->descriptors[operation->worker] = collective->descriptor;
    bool agrees = match_agrees(operation->descriptors, operation->ranks);
    if (collective_has_stream(collective))
        return follow_gpu(channel, collective, agrees);
    if (!agrees)
        return retire_mismatch(channel);
    if (!collective->descriptor.count || collective->descriptor.purpose != PURPOSE_RUN)
        return operation_flags(operation) & DESCRIPTOR_STREAM
                   ? follow_gpu(channel, collective, true)
                   : retire(channel, 0, NULL);
    if (operation_is_eager(operation)) {
        eager_finish(operation, collective->addresses[SEND], collective->addresses[RECV]);
        return retire(channel, 0, NULL);
    }
    bind_own_buffers(channel, collective);
    int status = operation_bind(operation, resolve, channel);
    if (status < 0)
        group_fail_here(channel->group, status);
    channel->is_bound = status == 0;
    return channel->is_bound;
}

NOINLINE static bool run_tasks(struct channel *channel, const struct collective *collective,
                               bool works) {
    struct operation *operation = &channel->operation;
    if (channel->reads_directly) {
        enum direct_step step =
            works ? direct_advance(&channel->direct, operation) : DIRECT_STEP_IDLE;
        channel->reads_directly = step != DIRECT_STEP_MUST_STAGE;
        return step == DIRECT_STEP_ENDED ? retire(channel, 0, NULL) : step != DIRECT_STEP_IDLE;
    }
    bool has_moved = false;
    bool is_staged = collective->descriptor.flags & DESCRIPTOR_STAGED;
    if (works && is_staged)
        has_moved |= staging_fill(&channel->staging, operation);
    if (works && channel->group->assists)
        has_moved |= operation_work(operation);
    if (works && is_staged)
        has_moved |= staging_drain(&channel->staging, operation);
    if (is_staged ? channel->staging.drained == operation->plan.rounds
                  : operation_has_done(operation, operation->plan.rounds))
        return retire(channel, 0, NULL);
    return has_moved;
}

NOINLINE static bool follow_daemon(struct channel *channel, const struct collective *collective,
                                   bool works) {
    struct operation *operation = &channel->operation;
    enum verdict verdict = ring_entry_verdict(operation_entry(operation, operation->worker));
    if (collective_has_stream(collective)) {
        operation->descriptors[operation->worker] = collective->descriptor;
        return verdict && follow_gpu(channel, collective, verdict == VERDICT_AGREED);
    }
    if (verdict == VERDICT_MISMATCH)
        return retire_mismatch(channel);
    if (collective->descriptor.purpose != PURPOSE_RUN)
        return verdict && retire(channel, 0, NULL);
    enum internode_step step = internode_advance(channel, collective, verdict, works);
    return step == INTERNODE_DONE ? retire(channel, 0, NULL) : step == INTERNODE_MOVED;
}

bool channel_advance(struct channel *channel, bool works) {
    bool has_moved = channel_has_unpublished(channel) && channel_publish(channel);
    const struct collective *collective = channel_oldest(channel);
    struct operation *operation = &channel->operation;
    if (collective && descriptor_is_gated(&collective->descriptor))
        return follow_gate(channel, collective) || has_moved;
    if (!collective || channel->unpublished == &collective->link)
        return has_moved;
    if (channel->is_bound)
        return run_tasks(channel, collective, works) || has_moved;
    if (channel->group->spans_nodes)
        return follow_daemon(channel, collective, works) || has_moved;
    return (operation_gather(operation) && begin(channel, collective)) || has_moved;
}

bool channel_release_streams(const struct channel *channel) {
    bool is_copying = false;
    LIST_FOR_EACH (link, &channel->queue) {
        const struct collective *collective = CONTAINER_OF(link, struct collective, link);
        /* Its copies would overwrite what a host operation, which can still succeed, is reading. */
        bool is_held =
            collective_is_held(collective) && !group_page_has_failed(channel->map.group_page);
        if (!collective_has_stream(collective) || is_held)
            continue;
        stream_cancel(&collective->stream);
        if (must_hold_stream(channel, collective))
            continue;
        stream_release(&collective->stream);
        is_copying |= stream_is_copying(&collective->stream);
    }
    return is_copying;
}

struct failed_group {
    struct late_writer writer;
    gradbus_group *group;
};

static bool has_late_workers(const struct late_writer *writer) {
    const gradbus_group *group = CONTAINER_OF(writer, struct failed_group, writer)->group;
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        if (channel_has_late_workers(channel))
            return true;
    return false;
}

static void failed_group_free(struct late_writer *writer) {
    struct failed_group *failed = CONTAINER_OF(writer, struct failed_group, writer);
    group_unref(failed->group);
    free(failed);
}

/* Keeps the buffer out of use while a worker of the failed group may still write to it. The buffer
 * holds a reference to the group until that ends or it is freed. */
COLD static void quarantine_begin(struct buffer *buffer, gradbus_group *group) {
    struct failed_group *failed = malloc(sizeof *failed);
    if (failed) {
        group_ref(group);
        *failed = (struct failed_group){{has_late_workers, failed_group_free}, group};
    }
    buffer_quarantine(buffer, failed ? &failed->writer : NULL);
}

void channel_fail_all(struct channel *channel, bool quarantines) {
    struct failure failure;
    group_read_failure(channel->group, channel_oldest(channel)->timeout_ns, &failure);
    size_t length = strlen(failure.text);
    if (channel_release_streams(channel))
        text_copy(failure.text + length, STILL_COPYING_ADVICE, sizeof failure.text - length);
    for (const struct collective *collective; (collective = channel_oldest(channel));) {
        if (quarantines && collective->buffers[RECV] &&
            !descriptor_is_gated(&collective->descriptor) &&
            channel->unpublished != &collective->link)
            quarantine_begin(collective->buffers[RECV], channel->group);
        finish(channel, failure.status, failure.text);
    }
}

bool channel_has_late_workers(const struct channel *channel) {
    const struct connection *connection = &channel->group->client->connection;
    bool is_daemon_gone =
        atomic_load_explicit(&connection->loss, memory_order_relaxed) == LOSS_HUNG_UP;
    /* A GPU worker outlives its daemon by a moment. */
    bool has_gpu = atomic_load_explicit(&channel->streams.signals, memory_order_relaxed) != NULL;
    return stall_has_claimants(&channel->map, !is_daemon_gone || has_gpu);
}

#include "libclient/core/channel.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "collective/eager.h"
#include "collective/match.h"
#include "libclient/core/gpu_steps.h"
#include "libclient/core/internode.h"
#include "libclient/core/publishing.h"
#include "libclient/core/replays.h"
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

void channel_add_dependent(struct channel *channel, const struct channel *dependent,
                           uint64_t until) {
    if (!channel->dependents)
        atomic_store_explicit(&channel->borrowed_timeout_ns, UINT64_MAX, memory_order_relaxed);
    if (!channel->dependents || sequence_before(channel->awaited_until, until))
        channel->awaited_until = until;
    channel->dependents |= 1U << dependent->map.index;
    atomic_store_explicit(&channel->ended_until, channel->operation.sequence, memory_order_release);
}

/* Clearing the bit releases the collectives' results. */
NOINLINE static void uncount_async(struct channel *channel) {
    if (--channel->async_count == 0)
        atomic_fetch_and_explicit(&channel->group->busy_channels, ~(1U << channel->map.index),
                                  memory_order_release);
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

void channel_watch(struct channel *channel, struct collective *collective) {
    if (collective->is_watched)
        return;
    if (collective_is_done(collective))
        completions_add(&channel->group->client->completions, &collective->is_done);
    else
        channel->unattended += !collective_is_unattended(collective);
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

COLD static void hold_or_release(struct channel *channel, const struct collective *failed) {
    if (channel_must_hold_stream(channel, failed))
        hold_add(channel->hold, &failed->stream, failed->text);
    else
        stream_release(&failed->stream);
}

void channel_finish(struct channel *channel, int status, const char *cause) {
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
    channel->unattended -= collective_is_unattended(collective);
    collective_release(collective);
    if (collective->mode != COLLECTIVE_BLOCKING)
        uncount_async(channel);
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

bool channel_retire(struct channel *channel, int status, const char *cause) {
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
    channel_finish(channel, status, cause);
    if (channel_has_unpublished(channel))
        channel_publish(channel);
    return true;
}

void channel_explain_mismatch(const struct channel *channel, struct text *text) {
    const struct operation *operation = &channel->operation;
    if (channel->group->spans_nodes)
        text_append(text, "%.*s", INLINE_BYTES,
                    operation_entry(operation, operation->worker)->payload);
    else
        match_explain_here(operation->descriptors, &channel->map, operation->sequence, text);
}

COLD bool channel_retire_mismatch(struct channel *channel) {
    struct text text = {0};
    channel_explain_mismatch(channel, &text);
    return channel_retire(channel, GRADBUS_EMISMATCH, text.chars);
}

static int resolve(void *context, uint64_t place, uint64_t bytes, char **address) {
    const struct channel *channel = context;
    return buffers_resolve(&channel->group->client->buffers, place, bytes,
                           channel_oldest(channel)->timeout_ns, address);
}

/* Compares the ranks' descriptors, which have all arrived, and starts or ends the operation. */
static bool begin(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    operation->descriptors[operation->worker] = collective->descriptor;
    bool agrees = match_agrees(operation->descriptors, operation->ranks);
    if (collective_has_stream(collective))
        return follow_gpu(channel, collective, agrees);
    if (!agrees)
        return channel_retire_mismatch(channel);
    if (!collective->descriptor.count || collective->descriptor.purpose != PURPOSE_RUN)
        return operation_flags(operation) & DESCRIPTOR_STREAM
                   ? follow_gpu(channel, collective, true)
                   : channel_retire(channel, 0, NULL);
    if (operation_is_eager(operation)) {
        eager_finish(operation, collective->addresses[SEND], collective->addresses[RECV]);
        return channel_retire(channel, 0, NULL);
    }
    channel_bind_own_buffers(channel, collective);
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
        return step == DIRECT_STEP_ENDED ? channel_retire(channel, 0, NULL)
                                         : step != DIRECT_STEP_IDLE;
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
        return channel_retire(channel, 0, NULL);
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
        return channel_retire_mismatch(channel);
    if (collective->descriptor.purpose != PURPOSE_RUN)
        return verdict && channel_retire(channel, 0, NULL);
    enum internode_step step = internode_advance(channel, collective, verdict, works);
    return step == INTERNODE_DONE ? channel_retire(channel, 0, NULL) : step == INTERNODE_MOVED;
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

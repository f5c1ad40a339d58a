#include "libclient/core/publishing.h"

#include "base/clock.h"
#include "collective/eager.h"
#include "libclient/core/internode.h"
#include "libclient/core/sites.h"
#include "shm/doorbell.h"
#include "shm/past_calls.h"

static bool has_host_work(const struct descriptor *descriptor) {
    return descriptor->count && descriptor->purpose == PURPOSE_RUN &&
           !(descriptor->flags & (DESCRIPTOR_REFUSED | DESCRIPTOR_STREAM));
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
        channel_bind_own_buffers(channel, collective);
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

NOINLINE bool channel_publish(struct channel *channel) {
    return publish_waiting(channel);
}

NOINLINE static void count_async(struct channel *channel) {
    if (channel->async_count++ == 0)
        atomic_fetch_or_explicit(&channel->group->busy_channels, 1U << channel->map.index,
                                 memory_order_release);
}

void channel_enqueue(struct channel *channel, struct collective *collective) {
    collective->is_watched = false;
    if (collective->site >= channel->copied_site_bytes)
        sites_copy(collective->site, channel_area(&channel->map, channel->group->local_rank)->sites,
                   &channel->copied_site_bytes);
    collective->sequence = channel_end(channel);
    atomic_store_explicit(&channel->end_sequence, collective->sequence + 1, memory_order_relaxed);
    if (collective->mode != COLLECTIVE_BLOCKING)
        count_async(channel);
    list_append(&channel->queue, &collective->link);
    if (!channel_has_unpublished(channel))
        channel->unpublished = &collective->link;
    channel->unattended += collective_is_unattended(collective);
    if (collective_is_unattended(collective) && !collective_has_stream(collective))
        atomic_store_explicit(&channel->host_staging_until, collective->sequence + 1,
                              memory_order_relaxed);
    publish_waiting(channel);
}

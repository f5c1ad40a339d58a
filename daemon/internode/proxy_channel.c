#include "daemon/internode/proxy_channel.h"

#include <stdlib.h>

#include "collective/assist.h"
#include "collective/match.h"
#include "daemon/internode/envelopes.h"
#include "daemon/internode/internode.h"
#include "daemon/internode/pipeline.h"
#include "shm/doorbell.h"
#include "shm/place.h"
#include "shm/signals.h"

/* The least space for data in all of the other nodes' envelopes together. */
#define ENCLOSED_BYTES (32 * KIB)
_Static_assert(ENCLOSED_BYTES < LEAST_ASSISTED_BYTES, "an envelope never takes from the outbox");

/* For the exchange of the GPU workers' notices: see shm/gpu_mailbox.h. */
struct relay {
    struct notice *notices; /* by node; copies, since ranks can write to the mailbox */
    size_t received;
    uint64_t exchanged;
    bool is_busy;
    struct transport_batch batch;
};

struct proxy_channel {
    struct channel_runner runner;
    struct channel *channel;
    const struct internode *internode;
    struct operation operation; /* of this node's ranks */
    enum { GATHERING, PREPARING, COMPARING, EXPLAINING, MOVING_DATA } phase;
    bool is_enclosed; /* the data travels in the envelopes */
    _Atomic uint64_t ended_until;
    struct descriptor *world; /* by rank */

    _Atomic uint64_t last_assisted; /* the number of an operation, or 0 */
    size_t enclosed_bytes;          /* the most data in one envelope */
    struct envelopes envelopes;
    struct pipeline pipeline;
    struct relay relay;
    struct charge scratch_charge;
    _Atomic uint64_t gpu_scratch_wanted; /* a copy of the mailbox's, which ranks could change */
    uint64_t told_scratch_bytes;
};

/* The transport has gone by now. */
static void free_runner(struct channel_runner *runner) {
    struct proxy_channel *proxy_channel = CONTAINER_OF(runner, struct proxy_channel, runner);
    pipeline_deinit(&proxy_channel->pipeline);
    charge_release(&proxy_channel->scratch_charge);
    operation_deinit(&proxy_channel->operation);
    free(proxy_channel->relay.notices);
    free(proxy_channel->world);
    envelopes_deinit(&proxy_channel->envelopes);
    free(proxy_channel);
}

struct proxy_channel *proxy_channel_of(const struct channel *channel) {
    return CONTAINER_OF(channel->runner, struct proxy_channel, runner);
}

int proxy_channel_new(struct channel *channel) {
    const struct internode *internode = internode_of(channel->group);
    const struct placement *placement = &internode->placement;
    struct proxy_channel *proxy_channel = calloc(1, sizeof *proxy_channel);
    if (!proxy_channel)
        return ERROR_NO_MEMORY();
    proxy_channel->channel = channel;
    proxy_channel->internode = internode;
    atomic_init(&proxy_channel->ended_until, FIRST_SEQUENCE);
    uint32_t others = placement->nodes - 1;
    proxy_channel->enclosed_bytes = MAX(
        ENCLOSED_BYTES / others, MIN(ROUTE_MESSAGE_COST_BYTES, ROUTE_MOST_DIRECT_BYTES / others));
    int status = envelopes_init(&proxy_channel->envelopes, placement,
                                placement->most_local * sizeof(struct descriptor) +
                                    MAX(proxy_channel->enclosed_bytes, sizeof(struct sides)));
    proxy_channel->world = calloc(placement->ranks, sizeof *proxy_channel->world);
    proxy_channel->pipeline = (struct pipeline){
        &proxy_channel->operation, placement, channel->group->options & GRADBUS_JOIN_F32_PARTIALS,
        calloc(MAX(placement->nodes, placement->most_local), sizeof(char *)),
        .finished_until = FIRST_SEQUENCE};
    if (status < 0 || !proxy_channel->world || !proxy_channel->pipeline.sources ||
        operation_init(&proxy_channel->operation, &channel->map, WORKER_ENGINE, 0) < 0) {
        free_runner(&proxy_channel->runner);
        return ERROR_NO_MEMORY();
    }
    proxy_channel->runner.free = free_runner;
    channel->runner = &proxy_channel->runner;
    return 0;
}

static struct signal_page *signals_of(const struct channel *channel) {
    return atomic_load_explicit(&channel->signal_page, memory_order_acquire);
}

static struct gpu_mailbox *gpu_mailbox_in(const struct channel *channel) {
    return signals_of(channel) ? gpu_mailbox_of(signals_of(channel), channel->map.group_page->size)
                               : NULL;
}

uint64_t proxy_channel_finished_until(const struct proxy_channel *proxy_channel) {
    const struct gpu_mailbox *mailbox = gpu_mailbox_in(proxy_channel->channel);
    uint64_t until =
        atomic_load_explicit(&proxy_channel->pipeline.finished_until, memory_order_acquire);
    /* The GPU worker may be one operation ahead of the proxy. */
    return until + (mailbox && atomic_load_explicit(&mailbox->finished_until,
                                                    memory_order_acquire) == until + 1);
}

uint64_t proxy_channel_ended_until(const struct proxy_channel *proxy_channel) {
    return atomic_load_explicit(&proxy_channel->ended_until, memory_order_acquire);
}

uint64_t proxy_channel_last_passed(const struct channel *channel) {
    return channel && signals_of(channel)
               ? signals_last_passed(signals_of(channel), channel->map.group_page->size)
               : 0;
}

bool proxy_channel_wants_scratch(struct proxy_channel *proxy_channel) {
    uint64_t told = proxy_channel->told_scratch_bytes;
    proxy_channel->told_scratch_bytes =
        atomic_load_explicit(&proxy_channel->pipeline.budget.wanted, memory_order_relaxed) +
        atomic_load_explicit(&proxy_channel->gpu_scratch_wanted, memory_order_relaxed);
    return proxy_channel->told_scratch_bytes != told;
}

static int charge_up_to(struct proxy_channel *proxy_channel, enum resource resource,
                        const _Atomic uint64_t *wanted, _Atomic uint64_t *charged) {
    struct charge *charge = &proxy_channel->scratch_charge;
    uint64_t bytes = atomic_load_explicit(wanted, memory_order_relaxed);
    if (bytes <= charge->amounts[resource])
        return 0;
    int status = charge_add(charge, &proxy_channel->channel->group->job->payer, resource,
                            bytes - charge->amounts[resource]);
    if (status < 0)
        return ERROR(status, "channel %u needs scratch between nodes: %s",
                     proxy_channel->channel->map.index, error_text());
    atomic_store_explicit(charged, bytes, memory_order_relaxed);
    return 1;
}

int proxy_channel_charge_scratch(struct proxy_channel *proxy_channel) {
    struct scratch_budget *budget = &proxy_channel->pipeline.budget;
    struct gpu_mailbox *mailbox = gpu_mailbox_in(proxy_channel->channel);
    int on_host = charge_up_to(proxy_channel, RESOURCE_MEMORY, &budget->wanted, &budget->charged);
    if (on_host < 0 || !mailbox)
        return on_host;
    int on_gpu = charge_up_to(proxy_channel, RESOURCE_GPU_MEMORY,
                              &proxy_channel->gpu_scratch_wanted, &mailbox->scratch.charged);
    return on_gpu ? on_gpu : on_host;
}

static bool is_stream_ready(const struct channel *channel, uint32_t local_rank,
                            const struct ring_entry *entry, unsigned flags, uint64_t round) {
    return signals_of(channel) &&
           signals_is_ready(signals_of(channel), local_rank, signal_note_of(entry), flags, round);
}

static enum tardiness assess_unpublished(const struct channel_map *map, uint32_t local_rank,
                                         uint64_t sequence) {
    /* While the rings are full, only those who keep them so are late. */
    if (!sequence_before(sequence, ring_first_needed(map) + RING_ENTRIES))
        return ring_keeps_out(map, local_rank, sequence) ? TARDY_ABSENT : TARDY_NOT;
    return ring_is_held(map, local_rank, sequence) ? TARDY_HELD : TARDY_ABSENT;
}

static bool have_all_called(const struct channel_map *map, uint64_t sequence) {
    for (uint32_t local_rank = 0; local_rank < map->group_page->size; local_rank++)
        if (!ring_entry_holds(ring_entry(map, local_rank, sequence), sequence))
            return false;
    return true;
}

/* Whether the rank could stage or pack that round of host data, and has not. */
static bool holds_round_up(const struct channel *channel, const struct ring_entry *entry,
                           unsigned flags, uint64_t sequence, uint64_t round) {
    bool has_staged = atomic_load_explicit(&entry->staged_rounds, memory_order_relaxed) > round;
    if (atomic_load_explicit(&proxy_channel_of(channel)->last_assisted, memory_order_relaxed) ==
        sequence_number(sequence))
        return !has_staged ||
               (ring_entry_verdict(entry) == VERDICT_AGREED &&
                atomic_load_explicit(&entry->packed_rounds, memory_order_relaxed) <= round &&
                assist_rounds(&channel->map, sequence).staged > round);
    return (flags & DESCRIPTOR_STAGED) && !has_staged &&
           (!(flags & DESCRIPTOR_OWNS_LANE) || have_all_called(&channel->map, sequence));
}

enum tardiness proxy_channel_assess(const struct channel *channel, uint32_t local_rank,
                                    uint64_t sequence) {
    const struct ring_entry *entry = ring_entry(&channel->map, local_rank, sequence);
    if (sequence_before(sequence, ring_retired(&channel->map, local_rank)))
        return TARDY_NOT;
    if (!ring_entry_holds(entry, sequence))
        return assess_unpublished(&channel->map, local_rank, sequence);
    struct descriptor call;
    ring_entry_copy(entry, &call);
    const struct ring_entry *first = ring_entry(&channel->map, 0, sequence);
    /* The stamp acquires the lane word, which until then is an earlier operation's. */
    uint64_t round =
        ring_entry_holds(first, sequence)
            ? lane_rounds_done(atomic_load_explicit(&first->lane, memory_order_relaxed), sequence)
            : 0;
    bool is_slow = call.flags & DESCRIPTOR_STREAM
                       ? !is_stream_ready(channel, local_rank, entry, call.flags, round)
                       : holds_round_up(channel, entry, call.flags, sequence, round);
    /* Entries are reused once the operation has finished. The fence keeps the reads of them before
     * the look at that. */
    atomic_thread_fence(memory_order_acquire);
    uint64_t finished_until = descriptor_is_gated(&call)
                                  ? ring_retired(&channel->map, local_rank)
                                  : proxy_channel_finished_until(proxy_channel_of(channel));
    return is_slow && !sequence_before(sequence, finished_until) ? TARDY_SLOW : TARDY_NOT;
}

static int corrupt(const struct proxy_channel *proxy_channel) {
    const struct operation *operation = &proxy_channel->operation;
    struct text name = {0};
    match_name_operation(operation->map, operation->sequence, operation->descriptors->kind, &name);
    return ERROR(GRADBUS_EPROTOCOL, "%s is corrupt: %s", name.chars, error_text());
}

static int bind(struct proxy_channel *proxy_channel) {
    struct operation *operation = &proxy_channel->operation;
    struct group *group = proxy_channel->channel->group;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        const struct descriptor *call = &operation->descriptors[local_rank];
        for (enum side side = SEND; side < SIDE_COUNT; side++)
            if (!side_is_staged(call, side) &&
                shape_uses(call, side, group->members[local_rank].rank) &&
                heap_resolve(&group->job->heap, side == SEND ? call->send : call->recv,
                             shape_bytes(call, side, group->size),
                             &operation->buffers[side][local_rank]) < 0)
                return corrupt(proxy_channel);
    }
    return 0;
}

static bool is_only_matched(const struct descriptor *call) {
    return call->purpose != PURPOSE_RUN || descriptor_is_gated(call);
}

static int gather(struct proxy_channel *proxy_channel) {
    struct operation *operation = &proxy_channel->operation;
    struct pipeline *pipeline = &proxy_channel->pipeline;
    if (!operation_gather(operation))
        return PROXY_CHANNEL_WAITS;
    proxy_channel->phase = PREPARING;
    proxy_channel->is_enclosed = pipeline->is_assisted = false;
    /* Ranks that offer to assist wait to see each other's calls. */
    if (operation_flags(operation) & DESCRIPTOR_OWNS_LANE)
        doorbell_call_ranks(operation->map);
    const struct descriptor *call = operation->descriptors;
    if (!match_agrees(call, operation->ranks))
        return PROXY_CHANNEL_MOVED;
    enum refusal refusal = shape_check(call, pipeline->placement->ranks);
    if (refusal) {
        error_format("the rings hold %s", refusal_text(refusal));
        return corrupt(proxy_channel);
    }
    pipeline_begin(pipeline);
    if (!call->count || call->kind == KIND_BARRIER || (call->tag & TAG_GPU) ||
        is_only_matched(call))
        return PROXY_CHANNEL_MOVED;
    struct route route;
    route_init(&route, pipeline->placement, call, pipeline->cut.span_bytes, pipeline->is_wide);
    proxy_channel->is_enclosed = pipeline->cut.rounds == 1 && route_largest_contribution(&route) <=
                                                                  proxy_channel->enclosed_bytes;
    pipeline->is_assisted = assist_is_unanimous(operation) &&
                            assist_suits(call, proxy_channel->channel->group->options);
    if (pipeline->is_assisted)
        atomic_store_explicit(&proxy_channel->last_assisted, sequence_number(operation->sequence),
                              memory_order_relaxed);
    int status = bind(proxy_channel);
    return status < 0 ? status : PROXY_CHANNEL_MOVED;
}

static size_t heading_bytes(const struct proxy_channel *proxy_channel, uint32_t node) {
    return placement_count(&proxy_channel->internode->placement, node) * sizeof(struct descriptor);
}

/* With no data, the envelope is all that the other nodes wait for. So it waits for the streams. */
static bool are_streams_there(const struct proxy_channel *proxy_channel) {
    const struct operation *operation = &proxy_channel->operation;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        const struct descriptor *call = &operation->descriptors[local_rank];
        if ((call->flags & DESCRIPTOR_STREAM) && !call->count && !descriptor_is_gated(call) &&
            !is_stream_ready(proxy_channel->channel, local_rank,
                             operation_entry(operation, local_rank), 0, 0))
            return false;
    }
    return true;
}

static int prepare(struct proxy_channel *proxy_channel, struct transport *transport) {
    const struct operation *operation = &proxy_channel->operation;
    const struct placement *placement = &proxy_channel->internode->placement;
    if (!are_streams_there(proxy_channel))
        return PROXY_CHANNEL_POLLS;
    int packed = proxy_channel->is_enclosed
                     ? pipeline_pack_only_round(&proxy_channel->pipeline, transport)
                     : 1;
    if (packed <= 0)
        return packed < 0 ? packed : PROXY_CHANNEL_WAITS;
    struct envelope *own = envelope_of(&proxy_channel->envelopes, placement->own);
    size_t heading = heading_bytes(proxy_channel, placement->own);
    memcpy(own->data, operation->descriptors, heading);
    own->bytes = heading;
    if (proxy_channel->is_enclosed) {
        const struct route *route = &proxy_channel->pipeline.slots->route;
        struct contribution contribution = route_contribution(route, placement->own);
        memcpy(own->data + heading, route->scratch + contribution.offset, contribution.bytes);
        own->bytes += contribution.bytes;
    }
    envelopes_send(&proxy_channel->envelopes, transport, leg_tag(operation, LEG_ENVELOPE, 0));
    proxy_channel->phase = COMPARING;
    return PROXY_CHANNEL_MOVED;
}

static int move_on(struct proxy_channel *proxy_channel) {
    struct timing *timing =
        channel_timing(proxy_channel->channel, proxy_channel->operation.sequence);
    atomic_store_explicit(&timing->work_ticks, proxy_channel->pipeline.work_ticks,
                          memory_order_relaxed);
    proxy_channel->pipeline.work_ticks = 0;
    timing_note(&timing->ended_ticks);
    operation_begin(&proxy_channel->operation, proxy_channel->operation.sequence + 1);
    atomic_store_explicit(&proxy_channel->ended_until, proxy_channel->operation.sequence,
                          memory_order_release);
    proxy_channel->phase = GATHERING;
    return PROXY_CHANNEL_MOVED;
}

static void give_verdict(const struct operation *operation, enum verdict verdict) {
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++)
        atomic_store_explicit(&operation_entry(operation, local_rank)->verdict, verdict,
                              memory_order_release);
}

/* Once its last rank has the verdict, the operation's entries may be reused. */
static int report_match(struct proxy_channel *proxy_channel) {
    const struct operation *operation = &proxy_channel->operation;
    struct signal_page *signals = signals_of(proxy_channel->channel);
    atomic_store_explicit(&proxy_channel->pipeline.finished_until, operation->sequence + 1,
                          memory_order_release);
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++) {
        struct ring_entry *entry = operation_entry(operation, local_rank);
        struct signal_note note = signal_note_of(entry);
        atomic_store_explicit(&entry->verdict, VERDICT_AGREED, memory_order_release);
        if (signals && (operation->descriptors[local_rank].flags & DESCRIPTOR_STREAM))
            signal_raise(&signals_slot(signals, local_rank, &note)->agreed, note.base + 1);
    }
    doorbell_wake_ranks(operation->map);
    return move_on(proxy_channel);
}

COLD static int report_mismatch(struct proxy_channel *proxy_channel, const char *explanation) {
    const struct operation *operation = &proxy_channel->operation;
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++)
        text_copy(operation_entry(operation, local_rank)->payload, explanation, INLINE_BYTES);
    atomic_store_explicit(&proxy_channel->pipeline.finished_until, operation->sequence + 1,
                          memory_order_release);
    give_verdict(operation, VERDICT_MISMATCH);
    doorbell_wake_ranks(operation->map);
    return move_on(proxy_channel);
}

/* Both return false if an envelope has the wrong length. */
static bool take_calls(struct proxy_channel *proxy_channel) {
    const struct placement *placement = &proxy_channel->internode->placement;
    for (uint32_t node = 0; node < placement->nodes; node++) {
        const struct envelope *envelope = envelope_of(&proxy_channel->envelopes, node);
        if (envelope->bytes < heading_bytes(proxy_channel, node))
            return false;
        for (uint32_t local_rank = 0; local_rank < placement_count(placement, node); local_rank++)
            memcpy(&proxy_channel->world[placement_rank(placement, node, local_rank)],
                   envelope->data + local_rank * sizeof(struct descriptor),
                   sizeof(struct descriptor));
    }
    return true;
}

static bool take_enclosed_data(struct proxy_channel *proxy_channel) {
    const struct pipeline_slot *slot = proxy_channel->pipeline.slots;
    FOR_EACH_OTHER_NODE (node, &proxy_channel->internode->placement) {
        const struct envelope *envelope = envelope_of(&proxy_channel->envelopes, node);
        size_t heading = heading_bytes(proxy_channel, node);
        if (envelope->bytes != heading + route_contribution(&slot->route, node).bytes)
            return false;
        route_take_contribution(&slot->route, node, envelope->data + heading);
    }
    return true;
}

COLD static int garbled(const struct proxy_channel *proxy_channel) {
    error_format("a node's message has the wrong length");
    return corrupt(proxy_channel);
}

/* Every node has found the same mismatch, and only a rank's own node knows its site. So they
 * exchange envelopes once more. */
COLD static int send_sites(struct proxy_channel *proxy_channel, struct transport *transport) {
    const struct operation *operation = &proxy_channel->operation;
    const struct placement *placement = &proxy_channel->internode->placement;
    struct sides sides =
        match_explain(proxy_channel->world, &proxy_channel->internode->world, &(struct text){0});
    for (uint32_t local_rank = 0; local_rank < operation->ranks; local_rank++)
        for (size_t side = 0; side < sides.count; side++)
            if (sides.ranks[side] == placement_rank(placement, placement->own, local_rank))
                sides.sites[side] = call_site_of(operation->map, local_rank, operation->sequence);
    struct envelope *own = envelope_of(&proxy_channel->envelopes, placement->own);
    own->bytes = sizeof sides.sites;
    memcpy(own->data, sides.sites, own->bytes);
    envelopes_send(&proxy_channel->envelopes, transport,
                   leg_tag(operation, LEG_ENVELOPE, MAX_NETWORK_THREADS));
    proxy_channel->phase = EXPLAINING;
    return PROXY_CHANNEL_MOVED;
}

COLD static int explain_mismatch(struct proxy_channel *proxy_channel, struct transport *transport) {
    const struct internode *internode = proxy_channel->internode;
    enum envelopes_state state = envelopes_advance(&proxy_channel->envelopes, transport);
    if (state < ENVELOPES_ARRIVED)
        return state == ENVELOPES_MOVED ? PROXY_CHANNEL_MOVED : PROXY_CHANNEL_WAITS;
    if (state == ENVELOPES_GARBLED)
        return garbled(proxy_channel);
    struct text text = {0};
    struct sides sides = match_explain(proxy_channel->world, &internode->world, &text);
    for (size_t side = 0; side < sides.count; side++) {
        const struct envelope *envelope =
            envelope_of(&proxy_channel->envelopes, internode->placement.node_of[sides.ranks[side]]);
        if (envelope->bytes != sizeof sides.sites)
            return garbled(proxy_channel);
        text_copy(sides.sites[side].chars, envelope->data + side * SITE_BYTES, SITE_BYTES);
    }
    match_explain_sites(&sides, &internode->world, &text);
    return report_mismatch(proxy_channel, text.chars);
}

static int compare_calls(struct proxy_channel *proxy_channel, struct transport *transport) {
    const struct operation *operation = &proxy_channel->operation;
    enum envelopes_state state = envelopes_advance(&proxy_channel->envelopes, transport);
    if (state < ENVELOPES_ARRIVED)
        return state == ENVELOPES_MOVED ? PROXY_CHANNEL_MOVED : PROXY_CHANNEL_WAITS;
    timing_note(&channel_timing(proxy_channel->channel, operation->sequence)->agreed_ticks);
    if (state == ENVELOPES_GARBLED || !take_calls(proxy_channel))
        return garbled(proxy_channel);
    const struct group_page *world = &proxy_channel->internode->world;
    if (!match_agrees(proxy_channel->world, proxy_channel->internode->placement.ranks))
        return send_sites(proxy_channel, transport);
    if (is_only_matched(operation->descriptors)) {
        struct text text = {0};
        return match_explain_replays(proxy_channel->world, world, &text)
                   ? report_mismatch(proxy_channel, text.chars)
                   : report_match(proxy_channel);
    }
    if (proxy_channel->is_enclosed && !take_enclosed_data(proxy_channel))
        return garbled(proxy_channel);
    give_verdict(operation, VERDICT_AGREED);
    if (proxy_channel->pipeline.is_assisted)
        doorbell_call_ranks(operation->map);
    proxy_channel->phase = MOVING_DATA;
    return PROXY_CHANNEL_MOVED;
}

static void relay_parcels(struct proxy_channel *proxy_channel, struct gpu_mailbox *mailbox,
                          struct transport *transport, uint64_t tag) {
    const struct placement *placement = &proxy_channel->internode->placement;
    struct transport_batch *batch = &proxy_channel->relay.batch;
    struct parcels *parcels = parcels_of(mailbox, placement->nodes);
    uint64_t most = parcel_capacity(placement->nodes);
    FOR_EACH_OTHER_NODE (node, placement) {
        uint64_t in = atomic_load_explicit(&parcels->bytes[PARCEL_IN][node], memory_order_relaxed);
        uint64_t out =
            atomic_load_explicit(&parcels->bytes[PARCEL_OUT][node], memory_order_relaxed);
        if (in)
            transport_receive(transport, node, tag,
                              parcel_data(parcels, placement->nodes, PARCEL_IN, node),
                              MIN(in, most), NULL, batch);
        if (out)
            transport_send(transport, node, tag,
                           parcel_data(parcels, placement->nodes, PARCEL_OUT, node), MIN(out, most),
                           batch);
    }
}

static int relay_notices(struct proxy_channel *proxy_channel, struct gpu_mailbox *mailbox,
                         struct transport *transport) {
    const struct placement *placement = &proxy_channel->internode->placement;
    struct relay *relay = &proxy_channel->relay;
    if (relay->is_busy && !relay->batch.pending) {
        memcpy(mailbox->all, relay->notices, placement->nodes * sizeof *relay->notices);
        atomic_store_explicit(&mailbox->answered, ++relay->exchanged, memory_order_release);
        relay->is_busy = false;
        return PROXY_CHANNEL_MOVED;
    }
    if (relay->is_busy ||
        atomic_load_explicit(&mailbox->asked, memory_order_acquire) != relay->exchanged + 1)
        return PROXY_CHANNEL_WAITS;
    if (!relay->notices)
        relay->notices = calloc(placement->nodes, sizeof *relay->notices);
    if (!relay->notices)
        return ERROR(GRADBUS_ENOMEM, "the daemon is out of memory");
    struct notice *own = &relay->notices[placement->own];
    size_t bytes = *(volatile const uint32_t *)&mailbox->own_bytes;
    bytes = MIN(bytes, sizeof *own);
    memcpy(own, &mailbox->own, bytes);
    uint64_t tag =
        leg_tag(&proxy_channel->operation, LEG_WORKER, relay->exchanged * MAX_NETWORK_THREADS);
    FOR_EACH_OTHER_NODE (node, placement) {
        transport_send(transport, node, tag, own, bytes, &relay->batch);
        transport_receive(transport, node, tag, &relay->notices[node], sizeof *own,
                          &relay->received, &relay->batch);
    }
    if (proxy_channel->channel->group->avoids_nccl)
        relay_parcels(proxy_channel, mailbox, transport, tag + 1);
    relay->is_busy = true;
    return PROXY_CHANNEL_MOVED;
}

static int serve_worker(struct proxy_channel *proxy_channel, struct transport *transport) {
    const struct operation *operation = &proxy_channel->operation;
    struct gpu_mailbox *mailbox = gpu_mailbox_in(proxy_channel->channel);
    if (!mailbox)
        return PROXY_CHANNEL_WAITS;
    uint64_t wanted = atomic_load_explicit(&mailbox->scratch.wanted, memory_order_relaxed);
    atomic_store_explicit(&proxy_channel->gpu_scratch_wanted, MIN(wanted, MAX_BUFFER_BYTES),
                          memory_order_relaxed);
    /* The word in the mailbox, since the ranks do not wait for the proxy to read their entries. */
    if (!proxy_channel->relay.is_busy &&
        atomic_load_explicit(&mailbox->ended_until, memory_order_acquire) ==
            operation->sequence + 1) {
        atomic_store_explicit(&proxy_channel->pipeline.finished_until, operation->sequence + 1,
                              memory_order_release);
        return move_on(proxy_channel);
    }
    return relay_notices(proxy_channel, mailbox, transport);
}

static int move_data(struct proxy_channel *proxy_channel, struct transport *transport) {
    struct pipeline *pipeline = &proxy_channel->pipeline;
    const struct descriptor *call = proxy_channel->operation.descriptors;
    if (!call->count || call->kind == KIND_BARRIER)
        return pipeline_commit(pipeline, NULL) ? move_on(proxy_channel) : PROXY_CHANNEL_WAITS;
    if (call->tag & TAG_GPU)
        return serve_worker(proxy_channel, transport);
    int moved = pipeline_advance(pipeline, transport);
    if (pipeline->delivered == pipeline->cut.rounds)
        return move_on(proxy_channel);
    return moved < 0 ? moved : moved ? PROXY_CHANNEL_MOVED : PROXY_CHANNEL_WAITS;
}

static int take_phase(struct proxy_channel *proxy_channel, struct transport *transport) {
    switch (proxy_channel->phase) {
    case GATHERING:
        return gather(proxy_channel);
    case PREPARING:
        return prepare(proxy_channel, transport);
    case COMPARING:
        return compare_calls(proxy_channel, transport);
    case EXPLAINING:
        return explain_mismatch(proxy_channel, transport);
    default:
        return move_data(proxy_channel, transport);
    }
}

int proxy_channel_step(struct proxy_channel *proxy_channel, struct transport *transport) {
    /* A small operation goes through as many phases as it can without a look at the transport. */
    bool has_moved = false;
    for (;;) {
        unsigned phase = proxy_channel->phase;
        int state = take_phase(proxy_channel, transport);
        if (state < 0 || proxy_channel->phase <= phase)
            return has_moved && state >= 0 ? PROXY_CHANNEL_MOVED : state;
        has_moved = true;
    }
}

bool proxy_channel_overlaps(const struct proxy_channel *proxy_channel) {
    const struct operation *operation = &proxy_channel->operation;
    return proxy_channel->phase == MOVING_DATA && proxy_channel->pipeline.cut.rounds > 1 &&
           !(operation->descriptors->tag & TAG_GPU) &&
           (operation_flags(operation) & DESCRIPTOR_CALLER_AWAY);
}

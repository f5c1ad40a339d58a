#include "libclient/core/internode.h"

#include "collective/assist.h"
#include "collective/match.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/cpu.h"
#include "shm/doorbell.h"

enum { LANE_UNIT_BYTES = 256 };

/* With ordinary memory, assisting saves copies. Daemon buffers take one more, which pays only where
 * several ranks have a CPU each. */
bool internode_offers_to_assist(const struct channel *channel,
                                const struct collective *collective) {
    const gradbus_group *group = channel->group;
    const struct descriptor *call = &collective->descriptor;
    return group->client->settings.assists && assist_suits(call, group->options) &&
           ((call->flags & DESCRIPTOR_STAGED) ||
            (collective->mode == COLLECTIVE_BLOCKING && channel->patience.spins &&
             channel->operation.ranks > 1));
}

static void copy_round(const struct channel *channel, const struct collective *collective,
                       const struct cut *cut, enum side side, uint64_t round) {
    /* Another channel may be reading what an in-place root would get back. */
    if (side == RECV && !footprint_of(collective).written.length)
        return;
    const gradbus_group *group = channel->group;
    char *staging = channel_network_staging(&channel->map, group->local_rank);
    struct cut_runs runs = cut_runs(cut, &collective->descriptor, side, group->rank, round);
    for (uint32_t cell = runs.first; cell < runs.first + runs.count; cell++) {
        char *own = collective->addresses[side] + cut_offset(cut, side, cell, round);
        char *staged = staging + cut_staged_offset(cut, cell, round);
        cpu_copy(side == SEND ? staged : own, side == SEND ? own : staged, runs.bytes);
    }
}

static struct ring_entry *own_entry(const struct channel *channel) {
    return operation_entry(&channel->operation, channel->operation.worker);
}

static enum internode_step leave_to_daemon(struct channel *channel,
                                           const struct collective *collective,
                                           const struct cut *cut, uint64_t done) {
    struct staging *staging = &channel->staging;
    if (staging->filled < MIN(cut->rounds, staging->drained + cut->slots)) {
        copy_round(channel, collective, cut, SEND, staging->filled++);
        atomic_store_explicit(&own_entry(channel)->staged_rounds, staging->filled,
                              memory_order_release);
        doorbell_call_engine(&channel->map, channel->operation.sequence);
        return INTERNODE_MOVED;
    }
    if (staging->drained == MIN(done, staging->filled))
        return INTERNODE_IDLE;
    copy_round(channel, collective, cut, RECV, staging->drained++);
    return staging->drained == cut->rounds ? INTERNODE_DONE : INTERNODE_MOVED;
}

/* In bytes of a round. */
struct lane_range {
    uint64_t start, end;
};

static struct lane_range own_lane(const struct operation *operation, const struct cut *cut,
                                  uint64_t round) {
    uint64_t bytes = cut_round_bytes(cut, round);
    uint64_t each = round_up(divide_up(bytes, operation->ranks), LANE_UNIT_BYTES);
    return (struct lane_range){MIN(operation->worker * each, bytes),
                               MIN((operation->worker + 1) * each, bytes)};
}

static void stage_other_lanes(struct channel *channel, const struct collective *collective,
                              const struct cut *cut) {
    const struct operation *operation = &channel->operation;
    uint64_t round = channel->staging.filled++;
    if (side_is_staged(&collective->descriptor, SEND)) {
        struct lane_range lane = own_lane(operation, cut, round);
        const char *from = collective->addresses[SEND] + cut_offset(cut, SEND, 0, round);
        char *to = channel_network_staging(&channel->map, operation->worker) +
                   cut_staged_offset(cut, 0, round);
        cpu_copy(to, from, lane.start);
        cpu_copy(to + lane.end, from + lane.end, cut_round_bytes(cut, round) - lane.end);
    }
    atomic_store_explicit(&own_entry(channel)->staged_rounds, round + 1, memory_order_release);
    if (doorbell_has_listeners(&channel->map, operation->sequence) &&
        assist_rounds(&channel->map, operation->sequence).staged > round)
        doorbell_call_ranks(&channel->map);
}

static int bind_inputs(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    operation->buffers[SEND][operation->worker] = collective->addresses[SEND];
    int status = 0;
    for (uint32_t rank = 0; rank < operation->ranks && status == 0; rank++) {
        const struct descriptor *call = &operation->descriptors[rank];
        if (rank != operation->worker && !side_is_staged(call, SEND))
            status = buffers_resolve(&channel->group->client->buffers, call->send,
                                     shape_bytes(call, SEND, operation->ranks),
                                     collective->timeout_ns, &operation->buffers[SEND][rank]);
    }
    return status;
}

static void pack_own_lane(struct channel *channel, const struct cut *cut) {
    const struct operation *operation = &channel->operation;
    const struct descriptor *call = &operation->descriptors[operation->worker];
    uint64_t round = channel->staging.packed++, in_slot = cut_staged_offset(cut, 0, round);
    struct lane_range lane = own_lane(operation, cut, round);
    char *to = channel_network_outbox(&channel->map) + in_slot + lane.start;
    struct task task = route_packing_task(call, channel->group->size,
                                          dtype_count(call->dtype, lane.end - lane.start),
                                          operation->sources, &to);
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        operation->sources[task.source_count++] =
            lane.start +
            (rank != operation->worker && side_is_staged(&operation->descriptors[rank], SEND)
                 ? channel_network_staging(&channel->map, rank) + in_slot
                 : operation->buffers[SEND][rank] + cut_offset(cut, SEND, 0, round));
    task.destination_count = 1;
    shape_weigh(&task, operation->descriptors, operation->weights);
    cpu_run(&task);
    atomic_store_explicit(&own_entry(channel)->packed_rounds, round + 1, memory_order_release);
    if (doorbell_has_listeners(&channel->map, operation->sequence) &&
        assist_rounds(&channel->map, operation->sequence).packed > round)
        doorbell_call_engine(&channel->map, operation->sequence);
}

/* Packing comes first, since the other nodes wait for it. */
static enum internode_step assist(struct channel *channel, const struct collective *collective,
                                  const struct cut *cut, bool is_agreed, uint64_t done) {
    struct staging *staging = &channel->staging;
    if (is_agreed && staging->packed < staging->filled &&
        staging->packed < assist_rounds(&channel->map, channel->operation.sequence).staged &&
        !group_page_has_failed(channel->map.group_page)) {
        int status = staging->packed ? 0 : bind_inputs(channel, collective);
        if (status < 0) {
            group_fail_here(channel->group, status);
            return INTERNODE_IDLE;
        }
        pack_own_lane(channel, cut);
    } else if (staging->drained < MIN(done, staging->packed)) {
        uint64_t round = staging->drained++;
        cpu_copy(collective->addresses[RECV] + cut_offset(cut, RECV, 0, round),
                 channel_network_outbox(&channel->map) + cut_staged_offset(cut, 0, round),
                 cut_round_bytes(cut, round));
    } else if (staging->filled < MIN(cut->rounds, staging->drained + cut->slots)) {
        stage_other_lanes(channel, collective, cut);
    } else {
        return INTERNODE_IDLE;
    }
    return staging->drained == cut->rounds ? INTERNODE_DONE : INTERNODE_MOVED;
}

/* False until the node's ranks have all called. */
static bool settle_offer(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    if (!operation_gather(operation))
        return false;
    operation->descriptors[operation->worker] = collective->descriptor;
    channel->staging.offer =
        assist_is_unanimous(operation) && match_agrees(operation->descriptors, operation->ranks)
            ? OFFER_TAKEN
            : OFFER_DECLINED;
    return true;
}

enum internode_step internode_advance(struct channel *channel, const struct collective *collective,
                                      enum verdict verdict, bool works) {
    unsigned flags = collective->descriptor.flags;
    struct cut cut;
    cut_for_network(&cut, &collective->descriptor, channel->group->size);
    uint64_t done = verdict == VERDICT_AGREED ? operation_rounds_committed(&channel->operation) : 0;
    if ((flags & DESCRIPTOR_OWNS_LANE) && channel->staging.offer == OFFER_OPEN &&
        !settle_offer(channel, collective))
        return INTERNODE_IDLE;
    if (channel->staging.offer == OFFER_TAKEN)
        return works ? assist(channel, collective, &cut, verdict == VERDICT_AGREED, done)
                     : INTERNODE_IDLE;
    if (!(flags & DESCRIPTOR_STAGED))
        return done >= cut.rounds ? INTERNODE_DONE : INTERNODE_IDLE;
    return works ? leave_to_daemon(channel, collective, &cut, done) : INTERNODE_IDLE;
}

#include "gpu_worker/worker_channel.h"

#include <stdlib.h>

#include "base/cleanup.h"
#include "collective/match.h"
#include "gpu_worker/internode_channel.h"
#include "gpu_worker/report.h"
#include "gpu_worker/turns.h"
#include "shm/doorbell.h"
#include "shm/gpu_mailbox.h"

enum { GROUP_PAGE, RINGS, SIGNALS, DOORBELL };

static void close_channel(struct worker_channel *channel) {
    if (channel->internode)
        internode_channel_free(channel->internode);
    fd_close(&channel->map.doorbell);
    for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (channel->events[ordinal])
            driver.cuEventDestroy(channel->events[ordinal]);
    operation_deinit(&channel->operation);
    for (int index = 0; index < WORKER_CHANNEL_SEGMENTS; index++)
        segment_deinit(&channel->segments[index]);
    list_remove(&channel->link);
    free(channel);
}

int worker_channel_open(struct list *channels, const struct order_message *order,
                        struct wire_fds *fds) {
    LIST_FOR_EACH_OF (struct worker_channel, existing, channels)
        if (existing->serial == order->channel.serial)
            return 0;
    struct worker_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return ERROR_NO_MEMORY();
    list_append(channels, &channel->link);
    uint32_t ranks = order->channel.ranks;
    uint32_t nodes = order->channel.placement.nodes;
    const size_t bytes[WORKER_CHANNEL_SEGMENTS] = {
        group_page_bytes(ranks), channel_bytes(ranks),
        signals_bytes(ranks) + (nodes ? gpu_mailbox_bytes(nodes, order->channel.avoids_nccl) : 0)};
    int status = 0;
    for (int index = 0; index < WORKER_CHANNEL_SEGMENTS && status == 0; index++)
        status = segment_attach(&channel->segments[index], fds->fds[index], bytes[index]);
    channel->serial = order->channel.serial;
    channel->slot_bytes = order->channel.slot_bytes;
    channel->group_page = (struct group_page){(void *)channel->segments[GROUP_PAGE].base, ranks};
    text_copy(channel->group_page.name, order->channel.group, NAME_BYTES);
    channel->map =
        (struct channel_map){(void *)channel->segments[RINGS].base, &channel->group_page,
                             order->channel.index, nodes ? fd_take(&fds->fds[DOORBELL]) : -1};
    channel->signals = (void *)channel->segments[SIGNALS].base;
    if (status == 0)
        status = operation_init(&channel->operation, &channel->map, WORKER_GPU, 0);
    channel->round =
        (struct round){channel->operation.descriptors, channel->notes, &channel->plan, ranks};
    if (status == 0 && nodes)
        status = internode_channel_new(channel, order, &channel->internode);
    if (status < 0)
        close_channel(channel);
    return status;
}

static enum worker_channel_state move_to(struct worker_channel *channel, uint64_t sequence) {
    operation_begin(&channel->operation, sequence);
    channel->phase = GATHERING;
    return WORKER_CHANNEL_MOVED;
}

static enum worker_channel_state fail_group(struct worker_channel *channel, int status) {
    const struct operation *operation = &channel->operation;
    struct text name = {0};
    match_name_operation(&channel->map, operation->sequence, operation->descriptors->kind, &name);
    error_format("%s: %s", name.chars, error_text());
    report_send(&(struct report){REPORT_CHANNEL_FAILED, status, channel->serial}, -1);
    channel->phase = BROKEN;
    return WORKER_CHANNEL_IDLE;
}

/* A later operation's release would hide a mismatch from a rank that has yet to record it. */
static enum worker_channel_state pass_mismatch(struct worker_channel *channel) {
    const struct operation *operation = &channel->operation;
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if ((operation->descriptors[rank].flags & DESCRIPTOR_STREAM) &&
            !sequence_before(operation->sequence, ring_retired(&channel->map, rank)))
            return WORKER_CHANNEL_AWAITS_RANKS;
    return move_to(channel, operation->sequence + 1);
}

static enum verdict verdict_on(const struct worker_channel *channel) {
    const struct operation *operation = &channel->operation;
    enum verdict verdict =
        channel->internode ? ring_entry_verdict(operation_entry(operation, 0)) : VERDICT_AGREED;
    return verdict && !match_agrees(operation->descriptors, operation->ranks) ? VERDICT_MISMATCH
                                                                              : verdict;
}

static enum worker_channel_state gather_operation(struct worker_channel *channel) {
    struct operation *operation = &channel->operation;
    if (!sequence_before(operation->sequence, atomic_load_explicit(&channel->signals->wanted_until,
                                                                   memory_order_relaxed)))
        return WORKER_CHANNEL_IDLE;
    bool has_all = operation_gather(operation);
    enum verdict verdict = has_all ? verdict_on(channel) : VERDICT_NONE;
    /* Ranks do not wait for the worker at host operations, so the copies may be torn. */
    uint64_t first = ring_first_needed(&channel->map);
    if (sequence_before(operation->sequence, first))
        return move_to(channel, first);
    if (!has_all)
        return WORKER_CHANNEL_AWAITS_RANKS;
    unsigned flags = operation_flags(operation);
    if (!(flags & DESCRIPTOR_STREAM))
        return move_to(channel, operation->sequence + 1);
    if (verdict != VERDICT_AGREED)
        return verdict ? pass_mismatch(channel) : WORKER_CHANNEL_AWAITS_GPU;
    const struct descriptor *call = operation->descriptors;
    /* Between nodes, the proxy handles operations with no data. */
    if (descriptor_is_gated(call) || (channel->internode && !call->count))
        return move_to(channel, operation->sequence + 1);
    uint32_t ranks = channel->internode ? channel->round.placement->ranks : operation->ranks;
    enum refusal refusal = shape_check(call, ranks);
    if (refusal || (call->count && !(call->tag & TAG_GPU)))
        return fail_group(channel,
                          ERROR(GRADBUS_EPROTOCOL, "the rings hold %s", refusal_text(refusal)));
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (operation->descriptors[rank].flags & DESCRIPTOR_STREAM)
            channel->notes[rank] = signal_note_of(operation_entry(operation, rank));
    cut_for_gpu(&channel->plan, call, ranks, channel->internode || (flags & DESCRIPTOR_STAGED),
                channel->slot_bytes);
    channel->round.number = 0;
    if (channel->internode)
        internode_channel_begin(channel->internode);
    channel->phase = WAITING;
    return WORKER_CHANNEL_MOVED;
}

bool worker_channel_is_ready(const struct worker_channel *channel, uint64_t round) {
    for (uint32_t rank = 0; rank < channel->group_page.size; rank++) {
        unsigned flags = channel->operation.descriptors[rank].flags;
        if ((flags & DESCRIPTOR_STREAM) &&
            !signals_is_ready(channel->signals, rank, channel->notes[rank], flags, round))
            return false;
    }
    return true;
}

int worker_channel_claim(const struct worker_channel *channel) {
    return operation_claim(&channel->operation, 0, channel->round.number)
               ? 0
               : ERROR(GRADBUS_EPROTOCOL, "its ring entry is corrupt");
}

static int launch_on(struct worker_channel *channel, uint32_t index) {
    const struct device *device = channel->round.devices[index];
    CUevent *event = &channel->events[device->gpu->ordinal];
    GPU_ENTER(status, device->gpu);
    if (status == 0 && !*event)
        status = DRIVER(cuEventCreate, event, CU_EVENT_DISABLE_TIMING);
    if (status == 0)
        status = round_launch(&channel->round, index);
    return status < 0 ? status : DRIVER(cuEventRecord, *event, device->stream);
}

static enum worker_channel_state launch_round(struct worker_channel *channel) {
    if (!worker_channel_is_ready(channel, channel->round.number))
        return WORKER_CHANNEL_AWAITS_GPU;
    /* Bind again for each round, since a dead rank's block may have been freed since the last. */
    int status = round_bind(&channel->round);
    if (status == ROUND_NOT_NOW)
        return WORKER_CHANNEL_AWAITS_GPU;
    if (status == 0)
        status = worker_channel_claim(channel);
    if (status < 0)
        return fail_group(channel, status);
    for (uint32_t index = 0; index < channel->round.device_count; index++)
        exit_on_fault(launch_on(channel, index));
    channel->finished_devices = 0;
    channel->phase = RUNNING;
    return WORKER_CHANNEL_MOVED;
}

/* The commit comes before any stream goes on, so that what one rank has seen succeed has succeeded
 * for all, even if that rank then leaves. */
void worker_channel_commit(struct worker_channel *channel) {
    const struct operation *operation = &channel->operation;
    uint64_t round = channel->round.number;
    if (!operation_commit(operation, 0, round))
        return;
    bool is_last = ++channel->round.number == channel->plan.rounds;
    for (uint32_t rank = 0; rank < operation->ranks; rank++) {
        const struct signal_note *note = &channel->notes[rank];
        unsigned flags = operation->descriptors[rank].flags;
        if ((flags & DESCRIPTOR_STREAM) && (is_last || (flags & DESCRIPTOR_STAGED)))
            signal_raise(&signals_slot(channel->signals, rank, note)->done,
                         signal_tick(note, flags, round));
    }
    if (!is_last)
        return;
    if (doorbell_has_listeners(&channel->map, operation->sequence))
        doorbell_ring(&channel->map, operation->sequence);
    move_to(channel, operation->sequence + 1);
}

static enum worker_channel_state finish_round(struct worker_channel *channel) {
    for (; channel->finished_devices < channel->round.device_count; channel->finished_devices++) {
        const struct device *device = channel->round.devices[channel->finished_devices];
        if (!exit_on_fault(device_has_passed(device, channel->events[device->gpu->ordinal])))
            return WORKER_CHANNEL_RUNS;
    }
    channel->phase = WAITING;
    worker_channel_commit(channel);
    return WORKER_CHANNEL_MOVED;
}

static enum worker_channel_state step(struct worker_channel *channel) {
    if (channel->phase == RUNNING)
        return finish_round(channel);
    if (group_page_has_failed(&channel->group_page))
        return channel->internode ? internode_channel_shut_down(channel->internode)
                                  : WORKER_CHANNEL_CLOSED;
    if (channel->phase == BROKEN)
        return turns_hold_gpus() ? WORKER_CHANNEL_AWAITS_RANKS : WORKER_CHANNEL_IDLE;
    if (channel->phase == GATHERING)
        return gather_operation(channel);
    if (!channel->internode)
        return launch_round(channel);
    int state = internode_channel_step(channel->internode);
    return state < 0 ? fail_group(channel, state) : (enum worker_channel_state)state;
}

enum worker_channel_state worker_channels_step(struct list *channels) {
    enum worker_channel_state most = WORKER_CHANNEL_IDLE;
    LIST_FOR_EACH_OF (struct worker_channel, channel, channels) {
        enum worker_channel_state state = step(channel);
        /* Another channel may have been waiting for this channel's turn to end. */
        if (state == WORKER_CHANNEL_CLOSED)
            close_channel(channel);
        most = MAX(most, state == WORKER_CHANNEL_CLOSED ? WORKER_CHANNEL_MOVED : state);
    }
    return most;
}

void worker_channels_set_asleep(const struct list *channels, bool asleep) {
    LIST_FOR_EACH_OF (struct worker_channel, channel, channels)
        atomic_store_explicit(&channel->signals->worker_asleep, asleep, memory_order_relaxed);
    doorbell_fence();
}

void worker_channels_close(struct list *channels) {
    /* Freeing memory would wait for the stuck kernel of a worker channel that comes later. */
    if (turns_hold_gpus())
        _exit(EXIT_SUCCESS);
    LIST_FOR_EACH_OF (struct worker_channel, channel, channels) {
        if (channel->phase == RUNNING)
            finish_round(channel);
        close_channel(channel);
    }
}

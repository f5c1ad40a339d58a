/* Which stream a call's work goes to, and what it waits for there. */
#include "libclient/gpu/ordering.h"

#include <unistd.h>

#include "libclient/core/progress.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/enqueue.h"
#include "libclient/gpu/nccl_engine.h"
#include "libclient/gpu/ranks_engine.h"

enum { SLOT_POLL_US = 100 };

static bool is_default(CUstream stream) {
    return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

static int gpu_of_context(CUcontext context, const struct gpu **gpu) {
    GPU_ENTER(status, &(struct gpu){.context = context});
    if (status == 0)
        status = gpu_of_current_context(gpu);
    if (status == 0 && (*gpu)->context != context)
        return ERROR(GRADBUS_EUNSUPPORTED, "the stream is not in its GPU's primary context, which "
                                           "is the one that gradbus and the CUDA runtime use");
    return status;
}

/* *gpu is the buffers', or NULL for none. A default stream is that GPU's, or the current one's. */
static int find_gpu(CUstream stream, const struct gpu **gpu) {
    CUcontext context = NULL;
    int status = driver_start();
    if (status == 0)
        status = is_default(stream) ? DRIVER(cuCtxGetCurrent, &context)
                                    : DRIVER(cuStreamGetCtx, stream, &context);
    if (status != 0 || (*gpu && (!context || context == (*gpu)->context)))
        return status;
    if (!context)
        return gpu_by_ordinal(0, gpu);
    const struct gpu *own;
    status = gpu_of_context(context, &own);
    if (status == 0 && *gpu && !is_default(stream))
        return ERROR(GRADBUS_EINVAL, "the stream is on GPU %d, and the buffers are on GPU %d",
                     own->ordinal, (*gpu)->ordinal);
    if (status == 0 && !*gpu)
        *gpu = own;
    return status;
}

static int refuse_capture(void) {
    return ERROR(GRADBUS_EUNSUPPORTED, "the stream is being captured, and replaying a CUDA graph "
                                       "would not repeat the call; make it outside the capture");
}

/* The legacy stream counts as captured while a stream that it must wait for is. */
static int find_capture(CUstream stream, bool *is_captured) {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = driver.cuStreamIsCapturing(stream, &capture);
    *is_captured =
        result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || capture != CU_STREAM_CAPTURE_STATUS_NONE;
    if (*is_captured)
        return capture == CU_STREAM_CAPTURE_STATUS_ACTIVE ? 0 : refuse_capture();
    return driver_check(result, "cuStreamIsCapturing");
}

int ordering_check_stream(CUstream stream, const struct gpu *gpu) {
    bool is_captured = false;
    int status = find_gpu(stream, &gpu);
    if (status == 0)
        status = find_capture(stream, &is_captured);
    return status == 0 && is_captured ? refuse_capture() : status;
}

static CUstream given_stream(const gradbus_call *call) {
    return call->flags & GRADBUS_CALL_STREAM ? call->stream : CU_STREAM_LEGACY;
}

int gpu_find_stream(const gradbus_call *call, struct gpu_location *location) {
    int found = find_gpu(given_stream(call), &location->gpu);
    if (found < 0 || call->flags == GRADBUS_CALL_CHANNEL_STREAM)
        return found;
    GPU_ENTER(status, location->gpu);
    if (status == 0)
        status = find_capture(given_stream(call), &location->is_captured);
    if (location->is_captured)
        location->refusal = REFUSAL_CAPTURE;
    return status;
}

int gpu_follow(int ordinal, void *stream, bool waits) {
    const struct gpu *gpu;
    int found = gpu_by_ordinal(ordinal, &gpu);
    if (found < 0)
        return found;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = ordering_check_stream(stream, gpu);
    return status < 0 || !waits ? status : DRIVER(cuStreamSynchronize, stream);
}

/* `from` is on the device port's GPU, whose context is current. */
static int hand_over(const struct device_port *device_port, CUstream from, CUstream to) {
    int status = DRIVER(cuEventRecord, device_port->handover, from);
    return status < 0 ? status : DRIVER(cuStreamWaitEvent, to, device_port->handover, 0);
}

static int mark(const struct device_port *device_port) {
    GPU_ENTER(status, device_port->gpu);
    return status < 0 ? status : DRIVER(cuEventRecord, device_port->handover, device_port->stream);
}

/* A channel's streams on several GPUs act as one. */
static int follow_other_gpus(const struct port *port, const struct device_port *device_port) {
    int status = 0;
    for (const struct device_port *other = port->device_ports; other && status == 0;
         other = other->next) {
        if (other == device_port)
            continue;
        status = mark(other);
        if (status == 0)
            status = DRIVER(cuStreamWaitEvent, device_port->stream, other->handover, 0);
    }
    return status;
}

/* The worker keeps a channel's calls in order. With a gate, each stream must wait for the last. */
static int follow_last_call(struct channel *channel, const struct stream_operation *operation) {
    struct port *port = channel->port;
    unsigned long long id = 0;
    int status = DRIVER(cuStreamGetId, operation->stream, &id);
    if (status == 0 && id != port->stream_id &&
        atomic_load_explicit(&channel->streams.in_flight, memory_order_acquire))
        status = DRIVER(cuStreamWaitValue32, operation->stream,
                        device_port_word(operation->device_port, port->next_slot - 1, READY_WORD),
                        port->next_base, CU_STREAM_WAIT_VALUE_GEQ);
    if (status == 0)
        port->stream_id = id;
    return status;
}

/* Does all that can fail without harm to the channel. */
static int prepare(const struct collective *collective, const gradbus_call *call,
                   struct gpu_location *location, struct stream_operation *operation) {
    struct channel *channel = collective->channel;
    const struct group_page *group_page = &channel->group->group_page;
    CUstream given = given_stream(call);
    bool uses_given = call->flags != GRADBUS_CALL_CHANNEL_STREAM;
    bool is_gated = descriptor_is_gated(&collective->descriptor);
    bool is_staged = !is_gated && (collective->descriptor.flags & DESCRIPTOR_STAGED);
    struct device_port *device_port = NULL;
    int status = group_page_gpu_has_failed(group_page) ? group_check_gpu(channel->group) : 0;
    if (status == 0)
        status = port_open_device(channel, location->gpu, &device_port);
    if (status == 0 && is_staged)
        status = port_need_staging(channel, device_port);
    if (status != 0)
        return status;
    *operation = (struct stream_operation){
        .device_port = device_port,
        .stream = call->flags == GRADBUS_CALL_STREAM ? given : device_port->stream,
        .call = collective->descriptor,
        .addresses = {collective->addresses[SEND], collective->addresses[RECV]},
        .rank = channel->group->rank,
        .awaits_result = call->flags == GRADBUS_CALL_STREAM,
        .is_held = collective->blockers != NULL,
    };
    cut_for_gpu(&operation->plan, &operation->call, channel->group->size, is_staged,
                channel->streams.slot_bytes);
    /* A gate counts the ticks of one staged round, and may touch its buffers until the last. */
    if (is_gated)
        operation->call.flags |= DESCRIPTOR_STAGED;
    if (!operation->awaits_result && uses_given)
        status = hand_over(device_port, given, device_port->stream);
    if (status == 0 && !operation->awaits_result)
        status = follow_other_gpus(channel->port, device_port);
    return status;
}

static bool is_next_slot_taken(const struct channel *channel) {
    return atomic_load_explicit(&channel->streams.in_flight, memory_order_acquire) ==
               SIGNAL_SLOTS ||
           channel->hold->is_held[channel->port->next_slot % SIGNAL_SLOTS];
}

/* Operations end in order, so slots come free in order. Returns any failure of the group, which the
 * call must then pass on. */
static int await_slot(struct channel *channel) {
    int status = 0;
    while (status == 0 && is_next_slot_taken(channel)) {
        status = group_check_gpu(channel->group);
        usleep(SLOT_POLL_US);
    }
    return status;
}

static void take_slot(struct channel *channel, struct stream_operation *operation,
                      struct stream_part *part) {
    struct port *port = channel->port;
    const struct buffer *staging = operation->device_port->staging;
    operation->note = (struct signal_note){staging ? staging->place : 0,
                                           port->next_slot++ % SIGNAL_SLOTS, port->next_base};
    streams_begin(&channel->streams, channel->group->local_rank, &operation->note,
                  operation->call.flags, operation->plan.rounds, operation->is_held, part);
    port->latest = operation->device_port->gpu;
    port->next_base = part->last_ready;
    port->last_done[operation->note.slot] = part->last_done;
}

static int enqueue_gated(const struct gate *gate, const struct stream_operation *operation,
                         struct gate_parameters *parameters, const struct nccl_call *nccl_call,
                         uint64_t sequence) {
    parameters->holds_stream = operation->awaits_result;
    parameters->slot = operation->note.slot;
    parameters->base = operation->note.base;
    parameters->number = sequence_number(sequence);
    int status = operation->is_held ? enqueue_await_admission(operation) : 0;
    if (status < 0)
        return status;
    return gate->communicator
               ? nccl_engine_launch(gate, parameters, nccl_call, parameters->number,
                                    operation->stream)
               : ranks_engine_launch(gate, parameters, parameters->number, operation->stream);
}

/* The collective is in the channel before its work is in the stream, since enqueueing may block
 * until the earlier rounds are done. The lock keeps both in the same order for all threads. */
static int submit_locked(struct collective *collective, const gradbus_call *call,
                         struct gpu_location *location) {
    struct channel *channel = collective->channel;
    struct stream_operation operation;
    GPU_ENTER(status, location->gpu);
    if (status == 0)
        status = prepare(collective, call, location, &operation);
    if (status == 0)
        status = await_slot(channel);
    struct gate *gate = status == 0 ? channel->port->gate : NULL;
    if (gate)
        status = follow_last_call(channel, &operation);
    if (status != 0)
        return status;
    bool is_gated = gate && descriptor_is_gated(&collective->descriptor);
    struct gate_parameters parameters;
    struct nccl_call nccl_call;
    if (is_gated && gate->communicator) {
        status = nccl_engine_plan(gate, collective, &parameters, &nccl_call);
        if (status < 0)
            return status;
    } else if (is_gated) {
        peer_blocks_update(gate->peer_blocks, operation.stream);
        ranks_engine_plan(gate, gate->peer_blocks, collective, &parameters);
    }
    location->refusal = REFUSAL_NONE;
    take_slot(channel, &operation, &collective->stream);
    collective->stream.is_holdable = call->flags || call->request;
    channel->port->may_mismatch[operation.note.slot] = call->request != NULL;
    channel->port->has_had_requests |= call->request != NULL;
    collective->descriptor.flags |= DESCRIPTOR_STREAM;
    if (collective->mode == COLLECTIVE_STREAMED) {
        struct collective *record = &channel->port->records[operation.note.slot];
        memcpy(record, collective, offsetof(struct collective, status));
        collective = record;
    }
    /* Once NCCL has a call, only an abort takes it back. A caller that blocks can wait for the
     * match first, so that a mismatch leaves the group working. */
    bool awaits_match = is_gated && gate->communicator && !collective->stream.is_holdable;
    collective->stream.is_deferred = awaits_match;
    progress_submit(channel, collective);
    if (awaits_match && !progress_await_match(channel, collective))
        return 0;
    status = is_gated
                 ? enqueue_gated(gate, &operation, &parameters, &nccl_call, collective->sequence)
                 : enqueue_stream_operation(&operation);
    return status < 0
               ? group_report_failure(channel->group, group_fail_here(channel->group, status))
               : 0;
}

int gpu_submit(struct collective *collective, const gradbus_call *call,
               struct gpu_location *location) {
    struct channel *channel = collective->channel;
    pthread_mutex_lock(&channel->gpu_lock);
    int status = submit_locked(collective, call, location);
    pthread_mutex_unlock(&channel->gpu_lock);
    return status;
}

static int sync_compute(UNUSED struct channel *channel, const struct device_port *device_port,
                        CUstream stream) {
    return hand_over(device_port, stream, device_port->stream);
}

static int await_done(const struct port *port, const struct device_port *device_port,
                      CUstream stream, uint32_t slot) {
    return DRIVER(cuStreamWaitValue32, stream, device_port_word(device_port, slot, DONE_WORD),
                  port->last_done[slot % SIGNAL_SLOTS], CU_STREAM_WAIT_VALUE_GEQ);
}

/* A call with a request can end in a mismatch, and the later ones succeed all the same. */
static int await_requests(struct channel *channel, const struct device_port *device_port,
                          CUstream stream) {
    const struct port *port = channel->port;
    const struct signal_slot *slots = channel->streams.signals->slots[channel->group->local_rank];
    int status = 0;
    for (uint32_t slot = 0; port->has_had_requests && slot < SIGNAL_SLOTS && status == 0; slot++)
        if (port->may_mismatch[slot] &&
            !signal_has_reached(&slots[slot].done, port->last_done[slot]))
            status = await_done(port, device_port, stream, slot);
    return status;
}

/* The worker goes in order, so the latest operation's word stands for all that succeed. */
static int sync_channel(struct channel *channel, const struct device_port *device_port,
                        CUstream stream) {
    const struct port *port = channel->port;
    int status = await_requests(channel, device_port, stream);
    if (status < 0 || (!atomic_load_explicit(&channel->streams.in_flight, memory_order_acquire) &&
                       !channel->hold->is_held[(port->next_slot - 1) % SIGNAL_SLOTS]))
        return status;
    status = await_done(port, device_port, stream, port->next_slot - 1);
    for (const struct device_port *other = port->device_ports; other && status == 0;
         other = other->next)
        if (other->staging)
            status = DRIVER(cuStreamWaitEvent, stream, other->staging_drained, 0);
    return status;
}

/* A graph can wait only for calls that are in it. Transfers never are. */
static int sync_in_capture(const struct channel *channel, CUstream stream) {
    bool has_calls;
    int status = capture_await_calls(channel->port, stream, &has_calls);
    return status < 0 || has_calls || channel->group->parent ? status : refuse_capture();
}

static int sync_with(struct channel *channel, CUstream stream, const struct gpu *gpu,
                     int (*order)(struct channel *, const struct device_port *, CUstream)) {
    int found = find_gpu(stream, &gpu);
    if (found != 0)
        return found;
    bool is_captured = false;
    struct device_port *device_port;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = find_capture(stream, &is_captured);
    if (status != 0)
        return status;
    pthread_mutex_lock(&channel->gpu_lock);
    if (is_captured)
        status = order == sync_channel ? sync_in_capture(channel, stream) : refuse_capture();
    else
        status = port_open_device(channel, gpu, &device_port);
    if (status == 0 && !is_captured)
        status = order(channel, device_port, stream);
    pthread_mutex_unlock(&channel->gpu_lock);
    return status;
}

int gpu_sync_compute(struct channel *channel, void *stream) {
    return sync_with(channel, stream, NULL, sync_compute);
}

int gpu_sync_channel(struct channel *channel, void *stream) {
    return sync_with(channel, stream, NULL, sync_channel);
}

int gpu_await_latest(struct channel *channel, void *stream) {
    pthread_mutex_lock(&channel->gpu_lock);
    const struct gpu *gpu = channel->port->latest;
    pthread_mutex_unlock(&channel->gpu_lock);
    return sync_with(channel, stream, gpu, sync_channel);
}

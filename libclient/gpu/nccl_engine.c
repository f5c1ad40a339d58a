#include "libclient/gpu/nccl_engine.h"

#include "base/hash.h"
#include "libclient/gpu/port.h"

/* NCCL takes seconds to start, however short the calls' timeout is. */
#define LEAST_SET_UP_NS (60 * NS_PER_S)
#define CAPTURE_NS (600 * NS_PER_S)

int gpu_nccl_open(struct channel *channel, const struct gpu *gpu, char *id) {
    const gradbus_group *group = channel->group;
    struct gate *gate;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = gate_new(channel, gpu, &gate);
    if (status != 0)
        return status;
    gate->common.local_rank = group->local_rank;
    gate->common.local_ranks = group->group_page.size;
    gate->common.spans_nodes = group->spans_nodes;
    status = nccl_communicator_new(channel, gpu, id, &gate->communicator);
    if (status == 0)
        status = gate_register(&gate->node_slots, channel->streams.signals->slots,
                               signals_bytes(group->group_page.size) - sizeof(struct signal_page),
                               &gate->common.node_slots);
    if (status == 0)
        status = DRIVER(cuMemAlloc, &gate->private_page, GATE_PAGE_BYTES);
    if (status == 0)
        status =
            DRIVER(cuMemsetD8Async, gate->private_page, 0, GATE_PAGE_BYTES, gate->check_stream);
    gate->common.scratch[0] = pointer_of(gate->private_page);
    return status;
}

static int sum_patterns(const struct gate *gate, uint32_t rank, uint64_t timeout_ns,
                        uint32_t *sum) {
    CUdeviceptr word = gate->private_page + offsetof(struct gate_page, pattern);
    const struct nccl_call call = {
        {1, .kind = KIND_ALLREDUCE, .dtype = GRADBUS_U32, .op = GRADBUS_SUM},
        pointer_of(word),
        pointer_of(word)};
    int status = DRIVER(cuMemsetD8Async, word, (unsigned char)gate_pattern_of(rank), sizeof *sum,
                        gate->check_stream);
    if (status == 0)
        status =
            nccl_communicator_launch(gate->communicator, &call, gate->check_stream, timeout_ns);
    if (status == 0)
        status = nccl_communicator_await_stream(gate->communicator, gate->check_stream, timeout_ns);
    if (status == 0)
        status = DRIVER(cuMemcpyAsync, (CUdeviceptr)sum, word, sizeof *sum, gate->check_stream);
    return status < 0 ? status : DRIVER(cuStreamSynchronize, gate->check_stream);
}

int gpu_nccl_connect(struct channel *channel, const char *id, uint64_t timeout_ns, bool *is_right) {
    gradbus_group *group = channel->group;
    const struct gate *gate = channel->port->gate;
    uint32_t rest = 0;
    timeout_ns = MAX(timeout_ns, LEAST_SET_UP_NS);
    GPU_ENTER(status, gate->gpu);
    if (status == 0)
        status = nccl_communicator_connect(gate->communicator, id, timeout_ns);
    if (status == 0)
        status = sum_patterns(gate, group->rank, timeout_ns, &rest);
    for (uint32_t rank = 0; rank < group->size; rank++)
        rest -= gate_pattern_of(rank);
    *is_right = rest == 0;
    return status < 0 && status != GRADBUS_ETIMEOUT ? group_fail_here(group, status) : status;
}

int nccl_engine_plan(struct gate *gate, const struct collective *collective,
                     struct gate_parameters *parameters, struct nccl_call *call) {
    const struct descriptor *descriptor = &collective->descriptor;
    uint32_t rank = collective->channel->group->rank;
    *parameters = gate->common;
    parameters->key = gate_hash_call(descriptor);
    *call = (struct nccl_call){
        *descriptor, shape_uses(descriptor, SEND, rank) ? collective->addresses[SEND] : NULL,
        shape_uses(descriptor, RECV, rank) ? collective->addresses[RECV] : NULL};
    if (descriptor->kind != KIND_ALLTOALL || !descriptor->count || call->send != call->recv)
        return 0;
    CUdeviceptr scratch = gate->private_scratch;
    int status = scratch ? 0 : DRIVER(cuMemAlloc, &scratch, NCCL_SCRATCH_BYTES);
    if (status < 0)
        return ERROR(status, "no scratch for an alltoall in place: %s", error_text());
    gate->private_scratch = scratch;
    call->scratch = pointer_of(scratch);
    return 0;
}

static int launch_nccl(const struct gate *gate, const struct nccl_call *call, CUstream stream) {
    /* The first use of a route waits for the other ranks. A call that runs has the channel's
     * watchdog for that, and one that is captured has been made by all. */
    int status = nccl_communicator_launch(gate->communicator, call, stream,
                                          call->is_captured ? CAPTURE_NS : UINT64_MAX);
    return call->is_captured ? status : 0;
}

int nccl_engine_launch(const struct gate *gate, struct gate_parameters *parameters,
                       const struct nccl_call *call, uint64_t position, CUstream stream) {
    parameters->key = hash_bytes(parameters->key, &position, sizeof position);
    void *arguments[] = {parameters};
    int status = DRIVER(cuLaunchKernel, gate->kernels.before_nccl, 1, 1, 1, MAX_GPU_RANKS, 1, 1, 0,
                        stream, arguments, NULL);
    if (status == 0 && call->descriptor.count)
        status = launch_nccl(gate, call, stream);
    return status < 0 ? status
                      : DRIVER(cuLaunchKernel, gate->kernels.after_nccl, 1, 1, 1, MAX_GPU_RANKS, 1,
                               1, 0, stream, arguments, NULL);
}

#include "libclient/gpu/ranks_engine.h"

#include "base/hash.h"
#include "kernels/cuda/launch.h"

enum {
    /* What a block's threads take in one turn of their loop. */
    LEAST_LANE_BYTES = GATE_BLOCK_THREADS * CUDA_THREAD_VECTORS * CUDA_VECTOR_BYTES,
    /* Up to this, a call is one launch and one exchange. A copy to scratch then costs less than the
     * further exchange that reading a buffer where it lies would take. */
    SMALL_BYTES = 64 << 10,
    LINE_BYTES = 128,
};

static void plan_lanes(const struct gate *gate, struct gate_parameters *parameters) {
    uint64_t span = parameters->half_bytes / (parameters->send_has_cells ? parameters->ranks : 1);
    parameters->span_bytes = span - span % (span < LINE_BYTES ? CUDA_VECTOR_BYTES : LINE_BYTES);
    parameters->lane_bytes = round_up(
        MAX(divide_up(parameters->cell_bytes, gate->most_lanes), (uint64_t)LEAST_LANE_BYTES),
        LINE_BYTES);
}

static void plan_arithmetic(const struct descriptor *call, struct gate_parameters *parameters) {
    struct task task = shape_task(call, 0, NULL, NULL);
    task.source_count = 1;
    task.divisor = parameters->ranks;
    shape_weigh(&task, call, &parameters->weight);
    parameters->reduces = task.op != TASK_COPY;
    parameters->reduction = task.dtype * TASK_REDUCTIONS + task.op;
    parameters->element_bytes = (uint32_t)dtype_size(task.dtype);
    parameters->factor_f64 = task_factor(&task);
    parameters->factor_f32 = (float)parameters->factor_f64;
    parameters->multiplies = parameters->factor_f64 != 0;
}

static void expose_buffers(struct peer_blocks *peer_blocks, const struct collective *collective,
                           struct gate_parameters *parameters) {
    bool is_in_place = parameters->send == parameters->recv;
    /* In place, the daemon buffer is held for the output alone. */
    const struct buffer *input = collective->buffers[SEND] ? collective->buffers[SEND]
                                 : is_in_place             ? collective->buffers[RECV]
                                                           : NULL;
    /* That would overwrite cells that the others have yet to read. */
    bool swaps_cells = is_in_place && collective->descriptor.kind == KIND_ALLTOALL;
    if (input && !swaps_cells)
        peer_blocks_expose(peer_blocks, input, parameters->send, parameters->send_for);
    if (collective->buffers[RECV] && parameters->has_two_phases)
        peer_blocks_expose(peer_blocks, collective->buffers[RECV], parameters->recv,
                           parameters->recv_for);
}

void ranks_engine_plan(const struct gate *gate, struct peer_blocks *peer_blocks,
                       const struct collective *collective, struct gate_parameters *parameters) {
    const struct descriptor *call = &collective->descriptor;
    const struct shape *shape = &shapes[call->kind];
    *parameters = gate->common;
    parameters->key = gate_hash_call(call);
    parameters->cell_bytes = call->count * dtype_size(call->dtype);
    parameters->send_has_cells = shape->layout[SEND] == LAYOUT_ALL_CELLS;
    parameters->recv_has_cells = shape->layout[RECV] == LAYOUT_ALL_CELLS;
    plan_lanes(gate, parameters);
    for (uint32_t rank = 0; call->count && rank < parameters->ranks; rank++)
        parameters->senders |= (uint32_t)shape_uses(call, SEND, rank) << rank;
    if (call->count && shape_uses(call, SEND, parameters->rank))
        parameters->send = collective->addresses[SEND];
    if (call->count && shape_uses(call, RECV, parameters->rank))
        parameters->recv = collective->addresses[RECV];
    plan_arithmetic(call, parameters);
    if (parameters->cell_bytes <= SMALL_BYTES)
        return;
    /* Between two ranks, a broadcast or a reduce moves its bytes once in any case. */
    parameters->has_two_phases = shape->layout[SEND] == LAYOUT_SLICED &&
                                 (call->kind == KIND_ALLREDUCE || parameters->ranks > 2);
    expose_buffers(peer_blocks, collective, parameters);
}

int ranks_engine_launch(const struct gate *gate, struct gate_parameters *parameters,
                        uint64_t position, CUstream stream) {
    parameters->key = hash_bytes(parameters->key, &position, sizeof position);
    uint64_t blocks = MAX(divide_up(parameters->cell_bytes, parameters->lane_bytes), (uint64_t)1);
    void *arguments[] = {parameters};
    int status = parameters->cell_bytes <= SMALL_BYTES
                     ? 0
                     : DRIVER(cuLaunchKernel, gate->kernels.gate, 1, 1, 1, GATE_MOST_RANKS, 1, 1, 0,
                              stream, arguments, NULL);
    return status < 0 ? status
                      : DRIVER(cuLaunchKernel, gate->kernels.collective, (unsigned)blocks, 1, 1,
                               GATE_BLOCK_THREADS, 1, 1, 0, stream, arguments, NULL);
}

#include "libclient/gpu/enqueue.h"

/* By default the write comes after a barrier, which makes the stream's earlier writes visible. */
static int announce(const struct stream_operation *operation, uint64_t round) {
    return DRIVER(cuStreamWriteValue32, operation->stream,
                  device_port_word(operation->device_port, operation->note.slot, READY_WORD),
                  signal_tick(&operation->note, operation->call.flags, round),
                  CU_STREAM_WRITE_VALUE_DEFAULT);
}

static int await_tick(const struct stream_operation *operation, uint32_t tick) {
    return DRIVER(cuStreamWaitValue32, operation->stream,
                  device_port_word(operation->device_port, operation->note.slot, DONE_WORD), tick,
                  CU_STREAM_WAIT_VALUE_GEQ);
}

int enqueue_await_admission(const struct stream_operation *operation) {
    return await_tick(operation, operation->note.base);
}

static int await(const struct stream_operation *operation, uint64_t round) {
    return await_tick(operation, signal_tick(&operation->note, operation->call.flags, round));
}

static int copy_round(const struct stream_operation *operation, enum side side, uint64_t round) {
    const struct cut *plan = &operation->plan;
    struct cut_runs runs = cut_runs(plan, &operation->call, side, operation->rank, round);
    int status = 0;
    for (uint32_t cell = runs.first; cell < runs.first + runs.count && status == 0; cell++) {
        CUdeviceptr own =
            (CUdeviceptr)operation->addresses[side] + cut_offset(plan, side, cell, round);
        CUdeviceptr staged =
            operation->device_port->staging->range.start + cut_staged_offset(plan, cell, round);
        status = DRIVER(cuMemcpyAsync, side == SEND ? staged : own, side == SEND ? own : staged,
                        runs.bytes, operation->stream);
    }
    return status;
}

static int enqueue_staged(const struct stream_operation *operation) {
    uint64_t rounds = operation->plan.rounds;
    /* The operation before may have come through another stream. */
    int status =
        DRIVER(cuStreamWaitEvent, operation->stream, operation->device_port->staging_drained, 0);
    if (status == 0 && operation->is_held)
        status = enqueue_await_admission(operation);
    for (uint64_t round = 0; round < rounds + STAGING_SLOTS && status == 0; round++) {
        if (round >= STAGING_SLOTS)
            status = await(operation, round - STAGING_SLOTS);
        if (round >= STAGING_SLOTS && status == 0)
            status = copy_round(operation, RECV, round - STAGING_SLOTS);
        if (round < rounds && status == 0)
            status = copy_round(operation, SEND, round);
        if (round < rounds && status == 0)
            status = announce(operation, round);
    }
    /* One tick more tells the rank that the result is in place. */
    if (status == 0)
        status = announce(operation, rounds);
    return status < 0
               ? status
               : DRIVER(cuEventRecord, operation->device_port->staging_drained, operation->stream);
}

int enqueue_stream_operation(const struct stream_operation *operation) {
    if (operation->call.flags & DESCRIPTOR_STAGED)
        return enqueue_staged(operation);
    int status = announce(operation, 0);
    return status == 0 && operation->awaits_result ? await(operation, 0) : status;
}

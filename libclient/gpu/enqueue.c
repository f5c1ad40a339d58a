#include "libclient/gpu/enqueue.h"

/* By default the write comes after a barrier, which makes the stream's earlier writes visible. */
static int announce(const struct passage *passage, uint64_t round) {
    return DRIVER(cuStreamWriteValue32, passage->stream,
                  berth_word(passage->berth, passage->note.slot, READY_WORD),
                  signal_tick(&passage->note, passage->call.flags, round),
                  CU_STREAM_WRITE_VALUE_DEFAULT);
}

static int await_tick(const struct passage *passage, uint32_t tick) {
    return DRIVER(cuStreamWaitValue32, passage->stream,
                  berth_word(passage->berth, passage->note.slot, DONE_WORD), tick,
                  CU_STREAM_WAIT_VALUE_GEQ);
}

static int await(const struct passage *passage, uint64_t round) {
    return await_tick(passage, signal_tick(&passage->note, passage->call.flags, round));
}

static int copy_round(const struct passage *passage, enum side side, uint64_t round) {
    const struct cut *plan = &passage->plan;
    struct cut_runs runs = cut_runs(plan, &passage->call, side, passage->rank, round);
    int status = 0;
    for (uint32_t cell = runs.first; cell < runs.first + runs.count && status == 0; cell++) {
        CUdeviceptr own =
            (CUdeviceptr)passage->addresses[side] + cut_offset(plan, side, cell, round);
        CUdeviceptr staged =
            passage->berth->staging->range.start + cut_staged_offset(plan, cell, round);
        status = DRIVER(cuMemcpyAsync, side == SEND ? staged : own, side == SEND ? own : staged,
                        runs.bytes, passage->stream);
    }
    return status;
}

static int enqueue_staged(const struct passage *passage) {
    uint64_t rounds = passage->plan.rounds;
    /* The operation before may have come through another stream. */
    int status = DRIVER(cuStreamWaitEvent, passage->stream, passage->berth->staging_drained, 0);
    if (status == 0 && passage->is_held)
        status = await_tick(passage, passage->note.base);
    for (uint64_t round = 0; round < rounds + STAGING_SLOTS && status == 0; round++) {
        if (round >= STAGING_SLOTS)
            status = await(passage, round - STAGING_SLOTS);
        if (round >= STAGING_SLOTS && status == 0)
            status = copy_round(passage, RECV, round - STAGING_SLOTS);
        if (round < rounds && status == 0)
            status = copy_round(passage, SEND, round);
        if (round < rounds && status == 0)
            status = announce(passage, round);
    }
    /* One tick more tells the rank that the result is in place. */
    if (status == 0)
        status = announce(passage, rounds);
    return status < 0 ? status
                      : DRIVER(cuEventRecord, passage->berth->staging_drained, passage->stream);
}

int enqueue_passage(const struct passage *passage) {
    if (passage->call.flags & DESCRIPTOR_STAGED)
        return enqueue_staged(passage);
    int status = announce(passage, 0);
    return status == 0 && passage->awaits_result ? await(passage, 0) : status;
}

/* One block's part of a collective that the ranks run on their own streams.
 *
 * A rank reads the others' memory, and writes only its own. So a rank that is stopped can never
 * write to a buffer late, and nothing is quarantined. It offers its input where that lies if the
 * readers have mapped it, and otherwise copies it to its scratch, a round at a time.
 *
 * Tasks are those of the GPU worker, with the sources in rank order, so the bits are the same.
 */
#pragma once

#include "kernels/cuda/gate.cuh"
#include "kernels/cuda/reduce.cuh"

#define REDUCTION_NAME(type, op) reduction_##type##_##op,
enum { CUDA_SAME_TYPE_REDUCTIONS(REDUCTION_NAME) };
#undef REDUCTION_NAME

static DEVICE void run_reduction(uint32_t reduction, const cuda_parameters &task) {
#define REDUCTION_CASE(type, op)  \
    case reduction_##type##_##op: \
        return reduce<under<type, operation::op>::type_used, operation::op>(task);
    switch (reduction) { CUDA_SAME_TYPE_REDUCTIONS(REDUCTION_CASE) }
#undef REDUCTION_CASE
}

static DEVICE size_t least_of(size_t a, size_t b) {
    return a < b ? a : b;
}

class collective_block {
  public:
    DEVICE collective_block(const gate_parameters &given, gate_block &state,
                            cuda_parameters &shared)
        : call(given), gate(state), task(shared) {}

    DEVICE void run() {
        size_t end = least_of((block_index() + 1) * call.lane_bytes, call.cell_bytes);
        round.start = block_index() * call.lane_bytes;
        do {
            round.bytes = least_of(call.span_bytes, end - round.start);
            stage();
            if (!gate_exchange(call, gate))
                return;
            if (!uses_scratch())
                round.bytes = end - round.start;
            if (call.recv_has_cells)
                fetch_cells();
            else
                combine();
            if (call.has_two_phases && !gate_exchange(call, gate))
                return;
            if (call.has_two_phases)
                fetch_slices();
            round.start += round.bytes;
        } while (round.start < end);
        /* A buffer that others read is not its owner's again until they have all finished. */
        if (reads_buffers())
            gate_exchange(call, gate);
    }

  private:
    const gate_parameters &call;
    gate_block &gate;
    cuda_parameters &task; /* shared by the threads, like `gate` */
    span round = {};       /* of each cell */

    DEVICE bool sends(uint32_t rank) const {
        return call.senders >> rank & 1;
    }

    /* Every rank gets the same answers from these two. */

    DEVICE bool uses_scratch() const {
        bool uses = false;
        for (uint32_t rank = 0; rank < call.ranks; rank++)
            uses |= (sends(rank) && !gate.flags[rank].send) ||
                    (call.has_two_phases && !gate.flags[rank].recv);
        return uses;
    }

    DEVICE bool reads_buffers() const {
        bool reads = false;
        for (uint32_t rank = 0; rank < call.ranks; rank++)
            reads |= gate.flags[rank].send || gate.flags[rank].recv;
        return reads;
    }

    /* What the rank writes before that exchange, and the others read after it. */
    DEVICE char *half_of(uint32_t rank, uint64_t exchange) const {
        return call.scratch[rank] + GATE_PAGE_BYTES +
               (2 * block_index() + exchange % 2) * call.half_bytes;
    }

    /* What that rank sends to this one in this round. */
    DEVICE const char *input_of(uint32_t rank) const {
        uint32_t cell = call.send_has_cells ? call.rank : 0;
        const char *buffer = rank == call.rank ? call.send : gate.flags[rank].send;
        return buffer ? buffer + cell * call.cell_bytes + round.start
                      : half_of(rank, gate.exchanges - 1) + cell * call.span_bytes;
    }

    /* Within the round. */
    DEVICE span slice_of(uint32_t rank) const {
        size_t unit = round.bytes < call.ranks * LINE_BYTES ? sizeof(vector) : LINE_BYTES;
        size_t bytes = (round.bytes + call.ranks * unit - 1) / (call.ranks * unit) * unit;
        size_t start = least_of(rank * bytes, round.bytes);
        return {start, least_of(bytes, round.bytes - start)};
    }

    DEVICE void copy(char *to, const char *from, size_t bytes) {
        if (to == from || !bytes)
            return;
        first_threads(1, [&](uint32_t) {
            task.count = bytes;
            task.source_count = task.destination_count = 1;
            task.sources[0] = from;
            task.destinations[0] = to;
        });
        ALL_THREADS copy_bytes(task);
    }

    DEVICE void stage() {
        if (gate.has_given_up || !call.send || call.send_for[call.rank] || call.ranks == 1)
            return;
        for (uint32_t cell = 0; cell < (call.send_has_cells ? call.ranks : 1); cell++)
            if (!call.send_has_cells || cell != call.rank)
                copy(half_of(call.rank, gate.exchanges) + cell * call.span_bytes,
                     call.send + cell * call.cell_bytes + round.start, round.bytes);
    }

    DEVICE void fetch_cells() {
        for (uint32_t step = 0; call.recv && step < call.ranks; step++) {
            /* Each rank starts with another, so that they do not all read from one GPU at once. */
            uint32_t rank = (call.rank + step) % call.ranks;
            copy(call.recv + rank * call.cell_bytes + round.start, input_of(rank), round.bytes);
        }
    }

    DEVICE void describe(span part) {
        task.count = call.reduces ? part.bytes / call.element_bytes : part.bytes;
        task.source_count = task.destination_count = 0;
        for (uint32_t rank = 0; rank < call.ranks; rank++) {
            task.weights[rank] = gate.flags[rank].weight;
            if (sends(rank))
                task.sources[task.source_count++] = input_of(rank) + part.start;
        }
        char *result = call.recv ? call.recv + round.start + part.start : nullptr;
        /* Another channel may be reading what an in-place root would get back. */
        if (result && (call.reduces || result != task.sources[0]))
            task.destinations[task.destination_count++] = result;
        if (call.has_two_phases && !call.recv_for[call.rank])
            task.destinations[task.destination_count++] =
                half_of(call.rank, gate.exchanges) + part.start;
        task.divisor = call.ranks;
        task.multiplies = call.multiplies;
        task.factor_f32 = call.factor_f32;
        task.factor_f64 = call.factor_f64;
    }

    /* Makes the rank's result from all senders, or with two phases its slice of that. */
    DEVICE void combine() {
        span part = call.has_two_phases ? slice_of(call.rank) : span{0, round.bytes};
        first_threads(1, [&](uint32_t) { describe(part); });
        // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): one thread has set it
        if (part.bytes == 0 || task.destination_count == 0)
            return;
        if (call.reduces)
            ALL_THREADS run_reduction(call.reduction, task);
        else
            ALL_THREADS copy_bytes(task);
    }

    DEVICE void fetch_slices() {
        for (uint32_t step = 1; call.recv && step < call.ranks; step++) {
            uint32_t rank = (call.rank + step) % call.ranks;
            /* A broadcast's root has it all. */
            const char *buffer = !call.reduces && call.send ? call.send : gate.flags[rank].recv;
            const char *from = buffer ? buffer + round.start : half_of(rank, gate.exchanges - 1);
            span slice = slice_of(rank);
            copy(call.recv + round.start + slice.start, from + slice.start, slice.bytes);
        }
    }
};

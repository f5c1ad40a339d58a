/* The gate around a collective of NCCL's: one block before NCCL's kernel, and one after it.
 *
 * In each, a rank writes the call's key to its own word in host memory, and waits for the same key
 * from the node's other ranks. So it needs no peer access. A rank that writes one of its two words
 * again has passed the exchange in between, so every reader has finished with it.
 *
 * Only an abort ends a kernel of NCCL's that waits, and the kernel then goes on with junk, which it
 * also sends to the others. So nobody aborts until the group has failed on its own node, and on
 * every other has failed or lost its lease (libclient/gpu/nccl_lease.h). A rank writes the second
 * key only if neither has happened on this one. That key thus says that the result is sound, and a
 * rank that has succeeded knows that its whole node has the result.
 */
#pragma once

#include "kernels/cuda/gate.cuh"

enum nccl_gate_word { NCCL_GATE_ENTERED, NCCL_GATE_FINISHED };

static DEVICE char *key_word(const gate_parameters &call, uint32_t local_rank,
                             nccl_gate_word word) {
    return call.node_slots + size_t{local_rank} * GATE_SLOTS * GATE_SLOT_BYTES + GATE_SLOT_KEYS +
           word * sizeof(uint64_t);
}

template <typename Condition>
static DEVICE void await_or_give_up(gate_block &block, Condition is_met) {
    for (uint32_t looks = 0; !is_met(); looks++) {
        if (has_reached(block.slot + GATE_SLOT_CANCELLED, block.base + GATE_TICK_ARRIVED)) {
            block.has_given_up = true;
            return;
        }
        relax(looks);
    }
}

static DEVICE void exchange_keys(const gate_parameters &call, gate_block &block,
                                 nccl_gate_word word) {
    first_threads(1, [&](uint32_t) {
        fence(); /* keeps the earlier kernels' accesses before the look */
        block.has_given_up |= load_relaxed<uint32_t>(call.failed_by) != 0;
        if (!block.has_given_up)
            store_relaxed(key_word(call, call.local_rank, word), call.key + block.number);
    });
    if (!block.has_given_up)
        first_threads(call.local_ranks, [&](uint32_t other) {
            if (other != call.local_rank)
                await_or_give_up(block, [&] {
                    return load_acquire(key_word(call, other, word)) == call.key + block.number;
                });
        });
}

/* Nothing takes NCCL's kernel out of the stream. If the call is given up, that kernel could meet
 * another call of a node that knows of no failure, so it is kept back until the abort. */
static DEVICE void admit_nccl(const gate_parameters &call, gate_block &block) {
    exchange_keys(call, block, NCCL_GATE_ENTERED);
    first_threads(1, [&](uint32_t) {
        if (call.spans_nodes && !block.has_given_up)
            await_or_give_up(block, [&] {
                return has_reached(block.slot + GATE_SLOT_AGREED, block.base + GATE_TICK_ARRIVED);
            });
        if (block.has_given_up)
            await_tick(call.slots + GATE_SLOT_ABORTS, 1);
    });
}

static DEVICE bool holds_lease(const gate_parameters &call) {
    uint32_t now = static_cast<uint32_t>(gpu_time_ns() >> GATE_CLOCK_SHIFT) | 1;
    store_relaxed(call.slots + GATE_SLOT_CLOCK, now);
    uint32_t end = load_relaxed<uint32_t>(call.slots + GATE_SLOT_LEASE_END);
    return end && static_cast<int32_t>(end - now) > 0;
}

static DEVICE void accept_nccl_result(const gate_parameters &call, gate_block &block) {
    first_threads(1, [&](uint32_t) {
        if (call.spans_nodes && !block.has_given_up)
            await_or_give_up(block, [&] { return holds_lease(call); });
    });
    exchange_keys(call, block, NCCL_GATE_FINISHED);
}

/* The gate: how kernels on the ranks' own streams wait for each other, and stop waiting.
 *
 * A block meets only the block of the same index on the other ranks. In an *exchange* it writes a
 * flag into each one's scratch, and waits for theirs. A flag's key covers the call and the number
 * of earlier exchanges, so calls that differ never pass. The hosts see from the rings that they
 * differ, or that a rank is dead or late, and cancel the operation. No other wait is without end.
 *
 * Flags and data alternate between two halves. A block that writes a half again has passed the
 * exchange in between, so every reader has finished with it. An exchange that was given up does not
 * count, and nobody has passed it unless the group has failed. In that case the lane stays as it
 * is.
 *
 * Memory is reused only after the group's failure has been recorded. A block looks for that after
 * its reads and before its flags, so a flag also says that all that it has read was sound.
 *
 * tests/models/gate.pml mirrors this file, so change both together.
 */
#pragma once

#include "kernels/cuda/gate_parameters.h"

static_assert(sizeof(gate_page) <= GATE_PAGE_BYTES);

/* A look at host memory takes as long as many at the GPU's own. */
constexpr uint32_t LOOKS_PER_HOST_LOOK = 64;

/* One block's state, which its threads share. */
struct gate_block {
    gate_flag flags[GATE_MOST_RANKS]; /* of the last exchange */
    uint64_t exchanges, number;
    char *slot;
    uint32_t base;
    bool has_given_up;
};

static DEVICE gate_page *page_of(const gate_parameters &call, uint32_t rank) {
    return reinterpret_cast<gate_page *>(call.scratch[rank]);
}

static DEVICE gate_lane *lane_of(const gate_parameters &call, uint32_t rank) {
    return &page_of(call, rank)->lanes[block_index()];
}

static DEVICE bool has_reached(const char *word, uint32_t tick) {
    return static_cast<int32_t>(load_relaxed<uint32_t>(word) - tick) >= 0;
}

static DEVICE void await_tick(const char *word, uint32_t tick) {
    for (uint32_t looks = 0; !has_reached(word, tick); looks++)
        relax(looks);
}

static DEVICE char *slot_at(const gate_parameters &call, uint64_t index) {
    return call.slots + index % GATE_SLOTS * GATE_SLOT_BYTES;
}

static DEVICE uint32_t base_of_replay(uint64_t index) {
    return static_cast<uint32_t>(index) * GATE_TICK_LEFT;
}

/* Replays that overlap could be paired differently on each rank, so the host fails the group. */
static DEVICE void take_turn(const gate_parameters &call) {
    gate_page *page = page_of(call, call.rank);
    for (uint32_t looks = 0;; looks++) {
        uint32_t other = replace_zero(&page->replaying_site, call.site);
        if (!other || other == call.site)
            break;
        store_relaxed(&page->has_overlapped, uint32_t{1});
        store_relaxed(call.slots + GATE_SLOT_OVERLAP, uint32_t{1});
        relax(looks);
    }
    fence(); /* acquires the state that the last replay left */
}

/* The host is not told of a replay, so it learns the call from the slot. It cancels each one that
 * has ended, which frees the slot; one look at that serves for half of the slots. */
static DEVICE void begin_replay(const gate_parameters &call, gate_block &block) {
    constexpr uint64_t SLOTS_PER_LOOK = GATE_SLOTS / 2;
    take_turn(call);
    gate_page *page = page_of(call, call.rank);
    uint64_t index = load_relaxed<uint64_t>(&page->replays);
    block.number = index + 1;
    block.slot = slot_at(call, index);
    block.base = base_of_replay(index);
    block.has_given_up = load_relaxed<uint32_t>(&page->has_overlapped);
    if (block_index() != 0)
        return;
    uint64_t oldest = index - SLOTS_PER_LOOK - 1;
    if (index % SLOTS_PER_LOOK == 0)
        await_tick(slot_at(call, oldest) + GATE_SLOT_CANCELLED,
                   base_of_replay(oldest) + GATE_TICK_ARRIVED);
    store_relaxed(block.slot + GATE_SLOT_SITE, call.site);
    fence();
}

static DEVICE void gate_begin(const gate_parameters &call, gate_block &block) {
    first_threads(1, [&](uint32_t) {
        block.number = call.number;
        block.slot = slot_at(call, call.slot);
        block.base = call.base;
        block.has_given_up = false;
        if (call.site)
            begin_replay(call, block);
        const gate_lane *lane = lane_of(call, call.rank);
        block.exchanges = load_relaxed<uint64_t>(&lane->exchanges);
        block.has_given_up |= load_relaxed<uint64_t>(&lane->is_broken) != 0;
        block.flags[call.rank] = {0, call.weight, call.send_for[call.rank],
                                  call.recv_for[call.rank]};
        if (block_index() == 0)
            store_relaxed(block.slot + GATE_SLOT_READY, block.base + GATE_TICK_ARRIVED);
    });
}

static DEVICE void send_flags(const gate_parameters &call, gate_block &block) {
    auto flag_for = [&](uint32_t rank) {
        return &lane_of(call, rank)->flags[block.exchanges % 2][call.rank];
    };
    for (uint32_t rank = 0; rank < call.ranks; rank++) {
        store_relaxed(&flag_for(rank)->weight, call.weight);
        store_relaxed(&flag_for(rank)->send, reinterpret_cast<uint64_t>(call.send_for[rank]));
        store_relaxed(&flag_for(rank)->recv, reinterpret_cast<uint64_t>(call.recv_for[rank]));
    }
    /* Keeps the block's reads before the look, and releases its writes with the keys. */
    fence();
    block.has_given_up = load_relaxed<uint32_t>(call.failed_by);
    for (uint32_t rank = 0; rank < call.ranks && !block.has_given_up; rank++)
        store_relaxed(&flag_for(rank)->key, call.key + block.exchanges);
}

/* False if the operation is cancelled first. */
static DEVICE bool await_flag(const gate_parameters &call, gate_block &block, uint32_t rank) {
    const gate_flag *flag = &lane_of(call, call.rank)->flags[block.exchanges % 2][rank];
    for (uint32_t looks = 1; load_acquire(&flag->key) != call.key + block.exchanges; looks++) {
        if (looks % LOOKS_PER_HOST_LOOK == 0 &&
            has_reached(block.slot + GATE_SLOT_CANCELLED, block.base + GATE_TICK_ARRIVED))
            return false;
        relax(looks);
    }
    // NOLINTBEGIN(performance-no-int-to-ptr)
    block.flags[rank] = {0, load_relaxed<uint64_t>(&flag->weight),
                         reinterpret_cast<char *>(load_relaxed<uint64_t>(&flag->send)),
                         reinterpret_cast<char *>(load_relaxed<uint64_t>(&flag->recv))};
    // NOLINTEND(performance-no-int-to-ptr)
    return true;
}

/* Returns whether every rank has got as far, with the same call. */
static DEVICE bool gate_exchange(const gate_parameters &call, gate_block &block) {
    if (block.has_given_up)
        return false;
    first_threads(1, [&](uint32_t) { send_flags(call, block); });
    if (!block.has_given_up)
        first_threads(call.ranks, [&](uint32_t rank) {
            if (rank != call.rank && !await_flag(call, block, rank))
                block.has_given_up = true;
        });
    first_threads(1, [&](uint32_t) {
        gate_lane *lane = lane_of(call, call.rank);
        if (!block.has_given_up) {
            store_relaxed(&lane->exchanges, ++block.exchanges);
            return;
        }
        fence(); /* a failure is recorded before it cancels anything */
        store_relaxed(&lane->is_broken, uint64_t{load_relaxed<uint32_t>(call.failed_by)});
    });
    return !block.has_given_up;
}

/* Returns whether this is the kernel's last block, which acquires the work of all. */
static DEVICE bool count_block_out(gate_page *page, gate_block &block) {
    if (block_count() == 1)
        return true;
    if (block.has_given_up)
        store_relaxed(&page->has_given_up, uint32_t{1});
    fence();
    if (increment(&page->blocks_ended) + 1 < block_count())
        return false;
    fence();
    block.has_given_up = load_relaxed<uint32_t>(&page->has_given_up);
    store_relaxed(&page->has_given_up, uint32_t{0});
    store_relaxed(&page->blocks_ended, uint32_t{0});
    return true;
}

/* Tells the host of the outcome. After a failure, one thread keeps the stream's later work from
 * running until the host releases it: see libclient/core/hold.h. */
static DEVICE void gate_end(const gate_parameters &call, gate_block &block) {
    first_threads(1, [&](uint32_t) {
        gate_page *page = page_of(call, call.rank);
        if (!count_block_out(page, block))
            return;
        if (call.site)
            store_relaxed(&page->replays, block.number);
        fence(); /* releases the result, and the lanes to a kernel on another stream */
        if (call.site)
            store_relaxed(&page->replaying_site, uint32_t{0});
        if (!block.has_given_up) {
            store_relaxed(block.slot + GATE_SLOT_PASSED, block.number);
            store_relaxed(block.slot + GATE_SLOT_DONE, block.base + GATE_TICK_ARRIVED);
        }
        store_relaxed(block.slot + GATE_SLOT_READY, block.base + GATE_TICK_LEFT);
        if (block.has_given_up && call.holds_stream)
            await_tick(block.slot + GATE_SLOT_DONE, block.base + GATE_TICK_ARRIVED);
    });
}

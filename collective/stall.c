#include "collective/stall.h"

#include "collective/direct.h"

static bool find_absent(const struct operation *operation, bool is_held, struct rank_set *blamed) {
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (!ring_entry_holds(operation_entry(operation, rank), operation->sequence) &&
            ring_is_held(operation->map, rank, operation->sequence) == is_held)
            rank_set_add(blamed, rank);
    return rank_set_count(blamed) > 0;
}

static bool blame_unretired(const struct operation *operation, struct rank_set *blamed) {
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (ring_keeps_out(operation->map, rank, operation->sequence))
            rank_set_add(blamed, rank);
    return rank_set_count(blamed) > 0;
}

static uint64_t read_lane(const struct operation *operation, uint32_t lane) {
    return atomic_load_explicit(&operation_entry(operation, lane)->lane, memory_order_relaxed);
}

static uint64_t read_staged(const struct operation *operation, uint32_t rank) {
    return atomic_load_explicit(&operation_entry(operation, rank)->staged_rounds,
                                memory_order_relaxed);
}

uint64_t stall_fingerprint(const struct operation *operation) {
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        sum +=
            read_lane(operation, rank) + read_staged(operation, rank) +
            atomic_load_explicit(&operation_entry(operation, rank)->direct, memory_order_relaxed);
    return sum;
}

/* Later rounds wait for the first unfinished one, so only that one shows who is at fault. */
void stall_blame_workers(const struct operation *operation, struct rank_set *blamed) {
    if (direct_blame(operation, blamed))
        return;
    uint64_t round = operation->plan.rounds;
    for (uint32_t lane = 0; lane < operation->plan.lanes; lane++)
        round = MIN(round, lane_rounds_done(read_lane(operation, lane), operation->sequence));
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if ((operation->descriptors[rank].flags & DESCRIPTOR_STAGED) &&
            read_staged(operation, rank) <= round)
            rank_set_add(blamed, rank);
    if (rank_set_count(blamed))
        return;
    for (uint32_t lane = 0; lane < operation->plan.lanes; lane++) {
        uint64_t word = read_lane(operation, lane);
        if (lane_rounds_done(word, operation->sequence) > round)
            continue;
        if (lane_is_held(word) && lane_holder(word) < operation->ranks)
            rank_set_add(blamed, lane_holder(word));
        else if (operation->descriptors[lane].flags & DESCRIPTOR_OWNS_LANE)
            rank_set_add(blamed, lane);
    }
}

uint64_t stall_held_fingerprint(const struct operation *operation) {
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (ring_is_held(operation->map, rank, operation->sequence))
            sum += atomic_load_explicit(&operation->map->page->rings[rank].held_progress,
                                        memory_order_relaxed);
    return sum;
}

void stall_explain_held(const struct group_page *group_page, const struct rank_set *held,
                        struct text *text) {
    text_append(text, "an operation on another channel, whose bytes it needs on ");
    group_page_describe(group_page, held, text);
}

void stall_explain(const struct operation *operation, bool bound, struct rank_set *blamed,
                   struct text *text) {
    *blamed = (struct rank_set){0};
    const char *deed = "finish a part of it";
    if (bound)
        stall_blame_workers(operation, blamed);
    else if (blame_unretired(operation, blamed))
        deed = "finish earlier operations";
    else if (find_absent(operation, false, blamed))
        deed = "call it";
    struct rank_set held = {0};
    if (!bound && !rank_set_count(blamed) && find_absent(operation, true, &held)) {
        stall_explain_held(operation->map->group_page, &held, text);
        return;
    }
    if (rank_set_count(blamed))
        group_page_describe(operation->map->group_page, blamed, text);
    else
        text_append(text, "the daemon");
    text_append(text, " to %s", deed);
}

void stall_blame_streams(const struct operation *operation, struct signal_page *signals,
                         struct rank_set *blamed) {
    uint64_t round = lane_rounds_done(read_lane(operation, 0), operation->sequence);
    for (uint32_t rank = 0; signals && rank < operation->ranks; rank++) {
        unsigned flags = operation->descriptors[rank].flags;
        if ((flags & DESCRIPTOR_STREAM) &&
            !signals_is_ready(signals, rank, signal_note_of(operation_entry(operation, rank)),
                              flags, round))
            rank_set_add(blamed, rank);
    }
}

void stall_explain_gpu(const struct operation *operation, struct signal_page *signals,
                       struct rank_set *blamed, struct text *text) {
    *blamed = (struct rank_set){0};
    stall_blame_streams(operation, signals, blamed);
    if (!rank_set_count(blamed)) {
        if (descriptor_is_gated(operation->descriptors))
            text_append(text, "the ranks' GPUs to finish it");
        else
            text_append(text, "%sthe job's GPU worker to run it",
                        signals ? "" : "a CUDA stream or ");
        return;
    }
    text_append(text, "the CUDA stream of ");
    group_page_describe(operation->map->group_page, blamed, text);
    text_append(text, " to get there");
}

static bool is_claimant(const struct group_page *group_page, uint64_t lane, bool count_engines) {
    if (!lane_is_held(lane))
        return false;
    uint32_t holder = lane_holder(lane);
    if (holder >= group_page->size)
        return count_engines;
    return !atomic_load_explicit(&group_page->shared->local_ranks[holder].gone,
                                 memory_order_acquire);
}

bool stall_has_claimants(const struct channel_map *map, bool count_engines) {
    for (uint32_t rank = 0; rank < map->group_page->size; rank++) {
        for (uint32_t slot = 0; slot < RING_ENTRIES; slot++) {
            /* Sequentially consistent, to pair with the claim. */
            uint64_t lane =
                atomic_load_explicit(&ring_entry(map, rank, slot)->lane, memory_order_seq_cst);
            if (is_claimant(map->group_page, lane, count_engines))
                return true;
        }
    }
    return false;
}

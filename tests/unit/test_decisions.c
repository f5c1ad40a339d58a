/* The parts that decide and do no I/O: plans, matching, lanes, patience, musters and deadlocks. */
#include <stdlib.h>

#include "collective/backoff.h"
#include "collective/deadlock.h"
#include "collective/lane.h"
#include "collective/match.h"
#include "collective/plan.h"
#include "daemon/muster.h"
#include "tests/support/unit.h"

static void check_cover(const struct descriptor *call, uint32_t ranks, bool staged) {
    struct plan plan;
    plan_init(&plan, call, ranks, staged);
    bool is_sliced = plan.shape->layout[RECV] == LAYOUT_SLICED;
    uint64_t covered = 0;
    /* In the order of their addresses. */
    for (uint64_t piece = 0; piece < plan.lanes * plan.rounds; piece++) {
        uint32_t cell = (uint32_t)(is_sliced ? piece % plan.lanes : piece / plan.rounds);
        uint64_t round = is_sliced ? plan.rounds - 1 - piece / plan.lanes : piece % plan.rounds;
        uint64_t bytes = plan_piece_bytes(&plan, cell, round);
        assert_true(!bytes || plan_offset(&plan, RECV, cell, round) == covered);
        assert_true(!staged || cell * plan.piece_bytes + bytes <= STAGING_SLOT_BYTES);
        assert_int_equal(bytes % dtype_size(call->dtype), 0);
        covered += bytes;
    }
    assert_true(plan.lanes <= ranks);
    assert_int_equal(covered, shape_bytes(call, RECV, ranks));
}

TEST(pieces_cover_the_buffer_once_and_fit_the_staging) {
    static const uint32_t ranks[] = {1, 2, 3, 7, 256, 1000, MAX_RANKS};
    static const uint64_t counts[] = {0, 1, 255, 257, 4097, 100003};
    for (size_t r = 0; r < ARRAY_LENGTH(ranks); r++) {
        for (size_t c = 0; c < ARRAY_LENGTH(counts); c++) {
            struct descriptor sliced = {
                .count = counts[c] * 31, .kind = KIND_ALLREDUCE, .dtype = GRADBUS_F64};
            struct descriptor cells = {
                .count = counts[c], .kind = KIND_ALLGATHER, .dtype = GRADBUS_F16};
            for (int staged = 0; staged < 2; staged++) {
                check_cover(&sliced, ranks[r], staged);
                check_cover(&cells, ranks[r], staged);
            }
        }
    }
}

TEST(offsets_pass_32_bits) {
    check_cover(
        &(struct descriptor){.count = 5 * GIB + 1, .kind = KIND_ALLREDUCE, .dtype = GRADBUS_F32}, 3,
        false);
}

TEST(sizes_that_would_overflow_are_refused) {
    struct descriptor call = {
        .count = UINT64_MAX / 8 + 2, .kind = KIND_ALLREDUCE, .dtype = GRADBUS_F64};
    assert_int_equal(shape_check(&call, 2), REFUSAL_SIZE);
    call.count = MAX_BUFFER_BYTES / 8;
    assert_int_equal(shape_check(&call, 2), REFUSAL_NONE);
    call.kind = KIND_ALLGATHER;
    assert_int_equal(shape_check(&call, 2), REFUSAL_SIZE);
}

TEST(a_mismatch_names_the_minority_first) {
    struct roster roster = {.page = aligned_alloc(128, round_up(roster_bytes(4), 128)), .size = 4};
    roster.page->seats[2].pid = 8113;
    struct descriptor calls[4] = {{409600}, {409600}, {409598}, {409600}};
    struct text text = {0};
    assert_false(match_agrees(calls, 4));
    match_explain(calls, &roster, &text);
    assert_string_equal(text.chars, "rank 2 (pid 8113) passed 409598 elements, "
                                    "ranks 0, 1 and 3 passed 409600 elements");
    calls[2] = (struct descriptor){409600, .send = 1, .flags = DESCRIPTOR_STAGED};
    assert_true(match_agrees(calls, 4));
    calls[2].tag = 1;
    assert_false(match_agrees(calls, 4));
    free(roster.page);
}

TEST(lanes_and_sequences_work_across_every_wrap) {
    static const int wraps[] = {64 - LANE_ROUND_BITS - LANE_HOLDER_BITS, 31, 32, 63, 64};
    for (size_t index = 0; index < ARRAY_LENGTH(wraps); index++) {
        uint64_t last = UINT64_MAX >> (64 - wraps[index]);
        uint64_t lane = lane_held_by(lane_make(last, 5), WORKER_ENGINE);
        assert_true(sequence_before(last, last + 1) && !sequence_before(last + 1, last));
        assert_int_equal(lane_rounds_done(lane, last), 5);
        assert_int_equal(lane_holder(lane), WORKER_ENGINE);
        assert_true(lane_rounds_done(lane_make(last + RING_ENTRIES, 0), last) >> LANE_ROUND_BITS);
    }
    assert_true(FIRST_SEQUENCE > UINT64_MAX - 1000 && FIRST_SIGNAL > UINT32_MAX - 1000);
}

TEST(nobody_spins_when_ranks_outnumber_the_cpus) {
    assert_true(patience_for((struct crowding){2, 2, UINT32_MAX}, 0).spins > 0);
    assert_int_equal(patience_for((struct crowding){5, 2, UINT32_MAX}, 0).spins, 0);
    assert_int_equal(patience_for((struct crowding){2, 2, UINT32_MAX}, 1).spins, 0);
    struct patience throttled = patience_for((struct crowding){4, 64, 2}, 0);
    assert_true(throttled.spins == 0 && throttled.yield_ns == 0);
}

TEST(a_muster_orders_by_colour_then_key_then_rank) {
    struct muster muster;
    assert_int_equal(muster_init(&muster, 5), 0);
    muster_excuse(&muster, 1);
    muster_excuse(&muster, 2);
    assert_true(muster_arrive(&muster, 0, 1, 0));
    assert_false(muster_arrive(&muster, 0, 1, 0));
    assert_true(muster_arrive(&muster, 2, 0, INT32_MAX));
    assert_true(muster_arrive(&muster, 4, 0, INT32_MIN));
    struct rank_set awaited = muster_awaited(&muster);
    assert_true(muster.awaited == 1 && rank_set_has(&awaited, 3));
    assert_true(muster_arrive(&muster, 3, 1, 0));
    uint32_t order[MAX_RANKS];
    assert_int_equal(muster_order(&muster, order), 4);
    assert_memory_equal(order, ((uint32_t[]){4, 2, 0, 3}), 4 * sizeof *order);
    muster_deinit(&muster);
}

/* The rank waits for operation `head` of one channel, and holds back `held` on the other of two. */
static void report(struct deadlock_graph *graph, uint32_t rank, uint32_t channel, uint64_t head,
                   uint64_t held, enum holdup_cause cause) {
    struct holdup holdup = {head, head, .channel = channel, .rank = rank, .cause = cause};
    holdup.held[!channel] = held;
    holdup.held[channel] = head + 1;
    deadlock_add(graph, &holdup);
}

TEST(only_sure_reports_about_the_same_operations_are_a_deadlock) {
    static struct deadlock_graph graph;
    struct text text = {0};
    report(&graph, 0, 0, 5, 3, HOLDUP_OVERLAP);
    report(&graph, 1, 1, 3, 6, HOLDUP_OVERLAP);
    assert_false(deadlock_find(&graph, &text) || deadlock_suspect(&graph, 0, &text));
    report(&graph, 2, 1, 3, 5, HOLDUP_THREAD_WAITS);
    assert_true(!deadlock_find(&graph, &text) && deadlock_suspect(&graph, 0, &text));
    report(&graph, 2, 0, 5, 4, HOLDUP_THREAD_WAITS);
    assert_false(deadlock_suspect(&graph, 0, &text));
    report(&graph, 3, 1, 2, 5, HOLDUP_PROCESS_WAITS);
    assert_false(deadlock_find(&graph, &text));
    report(&graph, 3, 1, 3, 5, HOLDUP_PROCESS_WAITS);
    assert_true(deadlock_find(&graph, &text));
    assert_false(deadlock_add(&graph, &(struct holdup){1, .channel = MAX_CHANNELS}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_cover_the_buffer_once_and_fit_the_staging),
        cmocka_unit_test(offsets_pass_32_bits),
        cmocka_unit_test(sizes_that_would_overflow_are_refused),
        cmocka_unit_test(a_mismatch_names_the_minority_first),
        cmocka_unit_test(lanes_and_sequences_work_across_every_wrap),
        cmocka_unit_test(nobody_spins_when_ranks_outnumber_the_cpus),
        cmocka_unit_test(a_muster_orders_by_colour_then_key_then_rank),
        cmocka_unit_test(only_sure_reports_about_the_same_operations_are_a_deadlock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

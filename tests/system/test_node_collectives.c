/* Every collective across nodes, in any placement, against the reference. */
#include "tests/support/reference.h"
#include "tests/system/collective_checker.h"
#include "tests/system/nodes.h"

enum { SMALL_BYTES = 3000, LARGE_BYTES = 2700000 };

static struct checker open_checker(const struct rank *self, gradbus_group *group, size_t bytes) {
    struct checker checker = checker_open(self->client, group, bytes);
    checker.nodes = nodes_in_order();
    return checker;
}

static void cross_types_and_operators(struct rank *self) {
    struct checker checker =
        open_checker(self, self->group, (size_t)self->size * (SMALL_BYTES + 16));
    checker_run_every_kind(&checker, SMALL_BYTES);
    checker_close(self->client, &checker);
}

/* More rounds than are in flight at once. */
static void cross_large_sizes(struct rank *self) {
    struct checker checker = open_checker(self, self->group, LARGE_BYTES);
    uint64_t seed = 0;
    for (enum collective_kind kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        for (int turn = 0; turn < 2; turn++) {
            struct test_case test_case = {kind, GRADBUS_I64, GRADBUS_SUM, .seed = ++seed};
            test_case.mix = turn ? MIXED : (enum mix)(kind % 2);
            test_case.is_in_place = random_mix(seed, 1) % 2;
            bool is_sliced = kind == ALLREDUCE || kind == REDUCE || kind == BROADCAST;
            test_case.count = LARGE_BYTES / 8 / (is_sliced ? 1 : (size_t)self->size) - seed;
            checker_run(&checker, &test_case);
        }
    }
    checker_close(self->client, &checker);
}

/* Sizes on both sides of each change of algorithm. */
static void run_drawn_cases(struct rank *self) {
    enum { CELL_BYTES = 100000 };
    struct checker checker = open_checker(self, self->group, (size_t)self->size * CELL_BYTES);
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct test_case test_case = test_case_draw(seed, CELL_BYTES);
        test_case.channel = (uint32_t)seed % 3;
        checker_run(&checker, &test_case);
    }
    checker_close(self->client, &checker);
}

TEST(small_results_match_the_reference) {
    static const char *const placements[] = {"01", "0011", "101", "21012", "0123440"};
    nodes_start(5, NULL);
    for (size_t index = 0; index < ARRAY_LENGTH(placements); index++)
        team_run(nodes_place(placements[index]), cross_types_and_operators);
}

TEST(large_results_match_the_reference) {
    nodes_start(3, NULL);
    team_run(nodes_place("010"), cross_large_sizes);
    team_run(nodes_place("1202"), cross_large_sizes);
}

TEST(middling_results_match_the_reference) {
    nodes_start(5, "--loop=epoll");
    team_run(nodes_place("0110"), run_drawn_cases);
    team_run(nodes_place("431021"), run_drawn_cases);
}

/* Ranks offer to assist whenever a side is ordinary, so MIXED has nodes that assist and nodes that
 * do not, and inputs in daemon buffers. The last round is short, and some of its lanes empty. */
static void reduce_with_assistance(struct rank *self) {
    enum { ROUND_BYTES = 512 << 10 };
    struct checker checker = open_checker(self, self->group, ROUND_BYTES + 1024);
    for (uint64_t seed = 0; seed < 16; seed++) {
        struct test_case test_case = test_case_draw(seed, ROUND_BYTES);
        test_case.kind = ALLREDUCE;
        test_case.mix = seed % 4 ? MIXED : ALL_ORDINARY;
        test_case.dtype = seed % 2 ? test_case.dtype : seed % 3 ? GRADBUS_F32 : GRADBUS_BF16;
        test_case.count =
            (seed % 2 ? ROUND_BYTES / 2 : ROUND_BYTES) / reference_size(test_case.dtype) + seed * 7;
        checker_run(&checker, &test_case);
    }
    checker_close(self->client, &checker);
}

TEST(ranks_that_assist_give_the_same_bits) {
    nodes_start(3, "--network-threads=2");
    team_run(nodes_place("0100"), reduce_with_assistance);
    team_run(nodes_place("1202"), reduce_with_assistance);
}

static void forward_every_kind(struct rank *self) {
    enum { CELL_BYTES = 4096 };
    struct checker checker = open_checker(self, self->group, (size_t)self->size * CELL_BYTES);
    for (uint64_t seed = 0; seed < 3 * (uint64_t)COLLECTIVE_KINDS; seed++) {
        static const size_t counts[] = {3, 24, CELL_BYTES / sizeof(float)};
        checker_run(&checker,
                    &(struct test_case){(enum collective_kind)(seed / 3), GRADBUS_F32, GRADBUS_SUM,
                                        counts[seed % 3], .mix = MIXED, .seed = seed});
    }
    checker_close(self->client, &checker);
    float floats[CELL_BYTES];
    FAILS(sum_and_check(self->group, floats, self->index == 5 ? CELL_BYTES : 1, NULL),
          GRADBUS_EMISMATCH, "rank 5 (pid %d on node n5) passed %d elements", shared->pids[5],
          CELL_BYTES);
    require_working(self->group);
}

/* The last step carries three envelopes of four, all four, and one of eight. */
TEST(envelopes_that_are_forwarded_give_the_same_bits_and_the_same_mismatch) {
    static const char *const placements[] = {"01234560", "01234567", "0123456783"};
    nodes_start(9, NULL);
    for (size_t index = 0; index < ARRAY_LENGTH(placements); index++)
        team_run(nodes_place(placements[index]), forward_every_kind);
}

/* With the descriptors, in one exchange, and in pieces over several rounds. */
static void average_integers(struct rank *self) {
    static const size_t sizes[] = {200, 6000, 150000};
    struct checker checker = open_checker(self, self->group, (size_t)self->size * sizes[2]);
    for (size_t index = 0; index < ARRAY_LENGTH(sizes); index++)
        checker_run_integer_means(&checker, sizes[index]);
    checker_close(self->client, &checker);
}

TEST(integer_averages_are_exact_across_nodes) {
    nodes_start(3, NULL);
    team_run(nodes_place("010"), average_integers);
    team_run(nodes_place("1202"), average_integers);
}

static void sum_16_bit_floats(struct rank *self) {
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        gradbus_group *group;
        gradbus_join_options options =
            join_options(is_wide ? "wide" : "own", self->index, self->size);
        options.flags |= is_wide ? GRADBUS_JOIN_F32_PARTIALS : 0;
        OK(gradbus_join(self->client, &options, &group));
        struct checker checker = open_checker(self, group, (size_t)self->size * 2 * 40000);
        checker.is_wide = is_wide;
        for (uint64_t seed = 0; seed < 60; seed++)
            checker_run(&checker,
                        &(struct test_case){(enum collective_kind)(seed % 3),
                                            (gradbus_dtype)(seed / 15 % 2), (gradbus_op)(seed % 5),
                                            (seed < 30 ? 100 : 39000) + seed, .mix = MIXED,
                                            .seed = seed});
        checker_close(self->client, &checker);
        /* The largest f16, of which any sum overflows. */
        uint16_t largest = self->index % 2 ? 0x77ff : 0x7bff;
        OK(gradbus_allreduce(group, &largest, &largest, 1, GRADBUS_F16, GRADBUS_AVG, NULL));
        REQUIRE(largest > 0x77ff && largest < 0x7bff);
        OK(gradbus_barrier(group, NULL));
    }
}

TEST(partial_sums_of_16_bit_floats_travel_as_the_group_asks) {
    nodes_start(3, NULL);
    team_start_unjoined(nodes_place("00112"), sum_16_bit_floats);
    team_finish();
}

static void queue_many(struct rank *self) {
    enum { CALLS = 150 };
    gradbus_request *requests[CALLS];
    bool is_ordinary = self->index % 2;
    float *floats = floats_new(self, CALLS, is_ordinary);
    for (size_t index = 0; index < CALLS; index++) {
        /* Ranks go through the two channels in different orders. */
        size_t turn = self->index ? index : index ^ 1;
        floats[turn] = (float)turn;
        OK(gradbus_allreduce(self->group, floats + turn, floats + turn, 1, GRADBUS_F32, GRADBUS_SUM,
                             &(gradbus_call){.channel = turn % 2, .request = &requests[turn]}));
    }
    for (size_t index = 0; index < CALLS; index++) {
        OK(gradbus_wait(requests[index]));
        REQUIRE(floats[index] == (float)(index * (size_t)self->size));
    }
    floats_free(self, floats, is_ordinary);
}

TEST(more_operations_than_the_ring_holds_run_on_independent_channels) {
    nodes_start(2, NULL);
    team_run(nodes_place("001"), queue_many);
}

enum { RING_CALLS = 64, RESUMED = 0, CAUGHT_UP = 1, TOLD = 2 };

/* Rank 2 stops with a ring full of calls whose end it has not seen. Rank 1 is on its node, and so
 * finds no free entry for the next. */
static void stop_with_a_full_ring(struct rank *self) {
    float *floats = floats_new(self, RING_CALLS, false);
    gradbus_request *requests[RING_CALLS];
    for (size_t index = 0; index < RING_CALLS; index++)
        floats[index] = (float)(index + (size_t)self->index);
    if (self->index == 2) {
        for (size_t index = 0; index < RING_CALLS; index++)
            OK(gradbus_allreduce(self->group, floats + index, floats + index, 1, GRADBUS_F32,
                                 GRADBUS_SUM, &(gradbus_call){.request = &requests[index]}));
        raise(SIGSTOP);
    }
    AWAIT(shared->counters[RESUMED]);
    for (size_t index = 0; index < RING_CALLS; index++) {
        OK(gradbus_allreduce(self->group, floats + index, floats + index, 1, GRADBUS_F32,
                             GRADBUS_SUM, NULL));
        REQUIRE(floats[index] == (float)(3 * index + 0 + 1 + 2));
    }
    shared->counters[CAUGHT_UP]++;
    AWAIT(shared->counters[CAUGHT_UP] == 2);
    /* Only rank 0 times out, so it cannot be late itself. */
    FAILS(
        sum_and_check(self->group, floats, 1, &(gradbus_call){.timeout_ms = self->index ? 0 : 300}),
        GRADBUS_ETIMEOUT, "for rank 2 (pid %d on node n1) to", shared->pids[2]);
    shared->counters[TOLD]++;
}

TEST(a_rank_whose_ring_is_only_full_is_not_blamed) {
    nodes_start(2, NULL);
    team_start(nodes_place("011"), stop_with_a_full_ring);
    team_await_stop(2);
    shared->counters[RESUMED]++;
    AWAIT(shared->counters[TOLD] == 2);
    team_signal(2, SIGKILL);
    team_finish();
}

static void disagree(struct rank *self) {
    float *floats = floats_new(self, 409600, self->index == 1);
    FAILS(sum_and_check(self->group, floats, self->index == 2 ? 409598 : 409600, NULL),
          GRADBUS_EMISMATCH,
          "allreduce #1 on group \"world\": rank 2 (pid %d on node n1) passed 409598 elements, "
          "ranks 0, 1 and 3 passed 409600",
          shared->pids[2]);
    FAILS(gradbus_allreduce(self->group, floats, floats, 8,
                            self->index < 2 ? GRADBUS_BF16 : GRADBUS_F32, GRADBUS_SUM, NULL),
          GRADBUS_EMISMATCH, "ranks 0 and 1 passed type bf16, ranks 2 and 3 passed type f32");
    int status = gradbus_broadcast(self->group, floats, self->index == 3 ? NULL : floats, 8,
                                   GRADBUS_F32, 0, NULL);
    FAILS(status, self->index == 3 ? GRADBUS_EINVAL : GRADBUS_EMISMATCH, "null");
    OK(sum_and_check(self->group, floats, 409600, NULL));
    floats_free(self, floats, self->index == 1);
}

TEST(a_disagreement_between_nodes_is_reported_as_within_one) {
    nodes_start(2, NULL);
    team_run(nodes_place("0011"), disagree);
}

static void sum_small_and_large(struct rank *self) {
    float *floats = floats_new(self, 300000, false);
    require_working(self->group);
    OK(sum_and_check(self->group, floats, 300000, NULL));
}

TEST(thirty_two_daemons_form_a_cluster_and_reduce) {
    char placement[MOST_NODES + 1] = "";
    for (int node = 0; node < MOST_NODES; node++)
        placement[node] = (char)('0' + node);
    nodes_start(MOST_NODES, NULL);
    team_run(nodes_place(placement), sum_small_and_large);
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        NODES_TEST(small_results_match_the_reference),
        NODES_TEST(large_results_match_the_reference),
        NODES_TEST(middling_results_match_the_reference),
        NODES_TEST(ranks_that_assist_give_the_same_bits),
        NODES_TEST(envelopes_that_are_forwarded_give_the_same_bits_and_the_same_mismatch),
        NODES_TEST(integer_averages_are_exact_across_nodes),
        NODES_TEST(partial_sums_of_16_bit_floats_travel_as_the_group_asks),
        NODES_TEST(more_operations_than_the_ring_holds_run_on_independent_channels),
        NODES_TEST(a_rank_whose_ring_is_only_full_is_not_blamed),
        NODES_TEST(a_disagreement_between_nodes_is_reported_as_within_one),
        NODES_TEST(thirty_two_daemons_form_a_cluster_and_reduce),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

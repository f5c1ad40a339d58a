/* Dead and silent ranks and nodes, and how the survivors go on. */
#include "tests/system/nodes.h"

enum { FLOATS = 700000, RUNNING = 0, DONE = 1 };

static const char *culprit;
static int survivors;
static int lost_node = -1;

static void shrink_and_go_on(const struct rank *self) {
    gradbus_group *group;
    OK(gradbus_shrink(self->group, &group, NULL));
    REQUIRE_THAT(gradbus_size(group) == survivors, "%d survivors", gradbus_size(group));
    REQUIRE(gradbus_parent_rank(group, gradbus_rank(group)) == self->index);
    gradbus_leave(self->group);
    require_working(group);
    shared->counters[DONE]++;
}

static void survive(struct rank *self) {
    bool is_ordinary = self->index % 2;
    float *floats = floats_new(self, FLOATS, is_ordinary);
    int status = 0;
    /* Every sum that succeeds is checked. */
    for (uint64_t turn = 0; status == 0; turn++) {
        size_t count = 1 + (random_mix(turn, 0) % FLOATS >> turn % 12);
        status = sum_and_check(self->group, floats, count, NULL);
        shared->counters[RUNNING] += turn == 3;
    }
    if ((int)nodes_in_order()[self->index] == lost_node) {
        REQUIRE(status == GRADBUS_EDAEMON_LOST || status == GRADBUS_EPEER_LOST);
    } else {
        FAILS(status, GRADBUS_EPEER_LOST, "%s", culprit);
        shrink_and_go_on(self);
    }
    if (is_ordinary)
        free(floats);
}

static void start_team(const char *placement, const char *blamed, int left) {
    culprit = blamed;
    survivors = left;
    int size = nodes_place(placement);
    team_start(size, survive);
    AWAIT(shared->counters[RUNNING] == size);
}

TEST(a_dead_rank_fails_the_group_on_every_node_by_name) {
    nodes_start(3, NULL);
    lost_node = -1;
    for (int turn = 0; turn < 6; turn++) {
        /* One of two on its node, and then the only one. */
        start_team("01122", turn % 2 ? "rank 0 (pid" : "rank 2 (pid", 4);
        usleep((useconds_t)turn * 1700);
        team_signal(turn % 2 ? 0 : 2, SIGKILL);
        team_finish();
    }
    /* One of two that assist. */
    for (int turn = 0; turn < 3; turn++) {
        start_team("0121", "rank 3 (pid", 3);
        usleep((useconds_t)turn * 1700);
        team_signal(3, SIGKILL);
        team_finish();
    }
}

TEST(a_dead_daemon_fails_the_group_by_name_and_rejoins_when_restarted) {
    static const int signals[] = {SIGKILL, SIGKILL, SIGTERM};
    static const char *const names[] = {"node n0", "node n1", "node n2"};
    nodes_start(3, NULL);
    for (lost_node = 0; lost_node < 3; lost_node++) {
        start_team("00112", names[lost_node], lost_node == 2 ? 4 : 3);
        nodes_signal(lost_node, signals[lost_node]);
        team_finish();
        nodes_start_again(lost_node);
    }
}

TEST(a_silent_node_fails_the_group_at_the_heartbeat_limit) {
    nodes_start(3, "--heartbeat-limit=3");
    lost_node = 1;
    start_team("0122", "node n1, with rank 1, has been silent", 3);
    nodes_signal(1, SIGSTOP);
    AWAIT(shared->counters[DONE] == 3);
    nodes_signal(1, SIGCONT);
    team_finish();
}

static bool stops_in_mid_operation;

static void stall(struct rank *self) {
    float *floats = floats_new(self, FLOATS, true);
    require_working(self->group);
    if (self->index == 2) {
        gradbus_request *request;
        if (stops_in_mid_operation)
            OK(gradbus_allreduce(self->group, floats, floats, FLOATS, GRADBUS_F32, GRADBUS_SUM,
                                 &(gradbus_call){.request = &request}));
        raise(SIGSTOP);
    }
    AWAIT(shared->counters[RUNNING]);
    /* Only rank 0 times out, once the others have had time to call. */
    FAILS(sum_and_check(self->group, floats, FLOATS,
                        &(gradbus_call){.timeout_ms = self->index ? 0 : 1500}),
          GRADBUS_ETIMEOUT, "for rank 2 (pid %d on node n1) to %s", shared->pids[2],
          stops_in_mid_operation ? "finish a part of it" : "call it");
    shrink_and_go_on(self);
    free(floats);
}

TEST(a_stalled_rank_on_another_node_is_named_and_left_behind) {
    nodes_start(2, NULL);
    /* Rank 3 waits for it to call, and then to stage, and is not blamed for that. */
    for (int turn = 0; turn < 3; turn++) {
        stops_in_mid_operation = turn;
        survivors = turn == 1 ? 2 : 3;
        team_start(nodes_place(turn == 1 ? "001" : "0011"), stall);
        team_await_stop(2);
        shared->counters[RUNNING]++;
        AWAIT(shared->counters[DONE] == survivors);
        team_signal(2, SIGKILL);
        team_finish();
    }
    daemon_select(0);
    daemon_await_log("has waited");
}

/* It checks only after leaving, so that nothing holds the root back. */
static void broadcast_and_leave(gradbus_group *group, float *floats, size_t count) {
    for (size_t index = 0; index < count; index++)
        floats[index] = gradbus_rank(group) == 0 ? (float)(index % 251) : -1;
    OK(gradbus_broadcast(group, floats, floats, count, GRADBUS_F32, 0, NULL));
    gradbus_leave(group);
    for (size_t index = 0; index < count; index++)
        REQUIRE(floats[index] == (float)(index % 251));
}

static void leave_at_once(struct rank *self) {
    float *floats = floats_new(self, FLOATS, self->index % 2);
    for (int turn = 0; turn < 20; turn++) {
        gradbus_group *group;
        size_t count = turn % 2 ? FLOATS : 10;
        OK(gradbus_split(self->group, 0, 0, &group, NULL));
        if (turn % 4 < 2) {
            OK(sum_and_check(group, floats, count, NULL));
            gradbus_leave(group);
        } else {
            broadcast_and_leave(group, floats, count);
        }
    }
    floats_free(self, floats, self->index % 2);
}

TEST(a_rank_may_leave_as_soon_as_its_own_call_has_returned) {
    nodes_start(3, NULL);
    team_run(nodes_place("0112"), leave_at_once);
    /* Both ranks of node 1 assist. */
    team_run(nodes_place("0121"), leave_at_once);
}

static void abort_on_one_node(struct rank *self) {
    if (self->index == 1)
        OK(gradbus_abort(self->group, "given up"));
    FAILS(gradbus_barrier(self->group, NULL), GRADBUS_EABORTED, "given up");
    if (self->index == 0)
        SAYS("on node n1");
    shrink_and_go_on(self);
}

TEST(an_abort_reaches_every_node) {
    nodes_start(2, NULL);
    survivors = 2;
    team_run(nodes_place("01"), abort_on_one_node);
}

static void die_in_the_shrink(struct rank *self) {
    gradbus_group *group;
    gradbus_request *request;
    if (self->index == 1)
        AWAIT(shared->counters[DONE]);
    OK(gradbus_shrink(self->group, &group, &(gradbus_call){.request = &request}));
    shared->counters[RUNNING]++;
    if (self->index == 2)
        pause();
    OK(gradbus_wait(request));
    gradbus_leave(self->group);
    self->group = group;
    /* If its node had not seen the death yet, all count it in, and all find it dead. */
    if (gradbus_size(group) == 3)
        FAILS(gradbus_barrier(group, NULL), GRADBUS_EPEER_LOST, "rank 2 (pid %d)", shared->pids[2]);
    shrink_and_go_on(self);
}

TEST(a_death_during_a_shrink_leaves_the_survivors_together) {
    nodes_start(3, NULL);
    survivors = 2;
    team_start(nodes_place("012"), die_in_the_shrink);
    AWAIT(shared->counters[RUNNING] == 2);
    team_signal(2, SIGKILL);
    shared->counters[DONE]++;
    team_finish();
}

static void shrink_with_different_patience(struct rank *self) {
    if (self->index == 2) {
        AWAIT(shared->counters[DONE] == 2);
        return;
    }
    gradbus_group *group;
    gradbus_request *request;
    if (self->index == 0)
        AWAIT(shared->counters[RUNNING]);
    OK(gradbus_shrink(self->group, &group,
                      &(gradbus_call){.timeout_ms = self->index ? 0 : 300, .request = &request}));
    shared->counters[RUNNING]++;
    OK(gradbus_wait(request));
    REQUIRE(gradbus_size(group) == 2);
    require_working(group);
    shared->counters[DONE]++;
}

TEST(the_earliest_deadline_of_a_shrink_holds_on_every_node) {
    nodes_start(2, NULL);
    team_run(nodes_place("011"), shrink_with_different_patience);
}

static int winning_node;
static uint32_t shrink_flags;

/* Ranks of the winning node go on, and the others only with the flag. */
static void shrink_in_two(struct rank *self) {
    require_working(self->group);
    shared->counters[RUNNING]++;
    AWAIT(gradbus_group_status(self->group) < 0);
    gradbus_group *group;
    int status = gradbus_shrink(self->group, &group, &(gradbus_call){.flags = shrink_flags});
    if (shrink_flags || (int)nodes_in_order()[self->index] == winning_node) {
        OK(status);
        REQUIRE(gradbus_size(group) < self->size);
        require_working(group);
    } else {
        FAILS(status, GRADBUS_EMINORITY, "of the %d ranks", self->size);
        FAILS(gradbus_shrink(self->group, &group, NULL), GRADBUS_EMINORITY, "may go on elsewhere");
    }
    shared->counters[DONE]++;
}

static void pause_a_daemon(const char *placement, int paused, int winner, uint32_t flags) {
    winning_node = winner;
    shrink_flags = flags;
    int size = nodes_place(placement);
    int awake = 0;
    for (int rank = 0; rank < size; rank++)
        awake += placement[rank] - '0' != paused;
    team_start(size, shrink_in_two);
    AWAIT(shared->counters[RUNNING] == size);
    nodes_signal(paused, SIGSTOP);
    AWAIT(shared->counters[DONE] == awake);
    nodes_signal(paused, SIGCONT);
    team_finish();
}

TEST(only_one_side_of_a_paused_daemon_goes_on_unless_both_ask_to) {
    const struct {
        const char *placement;
        int paused, winner;
        uint32_t flags;
    } cases[] = {
        {"0011", 0, 0}, {"0011", 1, 0}, {"011", 1, 1}, {"0011", 1, 0, GRADBUS_CALL_MINORITY}};
    for (size_t index = 0; index < ARRAY_LENGTH(cases); index++) {
        nodes_start(2, "--heartbeat-limit=2");
        pause_a_daemon(cases[index].placement, cases[index].paused, cases[index].winner,
                       cases[index].flags);
    }
}

static void shrink_to_the_last(struct rank *self) {
    for (int size = self->size;; size--) {
        REQUIRE(gradbus_size(self->group) == size);
        /* The next kill may come before this rank's barrier has ended. */
        int status = gradbus_barrier(self->group, NULL);
        shared->counters[RUNNING] += self->index == self->size - 1;
        if (size == 1)
            return;
        AWAIT(status < 0 || gradbus_group_status(self->group) < 0);
        gradbus_group *group;
        status = gradbus_shrink(self->group, &group, NULL);
        if (status == GRADBUS_EDAEMON_LOST)
            return;
        OK(status);
        gradbus_leave(self->group);
        self->group = group;
    }
}

/* The lowest goes first, so the last is never a quorum by a tie. */
TEST(survivors_of_killed_ranks_and_daemons_shrink_down_to_one) {
    nodes_start(3, NULL);
    const char *const placements[] = {"0000", "0112", "012"};
    for (size_t turn = 0; turn < ARRAY_LENGTH(placements); turn++) {
        int size = nodes_place(placements[turn]);
        team_start(size, shrink_to_the_last);
        for (int rank = 0; rank < size - 1; rank++) {
            AWAIT(shared->counters[RUNNING] > rank);
            if (turn < 2)
                team_signal(rank, SIGKILL);
            else
                nodes_signal(rank, SIGKILL);
        }
        team_finish();
        assert_int_equal(shared->counters[RUNNING], size);
    }
}

static void be_told_of_ucx(struct rank *self) {
    gradbus_group *group;
    gradbus_join_options options = join_options(NULL, self->index, self->size);
    int status = gradbus_join(self->client, &options, &group);
    FAILS(status < 0 ? status : gradbus_barrier(group, NULL), GRADBUS_ESYSTEM,
          "'absent' is not available");
}

TEST(a_transport_that_is_not_there_is_named_and_no_peer_is_blamed) {
    const char *const settings[] = {"absent", "absent,self"};
    for (size_t index = 0; index < ARRAY_LENGTH(settings); index++) {
        setenv("UCX_TLS", settings[index], true);
        setenv("GRADBUS_TRANSPORT", "ucx", true);
        nodes_start(2, "--trusted-network");
        unsetenv("GRADBUS_TRANSPORT");
        unsetenv("UCX_TLS");
        team_start_unjoined(nodes_place("01"), be_told_of_ucx);
        team_finish();
    }
}

static void join_a_poor_node(struct rank *self) {
    gradbus_group *group;
    gradbus_join_options options = join_options(NULL, self->index, self->size);
    int status = gradbus_join(self->client, &options, &group);
    FAILS(status < 0 ? status : gradbus_barrier(group, NULL), GRADBUS_ENOMEM, "memory limit");
}

TEST(a_node_that_cannot_form_the_group_tells_the_others_why) {
    nodes_start(2, "--memory-limit=4M");
    team_start_unjoined(nodes_place("011"), join_a_poor_node);
    team_finish();
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        NODES_TEST(a_dead_rank_fails_the_group_on_every_node_by_name),
        NODES_TEST(a_dead_daemon_fails_the_group_by_name_and_rejoins_when_restarted),
        NODES_TEST(a_silent_node_fails_the_group_at_the_heartbeat_limit),
        NODES_TEST(a_stalled_rank_on_another_node_is_named_and_left_behind),
        NODES_TEST(a_rank_may_leave_as_soon_as_its_own_call_has_returned),
        NODES_TEST(an_abort_reaches_every_node),
        NODES_TEST(a_death_during_a_shrink_leaves_the_survivors_together),
        NODES_TEST(the_earliest_deadline_of_a_shrink_holds_on_every_node),
        NODES_TEST(only_one_side_of_a_paused_daemon_goes_on_unless_both_ask_to),
        NODES_TEST(survivors_of_killed_ranks_and_daemons_shrink_down_to_one),
        NODES_TEST(a_transport_that_is_not_there_is_named_and_no_peer_is_blamed),
        NODES_TEST(a_node_that_cannot_form_the_group_tells_the_others_why),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Joins and splits across nodes, with and without the coordinator. */
#include "tests/system/nodes.h"

enum { WAITING = 0, GO = 1 };

static void split_in_turn(struct rank *self) {
    for (int turn = 0; turn < 12; turn++) {
        /* By node, across nodes, and with ranks left out; keys reverse the order. */
        int colors[] = {self->index / 2, self->index % 2, self->index % 3 ? 7 : GRADBUS_NO_COLOR};
        gradbus_group *group;
        OK(gradbus_split(self->group, colors[turn % 3], -self->index, &group, NULL));
        REQUIRE(!group == (colors[turn % 3] == GRADBUS_NO_COLOR));
        if (!group)
            continue;
        int rank = gradbus_rank(group);
        REQUIRE(gradbus_size(group) == 2 + turn % 3);
        REQUIRE(gradbus_parent_rank(group, rank) == self->index);
        REQUIRE(gradbus_parent_rank(group, 0) > gradbus_parent_rank(group, 1));
        require_working(group);
        gradbus_leave(group);
    }
    gradbus_group *last;
    OK(gradbus_split(self->group, 0, 0, &last, NULL));
    gradbus_leave(self->group);
    require_working(last);
}

TEST(splits_give_groups_within_and_across_nodes_and_leave_nothing_behind) {
    nodes_start(3, NULL);
    daemon_select(1);
    size_t descriptors = daemon_descriptors();
    team_run(nodes_place("001122"), split_in_turn);
    AWAIT(daemon_descriptors() <= descriptors);
}

static int join(const struct rank *self, int rank, int size, uint64_t timeout_ms, uint64_t flags) {
    gradbus_group *group;
    gradbus_join_options options = join_options(NULL, rank, size);
    options.timeout_ms = timeout_ms;
    options.flags |= flags;
    int status = gradbus_join(self->client, &options, &group);
    if (status == 0)
        require_working(group);
    return status;
}

static void wait_for_the_absent(struct rank *self) {
    gradbus_join_options options = join_options(NULL, self->index, 5);
    gradbus_group *group;
    gradbus_request *request;
    if (self->index == 0) {
        AWAIT(shared->counters[WAITING] == 2);
        options.timeout_ms = 1000;
    }
    OK(gradbus_join_start(self->client, &options, &group, &request));
    shared->counters[WAITING]++;
    FAILS(gradbus_wait(request), GRADBUS_ETIMEOUT, "ranks 3 and 4 of 5 to join");
}

TEST(a_join_ends_at_its_deadline_on_every_node_and_lists_the_absent) {
    nodes_start(3, NULL);
    team_start_unjoined(nodes_place("120"), wait_for_the_absent);
    team_finish();
}

static void disagree_and_try_again(struct rank *self) {
    FAILS(join(self, self->index, 2 + self->index, 0, 0), GRADBUS_EMISMATCH, "on node n1)");
    SAYS("a size of 3");
    FAILS(join(self, self->index, 2, 0, self->index ? GRADBUS_JOIN_REPRODUCIBLE : 0),
          GRADBUS_EMISMATCH, "the flags 2");
    OK(join(self, self->index, 2, 0, 0));
}

static void claim_the_same_rank(struct rank *self) {
    FAILS(join(self, 1, 2, 0, 0), GRADBUS_EINVAL, "both claim rank 1");
}

TEST(nodes_that_disagree_about_a_join_are_told_why) {
    nodes_start(2, NULL);
    team_start_unjoined(nodes_place("01"), disagree_and_try_again);
    team_finish();
    team_start_unjoined(nodes_place("01"), claim_the_same_rank);
    team_finish();
}

static void die_while_joining(struct rank *self) {
    gradbus_join_options options = join_options(NULL, self->index, 3);
    gradbus_group *group;
    gradbus_request *request;
    OK(gradbus_join_start(self->client, &options, &group, &request));
    shared->counters[WAITING]++;
    FAILS(gradbus_wait(request), GRADBUS_EPEER_LOST, "rank 1 (pid %d) died", shared->pids[1]);
}

TEST(a_death_during_a_join_fails_it_on_the_other_nodes) {
    nodes_start(2, NULL);
    team_start_unjoined(nodes_place("01"), die_while_joining);
    AWAIT(shared->counters[WAITING] == 2);
    team_signal(1, SIGKILL);
    team_finish();
}

static void carry_on_without_the_coordinator(struct rank *self) {
    require_working(self->group);
    shared->counters[WAITING]++;
    AWAIT(shared->counters[GO]);
    require_working(self->group);
    gradbus_group *group;
    OK(gradbus_split(self->group, 0, 0, &group, NULL));
    require_working(group);
    gradbus_join_options options = join_options("local", self->index % 2, 2);
    OK(gradbus_join(self->client, &options, &group));
    require_working(group);
    options = join_options("short", self->index, 4);
    options.timeout_ms = 100;
    FAILS(gradbus_join(self->client, &options, &group), GRADBUS_ETIMEOUT, "coordinator");

    gradbus_request *request;
    options = join_options("patient", self->index, 4);
    OK(gradbus_join_start(self->client, &options, &group, &request));
    shared->counters[WAITING]++;
    OK(gradbus_wait(request));
    require_working(group);
}

TEST(only_joins_across_nodes_wait_for_the_coordinator_to_come_back) {
    nodes_start(3, NULL);
    team_start(nodes_place("1122"), carry_on_without_the_coordinator);
    AWAIT(shared->counters[WAITING] == 4);
    nodes_signal(0, SIGKILL);
    shared->counters[GO]++;
    AWAIT(shared->counters[WAITING] == 8);
    nodes_start_again(0);
    team_finish();
}

static void join_as_two_users(struct rank *self) {
    if (self->index == 1) {
        gradbus_disconnect(self->client);
        REQUIRE(seteuid(12345) == 0);
        OK(gradbus_connect(NULL, &self->client));
    }
    FAILS(join(self, self->index, 2, 500, 0), GRADBUS_ETIMEOUT, "rank %d of 2", !self->index);
    REQUIRE(seteuid(0) == 0);
}

TEST(another_users_job_of_the_same_name_is_another_job) {
    if (geteuid() != 0)
        SKIP("only root can be another user");
    nodes_start(2, NULL);
    team_start_unjoined(nodes_place("01"), join_as_two_users);
    team_finish();
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        NODES_TEST(splits_give_groups_within_and_across_nodes_and_leave_nothing_behind),
        NODES_TEST(a_join_ends_at_its_deadline_on_every_node_and_lists_the_absent),
        NODES_TEST(nodes_that_disagree_about_a_join_are_told_why),
        NODES_TEST(a_death_during_a_join_fails_it_on_the_other_nodes),
        NODES_TEST(only_joins_across_nodes_wait_for_the_coordinator_to_come_back),
        NODES_TEST(another_users_job_of_the_same_name_is_another_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

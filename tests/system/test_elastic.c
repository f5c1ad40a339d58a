/* Members that come, go and stall, and daemons that do, one step at a time. */
#include <sys/mman.h>

#include "tests/system/member.h"

typedef gradbus_accumulator_options options;

enum { LARGE_STATE_BYTES = 3 * MIB + 5 };

static bool is_leader(const struct member *member) {
    member_poll(member);
    return member_standing(member).flags & GRADBUS_STANDING_LEADER;
}

static void give_parts(const struct member *leader, const char *opaque) {
    gradbus_part parts[] = {{(void *)&leader->model, sizeof leader->model},
                            {NULL, 0},
                            {(void *)opaque, LARGE_STATE_BYTES}};
    member_await(leader, WANTS_STATE);
    OK(gradbus_accumulator_give_state(leader->handle, parts, 3, NULL));
}

static void take_parts(struct member *newcomer, const char *opaque) {
    gradbus_part parts[] = {{&newcomer->model, 4}, {NULL, 0}, {NULL, GRADBUS_ANY_SIZE}};
    member_await(newcomer, HAS_STATE);
    FAILS(member_load(newcomer), GRADBUS_EMISMATCH, "has 3 parts, and this member's has 1");
    FAILS(gradbus_accumulator_take_state(newcomer->handle, parts, 3, NULL), GRADBUS_EMISMATCH,
          "part 0 of the leader's state has 8 bytes, and this member's has 4");
    parts->bytes = sizeof newcomer->model;
    OK(gradbus_accumulator_take_state(newcomer->handle, parts, 3, NULL));
    REQUIRE(parts[1].bytes == 0 && parts[2].bytes == LARGE_STATE_BYTES &&
            !memcmp(parts[2].data, opaque, LARGE_STATE_BYTES));

    free(parts[2].data);
}

TEST(a_newcomer_gets_the_leaders_state_and_the_results_since_while_the_others_go_on) {
    static char opaque[LARGE_STATE_BYTES];
    for (size_t at = 0; at < sizeof opaque; at++)
        opaque[at] = (char)(at * 7 + at / 251);
    nodes_start(3, NULL);
    for (int node = 0; node < 3; node++) {
        struct member m[3];
        char name[] = {(char)('a' + node), 0};
        members_join(m, 2, "01", (options){.name = name});
        members_train(m, 2, 2);
        m[2] = member_join(2, node, (options){.name = name});
        members_train(m, 2, 2);
        REQUIRE(is_leader(&m[0]) && !is_leader(&m[1]) &&
                strcmp(member_standing(&m[1]).leader, "m0") == 0);
        give_parts(&m[0], opaque);
        member_await(&m[2], HAS_STATE);
        members_train(m, 2, 3);
        take_parts(&m[2], opaque);
        REQUIRE(member_standing(&m[2]).version == 4 &&
                !(member_standing(&m[2]).flags & GRADBUS_STANDING_CONNECTED));
        members_meet(m, 3);
        REQUIRE(m[2].model == 14);
        members_train(m, 3, 1);
        members_leave(m, 3);
    }
}

TEST(the_highest_version_leads_whenever_it_comes) {
    struct member m[3];
    nodes_start(2, NULL);
    members_join(m, 2, "00", (options){.version = 5});
    members_train(m, 2, 1);
    member_contribute(&m[0], 100, 1);
    m[2] = member_join(2, 1, (options){.version = 40});
    members_meet(m, 3);
    REQUIRE(m[0].model == 2 && is_leader(&m[2]) && member_standing(&m[0]).version == 40 &&
            member_standing(&m[0]).late == 1);
    m[1].model = 77;
    OK(gradbus_accumulator_set_version(m[1].handle, 3, NULL));
    members_meet(m, 3);
    REQUIRE(m[1].model == 2);
    m[1].model = 77;
    OK(gradbus_accumulator_set_version(m[1].handle, 41, NULL));
    members_meet(m, 3);
    REQUIRE(m[0].model == 77);
    members_train(m, 3, 1);
    REQUIRE(member_standing(&m[2]).version == 42);
    members_leave(m, 3);
}

static void die(UNUSED int number) {
    raise(SIGKILL);
}

/* Reading the second part kills it. */
static void lead_and_die_in_the_middle(UNUSED struct rank *self) {
    struct member leader = member_join(0, 0, (options){0});
    shared->counters[0] = 1;
    member_await(&leader, WANTS_STATE);
    member_give(&leader);
    AWAIT(shared->counters[0] == 2);
    member_await(&leader, WANTS_STATE);
    signal(SIGSEGV, die);
    gradbus_part parts[] = {{&leader.model, sizeof leader.model},
                            {mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1}};
    gradbus_accumulator_give_state(leader.handle, parts, 2, NULL);
}

TEST(a_leader_that_dies_while_it_gives_its_state_is_replaced) {
    nodes_start(2, NULL);
    team_start_unjoined(1, lead_and_die_in_the_middle);
    AWAIT(shared->counters[0] == 1);
    struct member m[2] = {member_join(1, 0, (options){0})};
    member_await(&m[0], HAS_STATE);
    OK(member_load(&m[0]));
    m[1] = member_join(2, 1, (options){0});
    REQUIRE(!is_leader(&m[0]));
    shared->counters[0] = 2;
    members_meet(m, 2);
    REQUIRE(is_leader(&m[0]) && m[1].model == 0);
    team_signal(0, SIGKILL);
    team_finish();
    members_leave(m, 2);
}

TEST(a_member_too_far_behind_is_a_newcomer_and_keeps_the_result_that_it_holds) {
    struct member m[2];
    members_join(m, 2, NULL, (options){.quorum = 0.5, .backlog = 3});
    member_contribute(&m[0], 9, 1);
    member_apply(&m[0], 9);
    const float *held = member_take(&m[1], 9).gradient;
    members_train(m, 1, 20);
    REQUIRE(member_standing(&m[0]).members == 1 && held[0] == 9 && held[MEMBER_FLOATS - 1] == 9);
    REQUIRE(daemon_round_buffer_bytes() <=
            9 * round_up(sizeof(float[MEMBER_FLOATS]), (size_t)getpagesize()));
    OK(gradbus_accumulator_release(m[1].handle, NULL));
    REQUIRE(member_poll(&m[1]) == 0 && member_poll(&m[0]) & WANTS_STATE);
    members_meet(m, 2);
    REQUIRE(m[1].model == 49);
    members_leave(m, 2);
}

TEST(the_others_wait_for_a_newcomer_only_once_it_has_failed_to_catch_up) {
    struct member m[2] = {member_join(0, 0, (options){.backlog = 3}),
                          member_join(1, 0, (options){.backlog = 3})};
    member_await(&m[0], WANTS_STATE);
    member_give(&m[0]);
    member_await(&m[1], HAS_STATE);
    members_train(m, 1, 4);
    FAILS(member_load(&m[1]), GRADBUS_ELATE, "withdrawn");
    /* Not even trying earns it nothing. */
    members_train(m, 1, 5);
    member_give(&m[0]);
    members_train(m, 1, 1);
    member_await(&m[1], HAS_STATE);
    OK(member_load(&m[1]));
    members_train(m, 1, 3);
    member_poll(&m[1]);
    members_train(m, 1, 3);
    member_contribute(&m[0], 2, 1);
    FAILS(
        gradbus_accumulator_wait(m[0].handle, HAS_RESULT, NULL, &(gradbus_call){.timeout_ms = 50}),
        GRADBUS_ETIMEOUT, "an event");
    members_meet(m, 2);
    REQUIRE(m[1].model == 34);
    members_leave(m, 2);
}

/* Only a member that is meant to stall takes this long. */
static const options impatient = {.eviction_ms = 1000};

TEST(a_stalled_member_is_evicted_gives_up_its_memory_and_rejoins) {
    const size_t each = round_up(sizeof(float[MEMBER_FLOATS]), (size_t)getpagesize());
    struct member m[2];
    float *slot;
    members_join(m, 2, NULL, impatient);
    OK(gradbus_accumulator_slot(m[1].handle, (void **)&slot, NULL));
    slot[0] = 1000;
    member_contribute(&m[0], 2, 1);
    REQUIRE(member_apply(&m[0], 2).members == 1);
    daemon_await_log("evicted \"m1\"");
    daemon_await_log("; its last call was take_state at ");
    AWAIT(daemon_round_buffer_bytes() == 3 * each);
    /* It wakes, and writes on. */
    slot[1] = 1000;
    members_train(m, 1, 3);
    FAILS(gradbus_accumulator_submit(m[1].handle, 1, NULL), GRADBUS_ELATE,
          "gone on without this member");
    members_meet(m, 2);
    members_train(m, 2, 3);
    members_leave(m, 2);
}

TEST(a_member_that_is_evicted_while_it_reads_knows_that_it_has_no_model) {
    struct member m[2];
    members_join(m, 2, NULL, impatient);
    member_contribute(&m[0], 1, 1);
    member_contribute(&m[1], 1, 1);
    member_apply(&m[0], 1);
    member_take(&m[1], 1);
    members_train(m, 1, 3);
    FAILS(gradbus_accumulator_release(m[1].handle, NULL), GRADBUS_ENOMODEL,
          "no model until it takes a state");
    REQUIRE(member_standing(&m[1]).flags == GRADBUS_STANDING_NO_MODEL);
    gradbus_accumulator_leave(m[0].handle);
    FAILS(gradbus_accumulator_wait(m[1].handle, WANTS, NULL, NULL), GRADBUS_EMODEL_LOST,
          "version 4 of the model has been lost");
    OK(gradbus_accumulator_set_version(m[1].handle, 4, NULL));
    members_train(m + 1, 1, 1);
    members_leave(m + 1, 1);
}

TEST(a_result_that_was_kept_in_a_slot_is_lost_at_an_eviction) {
    struct member m[2];
    float *slot;
    members_join(m, 2, NULL, (options){.batch_size = 2, .eviction_ms = 1000});
    members_train(m, 2, 1);
    member_contribute(&m[0], 2, 1);
    member_contribute(&m[1], 2, 1);
    member_apply(&m[0], 2);
    member_take(&m[1], 2);
    OK(gradbus_accumulator_slot(m[1].handle, (void **)&slot, NULL));
    *slot = 2;
    /* The batch stays short, so the result's own memory is not needed again. */
    member_contribute(&m[0], 2, 1);
    AWAIT(*(volatile float *)slot == 0);
    FAILS(gradbus_accumulator_release(m[1].handle, NULL), GRADBUS_ENOMODEL, "no model");
    FAILS(gradbus_accumulator_slot(m[1].handle, (void **)&slot, NULL), GRADBUS_ELATE,
          "has been lost");
    members_meet(m, 2);
    members_leave(m, 2);
}

static bool trains_until_it_leads(struct member *m) {
    members_train(m, 2, 1);
    return is_leader(&m[1]);
}

TEST(a_leader_that_trains_on_but_gives_no_state_is_replaced) {
    struct member m[3];
    members_join(m, 2, NULL, impatient);
    m[2] = member_join(2, 0, impatient);
    AWAIT(trains_until_it_leads(m));
    members_meet(m, 3);
    members_leave(m, 3);
}

static void submit_and_die(struct rank *self) {
    struct member member = member_join(self->index + 1, self->index, (options){0});
    float *slot;
    member_await(&member, HAS_STATE);
    OK(member_load(&member));
    member_await(&member, WANTS);
    OK(gradbus_accumulator_slot(member.handle, (void **)&slot, NULL));
    for (size_t index = 0; index < MEMBER_FLOATS; index++)
        slot[index] = self->index == 1 ? 5 : 1000;
    if (self->index == 1)
        OK(gradbus_accumulator_submit(member.handle, 1, NULL));
    shared->counters[0]++;
    raise(SIGKILL);
}

static size_t count_transports(int nodes) {
    size_t count = 0;
    for (int node = 0; node < nodes; node++) {
        daemon_select(node);
        for (const char *log = daemon_log(); (log = strstr(log, "opened a transport")); log++)
            count++;
    }
    return count;
}

static bool serves_until(struct member *member, int deaths) {
    if (member_poll(member) & WANTS_STATE)
        member_give(member);
    return shared->counters[0] == deaths;
}

TEST(a_dead_members_submitted_gradient_counts_and_the_transport_stays) {
    nodes_start(2, NULL);
    struct member member = member_join(0, 0, (options){0});
    team_start_unjoined(2, submit_and_die);
    AWAIT(serves_until(&member, 2));
    team_signal(0, SIGKILL);
    team_signal(1, SIGKILL);
    team_finish();
    member_contribute(&member, 1, 1);
    REQUIRE(member_apply(&member, 3).gradients == 2);
    members_train(&member, 1, 2);
    REQUIRE(count_transports(2) == 2);
    members_leave(&member, 1);
}

TEST(a_lost_nodes_round_is_redone_without_it_and_its_members_return) {
    struct member m[3];
    nodes_start(3, NULL);
    members_join(m, 3, "012", (options){0});
    members_train(m, 3, 1);
    /* The round closes, and the others sum it, while the node cannot. */
    member_contribute(&m[2], 100, 1);
    member_await(&m[0], GRADBUS_EVENT_ROUND_STARTED);
    AWAIT(member_poll(&m[0]) && member_poll(&m[1]));
    nodes_signal(2, SIGSTOP);
    member_contribute(&m[0], 1, 1);
    member_contribute(&m[1], 5, 1);
    member_await(&m[0], GRADBUS_EVENT_ROUND_CLOSED);
    nodes_signal(2, SIGKILL);
    REQUIRE(member_apply(&m[0], 3).gradients == 2);
    member_apply(&m[1], 3);
    members_train(m, 2, 1);
    nodes_start_again(2);
    members_meet(m, 3);
    REQUIRE(member_standing(&m[2]).lost == 1 && member_standing(&m[2]).counted == 1);
    members_train(m, 3, 1);
    members_leave(m, 3);
}

/* The second member is a version ahead, and the first comes back before it. */
static void restart_between_two_readers(struct member *m, void (*restart)(void)) {
    float *slot;
    members_train(m, 2, 2);
    member_contribute(&m[0], 2, 1);
    member_contribute(&m[1], 2, 1);
    const float *held = member_take(&m[1], 2).gradient;
    OK(gradbus_accumulator_slot(m[0].handle, (void **)&slot, NULL));
    restart();
    slot[0] = 1000;
    REQUIRE(held[MEMBER_FLOATS - 1] == 2);
    OK(gradbus_accumulator_release(m[1].handle, NULL));
    FAILS(gradbus_accumulator_wait(m[0].handle, WANTS, NULL, &(gradbus_call){.timeout_ms = 200}),
          GRADBUS_ETIMEOUT, "an event");
    FAILS(gradbus_accumulator_slot(m[0].handle, (void **)&slot, NULL), GRADBUS_ELATE,
          "has been lost");
    members_meet(m, 2);
    REQUIRE(member_standing(&m[0]).version == 3 && m[0].model == 6);
    members_train(m, 2, 2);
    members_leave(m, 2);
}

static void kill_and_restart(void) {
    daemon_signal(SIGKILL);
    daemon_restart(NULL);
}

static void stop_and_restart(void) {
    daemon_restart(NULL);
}

TEST(members_outlive_their_daemon_and_go_on_from_the_highest_version) {
    struct member m[2];
    members_join(m, 2, NULL, (options){0});
    restart_between_two_readers(m, kill_and_restart);
    members_join(m, 2, NULL, (options){.name = "second"});
    restart_between_two_readers(m, stop_and_restart);
}

TEST(rounds_pause_without_the_coordinator_and_lose_nothing) {
    struct member m[2];
    nodes_start(3, NULL);
    members_join(m, 2, "12", (options){0});
    members_train(m, 2, 2);
    member_contribute(&m[0], 1, 1);
    member_await(&m[1], WANTS);
    nodes_signal(0, SIGKILL);
    OK(member_submit(&m[1], 7, 1));
    AWAIT(!member_poll(&m[0]) && !(member_standing(&m[0]).flags & GRADBUS_STANDING_CONNECTED));
    FAILS(
        gradbus_accumulator_wait(m[0].handle, HAS_RESULT, NULL, &(gradbus_call){.timeout_ms = 50}),
        GRADBUS_ETIMEOUT, "cannot reach the coordinator");
    nodes_start_again(0);
    REQUIRE(member_apply(&m[0], 4).version == 3);
    member_apply(&m[1], 4);
    members_train(m, 2, 1);
    members_leave(m, 2);
}

TEST(a_newcomer_whose_node_lacks_a_transport_is_told_so) {
    nodes_start(2, "--trusted-network");
    nodes_signal(1, SIGKILL);
    setenv("GRADBUS_TRANSPORT", "ucx", true);
    setenv("UCX_TLS", "absent", true);
    nodes_start_again(1);
    unsetenv("GRADBUS_TRANSPORT");
    unsetenv("UCX_TLS");
    struct member holder = member_join(0, 0, (options){0});
    members_train(&holder, 1, 1);
    gradbus_accumulator *handle;
    int status = gradbus_accumulator_join(&(gradbus_connect_options){.socket = daemon_socket(1)},
                                          MEMBER_FLOATS, GRADBUS_F32, NULL, &handle);
    if (status == 0)
        status = gradbus_accumulator_wait(handle, GRADBUS_EVENTS_TO_ACT_ON, NULL, NULL);
    FAILS(status, GRADBUS_ESYSTEM, "'absent' is not available");
    gradbus_accumulator_leave(handle);
    members_train(&holder, 1, 1);
    members_leave(&holder, 1);
}

TEST(a_daemon_that_stays_away_is_an_error_at_the_timeout) {
    gradbus_accumulator *handle;
    OK(gradbus_accumulator_join(&(gradbus_connect_options){.timeout_ms = 3000}, 1, GRADBUS_F32,
                                NULL, &handle));
    daemon_signal(SIGKILL);
    FAILS(gradbus_accumulator_wait(handle, HAS_RESULT, NULL, &(gradbus_call){.timeout_ms = 100000}),
          GRADBUS_EDAEMON_LOST, "cannot join again");
    gradbus_accumulator_leave(handle);
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        NODES_TEST(a_newcomer_gets_the_leaders_state_and_the_results_since_while_the_others_go_on),
        NODES_TEST(the_highest_version_leads_whenever_it_comes),
        NODES_TEST(a_leader_that_dies_while_it_gives_its_state_is_replaced),
        SYSTEM_TEST(a_member_too_far_behind_is_a_newcomer_and_keeps_the_result_that_it_holds),
        SYSTEM_TEST(the_others_wait_for_a_newcomer_only_once_it_has_failed_to_catch_up),
        SYSTEM_TEST(a_stalled_member_is_evicted_gives_up_its_memory_and_rejoins),
        SYSTEM_TEST(a_member_that_is_evicted_while_it_reads_knows_that_it_has_no_model),
        SYSTEM_TEST(a_result_that_was_kept_in_a_slot_is_lost_at_an_eviction),
        SYSTEM_TEST(a_leader_that_trains_on_but_gives_no_state_is_replaced),
        NODES_TEST(a_dead_members_submitted_gradient_counts_and_the_transport_stays),
        NODES_TEST(a_lost_nodes_round_is_redone_without_it_and_its_members_return),
        SYSTEM_TEST(members_outlive_their_daemon_and_go_on_from_the_highest_version),
        NODES_TEST(rounds_pause_without_the_coordinator_and_lose_nothing),
        NODES_TEST(a_newcomer_whose_node_lacks_a_transport_is_told_so),
        SYSTEM_TEST(a_daemon_that_stays_away_is_an_error_at_the_timeout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* An elected coordinator's decisions in the races that the simulator's links do not produce. */
#include "daemon/cluster/mandate.h"
#include "tests/support/unit.h"

#define INTERVAL_NS NS_PER_S
#define LEASE_NS (MANDATE_INTERVALS * INTERVAL_NS)

enum { SELF = 1, OTHER = 2, REVISION = 7 };

static struct mandate mandate;
static uint64_t now_ns, released;
static enum death death;

static uint64_t hear_all_now(UNUSED struct mandate *own) {
    return now_ns;
}

static enum death look_up(UNUSED struct mandate *own, UNUSED uint64_t id) {
    return death;
}

static void note_release(UNUSED struct mandate *own, uint64_t id) {
    released = id;
}

static void ignore(UNUSED struct mandate *own) {}

static void pass(uint64_t intervals) {
    for (mandate_advance(&mandate, now_ns); intervals--;)
        mandate_advance(&mandate, now_ns += INTERVAL_NS);
}

static void confirm(uint64_t asked_ns) {
    static const uint64_t listed[] = {SELF, OTHER};
    mandate_confirm(&mandate, REVISION, asked_ns, asked_ns + LEASE_NS, listed, 2);
    pass(0);
}

static int serve_two_nodes(UNUSED void **state) {
    static const struct mandate_port port = {hear_all_now, look_up, ignore, note_release, ignore};
    now_ns = INTERVAL_NS;
    released = 0;
    death = DEATH_UNKNOWN;
    mandate_init(&mandate, &port, INTERVAL_NS);
    confirm(now_ns);
    for (uint64_t id = SELF; id <= OTHER; id++) {
        mandate_note_arrival(&mandate, id);
        mandate_note_report(&mandate, id);
    }
    pass(1);
    return mandate.is_serving && mandate.attendance == ATTENDANCE_COMPLETE ? 0 : -1;
}

static int clear(UNUSED void **state) {
    mandate_clear(&mandate);
    return 0;
}

TEST(it_goes_on_without_a_node_only_on_an_answer_from_after_its_departure) {
    mandate_note_departure(&mandate, OTHER, now_ns);
    confirm(now_ns - 1);
    assert_int_equal(released, 0);
    confirm(now_ns);
    assert_int_equal(released, OTHER);
}

TEST(without_a_lease_it_goes_on_only_without_a_node_that_is_dead) {
    pass(MANDATE_INTERVALS);
    death = DEATH_BEING_CHECKED;
    mandate_note_departure(&mandate, OTHER, now_ns);
    pass(0);
    assert_true(mandate.is_serving && !released);
    death = DEATH_CERTAIN;
    pass(1);
    assert_true(mandate.is_serving && released == OTHER);
}

TEST(without_a_lease_a_node_that_comes_back_must_report_before_any_round) {
    pass(MANDATE_INTERVALS);
    mandate_note_departure(&mandate, OTHER, now_ns);
    mandate_note_arrival(&mandate, OTHER);
    pass(0);
    assert_false(mandate.is_serving);
    pass(1);
    assert_true(mandate.is_serving && mandate.attendance == ATTENDANCE_GATHERING);
}

#define OF_TWO_NODES(test) cmocka_unit_test_setup_teardown(test, serve_two_nodes, clear)

int main(void) {
    const struct CMUnitTest tests[] = {
        OF_TWO_NODES(it_goes_on_without_a_node_only_on_an_answer_from_after_its_departure),
        OF_TWO_NODES(without_a_lease_it_goes_on_only_without_a_node_that_is_dead),
        OF_TWO_NODES(without_a_lease_a_node_that_comes_back_must_report_before_any_round),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

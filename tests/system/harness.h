/* A real daemon for each test, and ranks as forked processes. */
#pragma once

#include <gradbus.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/reference.h"
#include "tests/support/require.h"
#include "tests/support/unit.h"

enum { MOST_RANKS = 256, MOST_NODES = 32 };

/* Starts a daemon before the test, and afterwards requires a clean exit from it. */
#define SYSTEM_TEST(name) cmocka_unit_test_setup_teardown(name, harness_set_up, harness_tear_down)
int harness_set_up(void **state);
int harness_tear_down(void **state);

/* Skips the test, saying why, if a rank would have a thread that it did not start. */
void harness_need_single_threads(void);

/* For a set-up of another kind. Either flag may be NULL, and the second counts only with a first.
 */
void harness_prepare(void);
void daemon_start(const char *flag, const char *other_flag);
/* The list ends with NULL. */
void daemon_start_with(const char *const *flags);
void daemon_stop(void);
const char *daemon_program(void);
/* Makes that daemon the one that these calls are about. A rank starts with its own. */
void daemon_select(int node);

/* Replaces the test's daemon with one that has this flag. */
void daemon_restart(const char *flag);
pid_t daemon_pid(void);
void daemon_signal(int number);
/* Waits until the log holds the text. */
void daemon_await_log(const char *text);
const char *daemon_log(void);
size_t daemon_descriptors(void);
/* How many children it has, and the pid of one. */
size_t daemon_workers(pid_t *pid);
/* Bytes that the daemon's arenas occupy. */
size_t daemon_arena_bytes(void);
/* The same for its accumulators. */
size_t daemon_round_buffer_bytes(void);
/* A node keeps its socket until the test's end. */
const char *daemon_socket(int node);

struct rank {
    int index, size;
    gradbus_client *client;
    gradbus_group *group;
};

typedef void rank_body(struct rank *self);

/* Gives each rank of the next teams its daemon. The array is not copied. */
void team_place(const int *nodes);
/* Each rank is connected before its body runs, and disconnected afterwards. */
void team_start_unjoined(int size, rank_body *body);
void team_start(int size, rank_body *body);
void team_signal(int rank, int number);
void team_await_stop(int rank);
/* Requires that every rank exits with 0, unless it was sent SIGKILL. */
void team_finish(void);
void team_run(int size, rank_body *body);

/* Shared by the test and its ranks, and zeroed for each team. */
struct shared_state {
    _Atomic int counters[4];
    pid_t pids[MOST_RANKS];
};
extern struct shared_state *shared;

/* Polls. The bound is only there to turn a hang into a failure. */
bool harness_keeps_waiting(int *polls);
#define AWAIT(condition)                \
    for (int polls_ = 0; !(condition);) \
    REQUIRE_THAT(harness_keeps_waiting(&polls_), "still waiting for %s", #condition)

void expect_status(int found, int expected, const char *file, int line);
void expect_text(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
#define OK(call) expect_status(call, 0, __FILE__, __LINE__)
#define FAILS(call, status, ...) \
    (expect_status(call, status, __FILE__, __LINE__), SAYS(__VA_ARGS__))
#define SAYS(...) expect_text(__FILE__, __LINE__, __VA_ARGS__)

float *floats_new(const struct rank *self, size_t count, bool is_ordinary);
void floats_free(const struct rank *self, float *floats, bool is_ordinary);
/* Fills, sums in place, and requires the right result if the call succeeds. */
int sum_and_check(gradbus_group *group, float *floats, size_t count, const gradbus_call *call);
/* Requires that a small sum works. */
void require_working(gradbus_group *group);
gradbus_join_options join_options(const char *name, int rank, int size);

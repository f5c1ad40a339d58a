/* Several real daemons that form a cluster over loopback. Node 0 is the coordinator. */
#pragma once

#include "tests/system/harness.h"

/* Starts no daemon before the test, and afterwards requires a clean exit from all that are left. */
#define NODES_TEST(name) cmocka_unit_test_setup_teardown(name, nodes_set_up, nodes_tear_down)
int nodes_set_up(void **state);
int nodes_tear_down(void **state);

/* In place of 127.0.0.1, for the rest of the test. */
void nodes_listen_at(const char *ip);
/* Replaces any cluster, and returns once all have been admitted. `flag` may be NULL. */
void nodes_start(int count, const char *flag);
/* For a node whose daemon has been ended. It does not wait for admission. */
void nodes_start_again(int node);
void nodes_signal(int node, int number);

/* Places the ranks of the next teams: "0120" puts ranks 0 and 3 on node 0. Returns their number. */
int nodes_place(const char *placement);
/* That placement, with the nodes numbered in order of their lowest rank. */
const uint32_t *nodes_in_order(void);

/* Forked processes on loopback, each a node of one transport. The parent never loads UCX, whose
 * thread would not survive a fork. */
#pragma once

#include <stdatomic.h>

#include "base/error.h"
#include "daemon/transport/transport.h"
#include "tests/support/require.h"
#include "tests/support/unit.h"

#define SUCCEED(call) REQUIRE_THAT((call) == 0, "%s: %s", #call, error_text())

enum { MAX_NODES = 5, LANES = 3 };

/* What the nodes of one transport share, in place of a coordinator. */
struct shared_state {
    atomic_uint arrivals;
    struct {
        pid_t pid;
        size_t bytes;
        char address[TRANSPORT_ADDRESS_BYTES];
    } nodes[MAX_NODES];
};

struct member {
    struct shared_state *shared;
    struct transport *transport;
    const char *ip;
    uint32_t node, count, barriers;
    unsigned seed;
};

extern struct cluster_options options;

/* Set-ups for WITH. Each sets `options` anew. */
int seal(void **state);
int seal_on_threads(void **state);
int trust(void **state);
int use_ucx(void **state);

#define WITH(set_up, test) \
    { #test " (" #set_up ")", test, set_up }

/* A node ends well by returning, or by SIGKILL, which only the tests send. */
void run_nodes(struct member model, void (*run)(struct member *));

struct net_address address_of(const char *ip);
/* A barrier, during which the transport makes progress. */
void meet(struct member *self);
void publish(struct member *self);
int connect_to(struct member *self, uint32_t node);
void join(struct member *self);
void leave(struct member *self);

/* Sleeps whenever it may, so a lost wake-up ends in the watchdog. */
int await(struct member *self, const struct transport_batch *batch, uint32_t *culprit);
void finish(struct member *self, const struct transport_batch *batch);
uint8_t byte_of(uint32_t from, uint32_t to, size_t index);
/* Every pair uses the same tag. With `is_early`, messages are under way before their receives. */
void exchange(struct member *self, size_t bytes, uint64_t tag, bool is_early);

int count_descriptors(void);

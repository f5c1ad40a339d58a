/* What each user has of the daemon, against their quota. A user lasts while anyone pays for them.
 */
#pragma once

#include <stdatomic.h>

#include "base/histogram.h"
#include "base/list.h"
#include "daemon/config/options.h"

struct throughput {
    uint64_t operations, bytes;
};

static inline void throughput_add(struct throughput *sum, struct throughput more) {
    sum->operations += more.operations;
    sum->bytes += more.bytes;
}

/* Counts that only grow. The first so many users have one each, and the rest share the last. */
enum { OWN_METERS = 64 };

struct meter {
    uid_t uid;
    struct throughput throughput;
    uint64_t rounds, failed_jobs;
    struct histogram operation_times, wait_times, round_times;
    uint64_t refusals[RESOURCE_COUNT];
    _Atomic uint64_t engine_ns;
    uint64_t next_status_report_ns;
};

struct users {
    const struct options *options;
    struct list all;
    uint64_t used[RESOURCE_COUNT];
    uint32_t meter_count;
    struct meter meters[OWN_METERS + 1];
};

struct user {
    struct users *users;
    struct list link;
    uid_t uid;
    size_t payers;
    uint64_t used[RESOURCE_COUNT];
    struct meter *meter;
    uint32_t monitor_connections;
    uint32_t connections_over_quota; /* they may yet turn out to be monitors */
};

/* A job or a connection of the user's. It outlives its charges. */
struct payer {
    struct user *user;
    uint64_t used[RESOURCE_COUNT];
};

/* Lives inside the thing that it pays for, and starts zeroed. */
struct charge {
    struct payer *payer;
    uint64_t amounts[RESOURCE_COUNT];
};

static inline uint64_t user_limit(const struct user *user, enum resource resource) {
    return quotas_limit(&user->users->options->quotas, user->uid, resource);
}

int payer_init(struct payer *payer, struct users *users, uid_t uid);
/* Harmless on one that is zeroed. */
void payer_deinit(struct payer *payer);

/* A refusal leaves the charge as it was. */
int charge_add(struct charge *charge, struct payer *payer, enum resource resource, uint64_t amount);
/* For memory that has a descriptor of its own. */
int charge_block(struct charge *charge, struct payer *payer, enum resource resource,
                 uint64_t bytes);
void charge_release(struct charge *charge);

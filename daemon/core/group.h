/* A fixed set of ranks. It fails for good when any of them departs, and lasts until its last
 * member has gone and no engine is in it. */
#pragma once

#include "collective/placement.h"
#include "daemon/core/rank_table.h"
#include "daemon/memory/headroom.h"
#include "shm/ring.h"

struct member {
    struct group *group;
    struct client *client;
    struct list link; /* in the client's members */
    uint32_t id, rank;
    struct process process; /* as last looked at */
    bool has_aborted;
};

struct group_subscription;

struct group_events {
    /* It has its members and its first channel. */
    void (*started)(struct group_subscription *subscription);
    /* In place of that: it cannot be completed, for this thread's last error. */
    void (*abandoned)(struct group_subscription *subscription, int status);
    /* That rank has died or left, which has failed the group. */
    void (*rank_departed)(struct group_subscription *subscription, uint32_t rank);
    /* After each departure, and once after the start, when ranks may have gone already. */
    void (*members_changed)(struct group_subscription *subscription);
    /* A rank has asked to use a GPU on one of its channels. */
    void (*gpu_requested)(struct group_subscription *subscription);
    /* A rank of this node has stalled, and other nodes need its report to find a deadlock. */
    void (*wait_reported)(struct group_subscription *subscription,
                          const struct wait_report *report);
    void (*failed)(struct group_subscription *subscription, const struct failure *failure);
    /* Each subscriber must end its subscription here at the latest. The channels are still there.
     */
    void (*freeing)(struct group_subscription *subscription);
};

struct group_subscription {
    const struct group_events *events;
    struct list link;
};

#define GROUP_TELL(group, ...) \
    SUBSCRIBERS_TELL(struct group_subscription, &(group)->subscriptions, __VA_ARGS__)

struct group {
    struct job *job;
    struct list link;
    _Atomic size_t references;
    struct loop_call destruction;
    struct list subscriptions;

    struct paid_segment memory;
    struct group_page group_page;
    uint32_t size;       /* on all nodes */
    uint32_t options;    /* GROUP_OPTIONS */
    bool shares_process; /* only between nodes: two ranks on any are in one process */
    bool avoids_nccl;    /* its data would cross a public network unsealed */
    uint64_t gpu_staging_bytes;
    const struct placement *placement; /* NULL if all its ranks are on this node */
    uint64_t id;                       /* the same on every node, if it has several */
    struct crowding crowding;
    struct channel *channels[MAX_CHANNELS];

    bool was_joined;           /* formed by name, and not from a parent */
    bool has_no_late_workers;  /* found after its failure, when no task can start any more */
    _Atomic bool has_failed;   /* unlike the group page's word, out of the clients' reach */
    bool uses_gpu;             /* a worker has had one of its channels */
    bool are_mailboxes_closed; /* its GPU workers can no longer reach each other */
    uint64_t last_warning_ns;
    struct deadlock_graph *wait_reports; /* NULL until a rank has stalled */
    uint64_t splits;                     /* how many have ended */
    struct group *parent;                /* of a pair, while it lasts */
    struct list pairs, pair_link;

    /* For the monitor. */
    uint64_t serial, failed_ns;
    struct throughput counted;
    uint32_t inquiries; /* under way */

    struct member members[]; /* by local rank; `client` is NULL once it has gone */
};

/* Makes members of the clients in the table. The caller gets a reference. */
int group_new(struct job *job, const struct rank_table *rank_table, struct group **group);
/* For any thread. After the last reference, the loop frees the group in a later turn. */
void group_ref(struct group *group);
void group_unref(struct group *group);

/* Subscribers hear of each event in the order in which they have subscribed, except that one may
 * put itself before all the others. */
void group_subscribe(struct group *group, struct group_subscription *subscription,
                     const struct group_events *events);
void group_subscribe_first(struct group *group, struct group_subscription *subscription,
                           const struct group_events *events);
/* The one with these events, or NULL. */
struct group_subscription *group_find_subscription(const struct group *group,
                                                   const struct group_events *events);

/* Tells a client of its membership. The group page's segment goes with it. */
struct wire_reply member_reply(const struct member *member);
struct member *member_find(const struct client *client, uint32_t id);
#define FATE_NEVER_CAME "died or gave up while the group was being formed"
/* `fate` completes "rank 2 (pid 8113) ...". */
void member_depart(struct member *member, const char *fate);

static inline uint32_t member_local_rank(const struct member *member) {
    return (uint32_t)(member - member->group->members);
}

static inline bool group_has_failed(const struct group *group) {
    return atomic_load_explicit(&group->has_failed, memory_order_seq_cst);
}

void group_fail(struct group *group, int status, const char *text, const struct rank_set *blamed);
/* Acts on a failure that is in the group page, whoever wrote it. */
void group_notice_failure(struct group *group);
void group_warn(struct group *group, const char *text);

/* NULL if that rank is on another node, or has gone. */
struct client *group_client_of(const struct group *group, uint32_t rank);
/* Brings the members' processes up to date. */
void group_look_at_ranks(struct group *group);

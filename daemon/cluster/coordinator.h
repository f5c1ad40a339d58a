/* The coordinator's side of membership: who is in the cluster, and since which epoch. */
#pragma once

#include "daemon/cluster/deaths.h"
#include "daemon/cluster/election.h"
#include "daemon/cluster/mandate.h"

enum { COORDINATOR_BUCKETS = 256 };

struct coordinator {
    const struct link_terms *terms;
    bool is_active; /* this daemon is elected, or has called the coordinator and reached itself */
    uint64_t epoch; /* the incarnation in the high half, a count in the low */
    struct net_address external; /* where other machines reach this one; a wildcard until one has */
    struct list entries[COORDINATOR_BUCKETS]; /* by id */
    struct log_limiter log_limiter;
    uint64_t departures;

    struct election *election; /* set by the owner; the rest is unused while this is NULL */
    struct mandate mandate;
    struct loop_timer review;
    struct deaths *deaths;
};

void coordinator_init(struct coordinator *coordinator, const struct link_terms *terms,
                      struct deaths *deaths);
void coordinator_deinit(struct coordinator *coordinator);

/* For findings that name a coordinator: this daemon begins, goes on or steps down. */
void coordinator_take_findings(struct coordinator *coordinator, const struct findings *findings);

/* Takes the link over, and admits or refuses the node. `revision` is the last that it knows of. */
void coordinator_consider(struct coordinator *coordinator, struct link *link,
                          struct join_frame *join, uint64_t revision);
void coordinator_tell(struct coordinator *coordinator, uint64_t id, const void *message,
                      size_t bytes);
void coordinator_show_links(const struct coordinator *coordinator, link_viewer *show,
                            void *context);

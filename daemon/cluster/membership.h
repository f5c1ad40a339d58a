/* A node's side of membership: it finds the coordinator, joins, and joins again when it must. */
#pragma once

#include "base/text.h"
#include "daemon/cluster/election.h"

struct membership {
    const struct cluster_options *options;
    const struct link_terms *terms;
    struct acceptor *acceptor;

    struct node self;
    uint64_t epoch; /* 0 while it is not admitted */
    struct text trouble;
    struct log_limiter log_limiter;

    struct host_port target;
    struct loop_watch lookup;
    struct addresses candidates;
    uint32_t tried;
    struct link *link;
    struct loop_timer retry;
    uint64_t pause_ns;

    struct election *election; /* set by the owner; NULL with a fixed coordinator */
    struct elected elected;    /* the last that etcd has named */
    bool is_name_taken;        /* as that coordinator last answered */
    bool was_refused_name;     /* by any coordinator, since its last admission */

    /* From the latest admission. */
    uint64_t coordinator_id;
    struct net_address coordinator_address;
};

/* Needs membership_stop even when it fails. */
int membership_start(struct membership *membership, const struct cluster_options *options,
                     struct acceptor *acceptor);
void membership_stop(struct membership *membership);

/* Leaves any other coordinator at once, and calls this one. */
void membership_follow(struct membership *membership, const struct elected *elected);
/* For a node that is not admitted: it calls nobody until it is told whom to follow. */
void membership_forget_coordinator(struct membership *membership);

void membership_tell(struct membership *membership, const void *message, size_t bytes);
/* Where this daemon reaches that node. */
struct net_address membership_route(const struct membership *membership, const struct node *node);

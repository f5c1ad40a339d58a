/* Visits etcd at intervals, on a thread of its own, and tells the loop who the coordinator is.
 *
 * The loop starts each visit, so a daemon whose loop is stuck loses its lease. */
#pragma once

#include "daemon/cluster/acceptor.h"
#include "daemon/cluster/candidacy.h"

struct election;

struct election_events {
    bool (*is_admitted)(struct election_events *events);
    bool (*is_name_taken)(struct election_events *events);
    /* Whether the daemon follows no other, and so stands for election if etcd names none. */
    bool (*may_stand)(struct election_events *events);
    /* After each visit that succeeds. */
    void (*visited)(struct election_events *events, const struct findings *findings);
};

/* Unless the acceptor is listening by then, the first visit to succeed opens it. */
int election_new(const struct cluster_options *options, struct acceptor *acceptor,
                 struct election_events *events, struct election **election);
void election_free(struct election *election);

/* Has a visit begin as soon as it can. */
void election_hurry(struct election *election);
/* Why the last visit failed, or NULL. */
const char *election_trouble(const struct election *election);

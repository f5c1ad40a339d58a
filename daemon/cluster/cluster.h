/* This daemon's place among others: its link to the coordinator, and direct links to the nodes with
 * which it shares a group. Links are authenticated, ordered, and watched by heartbeats.
 *
 * All of it runs on the loop. No callback is made from within one of these calls. Telling never
 * blocks and never fails: a message that cannot be queued breaks its link, which is then reported.
 */
#pragma once

#include <stdbool.h>

#include "daemon/cluster/attendance.h"
#include "daemon/cluster/node.h"
#include "daemon/config/options.h"
#include "daemon/event/loop.h"

enum { CLUSTER_MESSAGE_BYTES = 256 << 10 };

struct cluster;

/* The cluster's owner embeds this, and finds itself from the pointer that each callback gets. A
 * message is aligned to 8 bytes, and is the callback's to change until it returns. */
struct cluster_events {
    /* In a new epoch of this node's. The coordinator knows nothing of what it was told before. */
    void (*admitted)(struct cluster_events *events);
    /* It is no longer admitted. */
    void (*cut_off)(struct cluster_events *events);
    void (*from_coordinator)(struct cluster_events *events, void *message, size_t bytes);
    /* These two only on the coordinator, which is also a node of its own cluster. */
    void (*at_coordinator)(struct cluster_events *events, const struct node *from, void *message,
                           size_t bytes);
    void (*node_left)(struct cluster_events *events, uint64_t id);
    /* It may come before this node holds that peer. */
    void (*from_peer)(struct cluster_events *events, uint64_t id, void *message, size_t bytes);
    /* A DEATH_BEING_CHECKED has been settled. It may be NULL. */
    void (*death_checked)(struct cluster_events *events);
    /* These two only on an elected coordinator. After the first, which tells of no node's leaving,
     * it must forget all that it has been told. */
    void (*stopped_coordinating)(struct cluster_events *events);
    void (*attendance_changed)(struct cluster_events *events);
};

/* *cluster is NULL if the options ask for none. */
int cluster_new(const struct options *options, struct loop *loop, struct cluster_events *events,
                struct cluster **cluster);
/* Every hold has been released. What is queued gets one last chance to leave. */
void cluster_free(struct cluster *cluster);

/* Its address is the one that other nodes can reach, once it has been admitted. */
const struct node *cluster_self(const struct cluster *cluster);
/* NULL while it is admitted, and otherwise why it is not: "cannot reach the coordinator at ...". */
const char *cluster_trouble(const struct cluster *cluster);
enum attendance cluster_attendance(const struct cluster *cluster);

struct election_view {
    const char *coordinator; /* the name of the last that etcd has named, or NULL */
    uint64_t revision;       /* of its election */
    const char *trouble;     /* why etcd cannot be used, or NULL */
};

/* False if the coordinator is a fixed one. */
bool cluster_show_election(const struct cluster *cluster, struct election_view *view);

struct link_view {
    const char *node; /* NULL for the coordinator, which does not give its name */
    const char *role; /* of the other side: "coordinator", "member" or "peer" */
    struct address_text address;
    bool is_up;
    uint64_t silent_ns, round_trip_ns;
};

typedef void link_viewer(void *context, const struct link_view *view);

/* Its links to other daemons, and those that it is trying to make. */
void cluster_show_links(const struct cluster *cluster, link_viewer *show, void *context);
/* How often it has lost a node that it held. */
uint64_t cluster_losses(const struct cluster *cluster);
/* How often a node has left it, as the coordinator. */
uint64_t cluster_departures(const struct cluster *cluster);

/* Dropped while this node is not admitted. */
void cluster_tell_coordinator(struct cluster *cluster, const void *message, size_t bytes);
/* On the coordinator. Dropped if that node has left. */
void cluster_tell_node(struct cluster *cluster, uint64_t id, const void *message, size_t bytes);

/* An interest in another node. A link is kept, and watched, while either side holds the other. */
struct peer_hold {
    /* At most once, after which nothing is sent. `fate` completes "node b ...", as in "has been
     * silent for 5 s". The hold must still be released, which the callback may do. */
    void (*lost)(struct peer_hold *hold, const char *fate);
    struct peer *peer;
    struct list link;
};

enum death { DEATH_UNKNOWN, DEATH_BEING_CHECKED, DEATH_CERTAIN };

/* Whether the daemon of a node that was held and lost has died. */
enum death cluster_death(const struct cluster *cluster, uint64_t id);

/* Needs no coordinator. A node that is not linked within the heartbeat limit is lost. */
int cluster_hold(struct cluster *cluster, const struct node *node, struct peer_hold *hold);
/* What has been told still leaves. */
void cluster_release(struct peer_hold *hold);
/* Queued until the link is up. */
void cluster_tell_peer(struct peer_hold *hold, const void *message, size_t bytes);

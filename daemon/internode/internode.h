/* One node's state for a group with ranks on several nodes: the other nodes, and the proxy that
 * carries its operations.
 *
 * A failure on any node fails the group on all. But a rank may leave as soon as its own operation
 * has ended, so each node first finishes what the failed one had finished, and keeps its transport
 * until every other node has stopped.
 */
#pragma once

#include "collective/placement.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/channel.h"
#include "daemon/core/inquiry.h"
#include "daemon/internode/messages.h"
#include "daemon/internode/remote_query.h"

struct internode_peer {
    struct internode *internode;
    struct node node;
    struct peer_hold hold;
    bool has_opened, has_stopped, has_left, is_lost;
    bool has_quit;                 /* it has left, and takes no part in a shrink */
    struct split_offer *offers[2]; /* for even and odd splits */
    uint32_t lease_granted;
    struct remote_query stall_request;
    uint32_t asked_channels;           /* in the last of those */
    struct stall_report *stall_report; /* the last answer */
    struct heard_whereabouts {
        uint64_t heard_ns;
        struct whereabouts_message *message;
    } whereabouts[MOST_INQUIRED];
};

/* Lives in this node's part in a shrink, for which the group stays open after its ranks have gone.
 */
struct internode_voter {
    /* The group has failed, or another node has been lost. */
    void (*review)(struct internode_voter *voter);
    bool (*is_voting)(const struct internode_voter *voter);
    const struct rank_set *counted; /* ranks that must not be reported as gone */
};

struct internode {
    struct group_subscription subscription;
    struct group *group;
    struct internodes *internodes;
    struct list link;
    struct placement placement;
    struct group_page world;   /* private, with every node's ranks, to name them */
    struct group_proxy *proxy; /* NULL once it has ended */
    struct loop_timer formation, drain, renewal;
    uint32_t lease_requested; /* of the other nodes */

    bool is_draining;
    uint64_t drain_began_ns;
    struct failed_message cause; /* while draining, with the least progress of any failed node */
    bool has_remote_cause, has_left, has_quit;
    struct rank_set blamed; /* for a timeout, by any node */
    struct rank_set gone;   /* as reported by nodes that have left */
    struct stall_query *query;
    struct internode_voter *voter; /* or NULL */

    struct internode_peer peers[]; /* by node, this one included */
};

/* A daemon's groups that have ranks on other nodes, from their start until they have closed. */
struct internodes {
    struct list all;
    /* That one now takes messages, of which some may have come already. */
    void (*started)(struct internodes *internodes, struct internode *internode);
};

/* Subscribes to the group. From the group's start until it has closed, it keeps a reference to it.
 */
int internode_new(struct internodes *internodes, struct group *group,
                  const struct rank_table *rank_table);
/* NULL if all its ranks are on this node. Only for the loop's thread. */
struct internode *internode_of(const struct group *group);
/* Has the group's proxy run the channel's operations. */
int internode_add_channel(struct channel *channel);

/* Tells the other nodes if this one has no ranks left. Call when the voter has stopped voting. */
void internode_notice_departure(struct internode *internode);
/* Closes them all at once, for a daemon that stops. */
void internode_stop_all(struct internodes *internodes);

/* `node` is the one that the failure concerns, or UINT32_MAX. */
void internode_on_proxy_failed(struct internode *internode, int status, uint32_t node,
                               const char *text);
/* Frees the proxy. */
void internode_on_proxy_ended(struct internode *internode);

/* By the node's id. NULL if it is not another node of the group, or has been lost. */
struct internode_peer *internode_find_peer(struct internode *internode, uint64_t id);
/* These take a message of the right length from that node. */
void internode_take_address(struct internode_peer *peer, const struct message *message);
void internode_take_failure(struct internode_peer *peer, struct failed_message *message);
void internode_take_leaving(struct internode_peer *peer, const struct left_message *message);
/* Keeps it for internode_offer. False if it names ranks that are not that node's. */
bool internode_take_offer(struct internode_peer *peer, const struct split_offer *message,
                          size_t bytes);

/* These two fill in the group's id. */
void internode_tell(struct internode_peer *peer, struct message *message, size_t bytes);
void internode_tell_all(struct internode *internode, struct message *message, size_t bytes);

struct rank_table_entry internode_rank_entry(const struct internode *internode, uint32_t rank);
/* The colours and keys that the node has sent for that split, or NULL. */
const struct split_offer *internode_offer(const struct internode_peer *peer, uint64_t number);

#include "daemon/cluster/cluster.h"

#include <sodium.h>
#include <stdlib.h>

#include "base/log.h"
#include "daemon/cluster/coordinator.h"
#include "daemon/cluster/election.h"
#include "daemon/cluster/membership.h"
#include "daemon/cluster/peers.h"

struct cluster {
    struct link_terms terms;
    struct acceptor acceptor;
    struct membership membership;
    struct coordinator coordinator;
    struct peers peers;
    struct election *election; /* NULL with a fixed coordinator */
    struct election_events election_events;
};

static void on_accepted(struct acceptor *acceptor, struct link *link, struct frame *frame) {
    struct cluster *cluster = CONTAINER_OF(acceptor, struct cluster, acceptor);
    if (frame->kind == FRAME_JOIN && frame->bytes == sizeof(struct join_frame)) {
        coordinator_consider(&cluster->coordinator, link, (struct join_frame *)(frame + 1),
                             frame->epoch);
    } else if (frame->kind == FRAME_PEER) {
        peers_accept(&cluster->peers, link);
    } else {
        log_limited(&acceptor->log_limiter, LOG_WARNING,
                    "refused a connection that has the key: it broke the cluster protocol");
        link_free(&link);
    }
}

static bool is_admitted(struct election_events *events) {
    return CONTAINER_OF(events, struct cluster, election_events)->membership.epoch != 0;
}

static bool is_name_taken(struct election_events *events) {
    return CONTAINER_OF(events, struct cluster, election_events)->membership.is_name_taken;
}

static bool may_stand(struct election_events *events) {
    const struct cluster *cluster = CONTAINER_OF(events, struct cluster, election_events);
    return !cluster->membership.elected.id || cluster->coordinator.is_active;
}

/* While etcd names nobody, an admitted node keeps its coordinator, which may only have lost its
 * lease. Any other stops calling it before it stands, so that it cannot both win and be counted as
 * one of the old coordinator's nodes. */
static void on_visited(struct election_events *events, const struct findings *findings) {
    struct cluster *cluster = CONTAINER_OF(events, struct cluster, election_events);
    if (findings->elected.revision) {
        coordinator_take_findings(&cluster->coordinator, findings);
        membership_follow(&cluster->membership, &findings->elected);
    } else if (!is_admitted(events) && !may_stand(events)) {
        membership_forget_coordinator(&cluster->membership);
        election_hurry(cluster->election);
    }
}

static int start_election(struct cluster *cluster, const struct cluster_options *options) {
    cluster->election_events =
        (struct election_events){is_admitted, is_name_taken, may_stand, on_visited};
    int status =
        election_new(options, &cluster->acceptor, &cluster->election_events, &cluster->election);
    cluster->membership.election = cluster->coordinator.election = cluster->election;
    return status;
}

int cluster_new(const struct options *options, struct loop *loop, struct cluster_events *events,
                struct cluster **created) {
    *created = NULL;
    if (!cluster_options_are_set(&options->cluster))
        return 0;
    struct cluster *cluster = malloc(sizeof *cluster);
    if (!cluster)
        return ERROR_NO_MEMORY();
    struct link_terms *terms = &cluster->terms;
    *terms =
        (struct link_terms){loop, &options->cluster.key, {0, options->heartbeat_limit_ns}, events};
    cluster->election = NULL;
    terms->trusts_network = options->cluster.is_trusted;
    while (!terms->self.id)
        randombytes_buf(&terms->self.id, sizeof terms->self.id);
    acceptor_init(&cluster->acceptor, terms, on_accepted);
    coordinator_init(&cluster->coordinator, terms, &cluster->peers.deaths);
    peers_init(&cluster->peers, terms);
    int status = membership_start(&cluster->membership, &options->cluster, &cluster->acceptor);
    if (status == 0 && *options->cluster.etcd.urls)
        status = start_election(cluster, &options->cluster);
    if (status < 0)
        cluster_free(cluster);
    else
        *created = cluster;
    return status;
}

void cluster_free(struct cluster *cluster) {
    if (!cluster)
        return;
    acceptor_deinit(&cluster->acceptor);
    peers_deinit(&cluster->peers);
    membership_stop(&cluster->membership);
    coordinator_deinit(&cluster->coordinator);
    /* Last, so that no successor is elected while this daemon still has links. */
    election_free(cluster->election);
    free(cluster);
}

const struct node *cluster_self(const struct cluster *cluster) {
    return &cluster->membership.self;
}

const char *cluster_trouble(const struct cluster *cluster) {
    if (cluster->membership.epoch)
        return NULL;
    const char *of_etcd = cluster->election ? election_trouble(cluster->election) : NULL;
    return of_etcd ? of_etcd : cluster->membership.trouble.chars;
}

enum attendance cluster_attendance(const struct cluster *cluster) {
    return cluster->coordinator.mandate.attendance;
}

bool cluster_show_election(const struct cluster *cluster, struct election_view *view) {
    const struct elected *elected = &cluster->membership.elected;
    if (cluster->election)
        *view = (struct election_view){elected->revision ? elected->name : NULL, elected->revision,
                                       election_trouble(cluster->election)};
    return cluster->election != NULL;
}

void cluster_show_links(const struct cluster *cluster, link_viewer *show, void *context) {
    const struct membership *membership = &cluster->membership;
    if (!cluster->coordinator.is_active && *membership->target.host) {
        struct link_view view = {NULL, "coordinator", host_port_text(&membership->target)};
        link_describe(membership->epoch ? membership->link : NULL, &view);
        show(context, &view);
    }
    coordinator_show_links(&cluster->coordinator, show, context);
    peers_show_links(&cluster->peers, show, context);
}

uint64_t cluster_losses(const struct cluster *cluster) {
    return cluster->peers.losses;
}

uint64_t cluster_departures(const struct cluster *cluster) {
    return cluster->coordinator.departures;
}

void cluster_tell_coordinator(struct cluster *cluster, const void *message, size_t bytes) {
    membership_tell(&cluster->membership, message, bytes);
}

void cluster_tell_node(struct cluster *cluster, uint64_t id, const void *message, size_t bytes) {
    coordinator_tell(&cluster->coordinator, id, message, bytes);
}

enum death cluster_death(const struct cluster *cluster, uint64_t id) {
    return deaths_look_up(&cluster->peers.deaths, id);
}

int cluster_hold(struct cluster *cluster, const struct node *node, struct peer_hold *hold) {
    struct net_address address = membership_route(&cluster->membership, node);
    return peers_hold(&cluster->peers, node, &address, hold);
}

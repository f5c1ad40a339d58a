#include "daemon/server/cluster_dispatch.h"

#include <stdlib.h>

#include "base/log.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/join_registry.h"
#include "daemon/bootstrap/pair.h"
#include "daemon/bootstrap/shrink.h"
#include "daemon/bootstrap/split.h"
#include "daemon/core/wait_reports.h"
#include "daemon/internode/lease.h"
#include "daemon/internode/remote_whereabouts.h"
#include "daemon/internode/stall_query.h"
#include "daemon/monitor/stall_report.h"
#include "daemon/monitor/straggler.h"

enum { MOST_EARLY_MESSAGES = 16384 };

/* A message for a group that this node has not formed yet. Those for a group that has gone look the
 * same, and are dropped when they expire. */
struct early_message {
    struct server *server;
    struct list link;
    struct loop_timer expiry;
    uint64_t from;
    size_t bytes;
    struct message message[];
};

static void free_early_message(struct early_message *early) {
    early->server->early_message_count--;
    list_remove(&early->link);
    loop_timer_stop(&early->expiry);
    free(early);
}

static void on_expiry(struct loop_timer *timer) {
    free_early_message(CONTAINER_OF(timer, struct early_message, expiry));
}

static void keep(struct server *server, uint64_t from, const struct message *message,
                 size_t bytes) {
    if (server->early_message_count == MOST_EARLY_MESSAGES)
        free_early_message(CONTAINER_OF(server->early_messages.next, struct early_message, link));
    struct early_message *early = malloc(sizeof *early + bytes);
    if (!early) {
        log_line(LOG_WARNING, "out of memory: a message from another node is lost");
        return;
    }
    *early = (struct early_message){server, .from = from, .bytes = bytes};
    memcpy(early->message, message, bytes);
    list_append(&server->early_messages, &early->link);
    server->early_message_count++;
    loop_timer_init(&early->expiry, on_expiry);
    loop_timer_start(server->core.loop, &early->expiry, 2 * server->options->heartbeat_limit_ns);
}

static void to_group(struct internode *internode, uint64_t from, struct message *message,
                     size_t bytes) {
    struct internode_peer *peer = internode_find_peer(internode, from);
    if (!peer)
        return;
    struct group *group = internode->group;
    uint32_t node = (uint32_t)(peer - internode->peers);
    if (message->type == MESSAGE_OPEN && message_fits(message, bytes, sizeof *message, 1)) {
        internode_take_address(peer, message);
    } else if (message->type == MESSAGE_FAILED && bytes == sizeof(struct failed_message)) {
        internode_take_failure(peer, (struct failed_message *)message);
    } else if (message->type == MESSAGE_LEFT && bytes == sizeof(struct left_message)) {
        internode_take_leaving(peer, (struct left_message *)message);
        pairs_notice_leaving(group, node);
        shrink_review(group);
    } else if (message->type == MESSAGE_VOTE && bytes == sizeof(struct vote_message)) {
        if (!internode->has_quit)
            shrink_take_message(group, node, (struct vote_message *)message);
    } else if (message->type == MESSAGE_PAIR && bytes == sizeof(struct pair_message)) {
        pair_take_message(group, node, (struct pair_message *)message);
    } else if (message->type == MESSAGE_SPLIT_OFFER &&
               message_fits(message, bytes, sizeof(struct split_offer),
                            sizeof(struct offered_rank))) {
        if (internode_take_offer(peer, (struct split_offer *)message, bytes))
            split_review(group);
    } else if (message->type == MESSAGE_WAIT_REPORT &&
               bytes == sizeof(struct wait_report_message)) {
        wait_reports_take(group, &((struct wait_report_message *)message)->wait_report, false);
    } else if (message->type == MESSAGE_WAITS_REQUEST || message->type == MESSAGE_WAITS) {
        straggler_take_message(internode, node, message, bytes);
    } else if (message->type == MESSAGE_LEASE_REQUEST || message->type == MESSAGE_LEASE_GRANT) {
        lease_take_message(peer, message);
    } else if (message->type == MESSAGE_WHEREABOUTS) {
        remote_whereabouts_take_message(peer, message, bytes);
    } else if (message->type == MESSAGE_STALL_REQUEST || message->type == MESSAGE_STALL_REPORT) {
        stall_reports_take_message(internode, node, message, bytes);
    } else if ((message->type == MESSAGE_STALL_QUERY || message->type == MESSAGE_STALL_ANSWER) &&
               bytes == sizeof(struct stall_query_message)) {
        stall_query_take_message(internode, node, (struct stall_query_message *)message);
    }
}

/* They are set aside first, since one of them may start another group. */
void cluster_dispatch_early(struct internodes *internodes, struct internode *internode) {
    struct server *server = CONTAINER_OF(internodes, struct server, internodes);
    struct list own;
    list_init(&own);
    LIST_FOR_EACH_OF (struct early_message, early, &server->early_messages) {
        if (early->message->id == internode->group->id)
            list_move(&own, &early->link);
    }
    LIST_FOR_EACH_OF (struct early_message, early, &own) {
        to_group(internode, early->from, early->message, early->bytes);
        free_early_message(early);
    }
}

void cluster_dispatch_clear(struct server *server) {
    LIST_FOR_EACH (link, &server->early_messages)
        free_early_message(CONTAINER_OF(link, struct early_message, link));
    join_registry_clear(&server->join_registry);
}

static struct server *owner_of(struct cluster_events *events) {
    return CONTAINER_OF(events, struct server, cluster_events);
}

static uint32_t type_of(const struct message *message, size_t bytes) {
    return bytes < sizeof *message ? 0 : message->type;
}

static void from_peer(struct cluster_events *events, uint64_t from, void *data, size_t bytes) {
    struct server *server = owner_of(events);
    struct message *message = data;
    if (type_of(message, bytes) < MESSAGE_OPEN)
        return;
    LIST_FOR_EACH_OF (struct internode, internode, &server->internodes.all) {
        if (internode->group->id == message->id) {
            to_group(internode, from, message, bytes);
            return;
        }
    }
    keep(server, from, message, bytes);
}

static void from_coordinator(struct cluster_events *events, void *message, size_t bytes) {
    struct server *server = owner_of(events);
    if (type_of(message, bytes) >= MESSAGE_FIRST_OF_ACCUMULATORS)
        registry_to_participant(&server->registry, message, bytes);
    else if (type_of(message, bytes) == MESSAGE_RANK_TABLE)
        join_take_rank_table(&server->core, message, bytes);
    else if (type_of(message, bytes) == MESSAGE_REFUSAL)
        join_take_refusal(&server->core, message, bytes);
    else if (type_of(message, bytes) == MESSAGE_ABSENTEES)
        join_take_absentees(&server->core, message, bytes);
}

static void at_coordinator(struct cluster_events *events, const struct node *from, void *message,
                           size_t bytes) {
    struct server *server = owner_of(events);
    if (type_of(message, bytes) >= MESSAGE_FIRST_OF_ACCUMULATORS)
        registry_to_round_coordinator(&server->registry, from->id, message, bytes);
    else if (type_of(message, bytes) == MESSAGE_ARRIVAL_REPORT)
        join_registry_take_arrival_report(&server->join_registry, from, message, bytes);
    else if (type_of(message, bytes) == MESSAGE_ABSENTEES)
        join_registry_name_absentees(&server->join_registry, from, message, bytes);
}

static void on_admitted(struct cluster_events *events) {
    struct server *server = owner_of(events);
    joins_report_all(&server->core);
    registry_link(&server->registry, true);
}

static void on_cut_off(struct cluster_events *events) {
    registry_link(&owner_of(events)->registry, false);
}

static void on_node_left(struct cluster_events *events, uint64_t id) {
    struct server *server = owner_of(events);
    join_registry_lose_node(&server->join_registry, id);
    registry_lose_node(&server->registry, id);
}

static void on_death_checked(struct cluster_events *events) {
    LIST_FOR_EACH_OF (struct internode, internode, &owner_of(events)->internodes.all)
        shrink_review(internode->group);
}

static void on_stopped_coordinating(struct cluster_events *events) {
    struct server *server = owner_of(events);
    join_registry_clear(&server->join_registry);
    registry_forget_rounds(&server->registry);
}

static void on_attendance_changed(struct cluster_events *events) {
    registry_advance_rounds(&owner_of(events)->registry);
}

const struct cluster_events cluster_dispatch_events = {
    .admitted = on_admitted,
    .cut_off = on_cut_off,
    .from_coordinator = from_coordinator,
    .at_coordinator = at_coordinator,
    .node_left = on_node_left,
    .from_peer = from_peer,
    .death_checked = on_death_checked,
    .stopped_coordinating = on_stopped_coordinating,
    .attendance_changed = on_attendance_changed,
};

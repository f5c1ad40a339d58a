#include "daemon/cluster/coordinator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/cluster/address.h"

/* A namesake that has missed this many heartbeats is taken for the newcomer's dead predecessor. */
enum { MISSED_BY_PREDECESSOR = HEARTBEATS_PER_LIMIT - 1 };

struct seat {
    struct coordinator *coordinator;
    struct link *link;
    struct node node;
    uint64_t epoch;
    bool is_on_every_address;
    struct list place;
};

static struct seat *seat_at(struct list *place) {
    return CONTAINER_OF(place, struct seat, place);
}

static struct list *bucket_of(struct coordinator *coordinator, uint64_t id) {
    return &coordinator->seats[id % COORDINATOR_BUCKETS];
}

static struct seat *find_by_id(struct coordinator *coordinator, uint64_t id) {
    struct list *bucket = bucket_of(coordinator, id);
    LIST_FOR_EACH (place, bucket)
        if (seat_at(place)->node.id == id)
            return seat_at(place);
    return NULL;
}

static struct seat *find_by_name(struct coordinator *coordinator, const char *name) {
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->seats[bucket])
            if (strcmp(seat_at(place)->node.name, name) == 0)
                return seat_at(place);
    return NULL;
}

static void seat_free(struct seat *seat) {
    list_remove(&seat->place);
    link_free(&seat->link);
    free(seat);
}

static void unseat(struct seat *seat, const char *fate) {
    struct coordinator *coordinator = seat->coordinator;
    uint64_t id = seat->node.id;
    complain(&coordinator->complaints, LOG_NOTICE, "node %s left the cluster: it %s",
             seat->node.name, fate);
    seat_free(seat);
    coordinator->epoch++;
    coordinator->departures++;
    coordinator->events->node_left(coordinator->server, id);
}

static void on_received(struct link *link, struct frame *frame) {
    struct seat *seat = link->owner;
    struct coordinator *coordinator = seat->coordinator;
    if (frame->kind != FRAME_MESSAGE)
        unseat(seat, "broke the cluster protocol");
    else if (frame->epoch == seat->epoch)
        coordinator->events->at_coordinator(coordinator->server, &seat->node, frame + 1,
                                            frame->bytes);
}

static void on_ended(struct link *link, enum link_end end, const char *fate) {
    (void)end;
    unseat(link->owner, fate);
}

static const struct link_events seat_events = {NULL, on_received, on_ended};

static void announce(struct seat *seat) {
    link_send(seat->link, FRAME_ADMIT, seat->epoch, &seat->node, sizeof seat->node);
}

/* A node on this machine may have come through loopback, and so not know its address. */
static bool readdress(struct seat *seat) {
    const struct net_address *outward = &seat->coordinator->outward;
    if (!seat->is_on_every_address || !address_is_loopback(&seat->node.address) ||
        address_is_wildcard(outward))
        return false;
    address_take_ip(&seat->node.address, outward);
    return true;
}

static void learn_outward_address(struct coordinator *coordinator, const struct link *link) {
    struct net_address called = address_of_socket(link->socket.fd);
    if (!address_is_wildcard(&coordinator->outward) || address_is_loopback(&called))
        return;
    coordinator->outward = called;
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->seats[bucket])
            if (readdress(seat_at(place)))
                announce(seat_at(place));
}

static int clear_name(struct coordinator *coordinator, struct join *join) {
    struct node *node = &join->node;
    struct seat *namesake = find_by_name(coordinator, node->name);
    if (!namesake)
        return 0;
    uint64_t interval_ns = coordinator->terms->self.heartbeat_limit_ns / HEARTBEATS_PER_LIMIT;
    if (namesake->node.id != coordinator->terms->self.id &&
        clock_now_ns() > namesake->link->heard_ns + MISSED_BY_PREDECESSOR * interval_ns) {
        unseat(namesake, "fell silent, and another daemon has taken its name");
        return 0;
    }
    if (!(join->flags & JOIN_UNDER_ANY_NAME))
        return ERROR(GRADBUS_EINVAL,
                     "the name %s is taken by the daemon at %s; give each its own --node or "
                     "GRADBUS_NODE",
                     node->name, address_text(&namesake->node.address).chars);
    size_t length = MIN(strlen(node->name), NODE_NAME_BYTES - sizeof "-12345678");
    snprintf(node->name + length, NODE_NAME_BYTES - length, "-%08x", (uint32_t)node->id);
    return 0;
}

static int admit(struct coordinator *coordinator, struct link *link, struct join *join) {
    learn_outward_address(coordinator, link);
    struct seat *former = find_by_id(coordinator, join->node.id);
    if (former)
        unseat(former, "lost its link, and has come back");
    int status = clear_name(coordinator, join);
    if (status < 0)
        return status;
    struct seat *seat = malloc(sizeof *seat);
    if (!seat)
        return ERROR_NO_MEMORY();
    *seat = (struct seat){coordinator, link, join->node, ++coordinator->epoch,
                          (join->flags & JOIN_ON_EVERY_ADDRESS) != 0};
    list_append(bucket_of(coordinator, seat->node.id), &seat->place);
    link->events = &seat_events;
    link->owner = seat;
    readdress(seat);
    announce(seat);
    return 0;
}

static void refuse(struct link *link, const char *reason) {
    link_send(link, FRAME_REFUSE, 0, reason, strlen(reason));
    link_free(&link);
}

void coordinator_consider(struct coordinator *coordinator, struct link *link, struct join *join) {
    join->node.id = link->other_id;
    join->node.name[NODE_NAME_BYTES - 1] = '\0';
    coordinator->is_in_office |= link->other_id == coordinator->terms->self.id;
    if (!coordinator->is_in_office) {
        refuse(link, "it is not the coordinator, or not yet");
    } else if (admit(coordinator, link, join) < 0) {
        complain(&coordinator->complaints, LOG_WARNING, "refused a node at %s: %s",
                 address_ip_text(&join->node.address).chars, error_text());
        refuse(link, error_text());
    }
}

void coordinator_tell(struct coordinator *coordinator, uint64_t id, const void *message,
                      size_t bytes) {
    struct seat *seat = find_by_id(coordinator, id);
    if (seat)
        link_send(seat->link, FRAME_MESSAGE, seat->epoch, message, bytes);
}

void coordinator_show_links(const struct coordinator *coordinator, link_viewer *show,
                            void *context) {
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++) {
        LIST_FOR_EACH (place, &coordinator->seats[bucket]) {
            const struct seat *seat = seat_at(place);
            if (seat->node.id == coordinator->terms->self.id)
                continue;
            struct link_view view = {seat->node.name, "member", address_text(&seat->node.address)};
            link_describe(seat->link, &view);
            show(context, &view);
        }
    }
}

void coordinator_init(struct coordinator *coordinator, const struct link_terms *terms,
                      struct server *server, const struct cluster_events *events) {
    *coordinator = (struct coordinator){
        .terms = terms, .server = server, .events = events, .epoch = terms->self.id << 32};
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        list_init(&coordinator->seats[bucket]);
}

void coordinator_deinit(struct coordinator *coordinator) {
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->seats[bucket])
            seat_free(seat_at(place));
}

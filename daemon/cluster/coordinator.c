#include "daemon/cluster/coordinator.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "daemon/net/address.h"

/* A node of the same name that has missed this many heartbeats is taken for the newcomer's dead
 * predecessor. */
enum { MISSED_BY_PREDECESSOR = HEARTBEATS_PER_LIMIT - 1 };

struct node_entry {
    struct coordinator *coordinator;
    struct link *link;
    struct node node;
    uint64_t epoch; /* 0 while it has to wait */
    bool is_on_every_address;
    struct list place;
};

static struct node_entry *entry_at(struct list *place) {
    return CONTAINER_OF(place, struct node_entry, place);
}

static struct list *bucket_of(struct coordinator *coordinator, uint64_t id) {
    return &coordinator->entries[id % COORDINATOR_BUCKETS];
}

static struct node_entry *find_by_id(struct coordinator *coordinator, uint64_t id) {
    struct list *bucket = bucket_of(coordinator, id);
    LIST_FOR_EACH (place, bucket)
        if (entry_at(place)->node.id == id)
            return entry_at(place);
    return NULL;
}

static struct node_entry *find_by_name(struct coordinator *coordinator, const char *name) {
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->entries[bucket])
            if (strcmp(entry_at(place)->node.name, name) == 0)
                return entry_at(place);
    return NULL;
}

static void node_entry_free(struct node_entry *entry) {
    list_remove(&entry->place);
    link_free(&entry->link);
    free(entry);
}

static void review_mandate(struct coordinator *coordinator) {
    mandate_advance(&coordinator->mandate, clock_now_ns());
    loop_timer_set(coordinator->terms->loop, &coordinator->review, coordinator->mandate.due_ns);
}

static void review_soon(struct coordinator *coordinator) {
    loop_timer_start(coordinator->terms->loop, &coordinator->review, 0);
}

static void on_review(struct loop_timer *timer) {
    review_mandate(CONTAINER_OF(timer, struct coordinator, review));
}

/* After a pause, messages are read before any timer fires. */
static void review_if_due(struct coordinator *coordinator) {
    if (coordinator->election && clock_now_ns() >= coordinator->mandate.due_ns)
        review_mandate(coordinator);
}

static void remove_node(struct node_entry *entry, const char *fate) {
    struct coordinator *coordinator = entry->coordinator;
    uint64_t id = entry->node.id;
    log_limited(&coordinator->log_limiter, LOG_NOTICE, "node %s left the cluster: it %s",
                entry->node.name, fate);
    node_entry_free(entry);
    coordinator->epoch++;
    coordinator->departures++;
    if (!coordinator->election) {
        coordinator->terms->events->node_left(coordinator->terms->events, id);
        return;
    }
    mandate_note_departure(&coordinator->mandate, id, clock_now_ns());
    election_hurry(coordinator->election);
    review_soon(coordinator);
}

static void on_received(struct link *link, struct frame *frame) {
    struct node_entry *entry = link->owner;
    struct coordinator *coordinator = entry->coordinator;
    struct cluster_events *events = coordinator->terms->events;
    review_if_due(coordinator);
    bool is_current = entry->epoch && frame->epoch == entry->epoch;
    if (frame->kind != FRAME_MESSAGE && frame->kind != FRAME_REPORTED) {
        remove_node(entry, "broke the cluster protocol");
    } else if (is_current && frame->kind == FRAME_MESSAGE) {
        events->at_coordinator(events, &entry->node, frame + 1, frame->bytes);
    } else if (is_current) {
        mandate_note_report(&coordinator->mandate, entry->node.id);
        review_soon(coordinator);
    }
}

static void on_ended(struct link *link, UNUSED enum link_end end, const char *fate) {
    struct node_entry *entry = link->owner;
    if (entry->coordinator->election && link->was_closed_in_order)
        deaths_check(entry->coordinator->deaths, entry->node.id, &entry->node.address);
    remove_node(entry, fate);
}

static const struct link_events node_entry_events = {NULL, on_received, on_ended};

static void announce(struct node_entry *entry) {
    if (entry->epoch)
        link_send(entry->link, FRAME_ADMIT, entry->epoch, &entry->node, sizeof entry->node);
    else
        link_send(entry->link, FRAME_WAIT, 0, NULL, 0);
}

static uint64_t next_epoch(struct coordinator *coordinator) {
    return !coordinator->election || coordinator->mandate.is_serving ? ++coordinator->epoch : 0;
}

/* A node on this machine may have come through loopback, and so not know its address. */
static bool readdress(struct node_entry *entry) {
    const struct net_address *external = &entry->coordinator->external;
    if (!entry->is_on_every_address || !address_is_loopback(&entry->node.address) ||
        address_is_wildcard(external))
        return false;
    address_take_ip(&entry->node.address, external);
    return true;
}

static void learn_external_address(struct coordinator *coordinator, const struct link *link) {
    struct net_address called = address_of_socket(link->socket.fd);
    if (!address_is_wildcard(&coordinator->external) || address_is_loopback(&called))
        return;
    coordinator->external = called;
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->entries[bucket])
            if (readdress(entry_at(place)))
                announce(entry_at(place));
}

static int clear_name(struct coordinator *coordinator, struct join_frame *join) {
    struct node *node = &join->node;
    struct node_entry *namesake = find_by_name(coordinator, node->name);
    if (!namesake && join->flags & JOIN_WAS_REFUSED_NAME &&
        mandate_awaits_other(&coordinator->mandate, node->id))
        return ERROR(GRADBUS_EINVAL,
                     "the name %s was taken, and the daemon that had it may be on its way; give "
                     "each its own --node or GRADBUS_NODE",
                     node->name);
    if (!namesake)
        return 0;
    uint64_t interval_ns = coordinator->terms->self.heartbeat_limit_ns / HEARTBEATS_PER_LIMIT;
    if (namesake->node.id != coordinator->terms->self.id &&
        clock_now_ns() > namesake->link->heard_ns + MISSED_BY_PREDECESSOR * interval_ns) {
        remove_node(namesake, "fell silent, and another daemon has taken its name");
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

/* Returns GRADBUS_EINVAL only if the name is taken. */
static int admit(struct coordinator *coordinator, struct link *link, struct join_frame *join) {
    bool trusts_network = join->flags & JOIN_TRUSTS_NETWORK;
    if (trusts_network != coordinator->terms->trusts_network)
        return ERROR(GRADBUS_EMISMATCH,
                     "node %s %s --trusted-network or GRADBUS_TRUSTED_NETWORK=1, and the "
                     "coordinator %s; give it to all nodes or to none",
                     join->node.name, trusts_network ? "has" : "lacks",
                     trusts_network ? "lacks it" : "has it");
    learn_external_address(coordinator, link);
    struct node_entry *former = find_by_id(coordinator, join->node.id);
    if (former)
        remove_node(former, "lost its link, and has come back");
    int status = clear_name(coordinator, join);
    if (status < 0)
        return status;
    struct node_entry *entry = malloc(sizeof *entry);
    if (!entry ||
        (coordinator->election && !mandate_note_arrival(&coordinator->mandate, join->node.id))) {
        free(entry);
        return ERROR_NO_MEMORY();
    }
    if (coordinator->election)
        review_soon(coordinator);
    *entry = (struct node_entry){coordinator, link, join->node, next_epoch(coordinator),
                                 (join->flags & JOIN_ON_EVERY_ADDRESS) != 0};
    list_append(bucket_of(coordinator, entry->node.id), &entry->place);
    link->events = &node_entry_events;
    link->owner = entry;
    readdress(entry);
    announce(entry);
    return 0;
}

static void refuse(struct link *link, enum admission_refusal refusal, const char *reason) {
    link_send(link, FRAME_REFUSE, refusal, reason, strlen(reason));
    link_free(&link);
}

void coordinator_consider(struct coordinator *coordinator, struct link *link,
                          struct join_frame *join, uint64_t revision) {
    join->node.id = link->other_id;
    join->node.name[NODE_NAME_BYTES - 1] = '\0';
    review_if_due(coordinator);
    coordinator->is_active |=
        !coordinator->election && link->other_id == coordinator->terms->self.id;
    if (!coordinator->is_active || revision > coordinator->mandate.revision) {
        refuse(link, REFUSAL_OTHER, "it is not the coordinator, or not yet");
        return;
    }
    int status = admit(coordinator, link, join);
    if (status < 0) {
        log_limited(&coordinator->log_limiter, LOG_WARNING, "refused a node at %s: %s",
                    address_ip_text(&join->node.address).chars, error_text());
        refuse(link, status == GRADBUS_EINVAL ? REFUSAL_NAME_TAKEN : REFUSAL_OTHER, error_text());
    }
}

void coordinator_tell(struct coordinator *coordinator, uint64_t id, const void *message,
                      size_t bytes) {
    struct node_entry *entry = find_by_id(coordinator, id);
    if (entry && entry->epoch)
        link_send(entry->link, FRAME_MESSAGE, entry->epoch, message, bytes);
}

void coordinator_show_links(const struct coordinator *coordinator, link_viewer *show,
                            void *context) {
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++) {
        LIST_FOR_EACH (place, &coordinator->entries[bucket]) {
            const struct node_entry *entry = entry_at(place);
            if (entry->node.id == coordinator->terms->self.id)
                continue;
            struct link_view view = {entry->node.name, "member",
                                     address_text(&entry->node.address)};
            link_describe(entry->link, &view);
            show(context, &view);
        }
    }
}

static struct coordinator *holder_of(struct mandate *mandate) {
    return CONTAINER_OF(mandate, struct coordinator, mandate);
}

static uint64_t find_earliest_heard(struct mandate *mandate) {
    const struct coordinator *coordinator = holder_of(mandate);
    uint64_t earliest_ns = NEVER_NS;
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->entries[bucket])
            if (entry_at(place)->node.id != coordinator->terms->self.id)
                earliest_ns = MIN(earliest_ns, entry_at(place)->link->heard_ns);
    return earliest_ns;
}

static enum death look_up_death(struct mandate *mandate, uint64_t id) {
    return deaths_look_up(holder_of(mandate)->deaths, id);
}

static void on_turned(struct mandate *mandate) {
    struct coordinator *coordinator = holder_of(mandate);
    if (!mandate->is_serving) {
        log_line(LOG_WARNING, "stopped coordinating: the lease in etcd has run out, and a node "
                              "that is out of reach may have been elected");
        coordinator->terms->events->stopped_coordinating(coordinator->terms->events);
    }
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++) {
        LIST_FOR_EACH (place, &coordinator->entries[bucket]) {
            entry_at(place)->epoch = next_epoch(coordinator);
            announce(entry_at(place));
        }
    }
}

static void on_released(struct mandate *mandate, uint64_t id) {
    struct cluster_events *events = holder_of(mandate)->terms->events;
    events->node_left(events, id);
}

static void on_attendance_changed(struct mandate *mandate) {
    struct cluster_events *events = holder_of(mandate)->terms->events;
    events->attendance_changed(events);
}

void coordinator_take_findings(struct coordinator *coordinator, const struct findings *findings) {
    const struct elected *elected = &findings->elected;
    bool was_active = coordinator->is_active;
    coordinator->is_active = elected->id == coordinator->terms->self.id;
    if (coordinator->is_active) {
        mandate_confirm(&coordinator->mandate, elected->revision, findings->asked_ns,
                        findings->lease_end_ns, findings->listed, findings->listed_count);
        review_mandate(coordinator);
    } else if (was_active) {
        log_line(LOG_WARNING, "stepped down: node %s was elected at revision %" PRIu64,
                 elected->name, elected->revision);
        coordinator_deinit(coordinator);
        coordinator->terms->events->stopped_coordinating(coordinator->terms->events);
    }
}

void coordinator_init(struct coordinator *coordinator, const struct link_terms *terms,
                      struct deaths *deaths) {
    static const struct mandate_port port = {find_earliest_heard, look_up_death, on_turned,
                                             on_released, on_attendance_changed};
    *coordinator =
        (struct coordinator){.terms = terms, .epoch = terms->self.id << 32, .deaths = deaths};
    mandate_init(&coordinator->mandate, &port,
                 terms->self.heartbeat_limit_ns / HEARTBEATS_PER_LIMIT);
    loop_timer_init(&coordinator->review, on_review);
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        list_init(&coordinator->entries[bucket]);
}

void coordinator_deinit(struct coordinator *coordinator) {
    loop_timer_stop(&coordinator->review);
    mandate_clear(&coordinator->mandate);
    for (size_t bucket = 0; bucket < COORDINATOR_BUCKETS; bucket++)
        LIST_FOR_EACH (place, &coordinator->entries[bucket])
            node_entry_free(entry_at(place));
}

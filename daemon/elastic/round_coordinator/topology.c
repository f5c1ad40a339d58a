#include "daemon/elastic/round_coordinator/topology.h"

#include <stdlib.h>

#include "base/clock.h"
#include "daemon/elastic/round_coordinator/attempt.h"

/* A node's death shows in its data connections first. This pause gives its link to the coordinator
 * time to fail too. */
#define PAUSE_AFTER_FAILURE_NS (100 * NS_PER_MS)

enum { FAILURES_BEFORE_DISMISSAL = 3 };

void topology_dissolve(struct round_coordinator *coordinator) {
    attempt_abandon(coordinator);
    coordinator->topology = coordinator->form_at_ns = 0;
    coordinator->last_number = 0;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        free(record->address);
        record->address = NULL;
        record->number = 0;
        record->snapshot_transfer = 0;
    }
}

/* Picks the node to dismiss after repeated failures, whose cause is not known. A node that has
 * never completed an exchange is the likeliest, and then the last to join. A node that holds the
 * model or has completed an exchange is given the eviction time. */
static struct node_record *find_culprit(const struct round_coordinator *coordinator) {
    struct node_record *culprit = NULL;
    int most = -1;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        int suspicion = 2 * !record->has_exchanged + !record->node_status.holders;
        culprit = suspicion >= most ? record : culprit;
        most = MAX(most, suspicion);
    }
    bool is_long =
        coordinator->now_ns - coordinator->failing_since_ns >= coordinator->terms.eviction_ns;
    return coordinator->failures >= FAILURES_BEFORE_DISMISSAL && (is_long || most == 3) ? culprit
                                                                                        : NULL;
}

static void handle_failure(struct round_coordinator *coordinator) {
    if (!coordinator->failures++)
        coordinator->failing_since_ns = coordinator->now_ns;
    struct node_record *culprit =
        coordinator->node_record_count > 1 ? find_culprit(coordinator) : NULL;
    if (culprit) {
        round_coordinator_dismiss(coordinator, culprit,
                                  ERROR(GRADBUS_EPEER_LOST,
                                        "no data gets through between this node and the "
                                        "others; see the daemons' logs, and the data ports"));
        coordinator->transfer_timeout_ns = 0;
    }
    topology_dissolve(coordinator);
    coordinator->form_at_ns = coordinator->now_ns + PAUSE_AFTER_FAILURE_NS;
}

void topology_advance(struct round_coordinator *coordinator) {
    bool is_broken = false;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        is_broken |=
            coordinator->topology && record->node_status.broken_topology == coordinator->topology;
        if (record->snapshot_transfer &&
            record->snapshot_transfer == record->node_status.snapshot_transfer)
            record->snapshot_transfer = 0;
    }
    if (is_broken)
        handle_failure(coordinator);
    if (!coordinator->topology && coordinator->node_record_count > 1 &&
        round_coordinator_has_reached(coordinator, coordinator->form_at_ns))
        coordinator->topology = round_coordinator_new_id(coordinator);
    FOR_EACH_NODE_RECORD (record, coordinator)
        if (coordinator->topology && !record->number)
            record->number = ++coordinator->last_number;
}

static size_t address_bytes(const struct address_message *message) {
    return offsetof(struct address_message, address) + message->head.count;
}

void topology_take_address(struct round_coordinator *coordinator, struct node_record *record,
                           const struct address_message *message, size_t bytes) {
    if (!message_fits(&message->head, bytes, offsetof(struct address_message, address), 1) ||
        bytes > sizeof *message || message->topology != coordinator->topology ||
        message->number != record->number || record->address)
        return;
    struct address_message *own = malloc(bytes);
    if (!own) {
        topology_dissolve(coordinator);
        return;
    }
    memcpy(own, message, bytes);
    FOR_EACH_NODE_RECORD (other, coordinator) {
        if (other->address) {
            round_coordinator_send(coordinator, other, &own->head, bytes);
            round_coordinator_send(coordinator, record, &other->address->head,
                                   address_bytes(other->address));
        }
    }
    record->address = own;
}

bool topology_is_transferring(const struct round_coordinator *coordinator) {
    FOR_EACH_NODE_RECORD (record, coordinator)
        if (record->snapshot_transfer)
            return true;
    return false;
}

static bool is_overdue(struct round_coordinator *coordinator, uint64_t *give_up_ns) {
    if (!*give_up_ns)
        *give_up_ns = coordinator->now_ns + coordinator->transfer_timeout_ns;
    return round_coordinator_has_reached(coordinator, *give_up_ns);
}

void topology_watch(struct round_coordinator *coordinator) {
    coordinator->transfer_timeout_ns =
        MAX(coordinator->transfer_timeout_ns, coordinator->terms.eviction_ns);
    bool gives_up = attempt_is_exchanging(coordinator) &&
                    is_overdue(coordinator, &coordinator->attempt.give_up_ns);
    FOR_EACH_NODE_RECORD (record, coordinator)
        gives_up |= record->snapshot_transfer && is_overdue(coordinator, &record->give_up_ns);
    if (!gives_up)
        return;
    /* The transfer may have been slow and not stuck. */
    coordinator->transfer_timeout_ns =
        MIN(2 * coordinator->transfer_timeout_ns, ms_to_ns(UINT64_MAX));
    handle_failure(coordinator);
    round_coordinator_has_reached(coordinator, coordinator->form_at_ns);
}

/* A status that is one round behind will do. Otherwise the answer would change with each commit. */
bool topology_wants_snapshot(const struct round_coordinator *coordinator,
                             const struct node_record *record) {
    const struct node_status *node_status = &record->node_status;
    return node_status->seekers && node_status->model_epoch == coordinator->model_epoch &&
           !record->snapshot_transfer && (record->address || coordinator->node_record_count == 1);
}

static const struct node_record *find_snapshot_sender(const struct round_coordinator *coordinator,
                                                      const struct node_record *to) {
    FOR_EACH_NODE_RECORD (from, coordinator) {
        const struct snapshot *snapshot = &from->node_status.snapshot;
        if (from != to && from->address &&
            from->node_status.model_epoch == coordinator->model_epoch && snapshot->id &&
            snapshot->id != from->spent_snapshot &&
            snapshot->position.round >= to->node_status.floor)
            return from;
    }
    return NULL;
}

/* The receiver must not be about to miss a result, nor to learn that it has. */
static bool follows_results(const struct round_coordinator *coordinator,
                            const struct node_record *record) {
    return record->takes_part ||
           (!coordinator->attempt.ballot && node_record_is_current(coordinator, record));
}

void topology_transfer_snapshots(struct round_coordinator *coordinator) {
    FOR_EACH_NODE_RECORD (to, coordinator) {
        if (!topology_wants_snapshot(coordinator, to) || !follows_results(coordinator, to))
            continue;
        const struct node_record *from = find_snapshot_sender(coordinator, to);
        if (!from)
            continue;
        to->snapshot_transfer = round_coordinator_new_id(coordinator);
        to->give_up_ns = 0;
        struct snapshot_transfer_message order = {{MESSAGE_SNAPSHOT_TRANSFER},
                                                  to->snapshot_transfer,
                                                  from->number,
                                                  to->number,
                                                  from->node_status.snapshot};
        round_coordinator_send(coordinator, from, &order.head, sizeof order);
        round_coordinator_send(coordinator, to, &order.head, sizeof order);
    }
}

#include "daemon/cluster/mandate.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/macros.h"

/* By then every link that was broken during a pause has ended, and every live node has called. */
enum { SETTLING_INTERVALS = 5 };

struct known_node {
    struct list link;
    uint64_t id;
    enum {
        NODE_ABSENT, /* only etcd lists it */
        NODE_LEFT,   /* and is not released yet */
        NODE_LINKED,
        NODE_REPORTED,
    } state;
    uint64_t left_ns;
    bool is_listed, may_be_released;
};

#define FOR_EACH_KNOWN_NODE(name, mandate) \
    LIST_FOR_EACH_OF (struct known_node, name, &(mandate)->nodes)

void mandate_init(struct mandate *mandate, const struct mandate_port *port, uint64_t interval_ns) {
    *mandate = (struct mandate){port, interval_ns, .due_ns = NEVER_NS};
    list_init(&mandate->nodes);
}

static void forget(struct known_node *node) {
    list_remove(&node->link);
    free(node);
}

void mandate_clear(struct mandate *mandate) {
    FOR_EACH_KNOWN_NODE (node, mandate)
        forget(node);
    mandate_init(mandate, mandate->port, mandate->interval_ns);
}

static struct known_node *find(const struct mandate *mandate, uint64_t id) {
    FOR_EACH_KNOWN_NODE (node, mandate)
        if (node->id == id)
            return node;
    return NULL;
}

static struct known_node *find_or_add(struct mandate *mandate, uint64_t id) {
    struct known_node *node = find(mandate, id);
    if (!node && (node = calloc(1, sizeof *node))) {
        node->id = id;
        list_append(&mandate->nodes, &node->link);
    }
    return node;
}

void mandate_confirm(struct mandate *mandate, uint64_t revision, uint64_t asked_ns,
                     uint64_t lease_end_ns, const uint64_t *listed, size_t count) {
    /* News of a victory may be old, if the daemon was paused. */
    if (!mandate->revision)
        mandate->doubt_end_ns = NEVER_NS;
    mandate->revision = revision;
    FOR_EACH_KNOWN_NODE (node, mandate)
        node->is_listed = false;
    for (size_t index = 0; index < count; index++) {
        struct known_node *node = find_or_add(mandate, listed[index]);
        if (!node)
            return;
        node->is_listed = true;
    }
    mandate->lease_end_ns = lease_end_ns;
    FOR_EACH_KNOWN_NODE (node, mandate) {
        node->may_be_released |= node->state == NODE_LEFT && node->left_ns <= asked_ns;
        if (node->state == NODE_ABSENT && !node->is_listed && node->left_ns <= asked_ns)
            forget(node);
    }
}

bool mandate_note_arrival(struct mandate *mandate, uint64_t id) {
    struct known_node *node = find_or_add(mandate, id);
    if (!node)
        return false;
    /* Its earlier reports are void. */
    if (node->state == NODE_LEFT)
        mandate->port->released(mandate, id);
    node->state = NODE_LINKED;
    mandate->due_ns = 0;
    return true;
}

void mandate_note_report(struct mandate *mandate, uint64_t id) {
    struct known_node *node = find(mandate, id);
    if (node && node->state == NODE_LINKED)
        node->state = NODE_REPORTED;
    mandate->due_ns = 0;
}

void mandate_note_departure(struct mandate *mandate, uint64_t id, uint64_t now_ns) {
    struct known_node *node = find(mandate, id);
    if (!node)
        return;
    node->state = mandate->is_serving ? NODE_LEFT : NODE_ABSENT;
    node->left_ns = now_ns;
    node->may_be_released = false;
    mandate->due_ns = 0;
}

bool mandate_awaits_other(const struct mandate *mandate, uint64_t id) {
    FOR_EACH_KNOWN_NODE (node, mandate)
        if (node->id != id && node->state == NODE_ABSENT)
            return !mandate->has_gathered;
    return false;
}

static bool has_reached(struct mandate *mandate, uint64_t time_ns) {
    return clock_has_reached(mandate->advanced_ns, time_ns, &mandate->due_ns);
}

static bool may_have_rival(struct mandate *mandate) {
    FOR_EACH_KNOWN_NODE (node, mandate) {
        /* Until it reports, it may not know that it is admitted, and may stand. */
        if (node->state == NODE_LINKED && mandate->has_gathered)
            return true;
        if (node->state >= NODE_LINKED)
            continue;
        enum death death = mandate->port->look_up(mandate, node->id);
        if (death == DEATH_UNKNOWN || (death == DEATH_BEING_CHECKED && node->state != NODE_LEFT))
            return true;
    }
    uint64_t heard_ns = mandate->port->earliest_heard_ns(mandate);
    return heard_ns != NEVER_NS &&
           has_reached(mandate, heard_ns + MANDATE_INTERVALS * mandate->interval_ns);
}

static void turn(struct mandate *mandate, bool is_serving) {
    if (is_serving == mandate->is_serving)
        return;
    mandate->is_serving = is_serving;
    mandate->began_ns = mandate->advanced_ns;
    mandate->has_gathered = false;
    FOR_EACH_KNOWN_NODE (node, mandate)
        node->state = node->state >= NODE_LINKED ? NODE_LINKED : NODE_ABSENT;
    mandate->port->turned(mandate);
}

static void release_nodes(struct mandate *mandate, bool has_lease) {
    FOR_EACH_KNOWN_NODE (node, mandate) {
        if (node->state >= NODE_LINKED)
            continue;
        bool is_dead = mandate->port->look_up(mandate, node->id) == DEATH_CERTAIN;
        if (node->state == NODE_LEFT && (is_dead || (node->may_be_released && has_lease))) {
            node->state = NODE_ABSENT;
            mandate->port->released(mandate, node->id);
        }
        if (is_dead)
            forget(node);
    }
}

static enum attendance take_attendance(struct mandate *mandate) {
    if (!mandate->is_serving)
        return ATTENDANCE_UNKNOWN;
    bool has_all = true;
    FOR_EACH_KNOWN_NODE (node, mandate)
        has_all &= node->state == NODE_REPORTED;
    mandate->has_gathered |=
        has_all ||
        has_reached(mandate, mandate->began_ns + SETTLING_INTERVALS * mandate->interval_ns);
    if (!mandate->has_gathered)
        return ATTENDANCE_GATHERING;
    /* If all leases ran out together, the other nodes need a moment to enter the list again. */
    return has_all && has_reached(mandate, mandate->began_ns + MIN(mandate->interval_ns, NS_PER_S))
               ? ATTENDANCE_COMPLETE
               : ATTENDANCE_UNKNOWN;
}

void mandate_advance(struct mandate *mandate, uint64_t now_ns) {
    mandate->due_ns = NEVER_NS;
    if (!mandate->revision)
        return;
    /* After a pause, what the nodes sent long ago would pass for signs of life. */
    if (now_ns - mandate->advanced_ns > MANDATE_INTERVALS * mandate->interval_ns)
        mandate->doubt_end_ns =
            MAX(mandate->doubt_end_ns, now_ns + SETTLING_INTERVALS * mandate->interval_ns);
    mandate->advanced_ns = now_ns;
    mandate->due_ns = now_ns + mandate->interval_ns;
    bool has_lease = !has_reached(mandate, mandate->lease_end_ns);
    if (has_lease)
        mandate->doubt_end_ns = 0;
    turn(mandate,
         has_lease || (has_reached(mandate, mandate->doubt_end_ns) && !may_have_rival(mandate)));
    release_nodes(mandate, has_lease);
    enum attendance attendance = take_attendance(mandate);
    if (attendance != mandate->attendance) {
        mandate->attendance = attendance;
        mandate->port->attendance_changed(mandate);
    }
}

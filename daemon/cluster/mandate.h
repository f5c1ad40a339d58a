/* Decides when an elected coordinator may serve, and when it may go on without a node.
 *
 * It cannot tell an etcd that is down from one that it is cut off from. But only a node that has no
 * coordinator stands for election. So it serves while its lease lasts, and beyond that while it
 * hears from every node that etcd last listed. And it goes on without a node only once etcd has
 * named it again since that node left, or the node is known to be dead. A round needs all its nodes
 * until then, so no clock decides whether two coordinators commit different results.
 *
 * A mandate does no I/O. Its owner passes events in, then calls mandate_advance, and calls that
 * again at `due_ns`. */
#pragma once

#include "daemon/cluster/cluster.h"

/* Heartbeat intervals in a lease, and in the silence that ends a coordinator without one. A node
 * gives its coordinator up after five, of which one may have passed before the cut. */
enum { MANDATE_INTERVALS = 3 };

struct mandate;

/* None of these may call back into the mandate. */
struct mandate_port {
    /* When the most silent of the other linked nodes was last heard; NEVER_NS if there is none. */
    uint64_t (*earliest_heard_ns)(struct mandate *mandate);
    enum death (*look_up)(struct mandate *mandate, uint64_t id);
    /* `is_serving` has changed. When it ends, all that the nodes have reported must be dropped. */
    void (*turned)(struct mandate *mandate);
    /* It may go on without that node. */
    void (*released)(struct mandate *mandate, uint64_t id);
    void (*attendance_changed)(struct mandate *mandate);
};

struct mandate {
    const struct mandate_port *port;
    uint64_t interval_ns;
    uint64_t revision; /* of its election; 0 while it is not the coordinator */
    bool is_serving;
    enum attendance attendance;
    uint64_t due_ns;

    struct list nodes;
    uint64_t lease_end_ns;
    uint64_t began_ns, advanced_ns;
    uint64_t doubt_end_ns; /* until then, only a lease will do */
    bool has_gathered;
};

void mandate_init(struct mandate *mandate, const struct mandate_port *port, uint64_t interval_ns);
/* Another daemon has been elected, or this one is stopping. It makes no callback. */
void mandate_clear(struct mandate *mandate);

/* etcd has named this daemon, and listed these nodes, at some time after `asked_ns`. */
void mandate_confirm(struct mandate *mandate, uint64_t revision, uint64_t asked_ns,
                     uint64_t lease_end_ns, const uint64_t *listed, size_t count);
/* A node has linked. Returns false if memory is short. */
bool mandate_note_arrival(struct mandate *mandate, uint64_t id);
/* It has told all that it had to tell at its admission. */
void mandate_note_report(struct mandate *mandate, uint64_t id);
void mandate_note_departure(struct mandate *mandate, uint64_t id, uint64_t now_ns);
/* Whether it is still gathering the nodes, and lacks one other than that. */
bool mandate_awaits_other(const struct mandate *mandate, uint64_t id);

void mandate_advance(struct mandate *mandate, uint64_t now_ns);

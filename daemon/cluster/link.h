/* One authenticated TCP connection between daemons, watched by heartbeats. Callbacks come from the
 * loop and never from within these calls. They may free the link or hand it on. */
#pragma once

#include "daemon/cluster/byte_queue.h"
#include "daemon/cluster/cluster.h"
#include "daemon/cluster/seal.h"

enum { HEARTBEATS_PER_LIMIT = 5 };

/* What all of a daemon's links have in common. */
struct link_terms {
    struct loop *loop;
    const struct key *key;
    struct proof self;
    struct cluster_events *events;
    bool trusts_network;
};

enum link_end {
    LINK_ABSENT,   /* nothing listens there */
    LINK_CLOSED,   /* by the other side or the network */
    LINK_SILENT,   /* for the heartbeat limit, or for too long in the handshake */
    LINK_REJECTED, /* by this side, for what it received or could not send */
};

struct link;

struct link_events {
    /* Both sides have proved themselves. Nothing may be sent before. */
    void (*opened)(struct link *link);
    /* The payload follows the frame. */
    void (*received)(struct link *link, struct frame *frame);
    /* The link must be freed. `fate` completes a sentence about the other side. */
    void (*ended)(struct link *link, enum link_end end, const char *fate);
};

struct link {
    const struct link_events *events;
    void *owner;
    uint64_t other_id; /* once it is open */
    uint64_t heard_ns;
    bool was_closed_in_order; /* by the other side, once it was open: not reset, nor timed out */
    struct loop_watch socket;

    /* The rest is the link's own. */
    const struct link_terms *terms;
    enum { LINK_GREETING, LINK_PROVING, LINK_OPEN } stage;
    bool is_caller, is_reading, is_freed, cannot_send;
    int send_error;
    struct greeting greeting;
    struct seal seal_out, seal_in;
    struct byte_queue output, input;
    struct loop_timer timer;
    uint64_t patience_ns, interval_ns, sent_ns;
};

/* These return NULL when memory is short. The handshake may take `patience_ns`. */
struct link *link_call(const struct link_terms *terms, const struct net_address *address,
                       uint64_t patience_ns, const struct link_events *events, void *owner);
/* Takes the descriptor, even when it fails. */
struct link *link_answer(const struct link_terms *terms, int fd, uint64_t patience_ns,
                         const struct link_events *events, void *owner);
/* Sends what the socket takes at once, and closes it. Sets *link to NULL, which it may be already.
 */
void link_free(struct link **link);
/* The same, but the other side sees a reset. */
void link_reset(struct link **link);

/* Fills in the view's state. The link may be NULL. */
void link_describe(const struct link *link, struct link_view *view);

/* What cannot be queued ends the link. */
void link_send(struct link *link, enum frame_kind kind, uint64_t epoch, const void *payload,
               size_t bytes);

/* The one place where an accumulator's rounds are closed and committed: on the cluster's
 * coordinator, or in a daemon that stands alone.
 *
 * A round coordinator does no I/O. Its owner passes messages in, then calls
 * round_coordinator_advance, and calls that again at `due_ns`. */
#pragma once

#include "base/list.h"
#include "daemon/cluster/attendance.h"
#include "daemon/elastic/messages.h"

enum { ROUND_COORDINATOR_HISTORY = 1024 };

/* The round coordinator's record of one node's participant. */
struct node_record {
    struct list link;
    uint64_t node;
    struct node_status node_status;
    struct cluster_status last_sent;

    uint32_t number;                 /* in the topology, from 1; 0 for none */
    struct address_message *address; /* NULL until the node's transport is open */
    bool has_exchanged;              /* the node has completed an exchange */
    /* The node has reached the head since it joined. Until then none of its members counts as in
     * step. */
    bool has_caught_up;
    bool takes_part;            /* in the attempt */
    struct receipt *part;       /* the node's part of the receipt, once it has summed */
    uint64_t snapshot_transfer; /* the id of the transfer to this node, or 0 */
    uint64_t give_up_ns;        /* when that transfer times out; 0 until its timer starts */
    uint64_t spent_snapshot;
};

struct round_coordinator {
    /* Sends a message to a node. It must not call back into the round coordinator. */
    void (*tell)(struct round_coordinator *coordinator, uint64_t node,
                 const struct message *message, size_t bytes);
    uint64_t incarnation, serial;
    uint64_t now_ns, due_ns;
    uint64_t wall_offset_ns;    /* from `now_ns` to the wall clock; set by the owner */
    enum attendance attendance; /* set by the owner */
    struct list records;
    uint32_t node_record_count;
    struct terms terms;
    struct tuning tuning;

    uint64_t model_epoch;
    struct position first, head;
    uint64_t lost_versions; /* lost when the model epoch began */
    bool is_model_lost;
    /* This round coordinator has committed the head, and has ordered no result after it. Otherwise
     * some node may hold such a result, and another round coordinator may go on from that. */
    bool may_extend_branch;
    struct commit {
        uint64_t round, stamp;
    } history[ROUND_COORDINATOR_HISTORY]; /* of this model epoch, by round */
    enum { RECOVERY_AHEAD, RECOVERY_UNDER_WAY, RECOVERY_OVER } recovery;
    uint64_t recovery_end_ns, recovery_size;
    /* The best model that has gone missing in this model epoch. */
    struct position missing;
    /* The version that is expected back, and until when. */
    uint64_t missing_version, missing_until_ns;
    uint64_t stale_snapshots;
    uint64_t leader; /* the id of the leader's participant */

    bool is_open; /* the first members have come */
    uint64_t started_through, closed_through;
    struct round_clock {
        uint64_t deadline_ns; /* 0 until the first gradient */
        bool has_expired;
    } clocks[ROUND_WINDOW];

    uint64_t last_ballot;
    struct {
        uint64_t ballot, stamp; /* 0 while there is none */
        uint32_t node_count;
        struct position result; /* once the exchange has been ordered */
        uint64_t give_up_ns;
    } attempt;

    uint64_t topology;
    uint32_t last_number;
    uint64_t form_at_ns;
    uint64_t transfer_timeout_ns; /* how long a transfer may take */
    uint32_t failures;            /* how many topologies in a row have failed */
    uint64_t failing_since_ns;
};

#define FOR_EACH_NODE_RECORD(name, coordinator) \
    LIST_FOR_EACH_OF (struct node_record, name, &(coordinator)->records)

/* `incarnation` is random. */
void round_coordinator_init(struct round_coordinator *coordinator, uint64_t incarnation,
                            void (*tell)(struct round_coordinator *, uint64_t,
                                         const struct message *, size_t));
void round_coordinator_deinit(struct round_coordinator *coordinator);

struct node_record *round_coordinator_find(const struct round_coordinator *coordinator,
                                           uint64_t node, uint64_t id);
/* Whether the message is a valid node status, as a participant's first message must be. */
bool round_coordinator_is_node_status(struct message *message, size_t bytes);
void round_coordinator_receive(struct round_coordinator *coordinator, uint64_t node,
                               struct message *message, size_t bytes);
void round_coordinator_lose_node(struct round_coordinator *coordinator, uint64_t node);
/* Once no node records are left, the round coordinator is finished. */
void round_coordinator_advance(struct round_coordinator *coordinator, uint64_t now_ns);

/* The rest is for the round coordinator's own files. */

/* Removes the participant. If `status` is a failure, this thread's last error tells it why. */
void round_coordinator_dismiss(struct round_coordinator *coordinator, struct node_record *record,
                               int status);
/* Returns an id that is not 0, and differs from every other that any round coordinator gives. */
uint64_t round_coordinator_new_id(struct round_coordinator *coordinator);
/* Whether that time has come. If not, `due_ns` is set so that the coordinator advances then. */
bool round_coordinator_has_reached(struct round_coordinator *coordinator, uint64_t time_ns);
void round_coordinator_send(struct round_coordinator *coordinator, const struct node_record *to,
                            struct message *message, size_t bytes);

/* Whether the node has caught up with the head. */
static inline bool node_record_is_current(const struct round_coordinator *coordinator,
                                          const struct node_record *record) {
    return record->node_status.model_epoch == coordinator->model_epoch &&
           positions_match(record->node_status.position, coordinator->head);
}

/* What daemons tell each other about groups. CLUSTER_VERSION covers all of it.
 *
 * Only a join goes through the coordinator. From then on a group's nodes talk directly.
 */
#pragma once

#include <string.h>

#include "base/process.h"
#include "base/rank_set.h"
#include "daemon/cluster/node.h"
#include "daemon/core/whereabouts.h"
#include "daemon/internode/vote.h"
#include "daemon/transport/transport.h"
#include "shm/ring.h"

enum message_type {
    /* To the coordinator, and from it. */
    MESSAGE_ARRIVAL_REPORT = 1,
    MESSAGE_RANK_TABLE,
    MESSAGE_REFUSAL,
    /* Between the nodes of a group. */
    MESSAGE_OPEN,
    MESSAGE_FAILED,
    MESSAGE_LEFT,
    MESSAGE_SPLIT_OFFER,
    MESSAGE_STALL_QUERY,
    MESSAGE_STALL_ANSWER,
    MESSAGE_WAIT_REPORT,
    MESSAGE_PAIR,
    /* For the monitor. */
    MESSAGE_STALL_REQUEST, /* to a group's other nodes; its count is the set of stalled channels */
    MESSAGE_STALL_REPORT,
    MESSAGE_ABSENTEES, /* to the coordinator, and back */
    MESSAGE_VOTE,      /* between the nodes of a group */
    MESSAGE_WHEREABOUTS,
    MESSAGE_WAITS_REQUEST, /* its count is a channel */
    MESSAGE_WAITS,
    /* Between the nodes of a group. Their count is the request's number. */
    MESSAGE_LEASE_REQUEST,
    MESSAGE_LEASE_GRANT,
    MESSAGE_FIRST_OF_ACCUMULATORS = 256, /* see elastic/messages.h */
};

/* Every message starts with this. */
struct message {
    uint32_t type;
    uint32_t count; /* of what follows the fixed part */
    uint64_t id;    /* the group's; with the coordinator, the node's own number for the join */
};

struct join_key {
    uint32_t uid;
    char job[NAME_BYTES], name[NAME_BYTES];
};

static inline bool join_keys_match(const struct join_key *a, const struct join_key *b) {
    return a->uid == b->uid && strcmp(a->job, b->job) == 0 && strcmp(a->name, b->name) == 0;
}

struct arrived_rank {
    uint32_t rank;
    int32_t pid;
};

enum arrival_report_state {
    ARRIVAL_REPORT_WAITING,
    ARRIVAL_REPORT_EXPIRED, /* a rank's deadline has passed */
    ARRIVAL_REPORT_FAILED,
    ARRIVAL_REPORT_CLOSED, /* it has been settled on the node */
};

/* All that a node knows of one join. It replaces the last, so a new coordinator needs nothing else.
 */
struct arrival_report {
    struct message head;
    uint64_t timeout_ns, gpu_staging_bytes;
    struct join_key key;
    uint32_t state, size, options;
    int32_t status;
    char text[ERROR_TEXT_BYTES];
    struct waiters waiters;
    struct arrived_rank local_ranks[];
};

struct rank_table_rank {
    uint32_t node; /* nodes are in the order of their lowest rank */
    int32_t pid;
};

/* A join is complete. It has `count` nodes, and after them a rank_table_rank for each rank. */
struct rank_table_message {
    struct message head;
    uint64_t group_id, gpu_staging_bytes;
    struct join_key key;
    uint32_t size, options;
    struct node nodes[];
};

struct refusal_message {
    struct message head;
    struct join_key key;
    int32_t status;
    char text[ERROR_TEXT_BYTES];
};

struct open_message {
    struct message head;
    char address[TRANSPORT_ADDRESS_BYTES]; /* only `count` of them travel */
};

/* How far a node had got with each channel's operations, and then with the group's splits. */
enum { PROGRESS_OF_SPLITS = MAX_CHANNELS, PROGRESS_COUNT };

/* The node does no more work for the group. What it had finished can still finish everywhere. */
struct failed_message {
    struct message head;
    uint64_t finished_until[PROGRESS_COUNT];
    uint64_t last_passed[MAX_CHANNELS]; /* see proxy_channel_last_passed */
    struct failure failure;
};

/* All of the node's ranks have died or left. */
struct left_message {
    struct message head;
    struct rank_set gone; /* those that no shrink has counted on */
    uint64_t is_voting;   /* it sees a shrink through, and then sends this again */
};

struct offered_rank {
    uint32_t rank;
    int32_t color, key;
};

/* The colours and keys of a node's ranks, for one split. */
struct split_offer {
    struct message head;
    uint64_t number; /* of the split */
    struct offered_rank local_ranks[];
};

/* Where a node stands in a shrink. It replaces the last. */
struct vote_message {
    struct message head;
    uint64_t timeout_ns; /* what is left until the earliest deadline that it knows */
    struct vote vote;
};

/* Who is holding this operation up? The answer fills in the sets. */
struct stall_query_message {
    struct message head;
    uint64_t sequence;
    uint32_t channel, serial;
    struct rank_set absent, slow; /* a rank in both waits for another channel */
    struct waiters waiters;
};

/* Only `count` bytes of the stack travel. */
struct whereabouts_message {
    struct message head;
    uint32_t rank;
    struct whereabouts whereabouts;
};

/* A node's answer to MESSAGE_WAITS_REQUEST: `count` operations, from the one before `end` back. */
struct waits_message {
    struct message head;
    uint64_t end;
    uint32_t channel;
    /* How long its last two ranks waited until all nodes had called it. No clock is shared. */
    struct last_waits {
        uint32_t last_rank, last_us;
        uint32_t second_us; /* UINT32_MAX if it has one rank */
    } operations[];
};

struct wait_report_message {
    struct message head;
    struct wait_report wait_report;
};

/* The sender has formed its half of a pair. */
struct pair_message {
    struct message head;
    uint32_t own, peer; /* the ranks on the sender's node and on the receiver's */
};

/* Where each channel of a group stands on one node, and who there holds it up. */
struct stall_report {
    struct message head;
    struct stall_report_channel {
        uint64_t sequence;  /* of the first operation that has not ended */
        uint64_t waited_ns; /* 0 if no rank there has called it */
        uint32_t kind, is_on_gpu;
        struct site_text site; /* of the first rank there to have called it */
    } channels[MAX_CHANNELS];
    struct stall_report_rank {
        uint32_t absent, slow; /* sets of channels; where it is in both, it waits for another */
        struct process process;
    } local_ranks[];
};

/* The answer fills in the set, which is empty if the coordinator knows no such join. */
struct absentees_message {
    struct message head;
    struct join_key key;
    struct rank_set absent;
};

/* Whether a message has the fixed part, and then exactly `count` items. */
static inline bool message_fits(const struct message *message, size_t bytes, size_t fixed_bytes,
                                size_t item_bytes) {
    return bytes >= fixed_bytes && bytes - fixed_bytes == message->count * item_bytes;
}

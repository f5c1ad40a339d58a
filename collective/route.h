/* One node's part in one round of an operation between nodes, for host and GPU memory alike.
 *
 * The node packs its ranks' inputs into its outbox, reducing them if the collective reduces, and
 * exchanges that with every other node. A large allreduce, reduce or broadcast gives each node a
 * piece to combine, and a second exchange spreads the pieces, so that a node sends 2(K-1)/K of the
 * buffer. A small one goes directly, in one exchange. Partials are combined in node order either
 * way, so the bits are the same. Only the last step writes to the ranks' memory.
 *
 * Nothing here does I/O: the caller's `struct carrier` runs the tasks, sends and receives. */
#pragma once

#include "collective/placement.h"
#include "collective/shape.h"
#include "kernels/task.h"

/* A message costs about as much as sending ROUTE_MESSAGE_COST_BYTES more. So a round whose partial
 * is no larger goes directly, as long as a node receives no more than ROUTE_MOST_DIRECT_BYTES. */
#define ROUTE_MESSAGE_COST_BYTES (4 * KIB)
#define ROUTE_MOST_DIRECT_BYTES (256 * KIB)

enum route_step { ROUTE_PACK, ROUTE_EXCHANGE, ROUTE_COMBINE, ROUTE_SPREAD, ROUTE_DELIVER };

/* In an exchange, each other node gets one send and one receive, though they may be empty. */
struct carrier {
    void (*run)(struct carrier *carrier, const struct task *task);
    void (*send)(struct carrier *carrier, uint32_t node, const char *data, uint64_t bytes);
    void (*receive)(struct carrier *carrier, uint32_t node, char *data, uint64_t bytes);
    /* Where a local rank has this round of a cell. */
    char *(*locate)(struct carrier *carrier, enum side side, uint32_t local_rank, uint32_t cell);
    const char **sources; /* for one task: as many as local ranks, or as nodes */
    char **destinations;
    uint64_t *weights;
    const struct descriptor *local_ranks;
};

struct route {
    const struct placement *placement;
    struct descriptor call;
    uint64_t count;         /* of each cell */
    uint32_t size;          /* bytes in an element */
    uint32_t packed_size;   /* the same between nodes */
    uint64_t piece_count;   /* a node's share, or 0 if the round goes directly */
    uint64_t inbox, spread; /* offsets in scratch, which starts with the outbox */
    uint64_t scratch_bytes;
    char *scratch; /* the caller's to set */
    char *outbox;  /* NULL if it is in scratch */
};

/* Whether partials are wider than the call's type, so that the outbox is larger than the input. */
bool route_has_wide_partials(const struct descriptor *call, bool is_wide);

/* `is_wide` sends partials of 16-bit floats as f32. */
void route_init(struct route *route, const struct placement *placement,
                const struct descriptor *call, uint64_t bytes, bool is_wide);
/* For an allreduce without wide partials. The outbox is there and not in scratch, and the result
 * is delivered to it in place of the ranks. */
void route_use_outbox(struct route *route, char *outbox);
/* What ROUTE_PACK does for such an allreduce, with no operands counted yet. */
struct task route_packing_task(const struct descriptor *call, uint32_t ranks, uint64_t count,
                               const char *const *sources, char *const *destinations);
void route_take(const struct route *route, enum route_step step, struct carrier *carrier);
/* The two halves of ROUTE_EXCHANGE. The first may come before ROUTE_PACK. */
void route_post_receives(const struct route *route, struct carrier *carrier);
void route_post_sends(const struct route *route, struct carrier *carrier);

/* In place of ROUTE_EXCHANGE, each node may get every other's *contribution*: all that that sends
 * to anyone. It is `bytes` long, from `offset` in its sender's scratch. */
struct contribution {
    uint64_t offset, bytes;
};
struct contribution route_contribution(const struct route *route, uint32_t node);
/* A bound on those that is the same on every node. */
uint64_t route_largest_contribution(const struct route *route);
/* Copies this node's part of one into scratch, which must be host memory. */
void route_take_contribution(const struct route *route, uint32_t node, const char *data);

/* For a transport that sums by itself: after ROUTE_PACK the outbox holds `count` partials, and this
 * delivers them once they have been replaced by their combination over all nodes. */
void route_deliver_outbox(const struct route *route, struct carrier *carrier);

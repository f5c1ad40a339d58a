/* Gives each node of a group every node's envelope, in a logarithmic number of steps.
 *
 * This is Bruck's allgather. A node keeps envelopes in the order of their distance ahead of it. In
 * each step it sends the n that it has to the node n behind it, and gets as many from the node n
 * ahead. Nothing is combined on the way, so the steps have no effect on a result's bits. They
 * depend only on the number of nodes, so calls that differ still meet. */
#pragma once

#include "collective/placement.h"
#include "daemon/transport/transport.h"

struct envelope {
    uint64_t bytes;
    char data[]; /* padded to 8 bytes */
};

struct envelopes {
    const struct placement *placement;
    size_t stride; /* the room for one */
    char *memory;  /* where they lie back to back */
    struct envelope **by_distance;
    uint32_t held; /* those that were here before this step */
    uint64_t tag;
    size_t received;
    struct transport_batch batch;
};

/* `most_bytes` is for one envelope's data. It needs envelopes_deinit even after a failure. */
int envelopes_init(struct envelopes *envelopes, const struct placement *placement,
                   size_t most_bytes);
void envelopes_deinit(struct envelopes *envelopes);

/* Fill in this node's own before envelopes_send. The others are there once all have arrived. */
static inline struct envelope *envelope_of(const struct envelopes *envelopes, uint32_t node) {
    const struct placement *placement = envelopes->placement;
    return envelopes->by_distance[(node + placement->nodes - placement->own) % placement->nodes];
}

void envelopes_send(struct envelopes *envelopes, struct transport *transport, uint64_t tag);

enum envelopes_state { ENVELOPES_WAIT, ENVELOPES_MOVED, ENVELOPES_ARRIVED, ENVELOPES_GARBLED };
enum envelopes_state envelopes_advance(struct envelopes *envelopes, struct transport *transport);

/* One piece of a participant's work on the transport: an exchange of sums, or either end of a
 * snapshot transfer.
 *
 * In an exchange each node gets one piece of every sum, adds those up, and sends it to all.
 * Pieces go in chunks, so that the summing overlaps the sending.
 */
#pragma once

#include "base/error.h"
#include "daemon/elastic/participant/round_buffer.h"
#include "daemon/event/loop.h"
#include "kernels/weighted_sum.h"

enum { PROXY_TRANSFER_MOST_CHUNKS = 64 };

struct round_proxy;

/* Lives in whatever the loop hands to the proxy's thread, on which it is run. */
struct proxy_order {
    void (*run)(struct round_proxy *proxy, struct proxy_order *order);
    struct list link;
};

struct proxy_transfer {
    const struct work *work;
    uint32_t number;                  /* this node's */
    struct weighted_sum weighted_sum; /* without the sources */
    char *data;                       /* the scratch, or the state */
    uint64_t bytes;
    const char *sum; /* NULL if the node has none */
    struct loop_call done;
    int status;
    struct error_copy reason;

    /* The proxy's. */
    struct proxy_order order;
    struct list link;
    uint64_t next; /* chunk */
    bool has_credit;
    struct transport_batch arrivals[PROXY_TRANSFER_MOST_CHUNKS], credits, rest;
};

enum proxy_transfer_state { PROXY_TRANSFER_WAITS, PROXY_TRANSFER_MOVED, PROXY_TRANSFER_ENDED };

void proxy_transfer_begin(struct proxy_transfer *transfer, struct transport *transport);
enum proxy_transfer_state proxy_transfer_step(struct proxy_transfer *transfer,
                                              struct transport *transport);

/* The thread that carries an accumulator's sums and snapshots between nodes, through a transport of
 * its own. These calls are for the loop's thread, and take effect in order. */
#pragma once

#include "daemon/elastic/proxy_transfer.h"

struct opening {
    struct loop_call done; /* on the loop's thread, whatever happens */
    void *owner;
    uint64_t topology; /* 0 only to close the last */
    uint32_t number;
    struct net_address own;
    const struct cluster_options *options;

    int status;
    struct error_copy reason;
    size_t bytes;
    char address[TRANSPORT_ADDRESS_BYTES];
    struct proxy_order order;
};

int round_proxy_start(struct loop *loop, struct round_proxy **proxy);
/* Its transfers fail. Sets *proxy to NULL, which it may be already. */
void round_proxy_stop(struct round_proxy **proxy);

/* Ends the transport that it has, which fails the transfers, and opens another. */
void round_proxy_open(struct round_proxy *proxy, struct opening *opening);
int round_proxy_connect(struct round_proxy *proxy, uint32_t number, const void *address,
                        size_t bytes);
void round_proxy_send(struct round_proxy *proxy, struct proxy_transfer *transfer);

/* Tagged messages in host memory between the daemons of one group. They go over TCP, sealed
 * unless the network is trusted, and only then through UCX: see README.md here.
 *
 * A transport belongs to one thread, and to one group, so that it can be torn down whatever is
 * under way. Nodes are numbered within the group.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "daemon/config/options.h"

enum {
    TRANSPORT_TAG_BITS = 54,
    TRANSPORT_MOST_NODES = 1 << (64 - TRANSPORT_TAG_BITS),
    TRANSPORT_ADDRESS_BYTES = 8192,
};

struct transport;

/* Transfers that are waited for together. One that fails stays pending, and shows in
 * transport_failure. */
struct transport_batch {
    uint32_t pending;
};

/* Call once, before any thread starts, since UCX reads some settings from the environment. */
void transport_prepare(void);

/* `own` is the address by which other nodes reach this one. It may take milliseconds. */
int transport_new(const struct cluster_options *options, const struct net_address *own,
                  uint32_t own_node, uint32_t node_count, struct transport **transport);
/* Needs no peer's help. Afterwards nothing touches the memory or the batches of its transfers. */
void transport_free(struct transport *transport);

/* At most TRANSPORT_ADDRESS_BYTES, for the other nodes' transport_connect. */
const void *transport_address(const struct transport *transport, size_t *bytes);
/* It waits for no answer, so a failure lies in this node or in the settings, and is never
 * GRADBUS_EPEER_LOST. */
int transport_connect(struct transport *transport, uint32_t node, const void *address,
                      size_t bytes);

/* For memory that carries many messages. UCX's own cache of registrations is off, so over RDMA it
 * would register that for each one. If this fails it still does, so a failure is only logged. */
void transport_register(struct transport *transport, void *data, size_t bytes);
/* Call this before freeing that memory, with no transfer in it, unless the transport has gone. */
void transport_unregister(struct transport *transport, const void *data);

/* A message may be empty, and may arrive before its receive. Once a send has ended, the message
 * arrives as long as both transports live and make progress.
 *
 * The tag modulo MAX_NETWORK_THREADS chooses the thread, and 0 is the caller's own. The connection
 * for any other is made only once both nodes have a transfer for it. */
void transport_send(struct transport *transport, uint32_t node, uint64_t tag, const void *data,
                    size_t bytes, struct transport_batch *batch);
/* Any other length than `bytes` is a failure. With `received`, a shorter one is stored there. */
void transport_receive(struct transport *transport, uint32_t node, uint64_t tag, void *data,
                       size_t bytes, size_t *received, struct transport_batch *batch);

/* Returns whether anything moved. */
bool transport_progress(struct transport *transport);
/* 0, or the first failure as this thread's last error, with the node that it concerns. A lost node
 * counts only once a transfer needs it. One that goes before it has connected may never be missed
 * here, so the owner must also listen to the cluster. A failed receive's memory holds anything. */
int transport_failure(const struct transport *transport, uint32_t *node);

/* Becomes readable when there is progress to make, once armed. Arming fails if there is some now.
 */
int transport_fd(const struct transport *transport);
bool transport_arm(struct transport *transport);

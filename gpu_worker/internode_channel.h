/* Runs a worker channel's operations in a group that spans nodes.
 *
 * A round is packed into scratch, exchanged through NCCL or the host when its turn has come, and
 * delivered to the ranks. Two rounds are under way at once, so packing and delivery overlap with
 * the network. NCCL touches only scratch, on streams of its own, so a stuck exchange holds up no
 * rank's memory. */
#pragma once

#include "gpu_worker/worker_channel.h"

int internode_channel_new(struct worker_channel *channel, const struct order_message *order,
                          struct internode_channel **internode);
/* Aborts whatever is under way. */
void internode_channel_free(struct internode_channel *internode);

/* Starts an operation whose descriptors have just been gathered. */
void internode_channel_begin(struct internode_channel *internode);
/* Returns a worker_channel_state, or a failure for the group. */
int internode_channel_step(struct internode_channel *internode);
/* Takes a step for a group that has failed. The channel closes once the other nodes need nothing
 * more from this node. */
enum worker_channel_state internode_channel_shut_down(struct internode_channel *internode);

/* Renews the lease of a group's ranks that run NCCL: see libclient/gpu/nccl_lease.h.
 *
 * The daemon passes the ranks' latest request to every other node. A node answers unless a rank
 * there is about to abort, and the ranks are granted the highest request that all have answered. */
#pragma once

#include "daemon/internode/internode.h"

void lease_init(struct internode *internode);
/* Looks for requests from now on, until the group fails. */
void lease_start(struct internode *internode);
/* A MESSAGE_LEASE_REQUEST or a MESSAGE_LEASE_GRANT. */
void lease_take_message(struct internode_peer *peer, const struct message *message);

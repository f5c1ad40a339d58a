/* Tells a group's other nodes where this node's late ranks are, and keeps what they have told. */
#pragma once

#include "daemon/core/inquiry.h"
#include "daemon/internode/internode.h"

/* Sent before the answer that names those ranks, so that it is there first. */
void remote_whereabouts_send(struct internode_peer *peer, const struct inquired *inquired);
void remote_whereabouts_take_message(struct internode_peer *peer, const struct message *message,
                                     size_t bytes);

/* For a rank on any node. False if it has gone, or its node has not told of it lately. */
bool whereabouts_of_rank(struct group *group, uint32_t rank, struct whereabouts *whereabouts);

/* A rank's side of a host operation in a group that spans nodes. Either the ranks assist, as in
 * collective/assist.h, or they only move their ordinary memory through staging. */
#pragma once

#include "libclient/core/channel.h"

enum internode_step { INTERNODE_IDLE, INTERNODE_MOVED, INTERNODE_DONE };

/* For a collective that has host data to move. */
bool internode_offers_to_assist(const struct channel *channel, const struct collective *collective);

/* Takes a step in the oldest collective, which is not known to be a mismatch. */
enum internode_step internode_advance(struct channel *channel, const struct collective *collective,
                                      enum verdict verdict, bool works);

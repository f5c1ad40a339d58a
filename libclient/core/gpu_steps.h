/* A rank's side of a channel's oldest operation, if that runs on a GPU. The host only follows it.
 * Each call returns false if there was no step to take. */
#pragma once

#include "libclient/core/channel.h"

/* Takes a step in an operation that involves a stream, once all descriptors are there. The GPU
 * worker is dead before its failure shows, so what it has committed by then is final. */
bool follow_gpu(struct channel *channel, const struct collective *collective, bool agrees);
/* Takes a step in an operation that runs on the ranks' own streams. On one node they need no ring,
 * so it may have succeeded before it is published. */
bool follow_gate(struct channel *channel, const struct collective *collective);

/* What becomes of a channel's collectives, with their streams and buffers, after a failure. */
#pragma once

#include "libclient/core/channel.h"

/* Once the group or its GPU worker has failed, lets the queued collectives' streams go on, except
 * those that must be held. Returns whether a copy may still be under way. */
bool channel_release_streams(const struct channel *channel);
/* Ends the queued collectives with the group's failure. */
void channel_fail_all(struct channel *channel, bool quarantines);
bool channel_has_late_workers(const struct channel *channel);

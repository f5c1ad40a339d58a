/* Counts the time for which a channel's oldest collective has not moved. Tells the daemon what that
 * holds up, then warns, and at last fails the group. */
#pragma once

#include "libclient/core/channel.h"

/* A sleeper wakes this often to look at the daemon and at its timeout; in a large group, less. */
#define WATCHDOG_INTERVAL_NS (50 * NS_PER_MS)

/* What a caller waits for: the end of the collectives before a sequence number. */
struct goal {
    uint64_t until, timeout_ns;
    const struct stream_part *until_agreed; /* if not NULL, its match is enough */
};

/* `goal` is NULL for the channel's thread. `waits` says that the caller blocks until the goal. */
void watchdog_look(struct channel *channel, const struct goal *goal, bool waits);

/* Keeps collectives on different channels in the order of their calls, where their bytes conflict.
 *
 * The later one stays out of its ring until the earlier has ended on this rank. Nothing can run
 * without this rank's descriptor, so no other rank or daemon has to know.
 */
#pragma once

#include "libclient/channel.h"

int hazards_search(struct collective *collective, uint32_t channels);

/* For a described collective that has yet to be submitted. Gives it blockers if it needs any. A
 * blocking call in another thread has no order with it. */
static inline int hazards_find(struct collective *collective) {
    const struct channel *channel = collective->channel;
    uint32_t others = atomic_load_explicit(&channel->group->busy_channels, memory_order_acquire) &
                      ~(1U << channel->map.index);
    return others ? hazards_search(collective, others) : 0;
}

/* Waits for the collectives so far that write to the range. */
int hazards_await_writers(gradbus_group *group, struct range range, uint64_t timeout_ns);

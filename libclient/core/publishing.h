/* Puts a rank's collectives into its channel's queue, and from there into its ring. */
#pragma once

#include "libclient/core/channel.h"

/* Also publishes what can be published. */
void channel_enqueue(struct channel *channel, struct collective *collective);
/* Publishes in order, as far as the ring's room and other channels allow. False if that is none. */
bool channel_publish(struct channel *channel);

/* Who moves a channel on: a caller that waits or tests, or else the channel's own thread.
 *
 * The daemon cannot see ordinary memory, nor calls that have not reached the ring. The thread
 * starts when a non-blocking call first leaves such work, and stands aside while a caller waits.
 */
#pragma once

#include "libclient/channel.h"

/* For a blocking collective, returns once it is done. A detached one may be gone on return. */
void progress_submit(struct channel *channel, struct collective *collective);
void progress_wait(struct channel *channel, const struct collective *collective);
void progress_test(struct channel *channel, const struct collective *collective);
/* Ends a failed group's collectives, and the thread. */
void progress_settle(struct channel *channel);

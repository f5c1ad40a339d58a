/* Drives a channel's collectives, in a caller that waits or tests, or else in the channel's own
 * thread.
 *
 * The daemon cannot see ordinary memory, nor calls that have not reached the ring, and once it is
 * dead it cannot release a stream. The thread starts when a non-blocking call first leaves such
 * work, or another channel waits for this one. It does nothing while a caller waits. */
#pragma once

#include "libclient/core/replays.h"

/* For a blocking collective, returns once it is done. A detached one may be gone on return. */
void progress_submit(struct channel *channel, struct collective *collective);
void progress_wait(struct channel *channel, const struct collective *collective);
/* The same for all collectives before a sequence number. */
void progress_wait_until(struct channel *channel, uint64_t until, uint64_t timeout_ns);
/* For one whose stream part is deferred. Returns whether all ranks have made the same call, which
 * must then be put on the stream. Otherwise it has failed. */
bool progress_await_match(struct channel *channel, struct collective *collective);
void progress_test(struct channel *channel, const struct collective *collective);
void progress_watch(struct channel *channel, struct collective *collective);
/* As footprints_find. With a `dependent`, that collective will be driven to its end, and the other
 * channel woken. */
int progress_find_conflict(struct channel *channel, const struct footprint *footprint,
                           const struct channel *dependent, uint64_t *number);
/* Returns the first failure of a collective that has no owner, if asked after waiting for all so
 * far. */
int progress_sync(struct channel *channel, bool waits, uint64_t timeout_ns);
/* As replays_add_site. From then on the thread looks out for replays. */
int progress_add_replay_site(struct channel *channel, const struct replay_site *site,
                             uint32_t *number);
/* Ends a failed group's collectives, and the thread. */
void progress_settle(struct channel *channel);
/* As hold_release, for the channel's streams. */
bool progress_release_streams(struct channel *channel, const struct stream_part *only);

/* The collectives that CUDA graphs replay, which no call announces.
 *
 * They have a channel of their own. Each replay's kernel writes its *site*, the call that was
 * captured, to the next signal slot. The channel's thread finds that and enqueues the call, so it
 * is matched, timed and recorded like any other. The GPU does not wait for that, unless it gets
 * half of the slots ahead, or the group spans nodes.
 *
 * The channel's lock guards this. None of it calls CUDA.
 */
#pragma once

#include "libclient/core/channel.h"

struct replay_site {
    struct descriptor call;
    uint64_t timeout_ns;
    uint32_t call_site;
};

struct replays {
    struct replay_site *sites;
    uint32_t site_count;
    uint64_t taken, last_taken_ns;
    struct collective records[SIGNAL_SLOTS];
};

/* Sites are numbered from 1. */
int replays_add_site(struct channel *channel, const struct replay_site *site, uint32_t *number);
/* Fails the group if two have run at once, whose kernels have then given up. */
void replays_check_overlap(struct channel *channel);
/* Enqueues the replays that have begun, and returns whether there were any. */
bool replays_take(struct channel *channel);
/* For a channel that nobody will drive again: lets any later replay's stream go on. */
void replays_close(struct channel *channel);

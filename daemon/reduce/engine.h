/* The daemon's threads for arithmetic. They run the tasks of ranks that are not waiting or may not
 * help, and work items.
 *
 * An engine goes round the channels that it has been called to, a short turn at a time. It lingers
 * on an idle channel for a moment, so that back-to-back operations need no doorbell, and sleeps
 * when it has none left. With io_uring it goes on watching an idle channel until its group fails.
 * Threads start on first need.
 */
#pragma once

#include "daemon/core/channel.h"

struct engines;

/* Work that belongs to no channel, such as an accumulator's sum. It comes in pieces, which may run
 * in any order and on any engine. */
struct engine_work {
    void (*run)(struct engine_work *work, uint64_t piece);
    uint64_t count;
    /* As a rule it goes before the others, and gets as many engines as it can use. */
    bool is_urgent;
    struct loop *loop;
    struct loop_call done;

    struct list link;
    uint64_t claimed;
    _Atomic uint64_t finished;
};

int engines_new(uint32_t count, bool use_io_uring, struct engines **engines);
/* Every group must have failed. */
void engines_free(struct engines *engines);
/* Whether there is more than one job. */
void engines_set_shared(struct engines *engines, bool is_shared);
/* Makes them the channel's runner. Channels are spread over the engines in turn. */
int engines_add_channel(struct engines *engines, struct channel *channel);
/* From the loop's thread. */
int engines_send(struct engines *engines, struct engine_work *engine_work);

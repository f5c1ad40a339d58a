/* A channel as the engines run it: each engine's place in it, and one step of its work. */
#pragma once

#include "daemon/core/channel.h"

/* One engine's progress through one channel. */
struct engine_cursor {
    struct channel *channel;
    struct operation operation;
    bool is_bound;

    struct list link; /* in the engine's inbox or its round, unless it is parked */
    /* These three are under the engine's lock. */
    bool is_assigned; /* the engine has it, and a reference to its group */
    bool was_called;
    bool is_parked;  /* it is left until it is called, or its watch ends */
    bool is_watched; /* see engine_waits.h */
    uint64_t idle_since_ns;
};

struct engine_channel {
    struct channel_runner runner;
    struct channel *channel;
    struct engines *engines;
    struct loop_watch doorbell;
    struct group_subscription subscription;

    atomic_flag is_corrupt;
    struct loop_call corruption;
    char corruption_text[ERROR_TEXT_BYTES];

    uint32_t home; /* the engine that answers the doorbell */
    uint32_t cursor_count;
    struct engine_cursor cursors[]; /* by engine */
};

static inline struct engine_channel *engine_channel_of(const struct channel *channel) {
    return CONTAINER_OF(channel->runner, struct engine_channel, runner);
}

/* Makes it the channel's runner, with so many cursors. NULL if memory is short. */
struct engine_channel *engine_channel_new(struct channel *channel, uint32_t cursor_count);

enum step {
    STEP_NOT_NEEDED,
    STEP_IDLE,
    STEP_MOVED,
    STEP_BEGAN_LARGE, /* an operation that is worth more engines */
};

/* On an engine's thread: does the next small piece of the channel's work. */
enum step engine_channel_step(struct engine_cursor *cursor);

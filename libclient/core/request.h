/* A call that has begun: a collective, or a join, split or shrink. */
#pragma once

#include <stdlib.h>

#include "collective/shape.h"
#include "libclient/core/group.h"
#include "libclient/core/streams.h"

/* The first member of each kind of request, for gradbus_test, gradbus_wait and gradbus_watch. */
struct gradbus_request {
    gradbus_client *client;
    /* Sets *done and frees the request once it has ended, and returns the outcome. */
    int (*advance)(gradbus_request *request, bool waits, bool *done);
    /* Has the client's completions show its end. It may be called again. */
    int (*watch)(gradbus_request *request);
};

enum collective_mode {
    COLLECTIVE_BLOCKING, /* on its caller's stack */
    COLLECTIVE_NON_BLOCKING,
    COLLECTIVE_DETACHED, /* frees itself; unless it was refused, the channel keeps its failure */
    COLLECTIVE_STREAMED, /* left on a stream with no request; the channel keeps its failure */
};

/* The other channels that a collective waits for, and the sequence numbers that they must reach. */
struct blockers {
    uint32_t channels;
    uint64_t until[MAX_CHANNELS];
};

struct collective {
    gradbus_request request;
    struct channel *channel;
    struct list link; /* in the channel's queue */
    enum collective_mode mode;
    bool is_watched;
    struct descriptor descriptor;
    char *addresses[SIDE_COUNT];
    struct buffer *buffers[SIDE_COUNT]; /* NULL for ordinary memory */
    uint64_t sequence, timeout_ns;
    uint32_t site;
    struct stream_part stream;
    struct blockers *blockers; /* NULL as a rule */

    _Atomic bool is_done; /* releases the two below */
    int status;
    char text[ERROR_TEXT_BYTES];
};

static inline bool collective_is_done(const struct collective *collective) {
    return atomic_load_explicit(&collective->is_done, memory_order_acquire);
}

static inline bool collective_has_stream(const struct collective *collective) {
    return collective->descriptor.flags & DESCRIPTOR_STREAM;
}

/* Whether this process must drive it, though no caller waits. */
static inline bool collective_is_unattended(const struct collective *collective) {
    return collective->mode != COLLECTIVE_BLOCKING &&
           (collective->is_watched ||
            (collective->descriptor.flags & (DESCRIPTOR_STAGED | DESCRIPTOR_STREAM)));
}

/* Whether it was waiting for another channel when last looked at. */
static inline bool collective_is_held(const struct collective *collective) {
    return collective->blockers && collective->blockers->channels;
}

static inline void collective_release(struct collective *collective) {
    if (collective->blockers)
        free(collective->blockers);
    collective->blockers = NULL;
    for (enum side side = SEND; side < SIDE_COUNT; side++) {
        if (collective->buffers[side])
            buffer_release(collective->buffers[side]);
        collective->buffers[side] = NULL;
    }
}

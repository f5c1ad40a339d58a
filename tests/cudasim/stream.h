/* Streams. One that is destroyed keeps its place and its queue, and is reused once it is idle. */
#pragma once

#include "tests/cudasim/handle.h"
#include "tests/cudasim/queue.h"

enum stream_kind { STREAM_LEGACY, STREAM_BLOCKING, STREAM_NON_BLOCKING };

struct stream {
    struct handle handle;
    struct stream *next; /* in its context */
    enum stream_kind kind;
    bool is_destroyed;
    struct capture *capture; /* that it is in, or null */
    uint32_t lane;           /* there */
    struct queue *queue;
    struct moment last;
};

struct stream *stream_create(struct context *context, enum stream_kind kind);
/* A violation if it is capturing, or must wait for a stream that is. */
struct stream *stream_outside_capture(CUstream value);
/* The stream that a call puts work on. That needs a current context. */
struct stream *stream_for_work(CUstream value);
/* Takes the work, which runs after the stream's earlier work and after `prerequisite`. May let go
 * of the lock. In a capture, it only adds the work to the graph. */
struct moment stream_push_after(struct stream *stream, struct moment prerequisite,
                                struct work *work);

static inline struct moment stream_push(struct stream *stream, struct work *work) {
    return stream_push_after(stream, (struct moment){0}, work);
}

/* Waits for the work that the context has now. May let go of the lock. */
void streams_drain(const struct context *context);

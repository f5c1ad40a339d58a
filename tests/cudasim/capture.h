/* Stream capture. A graph is the list of what was enqueued, each piece in the lane of its stream.
 */
#pragma once

#include "tests/cudasim/stream.h"

enum { MOST_LANES = 16 };

struct node {
    struct work *work;
    uint32_t lane;
    size_t after; /* 1 + an earlier node that it waits for too, or 0 */
};

struct graph {
    struct handle handle;
    struct node *nodes;
    size_t node_count;
    uint32_t lane_count;
};

struct capture {
    uint64_t id;
    struct graph *graph;
    struct stream *streams[MOST_LANES]; /* the first began it */
    CUstreamCaptureMode mode;
    pthread_t thread;
};

/* A place in a capture, as an event holds it. */
struct capture_mark {
    uint64_t capture_id; /* 0 for none */
    size_t node;
};

/* Each takes the stream, which is capturing. */
void capture_add(struct stream *stream, struct work *work);
struct capture_mark capture_mark(struct stream *stream);
/* This stream joins the mark's capture if it is in none. */
void capture_await(struct stream *stream, struct capture_mark mark);

/* A violation if this thread's mode forbids calls that may wait or allocate. */
void capture_check_unsafe_call(void);
/* A violation in any mode, for a call that waits for all of the context's streams. */
void capture_check_none(const struct context *context);

#include "tests/cudasim/stream.h"

#include <stdlib.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/capture.h"
#include "tests/cudasim/settings.h"

static struct stream_set {
    struct stream *first, *legacy;
    size_t count;
    struct queue *shared_queues[MOST_QUEUES];
} sets[MOST_GPUS];

static _Thread_local struct stream *per_thread[MOST_GPUS];

static struct queue *next_queue(struct stream_set *set, const struct context *context) {
    if (settings.queues == 0)
        return queue_new(context);
    struct queue **queue = &set->shared_queues[set->count % settings.queues];
    if (!*queue)
        *queue = queue_new(context);
    return *queue;
}

struct stream *stream_create(struct context *context, enum stream_kind kind) {
    struct stream_set *set = &sets[context->device];
    struct stream *stream = set->first;
    while (stream && !(stream->is_destroyed && moment_has_passed(stream->last)))
        stream = stream->next;
    if (!stream) {
        stream = record_new(sizeof *stream);
        stream->next = set->first;
        stream->queue = next_queue(set, context);
        set->first = stream;
        set->count++;
    }
    stream->kind = kind;
    stream->is_destroyed = false;
    handle_open(&stream->handle, HANDLE_STREAM, context);
    return stream;
}

static bool is_default(CUstream value) {
    return (uintptr_t)value <= (uintptr_t)CU_STREAM_PER_THREAD;
}

static struct stream *stream_get(CUstream value) {
    if (!is_default(value))
        return CONTAINER_OF(handle_get(value, HANDLE_STREAM), struct stream, handle);
    struct context *context = context_current();
    bool is_legacy = value != CU_STREAM_PER_THREAD;
    struct stream **stream =
        is_legacy ? &sets[context->device].legacy : &per_thread[context->device];
    if (!*stream)
        *stream = stream_create(context, is_legacy ? STREAM_LEGACY : STREAM_BLOCKING);
    return *stream;
}

static struct stream *first_sibling(const struct stream *stream) {
    return sets[stream->handle.context->device].first;
}

/* Whether new work on `stream` waits for what `other` has. */
static bool follows(const struct stream *stream, const struct stream *other) {
    return stream == other || (stream->kind == STREAM_LEGACY && other->kind == STREAM_BLOCKING) ||
           (stream->kind == STREAM_BLOCKING && other->kind == STREAM_LEGACY);
}

static bool meets_capture(const struct stream *stream) {
    for (const struct stream *other = first_sibling(stream); other; other = other->next)
        if (other->capture && follows(stream, other))
            return true;
    return false;
}

struct stream *stream_outside_capture(CUstream value) {
    struct stream *stream = stream_get(value);
    CHECK(!meets_capture(stream), "the stream is capturing, or must wait for one that is");
    return stream;
}

struct stream *stream_for_work(CUstream value) {
    context_current();
    struct stream *stream = stream_get(value);
    return stream->capture ? stream : stream_outside_capture(value);
}

struct moment stream_push_after(struct stream *stream, struct moment prerequisite,
                                struct work *work) {
    if (stream->capture) {
        capture_add(stream, work);
        return (struct moment){0};
    }
    queue_await_room(stream->queue);
    queue_push_wait(stream->queue, prerequisite);
    for (const struct stream *other = first_sibling(stream); other; other = other->next)
        if (follows(stream, other))
            queue_push_wait(stream->queue, other->last);
    return stream->last = queue_push(stream->queue, work);
}

/* Whether synchronising `stream` waits for `other`. Null stands for the whole context. */
static bool covers(const struct stream *stream, const struct stream *other) {
    return !stream || stream == other || (stream->kind == STREAM_LEGACY && follows(stream, other));
}

/* Notes every moment first: work that other threads add during the wait is not waited for. */
static void drain(const struct context *context, const struct stream *stream) {
    const struct stream_set *set = &sets[context->device];
    struct moment *moments = record_new((set->count + 1) * sizeof *moments);
    size_t count = 0;
    for (const struct stream *other = set->first; other; other = other->next)
        if (covers(stream, other))
            moments[count++] = other->last;
    for (size_t i = 0; i < count; i++)
        moment_await(moments[i]);
    free(moments);
}

void streams_drain(const struct context *context) {
    for (const struct stream *stream = sets[context->device].first; stream; stream = stream->next)
        CHECK(!stream->capture, "the context is synchronised while a stream is capturing");
    drain(context, NULL);
}

CUresult cuStreamCreate(CUstream *value, unsigned flags) {
    ENTER();
    struct context *context = context_current();
    CHECK(flags <= CU_STREAM_NON_BLOCKING, "the flags are unknown");
    *value = handle_value(
        &stream_create(context, flags ? STREAM_NON_BLOCKING : STREAM_BLOCKING)->handle);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream value) {
    ENTER();
    CHECK(!is_default(value), "a default stream cannot be destroyed");
    struct stream *stream = stream_get(value);
    CHECK(!stream->capture, "the stream is capturing");
    handle_close(&stream->handle);
    stream->is_destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream value, unsigned long long *id) {
    ENTER();
    *id = stream_get(value)->handle.serial;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream value, CUcontext *context) {
    ENTER();
    if (is_default(value) && !context_is_bound())
        return CUDA_ERROR_INVALID_CONTEXT;
    *context = context_handle(stream_get(value)->handle.context);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream value) {
    ENTER();
    const struct stream *stream = stream_outside_capture(value);
    capture_check_unsafe_call();
    for (const struct stream *other = first_sibling(stream); other; other = other->next)
        if (covers(stream, other) && !moment_has_passed(other->last))
            return CUDA_ERROR_NOT_READY;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream value) {
    ENTER();
    const struct stream *stream = stream_outside_capture(value);
    capture_check_unsafe_call();
    drain(stream->handle.context, stream);
    return sticky_error;
}

CUresult cuStreamIsCapturing(CUstream value, CUstreamCaptureStatus *status) {
    ENTER();
    if (is_default(value) && !context_is_bound())
        return CUDA_ERROR_INVALID_CONTEXT;
    const struct stream *stream = stream_get(value);
    if (stream->kind == STREAM_LEGACY && meets_capture(stream))
        return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    *status = stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

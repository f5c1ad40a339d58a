/* Events. A wait copies the latest record, so neither a later one nor destruction affects it. */
#include <stdlib.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/capture.h"

struct event {
    struct handle handle;
    struct moment record;
    struct capture_mark mark; /* in place of that, if it was recorded in a capture */
};

static struct event *event_get(CUevent value) {
    return CONTAINER_OF(handle_get(value, HANDLE_EVENT), struct event, handle);
}

CUresult cuEventCreate(CUevent *value, unsigned flags) {
    ENTER();
    struct context *context = context_current();
    CHECK(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING),
          "flags %#x are not simulated", flags);
    struct event *event = record_new(sizeof *event);
    *value = handle_open(&event->handle, HANDLE_EVENT, context);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent value) {
    ENTER();
    struct event *event = event_get(value);
    handle_close(&event->handle);
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent value, CUstream stream_value) {
    ENTER();
    struct stream *stream = stream_for_work(stream_value);
    CHECK(event_get(value)->handle.context == stream->handle.context,
          "the event and the stream belong to different contexts");
    if (stream->capture) {
        event_get(value)->mark = capture_mark(stream);
        return CUDA_SUCCESS;
    }
    struct moment record = stream_push(stream, record_new(sizeof(struct work)));
    event_get(value)->record = record;
    event_get(value)->mark = (struct capture_mark){0};
    return sticky_error;
}

static struct moment record_of(CUevent value) {
    CHECK(!event_get(value)->mark.capture_id, "the event was recorded in a capture");
    capture_check_unsafe_call();
    return event_get(value)->record;
}

CUresult cuEventQuery(CUevent value) {
    ENTER();
    return moment_has_passed(record_of(value)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent value) {
    ENTER();
    moment_await(record_of(value));
    return sticky_error;
}

CUresult cuStreamWaitEvent(CUstream stream_value, CUevent value, unsigned flags) {
    ENTER();
    struct stream *stream = stream_for_work(stream_value);
    CHECK(flags == 0, "flags must be 0");
    const struct event *event = event_get(value);
    if (stream->capture || event->mark.capture_id)
        capture_await(stream, event->mark);
    else
        stream_push_after(stream, event->record, record_new(sizeof(struct work)));
    return sticky_error;
}

#include "tests/cudasim/extension.h"

#include "tests/cudasim/access.h"
#include "tests/cudasim/settings.h"
#include "tests/cudasim/stream.h"

struct callback {
    struct work work;
    void (*run)(void *argument);
    void *argument;
};

static struct call begin(const char *function) {
    return call_begin(function, CALL_STATELESS);
}

static void lock(void) {
    pthread_mutex_lock(&sim_lock);
}

static void unlock(void) {
    pthread_mutex_unlock(&sim_lock);
}

static uint64_t seed(void) {
    return settings.seed;
}

static bool is_usable(void) {
    return call_obstacle(CALL_ORDINARY) == CUDA_SUCCESS;
}

static int physical_gpu(const struct context *context) {
    return settings.physical[context->device];
}

static void *locate(const struct context *context, const void *address, size_t bytes, bool writes) {
    const struct range *range = range_find((uintptr_t)address, 1);
    if (range && range->kind < RANGE_MANAGED)
        CHECK(range->memory->device == context->device,
              "the buffer at %p is on GPU %d, and the communicator on GPU %d", address,
              range->memory->device, context->device);
    return access_by_device(context, (uintptr_t)address, bytes, writes);
}

static struct stream *stream_of(struct context *context, CUstream value) {
    context_push(context_handle(context));
    struct stream *stream = stream_for_work(value);
    context_pop();
    CHECK(stream->handle.context == context,
          "the stream is on GPU %d, and the communicator on GPU %d", stream->handle.context->device,
          context->device);
    return stream;
}

static void check_stream(struct context *context, CUstream value) {
    stream_of(context, value);
}

static bool is_capturing(struct context *context, CUstream value) {
    return stream_of(context, value)->capture;
}

static void run_callback(struct work *work) {
    const struct callback *callback = CONTAINER_OF(work, struct callback, work);
    callback->run(callback->argument);
}

static struct moment push_mark(struct stream *stream, struct moment prerequisite) {
    return stream_push_after(stream, prerequisite, record_new(sizeof(struct work)));
}

static void enqueue(struct context *context, const CUstream *streams, size_t count,
                    void (*run)(void *argument), void *argument) {
    struct stream *first = stream_of(context, streams[0]);
    for (size_t i = 1; i < count; i++)
        push_mark(first, push_mark(stream_of(context, streams[i]), (struct moment){0}));
    struct callback *callback = record_new(sizeof *callback);
    *callback = (struct callback){{.run = run_callback}, run, argument};
    struct moment done = stream_push(first, &callback->work);
    for (size_t i = 1; i < count; i++)
        push_mark(stream_of(context, streams[i]), done);
}

const struct extension cudasim_extension = {
    .begin = begin,
    .lock = lock,
    .unlock = unlock,
    .nap = nap,
    .violation = violation,
    .record_new = record_new,
    .seed = seed,
    .is_usable = is_usable,
    .current_context = context_current,
    .physical_gpu = physical_gpu,
    .locate = locate,
    .check_stream = check_stream,
    .is_capturing = is_capturing,
    .enqueue = enqueue,
};

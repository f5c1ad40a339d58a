/* Copies and fills. */
#include <string.h>

#include "tests/cudasim/access.h"
#include "tests/cudasim/call.h"
#include "tests/cudasim/stream.h"

struct side {
    uintptr_t address;
    const struct context *context; /* whose rights count; null for pageable memory */
};

struct copy {
    struct work work;
    struct side destination, source;
    size_t bytes;
    char staged[];
};

struct fill {
    struct work work;
    uintptr_t address;
    size_t bytes;
    unsigned char value;
};

static void *locate(struct side side, size_t bytes, bool writes) {
    return side.context ? access_by_copy(side.context, side.address, bytes, writes)
                        : as_pointer(side.address);
}

static void run_copy(struct work *work) {
    const struct copy *copy = CONTAINER_OF(work, struct copy, work);
    void *destination = locate(copy->destination, copy->bytes, true);
    const void *source = locate(copy->source, copy->bytes, false);
    pthread_mutex_unlock(&sim_lock);
    memcpy(destination, source, copy->bytes);
    pthread_mutex_lock(&sim_lock);
}

static struct moment push_copy(struct stream *stream, struct side destination, struct side source,
                               size_t bytes) {
    uintptr_t to = (uintptr_t)locate(destination, bytes, true);
    uintptr_t from = (uintptr_t)locate(source, bytes, false);
    CHECK(to - from >= bytes && from - to >= bytes, "%zu bytes at %#lx and at %#lx overlap", bytes,
          source.address, destination.address);
    struct copy *copy = record_new(sizeof *copy + (source.context ? 0 : bytes));
    *copy = (struct copy){{.run = run_copy}, destination, source, bytes};
    if (!source.context) {
        pthread_mutex_unlock(&sim_lock);
        memcpy(copy->staged, as_pointer(from), bytes);
        pthread_mutex_lock(&sim_lock);
        copy->source.address = (uintptr_t)copy->staged;
    }
    return stream_push(stream, &copy->work);
}

/* Memory that is registered for another context alone is pageable to this one. */
static struct side side_at(uintptr_t address, const struct context *context) {
    const struct range *range = range_find(address, 1);
    bool is_pageable =
        range ? range->kind == RANGE_REGISTERED && !access_is_allowed(range, context, false)
              : !space_is_device_address(address);
    CHECK(address, "an address is null");
    return (struct side){address, is_pageable ? NULL : context};
}

static bool is_on_host(uintptr_t address) {
    const struct range *range = range_find(address, 1);
    return range ? range_is_host(range) : !space_is_device_address(address);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream_value) {
    ENTER();
    struct stream *stream = stream_for_work(stream_value);
    if (bytes == 0)
        return CUDA_SUCCESS;
    struct side destination = side_at(to, stream->handle.context);
    struct side source = side_at(from, stream->handle.context);
    bool is_synchronous = !destination.context || (is_on_host(to) && is_on_host(from));
    CHECK(!stream->capture || (source.context && !is_synchronous),
          "capturing a copy that the host takes part in is not simulated");
    struct moment done = push_copy(stream, destination, source, bytes);
    if (is_synchronous)
        moment_await(done);
    return sticky_error;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t bytes, CUstream stream_value) {
    ENTER();
    struct stream *stream = stream_for_work(stream_value);
    struct side destination = {to, context_get(to_context)};
    struct side source = {from, context_get(from_context)};
    if (bytes == 0)
        return CUDA_SUCCESS;
    CHECK(!is_on_host(to) && !is_on_host(from), "a peer copy takes device memory only");
    push_copy(stream, destination, source, bytes);
    return sticky_error;
}

static void run_fill(struct work *work) {
    const struct fill *fill = CONTAINER_OF(work, struct fill, work);
    void *destination = access_by_device(work->context, fill->address, fill->bytes, true);
    pthread_mutex_unlock(&sim_lock);
    memset(destination, fill->value, fill->bytes);
    pthread_mutex_lock(&sim_lock);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes,
                         CUstream stream_value) {
    ENTER();
    struct stream *stream = stream_for_work(stream_value);
    if (bytes == 0)
        return CUDA_SUCCESS;
    access_by_device(stream->handle.context, address, bytes, true);
    struct fill *fill = record_new(sizeof *fill);
    *fill = (struct fill){{.run = run_fill}, address, bytes, value};
    stream_push(stream, &fill->work);
    return sticky_error;
}

#include "tests/cudasim/context.h"

#include "tests/cudasim/call.h"
#include "tests/cudasim/capture.h"
#include "tests/cudasim/device.h"
#include "tests/cudasim/settings.h"
#include "tests/cudasim/stream.h"

enum { DEEPEST_STACK = 16 };

static struct context contexts[MOST_GPUS];
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local size_t depth;

bool context_is_bound(void) {
    return depth > 0;
}

struct context *context_get(CUcontext handle) {
    for (CUdevice device = 0; device < settings.visible_count; device++)
        if (handle == context_handle(&contexts[device]) && contexts[device].retains)
            return &contexts[device];
    violation("context %p is released or never existed", (void *)handle);
}

struct context *context_current(void) {
    CHECK(depth > 0, "no context is current");
    return context_get(stack[depth - 1]);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *handle, CUdevice device) {
    ENTER();
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    contexts[device].device = device;
    contexts[device].retains++;
    *handle = context_handle(&contexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    ENTER();
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    struct context *context = &contexts[device];
    if (context->retains == 1)
        streams_drain(context);
    CHECK(context->retains, "the context is not retained");
    if (--context->retains == 0) {
        context->reset_serial = serial_next();
        context->peers = 0;
        for (size_t i = 0; i < ARRAY_LENGTH(contexts); i++)
            contexts[i].peers &= ~(1U << device);
    }
    return sticky_error;
}

void context_push(CUcontext handle) {
    CHECK(depth < DEEPEST_STACK, "contexts are pushed and never popped");
    stack[depth++] = context_handle(context_get(handle));
}

void context_pop(void) {
    CHECK(depth > 0, "no context is current");
    depth--;
}

CUresult cuCtxPushCurrent(CUcontext handle) {
    ENTER();
    context_push(handle);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *handle) {
    ENTER();
    context_pop();
    if (handle)
        *handle = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    ENTER();
    if (depth > 0)
        depth--;
    if (handle)
        context_push(handle);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *handle) {
    ENTER();
    *handle = depth > 0 ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER();
    if (!context_is_bound())
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = context_current()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER();
    capture_check_none(context_current());
    streams_drain(context_current());
    return sticky_error;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer_handle, unsigned flags) {
    ENTER();
    struct context *context = context_current(), *peer = context_get(peer_handle);
    CHECK(flags == 0, "flags must be 0");
    CHECK(context != peer, "a context is not its own peer");
    if (!device_reaches(context->device, peer->device))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    if (context->peers >> peer->device & 1)
        return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    context->peers |= 1U << peer->device;
    return CUDA_SUCCESS;
}

/* Host memory that a GPU may touch. */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/cudasim/access.h"
#include "tests/cudasim/call.h"
#include "tests/cudasim/capture.h"

static struct range *alias_new(struct range model) {
    size_t skew = model.start % (size_t)getpagesize();
    model.reservation = reservation_new(skew + model.bytes, 0);
    if (!model.reservation)
        return NULL;
    model.kind = RANGE_ALIAS;
    model.start = model.reservation->start + skew;
    return range_add(model);
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
    ENTER();
    struct context *context = context_current();
    capture_check_unsafe_call();
    if (flags & ~(unsigned)(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (bytes == 0 || space_is_device_address((uintptr_t)start) || !host_is_mapped(start, bytes))
        return CUDA_ERROR_INVALID_VALUE;
    if (range_find((uintptr_t)start, bytes))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    uint32_t rights = flags & CU_MEMHOSTREGISTER_PORTABLE ? EVERY_DEVICE : 1U << context->device;
    struct range model = {RANGE_REGISTERED, (uintptr_t)start, bytes, start,
                          context,          rights,           rights};
    if (flags & CU_MEMHOSTREGISTER_DEVICEMAP) {
        model.alias = alias_new(model);
        if (!model.alias)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    range_add(model);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    ENTER();
    const struct context *context = context_current();
    struct range *range = range_at((uintptr_t)start, RANGE_REGISTERED);
    CHECK(range, "%p is not the base of registered memory", start);
    CHECK(access_is_allowed(range, context, false), "%p was registered in another context", start);
    CHECK(host_is_mapped(start, range->bytes), "host memory at %p was unmapped while registered",
          start);
    if (range->alias)
        range_remove(range->alias);
    range_remove(range);
    return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
    ENTER();
    const struct context *context = context_current();
    CHECK(flags == 0, "flags must be 0");
    const struct range *range = range_find((uintptr_t)host, 1);
    if (!range || !(range->alias || range->kind == RANGE_PINNED) ||
        !access_is_allowed(range, context, false))
        return CUDA_ERROR_INVALID_VALUE;
    *address = (range->alias ? range->alias : range)->start + ((uintptr_t)host - range->start);
    return CUDA_SUCCESS;
}

/* With unified addressing, every device reaches this memory at its host address. */
CUresult cuMemHostAlloc(void **start, size_t bytes, __attribute__((unused)) unsigned flags) {
    ENTER();
    struct context *context = context_current();
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    char *contents = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (contents == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    range_add((struct range){RANGE_PINNED, (uintptr_t)contents, bytes, contents, context,
                             EVERY_DEVICE, EVERY_DEVICE});
    *start = contents;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *start) {
    ENTER();
    streams_drain(context_current());
    if (!start || sticky_error)
        return sticky_error;
    struct range *range = range_at((uintptr_t)start, RANGE_PINNED);
    CHECK(range, "%p is not the base of an allocation from cuMemHostAlloc", start);
    size_t bytes = range->bytes;
    range_remove(range);
    munmap(start, bytes);
    return CUDA_SUCCESS;
}

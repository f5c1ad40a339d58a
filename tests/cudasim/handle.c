#include "tests/cudasim/handle.h"

#include <search.h>

#include "tests/cudasim/call.h"

/* Values need all 64 bits, and fault if they are followed. */
#define VALUE_TAG (UINT64_C(0x5151) << 48)

static void *handles;

static int compare(const void *left, const void *right) {
    const struct handle *a = left, *b = right;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

void *handle_value(const struct handle *handle) {
    return as_pointer(handle->serial ^ VALUE_TAG);
}

void *handle_open(struct handle *handle, enum handle_kind kind, struct context *context) {
    *handle = (struct handle){serial_next(), kind, context};
    CHECK(tsearch(handle, &handles, compare), "the simulator is out of host memory");
    return handle_value(handle);
}

void handle_close(struct handle *handle) {
    tdelete(handle, &handles, compare);
}

struct handle *handle_get(const void *value, enum handle_kind kind) {
    static const char *const names[] = {
        [HANDLE_STREAM] = "stream",
        [HANDLE_EVENT] = "event",
        [HANDLE_MODULE] = "module",
        [HANDLE_FUNCTION] = "function",
        [HANDLE_GRAPH] = "graph",
        [HANDLE_MEMORY] = "memory handle",
        [HANDLE_EXECUTABLE] = "executable graph",
    };
    struct handle key = {.serial = (uintptr_t)value ^ VALUE_TAG};
    struct handle **node = tfind(&key, &handles, compare);
    CHECK(node && (*node)->kind == kind, "%s %p is destroyed or never existed", names[kind], value);
    struct handle *handle = *node;
    CHECK(!handle->context || handle->serial > handle->context->reset_serial,
          "%s %p went with its context", names[kind], value);
    return handle;
}

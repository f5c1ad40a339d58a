/* What the program holds in place of an object. No value is given out twice, so a stale one is
 * always noticed. */
#pragma once

#include "tests/cudasim/context.h"

enum handle_kind {
    HANDLE_STREAM,
    HANDLE_EVENT,
    HANDLE_MODULE,
    HANDLE_FUNCTION,
    HANDLE_GRAPH,
    HANDLE_EXECUTABLE,
    HANDLE_MEMORY,
};

struct handle {
    uint64_t serial;
    enum handle_kind kind;
    struct context *context; /* null if it outlives contexts */
};

void *handle_open(struct handle *handle, enum handle_kind kind, struct context *context);
void handle_close(struct handle *handle);
void *handle_value(const struct handle *handle);
/* A violation unless the value is open and of that kind. */
struct handle *handle_get(const void *value, enum handle_kind kind);

/* A rank's part of one operation, as work on a stream: say that the input is there, and wait for
 * the result. Ordinary memory is copied through staging on the way, a round ahead of the worker. */
#pragma once

#include "libclient/gpu/port.h"

/* A copy of what is needed, since a collective that has failed may be gone at any time. */
struct stream_operation {
    const struct device_port *device_port;
    CUstream stream;
    struct descriptor call;
    struct signal_note note;
    struct cut plan;
    char *addresses[SIDE_COUNT];
    uint32_t rank;
    bool awaits_result; /* even if it does not stage */
    bool is_held;       /* it must wait for a collective on another channel */
};

/* For one that is held: makes its stream wait until the other channel's collective has ended. */
int enqueue_await_admission(const struct stream_operation *operation);
/* The device port's context is current. It may block while the stream's queue is full. */
int enqueue_stream_operation(const struct stream_operation *operation);

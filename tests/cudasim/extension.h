/* What the stand-in libcuda.so.1 offers the stand-in NCCL, as one exported table. Between `begin`
 * and `unlock`, and inside stream work, the thread holds the simulator's lock. All else needs it.
 */
#pragma once

#include "tests/cudasim/call.h"
#include "tests/cudasim/context.h"

struct extension {
    /* Takes the lock, logs the call and injects faults. */
    struct call (*begin)(const char *function);
    void (*lock)(void);
    void (*unlock)(void);
    void (*nap)(uint64_t duration_us);
    __attribute__((noreturn)) PRINTF_LIKE(1, 2) void (*violation)(const char *format, ...);
    void *(*record_new)(size_t bytes);
    uint64_t (*seed)(void);

    /* Before cuInit, after a fork and after a sticky error, it is not. */
    bool (*is_usable)(void);
    struct context *(*current_context)(void);
    int (*physical_gpu)(const struct context *context);
    /* The simulator's own address for bytes that must be the context's GPU's, or the host's. */
    void *(*locate)(const struct context *context, const void *address, size_t bytes, bool writes);
    /* A default stream stands for that of `context`, whichever is current. */
    void (*check_stream)(struct context *context, CUstream stream);
    bool (*is_capturing)(struct context *context, CUstream stream);
    /* Calls `run` after the work that the streams have, and before any that they get later. A
     * sticky error drops the call. In a capture, each replay calls it. May let go of the lock. */
    void (*enqueue)(struct context *context, const CUstream *streams, size_t count,
                    void (*run)(void *argument), void *argument);
};

extern const struct extension cudasim_extension;

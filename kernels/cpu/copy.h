/* Moves bytes between cores' caches. */
#pragma once

#include <stdbool.h>

#include "base/macros.h"

/* memcpy, tuned for lines that are in another core's cache. Overlapping ranges, which a client
 * can make the daemon copy, give a useless result but do no other harm. */
void cpu_copy(void *to, const void *from, size_t bytes);

/* Whether a cache line's trip to another core and back costs more than copying a page. It does on
 * the Xeon that was measured, and not on the EPYC. */
static inline bool cpu_has_slow_round_trips(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

static inline void cpu_prefetch(const char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(start + at);
}

static inline void cpu_prefetch_to_write(const char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += CACHE_LINE_BYTES) {
#if defined(__x86_64__)
        /* The builtin needs a flag to emit this, though a CPU that lacks it ignores it. */
        __asm__("prefetchw %0" : : "m"(start[at]));
#else
        __builtin_prefetch(start + at, 1);
#endif
    }
}

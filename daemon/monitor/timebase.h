/* Turns the CPU's counter, and the daemon's clock, into the times that people use. */
#pragma once

#include <stdint.h>

/* One instant on all three clocks. */
struct timebase {
    uint64_t now_ticks, now_ns, unix_ns;
    double ns_per_tick;
};

/* The counter's rate is measured from this call on. */
void timebase_start(void);
struct timebase timebase_now(void);

/* 0 for 0. A time in the future counts as now. */
uint64_t timebase_ns(const struct timebase *timebase, uint64_t ticks);

static inline uint64_t timebase_unix_ns(const struct timebase *timebase, uint64_t ns) {
    return timebase->unix_ns - (timebase->now_ns - ns);
}

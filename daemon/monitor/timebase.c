#include "daemon/monitor/timebase.h"

#include "base/clock.h"
#include "base/macros.h"

enum { TRIES = 4 };

static struct timebase origin;

/* Of a few readings, the one that was interrupted least. */
static struct timebase read_clocks(void) {
    struct timebase best = {0};
    uint64_t least_ticks = UINT64_MAX;
    for (int attempt = 0; attempt < TRIES; attempt++) {
        struct timebase reading;
        uint64_t before = clock_ticks();
        reading.now_ns = clock_now_ns();
        reading.unix_ns = clock_read_ns(CLOCK_REALTIME);
        reading.now_ticks = clock_ticks();
        reading.ns_per_tick = 1;
        if (reading.now_ticks - before < least_ticks) {
            least_ticks = reading.now_ticks - before;
            best = reading;
        }
    }
    return best;
}

void timebase_start(void) {
    origin = read_clocks();
}

struct timebase timebase_now(void) {
    struct timebase now = read_clocks();
    /* A counter may start again after a suspend or a migration. */
    if (now.now_ticks <= origin.now_ticks)
        origin = now;
    else
        now.ns_per_tick =
            (double)(now.now_ns - origin.now_ns) / (double)(now.now_ticks - origin.now_ticks);
    return now;
}

uint64_t timebase_ns(const struct timebase *timebase, uint64_t ticks) {
    double age_ns =
        (double)(timebase->now_ticks - MIN(ticks, timebase->now_ticks)) * timebase->ns_per_tick;
    return ticks ? timebase->now_ns -
                       (uint64_t)MIN(age_ns, (double)(timebase->now_ns - origin.now_ns))
                 : 0;
}

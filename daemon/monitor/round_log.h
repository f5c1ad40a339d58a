/* The last events in a job's accumulators, for a trace. It starts zeroed. */
#pragma once

#include <jansson.h>

#include "daemon/elastic/round_events.h"
#include "daemon/monitor/timebase.h"

struct round_log {
    struct round_log_entry *entries;
    size_t capacity;
    uint64_t count; /* so far */
};

/* The event is left out if memory is short. */
void round_log_add(struct round_log *log, const struct round_event *event);
void round_log_deinit(struct round_log *log);
size_t round_log_bytes(const struct round_log *log);
/* The oldest first. */
json_t *round_log_list(const struct round_log *log, const struct timebase *timebase);

/* What the monitor looks at, and what it keeps. */
#pragma once

#include "daemon/core/core.h"
#include "daemon/elastic/registry.h"

struct monitor {
    struct core *core;
    const struct registry *accumulators;
    struct list histories; /* of jobs, oldest first */
    struct list connections;
    struct archive *archive; /* or NULL */
};

static inline void monitor_init(struct monitor *monitor, struct core *core,
                                const struct registry *accumulators) {
    *monitor = (struct monitor){core, accumulators};
    list_init(&monitor->histories);
    list_init(&monitor->connections);
}

/* A step: marking gradients ready, and waiting for their reduction. These need the set's lock. */
#pragma once

#include "libclient/set/set.h"

void step_begin_next(gradbus_set *set);

static inline bool step_has_marked(const gradbus_set *set, const struct tensor *tensor) {
    return tensor->mark->step == set->step;
}

/* Fails if this rank has yet to do its part for the tensor's gradient in this step. */
int step_check_awaitable(const gradbus_set *set, const struct tensor *tensor);
/* Then waits until its reduction has been launched, and lets go of the lock meanwhile. */
int step_await_launch(gradbus_set *set, const struct tensor *tensor, uint64_t timeout_ns);

/* Finds the rank for which a group keeps waiting, from the past calls of its busiest channel.
 *
 * An operation's lag is the time by which its last rank came after all the others, and so what the
 * job would have saved at most. Between nodes, the others are asked for their ranks' waits. */
#pragma once

#include <jansson.h>

#include "daemon/internode/internode.h"

struct straggler {
    uint32_t operations; /* that were looked at; 0 if there is no straggler */
    uint32_t rank, times_last;
    double cost_share; /* of the time */
};

/* Between nodes it is the last finding, and *is_awaiting is set if a much newer one is coming. */
struct straggler straggler_find(struct group *group, bool *is_awaiting);
/* Null if there is none. */
json_t *straggler_describe(const struct group *group, const struct straggler *straggler);
void straggler_take_message(struct internode *internode, uint32_t node,
                            const struct message *message, size_t bytes);

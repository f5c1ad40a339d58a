/* One stall as the monitor reports it: a sentence, and the same facts as fields. */
#pragma once

#include "daemon/core/group.h"
#include "daemon/core/whereabouts.h"
#include "daemon/monitor/json.h"

enum { MOST_CULPRITS = 16 };

/* What it points to must last until the stall is finished. */
struct culprit {
    const struct process *process; /* NULL, as is `node`, for a rank that has not turned up */
    const char *node;
    uint32_t rank;
    const char *member;    /* an accumulator's on this node, in place of a rank */
    struct client *client; /* if it is on this node */
    struct group *group;   /* or else, with its rank there, to find what its node has said */
    uint32_t group_rank;
};

struct stall {
    const char *operation; /* "allreduce", "join", "round" */
    const char *group;
    uint32_t channel;
    uint64_t number;
    struct text subject;   /* `allreduce #412 on group "train"` */
    struct site_text site; /* of a rank that waits */
    uint64_t waited_ns;
    bool is_past;

    struct culprit culprits[MOST_CULPRITS]; /* only the first few */
    size_t culprit_count, urgent_count;
    const char *awaited_action; /* "call it" */
    struct text cause;          /* what it waits for, if there is no culprit */
};

void stall_blame(struct stall *stall, struct culprit culprit);
/* Unless the stall is past, it asks the culprits on this node where they are, and sets *is_awaiting
 * if one is about to say. */
json_t *stall_finish(struct stall *stall, bool *is_awaiting);

/* Asks some of a group's ranks on this node where they are, and goes on once they have all answered
 * or run out of time. */
#pragma once

#include "daemon/core/group.h"

/* Of more late ranks than this, only the first are asked. */
enum { MOST_INQUIRED = 16 };

struct inquired {
    uint32_t count;
    uint32_t local_ranks[MOST_INQUIRED];
};

static inline void inquired_add(struct inquired *inquired, uint32_t local_rank) {
    if (inquired->count < MOST_INQUIRED)
        inquired->local_ranks[inquired->count++] = local_rank;
}

typedef void inquiry_ending(struct group *group, const struct inquired *inquired, void *context);

/* Keeps a copy of the context. `end` is called once, perhaps at once, unless the group is freed
 * first. */
void inquiry_begin(struct group *group, const struct inquired *inquired, inquiry_ending *end,
                   void *context, size_t context_bytes);

/* For the error of an operation with that name: appends where each of them is. */
void inquired_explain(const struct group *group, const struct inquired *inquired,
                      const char *operation, struct text *text);

/* Answers WIRE_LOCATE, for a group on one node. */
int inquiry_locate(struct member *member, const struct locate *locate);

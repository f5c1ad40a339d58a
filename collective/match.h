/* Compares the ranks' descriptors of one operation. Every rank reaches the same verdict. */
#pragma once

#include "collective/call_sites.h"
#include "collective/shape.h"

/* Inline, since it is most of what a small operation does. */
static inline bool match_agrees(const struct descriptor *descriptors, uint32_t ranks) {
    const struct descriptor *first = descriptors;
    uint64_t common = first->op == OP_WEIGHTED_SUM ? TAG_GPU : UINT64_MAX;
    uint64_t differs = 0;
    for (const struct descriptor *other = first; other < first + ranks; other++)
        differs |= (other->count ^ first->count) | ((other->tag ^ first->tag) & common) |
                   (uint32_t)(other->root ^ first->root) | (uint32_t)(other->kind ^ first->kind) |
                   (uint32_t)(other->dtype ^ first->dtype) | (uint32_t)(other->op ^ first->op) |
                   (uint32_t)(other->engine ^ first->engine) |
                   (uint32_t)(other->purpose ^ first->purpose) |
                   (other->flags & DESCRIPTOR_REFUSED);
    return !differs;
}

enum { MOST_SIDES = 4 };

/* The lowest rank of each side of a mismatch, and where it made its call. */
struct sides {
    size_t count;
    uint32_t ranks[MOST_SIDES];
    struct site_text sites[MOST_SIDES];
};

/* Appends who passed what, the smaller sides first. Returns the sides, without their sites. */
struct sides match_explain(const struct descriptor *descriptors,
                           const struct group_page *group_page, struct text *text);
/* Appends "; rank 2 called it at train.py:90, rank 0 at train.py:88", for the known sites. The page
 * is NULL for a group that has yet to form. */
void match_explain_sites(const struct sides *sides, const struct group_page *group_page,
                         struct text *text);
/* Both, for a group on one node. */
void match_explain_here(const struct descriptor *descriptors, const struct channel_map *map,
                        uint64_t sequence, struct text *text);

/* For descriptors that agree. If they are replays of different CUDA graphs, it appends who replayed
 * another, and returns true. */
bool match_explain_replays(const struct descriptor *descriptors,
                           const struct group_page *group_page, struct text *text);

/* Appends `allreduce #412 on group "train"`, with the channel if that is not 0. */
void match_name_operation(const struct channel_map *map, uint64_t sequence, uint32_t kind,
                          struct text *text);

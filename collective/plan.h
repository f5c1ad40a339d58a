/* Cuts an operation into tasks: a lane for each cell, and a task for each round of each lane.
 *
 * The cut depends only on what all ranks agree on, so each process works it out for itself. That
 * makes it part of the protocol: a different cut needs a new WIRE_VERSION.
 */
#pragma once

#include "collective/shape.h"

struct plan {
    struct descriptor call; /* any rank's: flags and places play no part */
    const struct shape *shape;
    uint32_t ranks, lanes;
    uint64_t rounds;
    uint64_t block_bytes; /* `count` elements */
    uint64_t cell_bytes;
    uint64_t piece_bytes; /* of a cell, in one round */
};

/* `staged`: whether any rank's data goes through staging, which takes smaller pieces. */
void plan_init(struct plan *plan, const struct descriptor *call, uint32_t ranks, bool staged);

/* Whether it takes long enough to be worth waking more engines, and putting idle ranks to sleep. */
static inline bool plan_is_large(const struct plan *plan) {
    return plan->cell_bytes * plan->lanes >= 512 * KIB;
}

static inline bool plan_has_cell(const struct plan *plan, enum side side, uint32_t rank,
                                 uint32_t cell) {
    return shape_uses(&plan->call, side, rank) &&
           (plan->shape->layout[side] != LAYOUT_OWN_CELL || cell == rank);
}

/* Where a piece starts in the buffer of a rank that has the cell.
 *
 * A sliced buffer's cells are interleaved, and its rounds run from the end to the start. What was
 * written last is then read first, while it is still in the cache. */
static inline uint64_t plan_offset(const struct plan *plan, enum side side, uint32_t cell,
                                   uint64_t round) {
    enum layout layout = plan->shape->layout[side];
    if (layout == LAYOUT_SLICED)
        return ((plan->rounds - 1 - round) * plan->lanes + cell) * plan->piece_bytes;
    return (layout == LAYOUT_ALL_CELLS ? cell * plan->block_bytes : 0) + round * plan->piece_bytes;
}

/* A piece's length. Those at the end of a buffer may be short, or empty. */
uint64_t plan_piece_bytes(const struct plan *plan, uint32_t cell, uint64_t round);

/* The lane that handles a rank's cell in that round. */
uint32_t plan_lane_of(const struct plan *plan, uint32_t rank, uint32_t cell, uint64_t round);

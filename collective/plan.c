#include "collective/plan.h"

/* A smaller cell is not worth a claim of its own. */
#define MIN_CELL_BYTES (2 * KIB)
/* What one task reads and writes. It bounds how long a failure, or another job, waits for it. */
#define TASK_BYTES (1 * MIB)
#define MIN_PIECE_BYTES (4 * KIB)

static uint64_t piece_limit(uint32_t ranks, bool staged) {
    uint64_t bytes = staged ? STAGING_SLOT_BYTES / ranks : MAX(TASK_BYTES / ranks, MIN_PIECE_BYTES);
    return bytes / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
}

void plan_init(struct plan *plan, const struct descriptor *call, uint32_t ranks, bool staged) {
    *plan = (struct plan){.call = *call, .shape = &shapes[call->kind], .ranks = ranks};
    if (plan->shape->layout[SEND] == LAYOUT_NONE || call->count == 0)
        return;
    plan->block_bytes = plan->cell_bytes = call->count * dtype_size(call->dtype);
    plan->lanes = ranks;
    if (plan->shape->layout[SEND] == LAYOUT_SLICED) {
        uint64_t share = round_up(divide_up(plan->block_bytes, ranks), CACHE_LINE_BYTES);
        plan->cell_bytes = MAX(share, MIN_CELL_BYTES);
        plan->lanes = (uint32_t)divide_up(plan->block_bytes, plan->cell_bytes);
    }
    plan->rounds = 1 + (plan->cell_bytes - 1) / piece_limit(ranks, staged);
    plan->piece_bytes = round_up(divide_up(plan->cell_bytes, plan->rounds), CACHE_LINE_BYTES);
}

uint64_t plan_piece_bytes(const struct plan *plan, uint32_t cell, uint64_t round) {
    bool is_sliced = plan->shape->layout[SEND] == LAYOUT_SLICED;
    uint64_t before = is_sliced ? plan_offset(plan, SEND, cell, round) : round * plan->piece_bytes;
    return before < plan->block_bytes ? MIN(plan->piece_bytes, plan->block_bytes - before) : 0;
}

uint32_t plan_lane_of(const struct plan *plan, uint32_t rank, uint32_t cell, uint64_t round) {
    if (plan->call.kind != KIND_ALLTOALL)
        return cell;
    /* One lane does both directions of a pair, so that they can be swapped in place. The two ranks
     * take turns by round, and the parity of their sum spreads the pairs evenly. */
    return (rank + cell + round) % 2 ? MAX(rank, cell) : MIN(rank, cell);
}

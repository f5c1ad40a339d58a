/* Small blocking operations: each rank's whole input travels with its descriptor, and each rank
 * computes its own result from all of them. That takes one exchange of cache lines, not two.
 *
 * It applies only if every rank offers it. Otherwise the copies are ignored and tasks do the work.
 * A rank that has offered it publishes nothing more until the operation has ended; that keeps the
 * channel in order, and lets larger inputs alternate between just two areas.
 */
#pragma once

#include "collective/operation.h"
#include "kernels/cpu/copy.h"

enum { EAGER_TOTAL_BYTES = 16 << 10, EAGER_UNSTAGED_BYTES = 2 << 10 };

/* Every rank reads every input, so the limit falls as the group grows. The copy costs more in
 * comparison where tasks would need none. */
static inline bool eager_fits(const struct descriptor *call, uint32_t ranks) {
    uint64_t bytes = shape_bytes(call, SEND, ranks);
    if (bytes <= INLINE_BYTES)
        return true;
    bool takes_most = (call->flags & DESCRIPTOR_STAGED) || cpu_has_slow_round_trips();
    return bytes <= (takes_most ? EAGER_BYTES : EAGER_UNSTAGED_BYTES) &&
           bytes * ranks <= EAGER_TOTAL_BYTES;
}

/* Call before publishing the descriptor. */
void eager_offer(const struct channel_map *map, uint32_t rank, uint64_t sequence,
                 const struct descriptor *call, const char *send);
/* Call after publishing. It uses the wait to take the other area back from the ranks that read it,
 * since the next operation is likely to be of the same size. */
void eager_prepare_next(const struct channel_map *map, uint32_t rank, uint64_t sequence,
                        const struct descriptor *call);
/* Computes the worker's result, once the descriptors agree. */
void eager_finish(struct operation *operation, const char *send, char *recv);

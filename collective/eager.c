#include "collective/eager.h"

#include "kernels/cpu/copy.h"
#include "kernels/cpu/cpu.h"

static char *input_of(const struct channel_map *map, uint32_t rank, uint64_t sequence,
                      uint64_t bytes) {
    return bytes <= INLINE_BYTES ? ring_entry(map, rank, sequence)->payload
                                 : channel_area(map, rank)->eager[sequence % 2];
}

void eager_offer(const struct channel_map *map, uint32_t rank, uint64_t sequence,
                 const struct descriptor *call, const char *send) {
    uint64_t bytes = shape_bytes(call, SEND, map->group_page->size);
    if (bytes && shape_uses(call, SEND, rank))
        cpu_copy(input_of(map, rank, sequence, bytes), send, bytes);
}

void eager_prepare_next(const struct channel_map *map, uint32_t rank, uint64_t sequence,
                        const struct descriptor *call) {
    uint64_t bytes = shape_bytes(call, SEND, map->group_page->size);
    if (bytes > INLINE_BYTES && shape_uses(call, SEND, rank))
        cpu_prefetch_to_write(input_of(map, rank, sequence + 1, bytes), bytes);
}

void eager_finish(struct operation *operation, const char *send, char *recv) {
    uint32_t self = operation->worker;
    const struct descriptor *call = &operation->descriptors[self];
    const struct shape *shape = &shapes[call->kind];
    if (!call->count || !shape_uses(call, RECV, self))
        return;
    uint64_t block_bytes = call->count * dtype_size(call->dtype);
    uint64_t input_bytes = shape_bytes(call, SEND, operation->ranks);
    uint64_t offset = shape->layout[SEND] == LAYOUT_ALL_CELLS ? self * block_bytes : 0;
    uint32_t first = shape->root_only[SEND] ? call->root : 0;
    uint32_t count = shape->root_only[SEND] ? 1 : operation->ranks;
    for (uint32_t rank = first; rank < first + count; rank++) {
        const char *input =
            rank == self ? send : input_of(operation->map, rank, operation->sequence, input_bytes);
        operation->sources[rank - first] = input + offset;
        if (rank != self && input_bytes > CACHE_LINE_BYTES)
            cpu_prefetch(input + offset, block_bytes);
    }
    if (shape->reduces) {
        struct task task = shape_task(call, call->count, operation->sources, &recv);
        task.source_count = count;
        task.destination_count = 1;
        shape_weigh(&task, operation->descriptors, operation->weights);
        cpu_run(&task);
        return;
    }
    for (uint32_t index = 0; index < count; index++, recv += block_bytes)
        if (recv != operation->sources[index])
            cpu_copy(recv, operation->sources[index], block_bytes);
}

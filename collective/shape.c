#include "collective/shape.h"

#include "shm/place.h"

const struct shape shapes[KIND_COUNT] = {
    [KIND_BARRIER] = {"barrier"},
    [KIND_ALLREDUCE] = {"allreduce", {LAYOUT_SLICED, LAYOUT_SLICED}, .reduces = true},
    [KIND_REDUCE] = {"reduce", {LAYOUT_SLICED, LAYOUT_SLICED}, {[RECV] = true}, .reduces = true},
    [KIND_BROADCAST] = {"broadcast", {LAYOUT_SLICED, LAYOUT_SLICED}, {[SEND] = true}},
    [KIND_ALLGATHER] = {"allgather", {LAYOUT_OWN_CELL, LAYOUT_ALL_CELLS}},
    [KIND_REDUCE_SCATTER] = {"reduce_scatter",
                             {LAYOUT_ALL_CELLS, LAYOUT_OWN_CELL},
                             .reduces = true},
    [KIND_ALLTOALL] = {"alltoall", {LAYOUT_ALL_CELLS, LAYOUT_ALL_CELLS}},
    [KIND_GATHER] = {"gather", {LAYOUT_OWN_CELL, LAYOUT_ALL_CELLS}, {[RECV] = true}},
    [KIND_SCATTER] = {"scatter", {LAYOUT_ALL_CELLS, LAYOUT_OWN_CELL}, {[SEND] = true}},
    [KIND_TRANSFER] = {"transfer", {LAYOUT_SLICED, LAYOUT_SLICED}, {[SEND] = true}},
};

const char *refusal_text(uint64_t refusal) {
    static const char *const texts[REFUSAL_COUNT] = {
        [REFUSAL_NONE] = "invalid arguments",
        [REFUSAL_KIND] = "an unknown collective",
        [REFUSAL_DTYPE] = "an unsupported or unknown type",
        [REFUSAL_OP] = "an unsupported or unknown operator",
        [REFUSAL_ROOT] = "a root that is out of range",
        [REFUSAL_SIZE] = "a count that is too large",
        [REFUSAL_NULL] = "a null buffer",
        [REFUSAL_ALIGNMENT] = "a buffer that is not aligned to its elements",
        [REFUSAL_OVERLAP] = "buffers that overlap and are not in place",
        [REFUSAL_RANGE] = "a range that does not lie within one allocated buffer",
        [REFUSAL_QUARANTINE] = "a quarantined buffer",
        [REFUSAL_STREAM] = "a CUDA stream with host memory",
        [REFUSAL_MIXED] = "two buffers that are not both on the host or on one GPU",
        [REFUSAL_CAPTURE] = "a CUDA stream that is being captured",
        [REFUSAL_GPU] = "GPU memory or a stream that it could not use",
        [REFUSAL_TENSOR] = "a tensor that it could not use",
        [REFUSAL_WEIGHT] = "a weight for something other than a sum",
        [REFUSAL_SPARSE] = "a sparse tensor",
        [REFUSAL_SHAPE] = "tensors whose sizes or types do not fit each other",
        [REFUSAL_BATCH] = "a buffer that overlaps another in its batch",
    };
    return texts[refusal < REFUSAL_COUNT ? refusal : REFUSAL_NONE];
}

enum refusal shape_check(const struct descriptor *descriptor, uint32_t ranks) {
    if (descriptor->kind >= KIND_COUNT || (descriptor->kind == KIND_TRANSFER && ranks != 2))
        return REFUSAL_KIND;
    if (descriptor->dtype >= DTYPE_COUNT)
        return REFUSAL_DTYPE;
    if (descriptor->op >= OP_COUNT && descriptor->op != OP_WEIGHTED_SUM &&
        !(shape_is_scaled(descriptor) && descriptor->dtype <= GRADBUS_F64))
        return REFUSAL_OP;
    if (descriptor->root >= ranks)
        return REFUSAL_ROOT;
    if (descriptor->count <= MAX_BUFFER_BYTES / MAX_RANKS / sizeof(uint64_t))
        return REFUSAL_NONE;
    /* The first test keeps the products in the other two far from overflow. */
    if (descriptor->count > MAX_BUFFER_BYTES ||
        shape_bytes(descriptor, SEND, ranks) > MAX_BUFFER_BYTES ||
        shape_bytes(descriptor, RECV, ranks) > MAX_BUFFER_BYTES)
        return REFUSAL_SIZE;
    return REFUSAL_NONE;
}

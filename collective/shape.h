/* What each collective reads and writes.
 *
 * Data is thought of as cells, one for each rank. Cell c of the result is made from cell c of
 * every rank that sends one, and goes to every rank that receives one. Alltoall alone differs:
 * rank a's cell b becomes rank b's cell a.
 */
#pragma once

#include "kernels/task.h"
#include "shm/ring.h"

enum kind {
    KIND_BARRIER,
    KIND_ALLREDUCE,
    KIND_REDUCE,
    KIND_BROADCAST,
    KIND_ALLGATHER,
    KIND_REDUCE_SCATTER,
    KIND_ALLTOALL,
    KIND_GATHER,
    KIND_SCATTER,
    KIND_TRANSFER, /* in a pair of ranks, from the root to the other */
    KIND_COUNT,
    KIND_COLLECTIVES = KIND_TRANSFER
};

enum side { SEND, RECV, SIDE_COUNT };

enum layout {
    LAYOUT_NONE,
    LAYOUT_SLICED,    /* `count` elements, cut into the cells */
    LAYOUT_OWN_CELL,  /* `count` elements, which are the rank's own cell */
    LAYOUT_ALL_CELLS, /* `count` elements for each cell */
};

struct shape {
    const char *name;
    enum layout layout[SIDE_COUNT];
    bool root_only[SIDE_COUNT];
    bool reduces;
};

extern const struct shape shapes[KIND_COUNT];

static inline const char *kind_name(uint64_t kind) {
    return kind < KIND_COUNT ? shapes[kind].name : "an unknown collective";
}

/* Why a call is invalid. Other ranks learn it from the descriptor. */
enum refusal {
    REFUSAL_NONE,
    REFUSAL_KIND,
    REFUSAL_DTYPE,
    REFUSAL_OP,
    REFUSAL_ROOT,
    REFUSAL_SIZE,
    REFUSAL_NULL,
    REFUSAL_ALIGNMENT,
    REFUSAL_OVERLAP,
    REFUSAL_RANGE,
    REFUSAL_QUARANTINE,
    REFUSAL_STREAM,
    REFUSAL_MIXED,
    REFUSAL_CAPTURE,
    REFUSAL_GPU,
    REFUSAL_TENSOR,
    REFUSAL_WEIGHT,
    REFUSAL_SPARSE,
    REFUSAL_SHAPE,
    REFUSAL_BATCH,
    REFUSAL_COUNT
};

const char *refusal_text(uint64_t refusal);

/* Checks all of a descriptor but its buffers. The functions below need one that has passed. */
enum refusal shape_check(const struct descriptor *descriptor, uint32_t ranks);

static inline bool shape_uses(const struct descriptor *descriptor, enum side side, uint32_t rank) {
    const struct shape *shape = &shapes[descriptor->kind];
    bool is_root = rank == descriptor->root;
    if (descriptor->kind == KIND_TRANSFER)
        return is_root == (side == SEND);
    return shape->layout[side] != LAYOUT_NONE && (!shape->root_only[side] || is_root);
}

/* The size of the buffer on that side, for a rank that uses it. */
static inline uint64_t shape_bytes(const struct descriptor *descriptor, enum side side,
                                   uint32_t ranks) {
    uint64_t cells = shapes[descriptor->kind].layout[side] == LAYOUT_ALL_CELLS ? ranks : 1;
    return descriptor->count * dtype_size(descriptor->dtype) * cells;
}

static inline bool side_is_staged(const struct descriptor *descriptor, enum side side) {
    return descriptor->flags & (side == SEND ? DESCRIPTOR_SEND_STAGED : DESCRIPTOR_RECV_STAGED);
}

static inline bool shape_is_scaled(const struct descriptor *descriptor) {
    return descriptor->op == OP_SCALED_SUM || descriptor->op == OP_NEGATED_SCALED_SUM;
}

/* What a task of the operation does. A scaled sum is an average with a factor. A weighted one
 * is a plain sum, but for the task that reads the ranks' inputs: see shape_weigh. */
static inline uint32_t shape_task_op(const struct descriptor *descriptor) {
    if (!shapes[descriptor->kind].reduces)
        return TASK_COPY;
    if (descriptor->op < OP_COUNT)
        return descriptor->op;
    return shape_is_scaled(descriptor) ? GRADBUS_AVG : GRADBUS_SUM;
}

/* A factor's sign bit would be TAG_GPU, so the operator holds it. This is 0 if there is none. */
static inline double shape_factor(const struct descriptor *descriptor) {
    uint64_t bits = shape_is_scaled(descriptor) ? descriptor->tag & ~TAG_GPU : 0;
    double magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    return descriptor->op == OP_NEGATED_SCALED_SUM ? -magnitude : magnitude;
}

/* A task of the operation, with no operands counted yet. */
static inline struct task shape_task(const struct descriptor *descriptor, uint64_t count,
                                     const char *const *sources, char *const *destinations) {
    return (struct task){.sources = sources,
                         .destinations = destinations,
                         .count = count,
                         .dtype = descriptor->dtype,
                         .op = shape_task_op(descriptor),
                         .factor = shape_factor(descriptor)};
}

static inline void shape_set_factor(struct descriptor *descriptor, double factor) {
    uint64_t bits;
    memcpy(&bits, &factor, sizeof bits);
    descriptor->op = bits & TAG_GPU ? OP_NEGATED_SCALED_SUM : OP_SCALED_SUM;
    descriptor->tag = bits & ~TAG_GPU;
}

static inline void shape_set_weight(struct descriptor *descriptor, uint64_t bits) {
    descriptor->op = OP_WEIGHTED_SUM;
    descriptor->tag = bits & ~TAG_GPU;
    if (bits & TAG_GPU)
        descriptor->flags |= DESCRIPTOR_WEIGHT_TOP;
}

/* For a task with a source for each descriptor. It stores a weight for each in `weights`. */
static inline void shape_weigh(struct task *task, const struct descriptor *descriptors,
                               uint64_t *weights) {
    if (descriptors->op != OP_WEIGHTED_SUM || task->op == TASK_COPY)
        return;
    for (uint32_t source = 0; source < task->source_count; source++)
        weights[source] = (descriptors[source].tag & ~TAG_GPU) |
                          (descriptors[source].flags & DESCRIPTOR_WEIGHT_TOP ? TAG_GPU : 0);
    task->op = TASK_WEIGHTED_SUM;
    task->weights = weights;
}

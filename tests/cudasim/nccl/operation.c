/* A pipe's counter is stored with release after its slot is written or read, and loaded with
 * acquire before the other side takes that slot. The lock is let go while bytes move. */
#include "tests/cudasim/nccl/operation.h"

#include <stdlib.h>
#include <string.h>

#include "tests/cudasim/nccl/arithmetic.h"

enum { JUNK = 0xdb };

/* Operations of one group that share a communicator or a stream, and so progress together. */
struct batch {
    struct list link, operations;
};

/* Stream work that is captured, or that a sticky error drops, stays here, and is no leak. */
static struct list batches = {&batches, &batches};

static uint64_t count_of(const _Atomic uint64_t *counter) {
    return atomic_load_explicit(counter, memory_order_acquire);
}

static void count_past(_Atomic uint64_t *counter, uint64_t piece) {
    atomic_store_explicit(counter, piece + 1, memory_order_release);
}

static struct pipe *pipe_of(const struct operation *operation) {
    const struct ncclComm *comm = operation->comm;
    if (operation->kind == KIND_COLLECTIVE)
        return &comm->clique->inputs[comm->rank];
    return operation->kind == KIND_SEND ? &comm->clique->pipes[comm->rank][operation->peer]
                                        : &comm->clique->pipes[operation->peer][comm->rank];
}

/* The counts of the rank that is furthest behind. */
struct progress {
    uint64_t written, read;
};

static struct progress progress_of(const struct operation *operation) {
    const struct pipe *pipe = pipe_of(operation);
    struct progress least = {count_of(&pipe->written), count_of(&pipe->read)};
    for (int rank = 0; operation->kind == KIND_COLLECTIVE && rank < operation->comm->size; rank++) {
        pipe = &operation->comm->clique->inputs[rank];
        struct progress next = {count_of(&pipe->written), count_of(&pipe->read)};
        least = (struct progress){MIN(least.written, next.written), MIN(least.read, next.read)};
    }
    return least;
}

static bool has_piece(const struct operation *operation, uint64_t piece) {
    return piece >= operation->first_piece && piece < operation->end_piece;
}

static size_t piece_bytes(const struct operation *operation, uint64_t piece) {
    return MIN(operation->bytes - (piece - operation->first_piece) * PIECE_BYTES, PIECE_BYTES);
}

static size_t piece_offset(const struct operation *operation, uint64_t piece) {
    return (piece - operation->first_piece) * PIECE_BYTES;
}

/* Null if there is no such side, and for an empty operation, whose one piece only shows that the
 * peers take part. */
static char *locate_side(const struct operation *operation, bool writes) {
    const char *start = writes ? operation->output : operation->input;
    return start && operation->bytes
               ? SIM.locate(operation->comm->context, start,
                            writes ? operation->output_bytes : operation->bytes, writes)
               : NULL;
}

static bool write_piece(const struct operation *operation) {
    struct pipe *pipe = pipe_of(operation);
    uint64_t piece = count_of(&pipe->written);
    if (!has_piece(operation, piece) || piece - progress_of(operation).read >= PIPE_SLOTS)
        return false;
    const char *from = locate_side(operation, false);
    SIM.unlock();
    if (from)
        memcpy(pipe->slots[piece % PIPE_SLOTS], from + piece_offset(operation, piece),
               piece_bytes(operation, piece));
    if (from && operation->op == ncclAvg)
        arithmetic_scale(operation->type, pipe->slots[piece % PIPE_SLOTS],
                         piece_bytes(operation, piece), operation->comm->size);
    SIM.lock();
    count_past(&pipe->written, piece);
    return true;
}

/* As in a ring, each piece starts at another rank. Which one depends on the size. */
static void reduce_piece(const struct operation *operation, uint64_t piece, char *output) {
    const struct pipe *inputs = operation->comm->clique->inputs;
    uint64_t size = (uint64_t)operation->comm->size;
    uint64_t first = (scramble(operation->count) % size + piece - operation->first_piece) % size;
    size_t own = operation->form == FORM_REDUCE_SCATTER
                     ? (size_t)operation->comm->rank * operation->output_bytes
                     : 0;
    size_t offset = piece_offset(operation, piece);
    size_t start = MAX(offset, own);
    size_t end = MIN(offset + piece_bytes(operation, piece), own + operation->output_bytes);
    if (start >= end)
        return;
    char *to = output + (start - own);
    memcpy(to, inputs[first].slots[piece % PIPE_SLOTS] + (start - offset), end - start);
    for (uint64_t hop = 1; hop < size; hop++)
        arithmetic_fold(operation->type, operation->op, to,
                        inputs[(first + hop) % size].slots[piece % PIPE_SLOTS] + (start - offset),
                        end - start);
}

static void deliver_piece(const struct operation *operation, uint64_t piece, char *output) {
    const struct pipe *inputs = operation->comm->clique->inputs;
    size_t offset = piece_offset(operation, piece);
    size_t bytes = piece_bytes(operation, piece);
    if (operation->kind == KIND_RECEIVE)
        memcpy(output + offset, pipe_of(operation)->slots[piece % PIPE_SLOTS], bytes);
    else if (operation->form == FORM_BROADCAST)
        memcpy(output + offset, inputs[operation->root].slots[piece % PIPE_SLOTS], bytes);
    else if (operation->form == FORM_ALLGATHER)
        for (size_t rank = 0; rank < (size_t)operation->comm->size; rank++)
            memcpy(output + rank * operation->bytes + offset,
                   inputs[rank].slots[piece % PIPE_SLOTS], bytes);
    else
        reduce_piece(operation, piece, output);
}

static bool read_piece(const struct operation *operation) {
    struct pipe *pipe = pipe_of(operation);
    uint64_t piece = count_of(&pipe->read);
    if (!has_piece(operation, piece) || piece >= progress_of(operation).written)
        return false;
    char *to = locate_side(operation, true);
    SIM.unlock();
    if (to)
        deliver_piece(operation, piece, to);
    SIM.lock();
    count_past(&pipe->read, piece);
    return true;
}

static void finish(struct operation *operation) {
    list_remove(&operation->link);
    list_remove(&operation->in_communicator);
    communicator_tidy(operation->comm);
    free(operation);
}

/* Returns whether anything happened. */
static bool advance(struct operation *operation) {
    const struct ncclComm *comm = operation->comm;
    if (communicator_is_aborted(comm)) {
        char *output = locate_side(operation, true);
        if (output)
            memset(output, JUNK, operation->output_bytes);
        /* NCCL's kernel stops waiting, and so passes on what it never got. */
        if (comm->clique && operation->kind == KIND_COLLECTIVE && is_asked_for("NCCLSIM_GATED")) {
            count_past(&pipe_of(operation)->written, operation->end_piece - 1);
            count_past(&pipe_of(operation)->read, operation->end_piece - 1);
        }
        finish(operation);
        return true;
    }
    if (comm->error)
        return false;
    bool has_written = operation->kind != KIND_RECEIVE && write_piece(operation);
    bool has_read = operation->kind != KIND_SEND && read_piece(operation);
    if (count_of(&pipe_of(operation)->read) < operation->end_piece)
        return has_written || has_read;
    finish(operation);
    return true;
}

static void run_batch(void *argument) {
    struct batch *batch = argument;
    for (uint64_t nap_us = 0; !list_is_empty(&batch->operations);) {
        if (!SIM.is_usable())
            return;
        bool has_moved = false;
        // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): an operation leaves the list when freed
        LIST_FOR_EACH (link, &batch->operations)
            has_moved |= advance(OPERATION_AT(link));
        if (has_moved)
            nap_us = 0;
        else
            nap_longer(&nap_us);
    }
    list_remove(&batch->link);
    free(batch);
}

static void take_turn(struct operation *operation) {
    uint64_t *pieces = &operation->comm->pieces[operation->peer][operation->kind];
    operation->first_piece = *pieces;
    operation->end_piece = *pieces += MAX(divide_up(operation->bytes, PIECE_BYTES), 1);
    list_append(&operation->comm->operations, &operation->in_communicator);
}

static struct batch *batch_new_empty(void) {
    struct batch *batch = SIM.record_new(sizeof *batch);
    list_init(&batch->operations);
    list_append(&batches, &batch->link);
    return batch;
}

/* A batch that was captured stays as it is, and each replay runs a copy. */
static void replay_batch(void *argument) {
    const struct batch *captured = argument;
    struct batch *batch = batch_new_empty();
    LIST_FOR_EACH (link, &captured->operations) {
        struct operation *operation = SIM.record_new(sizeof *operation);
        *operation = *OPERATION_AT(link);
        CHECK(operation->comm->state != STATE_DESTROYED, "the communicator is destroyed");
        take_turn(operation);
        list_append(&batch->operations, &operation->link);
    }
    run_batch(batch);
}

static bool is_captured(const struct operation *operation) {
    return SIM.is_capturing(operation->comm->context, operation->stream);
}

static void take(struct batch *batch, struct operation *operation) {
    list_remove(&operation->link);
    list_append(&batch->operations, &operation->link);
}

/* The first operation, and all that it is tied to, directly or not. */
static struct batch *batch_new(struct list *operations) {
    struct batch *batch = batch_new_empty();
    take(batch, OPERATION_AT(operations->next));
    for (struct list *at = batch->operations.next; at != &batch->operations; at = at->next) {
        const struct operation *taken = OPERATION_AT(at);
        LIST_FOR_EACH (link, operations) {
            struct operation *other = OPERATION_AT(link);
            if (other->comm == taken->comm ||
                (other->stream == taken->stream && other->comm->context == taken->comm->context))
                take(batch, other);
        }
    }
    return batch;
}

static void batch_enqueue(struct batch *batch, CUstream *streams) {
    size_t count = 0;
    LIST_FOR_EACH (link, &batch->operations) {
        size_t known = 0;
        while (known < count && streams[known] != OPERATION_AT(link)->stream)
            known++;
        if (known == count)
            streams[count++] = OPERATION_AT(link)->stream;
    }
    const struct operation *first = OPERATION_AT(batch->operations.next);
    CHECK(count == 1 || !is_captured(first),
          "a captured group on several streams is not simulated");
    SIM.enqueue(first->comm->context, streams, count, is_captured(first) ? replay_batch : run_batch,
                batch);
}

void operations_enqueue(struct list *operations) {
    size_t count = 0;
    LIST_FOR_EACH (link, operations) {
        if (!is_captured(OPERATION_AT(link)))
            take_turn(OPERATION_AT(link));
        count++;
    }
    CUstream *streams = SIM.record_new((count + 1) * sizeof(CUstream));
    while (!list_is_empty(operations))
        batch_enqueue(batch_new(operations), streams);
    free(streams);
}

bool operation_is_doomed(const struct operation *operation) {
    const struct clique *clique = operation->comm->clique;
    for (int rank = 0; rank < operation->comm->size; rank++) {
        const struct pipe *pipe =
            operation->kind == KIND_COLLECTIVE ? &clique->inputs[rank] : pipe_of(operation);
        const _Atomic uint64_t *part = operation->kind == KIND_SEND ? &pipe->read : &pipe->written;
        if (operation_involves(operation, rank) && member_is_gone(&clique->members[rank]) &&
            count_of(part) < operation->end_piece)
            return true;
    }
    return false;
}

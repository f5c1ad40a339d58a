/* One call's data, which moves through the clique's pipes a piece at a time. */
#pragma once

#include "tests/cudasim/nccl/communicator.h"

struct operation {
    struct list link; /* in its group, and then in its batch */
    struct list in_communicator;
    struct ncclComm *comm;
    CUstream stream;
    enum kind kind;
    int peer; /* 0 for a collective */
    enum form form;
    int root;
    const char *input; /* of a broadcast, only the root has one */
    char *output;      /* a send has none, as a receive has no input */
    size_t count;
    size_t bytes; /* that go through a pipe */
    size_t output_bytes;
    ncclDataType_t type;
    ncclRedOp_t op;
    uint64_t first_piece, end_piece; /* its turn in the pipes */
};

#define OPERATION_AT(place) CONTAINER_OF(place, struct operation, link)

static inline bool operation_involves(const struct operation *operation, int rank) {
    return operation->kind == KIND_COLLECTIVE ? rank != operation->comm->rank
                                              : rank == operation->peer;
}

/* Takes the operations out of the list, and puts them on their streams. May let go of the lock. */
void operations_enqueue(struct list *operations);
/* Whether a peer is gone that has yet to do its part. */
bool operation_is_doomed(const struct operation *operation);

/* The functions that move data: each checks its arguments, and adds to the thread's group. */
#include <unistd.h>

#include "tests/cudasim/nccl/arithmetic.h"
#include "tests/cudasim/nccl/group.h"

static void check_driver(struct ncclComm *comm) {
    comm->driver = gettid();
    for (const struct ncclComm *other = communicators; other; other = other->next)
        if (other->driver == comm->driver && !communicator_is_closed(other))
            CHECK(other->context == comm->context || group_is_open(),
                  "one thread drives communicators on several GPUs without a group");
}

static void check_buffer(const struct operation *operation, const char *buffer, size_t bytes,
                         bool writes) {
    CHECK((uintptr_t)buffer % arithmetic_size(operation->type) == 0,
          "the buffer at %p is misaligned", (const void *)buffer);
    if (bytes > 0)
        SIM.locate(operation->comm->context, buffer, bytes, writes);
}

/* Sets the sizes of the two sides, and drops one that this rank does not use. */
static void shape(struct operation *operation) {
    const struct ncclComm *comm = operation->comm;
    CHECK(operation->root >= 0 && operation->root < comm->size, "there is no root %d among %d",
          operation->root, comm->size);
    bool is_root = operation->root == comm->rank;
    operation->output_bytes = operation->bytes;
    if (operation->form == FORM_ALLGATHER)
        operation->output_bytes *= (size_t)comm->size;
    if (operation->form == FORM_REDUCE_SCATTER)
        operation->bytes *= (size_t)comm->size;
    if (operation->kind == KIND_RECEIVE || (operation->form == FORM_BROADCAST && !is_root))
        operation->input = NULL;
    else
        check_buffer(operation, operation->input, operation->bytes, false);
    if (operation->kind == KIND_SEND || (operation->form == FORM_REDUCE && !is_root))
        operation->output = NULL;
    else
        check_buffer(operation, operation->output, operation->output_bytes, true);
}

static ncclResult_t submit(struct entry entry, struct operation operation) {
    if (!entry.proceeds)
        return group_spoil(entry.result);
    struct ncclComm *comm = operation.comm;
    communicator_require_ready(comm);
    if (comm->error || !SIM.is_usable())
        return group_spoil(comm->error ? comm->error : fail_for_driver());
    check_driver(comm);
    size_t size = arithmetic_size(operation.type);
    CHECK(size, "type %d is not simulated", (int)operation.type);
    bool is_float = operation.type >= ncclFloat16;
    CHECK((unsigned)operation.op < ncclAvg || (operation.op == ncclAvg && is_float),
          "operator %d is not simulated", (int)operation.op);
    CHECK(!__builtin_mul_overflow(operation.count, size, &operation.bytes),
          "%zu elements are out of bounds", operation.count);
    CHECK(operation.peer >= 0 && operation.peer < comm->size, "there is no rank %d among %d",
          operation.peer, comm->size);
    SIM.check_stream(comm->context, operation.stream);
    shape(&operation);
    return group_add_operation(&operation);
}

#define COLLECTIVE(...)                                                             \
    (struct operation) {                                                            \
        .comm = comm, .stream = stream, .kind = KIND_COLLECTIVE, .input = sendbuff, \
        .output = recvbuff, .type = datatype, __VA_ARGS__                           \
    }

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTRY();
    return submit(entry, COLLECTIVE(.form = FORM_ALLREDUCE, .count = count, .op = op));
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    ENTRY();
    return submit(entry, COLLECTIVE(.form = FORM_REDUCE, .count = count, .op = op, .root = root));
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    ENTRY();
    return submit(entry, COLLECTIVE(.form = FORM_REDUCE_SCATTER, .count = recvcount, .op = op));
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ENTRY();
    return submit(entry, COLLECTIVE(.form = FORM_BROADCAST, .count = count, .root = root));
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    ENTRY();
    return submit(entry, COLLECTIVE(.form = FORM_ALLGATHER, .count = sendcount));
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTRY();
    return submit(entry, (struct operation){.comm = comm,
                                            .stream = stream,
                                            .kind = KIND_SEND,
                                            .peer = peer,
                                            .input = sendbuff,
                                            .count = count,
                                            .type = datatype});
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    ENTRY();
    return submit(entry, (struct operation){.comm = comm,
                                            .stream = stream,
                                            .kind = KIND_RECEIVE,
                                            .peer = peer,
                                            .output = recvbuff,
                                            .count = count,
                                            .type = datatype});
}

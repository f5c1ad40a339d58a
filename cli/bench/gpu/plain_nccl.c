#include "cli/bench/gpu/plain_nccl.h"

#include "base/nccl_library.h"
#include "base/nccl_types.h"
#include "base/symbol.h"
#include "cli/bench/fatal.h"

#define NCCL_FUNCTIONS(X)    \
    X(ncclCommDestroy)       \
    X(ncclCommGetAsyncError) \
    X(ncclCommInitRank)      \
    X(ncclGetErrorString)    \
    X(ncclGetUniqueId)

struct plain_nccl {
#define MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    NCCL_FUNCTIONS(MEMBER)
    /* The collectives have only four signatures. Calling by signature lets a header from before
     * NCCL 2.28 serve for alltoall, gather and scatter too. */
    union {
        void *symbol;
        __typeof__(ncclAllGather) *bare;
        __typeof__(ncclAllReduce) *with_op;
        __typeof__(ncclBroadcast) *with_root;
        __typeof__(ncclReduce) *with_both;
    } collective;
    ncclComm_t communicator;
};

static const char *const symbols[KIND_COLLECTIVES] = {
    [KIND_ALLREDUCE] = "ncclAllReduce",
    [KIND_REDUCE] = "ncclReduce",
    [KIND_BROADCAST] = "ncclBroadcast",
    [KIND_ALLGATHER] = "ncclAllGather",
    [KIND_REDUCE_SCATTER] = "ncclReduceScatter",
    [KIND_ALLTOALL] = "ncclAlltoAll",
    [KIND_GATHER] = "ncclGather",
    [KIND_SCATTER] = "ncclScatter",
};

static void exit_on_nccl_error(const struct plain_nccl *nccl, ncclResult_t result,
                               const char *what) {
    if (result != ncclSuccess)
        exit_on_error(ERROR(GRADBUS_EDEVICE, "%s failed: %s (NCCL_DEBUG=WARN tells more)", what,
                            nccl->ncclGetErrorString(result)));
}

#define NCCL(nccl, function, ...) exit_on_nccl_error(nccl, (nccl)->function(__VA_ARGS__), #function)

int plain_nccl_new(gradbus_group *group, enum kind kind, int *version,
                   struct plain_nccl **created) {
    struct nccl_library library;
    int status = nccl_library_open(&library);
    if (status < 0)
        return status;
    const char *missing = NULL;
    *version = library.version;
    struct plain_nccl *nccl = allocate_zeroed(sizeof *nccl);
#define FIND(name) \
    nccl->name = (__typeof__(nccl->name))symbol_find(library.handle, #name, &missing);
    NCCL_FUNCTIONS(FIND)
    nccl->collective.symbol = symbol_find(library.handle, symbols[kind], &missing);
    if (missing) {
        free(nccl);
        return ERROR(GRADBUS_EUNSUPPORTED, "this NCCL has no %s; try a newer one", missing);
    }
    ncclUniqueId id = {0};
    if (gradbus_rank(group) == 0)
        NCCL(nccl, ncclGetUniqueId, &id);
    exit_on_library_error(gradbus_broadcast(group, &id, &id, sizeof id, GRADBUS_U8, 0, NULL));
    NCCL(nccl, ncclCommInitRank, &nccl->communicator, gradbus_size(group), id, gradbus_rank(group));
    *created = nccl;
    return 0;
}

void plain_nccl_call(const struct plain_nccl *nccl, const struct trial *trial, CUstream stream) {
    const struct descriptor *call = &trial->call;
    const struct shape *shape = &shapes[call->kind];
    bool has_root = shape->root_only[SEND] || shape->root_only[RECV];
    ncclDataType_t dtype = nccl_dtype(call->dtype);
    ncclComm_t communicator = nccl->communicator;
    ncclResult_t result;
    if (shape->reduces && has_root)
        result = nccl->collective.with_both(trial->send, trial->recv, call->count, dtype,
                                            nccl_op(call->op), call->root, communicator, stream);
    else if (shape->reduces)
        result = nccl->collective.with_op(trial->send, trial->recv, call->count, dtype,
                                          nccl_op(call->op), communicator, stream);
    else if (has_root)
        result = nccl->collective.with_root(trial->send, trial->recv, call->count, dtype,
                                            call->root, communicator, stream);
    else
        result = nccl->collective.bare(trial->send, trial->recv, call->count, dtype, communicator,
                                       stream);
    exit_on_nccl_error(nccl, result, symbols[call->kind]);
}

void plain_nccl_check(const struct plain_nccl *nccl) {
    ncclResult_t failure = ncclSuccess;
    NCCL(nccl, ncclCommGetAsyncError, nccl->communicator, &failure);
    exit_on_nccl_error(nccl, failure, "an NCCL operation");
}

void plain_nccl_free(struct plain_nccl *nccl) {
    NCCL(nccl, ncclCommDestroy, nccl->communicator);
    free(nccl);
}

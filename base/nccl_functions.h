/* The real NCCL's functions, for the GPU worker and the ranks. Only builds with nccl.h have this.
 */
#pragma once

#include <nccl.h>

#include "base/nccl_library.h"

#define NCCL_FUNCTIONS(X)     \
    X(ncclAllGather)          \
    X(ncclAllReduce)          \
    X(ncclBroadcast)          \
    X(ncclCommAbort)          \
    X(ncclCommCount)          \
    X(ncclCommGetAsyncError)  \
    X(ncclCommInitRankConfig) \
    X(ncclCommSplit)          \
    X(ncclGetErrorString)     \
    X(ncclGetLastError)       \
    X(ncclGetUniqueId)        \
    X(ncclGroupEnd)           \
    X(ncclGroupStart)         \
    X(ncclRecv)               \
    X(ncclReduce)             \
    X(ncclReduceScatter)      \
    X(ncclSend)

extern struct nccl_functions {
    struct nccl_library library;
#define NCCL_MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    NCCL_FUNCTIONS(NCCL_MEMBER)
} nccl;

/* Opens the library on first use. Gives GRADBUS_EUNSUPPORTED if there is none that will do. */
int nccl_functions_load(void);

/* Gives 0 for ncclInProgress too. */
int nccl_check(ncclResult_t result, const char *what);
/* Ends the open group in any case. Gives `status` if that is a failure, or else the group's. */
int nccl_end_group(int status);

#define NCCL(function, ...) nccl_check(nccl.function(__VA_ARGS__), #function)

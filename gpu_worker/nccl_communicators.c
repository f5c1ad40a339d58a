#include "gpu_worker/nccl_communicators.h"

#include "base/nccl_library.h"
#include "base/nccl_types.h"
#include "base/symbol.h"

#define NCCL_FUNCTIONS(X)     \
    X(ncclAllReduce)          \
    X(ncclCommAbort)          \
    X(ncclCommGetAsyncError)  \
    X(ncclCommInitRankConfig) \
    X(ncclGetErrorString)     \
    X(ncclGetLastError)       \
    X(ncclGetUniqueId)        \
    X(ncclGroupEnd)           \
    X(ncclGroupStart)         \
    X(ncclRecv)               \
    X(ncclSend)

_Static_assert(sizeof(ncclUniqueId) == RAIL_ID_BYTES, "it fits");

static struct {
#define MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    NCCL_FUNCTIONS(MEMBER)
} nccl;

static int check(ncclResult_t result, const char *what) {
    if (result == ncclSuccess || result == ncclInProgress)
        return 0;
    return ERROR(GRADBUS_EDEVICE,
                 "%s failed: %s: %.200s (NCCL_DEBUG=WARN in the daemon tells more)", what,
                 nccl.ncclGetErrorString(result), nccl.ncclGetLastError(NULL));
}

#define NCCL(function, ...) check(nccl.function(__VA_ARGS__), #function)

int nccl_communicators_load(void) {
    static bool is_loaded;
    if (is_loaded)
        return 0;
    struct nccl_library library;
    int status = nccl_library_open(&library);
    if (status < 0)
        return ERROR(status, "GPUs on several nodes need NCCL in the daemon, but %s", error_text());
    const char *missing = NULL;
#define FIND(name) nccl.name = (__typeof__(nccl.name))symbol_find(library.handle, #name, &missing);
    NCCL_FUNCTIONS(FIND)
    is_loaded = !missing;
    return missing ? ERROR(GRADBUS_EUNSUPPORTED, "the daemon's %s lacks %s", library.path, missing)
                   : 0;
}

int nccl_communicators_make_ids(struct notice *notice, uint32_t rails) {
    int status = 0;
    for (uint32_t rail = 0; rail < rails && status == 0; rail++) {
        ncclUniqueId id = {0};
        status = NCCL(ncclGetUniqueId, &id);
        memcpy(notice->rail_ids[rail], &id, sizeof id);
    }
    return status;
}

void nccl_communicators_begin(struct nccl_communicators *communicators) {
    communicators->status = check(nccl.ncclGroupStart(), "ncclGroupStart");
    communicators->is_in_group = communicators->status == 0;
}

int nccl_communicators_end(struct nccl_communicators *communicators) {
    ncclResult_t result = communicators->is_in_group ? nccl.ncclGroupEnd() : ncclSuccess;
    return communicators->status < 0 ? communicators->status : check(result, "ncclGroupEnd");
}

/* NCCL takes its GPU from the current context. */
#define ON_RAIL(communicators, rail, function, ...)                                    \
    do {                                                                               \
        if ((communicators)->status < 0)                                               \
            break;                                                                     \
        GPU_ENTER(entered, (communicators)->devices[rail]->gpu);                       \
        (communicators)->status = entered < 0 ? entered : NCCL(function, __VA_ARGS__); \
    } while (0)

int nccl_communicators_build(struct nccl_communicators *communicators, const struct notice *ids,
                             uint32_t nodes, uint32_t own) {
    ncclConfig_t configs[MAX_RAILS];
    nccl_communicators_begin(communicators);
    for (uint32_t rail = 0; rail < communicators->rails; rail++) {
        ncclUniqueId id;
        memcpy(&id, ids->rail_ids[rail], sizeof id);
        configs[rail] = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
        /* This costs a thread in NCCL for each launch. But a blocking launch that connects to a
         * dead node never returns, and NCCL forbids an abort while a thread is inside it. */
        configs[rail].blocking = 0;
        ON_RAIL(communicators, rail, ncclCommInitRankConfig, &communicators->by_rail[rail],
                (int)nodes, id, (int)own, &configs[rail]);
    }
    return nccl_communicators_end(communicators);
}

void nccl_communicators_abort(struct nccl_communicators *communicators) {
    if (!communicators->rails)
        return;
    /* Abort all in one NCCL group: freeing one's memory may wait for the others' stuck kernels. */
    GPU_ENTER(status, communicators->devices[0]->gpu);
    nccl_communicators_begin(communicators);
    for (uint32_t rail = 0; rail < communicators->rails; rail++) {
        if (status == 0 && communicators->by_rail[rail])
            nccl.ncclCommAbort(communicators->by_rail[rail]);
        communicators->by_rail[rail] = NULL;
    }
    nccl_communicators_end(communicators);
    communicators->layout = 0;
    communicators->rails = 0;
}

void nccl_communicators_send(struct nccl_communicators *communicators, uint32_t rail, uint32_t node,
                             const char *data, uint64_t bytes) {
    ON_RAIL(communicators, rail, ncclSend, data, bytes, ncclUint8, (int)node,
            communicators->by_rail[rail], communicators->devices[rail]->network_stream);
}

void nccl_communicators_receive(struct nccl_communicators *communicators, uint32_t rail,
                                uint32_t node, char *data, uint64_t bytes) {
    ON_RAIL(communicators, rail, ncclRecv, data, bytes, ncclUint8, (int)node,
            communicators->by_rail[rail], communicators->devices[rail]->network_stream);
}

void nccl_communicators_allreduce(struct nccl_communicators *communicators, uint32_t rail,
                                  char *data, uint64_t count, uint32_t dtype, uint32_t op) {
    ON_RAIL(communicators, rail, ncclAllReduce, data, data, count, nccl_dtype(dtype), nccl_op(op),
            communicators->by_rail[rail], communicators->devices[rail]->network_stream);
}

int nccl_communicators_poll(const struct nccl_communicators *communicators) {
    bool is_ready = true;
    for (uint32_t rail = 0; rail < communicators->rails; rail++) {
        ncclResult_t state = ncclSuccess;
        GPU_ENTER(status, communicators->devices[rail]->gpu);
        if (status == 0)
            status = NCCL(ncclCommGetAsyncError, communicators->by_rail[rail], &state);
        if (status == 0)
            status = check(state, "NCCL");
        if (status < 0)
            return status;
        is_ready &= state == ncclSuccess;
    }
    return is_ready;
}

#include "gpu_worker/nccl_communicators.h"

#include <stdlib.h>

#include "base/nccl_functions.h"
#include "base/nccl_types.h"
#include "gpu_worker/launcher.h"

_Static_assert(sizeof(ncclUniqueId) == RAIL_ID_BYTES, "it fits");

struct nccl_rail_call {
    enum { CALL_SEND, CALL_RECEIVE, CALL_ALLREDUCE } kind;
    uint32_t rail, node;
    char *data;
    uint64_t count;
    ncclDataType_t dtype;
    ncclRedOp_t op;
};

int nccl_communicators_load(void) {
    int status = nccl_functions_load();
    return status < 0 ? ERROR(status, "GPUs on several nodes need NCCL in the daemon, but %s",
                              error_text())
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

/* Connects all rails or, without ids, splits them. */
static int take_step(struct nccl_communicators *communicators, const struct notice *ids,
                     uint32_t nodes, uint32_t own) {
    int status = nccl_check(nccl.ncclGroupStart(), "ncclGroupStart");
    if (status < 0)
        return status;
    for (uint32_t rail = 0; rail < communicators->rails && status == 0; rail++) {
        struct nccl_pair *pair = &communicators->by_rail[rail];
        /* NCCL takes its GPU from the current context. */
        GPU_ENTER(entered, communicators->devices[rail]->gpu);
        status = entered < 0 ? entered
                 : ids       ? nccl_pair_connect(pair, ids->rail_ids[rail], nodes, own)
                             : nccl_pair_split(pair);
    }
    return nccl_end_group(status);
}

int nccl_communicators_build(struct nccl_communicators *communicators, const struct notice *ids,
                             uint32_t nodes, uint32_t own) {
    return take_step(communicators, ids, nodes, own);
}

/* In one NCCL group, since freeing one's memory may wait for the others' stuck kernels. */
static void abort_on_all_rails(struct nccl_communicators *communicators,
                               void (*abort_one)(struct nccl_pair *pair)) {
    bool is_in_group = nccl.ncclGroupStart() == ncclSuccess;
    for (uint32_t rail = 0; rail < communicators->rails; rail++)
        abort_one(&communicators->by_rail[rail]);
    if (is_in_group)
        nccl.ncclGroupEnd();
}

void nccl_communicators_abort(struct nccl_communicators *communicators) {
    if (!communicators->rails)
        return;
    GPU_ENTER(status, communicators->devices[0]->gpu);
    (void)status; /* after a fault it fails, and the launch must still end */
    abort_on_all_rails(communicators, nccl_pair_abort_parent);
    launcher_end(communicators);
    abort_on_all_rails(communicators, nccl_pair_abort_child);
    free(communicators->calls);
    communicators->calls = NULL;
    communicators->call_capacity = 0;
    communicators->layout = 0;
    communicators->rails = 0;
}

void nccl_communicators_begin(struct nccl_communicators *communicators) {
    communicators->call_count = 0;
    communicators->status = 0;
}

static void add_call(struct nccl_communicators *communicators, struct nccl_rail_call call) {
    if (communicators->call_count == communicators->call_capacity) {
        size_t capacity = 2 * communicators->call_capacity + 1;
        struct nccl_rail_call *calls = reallocarray(communicators->calls, capacity, sizeof call);
        if (!calls) {
            communicators->status = ERROR_NO_MEMORY();
            return;
        }
        communicators->calls = calls;
        communicators->call_capacity = capacity;
    }
    communicators->calls[communicators->call_count++] = call;
}

void nccl_communicators_send(struct nccl_communicators *communicators, uint32_t rail, uint32_t node,
                             const char *data, uint64_t bytes) {
    add_call(communicators, (struct nccl_rail_call){CALL_SEND, rail, node, (char *)data, bytes});
}

void nccl_communicators_receive(struct nccl_communicators *communicators, uint32_t rail,
                                uint32_t node, char *data, uint64_t bytes) {
    add_call(communicators, (struct nccl_rail_call){CALL_RECEIVE, rail, node, data, bytes});
}

void nccl_communicators_allreduce(struct nccl_communicators *communicators, uint32_t rail,
                                  char *data, uint64_t count, uint32_t dtype, uint32_t op) {
    add_call(communicators, (struct nccl_rail_call){CALL_ALLREDUCE, rail, 0, data, count,
                                                    nccl_dtype(dtype), nccl_op(op)});
}

static int call_nccl(const struct nccl_communicators *communicators,
                     const struct nccl_rail_call *call) {
    const struct device *device = communicators->devices[call->rail];
    ncclComm_t comm = communicators->by_rail[call->rail].child;
    GPU_ENTER(status, device->gpu);
    if (status < 0)
        return status;
    switch (call->kind) {
    case CALL_SEND:
        return NCCL(ncclSend, call->data, call->count, ncclUint8, (int)call->node, comm,
                    device->network_stream);
    case CALL_RECEIVE:
        return NCCL(ncclRecv, call->data, call->count, ncclUint8, (int)call->node, comm,
                    device->network_stream);
    default:
        return NCCL(ncclAllReduce, call->data, call->data, call->count, call->dtype, call->op, comm,
                    device->network_stream);
    }
}

/* On the launcher's thread. */
static int launch_calls(void *argument) {
    const struct nccl_communicators *communicators = argument;
    GPU_ENTER(status, communicators->devices[communicators->calls[0].rail]->gpu);
    if (status == 0)
        status = nccl_check(nccl.ncclGroupStart(), "ncclGroupStart");
    if (status < 0)
        return status;
    for (size_t index = 0; index < communicators->call_count && status == 0; index++)
        status = call_nccl(communicators, &communicators->calls[index]);
    return nccl_end_group(status);
}

int nccl_communicators_end(struct nccl_communicators *communicators) {
    if (communicators->status < 0 || communicators->call_count == 0)
        return communicators->status;
    return launcher_begin(launch_calls, communicators);
}

int nccl_communicators_poll(struct nccl_communicators *communicators) {
    int is_ready = launcher_poll(communicators);
    if (is_ready <= 0)
        return is_ready;
    for (uint32_t rail = 0; rail < communicators->rails; rail++) {
        GPU_ENTER(status, communicators->devices[rail]->gpu);
        if (status == 0)
            status = nccl_pair_poll(&communicators->by_rail[rail]);
        if (status < 0)
            return status;
        is_ready &= status;
    }
    if (is_ready && !communicators->by_rail[0].is_split)
        return take_step(communicators, NULL, 0, 0);
    return is_ready;
}

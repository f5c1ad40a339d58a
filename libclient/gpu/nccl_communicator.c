#include "libclient/gpu/nccl_communicator.h"

#include <unistd.h>

#include "base/nccl_functions.h"
#include "base/nccl_pair.h"
#include "base/nccl_types.h"
#include "base/thread.h"
#include "libclient/gpu/nccl_lease.h"

_Static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES, "it fits");

#define WATCH_NS (20 * NS_PER_MS)
/* NCCL may notice a death before the daemon, which can name the rank. It gets this long. */
#define NAMING_NS NS_PER_S
/* How long a rank that leaves waits for the abort, so that its exit does not run beside that. */
#define ABORT_NS (3 * NS_PER_S)

enum { POLL_US = 200, CELL_ALIGNMENT = 128 };

struct nccl_communicator {
    const struct gpu *gpu;
    /* The thread uses these two only until the abort begins. */
    gradbus_group *group;
    _Atomic uint32_t *aborts; /* for the gate */

    pthread_t thread;
    _Atomic unsigned references; /* the owner's and the thread's */
    bool is_in_graph;
    struct nccl_lease lease; /* the thread's, if the group spans nodes */

    pthread_mutex_t lock; /* for the rest, and around NCCL's calls but launches and aborts */
    pthread_cond_t changed;
    struct nccl_pair pair;
    bool is_launching;
    uint64_t launch_began_ns, launch_timeout_ns;
    bool is_freed, is_aborting;
};

static bool has_failed(const struct nccl_communicator *communicator) {
    return group_page_has_failed(&communicator->group->group_page);
}

/* Unlike group_failure, this releases no stream. */
static int read_failure(const struct nccl_communicator *communicator) {
    struct failure failure;
    group_read_failure(communicator->group, communicator->group->timeout_ns, &failure);
    return ERROR(failure.status, "%s", failure.text);
}

static int fail(const struct nccl_communicator *communicator, int status) {
    group_fail_here(communicator->group, status);
    return read_failure(communicator);
}

static int fail_to_connect(uint64_t waited_ns) {
    return ERROR(GRADBUS_ETIMEOUT,
                 "NCCL has not connected the ranks in %.3g s (NCCL_DEBUG=INFO tells more)",
                 ns_to_seconds(waited_ns));
}

static void await_naming(const struct nccl_communicator *communicator) {
    for (uint64_t began_ns = clock_now_ns();
         !has_failed(communicator) && clock_now_ns() - began_ns < NAMING_NS;)
        usleep(POLL_US);
}

/* As nccl_pair_poll. The lock is held. */
static int poll_state(struct nccl_communicator *communicator) {
    int status = nccl_pair_poll(&communicator->pair);
    if (status < 0)
        await_naming(communicator);
    return status;
}

/* The thread that launches is inside NCCL, and can check nothing itself. */
static int check_launch(const struct nccl_communicator *communicator) {
    uint64_t waited_ns = clock_now_ns() - communicator->launch_began_ns;
    if (waited_ns >= WATCH_NS)
        group_watch_daemon(communicator->group);
    return waited_ns < communicator->launch_timeout_ns ? 0 : fail_to_connect(waited_ns);
}

static void watch(struct nccl_communicator *communicator) {
    pthread_mutex_lock(&communicator->lock);
    while (!communicator->is_freed && !has_failed(communicator)) {
        if (communicator->group->spans_nodes)
            nccl_lease_renew(&communicator->lease);
        int status = communicator->is_launching    ? check_launch(communicator)
                     : communicator->pair.is_ready ? poll_state(communicator)
                                                   : 0;
        struct timespec until = ns_to_timespec(clock_now_ns() + WATCH_NS);
        if (status < 0)
            fail(communicator, status);
        else
            pthread_cond_clockwait(&communicator->changed, &communicator->lock, CLOCK_MONOTONIC,
                                   &until);
    }
    pthread_mutex_unlock(&communicator->lock);
}

static void unref(struct nccl_communicator *communicator) {
    if (atomic_fetch_sub_explicit(&communicator->references, 1, memory_order_acq_rel) != 1)
        return;
    pthread_cond_destroy(&communicator->changed);
    pthread_mutex_destroy(&communicator->lock);
    free(communicator);
}

static void watch_and_abort(struct nccl_communicator *communicator) {
    /* After a fault this fails, and NCCL's threads and sockets must still go. */
    GPU_ENTER(status, communicator->gpu);
    /* Otherwise the abort would break a capture on another thread. */
    if (status == 0)
        driver.cuThreadExchangeStreamCaptureMode(
            &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
    watch(communicator);
    if (communicator->group->spans_nodes && has_failed(communicator))
        nccl_lease_await_other_nodes(&communicator->lease);
    if (has_failed(communicator))
        atomic_store_explicit(communicator->aborts, 1, memory_order_release);
    pthread_mutex_lock(&communicator->lock);
    communicator->is_aborting = true;
    pthread_cond_broadcast(&communicator->changed);
    pthread_mutex_unlock(&communicator->lock);
    nccl_pair_abort_parent(&communicator->pair);
    pthread_mutex_lock(&communicator->lock);
    while (communicator->is_launching)
        pthread_cond_wait(&communicator->changed, &communicator->lock);
    pthread_mutex_unlock(&communicator->lock);
    nccl_pair_abort_child(&communicator->pair);
}

static void *run_thread(void *communicator) {
    watch_and_abort(communicator);
    unref(communicator);
    return NULL;
}

int nccl_communicator_new(const struct channel *channel, const struct gpu *gpu, char *id,
                          struct nccl_communicator **created) {
    gradbus_group *group = channel->group;
    ncclUniqueId unique = {0};
    int status = nccl_pair_check_environment();
    if (status == 0)
        status = nccl_functions_load();
    if (status == 0)
        status = nccl_library_require(&nccl.library, LEAST_NCCL_ENGINE_VERSION, "the nccl engine");
    if (status == 0 && group->rank == 0)
        status = NCCL(ncclGetUniqueId, &unique);
    if (status < 0)
        return status;
    memcpy(id, &unique, sizeof unique);
    struct nccl_communicator *communicator = malloc(sizeof *communicator);
    if (!communicator)
        return ERROR_NO_MEMORY();
    struct signal_slot *first_slot = channel->streams.signals->slots[group->local_rank];
    *communicator = (struct nccl_communicator){
        .gpu = gpu,
        .group = group,
        .aborts = &first_slot->aborts,
        .references = 2,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    if (group->spans_nodes)
        nccl_lease_init(&communicator->lease, group->group_page.shared, first_slot);
    status = thread_start(&communicator->thread, "gradbus-nccl", run_thread, communicator);
    if (status < 0)
        free(communicator);
    else
        *created = communicator;
    return status;
}

void nccl_communicator_free(struct nccl_communicator *communicator) {
    if (!communicator)
        return;
    pthread_mutex_lock(&communicator->lock);
    communicator->is_freed = true;
    pthread_cond_broadcast(&communicator->changed);
    while (!communicator->is_aborting)
        pthread_cond_wait(&communicator->changed, &communicator->lock);
    pthread_mutex_unlock(&communicator->lock);
    /* With a graph that the program still has, the wait would be in vain. */
    uint64_t patience_ns = communicator->is_in_graph ? WATCH_NS : ABORT_NS;
    uint64_t began_ns = clock_now_ns();
    while (atomic_load_explicit(&communicator->references, memory_order_relaxed) > 1 &&
           clock_now_ns() - began_ns < patience_ns)
        usleep(POLL_US);
    pthread_detach(communicator->thread);
    unref(communicator);
}

/* Waits for NCCL, and then for the stream if there is one. The lock is held. */
static int await(struct nccl_communicator *communicator, CUstream stream, uint64_t timeout_ns) {
    for (uint64_t began_ns = clock_now_ns(); !has_failed(communicator);) {
        int status = poll_state(communicator);
        if (status > 0 && stream) {
            CUresult result = driver.cuStreamQuery(stream);
            status = result == CUDA_ERROR_NOT_READY ? 0
                     : result == CUDA_SUCCESS       ? 1
                                                    : driver_check(result, "cuStreamQuery");
        }
        if (status)
            return MIN(status, 0);
        uint64_t waited_ns = clock_now_ns() - began_ns;
        if (waited_ns >= timeout_ns)
            return fail_to_connect(waited_ns);
        group_watch_daemon(communicator->group);
        group_abort_if_interrupted(communicator->group);
        usleep(POLL_US);
    }
    return read_failure(communicator);
}

/* The thread aborts only after a failure, and takes the lock first. */
static int lock_unless_failed(struct nccl_communicator *communicator) {
    pthread_mutex_lock(&communicator->lock);
    return has_failed(communicator) ? read_failure(communicator) : 0;
}

static int unlock_with(struct nccl_communicator *communicator, int status) {
    if (status < 0 && status != GRADBUS_ETIMEOUT)
        status = fail(communicator, status);
    pthread_mutex_unlock(&communicator->lock);
    return status;
}

int nccl_communicator_connect(struct nccl_communicator *communicator, const char *id,
                              uint64_t timeout_ns) {
    const gradbus_group *group = communicator->group;
    int status = lock_unless_failed(communicator);
    if (status == 0)
        status = nccl_pair_connect(&communicator->pair, id, group->size, group->rank);
    if (status == 0)
        status = await(communicator, NULL, timeout_ns);
    if (status == 0)
        status = nccl_pair_split(&communicator->pair);
    return unlock_with(communicator, status < 0 ? status : await(communicator, NULL, timeout_ns));
}

int nccl_communicator_await_stream(struct nccl_communicator *communicator, CUstream stream,
                                   uint64_t timeout_ns) {
    int status = lock_unless_failed(communicator);
    return unlock_with(communicator, status < 0 ? status : await(communicator, stream, timeout_ns));
}

/* A round of an alltoall, gather or scatter: `bytes` of each cell, from `offset` on. */
static int send_and_receive(const struct nccl_communicator *communicator,
                            const struct nccl_call *call, uint64_t offset, uint64_t bytes,
                            CUstream stream) {
    const struct descriptor *descriptor = &call->descriptor;
    const enum layout *layout = shapes[descriptor->kind].layout;
    uint64_t cell_bytes = descriptor->count * dtype_size(descriptor->dtype);
    uint32_t own = communicator->group->rank;
    int status = nccl_check(nccl.ncclGroupStart(), "ncclGroupStart");
    if (status < 0)
        return status;
    for (uint32_t peer = 0; peer < communicator->group->size && status == 0; peer++) {
        uint64_t from = offset + (layout[SEND] == LAYOUT_ALL_CELLS ? peer * cell_bytes : 0);
        uint64_t to = offset + (layout[RECV] == LAYOUT_ALL_CELLS ? peer * cell_bytes : 0);
        if (shape_uses(descriptor, SEND, own) && shape_uses(descriptor, RECV, peer))
            status =
                NCCL(ncclSend, call->scratch ? call->scratch + peer * bytes : call->send + from,
                     bytes, ncclUint8, (int)peer, communicator->pair.child, stream);
        if (status == 0 && shape_uses(descriptor, RECV, own) && shape_uses(descriptor, SEND, peer))
            status = NCCL(ncclRecv, call->recv + to, bytes, ncclUint8, (int)peer,
                          communicator->pair.child, stream);
    }
    return nccl_end_group(status);
}

/* Only an alltoall takes less than whole cells. */
static int call_nccl(const struct nccl_communicator *communicator, const struct nccl_call *call,
                     uint64_t offset, uint64_t bytes, CUstream stream) {
    const struct descriptor *descriptor = &call->descriptor;
    uint64_t count = descriptor->count;
    ncclComm_t comm = communicator->pair.child;
    switch (descriptor->kind) {
    case KIND_ALLREDUCE:
        return NCCL(ncclAllReduce, call->send, call->recv, count, nccl_dtype(descriptor->dtype),
                    nccl_op(descriptor->op), comm, stream);
    case KIND_REDUCE:
        return NCCL(ncclReduce, call->send, call->recv, count, nccl_dtype(descriptor->dtype),
                    nccl_op(descriptor->op), descriptor->root, comm, stream);
    case KIND_REDUCE_SCATTER:
        return NCCL(ncclReduceScatter, call->send, call->recv, count, nccl_dtype(descriptor->dtype),
                    nccl_op(descriptor->op), comm, stream);
    case KIND_BROADCAST:
        return NCCL(ncclBroadcast, call->send, call->recv, bytes, ncclUint8, descriptor->root, comm,
                    stream);
    case KIND_ALLGATHER:
        return NCCL(ncclAllGather, call->send, call->recv, bytes, ncclUint8, comm, stream);
    default:
        return send_and_receive(communicator, call, offset, bytes, stream);
    }
}

static int launch_round(struct nccl_communicator *communicator, const struct nccl_call *call,
                        uint64_t offset, uint64_t bytes, CUstream stream, uint64_t timeout_ns) {
    int status = lock_unless_failed(communicator);
    if (status < 0)
        return unlock_with(communicator, status);
    communicator->is_launching = true;
    communicator->launch_began_ns = clock_now_ns();
    communicator->launch_timeout_ns = timeout_ns;
    pthread_mutex_unlock(&communicator->lock);

    status = call_nccl(communicator, call, offset, bytes, stream);

    pthread_mutex_lock(&communicator->lock);
    communicator->is_launching = false;
    if (communicator->is_aborting)
        pthread_cond_broadcast(&communicator->changed);
    if (status < 0)
        await_naming(communicator);
    return unlock_with(communicator, status);
}

int nccl_communicator_launch(struct nccl_communicator *communicator, const struct nccl_call *call,
                             CUstream stream, uint64_t timeout_ns) {
    uint32_t ranks = communicator->group->size;
    uint64_t cell_bytes = call->descriptor.count * dtype_size(call->descriptor.dtype);
    /* Any rank of an alltoall may be in place, so all take rounds that fit in scratch. */
    uint64_t span = call->descriptor.kind == KIND_ALLTOALL
                        ? NCCL_SCRATCH_BYTES / ranks / CELL_ALIGNMENT * (uint64_t)CELL_ALIGNMENT
                        : cell_bytes;
    communicator->is_in_graph |= call->is_captured;
    int status = 0;
    for (uint64_t offset = 0; offset < cell_bytes && status == 0; offset += span) {
        uint64_t bytes = MIN(span, cell_bytes - offset);
        /* Not under the lock: with a full queue, these may wait for the abort. */
        for (uint64_t peer = 0; call->scratch && peer < ranks && status == 0; peer++)
            status = DRIVER(cuMemcpyAsync, (CUdeviceptr)call->scratch + peer * bytes,
                            (CUdeviceptr)call->send + peer * cell_bytes + offset, bytes, stream);
        status = status < 0 ? fail(communicator, status)
                            : launch_round(communicator, call, offset, bytes, stream, timeout_ns);
    }
    return status;
}

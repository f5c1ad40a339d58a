/* NCCL's collectives, transfers and operators. */
#include <stdlib.h>
#include <string.h>

#include "nccl_shim/device.h"
#include "nccl_shim/grouping.h"

/* The library refuses what it does not know, and tells the other ranks. */
enum { UNKNOWN = -1 };

struct invocation {
    struct communicator *communicator;
    gradbus_group *group;
    gradbus_dtype dtype;
    gradbus_op op;
    uint64_t weight;
    bool is_captured;
    gradbus_call call;
};

static gradbus_dtype dtype_of(int dtype) {
    static const gradbus_dtype dtypes[] = {
        GRADBUS_I8,  GRADBUS_U8,  GRADBUS_I32, GRADBUS_U32,  GRADBUS_I64,    GRADBUS_U64,
        GRADBUS_F16, GRADBUS_F32, GRADBUS_F64, GRADBUS_BF16, GRADBUS_F8E4M3, GRADBUS_F8E5M2};
    return (size_t)dtype < ARRAY_LENGTH(dtypes) ? dtypes[dtype] : (gradbus_dtype)UNKNOWN;
}

/* The lock is held. */
static struct multiplier *find_multiplier(const struct communicator *communicator, int op) {
    size_t index = (size_t)op - NCCL_BUILT_IN_OPS;
    return index < communicator->multiplier_count && communicator->multipliers[index].exists
               ? &communicator->multipliers[index]
               : NULL;
}

static int refuse_capture(const char *what) {
    return ERROR(GRADBUS_EUNSUPPORTED,
                 "the stream is being captured, and a CUDA graph cannot hold %s; make the call "
                 "outside the capture",
                 what);
}

static int read_op(struct invocation *self, int op, int dtype, void *stream) {
    static const gradbus_op ops[NCCL_BUILT_IN_OPS] = {GRADBUS_SUM, GRADBUS_PROD, GRADBUS_MAX,
                                                      GRADBUS_MIN, GRADBUS_AVG};
    self->op = (unsigned)op < NCCL_BUILT_IN_OPS ? ops[op] : (gradbus_op)UNKNOWN;
    if ((unsigned)op < NCCL_BUILT_IN_OPS)
        return 0;
    pthread_mutex_lock(&self->communicator->lock);
    const struct multiplier *found = find_multiplier(self->communicator, op);
    struct multiplier multiplier = found ? *found : (struct multiplier){0};
    pthread_mutex_unlock(&self->communicator->lock);
    if (!found || multiplier.dtype != dtype)
        return 0;
    self->op = GRADBUS_SUM;
    self->weight = multiplier.bits;
    self->call.weight = multiplier.address ? multiplier.address : &self->weight;
    /* The stream may have yet to write the scalar, in pinned host memory too. */
    if (!multiplier.address || !(self->call.flags || device_holds(multiplier.address)))
        return 0;
    if (self->is_captured)
        return refuse_capture("a sum whose scalar is on the device, since the host reads that");
    self->call.weight = &self->weight;
    return device_read(self->communicator->device, &self->weight, multiplier.address,
                       gradbus_dtype_size(self->dtype), stream);
}

/* `used` is a buffer that this rank uses, and tells the kind of memory. */
static int begin(struct invocation *self, struct communicator *communicator, const void *used,
                 size_t count, int dtype, int op, void *stream) {
    *self = (struct invocation){
        .dtype = dtype_of(dtype),
        .call = {sizeof self->call, .stream = stream, .batch = grouping_batch()}};
    int status = communicator_enter(communicator);
    if (status < 0)
        return status;
    communicator_note_thread();
    self->communicator = communicator;
    self->group = communicator->group;
    if (communicator->is_revoked)
        return ERROR(GRADBUS_EUNSUPPORTED, "the communicator has been revoked");
    if (count ? device_holds(used) : device_is_active())
        self->call.flags = GRADBUS_CALL_STREAM;
    bool must_await = !self->call.flags && device_is_active();
    self->is_captured = (self->call.flags || must_await) && device_is_capturing(stream);
    if (must_await)
        status = self->is_captured ? refuse_capture("a call on host memory") : device_await(stream);
    if (self->is_captured)
        communicator->has_graphs = true;
    if (status == 0)
        status = read_op(self, op, dtype, stream);
    if (status == 0 && self->call.batch)
        status = grouping_include(communicator);
    /* The other ranks are about to wait for this call. */
    if (status < 0)
        gradbus_abort(self->group, error_text());
    return status;
}

static nccl_result end(const struct invocation *self, int status) {
    gradbus_call_from(NULL);
    if (self->communicator) {
        communicator_note(self->communicator, status);
        communicator_release(self->communicator);
    }
    return grouping_result(status);
}

/* The last arguments are the library's, between the group and the gradbus_call. */
#define INVOKE(function, used, op, ...)                                      \
    struct invocation self;                                                  \
    int status = begin(&self, communicator, used, count, dtype, op, stream); \
    gradbus_call_from(__builtin_return_address(0));                          \
    return end(&self, status < 0 ? status : relay(function(self.group, __VA_ARGS__, &self.call)))

#define BUFFERS const void *send, void *recv, size_t count, int dtype
#define PLACE struct communicator *communicator, void *stream

/* A collective, and the variant with tuning options that programs for later NCCLs may call. */
#define COLLECTIVE(name, parameters, ...)                                                         \
    NCCL_API(nccl_result, name, UNPACK parameters, PLACE) {                                       \
        INVOKE(__VA_ARGS__);                                                                      \
    }                                                                                             \
    NCCL_API(nccl_result, name##Config, UNPACK parameters, PLACE, const void *config) {           \
        if (config)                                                                               \
            return grouping_result(ERROR(GRADBUS_EUNSUPPORTED, #name "Config takes no options")); \
        INVOKE(__VA_ARGS__);                                                                      \
    }
#define UNPACK(...) __VA_ARGS__
#define DATA send, recv, count, self.dtype

COLLECTIVE(ncclAllReduce, (BUFFERS, int op), gradbus_allreduce, send, op, DATA, self.op)
COLLECTIVE(ncclReduce, (BUFFERS, int op, int root), gradbus_reduce, send, op, DATA, self.op, root)
COLLECTIVE(ncclReduceScatter, (BUFFERS, int op), gradbus_reduce_scatter, send, op, DATA, self.op)
COLLECTIVE(ncclBroadcast, (BUFFERS, int root), gradbus_broadcast, recv, 0, DATA, root)
COLLECTIVE(ncclAllGather, (BUFFERS), gradbus_allgather, send, 0, DATA)
COLLECTIVE(ncclAlltoAll, (BUFFERS), gradbus_alltoall, send, 0, DATA)
COLLECTIVE(ncclGather, (BUFFERS, int root), gradbus_gather, send, 0, DATA, root)
COLLECTIVE(ncclScatter, (BUFFERS, int root), gradbus_scatter, recv, 0, DATA, root)

NCCL_API(nccl_result, ncclBcast, void *buffer, size_t count, int dtype, int root, PLACE) {
    INVOKE(gradbus_broadcast, buffer, 0, buffer, buffer, count, self.dtype, root);
}

NCCL_API(nccl_result, ncclSend, const void *send, size_t count, int dtype, int peer, PLACE) {
    INVOKE(gradbus_send, send, 0, send, count, self.dtype, peer);
}

NCCL_API(nccl_result, ncclRecv, void *recv, size_t count, int dtype, int peer, PLACE) {
    INVOKE(gradbus_recv, recv, 0, recv, count, self.dtype, peer);
}

/* The lock is held. */
static int add_multiplier(struct communicator *communicator, struct multiplier multiplier,
                          int *op) {
    size_t index = 0;
    while (index < communicator->multiplier_count && communicator->multipliers[index].exists)
        index++;
    if (index == communicator->multiplier_count) {
        void *grown = reallocarray(communicator->multipliers, index + 1, sizeof multiplier);
        if (!grown)
            return ERROR_NO_MEMORY();
        communicator->multipliers = grown;
        communicator->multiplier_count++;
    }
    communicator->multipliers[index] = multiplier;
    *op = NCCL_BUILT_IN_OPS + (int)index;
    return 0;
}

NCCL_API(nccl_result, ncclRedOpCreatePreMulSum, int *op, const void *scalar, int dtype,
         int residence, struct communicator *communicator) {
    size_t bytes = gradbus_dtype_size(dtype_of(dtype));
    if (!op || !scalar || !bytes || (unsigned)residence > NCCL_SCALAR_ON_HOST)
        return result_of(ERROR(GRADBUS_EINVAL,
                               "a pre-multiplied sum needs a place for the "
                               "operator, a scalar, and a known type and residence"));
    struct multiplier multiplier = {true, dtype, residence == NCCL_SCALAR_ON_HOST ? NULL : scalar};
    if (!multiplier.address)
        memcpy(&multiplier.bits, scalar, bytes);
    int status = communicator_hold(communicator);
    if (status < 0)
        return result_of(status);
    pthread_mutex_lock(&communicator->lock);
    status = add_multiplier(communicator, multiplier, op);
    pthread_mutex_unlock(&communicator->lock);
    communicator_release(communicator);
    return result_of(status);
}

NCCL_API(nccl_result, ncclRedOpDestroy, int op, struct communicator *communicator) {
    int status = communicator_hold(communicator);
    if (status < 0)
        return result_of(status);
    pthread_mutex_lock(&communicator->lock);
    struct multiplier *multiplier = find_multiplier(communicator, op);
    if (multiplier)
        multiplier->exists = false;
    pthread_mutex_unlock(&communicator->lock);
    communicator_release(communicator);
    return result_of(multiplier ? 0
                                : ERROR(GRADBUS_EINVAL,
                                        "%d is no pre-multiplied sum of this "
                                        "communicator",
                                        op));
}

/* The fetch barrier: the ranks agree on the names, each copies its own tensors once nothing more
 * writes to them, and none goes on before all have. */
#include <inttypes.h>

#include "base/hash.h"
#include "libclient/core/hazards.h"
#include "libclient/gpu/gpu.h"
#include "libclient/set/launch.h"
#include "libclient/set/step.h"

struct fetch_request {
    gradbus_set *set;
    const gradbus_fetch *fetches;
    size_t count;
    bool joins;
    gradbus_call call;
};

static int check_one(const struct fetch_request *request, const gradbus_fetch *fetch,
                     uint64_t *hash) {
    const gradbus_set *set = request->set;
    struct tensor *tensor;
    enum part part;
    int status = catalogue_find_part(&set->catalogue, fetch->name, &tensor, &part);
    if (status == 0 && part == GRADIENT && set->is_stepping)
        status = step_check_awaitable(set, tensor);
    if (status < 0)
        return status;
    uint64_t bytes = tensor->bytes * (request->joins ? set->group->size : 1);
    if (bytes && (!fetch->copy || fetch->bytes < bytes))
        return ERROR(GRADBUS_EINVAL,
                     "the copy of \"%s\" takes %" PRIu64 " bytes, and has room for %zu",
                     fetch->name, bytes, fetch->copy ? fetch->bytes : 0);
    if (bytes && set->group->client->has_driver && gpu_owns(fetch->copy))
        return ERROR(GRADBUS_EINVAL, "the copy of \"%s\" must be in host memory", fetch->name);
    /* A rank that has marked nothing yet would get the last step's gradient. */
    uint64_t version = part == GRADIENT ? set->step + set->is_stepping : 0;
    *hash = hash_bytes(hash_bytes(*hash, &tensor->declared, sizeof tensor->declared), &version,
                       sizeof version);
    return 0;
}

static int check(const struct fetch_request *request, uint64_t *hash) {
    gradbus_set *set = request->set;
    *hash = hash_bytes(HASH_SEED, &request->joins, sizeof request->joins);
    pthread_mutex_lock(&set->lock);
    int status = set_check_working(set);
    if (status == 0 && request->count && !request->fetches)
        status = ERROR(GRADBUS_EINVAL, "the list of tensors is null");
    if (status == 0 && set_is_on_gpu(set))
        status = gpu_follow(set->options.device, request->call.stream, false);
    for (size_t index = 0; index < request->count && status == 0; index++)
        status = check_one(request, &request->fetches[index], hash);
    pthread_mutex_unlock(&set->lock);
    return status;
}

static gradbus_call on_host(const struct fetch_request *request) {
    return (gradbus_call){.channel = request->call.channel, .timeout_ms = request->call.timeout_ms};
}

/* A barrier that fails on every rank if `status` is a failure on any. */
static int barrier(const struct fetch_request *request, int status, uint64_t hash) {
    gradbus_group *group = request->set->group;
    gradbus_call call = on_host(request);
    if (status < 0)
        return collective_refuse(group, KIND_BARRIER, REFUSAL_TENSOR, &call, status);
    return collective_call(group, &(struct arguments){KIND_BARRIER, .tag = hash & ~TAG_GPU}, &call);
}

static char *own_copy(const struct fetch_request *request, const gradbus_fetch *fetch,
                      const struct tensor *tensor) {
    return (char *)fetch->copy + (request->joins ? request->set->group->rank * tensor->bytes : 0);
}

static int copy_own(const struct fetch_request *request, const gradbus_fetch *fetch) {
    gradbus_set *set = request->set;
    uint64_t timeout_ns = group_timeout_ns(set->group, &request->call);
    gradbus_call call = on_host(request);
    struct tensor *tensor;
    enum part part;
    pthread_mutex_lock(&set->lock);
    int status = catalogue_find_part(&set->catalogue, fetch->name, &tensor, &part);
    if (status == 0 && part == GRADIENT && set->is_stepping)
        status = step_await_launch(set, tensor, timeout_ns);
    if (status == 0 && tensor->bucket)
        status = launch_await(set, tensor->bucket, &call);
    pthread_mutex_unlock(&set->lock);
    if (status < 0 || !tensor->bytes)
        return status;
    const char *from = tensor->parts[part];
    char *to = own_copy(request, fetch, tensor);
    status =
        hazards_await(set->group, UINT32_MAX,
                      &(struct footprint){.read = {(uintptr_t)from, tensor->bytes}}, timeout_ns);
    /* A collective that was left on a stream may have failed with the worker, and not the group. */
    if (status == 0 && set_is_on_gpu(set))
        status = gradbus_group_status(set->group);
    if (status == 0 && set_is_on_gpu(set))
        return gpu_copy(to, from, tensor->bytes, from, request->call.stream);
    if (status == 0)
        memmove(to, from, tensor->bytes);
    return status;
}

/* Under the reduce strategy, only its owner has had a gradient so far. */
static int spread(const struct fetch_request *request, const gradbus_fetch *fetch) {
    gradbus_set *set = request->set;
    gradbus_call call = on_host(request);
    struct tensor *tensor;
    enum part part;
    pthread_mutex_lock(&set->lock);
    int status = catalogue_find_part(&set->catalogue, fetch->name, &tensor, &part);
    pthread_mutex_unlock(&set->lock);
    if (status < 0 || !tensor->bytes)
        return status;
    char *own = own_copy(request, fetch, tensor);
    if (part == GRADIENT && set->options.strategy == GRADBUS_STRATEGY_REDUCE)
        status = gradbus_broadcast(set->group, own, own, tensor->bytes, GRADBUS_U8,
                                   (int)tensor->owner, &call);
    if (status == 0 && request->joins)
        status = gradbus_allgather(set->group, own, fetch->copy, tensor->bytes, GRADBUS_U8, &call);
    return status;
}

int gradbus_set_fetch(gradbus_set *set, const gradbus_fetch *fetches, size_t count, uint32_t flags,
                      const gradbus_call *given) {
    SITE_SCOPE();
    struct fetch_request request = {set, fetches, count, flags & GRADBUS_FETCH_JOINED};
    int status = set_read_call(set, given, &request.call);
    if (status < 0)
        return status;
    uint64_t hash = 0;
    status = flags & ~GRADBUS_FETCH_JOINED
                 ? ERROR(GRADBUS_EUNSUPPORTED, "the flags %#x are unknown to this library", flags)
                 : check(&request, &hash);
    status = barrier(&request, status, hash);
    if (status == 0) {
        for (size_t index = 0; index < count && status == 0; index++)
            status = copy_own(&request, &fetches[index]);
        status = barrier(&request, status, hash);
    }
    for (size_t index = 0; index < count && status == 0; index++)
        status = spread(&request, &fetches[index]);
    return status < 0 ? ERROR(status, "set_fetch: %s", error_text()) : 0;
}

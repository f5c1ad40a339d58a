/* The collective calls: check the arguments, describe them, and hand them to a channel. */
#include "libclient/api/collectives.h"

#include <inttypes.h>
#include <stdlib.h>

#include "collective/eager.h"
#include "libclient/api/gpu_engine.h"
#include "libclient/api/options.h"
#include "libclient/core/hazards.h"
#include "libclient/core/progress.h"
#include "libclient/gpu/gpu.h"

static const char *const side_names[SIDE_COUNT] = {"send", "recv"};

static enum refusal check_scalars(const struct arguments *arguments,
                                  const struct descriptor *descriptor, uint32_t ranks) {
    enum refusal refusal = shape_check(descriptor, ranks);
    if (refusal == REFUSAL_DTYPE || refusal == REFUSAL_OP)
        error_format("%d is %s", (int)(refusal == REFUSAL_OP ? arguments->op : arguments->dtype),
                     refusal_text(refusal));
    else if (refusal == REFUSAL_ROOT)
        error_format("root %d is out of range for a group of %u", arguments->root, ranks);
    else if (refusal)
        error_format("a count of %zu is too large: a buffer holds at most %s", arguments->count,
                     text_of_size(MAX_BUFFER_BYTES).chars);
    return refusal;
}

/* Not a refusal: the call is to be described again, as one on a GPU. */
#define FOUND_GPU_MEMORY REFUSAL_COUNT

static enum refusal check_host_side(gradbus_group *group, struct collective *collective,
                                    enum side side, uint64_t bytes) {
    struct descriptor *descriptor = &collective->descriptor;
    const char *address = collective->addresses[side];
    struct buffers *buffers = &group->client->buffers;
    if (!buffers_touch_arena(buffers, address, bytes))
        return group->client->has_driver && gpu_owns(address) ? FOUND_GPU_MEMORY : REFUSAL_NONE;
    /* A rank that expects to compute its own result need not share its memory. */
    bool is_private = collective->mode == COLLECTIVE_BLOCKING && group->assists &&
                      eager_fits(descriptor, group->size);
    int status = is_private ? buffers_check(buffers, address, bytes)
                            : buffers_hold(buffers, address, bytes, &collective->buffers[side],
                                           side == SEND ? &descriptor->send : &descriptor->recv);
    if (status == 0)
        return REFUSAL_NONE;
    return status == GRADBUS_EQUARANTINED ? REFUSAL_QUARANTINE : REFUSAL_RANGE;
}

static enum refusal check_gpu_side(struct collective *collective, enum side side,
                                   struct gpu_location *location) {
    location->status = gpu_check_side(collective, side, location);
    return location->status < 0 ? location->refusal : REFUSAL_NONE;
}

/* `location` is NULL for host memory. */
static enum refusal check_side(gradbus_group *group, struct collective *collective, enum side side,
                               struct gpu_location *location) {
    struct descriptor *descriptor = &collective->descriptor;
    const char *address = collective->addresses[side];
    uint64_t bytes = shape_bytes(descriptor, side, group->size);
    if (!address)
        return ERROR(REFUSAL_NULL, "%s is null", side_names[side]);
    if ((uintptr_t)address & (dtype_size(descriptor->dtype) - 1))
        return ERROR(REFUSAL_ALIGNMENT, "%s (%p) is not aligned to the size of %s",
                     side_names[side], (const void *)address, dtype_names[descriptor->dtype]);
    if ((uintptr_t)address + bytes < bytes)
        return ERROR(REFUSAL_RANGE, "%s runs past the end of memory", side_names[side]);
    enum refusal refusal = location ? check_gpu_side(collective, side, location)
                                    : check_host_side(group, collective, side, bytes);
    if (refusal)
        return refusal == FOUND_GPU_MEMORY
                   ? refusal
                   : ERROR(refusal, "%s: %s", side_names[side], error_text());
    if (!collective->buffers[side])
        descriptor->flags |= side == SEND ? DESCRIPTOR_SEND_STAGED : DESCRIPTOR_RECV_STAGED;
    return REFUSAL_NONE;
}

/* In place means that the rank's own cell is at the same address on both sides. */
static enum refusal check_overlap(const gradbus_group *group, const struct collective *collective) {
    const struct descriptor *descriptor = &collective->descriptor;
    uintptr_t send = (uintptr_t)collective->addresses[SEND];
    uintptr_t recv = (uintptr_t)collective->addresses[RECV];
    uint64_t send_bytes = shape_bytes(descriptor, SEND, group->size);
    uint64_t recv_bytes = shape_bytes(descriptor, RECV, group->size);
    if (send >= recv + recv_bytes || recv >= send + send_bytes)
        return REFUSAL_NONE;
    uint64_t own_cell = send_bytes == recv_bytes ? 0 : group->rank * MIN(send_bytes, recv_bytes);
    if (send_bytes < recv_bytes ? send == recv + own_cell : recv == send + own_cell)
        return REFUSAL_NONE;
    return ERROR(REFUSAL_OVERLAP,
                 "send and recv overlap; in place, %s starts %" PRIu64 " bytes into %s",
                 side_names[send_bytes < recv_bytes ? SEND : RECV], own_cell,
                 side_names[send_bytes < recv_bytes ? RECV : SEND]);
}

COLD static enum refusal describe_weight(const struct arguments *arguments, const void *weight,
                                         struct descriptor *descriptor) {
    if (!shapes[arguments->kind].reduces || arguments->op != GRADBUS_SUM)
        return ERROR(REFUSAL_WEIGHT, "only a sum takes a weight");
    uint64_t bits = 0;
    memcpy(&bits, weight, dtype_size(descriptor->dtype));
    shape_set_weight(descriptor, bits);
    return REFUSAL_NONE;
}

static struct descriptor descriptor_of(const struct arguments *arguments) {
    return (struct descriptor){
        .count = arguments->count,
        .tag = arguments->tag,
        .root = (uint16_t)MIN((unsigned)arguments->root, (unsigned)MAX_RANKS),
        .kind = (uint8_t)arguments->kind,
        .dtype = (uint8_t)MIN((unsigned)arguments->dtype, (unsigned)UINT8_MAX),
        .op = (uint8_t)MIN((unsigned)arguments->op, (unsigned)OP_COUNT),
    };
}

struct footprint collective_footprint(const gradbus_group *group,
                                      const struct arguments *arguments) {
    const struct descriptor descriptor = descriptor_of(arguments);
    /* A rank's transfer to itself has two sides too. */
    if (shape_check(&descriptor, arguments->kind == KIND_TRANSFER ? 2 : group->size))
        return (struct footprint){0};
    return footprint_of_call(group, &descriptor, arguments->send, arguments->recv);
}

/* Fills in the descriptor and holds the buffers. A refusal leaves its reason as the last error. */
static enum refusal describe(gradbus_group *group, const struct arguments *arguments,
                             const void *weight, struct collective *collective,
                             struct gpu_location *location) {
    struct descriptor *descriptor = &collective->descriptor;
    *descriptor = descriptor_of(arguments);
    if (arguments->factor != 0)
        shape_set_factor(descriptor, arguments->factor);
    collective->addresses[SEND] = (char *)arguments->send;
    collective->addresses[RECV] = arguments->recv;
    enum refusal refusal = check_scalars(arguments, descriptor, group->size);
    if (!refusal && weight)
        refusal = describe_weight(arguments, weight, descriptor);
    if (refusal || !descriptor->count)
        return refusal;
    bool sends = shape_uses(descriptor, SEND, group->rank);
    bool receives = shape_uses(descriptor, RECV, group->rank);
    const enum layout *layout = shapes[descriptor->kind].layout;
    /* The usual case needs one look-up and not two. */
    if (sends && receives && arguments->send == arguments->recv && layout[SEND] == layout[RECV]) {
        refusal = check_side(group, collective, RECV, location);
        descriptor->send = descriptor->recv;
        descriptor->flags |= collective->buffers[RECV] ? 0 : DESCRIPTOR_SEND_STAGED;
        return refusal;
    }
    if (sends)
        refusal = check_side(group, collective, SEND, location);
    if (receives && !refusal)
        refusal = check_side(group, collective, RECV, location);
    return sends && receives && !refusal ? check_overlap(group, collective) : refusal;
}

/* A refused call still takes its place in the channel. That tells the other ranks, and keeps this
 * rank's next call from being paired with their current one. */
COLD static int refuse(struct collective *collective, enum kind kind, enum refusal refusal,
                       int status) {
    struct channel *channel = collective->channel;
    gradbus_group *group = channel->group;
    collective_release(collective);
    error_format("%s on group \"%s\", rank %u: %s", shapes[kind].name, group->group_page.name,
                 group_page_title(&group->group_page, group->rank), error_text());
    ERROR_KEEP();
    /* Before the placeholder is published, or the others could hear of a bad argument first. */
    if (status == GRADBUS_EDAEMON_LOST)
        group_watch_daemon(group);
    struct collective *placeholder = malloc(sizeof *placeholder);
    if (!placeholder)
        return group_fail_here(group, status < 0 ? status : ERROR_NO_MEMORY());
    *placeholder = (struct collective){
        .mode = COLLECTIVE_DETACHED,
        .descriptor = {.count = refusal, .kind = (uint8_t)kind, .flags = DESCRIPTOR_REFUSED},
        .timeout_ns = group->timeout_ns,
        .site = collective->site,
    };
    progress_submit(channel, placeholder);
    return status;
}

COLD static int report_failure(const struct collective *collective) {
    struct channel *channel = collective->channel;
    int status =
        group_report_failure(channel->group, ERROR(collective->status, "%s", collective->text));
    /* After a mismatch the group works, and only this call's stream is held. */
    if (collective_has_stream(collective) && hold_is_program_told() &&
        progress_release_streams(channel, &collective->stream))
        error_format("%s" STILL_COPYING_ADVICE, error_text());
    return status;
}

static int outcome(const struct collective *collective) {
    return collective->status < 0 ? report_failure(collective) : 0;
}

static int advance(gradbus_request *request, bool waits, bool *done) {
    struct collective *collective = CONTAINER_OF(request, struct collective, request);
    if (!collective_is_done(collective))
        (waits ? progress_wait : progress_test)(collective->channel, collective);
    *done = collective_is_done(collective);
    if (!*done)
        return 0;
    if (collective->is_watched)
        completions_take(&request->client->completions);
    int status = outcome(collective);
    group_unref(collective->channel->group);
    free(collective);
    return status;
}

static int watch(gradbus_request *request) {
    struct collective *collective = CONTAINER_OF(request, struct collective, request);
    progress_watch(collective->channel, collective);
    return 0;
}

static struct collective *move_to_heap(const struct collective *described, bool is_request) {
    gradbus_group *group = described->channel->group;
    struct collective *collective = malloc(sizeof *collective);
    if (!collective)
        return NULL;
    memcpy(collective, described, offsetof(struct collective, status));
    if (is_request) {
        collective->request = (gradbus_request){group->client, advance, watch};
        group_ref(group);
    }
    return collective;
}

COLD static int fail_for_lack_of_memory(struct collective *described) {
    collective_release(described);
    return group_fail_here(described->channel->group, ERROR_NO_MEMORY());
}

/* With no `request`, the collective is detached. */
NOINLINE static int start(struct collective *described, gradbus_request **request) {
    struct collective *collective = move_to_heap(described, request != NULL);
    if (!collective)
        return fail_for_lack_of_memory(described);
    if (request)
        *request = &collective->request;
    progress_submit(collective->channel, collective);
    return 0;
}

static int status_of(enum refusal refusal) {
    return refusal == REFUSAL_QUARANTINE ? GRADBUS_EQUARANTINED : GRADBUS_EINVAL;
}

static bool has_gpu_side(const gradbus_group *group, const struct collective *collective) {
    for (enum side side = SEND; side < SIDE_COUNT; side++)
        if (shape_uses(&collective->descriptor, side, group->rank) &&
            gpu_owns(collective->addresses[side]))
            return true;
    return false;
}

static int submit_on_gpu(struct collective *described, const gradbus_call *call,
                         struct gpu_location *location) {
    gradbus_group *group = described->channel->group;
    struct collective *collective = call->request ? move_to_heap(described, true) : described;
    if (!collective)
        return fail_for_lack_of_memory(described);
    int status = gpu_submit(collective, call, location);
    if (status == 0 && call->request) {
        *call->request = &collective->request;
        return 0;
    }
    if (location->refusal) {
        status = refuse(collective, collective->descriptor.kind, location->refusal, status);
    } else if (collective->mode != COLLECTIVE_STREAMED) {
        progress_wait(collective->channel, collective);
        status = outcome(collective);
    }
    if (call->request) {
        group_unref(group);
        free(collective);
    }
    return status;
}

NOINLINE static int call_on_gpu(gradbus_group *group, const struct arguments *arguments,
                                const gradbus_call *call, struct collective *collective) {
    /* Even a caller that blocks is away while it enqueues. */
    collective->mode =
        call->flags && !call->request ? COLLECTIVE_STREAMED : COLLECTIVE_NON_BLOCKING;
    struct gpu_location location = {.refusal = REFUSAL_GPU};
    collective_release(collective);
    enum refusal refusal = describe(group, arguments, call->weight, collective, &location);
    if (refusal == REFUSAL_STREAM && has_gpu_side(group, collective))
        return refuse(collective, arguments->kind, REFUSAL_MIXED,
                      ERROR(GRADBUS_EINVAL, "of send and recv, one is host memory and the other "
                                            "GPU memory; both must be of one kind"));
    if (refusal)
        return refuse(collective, arguments->kind, refusal,
                      location.status < 0 ? location.status : status_of(refusal));
    collective->descriptor.tag |= collective->descriptor.count ? TAG_GPU : 0;
    int status = gpu_find_stream(call, &location);
    if (status == 0)
        status = location.is_captured ? gpu_engine_capture(collective, call, &location)
                                      : gpu_engine_assign(collective, &location);
    if (status < 0 && location.refusal)
        return refuse(collective, arguments->kind, location.refusal, status);
    if (status < 0 || location.is_captured) {
        collective_release(collective);
        return status;
    }
    return hazards_find_on_gpu(collective) < 0 ? fail_for_lack_of_memory(collective)
                                               : submit_on_gpu(collective, call, &location);
}

static int find_channel(gradbus_group *group, const struct arguments *arguments,
                        const gradbus_call *call, struct collective *collective) {
    int status = group_check_channel(group, call->channel);
    if (status < 0)
        return status;
    if ((atomic_load_explicit(&group->lent_channels, memory_order_relaxed) >> call->channel & 1) &&
        !arguments->is_from_set)
        return ERROR(GRADBUS_EINVAL,
                     "channel %u has been lent to a gradient set or to CUDA graphs; use a lower "
                     "one, or use it before they take it",
                     call->channel);
    collective->timeout_ns = group_timeout_ns(group, call);
    collective->site = arguments->site ? arguments->site : sites_find(NULL);
    if (!group_page_has_failed(&group->group_page))
        return group_channel(group, call->channel, collective->timeout_ns, &collective->channel);
    status = group_failure(group);
    return ERROR(status, "%s on group \"%s\": %s", shapes[arguments->kind].name,
                 group->group_page.name, error_text());
}

/* Flattened, since a small collective takes little longer than the calls would. */
FLATTEN int collective_call(gradbus_group *group, const struct arguments *arguments,
                            const gradbus_call *given) {
    gradbus_call call = {0};
    int status = given ? options_read_collective(given, &call) : 0;
    if (call.request)
        *call.request = NULL;
    if (call.batch && status == 0)
        return batch_add(group, arguments, &call);
    struct collective collective; /* not zeroed: most of it is an error message's buffer */
    if (status == 0)
        status = find_channel(group, arguments, &call, &collective);
    if (status < 0)
        return status;
    collective.mode = call.request             ? COLLECTIVE_NON_BLOCKING
                      : arguments->is_detached ? COLLECTIVE_DETACHED
                                               : COLLECTIVE_BLOCKING;
    collective.buffers[SEND] = collective.buffers[RECV] = NULL;
    collective.blockers = NULL;
    atomic_init(&collective.is_done, false);
    enum refusal refusal =
        call.flags ? FOUND_GPU_MEMORY : describe(group, arguments, call.weight, &collective, NULL);
    if (refusal == FOUND_GPU_MEMORY)
        return call_on_gpu(group, arguments, &call, &collective);
    if (refusal)
        return refuse(&collective, arguments->kind, refusal, status_of(refusal));
    if (hazards_find(&collective) < 0)
        return fail_for_lack_of_memory(&collective);
    if (collective.mode != COLLECTIVE_BLOCKING)
        return start(&collective, call.request);
    progress_submit(collective.channel, &collective);
    return outcome(&collective);
}

int collective_refuse(gradbus_group *group, enum kind kind, enum refusal refusal,
                      const gradbus_call *call, int status) {
    struct collective collective = {0};
    if (call->request)
        *call->request = NULL;
    int found = find_channel(group, &(struct arguments){kind}, call, &collective);
    return collective.channel ? refuse(&collective, kind, refusal, status) : found;
}

int gradbus_refuse(gradbus_group *group, gradbus_refusal reason, const gradbus_call *given) {
    static const enum refusal refusals[] = {
        [GRADBUS_REFUSE_ARGUMENTS] = REFUSAL_NONE, [GRADBUS_REFUSE_TYPE] = REFUSAL_DTYPE,
        [GRADBUS_REFUSE_OP] = REFUSAL_OP,          [GRADBUS_REFUSE_SPARSE] = REFUSAL_SPARSE,
        [GRADBUS_REFUSE_SHAPE] = REFUSAL_SHAPE,
    };
    SITE_SCOPE();
    gradbus_call call;
    int status = options_read_call(given, &call);
    if (status == 0 && call.request)
        return ERROR(GRADBUS_EINVAL, "a refusal gives no request");
    enum refusal refusal = refusals[(size_t)reason < ARRAY_LENGTH(refusals) ? reason : 0];
    if (status == 0)
        status = collective_refuse(group, KIND_BARRIER, refusal, &call, 0);
    return status;
}

#define CALL(kind, count, op, root)                                                              \
    collective_call(                                                                             \
        group,                                                                                   \
        &(struct arguments){kind, send, recv, count, dtype, op, root, .site = SITE_OF_CALLER()}, \
        call)

int gradbus_allreduce(gradbus_group *group, const void *send, void *recv, size_t count,
                      gradbus_dtype dtype, gradbus_op op, const gradbus_call *call) {
    return CALL(KIND_ALLREDUCE, count, op, 0);
}

int gradbus_reduce(gradbus_group *group, const void *send, void *recv, size_t count,
                   gradbus_dtype dtype, gradbus_op op, int root, const gradbus_call *call) {
    return CALL(KIND_REDUCE, count, op, root);
}

int gradbus_broadcast(gradbus_group *group, const void *send, void *recv, size_t count,
                      gradbus_dtype dtype, int root, const gradbus_call *call) {
    return CALL(KIND_BROADCAST, count, GRADBUS_SUM, root);
}

int gradbus_allgather(gradbus_group *group, const void *send, void *recv, size_t send_count,
                      gradbus_dtype dtype, const gradbus_call *call) {
    return CALL(KIND_ALLGATHER, send_count, GRADBUS_SUM, 0);
}

int gradbus_reduce_scatter(gradbus_group *group, const void *send, void *recv, size_t recv_count,
                           gradbus_dtype dtype, gradbus_op op, const gradbus_call *call) {
    return CALL(KIND_REDUCE_SCATTER, recv_count, op, 0);
}

int gradbus_alltoall(gradbus_group *group, const void *send, void *recv, size_t count,
                     gradbus_dtype dtype, const gradbus_call *call) {
    return CALL(KIND_ALLTOALL, count, GRADBUS_SUM, 0);
}

int gradbus_gather(gradbus_group *group, const void *send, void *recv, size_t send_count,
                   gradbus_dtype dtype, int root, const gradbus_call *call) {
    return CALL(KIND_GATHER, send_count, GRADBUS_SUM, root);
}

int gradbus_scatter(gradbus_group *group, const void *send, void *recv, size_t recv_count,
                    gradbus_dtype dtype, int root, const gradbus_call *call) {
    return CALL(KIND_SCATTER, recv_count, GRADBUS_SUM, root);
}

int gradbus_barrier(gradbus_group *group, const gradbus_call *call) {
    return collective_call(
        group, &(struct arguments){.kind = KIND_BARRIER, .site = SITE_OF_CALLER()}, call);
}

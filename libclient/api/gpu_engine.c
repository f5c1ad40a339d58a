/* Set-up takes host collectives on the channel itself. So that no rank makes them alone, the call
 * that needs it is first matched without its data. */
#include "libclient/api/gpu_engine.h"

#include "kernels/cuda/gate_parameters.h"
#include "libclient/api/collectives.h"
#include "libclient/api/gpu_set_up.h"
#include "libclient/core/progress.h"

struct choice {
    enum gpu_engine engine;
    enum gpu_engine_reason reason;
};

/* Takes the call's place in the channel. Gives that as *position. */
static int match_without_data(const struct collective *collective, enum call_purpose purpose,
                              uint64_t *position) {
    struct collective match = {.channel = collective->channel,
                               .mode = COLLECTIVE_BLOCKING,
                               .descriptor = collective->descriptor,
                               .timeout_ns = collective->timeout_ns,
                               .site = collective->site};
    match.descriptor.flags = 0;
    match.descriptor.engine = (uint8_t)match.channel->group->client->settings.gpu_engine;
    match.descriptor.purpose = (uint8_t)purpose;
    progress_submit(match.channel, &match);
    *position = sequence_number(match.sequence);
    return match.status < 0
               ? group_report_failure(match.channel->group, ERROR(match.status, "%s", match.text))
               : 0;
}

static bool shares_process(const gradbus_group *group) {
    const struct local_rank_entry *entries = group->group_page.shared->local_ranks;
    for (uint32_t rank = 0; rank < group->group_page.size; rank++)
        for (uint32_t other = 0; other < rank; other++)
            if (entries[rank].pid && entries[rank].pid == entries[other].pid)
                return true;
    return group->shares_process;
}

/* What rules an engine out, as far as a rank knows without the others. It is the same on all. In
 * one process their kernels could wait behind each other, and one thread may make their calls. */
static enum gpu_engine_reason find_obstacle(const gradbus_group *group, enum gpu_engine engine) {
    if (engine == GPU_ENGINE_RANKS && group->spans_nodes)
        return ENGINE_REASON_NODES;
    if (engine == GPU_ENGINE_RANKS && group->size > GATE_MOST_RANKS)
        return ENGINE_REASON_MANY_RANKS;
    if (engine == GPU_ENGINE_NCCL && (group->options & GRADBUS_JOIN_REPRODUCIBLE))
        return ENGINE_REASON_REPRODUCIBLE;
    if (engine == GPU_ENGINE_NCCL && group->avoids_nccl)
        return ENGINE_REASON_PUBLIC_NETWORK;
    return shares_process(group) ? ENGINE_REASON_ONE_PROCESS : ENGINE_REASON_DEFAULT;
}

static int refuse_engine(enum gpu_engine engine, enum gpu_engine_reason obstacle) {
    return ERROR(GRADBUS_EUNSUPPORTED, "GRADBUS_GPU_ENGINE=%s cannot work, because %s",
                 gpu_engine_name(engine), gpu_engine_reason_text(obstacle));
}

/* What all ranks' facts come to. */
struct survey {
    bool lacks_assist, has_mps;
    bool shares_gpu, shares_gpu_without_mps, shares_gpu_for_nccl;
};

static struct survey survey_of(const struct set_up *set_up) {
    struct survey survey = {0};
    for (uint32_t rank = 0; rank < set_up->channel->group->size; rank++) {
        const struct gpu_facts *gpu = &set_up->facts[rank].gpu;
        survey.lacks_assist |= !set_up->facts[rank].assists;
        survey.has_mps |= gpu->has_mps;
        for (uint32_t earlier = 0; earlier < rank; earlier++) {
            const struct gpu_facts *other = &set_up->facts[earlier].gpu;
            if (memcmp(&gpu->id, &other->id, sizeof gpu->id) != 0)
                continue;
            survey.shares_gpu = true;
            survey.shares_gpu_without_mps |= !gpu->has_mps || !other->has_mps;
            survey.shares_gpu_for_nccl |= gpu->nccl_host == other->nccl_host;
        }
    }
    return survey;
}

static struct choice worker_because(enum gpu_engine_reason reason) {
    return (struct choice){GPU_ENGINE_WORKER, reason};
}

/* `reason` is why the ranks' own kernels cannot serve. */
static struct choice choose_after_ranks(const gradbus_group *group, struct survey survey,
                                        enum gpu_engine_reason reason) {
    if (group->spans_nodes && survey.has_mps)
        return worker_because(ENGINE_REASON_NODES_WITH_MPS);
    return survey.shares_gpu || find_obstacle(group, GPU_ENGINE_NCCL)
               ? worker_because(reason)
               : (struct choice){GPU_ENGINE_NCCL, reason};
}

static struct choice choose_best(const gradbus_group *group, struct survey survey) {
    if (survey.lacks_assist)
        return worker_because(ENGINE_REASON_NO_ASSIST);
    if (survey.shares_gpu_without_mps)
        return worker_because(ENGINE_REASON_SHARED_GPU);
    enum gpu_engine_reason obstacle = find_obstacle(group, GPU_ENGINE_RANKS);
    return obstacle ? choose_after_ranks(group, survey, obstacle)
                    : (struct choice){GPU_ENGINE_RANKS, survey.shares_gpu ? ENGINE_REASON_MPS
                                                                          : ENGINE_REASON_OWN_GPUS};
}

static int choose_together(struct set_up *set_up, enum gpu_engine wish, struct choice *choice) {
    const gradbus_group *group = set_up->channel->group;
    int status = set_up_gather_facts(set_up);
    if (status < 0)
        return status;
    struct survey survey = survey_of(set_up);
    if (wish == GPU_ENGINE_NCCL && survey.shares_gpu_for_nccl)
        return refuse_engine(wish, ENGINE_REASON_NCCL_SHARES_GPU);
    *choice = wish == GPU_ENGINE_ANY ? choose_best(group, survey)
                                     : (struct choice){wish, ENGINE_REASON_ASKED};
    while (choice->engine != GPU_ENGINE_WORKER) {
        status = set_up_engine(set_up, set_up->channel, choice->engine);
        if (status == 0)
            break;
        if (status != GRADBUS_EUNSUPPORTED || wish != GPU_ENGINE_ANY)
            return ERROR(status, "the GPU engine \"%s\" cannot start: %s",
                         gpu_engine_name(choice->engine), error_text());
        *choice = choice->engine == GPU_ENGINE_RANKS
                      ? choose_after_ranks(group, survey, ENGINE_REASON_NO_PEER_ACCESS)
                      : worker_because(ENGINE_REASON_NO_NCCL);
    }
    return 0;
}

/* What NCCL would compute otherwise than docs/api.md says, beyond rounding, or NULL. The worker
 * runs those. It depends only on what the ranks must agree on. */
static const char *find_what_nccl_lacks(const gradbus_group *group, const struct descriptor *call) {
    bool is_float = call->dtype <= GRADBUS_F64;
    if (!shapes[call->kind].reduces || !call->count)
        return NULL;
    if (call->op >= OP_COUNT)
        return "a sum with a weight or a factor";
    if (dtype_is_f8(call->dtype))
        return "a reduction of 8-bit floats";
    if (!is_float)
        return call->op == GRADBUS_AVG ? "an average of integers" : NULL;
    if (call->op == GRADBUS_MIN || call->op == GRADBUS_MAX)
        return "a minimum or maximum of floats";
    return (group->options & GRADBUS_JOIN_F32_PARTIALS) && dtype_size(call->dtype) < sizeof(float)
               ? "a reduction of 16-bit floats with f32 partials"
               : NULL;
}

static void adopt(struct channel *channel, const struct gpu *gpu, struct choice choice) {
    struct group_page_layout *page = channel->group->group_page.shared;
    atomic_store_explicit(&page->gpu_engine, (uint8_t)choice.engine, memory_order_relaxed);
    atomic_store_explicit(&page->gpu_engine_reason, (uint8_t)choice.reason, memory_order_relaxed);
    channel->engine = choice.engine;
    channel->engine_gpu = gpu;
    atomic_store_explicit(&channel->has_engine, true, memory_order_release);
}

/* Set-up waits for all ranks, which a transfer and a gradient set's marks never do. */
static bool always_uses_worker(const struct channel *channel) {
    const gradbus_group *group = channel->group;
    return group->group_page.pair.is_one ||
           atomic_load_explicit(&group->lent_channels, memory_order_relaxed) >> channel->map.index &
               1;
}

/* Leaves the channel without an engine if that takes the other ranks. */
static int choose_alone(struct channel *channel) {
    const struct client_settings *settings = &channel->group->client->settings;
    struct choice choice = {GPU_ENGINE_WORKER,
                            settings->has_gpu_engine ? ENGINE_REASON_ASKED : ENGINE_REASON_DEFAULT};
    if (channel->has_engine)
        return 0;
    if (always_uses_worker(channel)) {
        atomic_store_explicit(&channel->has_engine, true, memory_order_release);
        return 0;
    }
    if (settings->gpu_engine != GPU_ENGINE_WORKER) {
        bool is_any = settings->gpu_engine == GPU_ENGINE_ANY;
        if (is_any && !find_obstacle(channel->group, GPU_ENGINE_RANKS))
            return 0;
        choice.reason =
            find_obstacle(channel->group, is_any ? GPU_ENGINE_NCCL : settings->gpu_engine);
        if (!choice.reason)
            return 0;
        if (!is_any)
            return refuse_engine(settings->gpu_engine, choice.reason);
    }
    adopt(channel, NULL, choice);
    return 0;
}

static int match_and_choose(struct set_up *set_up, const struct collective *collective,
                            enum call_purpose purpose, uint64_t *position) {
    struct channel *channel = set_up->channel;
    int status = match_without_data(collective, purpose, position);
    if (status < 0 || channel->has_engine)
        return status;
    struct choice choice;
    status = choose_together(set_up, channel->group->client->settings.gpu_engine, &choice);
    if (status < 0)
        return group_explain(channel->group, shapes[collective->descriptor.kind].name, status);
    adopt(channel, set_up->gpu, choice);
    return 0;
}

static int check_gpu(const struct channel *channel, const struct gpu_location *location) {
    return channel->engine == GPU_ENGINE_WORKER || channel->engine_gpu == location->gpu
               ? 0
               : ERROR(GRADBUS_EINVAL,
                       "the GPU engine \"%s\" serves one GPU for each rank and channel, and this "
                       "channel has used another",
                       gpu_engine_name(channel->engine));
}

static int set_engine_up(const struct collective *collective, struct gpu_location *location) {
    struct channel *channel = collective->channel;
    int status = choose_alone(channel);
    if (status < 0 || channel->has_engine)
        return status;
    CLEANUP_SET_UP struct set_up set_up = set_up_for(collective, location->gpu);
    uint64_t position;
    status = match_and_choose(&set_up, collective, PURPOSE_SET_UP, &position);
    if (status < 0)
        location->refusal = REFUSAL_NONE;
    return status;
}

int gpu_engine_assign(struct collective *collective, struct gpu_location *location) {
    struct channel *channel = collective->channel;
    /* It may meet a call on the host, so the worker stands in for the gate. */
    if (!collective->descriptor.count)
        return 0;
    int status = 0;
    if (!atomic_load_explicit(&channel->has_engine, memory_order_acquire)) {
        pthread_mutex_lock(&channel->gpu_lock);
        int mode = gpu_swap_capture_mode(-1); /* another thread may be capturing */
        status = set_engine_up(collective, location);
        gpu_swap_capture_mode(mode);
        pthread_mutex_unlock(&channel->gpu_lock);
    }
    if (status < 0)
        return status;
    if (channel->engine != GPU_ENGINE_NCCL ||
        !find_what_nccl_lacks(channel->group, &collective->descriptor))
        collective->descriptor.engine = (uint8_t)channel->engine;
    return check_gpu(channel, location);
}

/* The highest that is free on every rank, since callers count from the bottom. */
static int claim_replay_channel(const struct set_up *set_up, struct channel **claimed) {
    gradbus_group *group = set_up->channel->group;
    uint8_t is_free[MAX_CHANNELS];
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        is_free[index] = !group_open_channel(group, index) && !(group->lent_channels >> index & 1);
    int status = gradbus_allreduce(group, is_free, is_free, MAX_CHANNELS, GRADBUS_U8, GRADBUS_MIN,
                                   &set_up->call);
    if (status < 0)
        return status;
    const uint8_t *last = memrchr(is_free, 1, MAX_CHANNELS);
    if (!last)
        return ERROR(GRADBUS_ELIMIT, "CUDA graphs need a channel that is not in use");
    uint32_t index = (uint32_t)(last - is_free);
    group->claimed_channels |= 1U << index;
    group->lent_channels |= 1U << index;
    return group_channel(group, index, group_timeout_ns(group, &set_up->call), claimed);
}

static int ensure_replay_channel(struct set_up *set_up) {
    struct channel *replay_channel = NULL;
    if (set_up->channel->replay_channel)
        return 0;
    int status = set_up_gather_facts(set_up);
    if (status == 0)
        status = claim_replay_channel(set_up, &replay_channel);
    if (status != 0)
        return status;
    replay_channel->is_for_replays = true;
    status = set_up_engine(set_up, replay_channel, set_up->channel->engine);
    if (status == 0)
        set_up->channel->replay_channel = replay_channel;
    return status;
}

static int check_capturable(const struct collective *collective) {
    const struct channel *channel = collective->channel;
    const char *lacked = find_what_nccl_lacks(channel->group, &collective->descriptor);
    if (channel->has_engine && channel->engine == GPU_ENGINE_NCCL && lacked)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "the stream is being captured, and the GPU engine \"nccl\" leaves %s to the "
                     "worker, which cannot be replayed; make the call outside the capture",
                     lacked);
    if (!channel->has_engine || channel->engine != GPU_ENGINE_WORKER)
        return 0;
    if (always_uses_worker(channel))
        return ERROR(GRADBUS_EUNSUPPORTED, "the stream is being captured, and a CUDA graph cannot "
                                           "hold a transfer; make it outside the capture");
    return ERROR(GRADBUS_EUNSUPPORTED,
                 "the stream is being captured, and the GPU engine \"worker\", which is in use "
                 "because %s, cannot be replayed; set GRADBUS_GPU_ENGINE=%s, or make the call "
                 "outside the capture",
                 gpu_engine_reason_text(channel->group->group_page.shared->gpu_engine_reason),
                 channel->group->spans_nodes ? "nccl" : "ranks");
}

static int capture(struct collective *collective, const gradbus_call *call,
                   struct gpu_location *location) {
    struct channel *channel = collective->channel;
    const char *name = shapes[collective->descriptor.kind].name;
    int status = choose_alone(channel);
    if (status == 0)
        status = check_capturable(collective);
    if (status == 0 && call->request)
        status = ERROR(GRADBUS_EUNSUPPORTED, "a call that is being captured gives no request");
    if (status == 0)
        status = check_gpu(channel, location);
    if (status < 0)
        return status;
    location->refusal = REFUSAL_NONE;
    CLEANUP_SET_UP struct set_up set_up = set_up_for(collective, location->gpu);
    uint64_t position;
    status = match_and_choose(&set_up, collective, PURPOSE_CAPTURE, &position);
    if (status < 0)
        return status;
    status = check_capturable(collective);
    if (status == 0)
        status = ensure_replay_channel(&set_up);
    if (status < 0)
        return group_explain(channel->group, name, status);
    collective->descriptor.engine = (uint8_t)channel->engine;
    status = gpu_capture(collective, position, call->stream);
    /* The others' graphs have the call. */
    return status < 0
               ? group_report_failure(channel->group, group_fail_here(channel->group, status))
               : 0;
}

int gpu_engine_capture(struct collective *collective, const gradbus_call *call,
                       struct gpu_location *location) {
    struct channel *channel = collective->channel;
    location->refusal = REFUSAL_CAPTURE;
    pthread_mutex_lock(&channel->gpu_lock);
    int mode = gpu_swap_capture_mode(-1);
    int status = capture(collective, call, location);
    gpu_swap_capture_mode(mode);
    pthread_mutex_unlock(&channel->gpu_lock);
    return status;
}

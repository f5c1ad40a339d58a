#include "libclient/api/gpu_set_up.h"

#include "kernels/cuda/gate_parameters.h"

struct set_up set_up_for(const struct collective *collective, const struct gpu *gpu) {
    return (struct set_up){collective->channel,
                           gpu,
                           {.size = sizeof(gradbus_call),
                            .channel = collective->channel->map.index,
                            .timeout_ms = divide_up(collective->timeout_ns, NS_PER_MS)}};
}

void set_up_deinit(struct set_up *set_up) {
    free(set_up->facts);
}

/* Each rank has filled in its own of the items. */
static int gather(const struct set_up *set_up, void *items, size_t item_bytes) {
    gradbus_group *group = set_up->channel->group;
    return gradbus_allgather(group, (char *)items + group->rank * item_bytes, items, item_bytes,
                             GRADBUS_U8, &set_up->call);
}

/* Gives every rank the failure of the lowest that has one. */
static int share_outcome(const struct set_up *set_up, int own) {
    gradbus_group *group = set_up->channel->group;
    struct outcome {
        int32_t status;
        char text[ERROR_TEXT_BYTES];
    } outcome = {own};
    text_copy(outcome.text, own < 0 ? error_text() : "", sizeof outcome.text);
    uint32_t failed = own < 0 ? group->rank : UINT32_MAX;
    int status =
        gradbus_allreduce(group, &failed, &failed, 1, GRADBUS_U32, GRADBUS_MIN, &set_up->call);
    if (status < 0 || failed == UINT32_MAX)
        return status;
    status = gradbus_broadcast(group, &outcome, &outcome, sizeof outcome, GRADBUS_U8, (int)failed,
                               &set_up->call);
    return status < 0 ? status : ERROR(outcome.status, "rank %u: %s", failed, outcome.text);
}

int set_up_gather_facts(struct set_up *set_up) {
    gradbus_group *group = set_up->channel->group;
    if (!set_up->facts)
        set_up->facts = calloc(group->size, sizeof *set_up->facts);
    if (!set_up->facts)
        return group_fail_here(group, ERROR_NO_MEMORY());
    struct rank_facts *own = &set_up->facts[group->rank];
    gpu_describe(set_up->gpu, &own->gpu);
    own->assists = group->client->settings.assists != 0;
    return gather(set_up, set_up->facts, sizeof *own);
}

/* As nvidia-smi -L shows it. */
static struct text name_gpu(const struct gpu_id *id) {
    struct text text = {0};
    text_append(&text, "GPU");
    for (size_t at = 0; at < sizeof id->bytes; at++)
        text_append(&text, "%s%02x", at == 0 || (at >= 4 && at <= 10 && at % 2 == 0) ? "-" : "",
                    id->bytes[at]);
    return text;
}

static int check_sums(const struct set_up *set_up, struct channel *channel) {
    uint32_t rank = channel->group->rank;
    uint32_t wrong;
    int status = gpu_gate_check(channel, &wrong);
    if (status < 0 || wrong == channel->group->size)
        return status;
    return ERROR(GRADBUS_EDEVICE,
                 "a known sum came out wrong between %s (rank %u) and %s (rank %u), so their peer "
                 "access is faulty; turn PCIe ACS and the IOMMU off",
                 name_gpu(&set_up->facts[wrong].gpu.id).chars, wrong,
                 name_gpu(&set_up->facts[rank].gpu.id).chars, rank);
}

/* A block takes a whole multiprocessor, and waits for the same block of every rank. So the blocks
 * of all ranks on a GPU must fit at once, and as many again for another channel. */
static uint32_t count_lanes(const struct set_up *set_up) {
    uint32_t ranks = set_up->channel->group->size;
    uint32_t lanes = GATE_MOST_BLOCKS;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        const struct gpu_facts *gpu = &set_up->facts[rank].gpu;
        uint32_t sharers = 1;
        for (uint32_t other = rank + 1; other < ranks; other++)
            sharers += memcmp(&gpu->id, &set_up->facts[other].gpu.id, sizeof gpu->id) == 0;
        lanes = MIN(lanes, gpu->multiprocessors / sharers / 2);
    }
    return MAX(lanes, 1U);
}

static int start_ranks(const struct set_up *set_up, struct channel *channel) {
    uint32_t blocks[GATE_MOST_RANKS] = {0};
    int status = share_outcome(
        set_up, gpu_gate_open(channel, set_up->gpu, &blocks[channel->group->local_rank]));
    if (status == 0)
        status = gather(set_up, blocks, sizeof *blocks);
    if (status == 0)
        status = share_outcome(set_up, gpu_gate_connect(channel, blocks, count_lanes(set_up)));
    return status < 0 ? status : share_outcome(set_up, check_sums(set_up, channel));
}

static int start_nccl(const struct set_up *set_up, struct channel *channel) {
    gradbus_group *group = channel->group;
    char id[NCCL_ID_BYTES] = {0};
    int status = share_outcome(set_up, gpu_nccl_open(channel, set_up->gpu, id));
    if (status == 0)
        status = gradbus_broadcast(group, id, id, sizeof id, GRADBUS_U8, 0, &set_up->call);
    if (status < 0)
        return status;
    bool is_right = false;
    status = gpu_nccl_connect(channel, id, group_timeout_ns(group, &set_up->call), &is_right);
    if (status < 0 && group_page_has_failed(&group->group_page))
        return group_failure(group);
    if (status == 0 && !is_right)
        status = ERROR(GRADBUS_EDEVICE,
                       "NCCL got a known sum wrong on %s; if peer access is faulty, turn PCIe ACS "
                       "and the IOMMU off, or set NCCL_P2P_DISABLE=1",
                       name_gpu(&set_up->facts[group->rank].gpu.id).chars);
    /* After a timeout inside NCCL, this names a rank that has stopped. */
    return share_outcome(set_up, status);
}

int set_up_engine(const struct set_up *set_up, struct channel *channel, enum gpu_engine engine) {
    int status = (engine == GPU_ENGINE_NCCL ? start_nccl : start_ranks)(set_up, channel);
    if (status < 0)
        gpu_gate_abandon(channel);
    return status;
}

#include "libclient/api/group.h"

#include "libclient/core/channel.h"
#include "libclient/gpu/gpu.h"

int group_enter(gradbus_client *client, const struct wire_reply *reply, int group_page_fd,
                uint64_t timeout_ns, gradbus_group **entered) {
    gradbus_group *group;
    int status = group_new(client, reply, group_page_fd, timeout_ns, &group);
    if (status < 0)
        return status;
    struct channel *channel;
    status = group_channel(group, 0, timeout_ns, &channel);
    if (status < 0)
        gradbus_leave(group);
    else
        *entered = group;
    return status;
}

int gradbus_abort(gradbus_group *group, const char *reason) {
    int status = group_check_usable(group);
    if (status == 0)
        group_abort(group, reason);
    return status;
}

static void close_and_depart(gradbus_group *group) {
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        gpu_close_port(channel);
    gpu_free_unused(group->client);
    group_depart(group);
}

void group_finish_replays(gradbus_group *group) {
    const struct channel *channel;
    const struct gpu *gpu = NULL;
    uint32_t busy = atomic_load_explicit(&group->busy_channels, memory_order_relaxed);
    FOR_EACH_CHANNEL (channel, group) {
        if (!channel->replay_channel)
            continue;
        gpu = channel->engine_gpu;
        busy &= ~(1U << channel->replay_channel->map.index);
    }
    /* A program that leaves calls unfinished is giving up, and must not wait for the others. */
    if (!gpu || busy || group_page_has_failed(&group->group_page))
        return;
    group->is_failure_known = true;
    gpu_await_work(gpu);
}

void gradbus_leave(gradbus_group *group) {
    if (!group || group->client->is_inherited)
        return;
    ERROR_KEEP();
    group_finish_replays(group);
    group_withdraw(group);
    gradbus_group *pair;
    FOR_EACH_PAIR (pair, group) {
        pthread_mutex_lock(&group->opening_lock);
        group->pairs[peer_] = NULL;
        pthread_mutex_unlock(&group->opening_lock);
        close_and_depart(pair);
    }
    close_and_depart(group);
}

int gradbus_rank(const gradbus_group *group) {
    return group ? (int)group->rank : group_check_usable(group);
}

int gradbus_size(const gradbus_group *group) {
    return group ? (int)group->size : group_check_usable(group);
}

int gradbus_parent_rank(const gradbus_group *group, int rank) {
    int status = group_check_usable(group);
    if (status < 0)
        return status;
    if ((uint32_t)rank >= group->size)
        return ERROR(GRADBUS_EINVAL, "the group has no rank %d", rank);
    int32_t parent_rank = group->spans_nodes
                              ? group_page_parent_ranks(&group->group_page)[rank]
                              : group->group_page.shared->local_ranks[rank].parent_rank;
    return parent_rank < 0 ? ERROR(GRADBUS_EINVAL, "the group has no parent") : parent_rank;
}

int gradbus_group_status(gradbus_group *group) {
    int status = group_check_usable(group);
    if (status < 0)
        return status;
    group_watch_daemon(group);
    status = group_check_gpu(group);
    const gradbus_group *pair;
    FOR_EACH_PAIR (pair, group)
        if (status == 0 && group_page_gpu_has_failed(&pair->group_page))
            status = group_report_failure(group, group_page_gpu_failure(&pair->group_page));
    return status;
}

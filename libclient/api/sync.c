/* The calls that order a channel's own stream with the caller's, or with the caller. */
#include "libclient/api/options.h"
#include "libclient/core/progress.h"
#include "libclient/gpu/gpu.h"

static int read_call(const gradbus_group *group, const gradbus_call *given, gradbus_call *call) {
    int status = options_read_call(given, call);
    if (status == 0)
        status = group_check_channel(group, call->channel);
    if (status == 0 && call->request) {
        *call->request = NULL;
        return ERROR(GRADBUS_EINVAL, "a sync call gives no request");
    }
    return status;
}

int gradbus_sync_compute(gradbus_group *group, const gradbus_call *given) {
    gradbus_call call;
    struct channel *channel = NULL;
    int status = read_call(group, given, &call);
    if (status < 0)
        return status;
    status = group_page_has_failed(&group->group_page)
                 ? group_failure(group)
                 : group_channel(group, call.channel, group_timeout_ns(group, &call), &channel);
    if (status == 0)
        status = gpu_sync_compute(channel, call.flags & GRADBUS_CALL_STREAM ? call.stream : NULL);
    return group_explain(group, "sync_compute", status);
}

/* With no call, it only looks. */
static int sync_channel(gradbus_group *group, uint32_t index, const gradbus_call *call) {
    struct channel *channel = group_open_channel(group, index);
    if (!channel || !call)
        return channel ? progress_sync(channel, false, 0) : 0;
    bool waits = !(call->flags & GRADBUS_CALL_STREAM);
    int status = 0;
    if (!waits && atomic_load_explicit(&channel->streams.signals, memory_order_acquire))
        status = group_explain(group, "sync_channel", gpu_sync_channel(channel, call->stream));
    return status < 0 ? status : progress_sync(channel, waits, group_timeout_ns(group, call));
}

static int sync_with_transfers(gradbus_group *group, uint32_t index, const gradbus_call *call) {
    int status = sync_channel(group, index, call);
    const struct channel *channel = group_open_channel(group, index);
    /* A replay is on a stream of the program's choosing, so no stream has to wait for it here. */
    if (status == 0 && channel && channel->replay_channel)
        status = sync_channel(group, channel->replay_channel->map.index,
                              call && !(call->flags & GRADBUS_CALL_STREAM) ? call : NULL);
    gradbus_group *pair;
    FOR_EACH_PAIR (pair, group)
        for (uint32_t sender = 0; sender < 2 && index < TRANSFER_CHANNELS && status == 0; sender++)
            status = sync_channel(pair, 2 * index + sender, call);
    return status;
}

int gradbus_sync_channel(gradbus_group *group, const gradbus_call *given) {
    gradbus_call call;
    int status = read_call(group, given, &call);
    return status < 0 ? status : sync_with_transfers(group, call.channel, &call);
}

int gradbus_channel_status(gradbus_group *group, uint32_t channel) {
    int status = group_check_channel(group, channel);
    return status < 0 ? status : sync_with_transfers(group, channel, NULL);
}

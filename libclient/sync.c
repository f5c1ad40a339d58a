/* The calls that order a channel's own stream with the caller's, or with the caller. */
#include "base/clock.h"
#include "libclient/gpu/gpu.h"
#include "libclient/options.h"
#include "libclient/progress.h"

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

static int explain(int status, const char *name, const gradbus_group *group) {
    return status < 0 ? ERROR(status, "%s on group \"%s\", rank %u: %s", name, group->roster.name,
                              group->rank, error_text())
                      : 0;
}

int gradbus_sync_compute(gradbus_group *group, const gradbus_call *given) {
    gradbus_call call;
    struct channel *channel = NULL;
    int status = read_call(group, given, &call);
    if (status < 0)
        return status;
    status = roster_has_failed(&group->roster)
                 ? group_failure(group)
                 : group_channel(group, call.channel, group_timeout_ns(group, &call), &channel);
    if (status == 0)
        status = gpu_sync_compute(channel, call.flags & GRADBUS_CALL_STREAM ? call.stream : NULL);
    return explain(status, "sync_compute", group);
}

int gradbus_sync_channel(gradbus_group *group, const gradbus_call *given) {
    gradbus_call call;
    int status = read_call(group, given, &call);
    if (status < 0)
        return status;
    struct channel *channel = group_open_channel(group, call.channel);
    if (!channel)
        return 0;
    bool waits = !(call.flags & GRADBUS_CALL_STREAM);
    if (!waits && atomic_load_explicit(&channel->streams.signals, memory_order_acquire))
        status = explain(gpu_sync_channel(channel, call.stream), "sync_channel", group);
    return status < 0 ? status : progress_sync(channel, waits, group_timeout_ns(group, &call));
}

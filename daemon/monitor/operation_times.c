#include "daemon/monitor/operation_times.h"

#include "daemon/monitor/recorder.h"

struct sample {
    struct histogram operation_times, wait_times;
};

/* One that is queued behind another does not wait for ranks meanwhile. */
static void add_operation(const struct recorded_operation *recorded, uint64_t since_ns,
                          void *context) {
    struct sample *sample = context;
    histogram_add(&sample->operation_times, recorded->ended_ns - recorded->first_ns);
    histogram_add(&sample->wait_times, recorded->agreed_ns - MIN(MAX(recorded->first_ns, since_ns),
                                                                 recorded->agreed_ns));
}

static void count_channel(struct channel *channel, struct meter *meter) {
    uint64_t total = recorder_count_past(channel);
    uint64_t fresh = total - MIN(total, channel->timed_operations);
    struct sample sample = {0};
    recorder_walk_past(channel, FIRST_SEQUENCE + total, fresh, add_operation, &sample);
    if (!sample.operation_times.count)
        return;
    channel->timed_operations = total;
    histogram_add_like(&meter->operation_times, &sample.operation_times, fresh);
    histogram_add_like(&meter->wait_times, &sample.wait_times, fresh);
}

void operation_times_count(struct group *group) {
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        if (group->channels[index])
            count_channel(group->channels[index], group->job->payer.user->meter);
}

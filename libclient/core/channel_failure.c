#include "libclient/core/channel_failure.h"

#include "collective/stall.h"

bool channel_release_streams(const struct channel *channel) {
    bool is_copying = false;
    LIST_FOR_EACH (link, &channel->queue) {
        const struct collective *collective = CONTAINER_OF(link, struct collective, link);
        /* Its copies would overwrite what a host operation, which can still succeed, is reading. */
        bool is_held =
            collective_is_held(collective) && !group_page_has_failed(channel->map.group_page);
        if (!collective_has_stream(collective) || is_held)
            continue;
        stream_cancel(&collective->stream);
        if (channel_must_hold_stream(channel, collective))
            continue;
        stream_release(&collective->stream);
        is_copying |= stream_is_copying(&collective->stream);
    }
    return is_copying;
}

struct failed_group {
    struct late_writer writer;
    gradbus_group *group;
};

static bool has_late_workers(const struct late_writer *writer) {
    const gradbus_group *group = CONTAINER_OF(writer, struct failed_group, writer)->group;
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        if (channel_has_late_workers(channel))
            return true;
    return false;
}

static void failed_group_free(struct late_writer *writer) {
    struct failed_group *failed = CONTAINER_OF(writer, struct failed_group, writer);
    group_unref(failed->group);
    free(failed);
}

/* Keeps the buffer out of use while a worker of the failed group may still write to it. The buffer
 * holds a reference to the group until that ends or it is freed. */
COLD static void quarantine_begin(struct buffer *buffer, gradbus_group *group) {
    struct failed_group *failed = malloc(sizeof *failed);
    if (failed) {
        group_ref(group);
        *failed = (struct failed_group){{has_late_workers, failed_group_free}, group};
    }
    buffer_quarantine(buffer, failed ? &failed->writer : NULL);
}

void channel_fail_all(struct channel *channel, bool quarantines) {
    struct failure failure;
    group_read_failure(channel->group, channel_oldest(channel)->timeout_ns, &failure);
    size_t length = strlen(failure.text);
    if (channel_release_streams(channel))
        text_copy(failure.text + length, STILL_COPYING_ADVICE, sizeof failure.text - length);
    for (const struct collective *collective; (collective = channel_oldest(channel));) {
        if (quarantines && collective->buffers[RECV] &&
            !descriptor_is_gated(&collective->descriptor) &&
            channel->unpublished != &collective->link)
            quarantine_begin(collective->buffers[RECV], channel->group);
        channel_finish(channel, failure.status, failure.text);
    }
}

bool channel_has_late_workers(const struct channel *channel) {
    const struct connection *connection = &channel->group->client->connection;
    bool is_daemon_gone =
        atomic_load_explicit(&connection->loss, memory_order_relaxed) == LOSS_HUNG_UP;
    /* A GPU worker outlives its daemon by a moment. */
    bool has_gpu = atomic_load_explicit(&channel->streams.signals, memory_order_relaxed) != NULL;
    return stall_has_claimants(&channel->map, !is_daemon_gone || has_gpu);
}

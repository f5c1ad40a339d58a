#include "daemon/core/channel.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/cleanup.h"

/* The parts of the rings that the daemon reads at any time. */
static int reserve_entries(const struct segment *segment, uint32_t ranks) {
    int status = segment_reserve(segment, 0, channel_area_offset(ranks, 0));
    for (uint32_t rank = 0; rank < ranks && status == 0; rank++)
        status = segment_reserve(segment, channel_area_offset(ranks, rank),
                                 offsetof(struct rank_area, staging));
    return status;
}

static void reserve_staging(struct pager_work *pager_work) {
    struct channel *channel = CONTAINER_OF(pager_work, struct channel, reserving);
    const struct segment *segment = &channel->memory.segment;
    uint32_t ranks = channel->group->group_page.size;
    int status = 0;
    for (uint32_t rank = 0; rank < ranks && status == 0; rank++) {
        size_t start = channel_area_offset(ranks, rank) + offsetof(struct rank_area, staging);
        size_t end = rank + 1 < ranks ? channel_area_offset(ranks, rank + 1) : segment->bytes;
        status = segment_reserve(segment, start, end - start);
    }
    headroom_settle(segment->bytes);
    channel->failure = status;
    if (status < 0)
        channel->reason = error_save();
}

static int reply_with(struct client *client, const struct channel *channel) {
    struct wire_fds fds = {{channel->memory.segment.fd, channel->doorbell}, 2};
    if (channel->failure)
        error_restore(&channel->reason);
    return client_reply(client, &(struct wire_reply){channel->failure},
                        channel->failure ? NULL : &fds);
}

static void on_reserved(struct loop_call *call) {
    struct channel *channel = CONTAINER_OF(call, struct channel, reserving.done);
    channel->is_reserving = false;
    for (struct list *link; (link = list_pop(&channel->waiting_clients));) {
        struct client *client = CONTAINER_OF(link, struct client, opening);
        if (reply_with(client, channel) < 0)
            client_drop_for_error(client);
    }
    group_unref(channel->group);
}

static int open_memory(struct channel *channel) {
    struct group *group = channel->group;
    struct paid_segment *memory = &channel->memory;
    size_t bytes =
        (group->placement ? channel_network_bytes : channel_bytes)(group->group_page.size);
    int status = paid_segment_claim(memory, &group->job->payer, "gradbus-channel", bytes,
                                    group->job->backing);
    channel->is_reserving = status == 0;
    if (status == 0)
        status = reserve_entries(&memory->segment, group->group_page.size);
    return status < 0 ? status
                      : charge_add(&memory->charge, &group->job->payer, RESOURCE_DESCRIPTORS, 1);
}

int channel_open(struct group *group, uint32_t index) {
    if (group->channels[index])
        return 0;
    struct core *core = group->job->core;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return ERROR_NO_MEMORY();
    channel->group = group;
    channel->doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    list_init(&channel->waiting_clients);

    int status = channel->doorbell < 0 ? ERROR_SYSTEM(errno, "the daemon cannot create a doorbell")
                                       : open_memory(channel);
    if (status == 0) {
        channel->map = (struct channel_map){(void *)channel->memory.segment.base,
                                            &group->group_page, index, -1};
        channel_page_init(channel->map.page, group->group_page.size);
        status = core->hooks->channel_created(channel);
    }
    if (status < 0) {
        headroom_settle(channel->is_reserving ? channel->memory.segment.bytes : 0);
        channel_free(channel);
        return status;
    }
    group->channels[index] = channel;
    group_ref(group);
    channel->reserving = (struct pager_work){.run = reserve_staging, .done.run = on_reserved};
    pager_queue(&core->urgent_pager, &channel->reserving);
    return 0;
}

int channel_share(struct member *member, uint32_t index) {
    struct client *client = member->client;
    if (!list_is_empty(&client->opening))
        return ERROR(GRADBUS_EPROTOCOL, "it asked for a channel before it had the last");
    int status = channel_open(member->group, index);
    if (status < 0)
        return client_reply(client, &(struct wire_reply){status}, NULL);
    struct channel *channel = member->group->channels[index];
    if (!channel->is_reserving)
        return reply_with(client, channel);
    list_append(&channel->waiting_clients, &client->opening);
    return 0;
}

void channel_free(struct channel *channel) {
    if (channel->runner)
        channel->runner->free(channel->runner);
    fd_close(&channel->doorbell);
    paid_segment_deinit(&channel->memory);
    paid_segment_deinit(&channel->signals);
    free(channel);
}

#include "daemon/gpu/attachment.h"

#include <stdlib.h>

#include "daemon/core/channel.h"
#include "daemon/gpu/job_gpu.h"
#include "daemon/gpu/worker_supervisor.h"
#include "shm/block_offers.h"
#include "shm/doorbell.h"
#include "shm/gpu_mailbox.h"

struct attachment {
    struct order order;
    struct channel *channel;
    struct client *client; /* NULL once it has gone */
    struct client_subscription subscription;
};

static void on_client_dropped(struct client_subscription *subscription, UNUSED const char *fate) {
    CONTAINER_OF(subscription, struct attachment, subscription)->client = NULL;
}

static uint64_t slot_bytes(const struct group *group) {
    return group->gpu_staging_bytes / STAGING_SLOTS;
}

static void on_attached(struct order *order, const struct report *report,
                        UNUSED struct wire_fds *fds) {
    struct attachment *attachment = CONTAINER_OF(order, struct attachment, order);
    const struct channel *channel = attachment->channel;
    struct group *group = channel->group;
    struct client *client = attachment->client;
    list_remove(&attachment->subscription.link);
    free(attachment);
    struct wire_reply reply = {.status = report->status, .bytes = slot_bytes(group)};
    struct wire_fds shared = {0};
    if (reply.status < 0) {
        error_format("%s", report->text);
    } else {
        group->uses_gpu = true;
        int doorbell = worker_supervisor_doorbell(job_gpu_of(group->job)->supervisor);
        shared = (struct wire_fds){{channel->signals.segment.fd, doorbell}, 2};
    }
    if (client) {
        client->is_attaching = false;
        if (client_reply(client, &reply, &shared) < 0)
            client_drop_for_error(client);
    }
    group_unref(group);
}

static int open_signals(struct channel *channel) {
    static uint64_t last_serial;
    const struct group *group = channel->group;
    if (channel->serial)
        return 0;
    int status = paid_segment_init(
        &channel->signals, &group->job->payer, "gradbus-signals",
        signals_bytes(group->group_page.size) +
            (group->placement ? gpu_mailbox_bytes(group->placement->nodes, group->avoids_nccl)
                              : offer_tables_bytes(group->size)),
        group->job->backing);
    if (status < 0)
        return status;
    struct signal_page *page = (void *)channel->signals.segment.base;
    atomic_init(&page->wanted_until, FIRST_SEQUENCE);
    if (group->placement) {
        struct gpu_mailbox *mailbox = gpu_mailbox_of(page, group->group_page.size);
        atomic_init(&mailbox->finished_until, FIRST_SEQUENCE);
        atomic_init(&mailbox->ended_until, FIRST_SEQUENCE);
        atomic_init(&mailbox->is_closed, group->are_mailboxes_closed);
    }
    channel->serial = ++last_serial;
    atomic_store_explicit(&channel->signal_page, page, memory_order_release);
    return 0;
}

int attachment_request(struct member *member, uint32_t index) {
    struct group *group = member->group;
    if (group->group_page.size > MAX_GPU_RANKS)
        return ERROR(GRADBUS_ELIMIT,
                     "a group that uses GPUs has at most %d ranks on a node, not %u", MAX_GPU_RANKS,
                     group->group_page.size);
    if (group->placement && group->placement->nodes > MAX_GPU_NODES)
        return ERROR(GRADBUS_ELIMIT, "a group that uses GPUs has at most %d nodes", MAX_GPU_NODES);
    if (group_page_gpu_has_failed(&group->group_page))
        return group_page_gpu_failure(&group->group_page);
    int status = channel_open(group, index);
    if (status == 0)
        status = open_signals(group->channels[index]);
    if (status == 0)
        status = worker_supervisor_start(group->job);
    if (status < 0)
        return status;
    struct attachment *attachment = malloc(sizeof *attachment);
    if (!attachment)
        return ERROR_NO_MEMORY();
    struct channel *channel = group->channels[index];
    struct order *order = &attachment->order;
    *attachment = (struct attachment){
        .channel = channel, .client = member->client, .subscription.dropped = on_client_dropped};
    *order = (struct order){
        {ORDER_ATTACH,
         .channel = {channel->serial, slot_bytes(group), index, group->group_page.size}},
        {{group->memory.segment.fd, channel->memory.segment.fd, channel->signals.segment.fd,
          channel->doorbell},
         4},
        on_attached,
    };
    text_copy(order->message.channel.group, group->group_page.name, NAME_BYTES);
    if (group->placement) {
        order->message.channel.group_id = group->id;
        order->message.channel.options = group->options;
        order->message.channel.avoids_nccl = group->avoids_nccl;
        order->message.channel.placement = *group->placement;
    }
    GROUP_TELL(group, gpu_requested);
    group_ref(group);
    member->client->is_attaching = true;
    list_append(&member->client->after_departure, &attachment->subscription.link);
    worker_supervisor_queue(job_gpu_of(group->job)->supervisor, order);
    return 0;
}

void attachment_close_gpu_mailboxes(struct group *group) {
    group->are_mailboxes_closed = true;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        const struct channel *channel = group->channels[index];
        if (channel && channel->serial)
            atomic_store_explicit(
                &gpu_mailbox_of(channel->signal_page, group->group_page.size)->is_closed, 1,
                memory_order_release);
    }
    if (job_gpu_of(group->job)->supervisor)
        worker_supervisor_wake(job_gpu_of(group->job)->supervisor);
}

void attachment_fail(struct job *job, uint64_t serial, int status, const char *text) {
    LIST_FOR_EACH_OF (struct group, group, &job->groups)
        for (uint32_t index = 0; index < MAX_CHANNELS; index++)
            if (group->channels[index] && group->channels[index]->serial == serial)
                group_fail(group, status, text, NULL);
}

static void drop_claims(const struct channel_map *map) {
    for (uint32_t slot = 0; slot < RING_ENTRIES; slot++) {
        _Atomic uint64_t *lane = &ring_entry(map, 0, slot)->lane;
        uint64_t word = atomic_load_explicit(lane, memory_order_relaxed);
        if (lane_holder(word) == WORKER_GPU)
            atomic_compare_exchange_strong_explicit(lane, &word, lane_let_go(word),
                                                    memory_order_release, memory_order_relaxed);
    }
}

void attachment_lose_worker(struct job *job, const char *text) {
    LIST_FOR_EACH_OF (struct group, group, &job->groups) {
        if (!group->uses_gpu)
            continue;
        if (!group->placement)
            group_page_fail_gpu(&group->group_page, text);
        for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
            if (!group->channels[index])
                continue;
            drop_claims(&group->channels[index]->map);
            doorbell_wake_ranks(&group->channels[index]->map);
        }
        /* The other nodes' communicators are of no more use, and they must abort them. */
        if (group->placement)
            group_fail(group, GRADBUS_EDEVICE, text, NULL);
    }
}

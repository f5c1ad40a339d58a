#include "daemon/core/owned_memory.h"

#include "collective/stall.h"
#include "daemon/core/channel.h"

#define QUARANTINE_REVIEW_NS (200 * NS_PER_MS)

static void quarantine(struct job *job, struct owned_memory *owned_memory) {
    owned_memory->owner = NULL;
    list_move(&job->quarantine, &owned_memory->link);
}

static void release(struct owned_memory *owned_memory) {
    owned_memory->owner = NULL;
    list_remove(&owned_memory->link);
    owned_memory->release(owned_memory);
}

int owned_memory_check_size(uint64_t bytes) {
    if (!bytes)
        return ERROR(GRADBUS_EINVAL, "a buffer needs at least one byte");
    if (bytes > MAX_BUFFER_BYTES)
        return ERROR(GRADBUS_ENOMEM, "%s were asked for, but the limit for one buffer is %s",
                     text_of_size(bytes).chars, text_of_size(MAX_BUFFER_BYTES).chars);
    return 0;
}

void owned_memory_deliver(struct owned_memory *owned_memory, struct wire_reply *reply,
                          const struct wire_fds *fds) {
    struct client *client = owned_memory->owner;
    if (client && reply->status == 0)
        list_append(&client->owned, &owned_memory->link);
    else
        owned_memory->release(owned_memory);
    if (!client)
        return;
    client->allocating = NULL;
    if (client_reply(client, reply, fds) < 0)
        client_drop_for_error(client);
}

bool owned_memory_free(struct client *client, struct owned_memory *owned_memory, bool quarantined) {
    if (owned_memory->owner != client || owned_memory == client->allocating)
        return false;
    if (quarantined) {
        quarantine(client->job, owned_memory);
        owned_memory_review_quarantine(client->job);
    } else {
        release(owned_memory);
    }
    return true;
}

void owned_memory_free_all(struct client *client) {
    if (client->allocating)
        client->allocating->owner = NULL;
    LIST_FOR_EACH (link, &client->owned)
        quarantine(client->job, CONTAINER_OF(link, struct owned_memory, link));
    owned_memory_review_quarantine(client->job);
}

/* Whether a worker may still be running a task of a group that has failed. */
static bool has_late_workers(const struct job *job) {
    LIST_FOR_EACH_OF (struct group, group, &job->groups) {
        if (group->has_no_late_workers ||
            (!group_has_failed(group) && !group_page_has_failed(&group->group_page)))
            continue;
        for (uint32_t index = 0; index < MAX_CHANNELS; index++)
            if (group->channels[index] && stall_has_claimants(&group->channels[index]->map, true))
                return true;
        group->has_no_late_workers = group_has_failed(group);
    }
    return false;
}

void owned_memory_review_quarantine(struct job *job) {
    if (!list_is_empty(&job->quarantine) && has_late_workers(job)) {
        loop_timer_start(job->core->loop, &job->quarantine_review, QUARANTINE_REVIEW_NS);
        return;
    }
    loop_timer_stop(&job->quarantine_review);
    job_ref(job);
    while (!list_is_empty(&job->quarantine))
        release(CONTAINER_OF(job->quarantine.previous, struct owned_memory, link));
    job_unref(job);
}

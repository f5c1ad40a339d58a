#include "daemon/core/group.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "daemon/core/channel.h"
#include "daemon/core/owned_memory.h"
#include "daemon/core/pairs.h"
#include "daemon/core/whereabouts.h"
#include "shm/doorbell.h"

/* Every waiting rank reports a stall, and one line is enough. */
#define WARNING_INTERVAL_NS (5 * NS_PER_S)

static void destroy(struct loop_call *call) {
    struct group *group = CONTAINER_OF(call, struct group, destruction);
    struct job *job = group->job;
    if (group->serial)
        JOB_TELL(job, group_freeing, group);
    pairs_disown(group);
    GROUP_TELL(group, freeing);
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        if (group->channels[index])
            channel_free(group->channels[index]);
    paid_segment_deinit(&group->memory);
    list_remove(&group->link);
    free(group->wait_reports);
    free(group);
    owned_memory_review_quarantine(job);
    job_unref(job);
}

static void place_members(struct group *group, const struct rank_table *rank_table) {
    struct member *member = group->members;
    for (uint32_t rank = 0; rank < rank_table->size; rank++) {
        const struct rank_table_entry *entry = &rank_table->ranks[rank];
        if (group->placement)
            group_page_parent_ranks(&group->group_page)[rank] = entry->parent_rank;
        if (entry->node)
            continue;
        struct local_rank_entry *local_rank =
            &group->group_page.shared->local_ranks[member - group->members];
        local_rank->pid = entry->pid;
        local_rank->parent_rank = entry->parent_rank;
        *member = (struct member){.group = group,
                                  .client = entry->client,
                                  .rank = rank,
                                  .process = {entry->pid, PROCESS_GONE}};
        if (member->client) {
            member->process = member->client->process;
            member->id = ++member->client->last_member_id;
            list_append(&member->client->members, &member->link);
            member->client->group_count++;
            group_ref(group);
        }
        member++;
    }
}

static void fail_for_departure(struct group *group, uint32_t local_rank, const char *fate) {
    struct local_rank_entry *shared = &group->group_page.shared->local_ranks[local_rank];
    struct member *member = &group->members[local_rank];
    struct text text = {0};
    text_append(&text, "rank %u (pid %d) %s", group_page_title(&group->group_page, member->rank),
                member->client ? member->client->pid : shared->pid, fate);
    if (member->client && !group_page_has_failed(&group->group_page)) {
        const struct last_call last = whereabouts_last_call(member->client);
        last_call_describe(&last, "; its last call was ", &text);
    }
    /* Before the failure, so that nobody waits for the tasks that it held. */
    if (!group->job->core->is_stopping) {
        atomic_store_explicit(&shared->gone, 1, memory_order_release);
        member->process.state = PROCESS_GONE;
    }
    group_fail(group, GRADBUS_EPEER_LOST, text.chars, NULL);
}

static void start(struct group *group) {
    GROUP_TELL(group, started);
    for (uint32_t local_rank = 0; local_rank < group->group_page.size; local_rank++)
        if (!group->members[local_rank].client)
            fail_for_departure(group, local_rank,
                               group->group_page.pair.is_one ? "has died, left or aborted the group"
                                                             : FATE_NEVER_CAME);
    GROUP_TELL(group, members_changed);
}

static int open_group_page(struct group *group) {
    struct job *job = group->job;
    size_t bytes = group_page_bytes(group->group_page.size) +
                   (group->placement ? group->size * sizeof(int32_t) : 0);
    int status = paid_segment_init(&group->memory, NULL, "gradbus-group", bytes, job->backing);
    if (status < 0)
        return status;
    group->group_page.shared = (void *)group->memory.segment.base;
    group->group_page.shared->crowding = group->crowding;
    status = charge_add(&group->memory.charge, &job->payer, RESOURCE_GROUPS, 1);
    return status < 0 ? status
                      : charge_block(&group->memory.charge, &job->payer, RESOURCE_MEMORY, bytes);
}

int group_new(struct job *job, const struct rank_table *rank_table, struct group **created) {
    uint32_t local_ranks = 0;
    for (uint32_t rank = 0; rank < rank_table->size; rank++)
        local_ranks += !rank_table->ranks[rank].node;
    bool spans_nodes = local_ranks < rank_table->size;
    struct group *group = calloc(1, sizeof *group + local_ranks * sizeof *group->members);
    if (!group)
        return ERROR_NO_MEMORY();
    group->job = job;
    job_ref(job);
    list_append(&job->groups, &group->link);
    atomic_init(&group->references, 1);
    group->destruction.run = destroy;
    list_init(&group->subscriptions);
    list_init(&group->pairs);
    list_init(&group->pair_link);
    group->group_page = (struct group_page){.size = local_ranks, .pair = rank_table->pair};
    text_copy(group->group_page.name, rank_table->name, sizeof group->group_page.name);
    group->id = rank_table->id;
    group->size = rank_table->size;
    group->options = rank_table->options;
    group->gpu_staging_bytes = rank_table->gpu_staging_bytes;
    group->was_joined = rank_table->ranks[0].parent_rank < 0;
    group->crowding = (struct crowding){
        .ranks = MAX(local_ranks, job->client_count),
        .cpus = (uint32_t)CPU_COUNT(&job->cpus),
        .cpu_quota = job->cpu_quota,
    };
    /* First, so that the other nodes can be told of a refusal. */
    int status = spans_nodes ? job->core->hooks->group_spans_nodes(group, rank_table) : 0;
    if (status == 0)
        status = open_group_page(group);
    /* Now, so that a lack of memory fails the join on every rank. */
    if (status == 0)
        status = channel_open(group, 0);
    if (status < 0) {
        GROUP_TELL(group, abandoned, status);
        destroy(&group->destruction);
        return status;
    }
    static uint64_t last_serial;
    group->serial = ++last_serial;
    place_members(group, rank_table);
    start(group);
    *created = group;
    return 0;
}

void group_ref(struct group *group) {
    atomic_fetch_add_explicit(&group->references, 1, memory_order_relaxed);
}

void group_unref(struct group *group) {
    if (atomic_fetch_sub_explicit(&group->references, 1, memory_order_acq_rel) == 1)
        loop_post(group->job->core->loop, &group->destruction);
}

void group_subscribe(struct group *group, struct group_subscription *subscription,
                     const struct group_events *events) {
    subscription->events = events;
    list_append(&group->subscriptions, &subscription->link);
}

void group_subscribe_first(struct group *group, struct group_subscription *subscription,
                           const struct group_events *events) {
    subscription->events = events;
    list_append(group->subscriptions.next, &subscription->link);
}

struct group_subscription *group_find_subscription(const struct group *group,
                                                   const struct group_events *events) {
    LIST_FOR_EACH_OF (struct group_subscription, subscription, &group->subscriptions)
        if (subscription->events == events)
            return subscription;
    return NULL;
}

struct wire_reply member_reply(const struct member *member) {
    const struct group *group = member->group;
    struct wire_reply reply = {.text = ""};
    reply.group.member = member->id;
    reply.group.rank = member->rank;
    reply.group.size = group->size;
    reply.group.local_rank = group->placement ? member_local_rank(member) : 0;
    reply.group.local_ranks = group->placement ? group->group_page.size : 0;
    reply.group.options = group->options;
    reply.group.shares_process = group->shares_process;
    reply.group.avoids_nccl = group->avoids_nccl;
    text_copy(reply.group.name, group->group_page.name, sizeof reply.group.name);
    return reply;
}

struct member *member_find(const struct client *client, uint32_t id) {
    LIST_FOR_EACH_OF (struct member, member, &client->members)
        if (member->id == id)
            return member;
    return NULL;
}

void member_depart(struct member *member, const char *fate) {
    struct group *group = member->group;
    pairs_depart(member, fate);
    fail_for_departure(group, member_local_rank(member), fate);
    member->client->group_count--;
    member->client = NULL;
    list_remove(&member->link);
    GROUP_TELL(group, rank_departed, member->rank);
    GROUP_TELL(group, members_changed);
    group_unref(group);
}

static void act_on_failure(struct group *group) {
    atomic_store_explicit(&group->has_failed, true, memory_order_seq_cst);
    group->failed_ns = clock_now_ns();
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        if (group->channels[index])
            doorbell_wake_ranks(&group->channels[index]->map);
    JOB_TELL(group->job, group_failing);
    struct failure failure;
    group_page_read_failure(&group->group_page, &failure);
    /* Every group ends with a departure, so that alone is no news. */
    if (failure.status == GRADBUS_ETIMEOUT || failure.status == GRADBUS_EDEADLOCK ||
        failure.status == GRADBUS_EPROTOCOL)
        job_log(group->job, LOG_WARNING, "group \"%s\" failed: %s", group->group_page.name,
                failure.text);
    GROUP_TELL(group, failed, &failure);
    pairs_spread_failure(group, &failure);
    JOB_TELL(group->job, group_failed, group);
}

void group_fail(struct group *group, int status, const char *text, const struct rank_set *blamed) {
    if (group_has_failed(group))
        return;
    group_page_fail(&group->group_page, group->group_page.size, status, text, blamed);
    act_on_failure(group);
}

void group_notice_failure(struct group *group) {
    if (!group_has_failed(group) && group_page_has_failed(&group->group_page))
        act_on_failure(group);
}

void group_warn(struct group *group, const char *text) {
    uint64_t now_ns = clock_now_ns();
    if (group->last_warning_ns && now_ns - group->last_warning_ns < WARNING_INTERVAL_NS)
        return;
    group->last_warning_ns = now_ns;
    job_log(group->job, LOG_WARNING, "%s", text);
}

struct client *group_client_of(const struct group *group, uint32_t rank) {
    for (uint32_t local_rank = 0; local_rank < group->group_page.size; local_rank++)
        if (group->members[local_rank].rank == rank)
            return group->members[local_rank].client;
    return NULL;
}

void group_look_at_ranks(struct group *group) {
    for (struct member *member = group->members; member < group->members + group->group_page.size;
         member++)
        if (member->client && member->process.state != PROCESS_GONE)
            member->process = *client_look(member->client);
}

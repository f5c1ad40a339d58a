#include "libclient/core/group.h"

#include <stdlib.h>

#include "collective/call_sites.h"
#include "libclient/core/interruption.h"
#include "libclient/core/progress.h"
#include "shm/doorbell.h"

int group_new(gradbus_client *client, const struct wire_reply *reply, int group_page_fd,
              uint64_t timeout_ns, gradbus_group **created) {
    gradbus_group *group = malloc(sizeof *group);
    struct segment segment;
    bool spans_nodes = reply->group.local_ranks != 0;
    uint32_t size = reply->group.size;
    uint32_t local_ranks = spans_nodes ? reply->group.local_ranks : size;
    size_t bytes = group_page_bytes(local_ranks) + (spans_nodes ? size * sizeof(int32_t) : 0);
    int status = group ? segment_attach(&segment, group_page_fd, bytes) : ERROR_NO_MEMORY();
    if (status < 0) {
        free(group);
        connection_tell_text(&client->connection, WIRE_LEAVE, reply->group.member, "");
        return status;
    }
    segment_hide_from_children(&segment);
    *group = (gradbus_group){
        .client = client,
        .rank = reply->group.rank,
        .size = size,
        .local_rank = spans_nodes ? reply->group.local_rank : reply->group.rank,
        .spans_nodes = spans_nodes,
        .assists = client->settings.assists && !spans_nodes,
        .shares_process = reply->group.shares_process,
        .avoids_nccl = reply->group.avoids_nccl,
        .options = reply->group.options,
        .member = reply->group.member,
        .timeout_ns = timeout_ns,
        .group_page = {.shared = (void *)segment.base, .size = local_ranks},
        .segment = segment,
        .references = 1,
        .opening_lock = PTHREAD_MUTEX_INITIALIZER,
        .failing_lock = PTHREAD_MUTEX_INITIALIZER,
        .observers_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    text_copy(group->group_page.name, reply->group.name, sizeof group->group_page.name);
    list_init(&group->observers);
    client_ref(client);
    pthread_mutex_lock(&client->groups_lock);
    list_append(&client->groups, &group->link);
    pthread_mutex_unlock(&client->groups_lock);
    *created = group;
    return 0;
}

void group_ref(gradbus_group *group) {
    atomic_fetch_add_explicit(&group->references, 1, memory_order_relaxed);
}

// NOLINTNEXTLINE(misc-no-recursion): a pair's parent has none
void group_unref(gradbus_group *group) {
    if (atomic_fetch_sub_explicit(&group->references, 1, memory_order_acq_rel) != 1)
        return;
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        channel_free(channel);
    free((void *)group->pairs);
    segment_deinit(&group->segment);
    pthread_mutex_destroy(&group->opening_lock);
    pthread_mutex_destroy(&group->failing_lock);
    pthread_mutex_destroy(&group->observers_lock);
    client_unref(group->client);
    if (group->parent)
        group_unref(group->parent);
    free(group);
}

void group_add_observer(gradbus_group *group, struct group_observer *observer) {
    pthread_mutex_lock(&group->observers_lock);
    list_append(&group->observers, &observer->link);
    pthread_mutex_unlock(&group->observers_lock);
}

void group_remove_observer(gradbus_group *group, struct group_observer *observer) {
    pthread_mutex_lock(&group->observers_lock);
    list_remove(&observer->link);
    pthread_mutex_unlock(&group->observers_lock);
}

int group_channel(gradbus_group *group, uint32_t index, uint64_t timeout_ns,
                  struct channel **channel) {
    *channel = group_open_channel(group, index);
    if (*channel)
        return 0;
    pthread_mutex_lock(&group->opening_lock);
    *channel = group_open_channel(group, index);
    int status = *channel ? 0 : channel_new(group, index, timeout_ns, channel);
    if (status == 0)
        atomic_store_explicit(&group->channels[index], *channel, memory_order_release);
    pthread_mutex_unlock(&group->opening_lock);
    if (status < 0)
        return group_fail_here(group,
                               ERROR(status, "cannot open channel %u: %s", index, error_text()));
    return 0;
}

NOINLINE void group_fail(gradbus_group *group, int status, const char *text,
                         const struct rank_set *blamed) {
    pthread_mutex_lock(&group->failing_lock);
    bool is_first = group_page_fail(&group->group_page, group->local_rank, status, text, blamed);
    pthread_mutex_unlock(&group->failing_lock);
    if (!is_first)
        return;
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        doorbell_wake_ranks(&channel->map);
    connection_tell_text(&group->client->connection, WIRE_FAILED, group->member, "");
}

static struct text describe_own_action(const gradbus_group *group, const char *action,
                                       const char *detail) {
    struct text text = {0};
    text_append(&text, "rank %u (pid %d) %s%s%s", group_page_title(&group->group_page, group->rank),
                group->group_page.shared->local_ranks[group->local_rank].pid, action,
                detail ? ": " : "", detail ? detail : "");
    return text;
}

NOINLINE int group_fail_here(gradbus_group *group, int status) {
    group_fail(group, status, describe_own_action(group, "failed", error_text()).chars, NULL);
    return status;
}

void group_abort_if_interrupted(gradbus_group *group) {
    if (interruption_is_due())
        group_abort(group, "it was interrupted");
}

void group_watch_daemon(gradbus_group *group) {
    int status = connection_check(&group->client->connection);
    if (status < 0)
        group_fail(group, status, error_text(), NULL);
}

void group_read_failure(const gradbus_group *group, uint64_t timeout_ns, struct failure *failure) {
    const struct client_settings *settings = &group->client->settings;
    bool is_own = settings->has_own_timeout || timeout_ns != settings->discovery.timeout_ns;
    group_page_read_failure(&group->group_page, failure);
    struct text advice = {0};
    if (failure->status == GRADBUS_EPEER_LOST)
        text_append(&advice, "; the others can go on with gradbus_shrink");
    else if (failure->status == GRADBUS_ETIMEOUT)
        text_append(&advice, "; if that is only slow, raise %s",
                    is_own ? settings->timeout_name : "GRADBUS_TIMEOUT");
    size_t length = MIN(strlen(failure->text), sizeof failure->text - 1 - advice.length);
    text_copy(failure->text + length, advice.chars, sizeof failure->text - length);
}

/* These return whether copies to ordinary memory are still queued. */

static bool release_streams(gradbus_group *group) {
    group->is_failure_known = true;
    bool is_copying = false;
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        is_copying |= progress_release_streams(channel, NULL);
    return is_copying;
}

static bool release_streams_if_failed(gradbus_group *group) {
    return (group_page_has_failed(&group->group_page) ||
            group_page_gpu_has_failed(&group->group_page)) &&
           release_streams(group);
}

/* Pairs survive the loss of another rank. An abort or a lost daemon fails them too, though their
 * own pages may not show it yet. */
static bool will_pairs_fail(const gradbus_group *group) {
    struct failure failure = {0};
    if (group_page_has_failed(&group->group_page))
        group_page_read_failure(&group->group_page, &failure);
    return failure.status == GRADBUS_EABORTED || failure.status == GRADBUS_EDAEMON_LOST;
}

static bool release_streams_with_pairs(gradbus_group *group) {
    bool is_copying = release_streams_if_failed(group);
    if (group->parent) {
        group = group->parent;
        is_copying |= release_streams_if_failed(group);
    }
    bool releases_all = will_pairs_fail(group);
    /* A request's owner may come here while another thread leaves the group. */
    pthread_mutex_lock(&group->opening_lock);
    gradbus_group *pair;
    FOR_EACH_PAIR (pair, group)
        is_copying |= releases_all ? release_streams(pair) : release_streams_if_failed(pair);
    pthread_mutex_unlock(&group->opening_lock);
    return is_copying;
}

NOINLINE int group_report_failure(gradbus_group *group, int status) {
    if (hold_is_program_told() && release_streams_with_pairs(group))
        error_format("%s" STILL_COPYING_ADVICE, error_text());
    return status;
}

NOINLINE int group_failure(gradbus_group *group) {
    struct failure failure;
    group_read_failure(group, group->timeout_ns, &failure);
    return group_report_failure(group, ERROR(failure.status, "%s", failure.text));
}

int group_explain(const gradbus_group *group, const char *call, int status) {
    return status < 0
               ? ERROR(status, "%s on group \"%s\", rank %u: %s", call, group->group_page.name,
                       group_page_title(&group->group_page, group->rank), error_text())
               : 0;
}

int group_check_gpu(gradbus_group *group) {
    if (group_page_has_failed(&group->group_page))
        return group_failure(group);
    return group_page_gpu_has_failed(&group->group_page)
               ? group_report_failure(group, group_page_gpu_failure(&group->group_page))
               : 0;
}

void group_settle(gradbus_group *group) {
    pthread_mutex_lock(&group->observers_lock);
    LIST_FOR_EACH_OF (struct group_observer, observer, &group->observers)
        observer->on_settle(observer);
    pthread_mutex_unlock(&group->observers_lock);
    struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        progress_settle(channel);
}

void group_abort(gradbus_group *group, const char *reason) {
    struct text text = describe_own_action(group, "aborted the group", reason);
    group_fail(group, GRADBUS_EABORTED, text.chars, NULL);
    gradbus_group *pair;
    FOR_EACH_PAIR (pair, group)
        group_fail(pair, GRADBUS_EABORTED, text.chars, NULL);
    /* For the pairs that only its peers have asked for. */
    connection_tell_text(&group->client->connection, WIRE_ABORTED, group->member, text.chars);
    release_streams_with_pairs(group);
}

static void withdraw_from(gradbus_group *group) {
    /* Operations that this rank has seen end can still end on the others. */
    struct text text = describe_own_action(group, FATE_LEFT, NULL);
    struct last_call last = {0};
    const struct channel *channel;
    FOR_EACH_CHANNEL (channel, group)
        last_call_consider(&last, &channel->map, group->local_rank);
    last_call_describe(&last, "; its last call was ", &text);
    group_fail(group, GRADBUS_EPEER_LOST, text.chars, NULL);
    release_streams_if_failed(group);
    group_settle(group);
}

void group_withdraw(gradbus_group *group) {
    withdraw_from(group);
    gradbus_group *pair;
    FOR_EACH_PAIR (pair, group)
        withdraw_from(pair);
}

void group_depart(gradbus_group *group) {
    gradbus_client *client = group->client;
    connection_tell_text(&client->connection, WIRE_LEAVE, group->member, "");
    pthread_mutex_lock(&client->groups_lock);
    list_remove(&group->link);
    pthread_mutex_unlock(&client->groups_lock);
    group_unref(group);
}

#include "daemon/monitor/job_history.h"

#include <stdlib.h>

#include "base/log.h"
#include "daemon/monitor/archive.h"
#include "daemon/monitor/diagnosis.h"
#include "daemon/monitor/operation_times.h"
#include "daemon/monitor/postmortem.h"
#include "proto/records.h"

enum { RECORDS_PER_JOB = 16, ENDED_PER_USER = 16, ENDED_IN_ALL = 256 };

/* This limit and ENDED_PER_USER apply separately to a user's failed jobs and to their other jobs.
 * The newest is always kept.
 */
#define ENDED_BYTES_PER_USER (8 * MIB)

/* The operation that was waiting for a rank when its group failed, kept until the group is freed.
 */
struct last_stall {
    struct group_subscription subscription;
    json_t *stall;
};

static void free_last_stall(struct group_subscription *subscription) {
    struct last_stall *last = CONTAINER_OF(subscription, struct last_stall, subscription);
    list_remove(&subscription->link);
    json_decref(last->stall);
    free(last);
}

static const struct group_events last_stall_events = {.freeing = free_last_stall};

static void on_group_failed(UNUSED struct job_subscription *subscription, struct group *group) {
    json_t *stall = diagnose_failure(group);
    struct last_stall *last = stall ? malloc(sizeof *last) : NULL;
    if (!last) {
        json_decref(stall);
        return;
    }
    last->stall = stall;
    group_subscribe(group, &last->subscription, &last_stall_events);
}

static struct job_history *subscriber_of(struct job_subscription *subscription) {
    return CONTAINER_OF(subscription, struct job_history, subscription);
}

void job_history_free(struct job_history *history) {
    list_remove(&history->link);
    if (archive_is_writing(history->monitor->archive, history))
        return;
    for (struct list *link; (link = list_pop(&history->records));)
        record_free(CONTAINER_OF(link, struct record, link));
    json_decref(history->last_stall);
    json_decref(history->restored);
    round_log_deinit(&history->round_log);
    free(history);
}

static void note_fault(struct job_history *history, const struct fault *fault, json_t *stall) {
    if (!fault_precedes(fault, &history->fault))
        return;
    history->fault = *fault;
    json_decref(history->last_stall);
    history->last_stall = json_incref(stall);
}

static void on_group_refused(struct job_subscription *subscription, int status, const char *text) {
    struct fault fault = {status, clock_now_ns()};
    text_copy(fault.text, text, sizeof fault.text);
    note_fault(subscriber_of(subscription), &fault, NULL);
}

/* The less it has to say about what went wrong, the sooner it goes. */
static int worth_of(const struct record *record) {
    return 4 * (record->last_stall != NULL) + 2 * (record->fault.status != 0) +
           (record->operation_count && !record->pair.is_one);
}

static void on_group_freeing(struct job_subscription *subscription, struct group *group) {
    struct job_history *history = subscriber_of(subscription);
    operation_times_count(group);
    struct record *newest = job_history_take_record(group, true);
    if (!newest)
        return;
    note_fault(history, &newest->fault, newest->last_stall);
    struct record *least = NULL;
    size_t count = 0;
    LIST_FOR_EACH_OF (struct record, record, &history->records) {
        count++;
        least = least && worth_of(least) <= worth_of(record) ? least : record;
    }
    list_append(&history->records, &newest->link);
    if (least && count >= RECORDS_PER_JOB) {
        least = worth_of(newest) < worth_of(least) ? newest : least;
        list_remove(&least->link);
        record_free(least);
    }
}

static void on_round_event(struct job_subscription *subscription, const struct round_event *event) {
    round_log_add(&subscriber_of(subscription)->round_log, event);
}

size_t job_history_bytes(const struct job_history *history) {
    size_t bytes = history->restored_bytes + round_log_bytes(&history->round_log);
    LIST_FOR_EACH_OF (struct record, record, &history->records)
        bytes += record->bytes;
    return bytes;
}

static void make_room(struct list *all, const struct job_history *newest) {
    size_t count = 1;
    size_t own_count = 1;
    size_t own_bytes = job_history_bytes(newest);
    for (struct list *link = newest->link.previous; link != all;) {
        struct job_history *other = CONTAINER_OF(link, struct job_history, link);
        link = link->previous;
        bool is_own = !other->job && other->uid == newest->uid &&
                      !other->fault.status == !newest->fault.status;
        own_count += is_own;
        own_bytes += is_own ? job_history_bytes(other) : 0;
        if ((is_own && (own_count > ENDED_PER_USER || own_bytes > ENDED_BYTES_PER_USER)) ||
            (!other->job && ++count > ENDED_IN_ALL))
            job_history_free(other);
    }
}

void job_history_keep(struct monitor *monitor, struct job_history *history) {
    list_move(&monitor->histories, &history->link);
    make_room(&monitor->histories, history);
}

static void on_job_ended(struct job_subscription *subscription) {
    subscriber_of(subscription)->ended_ns = clock_now_ns();
}

/* This may free the history, or older ones. */
static void on_job_freeing(struct job_subscription *subscription) {
    struct job_history *history = subscriber_of(subscription);
    struct job *job = history->job;
    struct monitor *monitor = history->monitor;
    list_remove(&subscription->link);
    history->job = NULL;
    history->rounds = job->rounds;
    if (history->fault.status) {
        history->meter->failed_jobs++;
        job_log(job, LOG_INFO, "ended after %s: %s", error_status_name(history->fault.status),
                history->fault.text);
        if (monitor->core->options->launcher)
            postmortem_write(monitor, history);
    } else if (list_is_empty(&history->records) && !history->rounds) {
        job_history_free(history);
        return;
    }
    history->expires_ns = history->ended_ns + RECORD_LIFE_S * NS_PER_S;
    job_history_keep(monitor, history);
    archive_update(monitor->archive);
}

static const struct job_events events = {
    .ended = on_job_ended,
    .freeing = on_job_freeing,
    .group_refused = on_group_refused,
    .group_failed = on_group_failed,
    .group_freeing = on_group_freeing,
    .round_event = on_round_event,
};

int job_history_new(struct monitor *monitor, struct job *job) {
    struct job_history *history = malloc(sizeof *history);
    if (!history)
        return ERROR_NO_MEMORY();
    *history = (struct job_history){.monitor = monitor,
                                    .job = job,
                                    .id = job->id,
                                    .uid = job->uid,
                                    .meter = job->payer.user->meter,
                                    .began_ns = clock_now_ns()};
    text_copy(history->name, job->name, sizeof history->name);
    list_init(&history->records);
    list_append(&monitor->histories, &history->link);
    job_subscribe(job, &history->subscription, &events);
    return 0;
}

uint64_t job_history_rounds(const struct job_history *history) {
    return history->job ? history->job->rounds : history->rounds;
}

void job_history_count(struct group *group) {
    struct job_history *history = subscriber_of(job_find_subscription(group->job, &events));
    struct throughput total = {0};
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        if (group->channels[index])
            throughput_add(&total, recorder_count(group->channels[index]));
    struct throughput fresh = {total.operations - MIN(total.operations, group->counted.operations),
                               total.bytes - MIN(total.bytes, group->counted.bytes)};
    throughput_add(&group->counted, fresh);
    throughput_add(&history->throughput, fresh);
    throughput_add(&history->meter->throughput, fresh);
}

struct record *job_history_take_record(struct group *group, bool is_deep) {
    struct group_subscription *kept = group_find_subscription(group, &last_stall_events);
    job_history_count(group);
    return record_take(
        group, kept ? CONTAINER_OF(kept, struct last_stall, subscription)->stall : NULL, is_deep);
}

void job_histories_expire(struct monitor *monitor, uint64_t now_ns) {
    LIST_FOR_EACH_OF (struct job_history, history, &monitor->histories)
        if (!history->job && history->expires_ns <= now_ns)
            job_history_free(history);
}

/* A name plus the owning user: the boundary of trust. It lasts while anything refers to it. */
#pragma once

#include "daemon/core/core.h"
#include "daemon/event/loop.h"
#include "daemon/event/subscription.h"
#include "daemon/memory/heap.h"
#include "daemon/memory/user.h"
#include "shm/group_page.h"

struct group;
struct job_subscription;
struct round_event;

struct job_events {
    /* Before its groups fail. */
    void (*failing)(struct job_subscription *subscription, int status, const char *text);
    /* Its last client has gone. */
    void (*ended)(struct job_subscription *subscription);
    /* Each subscriber must end its subscription here at the latest. */
    void (*freeing)(struct job_subscription *subscription);

    /* Its ranks could not be made into a group. */
    void (*group_refused)(struct job_subscription *subscription, int status, const char *text);
    /* These two come before and after the group's own subscribers hear of its failure. */
    void (*group_failing)(struct job_subscription *subscription);
    void (*group_failed)(struct job_subscription *subscription, struct group *group);
    /* The group is still whole. */
    void (*group_freeing)(struct job_subscription *subscription, struct group *group);
    /* In one of its accumulators. */
    void (*round_event)(struct job_subscription *subscription, const struct round_event *event);
};

struct job_subscription {
    const struct job_events *events;
    struct list link;
};

#define JOB_TELL(job, ...) \
    SUBSCRIBERS_TELL(struct job_subscription, &(job)->subscriptions, __VA_ARGS__)

struct job {
    struct core *core;
    struct list link;
    size_t references;
    uint64_t id; /* random; it tells jobs of the same name apart */
    uid_t uid;
    char name[NAME_BYTES];
    gradbus_backing backing;
    struct payer payer;
    struct list subscriptions;
    uint64_t rounds; /* that its accumulators have published */

    uint32_t client_count;
    cpu_set_t cpus;     /* the union of its ranks' affinity masks */
    uint32_t cpu_quota; /* the largest of their quotas */

    struct heap heap;
    struct list quarantine; /* freed buffers to which a late worker may still write */
    struct loop_timer quarantine_review;
    struct list groups;
    struct list joins;
};

/* Finds or creates the job, and counts a client into it. */
int job_enter(struct core *core, uid_t uid, const char *name, struct job **job);
/* Counts one more client into it. job_exit counts one out. */
void job_join(struct job *job);
void job_exit(struct job *job);
void job_ref(struct job *job);
void job_unref(struct job *job);

/* Subscribers hear of each event in the order in which they have subscribed. */
void job_subscribe(struct job *job, struct job_subscription *subscription,
                   const struct job_events *events);
/* The first with these events, or NULL. */
struct job_subscription *job_find_subscription(const struct job *job,
                                               const struct job_events *events);

/* Names the job in the line, and in fields for the journal. */
void job_log(const struct job *job, int priority, const char *format, ...) PRINTF_LIKE(3, 4);
void job_fail(struct job *job, int status, const char *text);

/* What the monitor knows of a job, from its start until some time after its end. */
#pragma once

#include "daemon/monitor/monitor.h"
#include "daemon/monitor/record.h"
#include "daemon/monitor/round_log.h"

struct job_history {
    struct monitor *monitor;
    struct job_subscription subscription;
    struct list link;
    struct job *job; /* NULL once that has been freed */
    uint64_t id;
    uid_t uid;
    struct meter *meter;
    char name[NAME_BYTES];
    uint64_t began_ns, ended_ns; /* the latter is 0 while it has clients */
    struct throughput throughput;
    uint64_t rounds;    /* once the job has been freed */
    struct fault fault; /* the first of its joins' and of the records' */
    json_t *last_stall;
    struct list records; /* of its last groups to have been freed */
    struct round_log round_log;

    uint64_t expires_ns; /* once the job has been freed */
    char file[96];       /* in the archive; empty until it is being written */
    /* One from an earlier daemon has only this, its size, and its id, user, name and fault's
     * status. */
    json_t *restored;
    size_t restored_bytes;
};

/* Subscribes to the job. The history outlasts it, unless it has nothing to tell. */
int job_history_new(struct monitor *monitor, struct job *job);
/* Of the job's accumulators. */
uint64_t job_history_rounds(const struct job_history *history);
/* Adds what is new in the group's counts to its job's and its user's. */
void job_history_count(struct group *group);
/* A record of the group as it is now, which is counted too. NULL if memory is short. */
struct record *job_history_take_record(struct group *group, bool is_deep);
/* The memory that it takes, or took in an earlier daemon. */
size_t job_history_bytes(const struct job_history *history);

/* Adds that of an ended job, whose memory is from malloc. This may free older ones. */
void job_history_keep(struct monitor *monitor, struct job_history *history);
/* One that the archive is writing is only taken off the list, and the archive frees it. */
void job_history_free(struct job_history *history);

/* Frees those that have expired by then. */
void job_histories_expire(struct monitor *monitor, uint64_t now_ns);

/* One rank's membership of a group. It lasts while a request, set or quarantine refers to it.
 *
 * Transfers between two ranks run in a group of their own, called a pair, whose parent is the group
 * that the program named. */
#pragma once

#include "base/clock.h"
#include "libclient/core/client.h"
#include "shm/ring.h"

/* A pair has two channels for each of its parent's, one in each direction. */
enum { TRANSFER_CHANNELS = MAX_CHANNELS / 2 };

/* A user of a group that has a thread of its own, which must end before the group's channels do. */
struct group_observer {
    struct list link;
    /* The group has failed and is being settled. This may be called more than once, and must not
     * add or remove an observer. */
    void (*on_settle)(struct group_observer *observer);
};

struct gradbus_group {
    gradbus_client *client;
    uint32_t rank, size;
    uint32_t local_rank; /* in the group page and the rings */
    bool spans_nodes;
    bool assists;
    bool shares_process; /* only between nodes: two ranks on any are in one process */
    bool avoids_nccl;    /* its data would cross a public network unsealed */
    uint32_t options;    /* GROUP_OPTIONS */
    uint32_t member;     /* the daemon's number for this membership */
    uint64_t timeout_ns;
    struct group_page group_page;
    struct channel *_Atomic channels[MAX_CHANNELS];
    _Atomic bool is_failure_known; /* the program has been told, so no stream is held */

    /* Sets of channels, with a bit for each. */
    _Atomic uint32_t busy_channels;    /* those with unfinished non-blocking calls */
    _Atomic uint32_t lent_channels;    /* reserved for gradient sets, for good */
    _Atomic uint32_t claimed_channels; /* of those, the ones that a set has now */
    _Atomic uint32_t polling_channels; /* of those, the ones that a set's thread may use */

    struct segment segment;
    struct list link; /* in the client's groups */
    _Atomic size_t references;
    pthread_mutex_t opening_lock; /* for new channels */
    pthread_mutex_t failing_lock; /* for this rank's record in the group page */
    pthread_mutex_t observers_lock;
    struct list observers;
    gradbus_group *_Atomic *_Atomic pairs; /* by peer; NULL before the first transfer */
    gradbus_group *parent;                 /* of a pair, which holds a reference to it */
};

/* From the daemon's reply that grants a membership. After a failure the rank has left. */
int group_new(gradbus_client *client, const struct wire_reply *reply, int group_page_fd,
              uint64_t timeout_ns, gradbus_group **group);
void group_ref(gradbus_group *group);
void group_unref(gradbus_group *group);

void group_add_observer(gradbus_group *group, struct group_observer *observer);
/* Once this has returned, the observer is not being called. */
void group_remove_observer(gradbus_group *group, struct group_observer *observer);

static inline int group_check_usable(const gradbus_group *group) {
    return group ? client_check_usable(group->client) : ERROR(GRADBUS_EINVAL, "the group is null");
}

static inline int group_check_channel(const gradbus_group *group, uint32_t index) {
    int status = group_check_usable(group);
    if (status == 0 && index >= MAX_CHANNELS)
        return ERROR(GRADBUS_EINVAL, "channel %u is out of range; a group has channels 0 to %d",
                     index, MAX_CHANNELS - 1);
    return status;
}

static inline uint64_t group_timeout_ns(const gradbus_group *group, const gradbus_call *call) {
    return call->timeout_ms ? ms_to_ns(call->timeout_ms) : group->timeout_ns;
}

/* NULL if this rank has not used it. */
static inline struct channel *group_open_channel(const gradbus_group *group, uint32_t index) {
    return atomic_load_explicit(&group->channels[index], memory_order_acquire);
}

#define FOR_EACH_CHANNEL(channel, group)                       \
    for (uint32_t index_ = 0; index_ < MAX_CHANNELS; index_++) \
        if (((channel) = group_open_channel(group, index_)))

/* NULL if this rank has made no transfer with that one. */
static inline gradbus_group *group_open_pair(const gradbus_group *group, uint32_t peer) {
    gradbus_group *_Atomic *pairs = atomic_load_explicit(&group->pairs, memory_order_acquire);
    return pairs ? atomic_load_explicit(&pairs[peer], memory_order_acquire) : NULL;
}

#define FOR_EACH_PAIR(pair, group)                                             \
    for (uint32_t peer_ = 0; (group)->pairs && peer_ < (group)->size; peer_++) \
        if (((pair) = group_open_pair(group, peer_)))

/* Opens the channel on first use. A failure fails the group, since the ranks are out of step. */
int group_channel(gradbus_group *group, uint32_t index, uint64_t timeout_ns,
                  struct channel **channel);

/* Fails the group on every rank, unless it has failed already. */
void group_fail(gradbus_group *group, int status, const char *text, const struct rank_set *blamed);
/* The same with this thread's last error, as this rank's doing. Returns `status`. */
int group_fail_here(gradbus_group *group, int status);
/* Fails the group and its pairs as this rank's doing. `reason` may be NULL. */
void group_abort(gradbus_group *group, const char *reason);
/* Aborts the group if this thread's wait is to end. No lock is held. */
void group_abort_if_interrupted(gradbus_group *group);
/* Fails the group if the daemon is lost. */
void group_watch_daemon(gradbus_group *group);
/* A failed group's record, with advice for a caller that had this timeout. */
void group_read_failure(const gradbus_group *group, uint64_t timeout_ns, struct failure *failure);
/* Takes a failure, with this thread's last error, that is about to be returned to the program. If
 * the group or its GPU side has failed, that releases its streams. No channel's lock is held. */
int group_report_failure(gradbus_group *group, int status);
/* Makes a failed group's cause this thread's last error, reports it, and returns its status. */
int group_failure(gradbus_group *group);
/* 0, or the same for the failure of the group or of its GPU side. */
int group_check_gpu(gradbus_group *group);
/* Puts the names of the call, the group and the rank before the message of a failure. */
int group_explain(const gradbus_group *group, const char *call, int status);
/* Tells the observers of a failed group, and then ends every request. */
void group_settle(gradbus_group *group);
/* The first half of leaving: fails the group and its pairs, and settles them. */
void group_withdraw(gradbus_group *group);
/* The second half, for one group or pair: tells the daemon, and drops the program's reference. */
void group_depart(gradbus_group *group);

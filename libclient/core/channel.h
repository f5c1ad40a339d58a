/* One rank's side of a channel: its queue of collectives, and the steps that take each to its end.
 *
 * publishing.h fills the queue, gpu_steps.h has the steps on a GPU, and channel_failure.h empties
 * the queue after a failure. None of these waits. progress.h does the waiting, and holds the lock
 * around their calls.
 */
#pragma once

#include "collective/backoff.h"
#include "collective/direct.h"
#include "collective/staging.h"
#include "libclient/core/footprints.h"
#include "libclient/core/hold.h"

struct stall_clock {
    uint64_t waited_ns, last_look_ns; /* the latter is 0 while the clock is not running */
    uint64_t fingerprint;
    /* Until waited_ns gets here, the daemon may explain a timeout by a deadlock. */
    uint64_t timeout_delayed_until_ns;
    /* The same for its answer to a WIRE_LOCATE; 0 while none is out. */
    uint64_t locating_until_ns;
    bool has_warned, has_asked, has_told_overlap, has_told_wait, was_suspended;
};

enum gpu_phase {
    GPU_NOT_INVOLVED, /* or not all ranks have called */
    GPU_AWAITS_WORKER,
    GPU_IN_GATE,    /* the ranks' own kernels run it, and wake nobody */
    GPU_COPIES_OUT, /* it has succeeded, and this rank's stream has yet to get through it */
    GPU_UNWINDS,    /* the same after a failure */
};

struct channel {
    pthread_mutex_t lock;
    gradbus_group *group;
    struct channel_map map;
    struct patience patience;

    struct list queue;             /* collectives, oldest first */
    struct list *unpublished;      /* the first that is not in the ring, or the queue's head */
    _Atomic uint64_t end_sequence; /* one past the newest collective's */
    uint64_t next_sequence;        /* the first unpublished one's */
    uint64_t free_until;           /* entries before this were free when last looked at */
    uint64_t bytes;                /* moved so far, for the monitor */
    uint32_t unattended;           /* non-blocking ones that this process must drive */

    /* For collectives of other channels that must wait for this one's. Those channels use the
     * atomic members without the lock. */
    uint32_t async_count; /* queued collectives that are not blocking */
    uint32_t dependents;  /* channels that wait for the collectives before `awaited_until` */
    uint64_t awaited_until;
    _Atomic uint64_t ended_until;         /* up to date only while there are dependents */
    _Atomic uint64_t borrowed_timeout_ns; /* the dependents' shortest timeout */
    /* One past the last non-blocking collective on ordinary host memory. */
    _Atomic uint64_t host_staging_until;

    /* The oldest collective's state. */
    struct operation operation;
    struct staging staging;
    struct direct direct;
    bool is_bound, reads_directly;
    bool publishes_no_more; /* until it has ended: see eager.h and direct.h */
    enum gpu_phase gpu_phase;
    struct stall_clock stall;

    uint32_t copied_site_bytes, last_locate;

    /* Who drives the channel, and its thread. Only progress.c uses these. */
    _Atomic uint32_t contenders, turns;
    uint32_t waiters;
    uint64_t grace_until_ns, catch_up_until_ns, hold_look_ns;
    pthread_cond_t needed;
    pthread_t thread;
    bool has_thread, is_closed;

    struct segment segment;
    struct footprints footprints;

    struct streams streams;
    struct hold *_Atomic hold;   /* set along with the streams' signals */
    struct failure kept_failure; /* the first; its status is 0 if there is none */
    pthread_mutex_t gpu_lock;    /* held around CUDA calls, so never taken with the other held */
    struct port *port;           /* NULL until a stream is first used */

    /* Set under gpu_lock, once. */
    _Atomic bool has_engine; /* releases the next two */
    enum gpu_engine engine;
    const struct gpu *engine_gpu;
    struct channel *_Atomic replay_channel; /* for this one's calls in CUDA graphs, or NULL */
    bool is_for_replays;
    struct replays *replays; /* NULL until a call has been captured; under `lock` */
};

int channel_new(gradbus_group *group, uint32_t index, uint64_t timeout_ns,
                struct channel **channel);
void channel_free(struct channel *channel);

static inline struct collective *channel_oldest(const struct channel *channel) {
    return list_is_empty(&channel->queue)
               ? NULL
               : CONTAINER_OF(channel->queue.next, struct collective, link);
}

static inline struct ring *channel_own_ring(const struct channel *channel) {
    return &channel->map.page->rings[channel->group->local_rank];
}

static inline bool channel_has_unpublished(const struct channel *channel) {
    return channel->unpublished != &channel->queue;
}

static inline uint64_t channel_end(const struct channel *channel) {
    return atomic_load_explicit(&channel->end_sequence, memory_order_relaxed);
}

static inline bool channel_is_held(const struct channel *channel) {
    const struct collective *oldest = channel_oldest(channel);
    return oldest && collective_is_held(oldest);
}

static inline bool channel_must_hold_stream(const struct channel *channel,
                                            const struct collective *failed) {
    return failed->stream.is_holdable && !channel->group->is_failure_known;
}

/* GCC would merge the files' copies of this, and then call that from a FLATTEN function. */
__attribute__((always_inline)) static inline void
channel_bind_own_buffers(struct channel *channel, const struct collective *collective) {
    for (enum side side = SEND; side < SIDE_COUNT; side++)
        channel->operation.buffers[side][channel->group->local_rank] = collective->addresses[side];
}

/* Has the channel wake `dependent` as its collectives before `until` end. `until` is past the
 * oldest collective. */
void channel_add_dependent(struct channel *channel, const struct channel *dependent,
                           uint64_t until);
/* For one with a request. From then on this process must drive it. */
void channel_watch(struct channel *channel, struct collective *collective);
/* Takes one step. `works` allows copying and arithmetic. False if there was none to take. */
bool channel_advance(struct channel *channel, bool works);

/* Ends the oldest collective, which its owner may free from then on. `cause` is for a failure. */
void channel_finish(struct channel *channel, int status, const char *cause);
/* The same for a published one that no worker will touch again. Returns true. */
bool channel_retire(struct channel *channel, int status, const char *cause);
COLD bool channel_retire_mismatch(struct channel *channel);
void channel_explain_mismatch(const struct channel *channel, struct text *text);

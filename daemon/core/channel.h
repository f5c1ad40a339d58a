/* The daemon's side of a channel: its memory, its doorbell, and who runs its operations. */
#pragma once

#include "base/clock.h"
#include "collective/operation.h"
#include "daemon/core/group.h"
#include "daemon/memory/pager.h"

/* The daemon's additions to an entry of the flight recorder. A time that is earlier than the
 * operation's last arrival is left from the entry's previous use. */
struct timing {
    _Atomic uint64_t agreed_ticks; /* every node had called it */
    _Atomic uint64_t ended_ticks;
    _Atomic uint64_t work_ticks; /* that the proxy spent on arithmetic and copies */
};

/* Lives in whatever runs a channel's operations, and is freed with the channel. */
struct channel_runner {
    void (*free)(struct channel_runner *runner);
};

struct channel {
    struct group *group;
    struct paid_segment memory;
    struct channel_map map;
    int doorbell; /* an eventfd that ranks write to, and the runner watches */
    struct channel_runner *runner;

    /* The pager's thread reserves the pages for staging, which are most of them. Ranks wait for
     * that. */
    struct pager_work reserving;
    bool is_reserving;
    int failure;
    struct error_copy reason;
    struct list waiting_clients;

    uint64_t serial; /* names it to the GPU worker; 0 while it has no signals */
    struct paid_segment signals;
    struct signal_page *_Atomic signal_page; /* the same, for the proxy */

    uint64_t timed_operations; /* that the histograms have counted */
    /* By number. The daemon may be a whole ring ahead of the ranks' past calls. */
    struct timing timings[PAST_CALLS + RING_ENTRIES];
};

/* Creates group->channels[index] if it is not there yet. */
int channel_open(struct group *group, uint32_t index);
/* Opens it, and answers the member's request, now or once it has its pages. */
int channel_share(struct member *member, uint32_t index);
void channel_free(struct channel *channel);

static inline struct timing *channel_timing(struct channel *channel, uint64_t sequence) {
    return &channel->timings[sequence_number(sequence) % ARRAY_LENGTH(channel->timings)];
}

static inline void timing_note(_Atomic uint64_t *ticks) {
    atomic_store_explicit(ticks, clock_ticks(), memory_order_relaxed);
}

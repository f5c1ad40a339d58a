/* Reads a channel's rings as a flight recorder, while the ranks go on writing them.
 *
 * It needs nothing of the ranks, and believes nothing that could harm the daemon.
 */
#pragma once

#include "daemon/core/channel.h"
#include "daemon/monitor/timebase.h"

/* So many of a channel's operations are kept after they have ended. */
enum { RECORDED_OPERATIONS = 2000 };

/* One operation as this node saw it. Times are on the daemon's clock. */
struct recorded_operation {
    uint64_t sequence;
    uint32_t channel;
    uint32_t arrivals; /* how many of this node's ranks have called it */
    struct descriptor call;
    uint64_t first_ns, last_ns; /* of those arrivals */
    uint64_t second_last_ns;    /* or 0 */
    uint32_t last_local_rank;
    uint64_t agreed_ns; /* all ranks on all nodes had called it, or 0 */
    uint64_t ended_ns;  /* or 0 */
    uint64_t work_ns;   /* of the time between those two, this node's own work */
    bool is_mismatch;
};

struct recorder {
    struct channel *channel;
    const struct timebase *timebase;
    struct operation operation; /* the last that was read */
    uint64_t retired;           /* by the rank that is furthest on */
    uint16_t sites[MAX_RANKS];  /* of the last that was read, by local rank */
};

/* Calls `visit` for each of the group's channels, unless memory is short. */
void recorder_visit(struct group *group, const struct timebase *timebase,
                    void (*visit)(struct recorder *recorder, void *context), void *context);

/* False if no rank here has called it, or its entries have been reused. `arrivals_ns` may be NULL;
 * it gets a time for each local rank, or 0. */
bool recorder_read(struct recorder *recorder, uint64_t sequence,
                   struct recorded_operation *recorded, uint64_t *arrivals_ns);
/* The same for an older one, from what the ranks have noted of it. */
bool recorder_read_past(struct recorder *recorder, uint64_t sequence,
                        struct recorded_operation *recorded, uint64_t *arrivals_ns);

/* `since_ns` is when the operation before it ended, or 0. */
typedef void past_visitor(const struct recorded_operation *recorded, uint64_t since_ns,
                          void *context);
/* Visits up to `most` operations, from the one before `end` back, which all ranks have retired. A
 * node with many ranks gets fewer. */
void recorder_walk_past(struct channel *channel, uint64_t end, uint64_t most, past_visitor *visit,
                        void *context);

/* Appends why the operation that was read last is a mismatch. */
void recorder_explain_mismatch(const struct recorder *recorder, struct text *text);
/* Who holds up the operation that was read last, which has not ended. The sets are of local ranks,
 * and a rank in both waits for another channel. */
void recorder_blame(const struct recorder *recorder, struct rank_set *absent,
                    struct rank_set *slow);

struct throughput recorder_count(const struct channel *channel);
/* How many operations all of this node's ranks have retired. */
uint64_t recorder_count_past(const struct channel *channel);

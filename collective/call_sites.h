/* Where the ranks made their calls, read from their rings. Any contents are safe. */
#pragma once

#include "shm/ring.h"

/* Makes a site that came in a message terminated and safe to print. */
struct site_text call_site_defuse(const struct site_text *site);
struct site_text call_site_text(const struct channel_map *map, uint32_t local_rank, uint32_t site);
/* Empty if the rank's ring does not hold that operation. */
struct site_text call_site_of(const struct channel_map *map, uint32_t local_rank,
                              uint64_t sequence);
/* Appends " at train.py:88", or nothing. */
void call_site_append(struct site_text site, struct text *text);

/* The latest call that a process has published on any of the channels considered. Starts zeroed. */
struct last_call {
    const struct channel_map *map; /* NULL if there is none */
    uint32_t local_rank;
    uint64_t sequence, ticks;
};

void last_call_consider(struct last_call *last, const struct channel_map *map, uint32_t local_rank);
/* Appends the words and `allreduce #411 on group "train" at train.py:88`, or nothing. */
void last_call_describe(const struct last_call *last, const char *words, struct text *text);

/* The ranks that wait for an operation, by their sites. Only the first few sites are kept. It
 * starts zeroed, and travels between daemons. */
struct waiters {
    struct {
        struct site_text site;
        struct rank_set ranks; /* by their numbers in messages */
    } at[2];
};

void waiters_add(struct waiters *waiters, struct site_text site, uint32_t title);
void waiters_merge(struct waiters *waiters, const struct waiters *other);
/* Empty if that rank's site has not been kept. */
struct site_text waiters_site_of(const struct waiters *waiters, uint32_t title);
/* Appends "; ranks 0 and 2 wait at train.py:88", or nothing. */
void waiters_describe(const struct waiters *waiters, struct text *text);

#include "collective/call_sites.h"

#include "collective/match.h"

static struct site_text defuse(const char *chars, size_t most) {
    char copy[SITE_BYTES];
    char inert[SITE_BYTES + sizeof "\\xff"];
    struct site_text site = {0};
    text_copy(copy, chars, MIN(sizeof copy, most));
    text_defuse(inert, copy, sizeof inert);
    text_copy(site.chars, inert, sizeof site.chars);
    return site;
}

struct site_text call_site_defuse(const struct site_text *site) {
    return defuse(site->chars, SITE_BYTES);
}

struct site_text call_site_text(const struct channel_map *map, uint32_t local_rank, uint32_t site) {
    if (site <= SITE_UNKNOWN || site >= SITE_TABLE_BYTES)
        return (struct site_text){0};
    return defuse(channel_area(map, local_rank)->sites + site, SITE_TABLE_BYTES - site);
}

struct site_text call_site_of(const struct channel_map *map, uint32_t local_rank,
                              uint64_t sequence) {
    const struct ring_entry *entry = ring_entry(map, local_rank, sequence);
    return call_site_text(map, local_rank,
                          ring_entry_holds(entry, sequence)
                              ? atomic_load_explicit(&entry->site, memory_order_relaxed)
                              : 0);
}

void call_site_append(struct site_text site, struct text *text) {
    if (*site.chars)
        text_append(text, " at %.*s", SITE_BYTES - 1, site.chars);
}

void last_call_consider(struct last_call *last, const struct channel_map *map,
                        uint32_t local_rank) {
    uint64_t retired = ring_retired(map, local_rank);
    uint64_t end = retired;
    while (end - retired < RING_ENTRIES && ring_entry_holds(ring_entry(map, local_rank, end), end))
        end++;
    uint64_t ticks = atomic_load_explicit(&ring_entry(map, local_rank, end - 1)->submitted_ticks,
                                          memory_order_relaxed);
    if (end != FIRST_SEQUENCE && ticks >= last->ticks)
        *last = (struct last_call){map, local_rank, end - 1, ticks};
}

void last_call_describe(const struct last_call *last, const char *words, struct text *text) {
    if (!last->map)
        return;
    text_append(text, "%s", words);
    struct descriptor call;
    ring_entry_copy(ring_entry(last->map, last->local_rank, last->sequence), &call);
    match_name_operation(last->map, last->sequence, call.kind, text);
    call_site_append(call_site_of(last->map, last->local_rank, last->sequence), text);
}

static void add_ranks(struct waiters *waiters, struct site_text site,
                      const struct rank_set *ranks) {
    for (size_t index = 0; *site.chars && index < ARRAY_LENGTH(waiters->at); index++) {
        if (*waiters->at[index].site.chars &&
            strncmp(waiters->at[index].site.chars, site.chars, SITE_BYTES) != 0)
            continue;
        waiters->at[index].site = site;
        rank_set_merge(&waiters->at[index].ranks, ranks);
        return;
    }
}

void waiters_add(struct waiters *waiters, struct site_text site, uint32_t title) {
    struct rank_set one = {0};
    rank_set_add(&one, title);
    add_ranks(waiters, site, &one);
}

void waiters_merge(struct waiters *waiters, const struct waiters *other) {
    for (size_t index = 0; index < ARRAY_LENGTH(other->at); index++)
        add_ranks(waiters, call_site_defuse(&other->at[index].site), &other->at[index].ranks);
}

struct site_text waiters_site_of(const struct waiters *waiters, uint32_t title) {
    for (size_t index = 0; index < ARRAY_LENGTH(waiters->at); index++)
        if (rank_set_has(&waiters->at[index].ranks, title))
            return call_site_defuse(&waiters->at[index].site);
    return (struct site_text){0};
}

void waiters_describe(const struct waiters *waiters, struct text *text) {
    for (size_t index = 0; index < ARRAY_LENGTH(waiters->at); index++) {
        uint32_t count = rank_set_count(&waiters->at[index].ranks);
        if (!count)
            continue;
        text_append(text, "%s", index ? ", " : "; ");
        rank_set_describe(&waiters->at[index].ranks, text);
        text_append(text, " wait%s", count == 1 ? "s" : "");
        call_site_append(waiters->at[index].site, text);
    }
}

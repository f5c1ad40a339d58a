#include "daemon/monitor/round_log.h"

#include <stdlib.h>

#include "daemon/monitor/json.h"

enum { FIRST_CAPACITY = 64, MOST_ENTRIES = 8192, NAMES_SEARCHED = 2 * MAX_CONTRIBUTORS };

struct round_log_entry {
    json_t *names[2]; /* the accumulator's, and the member's or NULL; shared with other entries */
    struct round_facts facts;
};

static size_t count_kept(const struct round_log *log) {
    return MIN(log->count, log->capacity);
}

static struct round_log_entry *entry_before(const struct round_log *log, size_t age) {
    return &log->entries[(log->count - age) % log->capacity];
}

static json_t *share_name(const struct round_log *log, size_t which, const char *name) {
    char inert[4 * NAME_BYTES];
    text_defuse(inert, name, sizeof inert);
    for (size_t age = 1; age <= MIN(count_kept(log), NAMES_SEARCHED); age++) {
        json_t *known = entry_before(log, age)->names[which];
        if (known && strcmp(json_string_value(known), inert) == 0)
            return json_incref(known);
    }
    return json_string(inert);
}

static void release(struct round_log_entry *entry) {
    json_decref(entry->names[0]);
    json_decref(entry->names[1]);
}

void round_log_add(struct round_log *log, const struct round_event *event) {
    if (log->count == log->capacity && log->capacity < MOST_ENTRIES) {
        size_t capacity = MAX(2 * log->capacity, FIRST_CAPACITY);
        struct round_log_entry *entries = realloc(log->entries, capacity * sizeof *entries);
        if (!entries)
            return;
        *log = (struct round_log){entries, capacity, log->count};
    }
    const struct round_log_entry entry = {
        {share_name(log, 0, event->accumulator),
         event->member ? share_name(log, 1, event->member) : NULL},
        event->facts};
    if (log->count >= log->capacity)
        release(entry_before(log, 0));
    *entry_before(log, 0) = entry;
    log->count++;
}

void round_log_deinit(struct round_log *log) {
    for (size_t age = 1; age <= count_kept(log); age++)
        release(entry_before(log, age));
    free(log->entries);
}

size_t round_log_bytes(const struct round_log *log) {
    return log->capacity * sizeof *log->entries;
}

json_t *round_log_list(const struct round_log *log, const struct timebase *timebase) {
    static const char *const kinds[] = {"round", "answer", "hand-over", "stage"};
    json_t *events = json_array();
    for (size_t age = count_kept(log); age; age--) {
        const struct round_log_entry *entry = entry_before(log, age);
        const struct round_facts *facts = &entry->facts;
        json_array_append_new(events,
                              json_pack("{s:s, s:O?, s:O?, s:s, s:o, s:o, s:b, s:o, s:o, s:o}",
                                        "kind", kinds[facts->kind], "accumulator", entry->names[0],
                                        "member", entry->names[1], "words", facts->words, "round",
                                        json_of_count(facts->round), "amount",
                                        json_of_count(facts->amount), "is_void", facts->is_void,
                                        "began_ns", json_of_instant(timebase, facts->began_ns),
                                        "closed_ns", json_of_instant(timebase, facts->closed_ns),
                                        "ended_ns", json_of_instant(timebase, facts->ended_ns)));
    }
    return events;
}

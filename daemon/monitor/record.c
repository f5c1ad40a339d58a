#include "daemon/monitor/record.h"

#include <stdlib.h>

#include "base/site_cache.h"
#include "collective/call_sites.h"
#include "daemon/monitor/json.h"

/* These bound a record's memory, and the time that the loop takes to write it out. An operation
 * costs about as much as the calls of so many ranks. */
enum { MOST_CALLS = 1 << 20, CALLS_PER_OPERATION = 32, MOST_SITES = 2048 };

struct copy {
    struct record *record;
    size_t room[MAX_CHANNELS]; /* for operations */
    bool is_deep;
    json_t *numbers;         /* of the record's sites, by their texts */
    struct site_cache known; /* one more than those, by channel, rank and the rank's own number */
};

static void set_fault(struct record *record, int status, const char *text) {
    record->fault = (struct fault){status, record->until_ns};
    text_copy(record->fault.text, text, sizeof record->fault.text);
}

static uint32_t add_site(struct copy *copy, const char *text) {
    json_t *sites = copy->record->sites;
    uint32_t number = (uint32_t)json_integer_value(json_object_get(copy->numbers, text));
    if (number || !*text || json_array_size(sites) == MOST_SITES ||
        json_array_append_new(sites, json_of_text(text)) < 0)
        return number;
    copy->record->bytes += (size_t)4 * SITE_BYTES;
    json_object_set_new_nocheck(copy->numbers, text, json_of_count(json_array_size(sites)));
    return (uint32_t)json_array_size(sites);
}

static void copy_sites(struct copy *copy, const struct recorder *recorder, uint16_t *numbers) {
    const struct channel_map *map = &recorder->channel->map;
    for (uint32_t local_rank = 0; local_rank < copy->record->local_ranks; local_rank++) {
        uint32_t site = recorder->sites[local_rank];
        uint64_t key = (uint64_t)map->index << 32 | local_rank << 16 | site;
        uint32_t known = site_cache_find(&copy->known, key);
        if (!known) {
            known = 1 + add_site(copy, call_site_text(map, local_rank, site).chars);
            site_cache_add(&copy->known, key, known);
        }
        numbers[local_rank] = (uint16_t)(known - 1);
    }
}

static void move_operations(struct record *record, size_t to, size_t from, size_t count) {
    size_t ranks = record->local_ranks;
    memmove(&record->operations[to], &record->operations[from], count * sizeof *record->operations);
    memmove(record_arrivals(record, to), record_arrivals(record, from),
            count * ranks * sizeof(uint64_t));
    memmove(record->site_numbers + to * ranks, record->site_numbers + from * ranks,
            count * ranks * sizeof(uint16_t));
}

/* From the newest back, since the ranks overwrite the oldest. */
static void copy_channel(struct recorder *recorder, void *context) {
    struct copy *copy = context;
    struct record *record = copy->record;
    size_t first = record->operation_count;
    size_t room = copy->room[recorder->channel->map.index];
    size_t start = first + room;
    struct recorded_operation newest;
    uint64_t end = recorder->retired;
    while (end - recorder->retired < RING_ENTRIES && recorder_read(recorder, end, &newest, NULL))
        end++;
    bool is_in_ring = true;
    for (uint64_t sequence = end; start > first && sequence-- != FIRST_SEQUENCE; start--) {
        struct recorded_operation *recorded = &record->operations[start - 1];
        uint64_t *arrivals_ns = record_arrivals(record, start - 1);
        is_in_ring = is_in_ring && recorder_read(recorder, sequence, recorded, arrivals_ns);
        if (!is_in_ring &&
            !(copy->is_deep && recorder_read_past(recorder, sequence, recorded, arrivals_ns)))
            break;
        copy_sites(copy, recorder, record->site_numbers + (start - 1) * record->local_ranks);
        /* A mismatch fails no group, but if nothing came after it, it is what ended this one. */
        if (is_in_ring && sequence + 1 == end && recorded->is_mismatch && record->has_ended) {
            struct text text = {0};
            recorder_explain_mismatch(recorder, &text);
            set_fault(record, GRADBUS_EMISMATCH, text.chars);
        }
    }
    move_operations(record, first, start, first + room - start);
    record->operation_count += first + room - start;
}

static bool has_unfinished(const struct record *record) {
    for (size_t index = 0; index < record->operation_count; index++)
        if (!record->operations[index].ended_ns)
            return true;
    return false;
}

/* Every group ends with a departure. A pair's is its parent's too, and may leave a receive open. */
static void judge_end(struct record *record, const struct group *group, json_t *last_stall) {
    struct failure failure;
    group_page_read_failure(&group->group_page, &failure);
    bool is_departure = failure.status == GRADBUS_EPEER_LOST;
    bool is_orderly = strstr(failure.text, ") " FATE_LEFT) && !has_unfinished(record);
    if (is_departure && record->fault.status)
        return;
    set_fault(record, is_departure && (is_orderly || record->pair.is_one) ? 0 : failure.status,
              failure.text);
    record->last_stall = record->fault.status ? json_incref(last_stall) : NULL;
}

/* Returns the room for all channels together. */
static size_t share_room(const struct group *group, struct copy *copy) {
    size_t past = 0;
    for (uint32_t index = 0; copy->is_deep && index < MAX_CHANNELS; index++)
        if (group->channels[index])
            past += copy->room[index] =
                MIN(recorder_count(group->channels[index]).operations, RECORDED_OPERATIONS);
    size_t most = MOST_CALLS / (group->group_page.size + CALLS_PER_OPERATION);
    size_t total = 0;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        if (group->channels[index])
            total += copy->room[index] =
                RING_ENTRIES + (past > most ? copy->room[index] * most / past : copy->room[index]);
    return total;
}

static struct record *record_new(const struct group *group, size_t capacity) {
    size_t local_ranks = group->group_page.size;
    size_t bytes = sizeof(struct record) +
                   capacity * (sizeof(struct recorded_operation) +
                               local_ranks * (sizeof(uint64_t) + sizeof(uint16_t))) +
                   local_ranks * sizeof(struct record_rank);
    struct record *record = malloc(bytes);
    if (!record)
        return NULL;
    *record = (struct record){
        .bytes = bytes, .local_ranks = group->group_page.size, .operations = (void *)(record + 1)};
    record->sites = json_array();
    record->uses_gpu = group->uses_gpu;
    record->gpu_engine = group->group_page.shared->gpu_engine;
    record->gpu_engine_reason = group->group_page.shared->gpu_engine_reason;
    record->arrivals_ns = (void *)(record->operations + capacity);
    record->ranks = (void *)record_arrivals(record, capacity);
    record->site_numbers = (void *)(record->ranks + local_ranks);
    return record;
}

struct record *record_take(struct group *group, json_t *last_stall, bool is_deep) {
    struct copy copy = {.is_deep = is_deep};
    struct record *record = copy.record = record_new(group, share_room(group, &copy));
    if (!record)
        return NULL;
    const struct timebase timebase = timebase_now();
    record->serial = group->serial;
    text_copy(record->name, group->group_page.name, sizeof record->name);
    record->pair = group->group_page.pair;
    record->size = group->size;
    record->nodes = group->placement ? group->placement->nodes : 1;
    record->has_ended = group_has_failed(group);
    record->until_ns = record->has_ended ? group->failed_ns : timebase.now_ns;
    record->throughput = group->counted;
    for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++)
        record->ranks[local_rank] = (struct record_rank){
            group_page_title(&group->group_page, group->members[local_rank].rank),
            group->members[local_rank].process};
    copy.numbers = json_object();
    recorder_visit(group, &timebase, copy_channel, &copy);
    json_decref(copy.numbers);
    if (record->has_ended)
        judge_end(record, group, last_stall);
    return record;
}

void record_free(struct record *record) {
    json_decref(record->last_stall);
    json_decref(record->sites);
    free(record);
}

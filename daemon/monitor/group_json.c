#include "daemon/monitor/group_json.h"

#include "base/cleanup.h"
#include "daemon/monitor/json.h"

enum { LAST_OPERATIONS = 4 };

/* Time for which this node's ranks had called an operation that another had not. */
struct waiting {
    uint64_t total_ns, elsewhere_ns;
    uint64_t from_ns;
    uint64_t caused_ns[MAX_RANKS]; /* by local rank */
};

/* The last to arrive is charged with all of it, or those who never have. Operations that are queued
 * together wait together, so only the time after `since_ns` counts. Returns when the waiting ended.
 */
static uint64_t add_waiting(const struct record *record, size_t index, uint64_t since_ns,
                            struct waiting *waiting) {
    const struct recorded_operation *recorded = &record->operations[index];
    const uint64_t *arrivals_ns = record_arrivals(record, index);
    uint32_t absent = record->local_ranks - recorded->arrivals;
    uint64_t complete_ns = MAX(absent ? record->until_ns : recorded->last_ns, since_ns);
    uint64_t waited_ns = 0;
    uint32_t last = 0;
    for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++) {
        if (arrivals_ns[local_rank])
            waited_ns += complete_ns - MIN(complete_ns, MAX(arrivals_ns[local_rank], since_ns));
        last = arrivals_ns[local_rank] > arrivals_ns[last] ? local_rank : last;
    }
    for (uint32_t local_rank = 0; absent && local_rank < record->local_ranks; local_rank++)
        waiting->caused_ns[local_rank] += arrivals_ns[local_rank] ? 0 : waited_ns / absent;
    waiting->caused_ns[last] += absent ? 0 : waited_ns;
    uint64_t agreed_ns =
        MAX(recorded->agreed_ns ? recorded->agreed_ns : record->until_ns, complete_ns);
    uint64_t elsewhere_ns = record->nodes > 1 ? (agreed_ns - complete_ns) * record->local_ranks : 0;
    waiting->elsewhere_ns += elsewhere_ns;
    waiting->total_ns += waited_ns + elsewhere_ns;

    return MAX(agreed_ns, recorded->ended_ns);
}

static bool starts_channel(const struct record *record, size_t index) {
    return !index || record->operations[index - 1].channel != record->operations[index].channel;
}

/* The figures cover only as many of a channel's operations as its ring has entries. */
static bool is_recent(const struct record *record, size_t index) {
    return index + RING_ENTRIES >= record->operation_count ||
           record->operations[index + RING_ENTRIES].channel != record->operations[index].channel;
}

static bool starts_recent(const struct record *record, size_t index) {
    return is_recent(record, index) &&
           (starts_channel(record, index) || !is_recent(record, index - 1));
}

/* From when on the record has every channel's operations. */
static uint64_t complete_from_ns(const struct record *record) {
    uint64_t first_ns = record->until_ns;
    uint64_t cut_ns = 0;
    for (size_t index = 0; index < record->operation_count; index++) {
        const struct recorded_operation *recorded = &record->operations[index];
        first_ns = MIN(first_ns, recorded->first_ns);
        if (starts_recent(record, index) && recorded->sequence != FIRST_SEQUENCE)
            cut_ns = MAX(cut_ns, recorded->first_ns);
    }
    return MIN(MAX(first_ns, cut_ns), record->until_ns);
}

static void measure_waiting(const struct record *record, struct waiting *waiting) {
    *waiting = (struct waiting){.from_ns = complete_from_ns(record)};
    uint64_t since_ns = 0;
    for (size_t index = 0; index < record->operation_count; index++)
        if (is_recent(record, index))
            since_ns = add_waiting(
                record, index, starts_recent(record, index) ? waiting->from_ns : since_ns, waiting);
}

static json_t *json_of_share(uint64_t part, uint64_t whole) {
    return json_real(whole ? (double)MIN(part, whole) / (double)whole : 0);
}

static json_t *list_ranks(const struct record *record, const struct waiting *waiting,
                          const char *node) {
    json_t *ranks = json_array();
    for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++) {
        json_t *rank = json_of_process(&record->ranks[local_rank].process, node);
        json_object_set_new(rank, "rank", json_integer(record->ranks[local_rank].title));
        json_array_append_new(
            ranks, json_with(rank, "blame_share",
                             json_of_share(waiting->caused_ns[local_rank], waiting->total_ns)));
    }
    return ranks;
}

static int compare_times(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static json_t *measure_latency(const struct record *record) {
    uint64_t times_ns[MAX_CHANNELS * RING_ENTRIES];
    size_t count = 0;
    for (const struct recorded_operation *recorded = record->operations;
         recorded < record->operations + record->operation_count; recorded++)
        if (recorded->ended_ns && is_recent(record, (size_t)(recorded - record->operations)))
            times_ns[count++] = recorded->ended_ns - recorded->first_ns;
    if (!count)
        return json_null();
    qsort(times_ns, count, sizeof *times_ns, compare_times);
    return json_pack("{s:o, s:o, s:o}", "p50", json_of_seconds(times_ns[count / 2]), "p90",
                     json_of_seconds(times_ns[count * 9 / 10]), "p99",
                     json_of_seconds(times_ns[count * 99 / 100]));
}

/* That of the first rank that has one, or NULL. */
static json_t *first_site(const struct record *record, size_t index) {
    json_t *site = NULL;
    for (uint32_t local_rank = 0; !site && local_rank < record->local_ranks; local_rank++)
        site = record_site(record, index, local_rank);
    return site;
}

/* Each local rank's site, or NULL if all that have called it have the same. */
static json_t *list_sites(const struct record *record, size_t index) {
    const json_t *first = first_site(record, index);
    bool do_differ = false;
    for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++)
        do_differ |= record_arrivals(record, index)[local_rank] &&
                     record_site(record, index, local_rank) != first;
    json_t *sites = do_differ ? json_array() : NULL;
    for (uint32_t local_rank = 0; sites && local_rank < record->local_ranks; local_rank++) {
        json_t *site = record_site(record, index, local_rank);
        json_array_append(sites, site ? site : json_null());
    }
    return sites;
}

static json_t *describe_call(const struct record *record, size_t index) {
    const struct recorded_operation *recorded = &record->operations[index];
    const struct descriptor *call = &recorded->call;
    bool has_data = call->count && call->kind != KIND_BARRIER;
    return json_pack("{s:s, s:i, s:o, s:o, s:s?, s:o, s:b, s:s, s:O?}", "operation",
                     kind_name(call->kind), "channel",
                     recorded->channel / (record->pair.is_one ? 2 : 1), "number",
                     json_of_count(sequence_number(recorded->sequence)), "count",
                     json_of_count(has_data ? call->count : 0), "type",
                     has_data ? dtype_names[call->dtype] : NULL, "bytes",
                     json_of_count(has_data ? call->count * dtype_size(call->dtype) : 0),
                     "is_on_gpu", (call->tag & TAG_GPU) != 0, "outcome",
                     recorded->is_mismatch ? "mismatch"
                     : recorded->ended_ns  ? "done"
                                           : "unfinished",
                     "site", first_site(record, index));
}

static json_t *summarise(const struct record *record, size_t index,
                         const struct timebase *timebase) {
    const struct recorded_operation *recorded = &record->operations[index];
    json_t *missing = json_array();
    for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++)
        if (!record_arrivals(record, index)[local_rank])
            json_array_append_new(missing, json_integer(record->ranks[local_rank].title));
    json_t *operation = json_with(describe_call(record, index), "missing", missing);
    json_object_set_new(operation, "started", json_of_time(timebase, recorded->first_ns));
    return json_with(operation, "ended", json_of_time(timebase, recorded->ended_ns));
}

/* Of those that are queued on a channel, only the first says anything. */
static bool is_worth_listing(const struct record *record, size_t index) {
    return starts_channel(record, index) || record->operations[index - 1].ended_ns;
}

static bool is_later(const struct recorded_operation *a, const struct recorded_operation *b) {
    return a->first_ns != b->first_ns ? a->first_ns > b->first_ns : a > b;
}

static json_t *list_last(const struct record *record, const struct timebase *timebase) {
    json_t *operations = json_array();
    const struct recorded_operation *bound = NULL;
    for (int count = 0; count < LAST_OPERATIONS; count++) {
        const struct recorded_operation *latest = NULL;
        for (size_t index = 0; index < record->operation_count; index++) {
            const struct recorded_operation *recorded = &record->operations[index];
            if (is_worth_listing(record, index) && (!bound || is_later(bound, recorded)) &&
                (!latest || is_later(recorded, latest)))
                latest = recorded;
        }
        if (!latest)
            break;
        json_array_insert_new(operations, 0,
                              summarise(record, (size_t)(latest - record->operations), timebase));
        bound = latest;
    }
    return operations;
}

static json_t *list_all(const struct record *record, const struct timebase *timebase) {
    json_t *operations = json_array();
    for (size_t index = 0; index < record->operation_count; index++) {
        const struct recorded_operation *recorded = &record->operations[index];
        json_t *arrivals = json_array();
        for (uint32_t local_rank = 0; local_rank < record->local_ranks; local_rank++)
            json_array_append_new(
                arrivals, json_of_instant(timebase, record_arrivals(record, index)[local_rank]));
        json_array_append_new(
            operations,
            json_pack("{s:o, s:i, s:o, s:o, s:o, s:o, s:o*}", "call", describe_call(record, index),
                      "lane", recorded->channel, "arrivals_ns", arrivals, "agreed_ns",
                      json_of_instant(timebase, recorded->agreed_ns), "ended_ns",
                      json_of_instant(timebase, recorded->ended_ns), "work_ns",
                      json_of_count(recorded->work_ns), "sites", list_sites(record, index)));
    }
    return json_pack("{s:o, s:o}", "until_ns", json_of_instant(timebase, record->until_ns),
                     "operations", operations);
}

static json_t *describe_gpu_engine(const struct record *record) {
    return record->uses_gpu
               ? json_pack("{s:s, s:s}", "name", gpu_engine_name(record->gpu_engine), "reason",
                           record->pair.is_one ? "transfers always use it"
                                               : gpu_engine_reason_text(record->gpu_engine_reason))
               : json_null();
}

json_t *group_json_of_fault(const struct fault *fault, json_t *stall,
                            const struct report_context *context) {
    if (!fault->status)
        return json_null();
    return json_pack("{s:s, s:o, s:o, s:O?}", "status", error_status_name(fault->status), "text",
                     json_of_text(fault->text), "time",
                     json_of_time(&context->timebase, fault->at_ns), "stall", stall);
}

json_t *group_json_of_group(const struct record *record, const struct report_context *context) {
    struct waiting waiting;
    measure_waiting(record, &waiting);
    const struct pair *pair = &record->pair;
    json_t *group = json_pack(
        "{s:o, s:o, s:i, s:i, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "id",
        json_of_count(record->serial), "name", json_of_text(record->name), "size", record->size,
        "nodes", record->nodes, "pair",
        pair->is_one ? json_pack("[i, i]", pair->ranks[0], pair->ranks[1]) : json_null(),
        "end_reason", json_of_text(record->has_ended ? record->fault.text : NULL), "failure",
        group_json_of_fault(&record->fault, record->last_stall, context), "operations",
        json_of_count(record->throughput.operations), "bytes",
        json_of_count(record->throughput.bytes), "latency_s", measure_latency(record),
        "waiting_share",
        json_of_share(waiting.total_ns, (record->until_ns - waiting.from_ns) * record->local_ranks),
        "other_nodes_blame_share", json_of_share(waiting.elsewhere_ns, waiting.total_ns), "ranks",
        list_ranks(record, &waiting, context->node), "last_operations",
        list_last(record, &context->timebase));
    group = json_with(group, "gpu_engine", describe_gpu_engine(record));
    group = json_with(group, "straggler", json_null());
    return context->wants_records ? json_with(group, "record", list_all(record, &context->timebase))
                                  : group;
}

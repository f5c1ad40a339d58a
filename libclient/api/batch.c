/* A batch records calls, and then starts them all before it waits for any. */
#include "libclient/api/collectives.h"
#include "libclient/gpu/gpu.h"

struct entry {
    gradbus_group *group;
    struct arguments arguments;
    gradbus_call call;
    uint64_t weight;
    size_t index;
    gradbus_request *request;
    bool is_spent, is_on_stream;

    struct entry *half; /* of a rank's transfer to itself: the other, if there is one */
    /* Calls that run in no order with this one: an earlier one that shares bytes with it, and a
     * later one that writes to the input of this send. */
    const struct entry *conflict, *overwriter;
    bool reads_an_output; /* of an earlier call */
    void *input_copy;
};

/* The bytes that one call reads, or those that it writes. */
struct access {
    struct range range;
    struct entry *entry;
    bool writes;
};

struct gradbus_batch {
    struct entry *entries;
    size_t count, capacity;
    struct access *accesses; /* two for each entry of the capacity */
    int status;              /* the failure that a run returns */
    bool has_group_failed;   /* and whether that is a group's */
    struct error_copy reason;
};

int gradbus_batch_new(gradbus_batch **batch) {
    if (!batch)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the batch");
    *batch = calloc(1, sizeof **batch);
    return *batch ? 0 : ERROR_NO_MEMORY();
}

static void empty(gradbus_batch *batch) {
    while (batch->count) {
        gradbus_group *group = batch->entries[--batch->count].group;
        free(batch->entries[batch->count].input_copy);
        if (!group->client->is_inherited)
            group_unref(group);
    }
}

void gradbus_batch_free(gradbus_batch *batch) {
    if (!batch)
        return;
    empty(batch);
    free(batch->entries);
    free(batch->accesses);
    free(batch);
}

static int grow(gradbus_batch *batch) {
    size_t capacity = 2 * batch->count + 8;
    struct entry *entries = reallocarray(batch->entries, capacity, sizeof *entries);
    batch->entries = entries ? entries : batch->entries;
    struct access *accesses = reallocarray(batch->accesses, 2 * capacity, sizeof *accesses);
    batch->accesses = accesses ? accesses : batch->accesses;
    if (!entries || !accesses)
        return ERROR_NO_MEMORY();
    batch->capacity = capacity;
    return 0;
}

int batch_add(gradbus_group *group, const struct arguments *arguments, const gradbus_call *call) {
    gradbus_batch *batch = call->batch;
    int status = group_check_channel(group, call->channel);
    if (status < 0)
        return status;
    if (call->request)
        return ERROR(GRADBUS_EINVAL, "a call in a batch gives no request");
    status = batch->count == batch->capacity ? grow(batch) : 0;
    if (status < 0)
        return group_fail_here(group, status);
    struct entry *entry = &batch->entries[batch->count];
    *entry = (struct entry){group, *arguments, *call, .index = batch->count++};
    entry->call.size = sizeof entry->call;
    entry->call.batch = NULL;
    if (call->weight)
        memcpy(&entry->weight, call->weight, dtype_size(arguments->dtype));
    group_ref(group);
    return 0;
}

/* A group's failure has released its streams, so the program must hear of that above all. */
static void note(gradbus_batch *batch, const struct entry *entry, int status) {
    if (status == 0 || batch->has_group_failed)
        return;
    const struct group_page *group_page = &entry->group->group_page;
    batch->has_group_failed = status != GRADBUS_EINVAL && (group_page_has_failed(group_page) ||
                                                           group_page_gpu_has_failed(group_page));
    if (batch->has_group_failed || !batch->status) {
        batch->status = status;
        batch->reason = error_save();
    }
}

static uint64_t place_of(const struct entry *entry) {
    if (entry->arguments.kind != KIND_TRANSFER)
        return 0;
    const uint32_t *ranks = entry->group->group_page.pair.ranks;
    int root = entry->arguments.root;
    return 1 + (uint64_t)ranks[root] * MAX_RANKS + ranks[!root];
}

/* Streams that share a hardware queue run in the order of the calls, so all ranks start their
 * transfers in one order: by sender, and then by receiver. */
static int compare(const void *left, const void *right) {
    const struct entry *a = left;
    const struct entry *b = right;
    if (place_of(a) != place_of(b))
        return place_of(a) < place_of(b) ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

static bool is_half(const struct entry *entry) {
    return entry->arguments.kind == KIND_TRANSFER && entry->group->size == 1;
}

static void find_other_half(struct entry *entry, const struct entry *end) {
    for (struct entry *other = entry + 1; other < end && !entry->half; other++) {
        if (other->half || other->group != entry->group ||
            other->arguments.root == entry->arguments.root ||
            other->call.channel != entry->call.channel)
            continue;
        entry->half = other;
        other->half = entry;
        other->is_spent = true;
    }
}

/* A rank's send to itself and its receive become one broadcast. */
static int join_halves(struct entry *entry) {
    struct arguments *own = &entry->arguments;
    const struct entry *other = entry->half;
    if (!other)
        return ERROR(GRADBUS_EINVAL, "a rank's %s itself has no counterpart in the batch",
                     own->root ? "receive from" : "send to");
    const struct arguments *half = &other->arguments;
    if (half->count != own->count || half->dtype != own->dtype)
        return ERROR(GRADBUS_EMISMATCH, "a rank's send to itself and its receive differ in "
                                        "their count or type");
    if (other->call.flags != entry->call.flags || other->call.stream != entry->call.stream)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "a rank's send to itself and its receive must be on one stream");
    *own = (struct arguments){KIND_BROADCAST, (own->root ? half : own)->send,
                              (own->root ? own : half)->recv, own->count, own->dtype};
    return 0;
}

static const struct entry *starter_of(const struct entry *entry) {
    return entry->is_spent ? entry->half : entry;
}

/* A group, or a pair, keeps calls that share bytes in the order in which they start. */
static bool run_in_order(const struct entry *earlier, const struct entry *later) {
    return earlier->group == later->group && starter_of(earlier) <= starter_of(later);
}

static bool is_host_send(const struct entry *entry) {
    const void *input = entry->arguments.send;
    return entry->arguments.kind == KIND_TRANSFER && input && !entry->call.flags &&
           !(entry->group->client->has_driver && gpu_owns(input));
}

static void note_overlap(const struct access *earlier, const struct access *later) {
    later->entry->reads_an_output |= !later->writes;
    if (run_in_order(earlier->entry, later->entry))
        return;
    if (!earlier->writes && is_host_send(earlier->entry))
        earlier->entry->overwriter = later->entry;
    else
        later->entry->conflict = earlier->entry;
}

static int compare_starts(const void *left, const void *right) {
    const struct access *a = left;
    const struct access *b = right;
    return (a->range.start > b->range.start) - (a->range.start < b->range.start);
}

static size_t list_accesses(gradbus_batch *batch) {
    size_t count = 0;
    for (struct entry *entry = batch->entries; entry < batch->entries + batch->count; entry++) {
        struct footprint footprint = collective_footprint(entry->group, &entry->arguments);
        if (footprint.read.start && footprint.read.length)
            batch->accesses[count++] = (struct access){footprint.read, entry, false};
        if (footprint.written.start && footprint.written.length)
            batch->accesses[count++] = (struct access){footprint.written, entry, true};
    }
    qsort(batch->accesses, count, sizeof *batch->accesses, compare_starts);
    return count;
}

static void find_overlaps(gradbus_batch *batch) {
    const struct access *end = batch->accesses + list_accesses(batch);
    for (const struct access *a = batch->accesses; a < end; a++) {
        for (const struct access *b = a + 1; b < end && range_holds(&a->range, b->range.start, 1);
             b++) {
            bool is_a_first = a->entry->index < b->entry->index;
            if (a->entry != b->entry && (a->writes || b->writes))
                note_overlap(is_a_first ? a : b, is_a_first ? b : a);
        }
    }
}

/* The send cannot go first, since its receiver may be waiting for the later call. */
static int copy_input(struct entry *entry) {
    struct arguments *arguments = &entry->arguments;
    size_t bytes = arguments->count * dtype_size(arguments->dtype);
    if (entry->reads_an_output) {
        entry->conflict = entry->overwriter;
        return 0;
    }
    /* A range that is bad has the call refused. */
    struct buffers *buffers = &entry->group->client->buffers;
    if (!bytes || (buffers_touch_arena(buffers, arguments->send, bytes) &&
                   buffers_check(buffers, arguments->send, bytes) < 0))
        return 0;
    entry->input_copy = malloc(bytes);
    if (!entry->input_copy)
        return group_fail_here(entry->group, ERROR_NO_MEMORY());
    arguments->send = memcpy(entry->input_copy, arguments->send, bytes);
    return 0;
}

/* Afterwards each call has the result that the order of the calls gives it, or a conflict. */
static void resolve_overlaps(gradbus_batch *batch) {
    const struct entry *end = batch->entries + batch->count;
    bool is_ordered = true;
    for (struct entry *entry = batch->entries; entry < end; entry++) {
        if (is_half(entry))
            find_other_half(entry, end);
        is_ordered &=
            entry->group == batch->entries->group && entry->arguments.kind != KIND_TRANSFER;
    }
    if (is_ordered)
        return;
    find_overlaps(batch);
    for (struct entry *entry = batch->entries; entry < end; entry++)
        if (entry->overwriter)
            note(batch, entry, copy_input(entry));
}

static int refuse_overlap(const struct entry *entry) {
    error_format("call %zu of the batch shares bytes with call %zu, and they run in no order; use "
                 "separate buffers or separate batches",
                 entry->index + 1, entry->conflict->index + 1);
    return is_half(entry) ? GRADBUS_EINVAL
                          : collective_refuse(entry->group, entry->arguments.kind, REFUSAL_BATCH,
                                              &entry->call, GRADBUS_EINVAL);
}

/* Calls on one channel go in order anyway, and are quicker made one by one. */
static bool has_one_channel(const gradbus_batch *batch) {
    const struct entry *first = batch->entries;
    for (const struct entry *entry = first; entry < first + batch->count; entry++)
        if (entry->group != first->group || entry->call.channel != first->call.channel)
            return false;
    return true;
}

static int start(struct entry *entry, bool is_serial) {
    if (entry->conflict || (entry->half && entry->half->conflict))
        return refuse_overlap(entry->conflict ? entry : entry->half);
    int status = is_half(entry) ? join_halves(entry) : 0;
    if (status < 0)
        return status;
    gradbus_call call = entry->call;
    call.weight = call.weight ? &entry->weight : NULL;
    if (is_serial)
        return collective_call(entry->group, &entry->arguments, &call);
    call.request = call.flags ? NULL : &entry->request;
    call.flags |= call.flags ? GRADBUS_CALL_CHANNEL_STREAM : 0;
    status = collective_call(entry->group, &entry->arguments, &call);
    entry->is_on_stream = status == 0 && entry->call.flags == GRADBUS_CALL_STREAM;
    return status;
}

/* A channel goes in order, so of several calls in a row a stream need wait only for the last. */
static bool is_covered(const struct entry *entry, const struct entry *end) {
    const struct entry *next = entry + 1;
    return next < end && next->is_on_stream && next->group == entry->group &&
           next->call.channel == entry->call.channel && next->call.stream == entry->call.stream;
}

int gradbus_batch_run(gradbus_batch *batch) {
    SITE_SCOPE();
    if (!batch)
        return ERROR(GRADBUS_EINVAL, "the batch is null");
    if (!batch->count)
        return 0;
    batch->status = 0;
    batch->has_group_failed = false;
    bool is_serial = has_one_channel(batch);
    qsort(batch->entries, batch->count, sizeof *batch->entries, compare);
    resolve_overlaps(batch);
    const struct entry *end = batch->entries + batch->count;
    for (struct entry *entry = batch->entries; entry < end; entry++)
        if (!entry->is_spent)
            note(batch, entry, start(entry, is_serial));
    for (const struct entry *entry = batch->entries; entry < end; entry++)
        if (entry->is_on_stream && !is_covered(entry, end))
            note(batch, entry,
                 gpu_await_latest(group_open_channel(entry->group, entry->call.channel),
                                  entry->call.stream));
    for (const struct entry *entry = batch->entries; entry < end; entry++)
        if (entry->request)
            note(batch, entry, gradbus_wait(entry->request));
    empty(batch);
    if (batch->status < 0)
        error_restore(&batch->reason);
    return batch->status;
}

/* Gives a model's state to a new member, and takes it. A snapshot of the state holds the number of
 * parts, their sizes, and the parts, with each of these at a multiple of a cache line. */
#include <inttypes.h>
#include <string.h>

#include "base/cleanup.h"
#include "libclient/core/sites.h"
#include "libclient/elastic/accumulator.h"
#include "libclient/gpu/gpu.h"

enum { MOST_PARTS = 1 << 20 };

#define CLEANUP_SEGMENT __attribute__((cleanup(segment_deinit)))

static uint64_t padded(uint64_t bytes) {
    return round_up(bytes, CACHE_LINE_BYTES);
}

static uint64_t header_bytes(size_t count) {
    return padded((1 + count) * sizeof(uint64_t));
}

static int begin(const gradbus_accumulator *accumulator, const gradbus_part *parts, size_t count,
                 const gradbus_call *given, gradbus_call *call) {
    int status = accumulator_begin(accumulator, given, call);
    if (status == 0 && (count > MOST_PARTS || (count && !parts)))
        return ERROR(GRADBUS_EINVAL, "a state is an array of at most %d parts", MOST_PARTS);
    for (size_t index = 0; index < count && status == 0; index++)
        if (!parts[index].data && parts[index].bytes && parts[index].bytes != GRADBUS_ANY_SIZE)
            return ERROR(GRADBUS_EINVAL, "part %zu of the state is null", index);
    return status;
}

static int measure(const gradbus_part *parts, size_t count, uint64_t *bytes) {
    *bytes = header_bytes(count);
    for (size_t index = 0; index < count; index++) {
        *bytes += padded(MIN(parts[index].bytes, MAX_BUFFER_BYTES));
        if (*bytes > MAX_BUFFER_BYTES)
            return ERROR(GRADBUS_EINVAL, "with part %zu the state is larger than any buffer",
                         index);
    }
    return 0;
}

/* `own` is whichever of `to` and `from` is the caller's memory. */
static int copy(void *to, const void *from, size_t bytes, const void *own,
                const gradbus_call *call) {
    if (bytes && gpu_load_driver() && gpu_owns(own))
        return gpu_copy(to, from, bytes, own, call->stream);
    if (bytes)
        memcpy(to, from, bytes);
    return 0;
}

static int map(gradbus_accumulator *accumulator, uint64_t id, struct segment *segment) {
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = accumulator_send(
        accumulator, standing_make_request(&accumulator->standing, VERB_MAP, id, false), &fds);
    return status != 0 ? status
                       : segment_attach(segment, fds.fds[0],
                                        accumulator->last_reply->reply.head.gpu_buffer.share.bytes);
}

static int pack(char *snapshot, const gradbus_part *parts, size_t count, const gradbus_call *call) {
    uint64_t *header = (uint64_t *)snapshot;
    char *to = snapshot + header_bytes(count);
    int status = 0;
    *header = count;
    for (size_t index = 0; index < count && status == 0; to += padded(parts[index++].bytes)) {
        header[1 + index] = parts[index].bytes;
        status = copy(to, parts[index].data, parts[index].bytes, parts[index].data, call);
    }
    return status;
}

/* Waits for memory for a snapshot. Returns REQUEST_UNANSWERED if the state is no longer wanted. */
static int request_snapshot(gradbus_accumulator *accumulator, uint64_t bytes,
                            uint64_t deadline_ns) {
    const struct view *view = &accumulator->standing.view;
    for (;;) {
        int status = accumulator_request(accumulator, VERB_ALLOCATE_SNAPSHOT, bytes);
        if (status != 0)
            return status;
        if (!(view->events & GRADBUS_EVENT_WANTS_STATE))
            return REQUEST_UNANSWERED;
        if (view->snapshot)
            return 0;
        status = accumulator_sleep(accumulator, deadline_ns, "memory for its state");
        if (status != 0)
            return status;
    }
}

int gradbus_accumulator_give_state(gradbus_accumulator *accumulator, const gradbus_part *parts,
                                   size_t count, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    uint64_t bytes = 0;
    int status = begin(accumulator, parts, count, given, &call);
    if (status != 0)
        return status;
    uint64_t deadline_ns = accumulator_deadline(accumulator, &call);
    CLEANUP_SEGMENT struct segment snapshot = SEGMENT_NONE;
    status = measure(parts, count, &bytes);
    if (status == 0)
        status = accumulator_check_not_reading(accumulator);
    if (status == 0)
        status = accumulator_settle(accumulator, deadline_ns);
    if (status == 0)
        status = request_snapshot(accumulator, bytes, deadline_ns);
    if (status == 0)
        status = map(accumulator, accumulator->standing.view.snapshot, &snapshot);
    if (status == 0 && snapshot.bytes != bytes)
        status = ERROR(GRADBUS_EPROTOCOL, "the daemon gave a state %zu bytes", snapshot.bytes);
    if (status == 0)
        status = pack(snapshot.base, parts, count, &call);
    if (status == 0)
        status = accumulator_request(accumulator, VERB_GIVE, 0);
    return accumulator_end(accumulator, status == GRADBUS_ELATE ? 0 : status);
}

/* Copies the parts' sizes out, since an eviction may zero the snapshot at any time. */
static int read_sizes(const struct segment *snapshot, const gradbus_part *parts, size_t count,
                      gradbus_part *found) {
    const volatile uint64_t *header = (const uint64_t *)snapshot->base;
    uint64_t bytes = header_bytes(count);
    if (snapshot->bytes < bytes || *header != count)
        return ERROR(GRADBUS_EMISMATCH,
                     "the leader's state has %" PRIu64 " parts, and this member's has %zu", *header,
                     count);
    for (size_t index = 0; index < count; index++) {
        bool is_any = parts[index].bytes == GRADBUS_ANY_SIZE;
        found[index] = (gradbus_part){is_any ? NULL : parts[index].data, header[1 + index]};
        if (!is_any && parts[index].bytes != found[index].bytes)
            return ERROR(GRADBUS_EMISMATCH,
                         "part %zu of the leader's state has %zu bytes, and this member's has %zu",
                         index, found[index].bytes, parts[index].bytes);
        bytes += padded(MIN(found[index].bytes, MAX_BUFFER_BYTES));
        if (bytes > snapshot->bytes)
            return ERROR(GRADBUS_EPROTOCOL, "the leader's state is cut short");
    }
    return 0;
}

static int allocate_unsized_parts(const gradbus_part *parts, gradbus_part *found, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (parts[index].bytes == GRADBUS_ANY_SIZE &&
            !(found[index].data = malloc(MAX(found[index].bytes, 1))))
            return ERROR_NO_MEMORY();
    return 0;
}

static int unpack(gradbus_accumulator *accumulator, const char *snapshot, const gradbus_part *found,
                  size_t count, const gradbus_call *call) {
    const char *from = snapshot + header_bytes(count);
    int status = 0;
    for (size_t index = 0; index < count && status == 0; from += padded(found[index++].bytes))
        status = copy(found[index].data, from, found[index].bytes, found[index].data, call);
    if (status == 0)
        return accumulator_finish_reading(accumulator, VERB_LOADED,
                                          accumulator->standing.view.state, &(gradbus_call){0});
    /* A member that has loaded only part of a state has no model. */
    ERROR_KEEP();
    accumulator->standing.may_be_spoiled = true;
    accumulator_finish_reading(accumulator, VERB_LOADED, 0, &(gradbus_call){0});
    return status;
}

static int load(gradbus_accumulator *accumulator, const gradbus_part *parts, gradbus_part *found,
                size_t count, const gradbus_call *call) {
    struct standing *standing = &accumulator->standing;
    CLEANUP_SEGMENT struct segment snapshot = SEGMENT_NONE;
    uint64_t id = standing->view.state;
    standing_begin_reading(standing, NULL);
    int status = map(accumulator, id, &snapshot);
    if (status == 0)
        status = read_sizes(&snapshot, parts, count, found);
    if (status == GRADBUS_EMISMATCH) {
        ERROR_KEEP();
        if (accumulator_request(accumulator, VERB_LOOK, 0) != 0 || standing->view.state != id)
            status = REQUEST_UNANSWERED;
    }
    if (status == 0)
        status = allocate_unsized_parts(parts, found, count);
    if (status == 0)
        return unpack(accumulator, snapshot.base, found, count, call);
    standing->reading = READS_NOTHING;
    return status < 0
               ? status
               : ERROR(GRADBUS_ELATE, "the state has been withdrawn; another will be offered");
}

int gradbus_accumulator_take_state(gradbus_accumulator *accumulator, gradbus_part *parts,
                                   size_t count, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = begin(accumulator, parts, count, given, &call);
    if (status != 0)
        return status;
    gradbus_part *found = calloc(count + 1, sizeof *found);
    if (!found)
        return ERROR_NO_MEMORY();
    status = accumulator_claim(accumulator, GRADBUS_EVENT_HAS_STATE, "state", &call);
    if (status == 0)
        status = load(accumulator, parts, found, count, &call);
    for (size_t index = 0; index < count; index++) {
        if (status == 0)
            parts[index] = found[index];
        else if (parts[index].bytes == GRADBUS_ANY_SIZE)
            free(found[index].data);
    }
    free(found);
    return accumulator_end(accumulator, status);
}

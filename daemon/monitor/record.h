/* A copy of a group's flight recorder, which may outlive the group. */
#pragma once

#include <jansson.h>

#include "daemon/monitor/recorder.h"

/* Its status is 0 if there is none. A group that only came to its end has none. */
struct fault {
    int status;
    uint64_t at_ns;
    char text[ERROR_TEXT_BYTES];
};

static inline bool fault_precedes(const struct fault *fault, const struct fault *other) {
    return fault->status && (!other->status || fault->at_ns < other->at_ns);
}

struct record_rank {
    uint32_t title;
    struct process process;
};

struct record {
    struct list link;
    size_t bytes; /* that it takes */
    uint64_t serial;
    char name[NAME_BYTES];
    struct pair pair;
    uint32_t size, local_ranks, nodes;
    bool has_ended, uses_gpu;
    uint8_t gpu_engine, gpu_engine_reason;
    uint64_t until_ns; /* when it was taken, or the group ended */
    struct throughput throughput;
    struct fault fault; /* its text says how the group ended, even with a status of 0 */
    json_t *last_stall; /* or NULL */

    struct record_rank *ranks;             /* by local rank */
    struct recorded_operation *operations; /* by channel, and then in order */
    uint64_t *arrivals_ns;
    uint16_t *site_numbers; /* likewise: 0, or one more than an index into `sites` */
    json_t *sites;          /* an array of texts */
    size_t operation_count;
};

/* When each local rank called that operation, or 0. */
static inline uint64_t *record_arrivals(const struct record *record, size_t index) {
    return record->arrivals_ns + index * record->local_ranks;
}

/* Where that local rank called it, or NULL. */
static inline json_t *record_site(const struct record *record, size_t index, uint32_t local_rank) {
    return json_array_get(
        record->sites, (size_t)record->site_numbers[index * record->local_ranks + local_rank] - 1);
}

/* `last_stall` is what the group was waiting for when it failed, or NULL. The throughput is as last
 * counted. Unless it is deep, it has only what is still in the rings' entries. NULL if memory is
 * short. */
struct record *record_take(struct group *group, json_t *last_stall, bool is_deep);
void record_free(struct record *record);

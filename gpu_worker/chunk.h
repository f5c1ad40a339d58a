/* A chunk is one round of a GPU operation between nodes. It has a slice, with its own scratch
 * memory, for each rail: a set of one GPU from every node. */
#pragma once

#include "collective/route.h"
#include "gpu_worker/host_relay.h"
#include "gpu_worker/nccl_communicators.h"
#include "gpu_worker/rounds.h"

/* What stays the same for a whole operation. */
struct chunk_setup {
    struct round *round; /* after round_bind */
    uint32_t options;    /* the group's join options */
    uint32_t rails;
    struct device *devices[MAX_RAILS];
};

struct chunk {
    uint64_t number; /* of the round */
    uint32_t slice_count;
    struct slice {
        struct route route;
        uint64_t offset; /* within the round */
        const struct device *device;
        char *scratch;
        uint64_t scratch_bytes;
        CUevent event;
    } slices[MAX_RAILS];
};

/* Cuts the round into slices. Returns whether they need more scratch than they have. */
bool chunk_plan(struct chunk *chunk, const struct chunk_setup *setup, uint64_t number);
/* The chunk's bytes of scratch on all GPUs: now, and after chunk_get_scratch. */
uint64_t chunk_scratch_held(const struct chunk *chunk);
uint64_t chunk_scratch_planned(const struct chunk *chunk, const struct chunk_setup *setup);
/* This may wait for all work on the GPUs. */
int chunk_get_scratch(struct chunk *chunk, const struct chunk_setup *setup);
/* No work on the chunk may be pending. */
void chunk_deinit(struct chunk *chunk);

/* Whether the round needs ROUTE_SPREAD between its exchange and its delivery. */
bool chunk_has_spread_step(const struct chunk *chunk, const struct chunk_setup *setup);
/* Enqueues a step of arithmetic for every slice. */
int chunk_enqueue(const struct chunk *chunk, const struct chunk_setup *setup, enum route_step step);
/* Enqueues a step for one slice. `communicators` is NULL unless the step uses the network. */
int chunk_enqueue_slice(const struct chunk *chunk, const struct chunk_setup *setup,
                        enum route_step step, uint32_t rail,
                        struct nccl_communicators *communicators);
/* Gives the relay the messages of a step that uses the network. There must be only one slice. */
void chunk_list_messages(const struct chunk *chunk, enum route_step step, struct host_relay *relay);
/* Records each slice's event, on its device's own stream or on its network stream. */
int chunk_record_events(const struct chunk *chunk, bool on_network);
/* Returns 1 once all those events have completed, 0 before, or a fault. */
int chunk_has_finished(const struct chunk *chunk);

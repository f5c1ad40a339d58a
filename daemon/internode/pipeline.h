/* The rounds of a host operation that are in flight between nodes. */
#pragma once

#include "collective/cut.h"
#include "collective/operation.h"
#include "collective/route.h"
#include "daemon/transport/transport.h"
#include "shm/gpu_mailbox.h"

struct pipeline_slot {
    struct route route;
    uint64_t round;
    enum route_step next;
    struct transport_batch batch;
    char *scratch;
    uint64_t scratch_bytes;
};

struct pipeline {
    struct operation *operation; /* its buffers are bound by local rank */
    const struct placement *placement;
    bool is_wide;
    const char **sources;
    struct cut cut;
    bool is_assisted, has_registered_outbox; /* see collective/assist.h */
    uint64_t opened, packed, delivered;      /* rounds */
    uint64_t work_ticks;
    _Atomic uint64_t finished_until;
    struct scratch_budget budget;
    struct pipeline_slot slots[NETWORK_SLOTS];
};

/* What a message is, beside its channel, operation and round. */
enum leg { LEG_ENVELOPE, LEG_EXCHANGE, LEG_SPREAD, LEG_WORKER };

static inline uint64_t leg_tag(const struct operation *operation, enum leg leg, uint64_t round) {
    _Static_assert(5 + 2 + 16 + 31 <= TRANSPORT_TAG_BITS && MAX_CHANNELS <= 1 << 5, "they fit");
    return (uint64_t)(operation->map->index << 2 | leg) << 47 |
           (operation->sequence & 0xffff) << 31 | (round & 0x7fffffff);
}

void pipeline_deinit(struct pipeline *pipeline);
/* For an operation whose local descriptors agree. */
void pipeline_begin(struct pipeline *pipeline);
/* For an operation whose data the caller exchanges, before it calls pipeline_advance. Returns 1
 * once that is packed in the first slot. */
int pipeline_pack_only_round(struct pipeline *pipeline, struct transport *transport);
/* Takes every step that can be taken. Returns 1 if there was any. */
int pipeline_advance(struct pipeline *pipeline, struct transport *transport);

/* Makes the next round count, after writing its results from `slot` unless that is NULL. */
bool pipeline_commit(struct pipeline *pipeline, struct pipeline_slot *slot);

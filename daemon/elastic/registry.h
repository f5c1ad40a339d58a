/* A daemon's accumulators: this node's participants, the round coordinators if this daemon is the
 * cluster's coordinator, and the messages between them. A daemon that stands alone is its own
 * coordinator. */
#pragma once

#include "daemon/core/core.h"
#include "daemon/internode/messages.h"
#include "daemon/reduce/engine.h"

struct registry {
    struct core *core;
    struct engines *engines;
    struct list instances, entries; /* with the participants, and with the round coordinators */
    struct list queue;              /* of messages, in a daemon that stands alone */
    bool has_lost_message;
};

void registry_init(struct registry *registry, struct core *core);
/* Work that is under way ends through the loop's posted calls. */
void registry_stop(struct registry *registry);

static inline bool registry_is_empty(const struct registry *registry) {
    return list_is_empty(&registry->instances) && list_is_empty(&registry->entries);
}

void registry_tell_round_coordinator(struct registry *registry, const struct message *message,
                                     size_t bytes);
/* Call after whatever may have made a participant send a message. */
void registry_deliver(struct registry *registry);

/* The cluster's events. */
void registry_link(struct registry *registry, bool is_up);
void registry_to_participant(struct registry *registry, struct message *message, size_t bytes);
void registry_to_round_coordinator(struct registry *registry, uint64_t node,
                                   struct message *message, size_t bytes);
void registry_lose_node(struct registry *registry, uint64_t node);
void registry_advance_rounds(struct registry *registry);
/* Drops the round coordinators, and tells no participant. */
void registry_forget_rounds(struct registry *registry);

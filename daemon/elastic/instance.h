/* One accumulator on this node. It connects the participant, a state machine that does no I/O, to
 * memory, threads, GPUs and other nodes. */
#pragma once

#include "daemon/core/client.h"
#include "daemon/elastic/participant/participant.h"
#include "daemon/elastic/registry.h"
#include "daemon/elastic/round_proxy.h"

struct instance {
    struct participant participant;
    struct registry *registry;
    struct job *job;
    struct list link;
    struct charge charge;
    struct loop_timer timer;
    struct loop_timer batch;   /* see instance_advance_soon */
    struct list batch_calls;   /* of loop_calls */
    struct round_proxy *proxy; /* NULL until there is a second node */
    uint32_t openings;         /* of transports, that the proxy has yet to answer */
    uint64_t last_round, last_model_epoch;
    uint64_t round_began_ns; /* of the next, or 0 until it has a gradient */
    struct closing {
        uint64_t round, ns;
        bool has_expired;
    } closings[ROUND_WINDOW]; /* by round, for the monitor */
};

/* A client that is a member of an accumulator. It is its contributor's `owner`. */
struct member_connection {
    struct contributor *contributor;
    struct client *client;
    struct client_subscription subscription;
    int doorbell;
    struct loop_call answering; /* in its instance's batch, while its last request has no answer */
    const char *told_stage;     /* for the monitor, like the rest */
    uint64_t handover_began_ns;
    uint32_t last_verb;
    struct site_text last_site, answer_site; /* as sent; the second is of a submit or a skip */
};

static inline struct instance *instance_of(const struct participant *participant) {
    return CONTAINER_OF(participant, struct instance, participant);
}

/* Finds or creates the instance. Members whose terms differ get different ones, and the round
 * coordinator refuses all but one. */
int instance_open(struct registry *registry, struct job *job, const char *name,
                  const struct terms *terms, struct instance **instance);
/* Call after giving the participant an event. It may free the instance. */
void instance_advance(struct instance *instance);
/* The same, and then registry_deliver: for an event that has not come through the registry. It
 * keeps this thread's last error. */
void instance_advance_and_deliver(struct instance *instance);
/* The same, once the loop has handled the events that it has at hand; and then the call, which may
 * be NULL. An advance looks at every member, so this keeps a round's cost from growing with their
 * square: the more there are, the more events share one. */
void instance_advance_soon(struct instance *instance, struct loop_call *then);

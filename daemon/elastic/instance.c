#include "daemon/elastic/instance.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/log.h"
#include "base/random.h"
#include "collective/terms.h"
#include "daemon/cluster/cluster.h"
#include "daemon/elastic/backing.h"
#include "daemon/elastic/executor.h"
#include "daemon/elastic/member_requests.h"
#include "daemon/elastic/round_events.h"

static void tell(struct participant *participant, const struct message *message, size_t bytes) {
    registry_tell_round_coordinator(instance_of(participant)->registry, message, bytes);
}

static void member_connection_signal(const struct member_connection *connection, char signal) {
    /* The member empties the doorbell before each request, so it is never full. */
    if (send(connection->doorbell, &signal, 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN)
        client_hang_up(connection->client, errno);
}

static void ring(struct contributor *contributor) {
    member_connection_signal(contributor->owner, DOORBELL_RING);
}

static void revoke_memory(const struct contributor *contributor) {
    member_connection_signal(contributor->owner, DOORBELL_REVOCATION);
}

static void log_eviction(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    const struct member_connection *connection = contributor->owner;
    struct text last_call = {0};
    member_requests_describe_last_call(contributor, "; its last call was ", &last_call);
    job_log(instance_of(participant)->job, LOG_WARNING,
            "accumulator \"%s\" evicted \"%s\" (pid %d), which held it up for %g s%s",
            participant->key.name, contributor->identity.name, connection->client->pid,
            ns_to_seconds(participant->terms.eviction_ns), last_call.chars);
}

static void on_opened(struct loop_call *call) {
    struct opening *opening = CONTAINER_OF(call, struct opening, done);
    struct instance *instance = opening->owner;
    instance->openings--;
    if (opening->status == GRADBUS_EUNSUPPORTED) {
        participant_fail(&instance->participant,
                         ERROR(opening->status, "%s", opening->reason.text));
    } else if (opening->status < 0) {
        job_log(instance->job, LOG_WARNING, "accumulator \"%s\" cannot open a transport: %s",
                instance->participant.key.name, opening->reason.text);
        error_restore(&opening->reason);
        participant_lose_transport(&instance->participant, opening->topology, opening->status);
    } else if (opening->topology) {
        job_log(instance->job, LOG_INFO, "accumulator \"%s\" opened a transport",
                instance->participant.key.name);
        participant_open_transport(&instance->participant, opening->topology, opening->address,
                                   opening->bytes);
    }
    free(opening);
    instance_advance_and_deliver(instance);
}

static void form(struct participant *participant, uint64_t topology, uint32_t number) {
    struct instance *instance = instance_of(participant);
    struct registry *registry = instance->registry;
    struct opening *opening = registry->core->cluster ? malloc(sizeof *opening) : NULL;
    int status = opening ? 0 : ERROR_NO_MEMORY();
    if (status == 0 && !instance->proxy)
        status = round_proxy_start(registry->core->loop, &instance->proxy);
    if (status != 0) {
        free(opening);
        participant_fail(participant, status);
        round_proxy_stop(&instance->proxy);
        return;
    }
    *opening = (struct opening){{on_opened},
                                instance,
                                topology,
                                number,
                                cluster_self(registry->core->cluster)->address,
                                &registry->core->options->cluster};
    instance->openings++;
    round_proxy_open(instance->proxy, opening);
}

static void connect_to(struct participant *participant, uint32_t number, const void *address,
                       size_t bytes) {
    participant_fail(participant,
                     round_proxy_connect(instance_of(participant)->proxy, number, address, bytes));
}

static const struct participant_port port = {
    .tell = tell,
    .ring = ring,
    .revoke = revoke_memory,
    .evicted = log_eviction,
    .start = executor_start,
    .empty = backing_empty,
    .destroy = backing_destroy,
    .form = form,
    .connect = connect_to,
};

static void on_due(struct loop_timer *timer) {
    instance_advance_and_deliver(CONTAINER_OF(timer, struct instance, timer));
}

static void on_batch(struct loop_timer *timer) {
    struct instance *instance = CONTAINER_OF(timer, struct instance, batch);
    struct list calls;
    list_init(&calls);
    list_move_all(&calls, &instance->batch_calls);
    instance_advance_and_deliver(instance);
    for (struct list *link; (link = list_pop(&calls));) {
        struct loop_call *call = CONTAINER_OF(link, struct loop_call, link);
        call->run(call);
    }
}

void instance_advance_soon(struct instance *instance, struct loop_call *then) {
    if (then)
        list_append(&instance->batch_calls, &then->link);
    if (list_is_empty(&instance->batch.link))
        loop_timer_set_running(instance->registry->core->loop, &instance->batch, 0);
}

int instance_open(struct registry *registry, struct job *job, const char *name,
                  const struct terms *terms, struct instance **opened) {
    LIST_FOR_EACH_OF (struct instance, instance, &registry->instances) {
        const struct participant *participant = &instance->participant;
        if (instance->job == job && strcmp(participant->key.name, name) == 0 &&
            participant_is_open(participant) && terms_compare(terms, &participant->terms) == 0) {
            *opened = instance;
            return 0;
        }
    }
    struct instance *instance = calloc(1, sizeof *instance);
    if (!instance)
        return ERROR_NO_MEMORY();
    int status = charge_add(&instance->charge, &job->payer, RESOURCE_GROUPS, 1);
    if (status < 0) {
        free(instance);
        return status;
    }
    *opened = instance;
    struct join_key key = {.uid = job->uid};
    text_copy(key.job, job->name, sizeof key.job);
    text_copy(key.name, name, sizeof key.name);
    participant_init(&instance->participant, &port, random_id(), &key, terms);
    instance->participant.may_span_nodes = registry->core->cluster != NULL;
    participant_link(&instance->participant, !core_cluster_trouble(registry->core));
    /* Like a client, it keeps the job's name, so that the next member finds it. */
    job_join(job);
    instance->job = job;
    instance->registry = registry;
    loop_timer_init(&instance->timer, on_due);
    loop_timer_init(&instance->batch, on_batch);
    list_init(&instance->batch_calls);
    list_append(&registry->instances, &instance->link);
    return 0;
}

static void count_rounds(struct instance *instance) {
    const struct participant *participant = &instance->participant;
    uint64_t rounds = participant->head.round - instance->last_round;
    instance->last_round = participant->head.round;
    /* Any other change is a jump to where the other nodes are. */
    if (rounds <= ROUND_WINDOW) {
        instance->job->rounds += rounds;
        instance->job->payer.user->meter->rounds += rounds;
    }
    uint64_t began_ns = rounds == 1 ? instance->round_began_ns : 0;
    if (began_ns)
        histogram_add(&instance->job->payer.user->meter->round_times, clock_now_ns() - began_ns);
    round_events_review(instance, began_ns);
    bool is_under_way = participant->started_through > participant->head.round ||
                        participant->node_status.tallies->has_gradients;
    if (rounds || !is_under_way || !instance->round_began_ns)
        instance->round_began_ns = is_under_way ? clock_now_ns() : 0;
}

static void log_lost_versions(struct instance *instance) {
    const struct cluster_status *cluster_status = &instance->participant.cluster_status;
    if (cluster_status->model_epoch != instance->last_model_epoch && cluster_status->lost_versions)
        job_log(instance->job, LOG_WARNING,
                "accumulator \"%s\" went on from version %" PRIu64 ", with %" PRIu64
                " versions lost",
                instance->participant.key.name, cluster_status->first.version,
                cluster_status->lost_versions);
    instance->last_model_epoch = cluster_status->model_epoch;
}

void instance_advance(struct instance *instance) {
    struct registry *registry = instance->registry;
    participant_advance(&instance->participant, loop_running_ns(registry->core->loop));
    count_rounds(instance);
    log_lost_versions(instance);
    loop_timer_set_running(registry->core->loop, &instance->timer, instance->participant.due_ns);
    if (!participant_is_over(&instance->participant) || instance->openings)
        return;
    round_proxy_stop(&instance->proxy);
    participant_deinit(&instance->participant);
    loop_timer_stop(&instance->timer);
    loop_timer_stop(&instance->batch);
    list_remove(&instance->link);
    charge_release(&instance->charge);
    job_exit(instance->job);
    free(instance);
    core_note_activity(registry->core);
}

void instance_advance_and_deliver(struct instance *instance) {
    struct registry *registry = instance->registry;
    ERROR_KEEP();
    instance_advance(instance);
    registry_deliver(registry);
}

#include "daemon/elastic/member_requests.h"

#include <sys/socket.h>

#include "base/cleanup.h"
#include "collective/call_sites.h"
#include "collective/terms.h"
#include "daemon/elastic/backing.h"
#include "daemon/elastic/instance.h"
#include "daemon/elastic/participant/view.h"
#include "daemon/elastic/round_events.h"

/* Only the loop's thread answers. */
static union accumulator_room reply_buffer;

static void on_client_dropped(struct client_subscription *subscription, UNUSED const char *fate) {
    struct member_connection *connection =
        CONTAINER_OF(subscription, struct member_connection, subscription);
    struct instance *instance = instance_of(connection->contributor->participant);
    /* A daemon that stops leaves the memory as it is. */
    if (!connection->client->core->is_stopping)
        send(connection->doorbell, &(char){DOORBELL_REVOCATION}, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    list_remove(&connection->answering.link);
    round_events_tell_stage(connection->contributor, STAGE_GONE);
    contributor_detach(connection->contributor);
    close(connection->doorbell);
    free(connection);
    instance_advance_and_deliver(instance);
}

struct contributor *member_requests_contributor(const struct client *client) {
    LIST_FOR_EACH_OF (struct client_subscription, subscription, &client->after_departure)
        if (subscription->dropped == on_client_dropped)
            return CONTAINER_OF(subscription, struct member_connection, subscription)->contributor;
    return NULL;
}

static int answer(struct client *client, struct wire_reply head, const struct wire_fds *fds) {
    struct contributor *contributor = member_requests_contributor(client);
    struct accumulator_reply *reply = &reply_buffer.reply;
    const struct receipt *receipt = view_show(contributor, &reply->view);
    size_t bytes = offsetof(struct accumulator_reply, receipt);
    if (receipt) {
        memcpy(&reply->receipt, receipt, receipt_bytes(receipt->share_count));
        bytes += receipt_bytes(receipt->share_count);
    }
    int failure = contributor_failure(contributor);
    reply->head = head;
    reply->head.status = failure < 0 ? failure : head.status;
    const char *trouble = core_cluster_trouble(client->core);
    text_copy(reply->trouble, trouble ? trouble : "", sizeof reply->trouble);
    return client_send(client->socket.fd, &reply->head, bytes, fds);
}

static void on_batch_advanced(struct loop_call *call) {
    struct client *client = CONTAINER_OF(call, struct member_connection, answering)->client;
    if (answer(client, (struct wire_reply){0}, NULL) < 0)
        client_drop_for_error(client);
}

static bool is_in_range(struct position position) {
    return MAX(position.round, position.version) <= 2 * MAX_VERSION &&
           position.origin.began_ns <= INT64_MAX;
}

static int check(struct enrolment *enrolment) {
    enrolment->name[NAME_BYTES - 1] = '\0';
    enrolment->identity.name[GRADBUS_MEMBER_NAME_BYTES - 1] = '\0';
    int status = terms_check(&enrolment->terms);
    if (status == 0)
        status = tuning_check(&enrolment->tuning);
    if (status == 0 &&
        (!is_in_range(enrolment->position) || !is_in_range(enrolment->last_seen.position) ||
         !enrolment->identity.id || enrolment->numa_node >= MAX_NUMA_NODES))
        return ERROR(GRADBUS_EINVAL, "the member's version, id or NUMA node is out of range");
    return status;
}

static int add_member(struct registry *registry, struct client *client, struct enrolment *enrolment,
                      int doorbell) {
    int status = check(enrolment);
    if (status == 0 && !client->has_enrolled)
        status = charge_add(&client->charge, &client->payer, RESOURCE_DESCRIPTORS, 1);
    if (status < 0)
        return status;
    client->has_enrolled = true;
    struct member_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return ERROR_NO_MEMORY();
    *connection = (struct member_connection){.client = client,
                                             .subscription.dropped = on_client_dropped,
                                             .doorbell = doorbell,
                                             .answering.run = on_batch_advanced};
    list_init(&connection->answering.link);
    struct instance *instance = NULL;
    status = instance_open(registry, client->job, enrolment->name, &enrolment->terms, &instance);
    if (status == 0)
        status = contributor_new(&instance->participant, enrolment, connection,
                                 &connection->contributor);
    if (status == 0)
        list_append(&client->after_departure, &connection->subscription.link);
    else
        free(connection);
    if (instance)
        instance_advance_and_deliver(instance);
    return status;
}

int member_requests_enrol(struct registry *registry, struct client *client,
                          struct enrolment *enrolment) {
    if (member_requests_contributor(client))
        return ERROR(GRADBUS_EPROTOCOL, "it enrolled twice on one connection");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return client_reply(
            client, &(struct wire_reply){ERROR_SYSTEM(errno, "the daemon cannot create a socket")},
            NULL);
    CLEANUP_FDS struct wire_fds fds = {{ends[1]}, 1};
    int status = add_member(registry, client, enrolment, ends[0]);
    if (status == 0)
        return answer(client, (struct wire_reply){0}, &fds);
    close(ends[0]);
    return client_reply(client, &(struct wire_reply){status}, NULL);
}

static int share(struct client *client, uint64_t id) {
    const struct round_buffer *buffer = view_find_buffer(member_requests_contributor(client), id);
    struct wire_reply head = {0};
    struct wire_fds fds = {0};
    if (buffer)
        backing_share(buffer, &head.gpu_buffer.share, &fds);
    else
        head.status = ERROR(GRADBUS_ELATE, "the rounds have gone on without this member");
    return answer(client, head, &fds);
}

static void note_call(struct member_connection *connection, uint32_t verb,
                      const struct site_text *site) {
    if (!verb_call_name(verb))
        return;
    connection->last_verb = verb;
    connection->last_site = *site;
    if (verb == VERB_SUBMIT || verb == VERB_SKIP)
        connection->answer_site = *site;
}

void member_requests_describe_last_call(const struct contributor *contributor, const char *words,
                                        struct text *text) {
    const struct member_connection *connection = contributor->owner;
    if (!connection || !verb_call_name(connection->last_verb))
        return;
    text_append(text, "%s%s", words, verb_call_name(connection->last_verb));
    call_site_append(call_site_defuse(&connection->last_site), text);
}

int member_requests_handle(struct client *client, const struct member_request *request,
                           const struct site_text *site) {
    struct contributor *contributor = member_requests_contributor(client);
    if (!contributor)
        return ERROR(GRADBUS_EPROTOCOL, "it is no member of an accumulator");
    struct member_connection *connection = contributor->owner;
    struct instance *instance = instance_of(contributor->participant);
    note_call(connection, request->verb, site);
    /* A stream's request may follow one that has no answer yet. */
    if (!list_is_empty(&connection->answering.link)) {
        list_remove(&connection->answering.link);
        instance_advance_and_deliver(instance);
        int answered = answer(client, (struct wire_reply){0}, NULL);
        if (answered < 0)
            return answered;
    }
    enum request_effect effect = contributor_foresee_request(contributor, request);
    int status = round_events_handle_request(contributor, request);
    if (status == GRADBUS_EPROTOCOL)
        return status;
    if (effect == EFFECT_ROUTINE && status == 0) {
        instance_advance_soon(instance, &connection->answering);
        return 0;
    }
    if (effect != EFFECT_NONE)
        instance_advance_and_deliver(instance);
    if (request->is_deferred)
        return 0;
    return request->verb == VERB_MAP && !contributor_failure(contributor)
               ? share(client, request->value)
               : answer(client, (struct wire_reply){status}, NULL);
}

#include "daemon/core/client.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/group.h"
#include "daemon/core/owned_memory.h"
#include "daemon/core/whereabouts.h"
#include "proto/cluster_request.h"
#include "proto/daemon_info.h"

/* A process may be in many groups, and one status report should read its state once. */
#define LOOK_LIFE_NS (5 * NS_PER_MS)

static void describe(const struct core *core, struct daemon_info *info) {
    memset(info, 0, sizeof *info);
    info->instance = core->began_ns;
    info->has_jobs = !list_is_empty(&core->jobs);
    if (!core->cluster)
        return;
    const struct cluster_options *options = &core->options->cluster;
    if (*options->etcd.urls) {
        cluster_request_name_etcd(info->coordinator_host, sizeof info->coordinator_host,
                                  options->etcd.cluster_name, options->etcd.urls);
        return;
    }
    const struct host_port *listen = &options->listen;
    const struct host_port *place = *options->coordinator.host ? &options->coordinator : listen;
    text_copy(info->coordinator_host, place->host, sizeof info->coordinator_host);
    info->coordinator_port = place->port ? place->port : cluster_self(core->cluster)->address.port;
    info->listens_everywhere =
        listen->port == place->port &&
        (strcmp(listen->host, "0.0.0.0") == 0 || strcmp(listen->host, "::") == 0);
}

/* `info` is for a welcome that refuses nothing. */
static int welcome(int fd, int status, const struct daemon_info *info, int exit_pipe) {
    struct wire_welcome message = {WIRE_MAGIC, WIRE_VERSION, WIRE_VERSION, 0, status, getpid(), ""};
    if (status < 0)
        text_copy(message.text, error_text(), sizeof message.text);
    else if (info)
        memcpy(message.text, info, sizeof *info);
    return wire_send(fd, &message, sizeof message,
                     exit_pipe < 0 ? NULL : &(struct wire_fds){{exit_pipe}, 1});
}

void client_refuse(int fd, int status) {
    log_line(LOG_WARNING, "refused a connection: %s", error_text());
    welcome(fd, status, NULL, -1);
}

void client_hang_up(const struct client *client, int number) {
    if (number == EPIPE || number == ECONNRESET)
        return;
    log_line(LOG_WARNING, "hung up on pid %d of user %u, since a message to it failed: %s",
             client->pid, client->uid, strerror(number));
    shutdown(client->socket.fd, SHUT_RDWR);
}

void client_welcome(const struct client *client, int status) {
    struct daemon_info info;
    describe(client->core, &info);
    int result =
        welcome(client->socket.fd, status, &info, client->job ? client->core->exit_pipe[0] : -1);
    if (result < 0)
        client_hang_up(client, -result);
}

const struct process *client_look(struct client *client) {
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= client->looked_ns + LOOK_LIFE_NS) {
        process_look(&client->process);
        client->process.state = whereabouts_refine(client, client->process.state);
        client->looked_ns = now_ns;
    }
    return &client->process;
}

static void tell_subscribers(struct list *subscriptions, const char *fate) {
    for (struct list *link; (link = list_pop(subscriptions));) {
        struct client_subscription *subscription =
            CONTAINER_OF(link, struct client_subscription, link);
        subscription->dropped(subscription, fate);
    }
}

void client_drop(struct client *client, const char *fate) {
    struct core *core = client->core;
    if (client->job) {
        tell_subscribers(&client->before_departure, fate);
        while (!list_is_empty(&client->members))
            member_depart(CONTAINER_OF(client->members.next, struct member, link), fate);
        list_remove(&client->opening);
        tell_subscribers(&client->after_departure, fate);
        owned_memory_free_all(client);
        job_exit(client->job);
    }
    if (client->is_over_quota)
        client->payer.user->connections_over_quota--;
    charge_release(&client->charge);
    payer_deinit(&client->payer);
    loop_timer_stop(&client->greeting);
    stack_query_close(client);
    loop_close(core->loop, &client->death);
    loop_close(core->loop, &client->socket);
    list_remove(&client->link);
    free(client);
    core_note_activity(core);
}

void client_drop_for_error(struct client *client) {
    log_line(LOG_WARNING, "dropped pid %d of user %u: %s", client->pid, client->uid, error_text());
    client_drop(client, "broke the daemon's protocol and was dropped");
}

int client_send(int fd, struct wire_reply *reply, size_t bytes, const struct wire_fds *fds) {
    if (reply->status < 0)
        text_copy(reply->text, error_text(), sizeof reply->text);
    int result = wire_send(fd, reply, bytes, reply->status < 0 ? NULL : fds);
    /* A client that has gone is dropped when its own event arrives. */
    if (result == 0 || result == -EPIPE || result == -ECONNRESET)
        return 0;
    return ERROR_SYSTEM(-result, "cannot send a reply");
}

int client_reply(struct client *client, struct wire_reply *reply, const struct wire_fds *fds) {
    return client_send(client->socket.fd, reply, sizeof *reply, fds);
}

struct client *client_new(struct core *core, int fd) {
    struct client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    *client =
        (struct client){.core = core, .socket.fd = fd, .death.fd = -1, .stack_query.socket.fd = -1};
    loop_timer_init(&client->greeting, NULL);
    list_init(&client->owned);
    list_init(&client->opening);
    list_init(&client->members);
    list_init(&client->applicants);
    list_init(&client->before_departure);
    list_init(&client->after_departure);
    list_append(&core->clients, &client->link);
    core_note_activity(core);
    return client;
}

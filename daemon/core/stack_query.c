#include "daemon/core/stack_query.h"

#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "daemon/core/client.h"

#define FRESH_NS (200 * NS_PER_MS)
#define PATIENCE_NS (400 * NS_PER_MS)
#define LIFE_NS (1500 * NS_PER_MS)

void stack_query_close(struct client *client) {
    loop_close(client->core->loop, &client->stack_query.socket);
    free(client->stack_query.answer);
    client->stack_query.answer = NULL;
}

static void on_answer(struct loop_watch *watch) {
    struct client *client = CONTAINER_OF(watch, struct client, stack_query.socket);
    struct stack_query *query = &client->stack_query;
    struct wire_stack answer = {0};
    ssize_t bytes = wire_receive(watch->fd, &answer, sizeof answer - 1, NULL);
    if (bytes == -EAGAIN)
        return;
    if (bytes < (ssize_t)offsetof(struct wire_stack, text) || !query->asked_ns) {
        stack_query_close(client);
        return;
    }
    query->asked_ns = 0;
    query->heard_ns = clock_now_ns();
    if (query->answer || (query->answer = malloc(sizeof answer)))
        *query->answer = answer;
}

static int open_socket(struct client *client, struct wire_fds *fds) {
    struct loop_watch *watch = &client->stack_query.socket;
    int status = charge_add(&client->charge, &client->payer, RESOURCE_DESCRIPTORS, 1);
    if (status < 0)
        return status;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a socket");
    *fds = (struct wire_fds){{ends[1]}, 1};
    watch->fd = ends[0];
    status = loop_watch(client->core->loop, watch);
    if (status < 0)
        stack_query_close(client);
    return status;
}

int stack_query_open(struct client *client) {
    if (client->stack_query.socket.ready)
        return ERROR(GRADBUS_EPROTOCOL, "it offered its stack twice");
    client->stack_query.socket.ready = on_answer;
    CLEANUP_FDS struct wire_fds fds = {0};
    struct wire_reply reply = {open_socket(client, &fds)};
    return client_reply(client, &reply, &fds);
}

bool stack_query_ask(struct client *client) {
    struct stack_query *query = &client->stack_query;
    uint64_t now_ns = clock_now_ns();
    if (query->socket.fd < 0 || !process_is_live(client_look(client)->state))
        return false;
    if (!query->asked_ns && now_ns >= query->heard_ns + FRESH_NS &&
        wire_send(query->socket.fd, "", 1, NULL) == 0)
        query->asked_ns = now_ns;
    return query->asked_ns && now_ns < query->asked_ns + PATIENCE_NS;
}

const struct wire_stack *stack_query_answer(const struct client *client) {
    const struct stack_query *query = &client->stack_query;
    return clock_now_ns() < query->heard_ns + LIFE_NS ? query->answer : NULL;
}

#include "daemon/server/connection.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/version.h"
#include "daemon/core/death.h"
#include "daemon/monitor/monitor_connection.h"
#include "daemon/server/requests.h"

#if !defined(SO_PEERPIDFD)
#define SO_PEERPIDFD 77 /* Linux 6.5 */
#endif

#define GREETING_NS (60 * NS_PER_S)
/* A dead client's last messages fit in its socket's buffer, and so in one long turn. */
enum { MESSAGES_PER_TURN = 16, LAST_MESSAGES = 4096 };
enum { MOST_OVER_QUOTA = 16 };

/* An abstract socket has no mode that the kernel could enforce. */
static int check_user(const struct server *server, uid_t uid) {
    const struct options *options = server->options;
    if (uid == geteuid() || (!options->launcher &&
                             (server->listener.address[0] != '@' || (options->socket_mode & 0002))))
        return 0;
    return ERROR(GRADBUS_EDENIED, "this daemon serves only user %u, not user %u", geteuid(), uid);
}

static int check_version(const struct wire_hello *hello) {
    if (hello->version != WIRE_VERSION)
        return ERROR(GRADBUS_EUNSUPPORTED, "it speaks protocol %u, and gradbusd %s speaks %d",
                     hello->version, VERSION_TEXT, WIRE_VERSION);
    return 0;
}

static int pay_for_descriptors(struct client *client) {
    return charge_add(&client->charge, &client->payer, RESOURCE_DESCRIPTORS, CLIENT_DESCRIPTORS);
}

static int enter_job(struct client *client, const struct wire_hello *hello, size_t bytes) {
    if (bytes < sizeof *hello || !memchr(hello->job, 0, sizeof hello->job))
        return ERROR(GRADBUS_EPROTOCOL, "its greeting names no job");
    int status = check_user(server_of(client->core), client->uid);
    if (!*hello->job)
        return status;
    if (status == 0 && client->is_over_quota)
        status = pay_for_descriptors(client);
    if (status == 0)
        status = charge_add(&client->charge, &client->payer, RESOURCE_CONNECTIONS, 1);
    process_look(&client->process);
    death_prepare(client);
    return status < 0 ? status : job_enter(client->core, client->uid, hello->job, &client->job);
}

/* A monitor's socket goes to a monitor connection. */
static int greet(struct client *client, const struct wire_query *query, size_t bytes) {
    const struct wire_hello *hello = &query->hello;
    if (bytes < offsetof(struct wire_hello, job) || hello->magic != WIRE_MAGIC)
        return ERROR(GRADBUS_EPROTOCOL, "its first message is no greeting");
    loop_timer_stop(&client->greeting);
    int status = check_version(hello);
    if (status == 0)
        status = bytes == sizeof *query
                     ? monitor_connection_start(&server_of(client->core)->monitor, client, query)
                     : enter_job(client, hello, bytes);
    if (client->socket.fd >= 0)
        client_welcome(client, status);
    /* It has only asked what this daemon is. */
    if (status == 0 && client->socket.fd >= 0 && !client->job)
        loop_close(client->core->loop, &client->socket);
    core_note_activity(client->core);
    return status;
}

/* Handles up to `most` messages. Returns false if the client has been dropped. */
static bool receive(struct client *client, int most) {
    for (int count = 0; count < most; count++) {
        union {
            struct wire_query query;
            struct wire_request request;
        } message;
        ssize_t bytes = wire_receive(client->socket.fd, &message, sizeof message, NULL);
        if (bytes == -EAGAIN)
            break;
        if (bytes <= 0) {
            client_drop(client, death_describe(client).chars);
            return false;
        }
        int status = client->job ? requests_handle(client, &message.request, (size_t)bytes)
                                 : greet(client, &message.query, (size_t)bytes);
        if (status < 0) {
            client_drop_for_error(client);
            return false;
        }
        if (client->socket.fd < 0) {
            client_drop(client, NULL);
            return false;
        }
    }
    return true;
}

static void on_message(struct loop_watch *watch) {
    receive(CONTAINER_OF(watch, struct client, socket), MESSAGES_PER_TURN);
}

/* The socket alone is not enough, since a child of the process may hold it open. */
static void on_exit_of_process(struct loop_watch *watch) {
    struct client *client = CONTAINER_OF(watch, struct client, death);
    if (receive(client, LAST_MESSAGES))
        client_drop(client, death_describe(client).chars);
}

static void on_silence(struct loop_timer *timer) {
    error_format("it sent no greeting");
    client_drop_for_error(CONTAINER_OF(timer, struct client, greeting));
}

/* -1 where the kernel has none to give, and the socket has to do. */
static int open_pidfd(int socket, pid_t pid) {
    int fd;
    socklen_t bytes = sizeof fd;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &fd, &bytes) == 0)
        return fd;
    return errno == ENOPROTOOPT && pid > 0 ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
}

static int charge_or_exceed_quota(struct client *client) {
    struct user *user = client->payer.user;
    int status = pay_for_descriptors(client);
    client->is_over_quota = status < 0 && user->connections_over_quota < MOST_OVER_QUOTA;
    user->connections_over_quota += client->is_over_quota;
    return client->is_over_quota ? 0 : status;
}

static int set_up(struct client *client) {
    struct server *server = server_of(client->core);
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    if (getsockopt(client->socket.fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) < 0)
        return ERROR_SYSTEM(errno, "cannot read the peer's credentials");
    client->pid = client->process.pid = peer.pid;
    client->uid = peer.uid;
    /* Root may look at any daemon. */
    int status = peer.uid ? check_user(server, peer.uid) : 0;
    if (status == 0)
        status = payer_init(&client->payer, &server->core.users, peer.uid);
    if (status == 0)
        status = charge_or_exceed_quota(client);
    if (status < 0)
        return status;
    client->death.fd = open_pidfd(client->socket.fd, peer.pid);
    loop_timer_start(server->core.loop, &client->greeting, GREETING_NS);
    status = loop_watch(server->core.loop, &client->socket);
    if (status == 0 && client->death.fd >= 0)
        status = loop_watch(server->core.loop, &client->death);
    return status;
}

void connection_accept(struct server *server, int fd) {
    struct client *client = client_new(&server->core, fd);
    if (!client) {
        client_refuse(fd, ERROR_NO_MEMORY());
        close(fd);
        return;
    }
    client->socket.ready = on_message;
    client->death.ready = on_exit_of_process;
    loop_timer_init(&client->greeting, on_silence);
    int status = set_up(client);
    if (status < 0) {
        client_refuse(fd, status);
        client_drop(client, "was refused");
    }
}

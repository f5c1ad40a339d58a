#include "libclient/conn/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/running_clock.h"
#include "base/text.h"
#include "proto/lookup/greeting.h"
#include "proto/socket.h"

#define LOOK_INTERVAL_NS (20 * NS_PER_MS)

void connection_init(struct connection *connection, uint64_t timeout_ns) {
    static _Atomic uint64_t last_serial;
    *connection = (struct connection){
        .socket = -1,
        .exit_pipe = -1,
        .serial = ++last_serial,
        .timeout_ns = MAX(timeout_ns, LEAST_PATIENCE_NS),
        .exchange_lock = PTHREAD_MUTEX_INITIALIZER,
    };
}

void connection_deinit(struct connection *connection) {
    fd_close(&connection->socket);
    fd_close(&connection->exit_pipe);
    pthread_mutex_destroy(&connection->exchange_lock);
}

static int report_loss(struct connection *connection) {
    enum loss loss = atomic_load_explicit(&connection->loss, memory_order_relaxed);
    if (loss == LOSS_NONE)
        return 0;
    if (loss == LOSS_CLOSED)
        return ERROR(GRADBUS_EABORTED, "the client has been disconnected");
    return ERROR(GRADBUS_EDAEMON_LOST, "the daemon (pid %d, at %s) %s; connect again",
                 connection->daemon_pid, connection->address,
                 loss == LOSS_SILENT ? "has stopped answering" : "died or closed the connection");
}

NOINLINE static int lose(struct connection *connection, enum loss loss) {
    enum loss none = LOSS_NONE;
    atomic_compare_exchange_strong_explicit(&connection->loss, &none, loss, memory_order_relaxed,
                                            memory_order_relaxed);
    int status = report_loss(connection);
    return status < 0 ? status : GRADBUS_EDAEMON_LOST;
}

void connection_close(struct connection *connection) {
    lose(connection, LOSS_CLOSED);
    shutdown(connection->socket, SHUT_RDWR);
}

int connection_greet(struct connection *connection, int socket, const char *job) {
    connection->socket = socket;
    fd_close(&connection->exit_pipe);
    int status =
        greeting_exchange(socket, connection->address, job, connection->timeout_ns,
                          &connection->daemon_pid, &connection->daemon, &connection->exit_pipe);
    if (status < 0)
        fd_close(&connection->socket);
    return status;
}

static int send_request(struct connection *connection, const struct wire_request *request) {
    int status = report_loss(connection);
    int result = status < 0 ? 0
                            : socket_send_within(connection->socket, request, sizeof *request,
                                                 connection->timeout_ns);
    return result < 0 ? lose(connection, result == -EAGAIN ? LOSS_SILENT : LOSS_HUNG_UP) : status;
}

bool connection_tell(struct connection *connection, const struct wire_request *request) {
    ERROR_KEEP();
    return send_request(connection, request) == 0;
}

bool connection_tell_text(struct connection *connection, enum wire_type type, uint32_t member,
                          const char *text) {
    struct wire_request request = {.type = type, .member = member, .text = ""};
    text_copy(request.text, text, sizeof request.text);
    return connection_tell(connection, &request);
}

static ssize_t receive(struct connection *connection, int fd, struct wire_reply *reply,
                       size_t capacity, struct wire_fds *fds) {
    ssize_t bytes = wire_receive(fd, reply, capacity, fds);
    return bytes < (ssize_t)sizeof *reply || (size_t)bytes > capacity
               ? lose(connection, LOSS_HUNG_UP)
               : bytes;
}

int connection_outcome(const struct wire_reply *reply, const struct wire_fds *fds) {
    if (reply->status < 0)
        return ERROR(reply->status, "%.*s", (int)sizeof reply->text, reply->text);
    if (fds && fds->truncated)
        return ERROR(GRADBUS_ELIMIT,
                     "this process has run out of file descriptors (see ulimit -n)");
    return 0;
}

/* Time in which this process was stopped does not count, since the daemon may have been too. */
static bool await_reply(int socket, uint64_t patience_ns) {
    struct running_clock clock = {0};
    uint64_t due_ns = running_clock_read(&clock, clock_now_ns()) + patience_ns;
    do {
        if (socket_await(socket, POLLIN, running_clock_plan_sleep(&clock, due_ns)))
            return true;
    } while (running_clock_read(&clock, clock_now_ns()) < due_ns);
    return false;
}

ssize_t connection_exchange(struct connection *connection, const struct wire_request *request,
                            uint64_t timeout_ns, struct wire_reply *reply, size_t capacity,
                            struct wire_fds *fds) {
    pthread_mutex_lock(&connection->exchange_lock);
    ssize_t result = send_request(connection, request);
    if (result == 0) {
        result = await_reply(connection->socket, MAX(timeout_ns, LEAST_PATIENCE_NS))
                     ? receive(connection, connection->socket, reply, capacity, fds)
                     : lose(connection, LOSS_SILENT);
    }
    pthread_mutex_unlock(&connection->exchange_lock);
    return result;
}

int connection_ask(struct connection *connection, const struct wire_request *request,
                   uint64_t timeout_ns, struct wire_reply *reply, struct wire_fds *fds) {
    ssize_t bytes = connection_exchange(connection, request, timeout_ns, reply, sizeof *reply, fds);
    return bytes < 0 ? (int)bytes : connection_outcome(reply, fds);
}

int connection_await_reply(struct connection *connection, int reply_socket, uint64_t wait_until_ns,
                           uint64_t due_ns, struct wire_reply *reply, struct wire_fds *fds) {
    uint64_t began_ns = clock_now_ns();
    uint64_t overdue_ns = due_ns + LEAST_PATIENCE_NS;
    int status = report_loss(connection);
    if (status < 0)
        return status;
    if (socket_await(reply_socket, POLLIN, MIN(wait_until_ns, overdue_ns))) {
        ssize_t bytes = receive(connection, reply_socket, reply, sizeof *reply, fds);
        return bytes < 0 ? (int)bytes : connection_outcome(reply, fds);
    }
    return began_ns < overdue_ns ? CONNECTION_NOT_YET : lose(connection, LOSS_SILENT);
}

void connection_note_exit(struct connection *connection) {
    ERROR_KEEP();
    lose(connection, LOSS_HUNG_UP);
}

int connection_check(struct connection *connection) {
    uint64_t now_ns = clock_coarse_ns();
    if (now_ns >= atomic_load_explicit(&connection->next_look_ns, memory_order_relaxed)) {
        atomic_store_explicit(&connection->next_look_ns, now_ns + LOOK_INTERVAL_NS,
                              memory_order_relaxed);
        if (socket_await(connection->socket, POLLRDHUP, 0))
            return lose(connection, LOSS_HUNG_UP);
    }
    return report_loss(connection);
}

#include "libclient/discovery.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/text.h"
#include "shm/launch.h"

enum { MOST_LAUNCHES = 3, RETRY_US = 1000 };

static int connect_named(struct connection *connection, const char *named, const char *job) {
    text_copy(connection->address, named, sizeof connection->address);
    int fd = endpoint_connect(named, connection->timeout_ns);
    if (fd >= 0)
        return connection_greet(connection, fd, job);
    int status = ERROR_SYSTEM(-fd, "no daemon answers at %s", named);
    if (fd == -ENAMETOOLONG)
        return GRADBUS_EINVAL;
    if (status != GRADBUS_ESYSTEM)
        return status;
    return ERROR(GRADBUS_EDAEMON_LOST, "%s; start gradbusd there, or unset GRADBUS_SOCKET",
                 error_text());
}

/* Anyone can take an abstract name, so the job's buffers go only to a daemon of its own user. */
static int greet_own(struct connection *connection, int socket, const char *job) {
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    CLEANUP_CLOSE int fd = socket;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) < 0)
        return ERROR_SYSTEM(errno, "cannot tell who holds %s", connection->address);
    if (peer.uid == geteuid())
        return connection_greet(connection, fd_take(&fd), job);
    return ERROR(GRADBUS_EDENIED, "another user holds %s; choose another GRADBUS_JOB",
                 connection->address);
}

/* Binding is atomic, so of the ranks that race here exactly one gets to start the daemon. Returns
 * 1 if that was this one. */
static int launch_if_first(const char *address, const struct client_settings *settings) {
    CLEANUP_CLOSE int listener = endpoint_listen(address);
    if (listener == -EADDRINUSE)
        return 0;
    if (listener < 0)
        return ERROR_SYSTEM(-listener, "cannot listen on %s", address);
    pid_t pid;
    int status = launch_daemon(listener, true, &settings->cluster, &pid);
    if (status < 0)
        return status;
    while (waitpid(pid, NULL, 0) < 0 && errno == EINTR) {
    }
    return 1;
}

static int connect_embedded(struct connection *connection, const struct client_settings *settings) {
    const char *job = settings->job;
    endpoint_of_job(connection->address, job);
    uint64_t deadline_ns = clock_now_ns() + connection->timeout_ns;
    for (int launches = 0; clock_now_ns() < deadline_ns; usleep(RETRY_US)) {
        int fd = endpoint_connect(connection->address, connection->timeout_ns);
        int status;
        if (fd >= 0) {
            /* A daemon that closes the connection was on its way out. */
            status = greet_own(connection, fd, job);
            if (status != GRADBUS_EDAEMON_LOST)
                return status;
            continue;
        }
        if (fd != -ECONNREFUSED)
            return ERROR_SYSTEM(-fd, "cannot connect to %s", connection->address);
        if (launches == MOST_LAUNCHES)
            break;
        status = launch_if_first(connection->address, settings);
        if (status < 0)
            return status;
        launches += status;
    }
    return ERROR(GRADBUS_EDAEMON_LOST,
                 "the job's own daemon does not start; set GRADBUS_LOG to a file to see why");
}

int discovery_connect(struct connection *connection, const struct client_settings *settings) {
    const char *named = settings->socket;
    const char *job = settings->job;
    /* `gradbus run` names the job's own daemon, and that one may be started again. */
    char own[ADDRESS_BYTES];
    endpoint_of_job(own, job);
    if (named)
        return strcmp(named, own) == 0 ? connect_embedded(connection, settings)
                                       : connect_named(connection, named, job);
    int fd = settings->is_embedded
                 ? -ENOENT
                 : endpoint_connect_service(connection->address, connection->timeout_ns);
    int status = fd >= 0 ? connection_greet(connection, fd, job) : GRADBUS_EDAEMON_LOST;
    return status == GRADBUS_EDAEMON_LOST ? connect_embedded(connection, settings) : status;
}

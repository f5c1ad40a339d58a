#include "libclient/conn/discovery.h"

#include <string.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/text.h"
#include "proto/cluster_request.h"
#include "proto/lookup/coordinator.h"
#include "proto/lookup/service.h"

enum { MOST_LAUNCHES = 3, MOST_SERVICE_TRIES = 5, RETRY_US = 1000 };

/* Longer than a job's own daemon outlasts its last client, even on a busy machine. */
#define IDLE_DAEMON_NS (10 * NS_PER_S)

/* Takes over `socket`. `advice` is for a daemon that is not in the job's cluster. */
static int greet(struct connection *connection, int socket, const struct discovery_request *request,
                 const char *advice) {
    int status = connection_greet(connection, socket, request->job);
    if (status < 0 || coordinator_check(request->cluster.coordinator, connection->address,
                                        &connection->daemon) == 0)
        return status;
    fd_close(&connection->socket);
    return ERROR(GRADBUS_EINVAL, "%s; %s", error_text(), advice);
}

static int connect_to(struct connection *connection, const char *named,
                      const struct discovery_request *request) {
    text_copy(connection->address, named, sizeof connection->address);
    int fd = endpoint_connect(named, connection->timeout_ns);
    if (fd >= 0)
        return greet(connection, fd, request,
                     "name a daemon of that cluster, or none (unset GRADBUS_SOCKET)");
    int status = ERROR_SYSTEM(-fd, "no daemon answers at %s", named);
    if (fd == -ENAMETOOLONG)
        return GRADBUS_EINVAL;
    if (status != GRADBUS_ESYSTEM)
        return status;
    return ERROR(GRADBUS_EDAEMON_LOST, "%s; start gradbusd there, or unset GRADBUS_SOCKET",
                 error_text());
}

static int greet_own(struct connection *connection, int socket,
                     const struct discovery_request *request) {
    struct text advice = {0};
    text_append(&advice,
                "give the same %s to all of the job's processes and to "
                "gradbus run, or give this one another GRADBUS_JOB",
                cluster_request_variable(request->cluster.coordinator));
    if (endpoint_is_of_this_user(socket))
        return greet(connection, socket, request, advice.chars);
    close(socket);
    return ERROR(GRADBUS_EDENIED, "another user holds %s; choose another GRADBUS_JOB",
                 connection->address);
}

/* An earlier launch of the same name may have left a daemon that is about to exit. */
static void await_exit_of_other_cluster(const struct connection *connection, const char *asked) {
    struct service own;
    text_copy(own.address, connection->address, ADDRESS_BYTES);
    uint64_t deadline_ns = clock_now_ns() + IDLE_DAEMON_NS;
    while (clock_now_ns() < deadline_ns && service_ask(&own, IDLE_DAEMON_NS) == 0 &&
           !own.info.has_jobs && coordinator_check(asked, own.address, &own.info) < 0)
        usleep(SERVICE_RETRY_US);
}

/* Binding is atomic, so of the ranks that race here exactly one gets to start the daemon. Returns
 * 1 if that was this one. */
static int launch_if_first(const char *address, const struct discovery_request *request) {
    CLEANUP_CLOSE int listener = endpoint_listen(address);
    if (listener == -EADDRINUSE)
        return 0;
    if (listener < 0)
        return ERROR_SYSTEM(-listener, "cannot listen on %s", address);
    pid_t pid;
    int status = launch_daemon(listener, true, &request->cluster, &pid);
    if (status < 0)
        return status;
    while (waitpid(pid, NULL, 0) < 0 && errno == EINTR) {
    }
    return 1;
}

static int connect_embedded(struct connection *connection,
                            const struct discovery_request *request) {
    endpoint_of_job(connection->address, request->job);
    if (*request->cluster.coordinator)
        await_exit_of_other_cluster(connection, request->cluster.coordinator);
    uint64_t deadline_ns = clock_now_ns() + connection->timeout_ns;
    for (int launches = 0; clock_now_ns() < deadline_ns; usleep(RETRY_US)) {
        int fd = endpoint_connect(connection->address, connection->timeout_ns);
        int status;
        if (fd >= 0) {
            /* A daemon that closes the connection was on its way out. */
            status = greet_own(connection, fd, request);
            if (status != GRADBUS_EDAEMON_LOST)
                return status;
            continue;
        }
        if (fd != -ECONNREFUSED)
            return ERROR_SYSTEM(-fd, "cannot connect to %s", connection->address);
        if (launches == MOST_LAUNCHES)
            break;
        status = launch_if_first(connection->address, request);
        if (status < 0)
            return status;
        launches += status;
    }
    return ERROR(GRADBUS_EDAEMON_LOST,
                 "the job's own daemon does not start; set GRADBUS_LOG to a file to see why");
}

static int locate(const struct discovery_request *request, struct service *service) {
    if (request->socket)
        return service_await_named(request->socket, request->timeout_ns);
    const struct launch_cluster *cluster = &request->cluster;
    struct service_request choice = {request->job, cluster->coordinator, cluster->has_key,
                                     request->is_confined, request->timeout_ns};
    return request->is_embedded ? SERVICE_NONE : service_choose(&choice, service);
}

int discovery_connect(struct connection *connection, const struct discovery_request *request) {
    const char *named = request->socket;
    /* `gradbus run` names the job's own daemon, and that one may be started again. */
    char own[ADDRESS_BYTES];
    endpoint_of_job(own, request->job);
    if (named && strcmp(named, own) == 0)
        return connect_embedded(connection, request);
    if (named && (request->is_reconnecting || !endpoint_is_service(named)))
        return connect_to(connection, named, request);
    /* A service may go down between its answer and the connection. */
    int status = GRADBUS_EDAEMON_LOST;
    for (int tries = 0; tries < MOST_SERVICE_TRIES && status == GRADBUS_EDAEMON_LOST; tries++) {
        struct service service;
        status = locate(request, &service);
        if (status != 0)
            return status < 0 ? status : connect_embedded(connection, request);
        status = connect_to(connection, named ? named : service.address, request);
    }
    return status;
}

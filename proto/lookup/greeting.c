#include "proto/lookup/greeting.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/version.h"
#include "proto/socket.h"

int greeting_exchange(int socket, const char *address, const char *job, uint64_t timeout_ns,
                      pid_t *pid, struct daemon_info *info, int *exit_pipe) {
    struct wire_hello hello = {WIRE_MAGIC, WIRE_VERSION, WIRE_VERSION, ""};
    snprintf(hello.job, sizeof hello.job, "%s", job);
    /* A daemon that refuses outright has closed already, but left its reason to be read. */
    socket_send_within(socket, &hello, sizeof hello, timeout_ns);
    if (!socket_await(socket, POLLIN, clock_now_ns() + timeout_ns))
        return ERROR(GRADBUS_ETIMEOUT, "the daemon at %s did not answer in %g s; is it stopped?",
                     address, ns_to_seconds(timeout_ns));
    struct wire_welcome welcome = {0};
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    ssize_t bytes = wire_receive(socket, &welcome, sizeof welcome, &fds);
    if (bytes <= 0)
        return ERROR(GRADBUS_EDAEMON_LOST, "the daemon at %s closed the connection", address);
    if ((size_t)bytes < sizeof welcome || welcome.magic != WIRE_MAGIC)
        return ERROR(GRADBUS_EPROTOCOL, "what listens at %s is not gradbusd", address);
    if (welcome.version != WIRE_VERSION)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "libgradbus %s speaks protocol %d, and the daemon at %s speaks %u; upgrade "
                     "the older one and restart the daemon, or give the job daemons of its own: "
                     "for all its processes, unset GRADBUS_SOCKET and set GRADBUS_EMBEDDED=1, and "
                     "across machines GRADBUS_COORDINATOR",
                     VERSION_TEXT, WIRE_VERSION, address, welcome.version);
    if (welcome.status < 0)
        return ERROR(welcome.status, "the daemon at %s refused: %.*s", address,
                     (int)sizeof welcome.text, welcome.text);
    *pid = welcome.pid;
    if (exit_pipe)
        *exit_pipe = fd_take(&fds.fds[0]);
    memcpy(info, welcome.text, sizeof *info);
    info->coordinator_host[COORDINATOR_HOST_BYTES - 1] = '\0';
    return 0;
}

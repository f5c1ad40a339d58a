#include "proto/lookup/service.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/text.h"
#include "proto/cluster_request.h"
#include "proto/lookup/coordinator.h"
#include "proto/lookup/greeting.h"
#include "proto/lookup/installation.h"
#include "proto/socket.h"

static int explain_refusal(int number, const char *address) {
    int status = ERROR_SYSTEM(number, "no daemon answers at %s", address);
    if (number == ENOENT || number == ECONNREFUSED)
        return GRADBUS_EDAEMON_LOST;
    if (number == ETIMEDOUT)
        return GRADBUS_ETIMEOUT;
    return status == GRADBUS_ENOMEM || status == GRADBUS_ELIMIT ? status : SERVICE_NONE;
}

int service_ask(struct service *service, uint64_t timeout_ns) {
    CLEANUP_CLOSE int fd = endpoint_connect(service->address, timeout_ns);
    if (fd < 0)
        return explain_refusal(-fd, service->address);
    if (endpoint_is_private(service->address) && !endpoint_is_of_this_user(fd))
        return SERVICE_NONE;
    pid_t pid;
    service->info = (struct daemon_info){0};
    return greeting_exchange(fd, service->address, "", MAX(timeout_ns, LEAST_PATIENCE_NS), &pid,
                             &service->info, NULL);
}

static int await(struct service *service, uint64_t timeout_ns) {
    const char *address = service->address;
    uint64_t patience_ns = MIN(timeout_ns, SERVICE_PATIENCE_NS);
    uint64_t deadline_ns = clock_now_ns() + patience_ns;
    int status;
    while ((status = service_ask(service, timeout_ns)) == GRADBUS_EDAEMON_LOST) {
        if (!installation_exists(address))
            return SERVICE_NONE;
        const char *scope = strcmp(address, SYSTEM_SOCKET) == 0 ? "" : " --user";
        if (clock_now_ns() >= deadline_ns)
            return ERROR(status,
                         "the service is installed, but has been down for %g s (%s); start it "
                         "(systemctl%s restart gradbus), or disable it and remove that socket, or "
                         "set GRADBUS_EMBEDDED=1 for all of the job's processes",
                         ns_to_seconds(patience_ns), error_text(), scope);
        usleep(SERVICE_RETRY_US);
    }
    return status;
}

int service_await_named(const char *address, uint64_t timeout_ns) {
    if (!endpoint_is_service(address))
        return 0;
    struct service service;
    text_copy(service.address, address, ADDRESS_BYTES);
    int status = await(&service, timeout_ns);
    return MIN(status, 0);
}

/* A user's service that is down is not passed over, since the job's other processes may be there.
 */
static int find(struct service *service, uint64_t timeout_ns) {
    int status =
        endpoint_of_user_service(service->address) ? await(service, timeout_ns) : SERVICE_NONE;
    if (status != SERVICE_NONE)
        return status;
    text_copy(service->address, SYSTEM_SOCKET, ADDRESS_BYTES);
    return await(service, timeout_ns);
}

int service_choose(const struct service_request *request, struct service *service) {
    /* A job that began without the service stays together when that comes, or is upgraded. */
    endpoint_of_job(service->address, request->job);
    int status = service_ask(service, request->timeout_ns);
    if (status == GRADBUS_ETIMEOUT)
        return status;
    if (status == 0 && service->info.has_jobs)
        return SERVICE_NONE;

    status = find(service, request->timeout_ns);
    bool can_join_cluster = *request->coordinator && request->has_key;
    bool stays_whole = *request->coordinator ? can_join_cluster : request->is_confined;
    /* Nothing tells whether a service of another version is in a cluster, or has this job. */
    if (status == GRADBUS_EUNSUPPORTED && stays_whole)
        return SERVICE_NONE;
    if (status != 0 ||
        coordinator_check(request->coordinator, service->address, &service->info) == 0)
        return status;
    if (can_join_cluster)
        return SERVICE_NONE;
    return ERROR(
        GRADBUS_EINVAL,
        "%s; set GRADBUS_KEY_FILE, so that a daemon of the job's own can join, or unset %s",
        error_text(), cluster_request_variable(request->coordinator));
}

int service_of_environment(struct service *service) {
    *service = (struct service){0};
    const char *named = environment_text("GRADBUS_SOCKET");
    uint64_t timeout_ns = DEFAULT_TIMEOUT_NS;
    int is_embedded = 0;
    int status = environment_timeout(&timeout_ns);
    if (status == 0)
        status = environment_switch("GRADBUS_EMBEDDED", &is_embedded);
    if (status == 0 && named)
        status = service_await_named(named, timeout_ns);
    if (status < 0)
        return status;
    if (!named)
        return is_embedded ? SERVICE_NONE : find(service, timeout_ns);
    /* Connecting will say what is wrong with it, or start the daemon of `gradbus run` again. */
    text_copy(service->address, named, ADDRESS_BYTES);
    status = service_ask(service, timeout_ns);
    return status == GRADBUS_ETIMEOUT ? status : 0;
}

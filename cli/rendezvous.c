#include "cli/rendezvous.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/environment.h"
#include "base/text.h"
#include "daemon/config/cluster_key.h"
#include "proto/cluster_request.h"
#include "proto/endpoint.h"
#include "proto/launch.h"
#include "proto/lookup/service.h"

#define CONNECT_NS (5 * NS_PER_S)
#define DAEMON_EXIT_NS (2 * NS_PER_S)

static void set_number(const char *name, uint32_t value) {
    char text[16];
    snprintf(text, sizeof text, "%u", value);
    setenv(name, text, 1);
}

/* Inside a rank of another launch, GRADBUS_JOB names that launch's job and is ignored. */
static const char *named_job(void) {
    return environment_text("GRADBUS_RANK") ? NULL : environment_text("GRADBUS_JOB");
}

static int name_job(struct rendezvous *rendezvous) {
    const char *named = named_job();
    if (named && strlen(named) >= NAME_BYTES)
        return ERROR(GRADBUS_EINVAL, "GRADBUS_JOB is longer than %d bytes", NAME_BYTES - 1);
    uint64_t nonce = clock_now_ns();
    if (named)
        text_copy(rendezvous->job, named, sizeof rendezvous->job);
    else if (getrandom(&nonce, sizeof nonce, 0) >= 0)
        snprintf(rendezvous->job, sizeof rendezvous->job, "run-%d-%08" PRIx32, getpid(),
                 (uint32_t)nonce);
    else
        return ERROR_SYSTEM(errno, "cannot name the job");
    return 0;
}

/* Returns a socket that holds a free port on loopback, or a negative errno. */
static int reserve_port(uint32_t *port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = endpoint_reserve_port((struct sockaddr *)&address, sizeof address);
    *port = ntohs(address.sin_port);
    return fd;
}

static void describe_job(const struct rendezvous *rendezvous) {
    static const char *const sizes[] = {"GRADBUS_WORLD_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE"};
    for (size_t index = 0; index < ARRAY_LENGTH(sizes); index++)
        set_number(sizes[index], rendezvous->ranks);
    setenv("GRADBUS_JOB", rendezvous->job, 1);
    setenv("TORCHELASTIC_RUN_ID", rendezvous->job, 1);
    set_number("TORCHELASTIC_MAX_RESTARTS", rendezvous->max_restarts);
    setenv("TORCHELASTIC_USE_AGENT_STORE", "False", 1);
    setenv("ROLE_NAME", "default", 1);
    set_number("GROUP_WORLD_SIZE", rendezvous->node_count);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    /* For programs that meet through PyTorch's store. It falls back on PyTorch's own default. */
    uint32_t port;
    CLEANUP_CLOSE int fd = reserve_port(&port);
    set_number("MASTER_PORT", fd < 0 ? 29500 : port);
    setenv("PYTHONUNBUFFERED", "1", 0);
    if (rendezvous->ranks > 1)
        setenv("OMP_NUM_THREADS", "1", 0);
}

static struct text name_of(uint32_t node) {
    struct text name = {0};
    text_append(&name, "node%u", node);
    return name;
}

static void socket_of_node(const struct rendezvous *rendezvous, uint32_t node,
                           char address[static ADDRESS_BYTES]) {
    endpoint_of_job_on(address, rendezvous->job, name_of(node).chars);
}

/* Each node gets a block of ranks, and the first nodes take one more if some are left over. */
static uint32_t first_rank_of(const struct rendezvous *rendezvous, uint32_t node) {
    return node * (rendezvous->ranks / rendezvous->node_count) +
           MIN(node, rendezvous->ranks % rendezvous->node_count);
}

void rendezvous_set_rank_variables(const struct rendezvous *rendezvous, uint32_t rank,
                                   uint32_t restarts) {
    set_number("GRADBUS_RANK", rank);
    set_number("RANK", rank);
    set_number("ROLE_RANK", rank);
    set_number("TORCHELASTIC_RESTART_COUNT", restarts);
    uint32_t node = 0;
    while (first_rank_of(rendezvous, node + 1) <= rank)
        node++;
    set_number("GROUP_RANK", node);
    set_number("LOCAL_RANK", rank - first_rank_of(rendezvous, node));
    set_number("LOCAL_WORLD_SIZE",
               first_rank_of(rendezvous, node + 1) - first_rank_of(rendezvous, node));
    if (rendezvous->has_local_nodes) {
        char address[ADDRESS_BYTES];
        socket_of_node(rendezvous, node, address);
        setenv("GRADBUS_SOCKET", address, 1);
    }
}

static int start_daemon(struct rendezvous *rendezvous) {
    /* Use the address of the job's embedded daemon, so that other processes of the job find it. */
    char address[ADDRESS_BYTES];
    endpoint_of_job(address, rendezvous->job);
    CLEANUP_CLOSE int listener = endpoint_listen(address);
    if (listener == -EADDRINUSE && rendezvous->has_mps)
        return ERROR(GRADBUS_EINVAL,
                     "--mps needs a daemon of the launch's own, but the job %s has one already; "
                     "choose another GRADBUS_JOB",
                     rendezvous->job);
    if (listener == -EADDRINUSE) {
        unsetenv("GRADBUS_SOCKET");
        setenv("GRADBUS_EMBEDDED", "1", 1);
        return 0;
    }
    if (listener < 0)
        return ERROR_SYSTEM(-listener, "cannot listen on %s", address);
    setenv("GRADBUS_SOCKET", address, 1);
    return launch_daemon(listener, false, NULL, &rendezvous->daemons[0]);
}

static int start_node(struct rendezvous *rendezvous, uint32_t node, const char *coordinator) {
    char address[ADDRESS_BYTES];
    socket_of_node(rendezvous, node, address);
    CLEANUP_CLOSE int listener = endpoint_listen(address);
    if (listener == -EADDRINUSE)
        return ERROR(GRADBUS_EINVAL,
                     "the job %s has local nodes already; choose another GRADBUS_JOB",
                     rendezvous->job);
    if (listener < 0)
        return ERROR_SYSTEM(-listener, "cannot listen on %s", address);
    /* NCCL refuses two ranks on one GPU unless it takes them for different hosts. */
    struct text host = {0};
    text_append(&host, "%s-%s", name_of(node).chars, rendezvous->job);
    setenv("NCCL_HOSTID", host.chars, 1);
    setenv("GRADBUS_NODE", name_of(node).chars, 1);
    setenv("GRADBUS_LISTEN", node == 0 ? coordinator : "127.0.0.1:0", 1);
    return launch_daemon(listener, false, NULL, &rendezvous->daemons[node]);
}

/* A cluster on this machine: a private daemon for each node, talking over loopback. It leaves no
 * cluster setting in the environment. */
static int start_local_nodes(struct rendezvous *rendezvous) {
    static const char *const settings[] = {"GRADBUS_COORDINATOR", "GRADBUS_KEY", "GRADBUS_NODE",
                                           "GRADBUS_LISTEN", "NCCL_HOSTID"};
    char key[KEY_TEXT_BYTES];
    int status = key_generate(key);
    if (status < 0)
        return status;
    uint32_t port;
    int fd = rendezvous->port_reservation = reserve_port(&port);
    if (fd < 0)
        return ERROR_SYSTEM(-fd, "cannot get a port on 127.0.0.1 for --local-nodes");
    struct text coordinator = {0};
    text_append(&coordinator, "127.0.0.1:%u", port);
    const char *inherited = getenv("NCCL_HOSTID");
    struct text ranks_host = {0};
    text_append(&ranks_host, "%s", inherited ? inherited : "");
    unsetenv("GRADBUS_KEY_FILE");
    setenv("GRADBUS_KEY", key, 1);
    setenv("GRADBUS_COORDINATOR", coordinator.chars, 1);
    for (uint32_t node = 0; status == 0 && node < rendezvous->node_count; node++)
        status = start_node(rendezvous, node, coordinator.chars);
    for (size_t index = 0; index < ARRAY_LENGTH(settings); index++)
        unsetenv(settings[index]);
    if (inherited)
        setenv("NCCL_HOSTID", ranks_host.chars, 1);
    return status;
}

static int check_named(const char *named, uint64_t timeout_ns) {
    int status = service_await_named(named, timeout_ns);
    if (status < 0)
        return status;
    CLEANUP_CLOSE int fd = endpoint_connect(named, CONNECT_NS);
    return fd < 0 ? ERROR_SYSTEM(-fd, "no daemon answers at %s (GRADBUS_SOCKET)", named) : 0;
}

static int find_daemon(struct rendezvous *rendezvous) {
    const char *named = environment_text("GRADBUS_SOCKET");
    if (named && rendezvous->has_mps)
        return ERROR(GRADBUS_EINVAL, "--mps needs a daemon of the launch's own, but GRADBUS_SOCKET "
                                     "names another; drop one of them");
    uint64_t timeout_ns = DEFAULT_TIMEOUT_NS;
    int status = environment_timeout(&timeout_ns);
    if (status < 0 || named)
        return status < 0 ? status : check_named(named, timeout_ns);
    int is_embedded = 0;
    struct launch_cluster cluster;
    status = environment_switch("GRADBUS_EMBEDDED", &is_embedded);
    if (status == 0)
        status = launch_cluster_init(&cluster, NULL, NULL);
    if (status < 0)
        return status;
    struct service service;
    struct service_request request = {rendezvous->job, cluster.coordinator, cluster.has_key,
                                      !named_job(), timeout_ns};
    status = is_embedded || rendezvous->has_mps ? SERVICE_NONE : service_choose(&request, &service);
    rendezvous->needs_daemon = status == SERVICE_NONE;
    if (status == 0)
        setenv("GRADBUS_SOCKET", service.address, 1);
    return MIN(status, 0);
}

int rendezvous_check_nodes(const struct launch *launch) {
    if (launch->local_nodes <= launch->ranks)
        return 0;
    return ERROR(GRADBUS_EINVAL, "--local-nodes is %d, but there are ranks for only %d",
                 (int)launch->local_nodes, (int)launch->ranks);
}

int rendezvous_plan(struct rendezvous *rendezvous, const struct launch *launch) {
    *rendezvous = (struct rendezvous){
        .ranks = (uint32_t)launch->ranks,
        .max_restarts = launch->max_restarts,
        .node_count = (uint32_t)MAX(launch->local_nodes, 1),
        .has_local_nodes = launch->local_nodes > 0,
        .has_mps = launch->has_mps,
        .port_reservation = -1,
    };
    int status = name_job(rendezvous);
    if (status == 0 && rendezvous->has_local_nodes && cluster_request_is_in_environment())
        return ERROR(GRADBUS_EINVAL,
                     "--local-nodes makes a cluster of its own, and "
                     "%s asks for another; drop one of them",
                     environment_text("GRADBUS_ETCD") ? "GRADBUS_ETCD" : "GRADBUS_COORDINATOR");
    return status < 0 || rendezvous->has_local_nodes ? status : find_daemon(rendezvous);
}

int rendezvous_open(struct rendezvous *rendezvous) {
    int status = rendezvous->has_local_nodes ? start_local_nodes(rendezvous)
                 : rendezvous->needs_daemon  ? start_daemon(rendezvous)
                                             : 0;
    if (status == 0)
        describe_job(rendezvous);
    return status;
}

void rendezvous_close(struct rendezvous *rendezvous) {
    for (uint32_t node = 0; node < rendezvous->node_count; node++) {
        if (rendezvous->daemons[node]) {
            kill(rendezvous->daemons[node], SIGCONT);
            kill(rendezvous->daemons[node], LAUNCH_RELEASE_SIGNAL);
        }
    }
    uint64_t deadline_ns = clock_now_ns() + DAEMON_EXIT_NS;
    for (uint32_t node = 0; node < rendezvous->node_count; node++)
        while (rendezvous->daemons[node] &&
               waitpid(rendezvous->daemons[node], NULL, WNOHANG) == 0 &&
               clock_now_ns() < deadline_ns)
            usleep(500);
    fd_close(&rendezvous->port_reservation);
}

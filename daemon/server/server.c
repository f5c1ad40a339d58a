#include "daemon/server/server.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/version.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/client.h"
#include "daemon/core/group.h"
#include "daemon/gpu/job_gpu.h"
#include "daemon/gpu/worker_supervisor.h"
#include "daemon/monitor/archive.h"
#include "daemon/monitor/job_history.h"
#include "daemon/monitor/monitor_connection.h"
#include "daemon/server/cluster_dispatch.h"
#include "daemon/server/connection.h"
#include "daemon/server/reload.h"
#include "kernels/cpu/cpu.h"
#include "proto/launch.h"
#include "shm/wait_ring.h"

enum { ACCEPT_BATCH = 32 };

#define IDLE_EXIT_NS NS_PER_S

static void on_idle(struct loop_timer *timer) {
    struct server *server = CONTAINER_OF(timer, struct server, idle);
    server->has_retired = !server->options->launcher;
    loop_stop(server->core.loop);
}

/* A launched daemon exits once it has no clients, and no other node needs it. A monitor that keeps
 * looking does not keep the daemon. */
static void on_activity_changed(struct core *core) {
    struct server *server = server_of(core);
    bool has_work = !list_is_empty(&server->core.jobs) || !list_is_empty(&server->internodes.all) ||
                    !registry_is_empty(&server->registry);
    bool is_idle = !has_work && list_is_empty(&server->core.clients);
    if (server->had_work)
        server->last_work_ns = clock_now_ns();
    server->had_work = has_work;
    if (server->engines)
        engines_set_shared(server->engines, server->core.jobs.next != server->core.jobs.previous);
    if (is_idle && server->is_released)
        loop_timer_start(server->core.loop, &server->idle, 0);
    else if (is_idle && server->options->launcher == LAUNCHER_LIBRARY)
        loop_timer_set(server->core.loop, &server->idle, server->last_work_ns + IDLE_EXIT_NS);
    else
        loop_timer_stop(&server->idle);
}

static void on_signal(struct loop_watch *watch) {
    struct server *server = CONTAINER_OF(watch, struct server, signals);
    struct signalfd_siginfo info;
    if (read(watch->fd, &info, sizeof info) != sizeof info)
        return;
    if (info.ssi_signo == SIGTERM || info.ssi_signo == SIGINT)
        loop_stop(server->core.loop);
    if (info.ssi_signo == SIGCHLD)
        worker_supervisors_reap(&server->supervisors);
    if (info.ssi_signo == SIGHUP && !server->options->launcher)
        reload_start(server);
    if (info.ssi_signo == LAUNCH_RELEASE_SIGNAL && server->listener.is_inherited) {
        log_line(LOG_INFO, "will exit once there is no job");
        server->is_released = true;
        on_activity_changed(&server->core);
    }
}

static void refuse_for_lack_of_descriptors(struct server *server) {
    fd_close(&server->spare_fd);
    int fd = accept4(server->connections.fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd >= 0) {
        client_refuse(fd, ERROR(GRADBUS_ELIMIT,
                                "the daemon has run out of file descriptors; raise its ulimit -n"));
        close(fd);
    }
    server->spare_fd = eventfd(0, EFD_CLOEXEC);
}

static void on_connection(struct loop_watch *watch) {
    struct server *server = CONTAINER_OF(watch, struct server, connections);
    /* Another thread may have taken its number during a refusal. */
    if (server->spare_fd < 0)
        server->spare_fd = eventfd(0, EFD_CLOEXEC);
    for (int count = 0; count < ACCEPT_BATCH; count++) {
        int fd = accept4(watch->fd, NULL, NULL, SOCK_CLOEXEC);
        if (fd < 0) {
            if (errno == EMFILE || errno == ENFILE)
                refuse_for_lack_of_descriptors(server);
            return;
        }
        if (server->options->bad_setting.status < 0) {
            error_restore(&server->options->bad_setting.error);
            client_refuse(fd, server->options->bad_setting.status);
            close(fd);
        } else {
            connection_accept(server, fd);
        }
    }
}

static int watch_signals(struct server *server) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, LAUNCH_RELEASE_SIGNAL);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    server->signals.fd = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (server->signals.fd < 0)
        return ERROR_SYSTEM(errno, "cannot create a signalfd");
    return loop_watch(server->core.loop, &server->signals);
}

/* `gradbus run` listened on the socket, so the socket can tell whether that is still the parent. */
static void follow_launcher(struct server *server) {
    struct ucred launcher = {0};
    socklen_t bytes = sizeof launcher;
    prctl(PR_SET_PDEATHSIG, LAUNCH_RELEASE_SIGNAL);
    getsockopt(server->connections.fd, SOL_SOCKET, SO_PEERCRED, &launcher, &bytes);
    server->is_released = launcher.pid != getppid();
}

static int join_cluster(struct server *server) {
    struct options *options = server->options;
    if (options->bad_setting.status < 0)
        return 0;
    int status =
        cluster_new(options, server->core.loop, &server->cluster_events, &server->core.cluster);
    if (status == 0 || !options->launcher)
        return status;
    options->bad_setting = (struct bad_setting){status, error_save()};
    return 0;
}

static int start(struct server *server) {
    const struct options *options = server->options;
    int status = watch_signals(server);
    if (status == 0)
        status =
            engines_new(options->engines, core_waits_in_io_uring(&server->core), &server->engines);
    server->registry.engines = server->engines;
    if (status == 0)
        status = join_cluster(server);
    if (status < 0)
        return status;
    int fd = listener_open(&server->listener, options);
    if (fd < 0)
        return fd;
    server->connections.fd = fd;
    if (options->launcher == LAUNCHER_RUN)
        follow_launcher(server);
    if (!options->launcher)
        server->monitor.archive = archive_open(&server->monitor, server->listener.address);
    status = loop_watch(server->core.loop, &server->connections);
    if (status < 0)
        return status;
    status = exporter_new(&server->monitor, &options->metrics, &server->exporter);
    if (status < 0 && !server->listener.is_inherited)
        return status;
    /* A service has nobody at hand to correct it, and its jobs matter more. */
    if (status < 0)
        log_line(LOG_ERR, "%s; a reload tries again", error_text());
    server->last_work_ns = clock_now_ns();
    on_activity_changed(&server->core);
    log_line(LOG_INFO, "version %s listening on %s (%s, %s, %u engines, at most %s)", VERSION_TEXT,
             server->listener.address, loop_name(server->core.loop), cpu_selected()->name,
             options->engines, text_of_size(options->memory_limit_bytes).chars);
    if (!options->launcher)
        systemd_tell_ready("serving");
    return 0;
}

static void stop(struct server *server) {
    server->core.is_stopping = true;
    if (!server->options->launcher)
        systemd_deinit(&server->systemd);
    exporter_free(server->exporter);
    monitor_connections_stop(&server->monitor);
    listener_remove(&server->listener);
    loop_close(server->core.loop, &server->connections);
    /* Before any client goes, so that its peers do not take the blame. */
    LIST_FOR_EACH (link, &server->core.jobs)
        job_fail(CONTAINER_OF(link, struct job, link), GRADBUS_EDAEMON_LOST,
                 "the daemon was shut down");
    registry_stop(&server->registry);
    while (!list_is_empty(&server->core.clients))
        client_drop(CONTAINER_OF(server->core.clients.next, struct client, link),
                    "was disconnected");
    internode_stop_all(&server->internodes);
    worker_supervisors_stop(&server->supervisors);
    if (server->engines)
        engines_free(server->engines);
    server->engines = server->registry.engines = NULL;
    loop_run_posted(server->core.loop);
    pager_finish(&server->core.pager);
    pager_finish(&server->core.urgent_pager);
    pager_finish(&server->reader);
    loop_run_posted(server->core.loop);
    archive_close(server->monitor.archive);
    cluster_free(server->core.cluster);
    cluster_dispatch_clear(server);
    job_histories_expire(&server->monitor, NEVER_NS);
    loop_timer_stop(&server->idle);
    loop_close(server->core.loop, &server->signals);
    fd_close(&server->spare_fd);
}

/* In this order, a job's GPU worker is dismissed before the job's record is written. */
static int on_job_created(struct job *job) {
    struct server *server = server_of(job->core);
    int status = job_gpu_new(job, &server->supervisors);
    return status < 0 ? status : job_history_new(&server->monitor, job);
}

static int on_group_spans_nodes(struct group *group, const struct rank_table *rank_table) {
    return internode_new(&server_of(group->job->core)->internodes, group, rank_table);
}

static int on_channel_created(struct channel *channel) {
    const struct group *group = channel->group;
    return group->placement ? internode_add_channel(channel)
                            : engines_add_channel(server_of(group->job->core)->engines, channel);
}

static const struct core_hooks hooks = {
    .job_created = on_job_created,
    .group_spans_nodes = on_group_spans_nodes,
    .channel_created = on_channel_created,
    .activity_changed = on_activity_changed,
};

int server_run(struct options *options, const struct command_line *command_line) {
    timebase_start();
    struct server server = {
        .command_line = command_line,
        .options = options,
        .internodes.started = cluster_dispatch_early,
        .cluster_events = cluster_dispatch_events,
        .connections = {.fd = -1, .ready = on_connection},
        .signals = {.fd = -1, .ready = on_signal},
    };
    struct loop *loop;
    int status = loop_new(options->loop, &loop);
    if (status < 0)
        return status;
    server.spare_fd = eventfd(0, EFD_CLOEXEC);
    core_init(&server.core, &hooks, options, loop);
    /* The pipe is never closed, since ranks take its end to mean that no engine runs. */
    if (options->loop != LOOP_EPOLL && wait_ring_probe() == 0 &&
        pipe2(server.core.exit_pipe, O_CLOEXEC) < 0)
        log_line(LOG_NOTICE, "ranks will not wait through io_uring: %s", strerror(errno));
    list_init(&server.supervisors);
    list_init(&server.internodes.all);
    list_init(&server.early_messages);
    join_registry_init(&server.join_registry, &server.core);
    registry_init(&server.registry, &server.core);
    monitor_init(&server.monitor, &server.core, &server.registry);
    /* A launched daemon may have inherited the variables of the service that its rank is in. */
    if (!options->launcher)
        systemd_init(&server.systemd, loop);
    loop_timer_init(&server.idle, on_idle);
    pager_init(&server.reader, loop);
    status = start(&server);
    if (status == 0)
        status = loop_run(loop);
    stop(&server);
    loop_free(loop);
    return status == 0 && server.has_retired ? SERVER_RETIRED : status;
}

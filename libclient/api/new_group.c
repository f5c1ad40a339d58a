/* Join, split and shrink. The daemon answers each at once with a socket, on which the group arrives
 * when all ranks have come. */
#include <sys/timerfd.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/resources.h"
#include "base/running_clock.h"
#include "libclient/api/group.h"
#include "libclient/api/options.h"
#include "libclient/core/interruption.h"
#include "libclient/core/request.h"
#include "libclient/core/sites.h"
#include "proto/lookup/identity.h"

/* Sleeps grow with the group, or waiting ranks would leave no CPU for those that have yet to
 * come. */
enum { RANKS_PER_NAP = 64 };

struct group_request {
    gradbus_request request;
    int reply_socket;
    int timer; /* for the next look; -1 unless the request is watched */
    uint64_t due_ns, nap_ns, looked_ns;
    uint64_t group_timeout_ns;
    gradbus_group **group;
    gradbus_group *parent; /* NULL for a join */
    char name[NAME_BYTES]; /* of a join */
    struct text what;
};

static int explain(const struct group_request *group_request, int status) {
    return status < 0 ? ERROR(status, "%s: %s", group_request->what.chars, error_text()) : status;
}

/* The others must not be left waiting for this rank. Returns whether a reply will still come. */
static bool withdraw(const struct group_request *group_request) {
    struct connection *connection = &group_request->request.client->connection;
    if (group_request->parent && !group_page_has_failed(&group_request->parent->group_page))
        return gradbus_abort(group_request->parent, "it was interrupted") == 0;
    return !group_request->parent &&
           connection_tell_text(connection, WIRE_WITHDRAW, 0, group_request->name);
}

/* A long gap between two looks may mean that the job was suspended, and the daemon's timer too. */
static void allow_for_suspension(struct group_request *group_request, uint64_t usual_ns) {
    uint64_t now_ns = clock_now_ns();
    uint64_t gap_ns = now_ns - group_request->looked_ns;
    if (gap_ns > usual_ns + RUNNING_CLOCK_SLACK_NS)
        group_request->due_ns += gap_ns - usual_ns;
    group_request->looked_ns = now_ns;
}

/* As a caller that waits does, it looks often enough to notice a suspension. */
static void set_timer(const struct group_request *group_request) {
    struct itimerspec time = {.it_value = ns_to_timespec(group_request->nap_ns)};
    timerfd_settime(group_request->timer, 0, &time, NULL);
}

static void unwatch(struct group_request *group_request) {
    const struct completions *completions = &group_request->request.client->completions;
    completions_unwatch_fd(completions, group_request->reply_socket);
    completions_unwatch_fd(completions, group_request->timer);
    fd_close(&group_request->timer);
}

static int watch(gradbus_request *request) {
    struct group_request *group_request = CONTAINER_OF(request, struct group_request, request);
    if (group_request->timer >= 0)
        return 0;
    group_request->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (group_request->timer < 0)
        return ERROR_SYSTEM(errno, "cannot create a timer");
    set_timer(group_request);
    int status = completions_watch_fd(&request->client->completions, group_request->timer);
    if (status == 0)
        status = completions_watch_fd(&request->client->completions, group_request->reply_socket);
    if (status < 0)
        unwatch(group_request);
    return status;
}

/* If the wait is interrupted, the group may have been formed just before the withdrawal. It is then
 * the caller's. */
static int receive_reply(struct group_request *group_request, bool waits, struct wire_reply *reply,
                         struct wire_fds *fds) {
    for (bool has_withdrawn = false;;) {
        bool naps = waits || group_request->timer >= 0;
        allow_for_suspension(group_request,
                             naps ? group_request->nap_ns : group_request->group_timeout_ns / 4);
        int status = connection_await_reply(
            &group_request->request.client->connection, group_request->reply_socket,
            waits ? clock_now_ns() + group_request->nap_ns : 0, group_request->due_ns, reply, fds);
        if (status != CONNECTION_NOT_YET || !waits)
            return status < 0 && has_withdrawn ? ERROR(GRADBUS_EABORTED, "it was interrupted")
                                               : status;
        if (!has_withdrawn && interruption_is_due() && !(has_withdrawn = withdraw(group_request)))
            return ERROR(GRADBUS_EABORTED, "it was interrupted");
    }
}

static int advance(gradbus_request *request, bool waits, bool *done) {
    struct group_request *group_request = CONTAINER_OF(request, struct group_request, request);
    gradbus_client *client = request->client;
    struct wire_reply reply = {0};
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = receive_reply(group_request, waits, &reply, &fds);
    *done = status != CONNECTION_NOT_YET;
    if (group_request->timer >= 0 && *done)
        unwatch(group_request);
    else if (group_request->timer >= 0)
        set_timer(group_request);
    if (!*done)
        return 0;
    close(group_request->reply_socket);
    /* The rank is in the group even if the descriptor did not arrive, and has to leave it. */
    if ((status == 0 || fds.truncated) && reply.group.size) {
        int created = group_enter(client, &reply, fds.fds[0], group_request->group_timeout_ns,
                                  group_request->group);
        status = fds.truncated ? ERROR_SYSTEM(EMFILE, "cannot receive the group") : created;
    }
    status = explain(group_request, status);
    if (group_request->parent)
        group_unref(group_request->parent);
    free(group_request);
    client_unref(client);
    return status;
}

/* With no `started`, waits for the group. */
static int start(const struct group_request *plan, struct wire_request *request,
                 gradbus_request **started) {
    gradbus_client *client = plan->request.client;
    if (sched_getaffinity(0, sizeof request->meet.cpus, &request->meet.cpus) < 0)
        memset(&request->meet.cpus, 0xff, sizeof request->meet.cpus);
    request->site = sites_text_of_scope();
    request->meet.cpu_quota = resources_cpu_quota();
    struct group_request *group_request = malloc(sizeof *group_request);
    struct wire_reply reply = {0};
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = group_request ? connection_ask(&client->connection, request,
                                                request->meet.timeout_ns, &reply, &fds)
                               : ERROR_NO_MEMORY();
    if (status < 0) {
        /* The daemon counts the rank as arrived, although the socket for its reply was lost. */
        if (fds.truncated && reply.group.member)
            connection_tell_text(&client->connection, WIRE_WITHDRAW, reply.group.member,
                                 plan->name);
        free(group_request);
        return explain(plan, status);
    }
    *group_request = *plan;
    group_request->request.advance = advance;
    group_request->request.watch = watch;
    group_request->timer = -1;
    group_request->reply_socket = fd_take(&fds.fds[0]);
    group_request->looked_ns = clock_now_ns();
    group_request->due_ns = group_request->looked_ns + request->meet.timeout_ns;
    uint32_t size = plan->parent ? plan->parent->size : (uint32_t)request->meet.size;
    group_request->nap_ns = INTERRUPTION_INTERVAL_NS * divide_up(size, RANKS_PER_NAP);
    client_ref(client);
    if (group_request->parent)
        group_ref(group_request->parent);
    if (!started)
        return gradbus_wait(&group_request->request);
    *started = &group_request->request;
    return 0;
}

static int clear_results(gradbus_group **group, gradbus_request **request) {
    if (request)
        *request = NULL;
    if (!group)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the group");
    *group = NULL;
    return 0;
}

static int describe_join(const gradbus_join_options *options, struct wire_request *request) {
    request->meet.options = (uint32_t)options->flags & GROUP_OPTIONS;
    bool has_rank = options->flags & GRADBUS_JOIN_RANK;
    if (options->rank && !has_rank)
        return ERROR(GRADBUS_EINVAL, "a rank is given without the flag GRADBUS_JOIN_RANK");
    int32_t rank = 0;
    int32_t size = 0;
    int status = has_rank && options->world_size ? 0 : identity_rank(&rank, &size);
    if (status < 0)
        return status;
    request->meet.rank = rank = has_rank ? options->rank : rank;
    request->meet.size = size = options->world_size ? options->world_size : size;
    if (size > MAX_RANKS)
        return ERROR(GRADBUS_ELIMIT, "a group has at most %d ranks, not %d", MAX_RANKS, size);
    if (rank < 0 || rank >= size)
        return ERROR(GRADBUS_EINVAL, "rank %d is out of range for a group of %d", rank, size);
    return 0;
}

static int join(gradbus_client *client, const gradbus_join_options *given, gradbus_group **group,
                gradbus_request **started) {
    gradbus_join_options options;
    struct wire_request request = {.type = WIRE_JOIN, .text = ""};
    int status = clear_results(group, started);
    if (status == 0)
        status = client_check_usable(client);
    if (status == 0)
        status = options_read_join(given, &options);
    if (status == 0)
        status = options_copy_name("a group", options.name ? options.name : "world",
                                   request.meet.name, NAME_BYTES);
    if (status == 0)
        status = describe_join(&options, &request);
    if (status < 0)
        return status;
    request.meet.timeout_ns =
        options.timeout_ms ? ms_to_ns(options.timeout_ms) : client->settings.discovery.timeout_ns;
    struct group_request plan = {
        .request.client = client, .group_timeout_ns = request.meet.timeout_ns, .group = group};
    text_copy(plan.name, request.meet.name, sizeof plan.name);
    text_append(&plan.what, "join of group \"%s\"", request.meet.name);
    return start(&plan, &request, started);
}

int gradbus_join(gradbus_client *client, const gradbus_join_options *options,
                 gradbus_group **group) {
    SITE_SCOPE();
    return join(client, options, group, NULL);
}

int gradbus_join_start(gradbus_client *client, const gradbus_join_options *options,
                       gradbus_group **group, gradbus_request **request) {
    SITE_SCOPE();
    if (!request)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the request");
    return join(client, options, group, request);
}

static int derive(gradbus_group *parent, struct wire_request *request, gradbus_group **group,
                  const gradbus_call *given) {
    gradbus_call call;
    int status =
        (request->type == WIRE_SHRINK ? options_read_shrink : options_read_call)(given, &call);
    if (status == 0)
        status = clear_results(group, call.request);
    if (status == 0)
        status = group_check_usable(parent);
    if (status < 0)
        return status;
    if (request->type == WIRE_SHRINK) {
        gradbus_abort(parent, "it is shrinking the group");
        group_settle(parent);
        request->meet.options = call.flags & GRADBUS_CALL_MINORITY;
    }
    request->member = parent->member;
    request->meet.timeout_ns = group_timeout_ns(parent, &call);
    struct group_request plan = {.request.client = parent->client,
                                 .group_timeout_ns = parent->timeout_ns,
                                 .group = group,
                                 .parent = parent};
    text_append(&plan.what, "%s of group \"%s\"", request->type == WIRE_SHRINK ? "shrink" : "split",
                parent->group_page.name);
    return start(&plan, request, call.request);
}

int gradbus_split(gradbus_group *parent, int color, int key, gradbus_group **group,
                  const gradbus_call *call) {
    SITE_SCOPE();
    struct wire_request request = {.type = WIRE_SPLIT, .text = ""};
    request.meet.color = color;
    request.meet.key = key;
    return derive(parent, &request, group, call);
}

int gradbus_shrink(gradbus_group *parent, gradbus_group **group, const gradbus_call *call) {
    SITE_SCOPE();
    return derive(parent, &(struct wire_request){.type = WIRE_SHRINK, .text = ""}, group, call);
}

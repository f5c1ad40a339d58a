#include "daemon/rendezvous.h"

#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/log.h"
#include "daemon/muster.h"
#include "daemon/server.h"

enum { MAX_GROUPS_PER_CLIENT = 4096 };

/* A failed join is remembered for this long, so that ranks which come a moment later learn of it
 * and do not wait out their timeout. */
#define FAILURE_MEMORY_NS (10 * NS_PER_S)

struct applicant {
    struct rendezvous *rendezvous;
    struct client *client;
    struct list link; /* in the client's applicants */
    uint32_t rank;
    int ticket;
    uint64_t timeout_ns;
    struct loop_timer deadline;
};

struct rendezvous {
    enum wire_type type;
    struct job *job;
    struct group *parent;
    struct list link; /* in the job's joins */
    char name[NAME_BYTES];
    struct muster muster;

    /* For a join that has failed. */
    int status;
    uint64_t failure_id;
    struct rank_set told;
    char text[ERROR_TEXT_BYTES];
    struct loop_timer expiry;

    struct applicant *applicants[]; /* by rank */
};

static void rendezvous_free(struct rendezvous *rendezvous) {
    if (rendezvous->parent)
        rendezvous->parent->successor = NULL;
    list_remove(&rendezvous->link);
    loop_timer_stop(&rendezvous->expiry);
    muster_deinit(&rendezvous->muster);
    free(rendezvous);
}

static void on_expiry(struct loop_timer *timer) {
    rendezvous_free(CONTAINER_OF(timer, struct rendezvous, expiry));
}

static struct rendezvous *rendezvous_new(struct job *job, enum wire_type type, const char *name,
                                         uint32_t size) {
    struct rendezvous *rendezvous = calloc(1, sizeof *rendezvous + size * sizeof(void *));
    if (!rendezvous || muster_init(&rendezvous->muster, size) < 0) {
        free(rendezvous);
        return NULL;
    }
    rendezvous->type = type;
    rendezvous->job = job;
    text_copy(rendezvous->name, name, sizeof rendezvous->name);
    list_init(&rendezvous->link);
    loop_timer_init(&rendezvous->expiry, on_expiry);
    return rendezvous;
}

/* Sends the one reply that a ticket carries, and frees the applicant. */
static void answer(struct rendezvous *rendezvous, uint32_t rank, struct wire_reply reply,
                   const struct wire_fds *fds) {
    struct applicant *applicant = rendezvous->applicants[rank];
    if (!applicant)
        return;
    client_reply_on(applicant->ticket, &reply, fds);
    close(applicant->ticket);
    loop_timer_stop(&applicant->deadline);
    list_remove(&applicant->link);
    applicant->client->group_count--;
    rendezvous->applicants[rank] = NULL;
    free(applicant);
}

/* Fails every applicant with this thread's last error. */
static void refuse_all(struct rendezvous *rendezvous, int status) {
    for (uint32_t rank = 0; rank < rendezvous->muster.size; rank++)
        answer(rendezvous, rank, (struct wire_reply){.status = status}, NULL);
}

static void fail_and_forget(struct rendezvous *rendezvous, int status) {
    refuse_all(rendezvous, status);
    rendezvous_free(rendezvous);
}

static void mark_told(struct rendezvous *failed, struct client *client, uint32_t rank) {
    rank_set_add(&failed->told, rank);
    client->last_failed_join = failed->failure_id;
}

static void fail_and_remember(struct rendezvous *rendezvous, int status) {
    static uint64_t last_failure_id;
    rendezvous->status = status;
    rendezvous->failure_id = ++last_failure_id;
    text_copy(rendezvous->text, error_text(), sizeof rendezvous->text);
    for (uint32_t rank = 0; rank < rendezvous->muster.size; rank++)
        if (rendezvous->applicants[rank])
            mark_told(rendezvous, rendezvous->applicants[rank]->client, rank);
    refuse_all(rendezvous, status);
    loop_timer_start(rendezvous->job->server->loop, &rendezvous->expiry, FAILURE_MEMORY_NS);
}

/* Makes one group of these applicants, in this order. */
static void form(struct rendezvous *rendezvous, const uint32_t *ranks, uint32_t size,
                 int32_t color) {
    struct text name = {0};
    text_append(&name, "%s", rendezvous->name);
    if (rendezvous->type == WIRE_SPLIT)
        text_append(&name, "/%d", color);
    struct group *group = NULL;
    struct wire_reply reply = {0};
    if (color != GRADBUS_NO_COLOR)
        reply.status = group_new(rendezvous->job, name.chars, size, &group);
    if (!group) {
        for (uint32_t rank = 0; rank < size; rank++)
            answer(rendezvous, ranks[rank], reply, NULL);
        return;
    }
    /* There is one set of survivors, so that a rank which wakes later cannot start another. */
    if (rendezvous->type == WIRE_SHRINK)
        rendezvous->parent->has_shrunk = true;
    group->was_joined = rendezvous->type == WIRE_JOIN;
    /* The roster is complete before any rank gets to read it. */
    for (uint32_t rank = 0; rank < size; rank++)
        group_seat(group, rank, rendezvous->applicants[ranks[rank]]->client,
                   group->was_joined ? -1 : (int32_t)ranks[rank]);
    reply.group.size = size;
    text_copy(reply.group.name, group->roster.name, sizeof reply.group.name);
    for (uint32_t rank = 0; rank < size; rank++) {
        reply.group.member = group->members[rank].id;
        reply.group.rank = rank;
        answer(rendezvous, ranks[rank], reply,
               &(struct wire_fds){.fds = {group->memory.segment.fd}, .count = 1});
    }
    group_unref(group);
}

static void conclude(struct rendezvous *rendezvous) {
    const struct muster_seat *seats = rendezvous->muster.seats;
    uint32_t order[MAX_RANKS];
    uint32_t count = muster_order(&rendezvous->muster, order);
    if (count && seats[order[0]].color < GRADBUS_NO_COLOR) {
        fail_and_forget(rendezvous,
                        ERROR(GRADBUS_EINVAL,
                              "rank %u passed colour %d; use 0 or more, or GRADBUS_NO_COLOR",
                              order[0], seats[order[0]].color));
        return;
    }
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        int32_t color = seats[order[first]].color;
        while (end < count && seats[order[end]].color == color)
            end++;
        form(rendezvous, order + first, end - first, color);
    }
    rendezvous_free(rendezvous);
}

static void on_deadline(struct loop_timer *timer) {
    const struct applicant *applicant = CONTAINER_OF(timer, struct applicant, deadline);
    struct rendezvous *rendezvous = applicant->rendezvous;
    if (rendezvous->type == WIRE_SHRINK) {
        conclude(rendezvous);
        return;
    }
    struct rank_set absent = muster_awaited(&rendezvous->muster);
    struct text text = {0};
    text_append(&text, "waited %g s for ", ns_to_seconds(applicant->timeout_ns));
    rank_set_describe(&absent, &text);
    if (rendezvous->parent) {
        text_append(&text, " to call split");
        group_fail(rendezvous->parent, GRADBUS_ETIMEOUT, text.chars, &absent);
        return;
    }
    fail_and_forget(rendezvous, ERROR(GRADBUS_ETIMEOUT,
                                      "%s of %u to join; check that every rank has started, with "
                                      "the same job (\"%s\") and daemon",
                                      text.chars, rendezvous->muster.size, rendezvous->job->name));
}

static int check_against_formed(const struct client *client, const char *name, uint32_t rank) {
    LIST_FOR_EACH (link, &client->job->groups) {
        const struct group *group = CONTAINER_OF(link, struct group, link);
        if (!group->was_joined || rank >= group->roster.size || roster_has_failed(&group->roster) ||
            strcmp(group->roster.name, name) != 0)
            continue;
        /* The same process may join again, which makes another group of that name. */
        const struct client *holder = group->members[rank].client;
        if (holder && holder->pid != client->pid)
            return ERROR(GRADBUS_EINVAL, "duplicate rank: pid %d already holds rank %u",
                         holder->pid, rank);
    }
    return 0;
}

static struct rendezvous *find_by_name(const struct job *job, const char *name) {
    LIST_FOR_EACH (link, &job->joins) {
        struct rendezvous *rendezvous = CONTAINER_OF(link, struct rendezvous, link);
        if (strcmp(rendezvous->name, name) == 0)
            return rendezvous;
    }
    return NULL;
}

static const struct applicant *any_applicant(const struct rendezvous *rendezvous) {
    uint32_t rank = 0;
    while (!rendezvous->applicants[rank])
        rank++;
    return rendezvous->applicants[rank];
}

static int check_against_others(const struct rendezvous *rendezvous, const struct client *client,
                                uint32_t rank, uint32_t size) {
    if (size != rendezvous->muster.size) {
        const struct applicant *other = any_applicant(rendezvous);
        return ERROR(GRADBUS_EMISMATCH,
                     "rank %u (pid %d) gave a size of %u, rank %u (pid %d) a size of %u", rank,
                     client->pid, size, other->rank, other->client->pid, rendezvous->muster.size);
    }
    if (rendezvous->applicants[rank])
        return ERROR(GRADBUS_EINVAL, "duplicate rank: pids %d and %d both claim rank %u",
                     rendezvous->applicants[rank]->client->pid, client->pid, rank);
    return 0;
}

static int find_join(struct client *client, const struct wire_request *request,
                     struct rendezvous **found) {
    uint32_t rank = (uint32_t)request->meet.rank;
    uint32_t size = (uint32_t)request->meet.size;
    if (size > MAX_RANKS || rank >= size)
        return ERROR(GRADBUS_EINVAL, "rank %d of %d is out of range", request->meet.rank,
                     request->meet.size);
    struct rendezvous *rendezvous = find_by_name(client->job, request->meet.name);
    if (rendezvous && rendezvous->status < 0) {
        /* A rank or client that has been told is trying again. */
        if (client->last_failed_join != rendezvous->failure_id &&
            !rank_set_has(&rendezvous->told, rank)) {
            mark_told(rendezvous, client, rank);
            return ERROR(rendezvous->status, "%s", rendezvous->text);
        }
        rendezvous_free(rendezvous);
        rendezvous = NULL;
    }
    int status = check_against_formed(client, request->meet.name, rank);
    if (status < 0)
        return status;
    if (!rendezvous) {
        *found = rendezvous_new(client->job, WIRE_JOIN, request->meet.name, size);
        if (!*found)
            return ERROR_NO_MEMORY();
        list_append(&client->job->joins, &(*found)->link);
        return 0;
    }
    status = check_against_others(rendezvous, client, rank, size);
    if (status < 0) {
        fail_and_remember(rendezvous, status);
        mark_told(rendezvous, client, rank);
    }
    *found = rendezvous;
    return status;
}

static int find_successor(const struct member *member, enum wire_type type,
                          struct rendezvous **found) {
    struct group *parent = member->group;
    struct failure failure = {0};
    group_notice_failure(parent);
    if (group_has_failed(parent))
        roster_read_failure(&parent->roster, &failure);
    if (type == WIRE_SPLIT && group_has_failed(parent))
        return ERROR(failure.status, "%s", failure.text);
    if (type == WIRE_SHRINK && !group_has_failed(parent))
        return ERROR(GRADBUS_EINVAL, "the group has not failed");
    if (parent->has_shrunk)
        return ERROR(GRADBUS_ETIMEOUT, "the survivors have already formed their group");
    if (parent->successor && parent->successor->applicants[member->rank])
        return ERROR(GRADBUS_EINVAL, "this rank's last split or shrink has not ended yet");
    if (!parent->successor) {
        parent->successor =
            rendezvous_new(parent->job, type, parent->roster.name, parent->roster.size);
        if (!parent->successor)
            return ERROR_NO_MEMORY();
        parent->successor->parent = parent;
        for (uint32_t rank = 0; rank < parent->roster.size; rank++)
            if (!parent->members[rank].client || rank_set_has(&failure.blamed, rank))
                muster_excuse(&parent->successor->muster, rank);
    }
    *found = parent->successor;
    return 0;
}

int rendezvous_apply(struct client *client, struct member *parent,
                     const struct wire_request *request, int *ticket) {
    if (client->group_count >= MAX_GROUPS_PER_CLIENT)
        return ERROR(GRADBUS_ELIMIT, "a client can be in at most %d groups", MAX_GROUPS_PER_CLIENT);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a socket");
    *ticket = ends[0];
    CLEANUP_CLOSE int own_end = ends[1];
    shutdown(own_end, SHUT_RD);

    struct applicant *applicant = malloc(sizeof *applicant);
    struct rendezvous *rendezvous = NULL;
    if (!applicant)
        return ERROR_NO_MEMORY();
    int status = parent ? find_successor(parent, request->type, &rendezvous)
                        : find_join(client, request, &rendezvous);
    if (status < 0 || !rendezvous) {
        free(applicant);
        return status;
    }
    *applicant = (struct applicant){
        .rendezvous = rendezvous,
        .client = client,
        .rank = parent ? parent->rank : (uint32_t)request->meet.rank,
        .ticket = fd_take(&own_end),
        .timeout_ns = request->meet.timeout_ns,
    };
    list_append(&client->applicants, &applicant->link);
    client->group_count++;
    loop_timer_init(&applicant->deadline, on_deadline);
    loop_timer_start(client->server->loop, &applicant->deadline, applicant->timeout_ns);
    rendezvous->applicants[applicant->rank] = applicant;

    struct job *job = client->job;
    CPU_OR(&job->cpus, &job->cpus, &request->meet.cpus);
    job->cpu_quota = MAX(job->cpu_quota, request->meet.cpu_quota);
    bool is_split = request->type == WIRE_SPLIT;
    muster_arrive(&rendezvous->muster, applicant->rank, is_split ? request->meet.color : 0,
                  is_split ? request->meet.key : 0);
    if (!rendezvous->muster.awaited)
        conclude(rendezvous);
    return 0;
}

static struct applicant *first_joining(const struct client *client) {
    LIST_FOR_EACH (link, &client->applicants) {
        struct applicant *applicant = CONTAINER_OF(link, struct applicant, link);
        if (!applicant->rendezvous->parent)
            return applicant;
    }
    return NULL;
}

void rendezvous_withdraw_client(struct client *client, const char *fate) {
    for (const struct applicant *applicant; (applicant = first_joining(client));)
        fail_and_remember(applicant->rendezvous, ERROR(GRADBUS_EPEER_LOST, "rank %u (pid %d) %s",
                                                       applicant->rank, client->pid, fate));
}

void rendezvous_parent_failed(struct group *parent, const struct failure *failure) {
    if (parent->successor)
        fail_and_forget(parent->successor, ERROR(failure->status, "%s", failure->text));
}

void rendezvous_excuse(struct group *parent, uint32_t rank) {
    struct rendezvous *rendezvous = parent->successor;
    if (!rendezvous)
        return;
    struct wire_reply reply = {.status = ERROR(GRADBUS_EABORTED, "this rank left the group")};
    answer(rendezvous, rank, reply, NULL);
    muster_excuse(&rendezvous->muster, rank);
    if (!rendezvous->muster.awaited)
        conclude(rendezvous);
}

void rendezvous_fail_joins(struct job *job, int status, const char *text) {
    LIST_FOR_EACH (link, &job->joins)
        fail_and_forget(CONTAINER_OF(link, struct rendezvous, link), ERROR(status, "%s", text));
}

void rendezvous_forget_joins(struct job *job) {
    LIST_FOR_EACH (link, &job->joins)
        rendezvous_free(CONTAINER_OF(link, struct rendezvous, link));
}

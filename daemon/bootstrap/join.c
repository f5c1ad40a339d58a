#include "daemon/bootstrap/join.h"

#include <stdlib.h>

#include "daemon/cluster/cluster.h"

/* How long the coordinator gets to say who is absent. */
#define VERDICT_NS NS_PER_S

static struct cluster *cluster_of(const struct join *join) {
    return join->rendezvous.job->core->cluster;
}

static struct join_key key_of(const struct join *join) {
    struct join_key key = {join->rendezvous.job->uid};
    text_copy(key.job, join->rendezvous.job->name, NAME_BYTES);
    text_copy(key.name, join->name, NAME_BYTES);
    return key;
}

static void report(const struct join *join, enum arrival_report_state state) {
    const struct rendezvous *rendezvous = &join->rendezvous;
    const struct job *job = rendezvous->job;
    if (!cluster_of(join))
        return;
    union {
        struct arrival_report report;
        char bytes[sizeof(struct arrival_report) + MAX_RANKS * sizeof(struct arrived_rank)];
    } message;
    struct arrival_report *report = memset(&message.report, 0, sizeof message.report);
    report->head = (struct message){MESSAGE_ARRIVAL_REPORT, 0, join->id};
    report->timeout_ns = join->expired_ns;
    report->gpu_staging_bytes = job->core->options->gpu_staging_bytes;
    report->key = key_of(join);
    report->state = state;
    report->size = rendezvous->size;
    report->options = join->options;
    report->status = join->status;
    report->waiters = rendezvous_waiters(rendezvous);
    text_copy(report->text, join->text, sizeof report->text);
    for (uint32_t rank = 0; rank < report->size; rank++)
        if (rendezvous->applicants[rank])
            report->local_ranks[report->head.count++] =
                (struct arrived_rank){rank, rendezvous->applicants[rank]->client->pid};
    cluster_tell_coordinator(cluster_of(join), report,
                             sizeof *report + report->head.count * sizeof *report->local_ranks);
}

static void join_free(struct join *join) {
    if (!join->status)
        report(join, ARRIVAL_REPORT_CLOSED);
    list_remove(&join->link);
    list_remove(&join->subscription.link);
    loop_timer_stop(&join->timer);
    free(join);
}

static void fail_and_forget(struct join *join, int status) {
    rendezvous_refuse_all(&join->rendezvous, status);
    join_free(join);
}

static void mark_told(struct join *failed, struct client *client, uint32_t rank) {
    rank_set_add(&failed->told, rank);
    client->last_failed_join = failed->id;
}

static void fail_and_remember(struct join *join, int status) {
    struct rendezvous *rendezvous = &join->rendezvous;
    join->status = status;
    text_copy(join->text, error_text(), sizeof join->text);
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (rendezvous->applicants[rank])
            mark_told(join, rendezvous->applicants[rank]->client, rank);
    rendezvous_refuse_all(rendezvous, status);
    ERROR_KEEP();
    report(join, ARRIVAL_REPORT_FAILED);
    loop_timer_start(rendezvous->job->core->loop, &join->timer, JOIN_FAILURE_MEMORY_NS);
}

int join_explain_timeout(uint64_t timeout_ns, const struct rank_set *absent, uint32_t size,
                         const struct waiters *waiters, const char *job, const char *shared) {
    struct text ranks = {0};
    struct text sites = {0};
    rank_set_describe(absent, &ranks);
    waiters_describe(waiters, &sites);
    return ERROR(GRADBUS_ETIMEOUT,
                 "waited %g s for %s of %u to join%s; check that every rank has started, with the "
                 "same job (\"%s\")%s %s",
                 ns_to_seconds(timeout_ns), ranks.chars, size, sites.chars, job,
                 strchr(shared, ' ') ? "," : " and", shared);
}

int join_explain_sites(int status, const struct sides *sides) {
    struct text sites = {0};
    match_explain_sites(sides, NULL, &sites);
    return ERROR(status, "%s%s", error_text(), sites.chars);
}

static void time_out(struct join *join) {
    const struct rendezvous *rendezvous = &join->rendezvous;
    struct rank_set absent = rendezvous_awaited(rendezvous);
    const struct waiters waiters = rendezvous_waiters(rendezvous);
    int status = join_explain_timeout(join->expired_ns, &absent, rendezvous->size, &waiters,
                                      rendezvous->job->name, "daemon");
    if (cluster_of(join)) {
        const char *trouble = cluster_trouble(cluster_of(join));
        error_format("%s; ranks on other nodes are out of reach: %s", error_text(),
                     trouble ? trouble : "the coordinator does not answer");
    }
    fail_and_forget(join, status);
}

static void on_timer(struct loop_timer *timer) {
    struct join *join = CONTAINER_OF(timer, struct join, timer);
    (join->status ? join_free : time_out)(join);
}

static void on_overdue(struct rendezvous *rendezvous, uint64_t timeout_ns) {
    struct join *join = CONTAINER_OF(rendezvous, struct join, rendezvous);
    if (join->expired_ns)
        return;
    join->expired_ns = MAX(timeout_ns, 1);
    if (!cluster_of(join) || cluster_trouble(cluster_of(join))) {
        time_out(join);
        return;
    }
    report(join, ARRIVAL_REPORT_EXPIRED);
    loop_timer_start(rendezvous->job->core->loop, &join->timer, VERDICT_NS);
}

static void on_job_failing(struct job_subscription *subscription, int status, const char *text) {
    fail_and_forget(CONTAINER_OF(subscription, struct join, subscription),
                    ERROR(status, "%s", text));
}

/* Only a join that has failed can outlast the job's clients. */
static void on_job_ended(struct job_subscription *subscription) {
    join_free(CONTAINER_OF(subscription, struct join, subscription));
}

static const struct job_events events = {.failing = on_job_failing, .ended = on_job_ended};

static int join_new(struct job *job, const struct wire_request *request, uint32_t options,
                    struct join **created) {
    static uint64_t last_id;
    struct join *join = calloc(1, sizeof *join);
    if (!join)
        return ERROR_NO_MEMORY();
    rendezvous_init(&join->rendezvous, job, WIRE_JOIN, (uint32_t)request->meet.size);
    join->rendezvous.overdue = on_overdue;
    text_copy(join->name, request->meet.name, sizeof join->name);
    join->id = ++last_id;
    join->options = options;
    loop_timer_init(&join->timer, on_timer);
    list_append(&job->joins, &join->link);
    job_subscribe(job, &join->subscription, &events);
    *created = join;
    return 0;
}

static int check_against_formed(const struct client *client, const char *name, uint32_t rank) {
    LIST_FOR_EACH_OF (const struct group, group, &client->job->groups) {
        if (!group->was_joined || group_page_has_failed(&group->group_page) ||
            strcmp(group->group_page.name, name) != 0)
            continue;
        /* The same process may join again, which makes another group of that name. */
        for (const struct member *member = group->members;
             member < group->members + group->group_page.size; member++)
            if (member->rank == rank && member->client && member->client->pid != client->pid)
                return ERROR(GRADBUS_EINVAL, "duplicate rank: pid %d already holds rank %u",
                             member->client->pid, rank);
    }
    return 0;
}

static struct join *find_by_name(const struct job *job, const char *name) {
    LIST_FOR_EACH_OF (struct join, join, &job->joins)
        if (strcmp(join->name, name) == 0)
            return join;
    return NULL;
}

static int check_against_others(const struct join *join, const struct applicant *applicant,
                                uint32_t rank, uint32_t size, uint32_t options) {
    struct applicant *const *applicants = join->rendezvous.applicants;
    const struct client *client = applicant->client;
    uint32_t other = 0;
    while (!applicants[other])
        other++;
    if (size != join->rendezvous.size || options != join->options) {
        bool is_size = size != join->rendezvous.size;
        const char *what = is_size ? "a size of" : "the flags";
        return join_explain_sites(
            ERROR(GRADBUS_EMISMATCH, "rank %u (pid %d) gave %s %u, rank %u (pid %d) %s %u", rank,
                  client->pid, what, is_size ? size : options, other,
                  applicants[other]->client->pid, what,
                  is_size ? join->rendezvous.size : join->options),
            &(struct sides){2, {rank, other}, {applicant->site, applicants[other]->site}});
    }
    if (applicants[rank])
        return ERROR(GRADBUS_EINVAL, "duplicate rank: pids %d and %d both claim rank %u",
                     applicants[rank]->client->pid, client->pid, rank);
    return 0;
}

static int find_join(const struct applicant *applicant, const struct wire_request *request,
                     struct join **found) {
    struct client *client = applicant->client;
    uint32_t rank = (uint32_t)request->meet.rank;
    uint32_t size = (uint32_t)request->meet.size;
    uint32_t options = request->meet.options & GROUP_OPTIONS;
    if (size > MAX_RANKS || rank >= size)
        return ERROR(GRADBUS_EINVAL, "rank %d of %d is out of range", request->meet.rank,
                     request->meet.size);
    struct join *join = find_by_name(client->job, request->meet.name);
    if (join && join->status < 0) {
        /* A rank or client that has been told is trying again. */
        if (client->last_failed_join != join->id && !rank_set_has(&join->told, rank)) {
            mark_told(join, client, rank);
            return ERROR(join->status, "%s", join->text);
        }
        join_free(join);
        join = NULL;
    }
    int status = check_against_formed(client, request->meet.name, rank);
    if (status < 0)
        return status;
    if (!join)
        return join_new(client->job, request, options, found);
    status = check_against_others(join, applicant, rank, size, options);
    if (status < 0) {
        fail_and_remember(join, status);
        mark_told(join, client, rank);
    }
    *found = join;
    return status;
}

static void form(struct rendezvous *rendezvous, struct rank_table *rank_table) {
    uint32_t ranks[MAX_RANKS];
    for (uint32_t rank = 0; rank < rank_table->size; rank++) {
        ranks[rank] = rank;
        rank_table->ranks[rank].parent_rank = -1;
    }
    rendezvous_form(rendezvous, rank_table, ranks);
}

static void withdraw(struct client_subscription *subscription, const char *fate) {
    const struct applicant *applicant = CONTAINER_OF(subscription, struct applicant, subscription);
    fail_and_remember(CONTAINER_OF(applicant->rendezvous, struct join, rendezvous),
                      ERROR(GRADBUS_EPEER_LOST, "rank %u (pid %d) %s", applicant->rank,
                            applicant->client->pid, fate));
}

int join_apply(struct applicant *applicant, const struct wire_request *request) {
    struct join *join = NULL;
    int status = find_join(applicant, request, &join);
    if (status < 0 || !join)
        return MIN(status, -1);
    struct rendezvous *rendezvous = &join->rendezvous;
    rendezvous_place(rendezvous, applicant, (uint32_t)request->meet.rank);
    applicant->subscription.dropped = withdraw;
    list_append(&applicant->client->before_departure, &applicant->subscription.link);
    if (rank_set_count(&rendezvous->accounted_for) < rendezvous->size) {
        report(join, join->expired_ns ? ARRIVAL_REPORT_EXPIRED : ARRIVAL_REPORT_WAITING);
        return 0;
    }
    struct rank_table rank_table = {
        .size = rendezvous->size,
        .options = join->options,
        .gpu_staging_bytes = rendezvous->job->core->options->gpu_staging_bytes,
    };
    text_copy(rank_table.name, join->name, sizeof rank_table.name);
    form(rendezvous, &rank_table);
    join_free(join);
    return 0;
}

static struct applicant *first_joining(const struct client *client, const char *name) {
    LIST_FOR_EACH_OF (struct applicant, applicant, &client->applicants) {
        const struct join *join = CONTAINER_OF(applicant->rendezvous, struct join, rendezvous);
        if (applicant->rendezvous->type == WIRE_JOIN && strcmp(join->name, name) == 0)
            return applicant;
    }
    return NULL;
}

void joins_withdraw_client(struct client *client, const char *name, const char *fate) {
    for (struct applicant *applicant; (applicant = first_joining(client, name));)
        withdraw(&applicant->subscription, fate);
}

void joins_report_all(struct core *core) {
    LIST_FOR_EACH_OF (const struct job, job, &core->jobs)
        LIST_FOR_EACH_OF (const struct join, join, &job->joins)
            if (!join->status)
                report(join, join->expired_ns ? ARRIVAL_REPORT_EXPIRED : ARRIVAL_REPORT_WAITING);
}

/* The join that a message of the coordinator's is about, or NULL if that has ended or failed. */
static struct join *find_open(const struct core *core, struct join_key *key, uint64_t id) {
    key->job[NAME_BYTES - 1] = key->name[NAME_BYTES - 1] = '\0';
    LIST_FOR_EACH_OF (const struct job, job, &core->jobs) {
        bool is_named = job->uid == key->uid && strcmp(job->name, key->job) == 0;
        struct join *join = is_named ? find_by_name(job, key->name) : NULL;
        if (join && join->id == id && !join->status)
            return join;
    }
    return NULL;
}

static bool read_rank_table(const struct core *core, struct rank_table_message *message,
                            size_t bytes, struct rank_table *rank_table) {
    if (bytes < sizeof *message || message->size > MAX_RANKS ||
        !message_fits(&message->head, bytes,
                      sizeof *message + message->size * sizeof(struct rank_table_rank),
                      sizeof(struct node)))
        return false;
    *rank_table = (struct rank_table){"", message->size, message->options, message->group_id,
                                      message->gpu_staging_bytes};
    text_copy(rank_table->name, message->key.name, sizeof rank_table->name);
    const struct rank_table_rank *ranks =
        (struct rank_table_rank *)&message->nodes[message->head.count];
    bool has_own = false;
    for (uint32_t rank = 0; rank < message->size; rank++) {
        if (ranks[rank].node >= message->head.count)
            return false;
        struct node *node = &message->nodes[ranks[rank].node];
        node->name[sizeof node->name - 1] = '\0';
        bool is_own = node->id == cluster_self(core->cluster)->id;
        rank_table->ranks[rank] =
            (struct rank_table_entry){is_own ? NULL : node, .pid = ranks[rank].pid};
        has_own |= is_own;
    }
    return has_own;
}

/* The group is formed even if its ranks here have gone, since its failure tells the other nodes. */
void join_take_rank_table(struct core *core, struct rank_table_message *message, size_t bytes) {
    struct rank_table rank_table;
    if (!read_rank_table(core, message, bytes, &rank_table))
        return;
    struct join *join = find_open(core, &message->key, message->head.id);
    struct job *job;
    if (join && join->rendezvous.size == rank_table.size) {
        form(&join->rendezvous, &rank_table);
        fail_and_forget(join, ERROR(GRADBUS_EINVAL, "duplicate rank: another node holds it"));
    } else if (job_enter(core, message->key.uid, message->key.job, &job) == 0) {
        struct rendezvous nobody;
        rendezvous_init(&nobody, job, WIRE_JOIN, rank_table.size);
        form(&nobody, &rank_table);
        job_exit(job);
    }
}

void join_take_refusal(struct core *core, struct refusal_message *message, size_t bytes) {
    struct join *join =
        bytes == sizeof *message ? find_open(core, &message->key, message->head.id) : NULL;
    if (!join)
        return;
    int status = ERROR(MIN(message->status, -1), "%.*s", (int)sizeof message->text, message->text);
    (status == GRADBUS_ETIMEOUT ? fail_and_forget : fail_and_remember)(join, status);
}

bool join_find_absent(struct join *join, struct rank_set *absent, bool *is_awaiting) {
    *absent = rendezvous_awaited(&join->rendezvous);
    if (!cluster_of(join))
        return true;
    uint64_t now_ns = clock_now_ns();
    if (remote_query_is_due(&join->remote_query, now_ns)) {
        struct absentees_message message = {{MESSAGE_ABSENTEES, 0, join->id}, key_of(join)};
        cluster_tell_coordinator(cluster_of(join), &message, sizeof message);
    }
    *is_awaiting |= remote_query_is_worth_awaiting(&join->remote_query, now_ns);
    if (!remote_query_has_answer(&join->remote_query, now_ns) || !rank_set_count(&join->absent))
        return false;
    *absent = join->absent;
    return true;
}

void join_take_absentees(struct core *core, struct absentees_message *message, size_t bytes) {
    struct join *join =
        bytes == sizeof *message ? find_open(core, &message->key, message->head.id) : NULL;
    if (!join)
        return;
    join->absent = message->absent;
    remote_query_hear(&join->remote_query);
}

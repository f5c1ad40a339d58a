#include "daemon/monitor/status_report.h"

#include <inttypes.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/resources.h"
#include "base/version.h"
#include "daemon/cluster/cluster.h"
#include "daemon/elastic/instance.h"
#include "daemon/elastic/participant/node_status.h"
#include "daemon/monitor/archive.h"
#include "daemon/monitor/diagnosis.h"
#include "daemon/monitor/json.h"
#include "daemon/monitor/straggler.h"
#include "proto/records.h"

/* The loop does nothing else meanwhile. Once one user's jobs have taken this much of its CPU time,
 * the rest of them get no details. */
#define OWNER_BUDGET_NS (400 * NS_PER_MS)

struct status_report {
    struct monitor *monitor; /* NULL while only one ended job is described, which has no budget */
    struct report_context context;
    bool is_awaiting;
    uint64_t spent_ns[OWN_METERS + 1]; /* by the owner's meter */
    uint64_t last_cpu_ns;
};

static bool can_afford(struct status_report *status_report, const struct job_history *history) {
    if (!status_report->monitor)
        return true;
    uint64_t cpu_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    uint64_t *spent_ns =
        &status_report->spent_ns[history->meter - status_report->monitor->core->users.meters];
    *spent_ns += status_report->last_cpu_ns ? cpu_ns - status_report->last_cpu_ns : 0;
    status_report->last_cpu_ns = cpu_ns;
    return *spent_ns < OWNER_BUDGET_NS;
}

static json_t *describe_member(const struct contributor *contributor, const char *node) {
    const struct member_connection *connection = contributor->owner;
    json_t *member = json_of_process(client_look(connection->client), node);
    const struct fates *fates = &contributor->fates;
    json_t *more =
        json_pack("{s:o, s:s, s:o, s:o, s:o}", "member", json_of_text(contributor->identity.name),
                  "stage", stage_name(contributor->stage), "counted", json_of_count(fates->counted),
                  "late", json_of_count(fates->late), "rejected", json_of_count(fates->rejected));
    json_object_update_new(member, more);
    return member;
}

static json_t *describe_accumulator(const struct instance *instance, const char *node) {
    const struct participant *participant = &instance->participant;
    json_t *members = json_array();
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->owner)
            json_array_append_new(members, describe_member(contributor, node));
    char leader[GRADBUS_MEMBER_NAME_BYTES];
    text_copy(leader, participant->cluster_status.leader.name, sizeof leader);
    return json_pack("{s:o, s:o, s:o, s:o, s:i, s:o, s:o}", "name",
                     json_of_text(participant->key.name), "round",
                     json_of_count(participant->head.round), "model_version",
                     json_of_count(participant->head.version), "round_bytes",
                     json_of_count(participant->terms.count * dtype_size(participant->terms.dtype)),
                     "size", node_status_members(participant), "leader",
                     json_of_text(*leader ? leader : NULL), "members", members);
}

/* The job's first fault may be in a group that is still there. */
static json_t *list_groups(struct status_report *status_report, const struct job_history *history,
                           json_t **failure) {
    json_t *groups = json_array();
    struct fault first = history->fault;
    *failure = group_json_of_fault(&first, history->last_stall, &status_report->context);
    LIST_FOR_EACH_OF (struct record, record, &history->records)
        if (can_afford(status_report, history))
            json_array_append_new(groups, group_json_of_group(record, &status_report->context));
    if (!history->job)
        return groups;
    LIST_FOR_EACH_OF (struct group, group, &history->job->groups) {
        if (!can_afford(status_report, history))
            break;
        group_look_at_ranks(group);
        struct record *record =
            job_history_take_record(group, status_report->context.wants_records);
        if (!record)
            continue;
        const struct straggler straggler = straggler_find(group, &status_report->is_awaiting);
        json_array_append_new(groups,
                              json_with(group_json_of_group(record, &status_report->context),
                                        "straggler", straggler_describe(group, &straggler)));
        if (fault_precedes(&record->fault, &first)) {
            first = record->fault;
            json_decref(*failure);
            *failure = group_json_of_fault(&first, record->last_stall, &status_report->context);
        }
        record_free(record);
    }
    return groups;
}

static json_t *describe_job(struct status_report *status_report,
                            const struct job_history *history) {
    struct job *job = history->job;
    const struct report_context *context = &status_report->context;
    struct diagnosis diagnosis = {json_array()};
    if (can_afford(status_report, history) && job)
        diagnose_job(status_report->monitor, job, &diagnosis);
    status_report->is_awaiting |= diagnosis.is_awaiting;
    json_t *accumulators = json_array();
    if (job && status_report->monitor)
        LIST_FOR_EACH_OF (struct instance, instance,
                          &status_report->monitor->accumulators->instances)
            if (instance->job == job && can_afford(status_report, history))
                json_array_append_new(accumulators, describe_accumulator(instance, context->node));
    json_t *round_events =
        context->wants_records && history->round_log.count && can_afford(status_report, history)
            ? round_log_list(&history->round_log, &context->timebase)
            : NULL;
    json_t *failure;
    json_t *groups = list_groups(status_report, history, &failure);
    return json_pack(
        "{s:b, s:o, s:o, s:I, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o*}",
        "is_partial", !can_afford(status_report, history), "id",
        json_sprintf("%016" PRIx64, history->id), "name", json_of_text(history->name), "uid",
        (json_int_t)history->uid, "node", json_of_text(context->node), "started",
        json_of_time(&context->timebase, history->began_ns), "ended",
        json_of_time(&context->timebase, history->ended_ns), "failure", failure, "stalls",
        diagnosis.stalls, "host_memory_bytes",
        json_of_count(job ? job->payer.used[RESOURCE_MEMORY] : 0), "gpu_memory_bytes",
        json_of_count(job ? job->payer.used[RESOURCE_GPU_MEMORY] : 0), "operations",
        json_of_count(history->throughput.operations), "bytes",
        json_of_count(history->throughput.bytes), "rounds",
        json_of_count(job_history_rounds(history)), "groups", groups, "accumulators", accumulators,
        "round_events", round_events);
}

static json_t *json_of_limit(uint64_t limit, uint64_t none) {
    return limit == none ? json_null() : json_of_count(limit);
}

static json_t *json_of_use(uint64_t used, uint64_t limit) {
    return json_pack("{s:o, s:o}", "used", json_of_count(used), "limit",
                     json_of_limit(limit, NO_LIMIT));
}

static json_t *describe_user(const struct user *user) {
    json_t *fields = json_pack("{s:I}", "uid", (json_int_t)user->uid);
    for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++)
        json_object_set_new(fields, resource_kinds[resource].field,
                            json_of_use(user->used[resource], user_limit(user, resource)));
    return fields;
}

static void add_link(void *links, const struct link_view *view) {
    json_array_append_new(
        links,
        json_pack("{s:o, s:s, s:s, s:b, s:o, s:o}", "node", json_of_text(view->node), "address",
                  view->address.chars, "role", view->role, "is_up", view->is_up, "silent_s",
                  view->is_up ? json_of_seconds(view->silent_ns) : json_null(), "round_trip_s",
                  view->is_up ? json_of_seconds(view->round_trip_ns) : json_null()));
}

static json_t *describe_election(const struct cluster *cluster) {
    struct election_view view;
    if (!cluster_show_election(cluster, &view))
        return json_null();
    return json_pack("{s:o, s:o, s:o}", "coordinator", json_of_text(view.coordinator), "revision",
                     json_of_count(view.revision), "trouble", json_of_text(view.trouble));
}

static json_t *describe_cluster(const struct monitor *monitor) {
    if (!monitor->core->cluster)
        return json_null();
    json_t *links = json_array();
    cluster_show_links(monitor->core->cluster, add_link, links);
    return json_pack("{s:o, s:b, s:o, s:o}", "trouble",
                     json_of_text(core_cluster_trouble(monitor->core)), "trusted_network",
                     monitor->core->options->cluster.is_trusted, "links", links, "etcd",
                     describe_election(monitor->core->cluster));
}

static json_t *describe_limits(void) {
    struct rlimit files = {RLIM_INFINITY};
    struct rlimit locked = {RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    return json_pack("{s:o, s:o, s:o}", "descriptors", json_of_limit(files.rlim_cur, RLIM_INFINITY),
                     "locked_bytes", json_of_limit(locked.rlim_cur, RLIM_INFINITY), "cpu_quota",
                     json_of_limit(resources_cpu_quota(), UINT32_MAX));
}

static struct status_report status_report_begin(struct monitor *monitor, bool wants_records) {
    return (struct status_report){monitor,
                                  {timebase_now(), core_node_name(monitor->core), wants_records}};
}

static char *finish(json_t *document) {
    char *text = document ? json_dumps(document, JSON_COMPACT) : NULL;
    json_decref(document);
    return text;
}

static bool may_see(uid_t viewer, uid_t owner) {
    return viewer == 0 || viewer == owner;
}

static bool is_wanted(const struct job_history *history, const struct wire_query *query) {
    char id[24];
    char inert[4 * NAME_BYTES];
    const char *job = query->hello.job;
    snprintf(id, sizeof id, "%016" PRIx64, history->id);
    text_defuse(inert, history->name, sizeof inert);
    return ((query->wants & QUERY_ENDED) || !history->ended_ns) &&
           (!*job || strcmp(job, history->name) == 0 || strcmp(job, inert) == 0 ||
            strcmp(job, id) == 0);
}

static json_t *describe_restored(const struct status_report *status_report,
                                 const struct job_history *history) {
    json_t *whole = status_report->context.wants_records
                        ? archive_read_whole(status_report->monitor->archive, history)
                        : NULL;
    return whole ? whole : json_incref(history->restored);
}

static bool has_trace(const json_t *job) {
    size_t index;
    const json_t *group;
    json_array_foreach (json_object_get(job, "groups"), index, group)
        if (json_array_size(json_object_get(json_object_get(group, "record"), "operations")))
            return true;
    return json_object_get(job, "round_events") != NULL;
}

/* The latest first, in case there is no time for all. A trace shows only one ended job. */
static json_t *list_jobs(struct status_report *status_report, uid_t viewer,
                         const struct wire_query *query, bool have_ended) {
    json_t *jobs = json_array();
    struct list *all = &status_report->monitor->histories;
    for (struct list *link = all->previous; link != all; link = link->previous) {
        const struct job_history *history = CONTAINER_OF(link, struct job_history, link);
        if (!may_see(viewer, history->uid) || (history->ended_ns != 0) != have_ended ||
            !is_wanted(history, query))
            continue;
        json_t *job = history->restored ? describe_restored(status_report, history)
                                        : describe_job(status_report, history);
        status_report->context.wants_records &= !(have_ended && has_trace(job));
        json_array_append_new(jobs, job);
    }
    return jobs;
}

char *status_report_for(struct monitor *monitor, uid_t viewer, const struct wire_query *query) {
    struct status_report status_report = status_report_begin(monitor, query->wants & QUERY_RECORDS);
    uint64_t now_ns = status_report.context.timebase.now_ns;
    job_histories_expire(monitor, now_ns);
    json_t *jobs = list_jobs(&status_report, viewer, query, false);
    json_t *ended = list_jobs(&status_report, viewer, query, true);
    json_t *users = json_array();
    LIST_FOR_EACH_OF (struct user, user, &monitor->core->users.all)
        if (may_see(viewer, user->uid))
            json_array_append_new(users, describe_user(user));
    const struct options *options = monitor->core->options;
    json_t *daemon = json_pack(
        "{s:i, s:I, s:s, s:o, s:b, s:o, s:o, s:s, s:s, s:i, s:o, s:o, s:o, s:o, s:o}", "pid",
        getpid(), "uid", (json_int_t)geteuid(), "release", VERSION_TEXT, "node",
        json_of_text(status_report.context.node), "is_private", options->launcher != LAUNCHER_NONE,
        "started", json_of_time(&status_report.context.timebase, monitor->core->began_ns), "time",
        json_of_time(&status_report.context.timebase, now_ns), "loop",
        loop_name(monitor->core->loop), "waits",
        core_waits_in_io_uring(monitor->core) ? "io_uring" : "futex", "engines", options->engines,
        "host_memory",
        json_of_use(monitor->core->users.used[RESOURCE_MEMORY], options->memory_limit_bytes),
        "limits", describe_limits(), "cluster", describe_cluster(monitor), "users", users, "jobs",
        jobs);
    return finish(json_pack("{s:i, s:b, s:o, s:o}", "version", STATUS_REPORT_VERSION, "is_awaiting",
                            status_report.is_awaiting, "daemon", daemon, "ended", ended));
}

json_t *status_report_describe_ended(const struct job_history *history,
                                     const struct report_context *context) {
    return describe_job(&(struct status_report){.context = *context}, history);
}

char *status_report_of_ended_job(struct monitor *monitor, const struct job_history *history) {
    const struct report_context context = {timebase_now(), core_node_name(monitor->core), true};
    return finish(json_pack("{s:i, s:[o]}", "version", STATUS_REPORT_VERSION, "ended",
                            status_report_describe_ended(history, &context)));
}

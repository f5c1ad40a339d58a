#include "daemon/monitor/survey.h"

#include <inttypes.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/resources.h"
#include "base/version.h"
#include "daemon/accumulator/lodge.h"
#include "daemon/accumulator/steward/account.h"
#include "daemon/cluster/cluster.h"
#include "daemon/monitor/diagnosis.h"
#include "daemon/monitor/json.h"
#include "daemon/monitor/portrait.h"
#include "daemon/server.h"
#include "shm/records.h"

struct survey {
    struct server *server;
    struct sitting sitting;
    bool is_awaiting;
};

static json_t *describe_member(const struct contributor *contributor, const char *node) {
    static const char *const stages[] = {"seeking", "loading", "catching up", "in step",
                                         "behind",  "evicted", "gone"};
    const struct lodger *lodger = contributor->owner;
    json_t *member = json_of_process(client_look(lodger->client), node);
    const struct fates *fates = &contributor->fates;
    json_t *more =
        json_pack("{s:o, s:s, s:o, s:o, s:o}", "member", json_of_text(contributor->identity.name),
                  "stage", stages[contributor->stage], "counted", json_of_count(fates->counted),
                  "late", json_of_count(fates->late), "rejected", json_of_count(fates->rejected));
    json_object_update_new(member, more);
    return member;
}

static json_t *describe_accumulator(const struct lodge *lodge, const char *node) {
    const struct steward *steward = &lodge->steward;
    json_t *members = json_array();
    FOR_EACH_CONTRIBUTOR (contributor, steward)
        if (contributor->owner)
            json_array_append_new(members, describe_member(contributor, node));
    char leader[GRADBUS_MEMBER_NAME_BYTES];
    text_copy(leader, steward->bulletin.leader.name, sizeof leader);
    return json_pack("{s:o, s:o, s:o, s:o, s:i, s:o, s:o}", "name", json_of_text(steward->key.name),
                     "round", json_of_count(steward->head.round), "version",
                     json_of_count(steward->head.version), "round_bytes",
                     json_of_count(steward->terms.count * dtype_size(steward->terms.dtype)), "size",
                     account_members(steward), "leader", json_of_text(*leader ? leader : NULL),
                     "members", members);
}

/* The job's first fault may be in a group that is still there. */
static json_t *list_groups(const struct survey *survey, const struct biography *biography,
                           json_t **failure) {
    json_t *groups = json_array();
    struct fault first = biography->fault;
    *failure = portrait_of_fault(&first, biography->last_stall, &survey->sitting);
    LIST_FOR_EACH_OF (struct record, record, &biography->records)
        json_array_append_new(groups, portrait_of_group(record, &survey->sitting));
    if (!biography->job)
        return groups;
    LIST_FOR_EACH_OF (struct group, group, &biography->job->groups) {
        group_look_at_ranks(group);
        struct record *record = record_take(group);
        if (!record)
            continue;
        json_array_append_new(groups, portrait_of_group(record, &survey->sitting));
        if (fault_precedes(&record->fault, &first)) {
            first = record->fault;
            json_decref(*failure);
            *failure = portrait_of_fault(&first, record->last_stall, &survey->sitting);
        }
        record_free(record);
    }
    return groups;
}

static json_t *describe_job(struct survey *survey, const struct biography *biography) {
    struct job *job = biography->job;
    const struct sitting *sitting = &survey->sitting;
    struct diagnosis diagnosis = {json_array()};
    if (job)
        diagnose_job(job, &diagnosis);
    survey->is_awaiting |= diagnosis.is_awaiting;
    json_t *accumulators = json_array();
    LIST_FOR_EACH_OF (struct lodge, lodge, &survey->server->bureau.lodges)
        if (lodge->job == job)
            json_array_append_new(accumulators, describe_accumulator(lodge, sitting->node));
    json_t *failure;
    json_t *groups = list_groups(survey, biography, &failure);
    return json_pack(
        "{s:o, s:o, s:I, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "id",
        json_sprintf("%016" PRIx64, biography->id), "name", json_of_text(biography->name), "uid",
        (json_int_t)biography->uid, "node", json_of_text(sitting->node), "started",
        json_of_time(&sitting->timebase, biography->began_ns), "ended",
        json_of_time(&sitting->timebase, biography->ended_ns), "failure", failure, "stalls",
        diagnosis.stalls, "host_memory", json_of_count(job ? job->payer.used[RESOURCE_MEMORY] : 0),
        "gpu_memory", json_of_count(job ? job->payer.used[RESOURCE_GPU_MEMORY] : 0), "operations",
        json_of_count(biography->throughput.operations), "bytes",
        json_of_count(biography->throughput.bytes), "rounds", json_of_count(biography->rounds),
        "groups", groups, "accumulators", accumulators);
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

static json_t *describe_cluster(const struct server *server) {
    if (!server->cluster)
        return json_null();
    json_t *links = json_array();
    cluster_show_links(server->cluster, add_link, links);
    return json_pack("{s:o, s:o}", "trouble", json_of_text(server_trouble(server)), "links", links);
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

static struct survey survey_begin(struct server *server, bool wants_records) {
    return (struct survey){server, {timebase_now(), server_node(server), wants_records}};
}

static char *finish(json_t *document) {
    char *text = document ? json_dumps(document, JSON_COMPACT) : NULL;
    json_decref(document);
    return text;
}

static bool may_see(uid_t viewer, uid_t owner) {
    return viewer == 0 || viewer == owner;
}

char *survey_for(struct server *server, uid_t viewer, uint32_t wants) {
    struct survey survey = survey_begin(server, wants & QUERY_RECORDS);
    uint64_t now_ns = survey.sitting.timebase.now_ns;
    biographies_expire(server, now_ns - MIN(now_ns, RECORD_LIFE_S * NS_PER_S));
    json_t *jobs = json_array();
    json_t *ended = json_array();
    LIST_FOR_EACH_OF (struct biography, biography, &server->biographies)
        if (may_see(viewer, biography->uid) && ((wants & QUERY_ENDED) || !biography->ended_ns))
            json_array_append_new(biography->ended_ns ? ended : jobs,
                                  describe_job(&survey, biography));
    json_t *users = json_array();
    LIST_FOR_EACH_OF (struct user, user, &server->users.all)
        if (may_see(viewer, user->uid))
            json_array_append_new(users, describe_user(user));
    const struct options *options = server->options;
    json_t *daemon = json_pack(
        "{s:i, s:I, s:s, s:o, s:b, s:o, s:o, s:s, s:i, s:o, s:o, s:o, s:o, s:o}", "pid", getpid(),
        "uid", (json_int_t)geteuid(), "release", VERSION_TEXT, "node",
        json_of_text(survey.sitting.node), "is_private", options->launcher != LAUNCHER_NONE,
        "started", json_of_time(&survey.sitting.timebase, server->began_ns), "time",
        json_of_time(&survey.sitting.timebase, now_ns), "loop", loop_name(server->loop), "engines",
        options->engines, "host_memory",
        json_of_use(server->users.used[RESOURCE_MEMORY], options->memory_limit_bytes), "limits",
        describe_limits(), "cluster", describe_cluster(server), "users", users, "jobs", jobs);
    return finish(json_pack("{s:i, s:b, s:o, s:o}", "version", SURVEY_VERSION, "is_awaiting",
                            survey.is_awaiting, "daemon", daemon, "ended", ended));
}

char *survey_of_ended_job(struct server *server, const struct biography *biography) {
    struct survey survey = survey_begin(server, true);
    return finish(json_pack("{s:i, s:[o]}", "version", SURVEY_VERSION, "ended",
                            describe_job(&survey, biography)));
}

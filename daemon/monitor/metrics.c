#include "daemon/monitor/metrics.h"

#include <inttypes.h>

#include "base/version.h"
#include "daemon/cluster/cluster.h"
#include "daemon/monitor/diagnosis.h"
#include "daemon/monitor/job_history.h"
#include "daemon/monitor/operation_times.h"
#include "daemon/monitor/straggler.h"

/* The uses of the resources come first. */
enum figure {
    JOBS = RESOURCE_COUNT,
    STALLED_JOBS,
    STALL_SECONDS,
    STRAGGLER_COST,
    OPERATIONS,
    BYTES,
    ROUNDS,
    ENGINE_SECONDS,
    FAILED_JOBS,
    FIGURE_COUNT
};

static const struct {
    const char *name, *help;
} figures[FIGURE_COUNT] = {
    [RESOURCE_MEMORY] = {"host_memory_bytes", "Shared memory that the user's jobs hold."},
    [RESOURCE_GPU_MEMORY] = {"gpu_memory_bytes",
                             "GPU memory that the user's jobs hold, on all GPUs."},
    [RESOURCE_CONNECTIONS] = {"connections", "The user's connections."},
    [RESOURCE_GROUPS] = {"groups", "The user's groups, pairs and accumulators."},
    [RESOURCE_DESCRIPTORS] = {"descriptors", "Descriptors that the daemon holds for the user."},
    [JOBS] = {"jobs", "Jobs that have clients."},
    [STALLED_JOBS] = {"stalled_jobs",
                      "Jobs with an operation, join or round that has waited a second or more."},
    [STALL_SECONDS] = {"stall_seconds", "The longest of those waits, or 0."},
    [STRAGGLER_COST] =
        {"straggler_cost_ratio",
         "The most of its time that a job loses to a rank that is persistently last, or 0."},
    [OPERATIONS] = {"operations_total", "Operations that have ended, counted once on each node."},
    [BYTES] = {"operation_bytes_total", "Their counts of elements, in bytes."},
    [ROUNDS] = {"rounds_total", "Accumulators' rounds that have been published."},
    [ENGINE_SECONDS] = {"engine_seconds_total",
                        "Time that engines have spent on the user's operations."},
    [FAILED_JOBS] = {"failed_jobs_total", "Jobs that have ended after a failure."},
};

typedef double figures_by_meter[OWN_METERS + 1][FIGURE_COUNT];

static void measure(struct monitor *monitor, figures_by_meter values) {
    const struct users *users = &monitor->core->users;
    LIST_FOR_EACH_OF (struct job, job, &monitor->core->jobs) {
        double *own = values[job->payer.user->meter - users->meters];
        double stall_s = ns_to_seconds(diagnose_longest_stall_ns(monitor, job));
        own[JOBS]++;
        own[STALLED_JOBS] += stall_s > 0;
        own[STALL_SECONDS] = MAX(own[STALL_SECONDS], stall_s);
        LIST_FOR_EACH_OF (struct group, group, &job->groups) {
            job_history_count(group);
            operation_times_count(group);
            double cost_share = straggler_find(group, &(bool){false}).cost_share;
            own[STRAGGLER_COST] = MAX(own[STRAGGLER_COST], cost_share);
        }
    }
    LIST_FOR_EACH_OF (struct user, user, &users->all)
        for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++)
            values[user->meter - users->meters][resource] += (double)user->used[resource];
    for (uint32_t index = 0; index < users->meter_count; index++) {
        const struct meter *meter = &users->meters[index];
        values[index][OPERATIONS] = (double)meter->throughput.operations;
        values[index][BYTES] = (double)meter->throughput.bytes;
        values[index][ROUNDS] = (double)meter->rounds;
        values[index][ENGINE_SECONDS] =
            ns_to_seconds(atomic_load_explicit(&meter->engine_ns, memory_order_relaxed));
        values[index][FAILED_JOBS] = (double)meter->failed_jobs;
    }
}

static void introduce_as(FILE *page, const char *type, const char *name, const char *help) {
    fprintf(page, "# HELP gradbus_%s %s\n# TYPE gradbus_%s %s\n", name, help, name, type);
}

static void introduce(FILE *page, const char *name, const char *help) {
    introduce_as(page, strstr(name, "_total") ? "counter" : "gauge", name, help);
}

static void write_plain(FILE *page, const char *name, double value, const char *help) {
    introduce(page, name, help);
    fprintf(page, "gradbus_%s %.16g\n", name, value);
}

static struct size_text label_of_user(const struct users *users, uint32_t index) {
    struct size_text label = {"uid=\"other\""};
    if (index < OWN_METERS)
        snprintf(label.chars, sizeof label.chars, "uid=\"%u\"", users->meters[index].uid);
    return label;
}

/* `resource` may be NULL. */
static void write_of_user(FILE *page, const char *name, const struct users *users, uint32_t index,
                          const char *resource, double value) {
    fprintf(page, "gradbus_%s{%s", name, label_of_user(users, index).chars);
    if (resource)
        fprintf(page, ",resource=\"%s\"", resource);
    fprintf(page, "} %.16g\n", value);
}

static void write_histogram(FILE *page, const char *name, const char *label,
                            const struct histogram *histogram) {
    uint64_t count = 0;
    for (size_t bucket = 0; bucket < HISTOGRAM_BUCKETS - 1; bucket++) {
        count += histogram->counts[bucket];
        fprintf(page, "gradbus_%s_bucket{%s,le=\"%g\"} %" PRIu64 "\n", name, label,
                ns_to_seconds(histogram_bound_ns(bucket)), count);
    }
    fprintf(page, "gradbus_%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, label, histogram->count);
    fprintf(page, "gradbus_%s_sum{%s} %.16g\n", name, label, histogram->sum_ns / NS_PER_S);
    fprintf(page, "gradbus_%s_count{%s} %" PRIu64 "\n", name, label, histogram->count);
}

static void write_histograms(const struct users *users, FILE *page) {
    static const struct {
        size_t offset; /* in a meter */
        const char *name, *help;
    } histograms[] = {
        {offsetof(struct meter, operation_times), "operation_seconds",
         "From an operation's first call on this node to its end."},
        {offsetof(struct meter, wait_times), "wait_seconds",
         "The part of that in which it waited for the other ranks to call it."},
        {offsetof(struct meter, round_times), "round_seconds",
         "From a round's first gradient to its result."},
    };
    for (size_t kind = 0; kind < ARRAY_LENGTH(histograms); kind++) {
        introduce_as(page, "histogram", histograms[kind].name, histograms[kind].help);
        for (uint32_t index = 0; index < users->meter_count; index++)
            write_histogram(
                page, histograms[kind].name, label_of_user(users, index).chars,
                (const void *)((const char *)&users->meters[index] + histograms[kind].offset));
    }
}

static void write_quotas(const struct users *users, figures_by_meter values, FILE *page) {
    introduce(page, "quota_use_ratio",
              "The user's use of a resource over their quota, where that is above 0.");
    for (uint32_t index = 0; index < MIN(users->meter_count, OWN_METERS); index++) {
        for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++) {
            uint64_t limit =
                quotas_limit(&users->options->quotas, users->meters[index].uid, resource);
            if (limit && limit != NO_LIMIT)
                write_of_user(page, "quota_use_ratio", users, index, resource_kinds[resource].field,
                              values[index][resource] / (double)limit);
        }
    }
    introduce(page, "refusals_total", "Requests that a quota or the memory limit has refused.");
    for (uint32_t index = 0; index < users->meter_count; index++)
        for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++)
            write_of_user(page, "refusals_total", users, index, resource_kinds[resource].field,
                          (double)users->meters[index].refusals[resource]);
}

static void count_link(void *count, const struct link_view *view) {
    *(double *)count += view->is_up;
}

static void write_cluster(const struct monitor *monitor, FILE *page) {
    double links = 0;
    cluster_show_links(monitor->core->cluster, count_link, &links);
    write_plain(page, "cluster_admitted", !core_cluster_trouble(monitor->core),
                "1 while the coordinator has admitted this node.");
    write_plain(page, "cluster_links", links, "Links to other nodes that are up.");
    write_plain(page, "cluster_lost_nodes_total", (double)cluster_losses(monitor->core->cluster),
                "Times that a node was lost while it shared a group with this one.");
    write_plain(page, "cluster_departures_total",
                (double)cluster_departures(monitor->core->cluster),
                "Times that a node has left this coordinator, for whatever reason.");
}

void metrics_write(struct monitor *monitor, FILE *page) {
    const struct timebase timebase = timebase_now();
    introduce(page, "build_info", "The daemon's release and event loop.");
    fprintf(page, "gradbus_build_info{version=\"" VERSION_TEXT "\",loop=\"%s\"} 1\n",
            loop_name(monitor->core->loop));
    write_plain(page, "start_time_seconds",
                ns_to_seconds(timebase_unix_ns(&timebase, monitor->core->began_ns)),
                "When the daemon started, since 1970.");
    write_plain(page, "engines", monitor->core->options->engines, "Threads that may reduce.");
    write_plain(page, "host_memory_limit_bytes", (double)monitor->core->options->memory_limit_bytes,
                "The most shared memory for all users together.");
    figures_by_meter values = {0};
    measure(monitor, values);
    for (size_t figure = 0; figure < FIGURE_COUNT; figure++) {
        introduce(page, figures[figure].name, figures[figure].help);
        for (uint32_t index = 0; index < monitor->core->users.meter_count; index++)
            write_of_user(page, figures[figure].name, &monitor->core->users, index, NULL,
                          values[index][figure]);
    }
    write_histograms(&monitor->core->users, page);
    write_quotas(&monitor->core->users, values, page);
    if (monitor->core->cluster)
        write_cluster(monitor, page);
}

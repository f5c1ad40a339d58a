/* `gradbus status`: the merged report, once, as text or JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/monitor/format.h"
#include "cli/monitor/merged_report.h"
#include "cli/monitor/stacks.h"
#include "proto/wire.h"

enum { MOST_ENDED = 5, MOST_GROUPS = 8 };

static const char usage[] =
    "Usage: gradbus status [OPTION]...\n"
    "Show this node's jobs, what a stuck one waits for, and how recent ones ended.\n"
    "\n"
    "  --json         print everything as JSON\n"
    "  --stacks       add the present stack of each rank that others wait for\n"
    "  --all          leave no group or ended job out of the text\n" MERGED_REPORT_USAGE;

struct page {
    double now_s;
    bool shows_all, shows_stacks;
};

static void print_process(const json_t *process) {
    printf("%s, pid %lld, %s", has_field(process, "name") ? text_at(process, "name") : "?",
           integer_at(process, "pid"), process_activity(process));
}

static void print_last_operations(const json_t *group) {
    FOR_EACH_AT (operation, group, "last_operations") {
        printf("      %s #%lld", text_at(operation, "operation"), integer_at(operation, "number"));
        if (integer_at(operation, "channel"))
            printf(" on channel %lld", integer_at(operation, "channel"));
        if (has_field(operation, "type"))
            printf(", %lld %s", integer_at(operation, "count"), text_at(operation, "type"));
        printf(": %s", text_at(operation, "outcome"));
        FOR_EACH_AT (rank, operation, "missing")
            printf(rank_index ? ", %lld" : ", without rank %lld", json_integer_value(rank));
        printf(has_field(operation, "site") ? " (%s)\n" : "%s\n", text_at(operation, "site"));
    }
}

static void print_group(const json_t *group, bool has_trouble) {
    const json_t *latency = json_object_get(group, "latency_s");
    printf("    group \"%s\": %lld ranks", group_title(group).chars, integer_at(group, "size"));
    if (integer_at(group, "nodes") > 1)
        printf(" on %lld nodes", integer_at(group, "nodes"));
    printf(", %lld operations", integer_at(group, "operations"));
    if (json_is_object(latency))
        printf(", p50 %s, p99 %s", format_time(number_at(latency, "p50")).chars,
               format_time(number_at(latency, "p99")).chars);
    if (!has_field(group, "end_reason"))
        printf(", waiting %.0f%% of the time", 100 * number_at(group, "waiting_share"));
    putchar('\n');
    const json_t *engine = json_object_get(group, "gpu_engine");
    if (json_is_object(engine))
        printf("      the GPU engine is \"%s\", because %s\n", text_at(engine, "name"),
               text_at(engine, "reason"));
    if (has_trouble)
        print_last_operations(group);
    if (has_field(group, "end_reason"))
        return;
    FOR_EACH_AT (rank, group, "ranks") {
        printf("      rank %lld (", integer_at(rank, "rank"));
        print_process(rank);
        printf(") causes %.0f%% of the waiting\n", 100 * number_at(rank, "blame_share"));
    }
    if (integer_at(group, "nodes") > 1)
        printf("      other nodes and the network cause %.0f%%\n",
               100 * number_at(group, "other_nodes_blame_share"));
}

static void print_accumulator(const json_t *accumulator) {
    printf("    accumulator \"%s\": %lld members, round %lld, version %lld\n",
           text_at(accumulator, "name"), integer_at(accumulator, "size"),
           integer_at(accumulator, "round"), integer_at(accumulator, "model_version"));
    FOR_EACH_AT (member, accumulator, "members") {
        printf("      member \"%s\" (", text_at(member, "member"));
        print_process(member);
        printf("): %s, %lld counted, %lld late\n", text_at(member, "stage"),
               integer_at(member, "counted"), integer_at(member, "late"));
    }
}

/* Shows failed groups that have operations to list, and a running job's live groups except
 * pairs. */
static bool is_shown_by_default(const json_t *job, const json_t *group) {
    if (has_field(group, "failure"))
        return count_at(group, "last_operations") > 0;
    return !has_field(job, "ended") && !has_field(group, "end_reason") && !has_field(group, "pair");
}

static void print_line(UNUSED void *context, int depth, const char *text) {
    printf("      %*s%s\n", 2 * depth, "", text);
}

static void print_places(const json_t *stall, const struct page *page) {
    stacks_show_calls(stall, print_line, NULL);
    if (page->shows_stacks)
        stacks_show(stall, print_line, NULL);
}

static void print_job(const json_t *job, const struct page *page) {
    const json_t *failure = json_object_get(job, "failure");
    bool has_trouble = json_is_object(failure) || count_at(job, "stalls") || page->shows_all;
    printf("  job \"%s\" of %s: ", text_at(job, "name"), text_at(job, "user"));
    if (has_field(job, "ended"))
        printf("%s on node %s %s ago, after %s", json_is_object(failure) ? "FAILED" : "ended",
               text_at(job, "node"), format_time(page->now_s - number_at(job, "ended")).chars,
               format_time(number_at(job, "ended") - number_at(job, "started")).chars);
    else
        printf("%s, started %s ago, host memory %s, GPU memory %s",
               count_at(job, "stalls")   ? "STALLED"
               : json_is_object(failure) ? "running after a FAILURE"
                                         : "running",
               format_time(page->now_s - number_at(job, "started")).chars,
               format_bytes(number_at(job, "host_memory_bytes")).chars,
               format_bytes(number_at(job, "gpu_memory_bytes")).chars);
    printf(", %lld operations", integer_at(job, "operations"));
    printf(integer_at(job, "rounds") ? ", %lld rounds\n" : "\n", integer_at(job, "rounds"));
    FOR_EACH_AT (stall, job, "stalls") {
        printf("    %s.\n", text_at(stall, "text"));
        print_places(stall, page);
    }
    if (json_is_object(failure))
        printf("    %s: %s.\n", text_at(failure, "status"), text_at(failure, "text"));
    if (has_field(failure, "stall"))
        printf("    By then %s.\n", text_at(json_object_get(failure, "stall"), "text"));
    print_places(json_object_get(failure, "stall"), page);
    FOR_EACH_AT (group, job, "groups")
        if (has_field(group, "straggler"))
            printf("    %s.\n", text_at(json_object_get(group, "straggler"), "text"));
    if (has_field(job, "is_partial"))
        puts("    There is too much to show it all; ask for this job alone, with --job.");
    size_t shown = 0;
    FOR_EACH_AT (group, job, "groups")
        if (page->shows_all || (is_shown_by_default(job, group) && shown++ < MOST_GROUPS))
            print_group(group, has_trouble);
    if (shown > MOST_GROUPS)
        printf("    and %zu more groups, which --all shows\n", shown - MOST_GROUPS);
    FOR_EACH_AT (accumulator, job, "accumulators")
        print_accumulator(accumulator);
}

static void print_daemon(const json_t *daemon, const struct page *page) {
    if (has_field(daemon, "error")) {
        printf("The daemon at %s cannot be asked: %s\n", text_at(daemon, "socket"),
               text_at(daemon, "error"));
        return;
    }
    printf("gradbusd %s on node %s, pid %lld, at %s: up %s, host memory %s\n",
           text_at(daemon, "release"), text_at(daemon, "node"), integer_at(daemon, "pid"),
           text_at(daemon, "socket"), format_time(page->now_s - number_at(daemon, "started")).chars,
           format_use(daemon, "host_memory").chars);
    const json_t *cluster = json_object_get(daemon, "cluster");
    size_t links = 0;
    FOR_EACH_AT (link, cluster, "links")
        links += has_field(link, "is_up");
    if (json_is_object(cluster))
        printf("  cluster: %s; links to other nodes: %zu; data: %s\n",
               has_field(cluster, "trouble") ? text_at(cluster, "trouble") : "admitted", links,
               json_is_true(json_object_get(cluster, "trusted_network"))
                   ? "not sealed (trusted network)"
                   : "sealed");
    const json_t *etcd = json_object_get(cluster, "etcd");
    if (has_field(etcd, "coordinator"))
        printf("  elected: node %s%s%s\n", text_at(etcd, "coordinator"),
               has_field(etcd, "trouble") ? "; this node " : "", text_at(etcd, "trouble"));
    FOR_EACH_AT (user, daemon, "users")
        if (!has_field(daemon, "is_private"))
            printf("  user %s: host memory %s, GPU memory %s, connections %s, groups %s\n",
                   text_at(user, "user"), format_use(user, "host_memory").chars,
                   format_use(user, "gpu_memory").chars, format_use(user, "connections").chars,
                   format_use(user, "groups").chars);
    FOR_EACH_AT (job, daemon, "jobs")
        print_job(job, page);
    if (!count_at(daemon, "jobs"))
        puts("  no jobs");
}

static void print_text(const json_t *report, bool shows_all, bool shows_stacks) {
    const struct page page = {number_at(report, "time"), shows_all, shows_stacks};
    FOR_EACH_AT (daemon, report, "daemons")
        print_daemon(daemon, &page);
    if (!count_at(report, "daemons"))
        puts("No daemon is running.");
    size_t shown[2] = {0}; /* by whether they failed */
    size_t left_out = 0;
    FOR_EACH_AT (job, report, "ended") {
        if (!job_index)
            puts("\nRecently ended:");
        if (shows_all || shown[has_field(job, "failure")]++ < MOST_ENDED)
            print_job(job, &page);
        else
            left_out++;
    }
    if (left_out)
        printf("  and %zu more, which --all shows\n", left_out);
}

int command_status(int argc, char **argv) {
    struct merged_report_options options = {.wants = QUERY_ENDED};
    bool wants_json = false;
    bool shows_all = false;
    const struct flag flags[] = {
        {"json", .is_given = &wants_json}, {"stacks", .is_given = &options.wants_stacks},
        {"all", .is_given = &shows_all},   {"socket", .text = &options.socket},
        {"job", .text = &options.job},     {0},
    };
    if (flags_parse(argc, argv, usage, flags, OPERANDS_NONE, NULL) < 0)
        return EXIT_USAGE;
    CLEANUP_JSON json_t *report = merged_report_collect(&options);
    if (options.job && !wants_json && !merged_report_has_jobs(report) &&
        !merged_report_has_errors(report))
        return ERROR(GRADBUS_EINVAL, "no job that you can see has that name or id");
    if (wants_json) {
        json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(16));
        putchar('\n');
    } else {
        print_text(report, shows_all, options.wants_stacks);
    }
    return fflush(stdout) != 0 || merged_report_has_errors(report) ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* `gradbus trace`: writes the recorded operations in Chrome's trace format. A job on a node is
 * shown as a process, and each rank's side of a channel as a thread. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/monitor/format.h"
#include "cli/monitor/merged_report.h"
#include "proto/wire.h"

#define DEFAULT_FILE "gradbus-trace.json"

enum { TRACE_VERSION = 1 };

static const char usage[] =
    "Usage: gradbus trace [OPTION]...\n"
    "Write the last operations and rounds of the running jobs, and of the last to have\n"
    "ended, as a trace for https://ui.perfetto.dev.\n"
    "\n"
    "  -o, --output FILE  (default: standard output, or in place of a terminal " DEFAULT_FILE
    ")\n" MERGED_REPORT_USAGE;

struct trace {
    json_t *events;
    json_int_t origin_ns;
    int process, thread;
    json_int_t free_ns; /* the thread's last slice ends here */
};

/* Takes `name` and `fields`. */
static void add_event(struct trace *trace, const char *phase, json_t *name, json_t *fields) {
    json_t *event = json_pack("{s:s, s:o, s:i, s:i}", "ph", phase, "name", name, "pid",
                              trace->process, "tid", trace->thread);
    json_object_update_new(event, fields);
    json_array_append_new(trace->events, event);
}

static void add_name(struct trace *trace, const char *kind, json_t *name) {
    add_event(trace, "M", json_string(kind), json_pack("{s:{s:o}}", "args", "name", name));
}

static double microseconds(json_int_t ns) {
    return (double)ns / 1000;
}

static void add_instant(struct trace *trace, const char *category, const char *name,
                        const char *scope, json_int_t ns, json_t *args) {
    add_event(trace, "i", json_string(name),
              json_pack("{s:f, s:s, s:s, s:o}", "ts", microseconds(ns - trace->origin_ns), "s",
                        scope, "cat", category, "args", args));
}

/* It starts where the last has ended. `args` may be NULL. */
static void add_slice(struct trace *trace, const char *category, json_t *name, json_int_t end_ns,
                      json_t *args) {
    add_event(trace, "X", name,
              json_pack("{s:f, s:f, s:s, s:O*}", "ts",
                        microseconds(trace->free_ns - trace->origin_ns), "dur",
                        microseconds(end_ns - trace->free_ns), "cat", category, "args", args));
}

static void add_phase(struct trace *trace, const char *name, json_int_t until_ns,
                      json_int_t end_ns) {
    until_ns = MIN(until_ns, end_ns);
    if (until_ns > trace->free_ns)
        add_slice(trace, "phase", json_string(name), until_ns, NULL);
    trace->free_ns = MAX(trace->free_ns, until_ns);
}

/* Slices must nest, so a queued operation is shown as starting when the previous one has ended. */
static void add_operation(struct trace *trace, const json_t *group, const json_t *operation,
                          size_t local_rank) {
    json_t *call = json_object_get(operation, "call");
    json_int_t arrival_ns =
        json_integer_value(json_array_get(json_object_get(operation, "arrivals_ns"), local_rank));
    if (!arrival_ns)
        return;
    json_int_t end_ns = integer_at(operation, "ended_ns");
    end_ns = end_ns ? end_ns : integer_at(json_object_get(group, "record"), "until_ns");
    json_int_t agreed_ns =
        integer_at(operation, "agreed_ns") ? integer_at(operation, "agreed_ns") : end_ns;
    json_int_t complete_ns = 0;
    FOR_EACH_AT (other, operation, "arrivals_ns")
        complete_ns =
            MAX(complete_ns, json_integer_value(other) ? json_integer_value(other) : end_ns);
    trace->free_ns = MAX(trace->free_ns, arrival_ns);
    end_ns = MAX(end_ns, trace->free_ns);
    json_t *name = json_sprintf("%s #%lld", text_at(call, "operation"), integer_at(call, "number"));
    if (has_field(operation, "sites")) {
        json_t *site = json_array_get(json_object_get(operation, "sites"), local_rank);
        CLEANUP_JSON json_t *own = json_copy(call);
        json_object_set(own, "site", site);
        add_slice(trace, "operation", name, end_ns, own);
    } else {
        add_slice(trace, "operation", name, end_ns, call);
    }
    add_instant(trace, "arrival", "arrival", "t", arrival_ns,
                json_pack("{s:I}", "number", integer_at(call, "number")));
    bool spans_nodes = integer_at(group, "nodes") > 1;
    add_phase(trace, "wait", complete_ns, end_ns);
    add_phase(trace, "wait for other nodes", agreed_ns, end_ns);
    add_phase(trace, "local reduction",
              spans_nodes ? agreed_ns + integer_at(operation, "work_ns") : end_ns, end_ns);
    add_phase(trace, "network", end_ns, end_ns);
}

/* A pair has a lane for each direction of a channel. */
static void name_thread(struct trace *trace, const json_t *group, const json_t *rank,
                        const json_t *operation) {
    struct text lane = {0};
    json_int_t channel = integer_at(json_object_get(operation, "call"), "channel");
    if (channel)
        text_append(&lane, ", channel %lld", channel);
    if (has_field(group, "pair"))
        text_append(&lane, ", from rank %lld",
                    json_integer_value(json_array_get(json_object_get(group, "pair"),
                                                      (size_t)integer_at(operation, "lane") % 2)));
    trace->thread++;
    trace->free_ns = 0;
    add_name(trace, "thread_name",
             json_sprintf("%s%s: rank %lld (%s, pid %lld)", group_title(group).chars, lane.chars,
                          integer_at(rank, "rank"), text_at(rank, "name"),
                          integer_at(rank, "pid")));
}

static void add_group(struct trace *trace, const json_t *group) {
    const json_t *record = json_object_get(group, "record");
    FOR_EACH_AT (rank, group, "ranks") {
        json_int_t lane = -1;
        FOR_EACH_AT (operation, record, "operations") {
            if (integer_at(operation, "lane") != lane)
                name_thread(trace, group, rank, operation);
            lane = integer_at(operation, "lane");
            add_operation(trace, group, operation, rank_index);
        }
    }
}

static void add_round(struct trace *trace, const json_t *event) {
    json_int_t end_ns = MAX(integer_at(event, "ended_ns"), trace->free_ns);
    CLEANUP_JSON json_t *args =
        json_pack("{s:s, s:I, s:b}", "closed_by", text_at(event, "words"), "samples",
                  integer_at(event, "amount"), "is_void", has_field(event, "is_void"));
    add_slice(trace, "round", json_sprintf("round %lld", integer_at(event, "round")), end_ns, args);
    add_phase(trace, "open", integer_at(event, "closed_ns"), end_ns);
    add_phase(trace, "sum", end_ns, end_ns);
}

static void add_round_event(struct trace *trace, const json_t *event) {
    const char *kind = text_at(event, "kind");
    json_int_t end_ns = integer_at(event, "ended_ns");
    trace->free_ns = MAX(trace->free_ns, MAX(integer_at(event, "began_ns"), trace->origin_ns));
    if (strcmp(kind, "round") == 0) {
        add_round(trace, event);
    } else if (strcmp(kind, "hand-over") == 0) {
        CLEANUP_JSON json_t *args = json_pack("{s:I}", "version", integer_at(event, "amount"));
        add_slice(trace, kind, json_string(text_at(event, "words")), MAX(end_ns, trace->free_ns),
                  args);
        trace->free_ns = MAX(end_ns, trace->free_ns);
    } else {
        json_t *args = json_pack("{s:I}", "round", integer_at(event, "round"));
        if (integer_at(event, "amount"))
            json_object_set(args, "samples", json_object_get(event, "amount"));
        add_instant(trace, kind, text_at(event, "words"), "t", end_ns, args);
    }
}

/* Each accumulator has a thread for its rounds, and one for each of this node's members. */
static void add_rounds(struct trace *trace, const json_t *job) {
    CLEANUP_JSON json_t *threads = json_object();
    FOR_EACH_AT (event, job, "round_events") {
        CLEANUP_JSON json_t *title = json_sprintf(
            "accumulator %s: %s%s", text_at(event, "accumulator"),
            has_field(event, "member") ? "member " : "rounds", text_at(event, "member"));
        const char *key = json_string_value(title);
        if (!json_object_get(threads, key))
            json_object_set_new(threads, key, json_array());
        json_array_append(json_object_get(threads, key), event);
    }
    for (void *at = json_object_iter(threads); at; at = json_object_iter_next(threads, at)) {
        const char *title = json_object_iter_key(at);
        trace->thread++;
        trace->free_ns = 0;
        add_name(trace, "thread_name", json_string(title));
        FOR_EACH_AT (event, threads, title)
            add_round_event(trace, event);
    }
}

static void add_job(struct trace *trace, const json_t *job) {
    if (has_field(job, "is_partial"))
        fprintf(stderr, "gradbus trace: job \"%s\" has more groups than one trace takes\n",
                text_at(job, "name"));
    trace->process = ++trace->thread;
    add_name(trace, "process_name",
             json_sprintf("job %s on %s", text_at(job, "name"), text_at(job, "node")));
    const json_t *failure = json_object_get(job, "failure");
    if (json_is_object(failure))
        add_instant(trace, "failure", text_at(failure, "status"), "p",
                    (json_int_t)(number_at(failure, "time") * 1e9),
                    json_pack("{s:s}", "text", text_at(failure, "text")));
    FOR_EACH_AT (group, job, "groups")
        add_group(trace, group);
    add_rounds(trace, job);
}

static void lower_to(json_int_t *first_ns, json_int_t ns) {
    if (ns && (!*first_ns || ns < *first_ns))
        *first_ns = ns;
}

/* Returns 0 if the job has no operation or round. */
static json_int_t first_event_ns(const json_t *job) {
    json_int_t first_ns = 0;
    FOR_EACH_AT (group, job, "groups")
        FOR_EACH_AT (operation, json_object_get(group, "record"), "operations")
            FOR_EACH_AT (arrival, operation, "arrivals_ns")
                lower_to(&first_ns, json_integer_value(arrival));
    FOR_EACH_AT (event, job, "round_events")
        lower_to(&first_ns,
                 integer_at(event, has_field(event, "member") ? "ended_ns" : "began_ns"));
    return first_ns;
}

/* Chooses the running jobs and the last to have ended. With --local-nodes that one has a record
 * from each node. */
static json_t *choose_jobs(const json_t *report) {
    json_t *jobs = json_array();
    FOR_EACH_AT (daemon, report, "daemons")
        FOR_EACH_AT (job, daemon, "jobs")
            if (first_event_ns(job))
                json_array_append(jobs, job);
    const json_t *last = NULL;
    FOR_EACH_AT (job, report, "ended") {
        if (!first_event_ns(job))
            continue;
        last = last ? last : job;
        if (strcmp(text_at(job, "name"), text_at(last, "name")) == 0 &&
            integer_at(job, "uid") == integer_at(last, "uid") &&
            number_at(job, "ended") >= number_at(last, "started"))
            json_array_append(jobs, job);
    }
    return json_pack("{s:o}", "jobs", jobs);
}

static json_t *make_trace(const json_t *chosen) {
    struct trace trace = {json_array(), INT64_MAX};
    FOR_EACH_AT (job, chosen, "jobs") {
        json_int_t first_ns = first_event_ns(job);
        json_int_t failed_ns =
            (json_int_t)(number_at(json_object_get(job, "failure"), "time") * 1e9);
        trace.origin_ns = MIN(trace.origin_ns, failed_ns ? MIN(first_ns, failed_ns) : first_ns);
    }
    FOR_EACH_AT (job, chosen, "jobs")
        add_job(&trace, job);
    return json_pack("{s:o, s:s, s:{s:i, s:o}}", "traceEvents", trace.events, "displayTimeUnit",
                     "ns", "otherData", "gradbus_trace_version", TRACE_VERSION, "origin_unix_ns",
                     json_sprintf("%lld", trace.origin_ns));
}

static int write_trace(const json_t *chosen, const char *path) {
    if (!count_at(chosen, "jobs"))
        return ERROR(GRADBUS_EINVAL,
                     "there is no such job, running or lately ended, with an operation to show");
    CLEANUP_JSON json_t *trace = make_trace(chosen);
    bool is_file = path && strcmp(path, "-") != 0;
    FILE *stream = is_file ? fopen(path, "we") : stdout;
    bool has_failed =
        !stream ||
        json_dumpf(trace, stream, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(15)) < 0 ||
        fputc('\n', stream) < 0;
    has_failed |= stream && (is_file ? fclose : fflush)(stream) != 0;
    if (has_failed)
        return ERROR_SYSTEM(errno, "cannot write %s", is_file ? path : "the trace");
    if (is_file)
        fprintf(stderr, "Wrote %s; open it at https://ui.perfetto.dev\n", path);
    return 0;
}

int command_trace(int argc, char **argv) {
    struct merged_report_options options = {.wants = QUERY_ENDED | QUERY_RECORDS};
    const char *path = isatty(STDOUT_FILENO) ? DEFAULT_FILE : NULL;
    const struct flag flags[] = {
        {"output", 'o', .text = &path},
        {"socket", .text = &options.socket},
        {"job", .text = &options.job},
        {0},
    };
    if (flags_parse(argc, argv, usage, flags, OPERANDS_NONE, NULL) < 0)
        return EXIT_USAGE;
    CLEANUP_JSON json_t *report = merged_report_collect(&options);
    FOR_EACH_AT (daemon, report, "daemons")
        if (has_field(daemon, "error"))
            fprintf(stderr, "gradbus trace: the daemon at %s cannot be asked: %s\n",
                    text_at(daemon, "socket"), text_at(daemon, "error"));
    CLEANUP_JSON json_t *chosen = choose_jobs(report);
    int status = write_trace(chosen, path);
    return status == 0 && merged_report_has_errors(report) ? EXIT_FAILURE : status;
}

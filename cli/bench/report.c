#include "cli/bench/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/environment.h"
#include "kernels/cpu/cpu.h"

enum { JSON_VERSION = 1 };

static bool ranks_assist(void) {
    int assists = 1;
    environment_switch("GRADBUS_ASSIST", &assists);
    return assists;
}

static const char *memory_name(const struct bench *bench) {
    return bench->uses_ordinary_memory ? "ordinary" : "daemon";
}

/* The share of the buffer that would cross each link of a ring, as nccl-tests counts it. */
static double bus_factor(enum kind kind, uint32_t ranks) {
    double others = (double)(ranks - 1) / ranks;
    if (kind == KIND_REDUCE || kind == KIND_BROADCAST)
        return 1;
    return kind == KIND_ALLREDUCE ? 2 * others : others;
}

void report_begin(struct report *report, const struct bench *bench, uint32_t ranks) {
    *report = (struct report){.bench = bench, .ranks = ranks};
    cpu_select();
    if (bench->prints_json) {
        report->rows = json_array();
        return;
    }
    printf("# gradbus %s: %s, %u ranks, %s memory, %s kernels, %s\n#\n", gradbus_version(),
           shapes[bench->kind].name, ranks, memory_name(bench), cpu_selected()->name,
           ranks_assist() ? "ranks assist" : "the daemon reduces");
    printf("#%66s%33s\n", "out-of-place", "in-place");
    printf("#%11s %12s %6s %6s %5s", "size", "count", "type", "redop", "root");
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        printf(" %10s %7s %7s %6s", "time", "algbw", "busbw", "#wrong");
    printf("\n#%11s %12s %19s", "(B)", "(elements)", "");
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        printf(" %10s %7s %7s%s", "(us)", "(GB/s)", "(GB/s)", placement ? "\n" : "       ");
}

void report_row(struct report *report, const struct row *row) {
    static const char *const placement_names[] = {"out_of_place", "in_place"};
    const struct bench *bench = report->bench;
    const struct shape *shape = &shapes[bench->kind];
    const char *type = dtype_names[row->call.dtype];
    const char *op = shape->reduces ? op_names[row->call.op] : "none";
    int root = shape->root_only[SEND] || shape->root_only[RECV] ? row->call.root : -1;
    json_t *object = NULL;
    if (bench->prints_json)
        object = json_pack("{sI sI ss ss si}", "size", (json_int_t)row->bytes, "count",
                           (json_int_t)row->call.count, "type", type, "redop", op, "root", root);
    else
        printf("%12" PRIu64 " %12" PRIu64 " %6s %6s %5d", row->bytes, row->call.count, type, op,
               root);
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++) {
        double time_us = row->time_us[placement];
        double algbw = (double)row->bytes / time_us / 1e3;
        double busbw = algbw * bus_factor(bench->kind, report->ranks);
        uint64_t wrong = row->wrong[placement];
        report->bandwidth_sum += busbw;
        report->bandwidth_count++;
        report->wrong += wrong;
        if (bench->prints_json)
            json_object_set_new(
                object, placement_names[placement],
                json_pack("{sf sf sf so}", "time_us", time_us, "algbw_gb_s", algbw, "busbw_gb_s",
                          busbw, "wrong",
                          bench->checks ? json_integer((json_int_t)wrong) : json_null()));
        else if (bench->checks)
            printf(" %10.2f %7.2f %7.2f %6" PRIu64, time_us, algbw, busbw, wrong);
        else
            printf(" %10.2f %7.2f %7.2f %6s", time_us, algbw, busbw, "N/A");
    }
    if (bench->prints_json)
        json_array_append_new(report->rows, object);
    else
        putchar('\n');
    fflush(stdout);
}

void report_end(struct report *report) {
    const struct bench *bench = report->bench;
    double average = report->bandwidth_sum / (double)MAX(report->bandwidth_count, 1);
    if (!bench->prints_json) {
        if (bench->checks)
            printf("# Out of bounds values : %" PRIu64 " %s\n", report->wrong,
                   report->wrong ? "FAILED" : "OK");
        printf("# Avg bus bandwidth    : %.4g\n", average);
        return;
    }
    json_t *document = json_pack(
        "{si ss si ss ss sb so sf}", "version", JSON_VERSION, "operation", shapes[bench->kind].name,
        "ranks", (int)report->ranks, "memory", memory_name(bench), "kernel", cpu_selected()->name,
        "assist", ranks_assist(), "results", report->rows, "avg_busbw_gb_s", average);
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(document);
}

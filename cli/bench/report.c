#include "cli/bench/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "kernels/cpu/cpu.h"

const char *const placement_names[PLACEMENT_COUNT] = {"out_of_place", "in_place"};
static const char simulator_warning[] = "This GPU is simulated: the times mean nothing.";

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

/* The fewest bytes that a collective must read and write, over all its ranks. */
static uint64_t traffic_bytes(const struct descriptor *call, uint32_t ranks,
                              enum placement placement) {
    /* In place, a block that is only copied is already where its own rank wants it. It is not
     * written there, and not read either unless other ranks get it too. */
    bool keeps_own_block = placement == IN_PLACE && !shapes[call->kind].reduces;
    bool others_get_it =
        ranks > 1 && (call->kind == KIND_BROADCAST || call->kind == KIND_ALLGATHER);
    uint64_t spared = call->count * dtype_size(call->dtype) * (others_get_it ? 1 : 2);
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        for (enum side side = SEND; side < SIDE_COUNT; side++)
            if (shape_uses(call, side, rank))
                bytes += shape_bytes(call, side, ranks);
        if (keeps_own_block && shape_uses(call, SEND, rank) && shape_uses(call, RECV, rank))
            bytes -= spared;
    }
    return bytes;
}

static bool is_simulated(const struct gpus_in_use *gpus_in_use) {
    return strstr(gpus_in_use->gpu_name, "simulated") != NULL;
}

void report_print_title(const struct report *report) {
    const struct bench *bench = report->bench;
    const struct gpus_in_use *gpus_in_use = &report->gpus_in_use;
    printf("# gradbus %s: %s, %u ranks, %s memory, ", gradbus_version(), shapes[bench->kind].name,
           report->ranks, memory_name(bench));
    if (!gpus_in_use->gpus) {
        printf("%s kernels, %s\n", cpu_selected()->name,
               ranks_assist() ? "ranks assist" : "the daemon reduces");
        return;
    }
    int version = gpus_in_use->nccl_version;
    if (version)
        printf("plain NCCL %d.%d.%d, ", version / 10000, version / 100 % 100, version % 100);
    if (*gpus_in_use->engine)
        printf("engine \"%s\", ", gpus_in_use->engine);
    if (bench->uses_graph)
        printf("replayed in a graph, ");
    printf("%u %s GPU%s (%s)\n", gpus_in_use->gpus, bench->keeps_gpu_busy ? "busy" : "idle",
           gpus_in_use->gpus > 1 ? "s" : "", gpus_in_use->gpu_name);
    if (is_simulated(gpus_in_use))
        printf("# %s\n", simulator_warning);
}

void report_begin(struct report *report, const struct bench *bench,
                  const struct gpus_in_use *gpus_in_use, uint32_t ranks) {
    *report = (struct report){.bench = bench, .gpus_in_use = *gpus_in_use, .ranks = ranks};
    cpu_select();
    if (bench->prints_json) {
        report->rows = json_array();
        return;
    }
    report_print_title(report);
    printf("#\n#%66s%33s", "out-of-place", "in-place");
    if (gpus_in_use->gpus)
        printf("%41s%16s", "out-of-place", "in-place");
    printf("\n#%11s %12s %6s %6s %5s", "size", "count", "type", "redop", "root");
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        printf(" %10s %7s %7s %6s", "time", "algbw", "busbw", "#wrong");
    if (gpus_in_use->gpus)
        printf(" %9s %8s %6s %8s %6s", "copy", "traffic", "share", "traffic", "share");
    printf("\n#%11s %12s %19s", "(B)", "(elements)", "");
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        printf(" %10s %7s %7s%s", "(us)", "(GB/s)", "(GB/s)", placement ? "" : "       ");
    if (gpus_in_use->gpus)
        printf(" %16s %8s %6s %8s %6s", "(GB/s)", "(GB/s)", "(%)", "(GB/s)", "(%)");
    putchar('\n');
}

/* Both rates count reads and writes, on all the GPUs. `object` is NULL for the table. */
static void compare_with_copy(const struct report *report, const struct row *row, json_t *object) {
    bool has_copy = row->copy_time_us > 0;
    double copy_rate =
        has_copy ? 2.0 * (double)row->bytes * report->gpus_in_use.gpus / row->copy_time_us / 1e3
                 : 0;
    if (object)
        json_object_set_new(
            object, "copy",
            has_copy ? json_pack("{sf sf}", "time_us", row->copy_time_us, "traffic_gb_s", copy_rate)
                     : json_null());
    else
        printf(" %9.2f", copy_rate);
    for (enum placement placement = 0; placement < PLACEMENT_COUNT; placement++) {
        uint64_t bytes = traffic_bytes(&row->call, report->ranks, placement);
        double rate = (double)bytes / row->time_us[placement] / 1e3;
        if (object)
            json_object_update_new(json_object_get(object, placement_names[placement]),
                                   json_pack("{sI sf so}", "traffic_bytes", (json_int_t)bytes,
                                             "traffic_gb_s", rate, "share_of_copy",
                                             has_copy ? json_real(rate / copy_rate) : json_null()));
        else if (has_copy)
            printf(" %8.2f %6.1f", rate, 100 * rate / copy_rate);
        else
            printf(" %8.2f %6s", rate, "N/A");
    }
}

void report_row(struct report *report, const struct row *row) {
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
    for (enum placement placement = 0; placement < PLACEMENT_COUNT; placement++) {
        bool is_checked = bench_checks(bench, placement);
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
                          is_checked ? json_integer((json_int_t)wrong) : json_null()));
        else if (is_checked)
            printf(" %10.2f %7.2f %7.2f %6" PRIu64, time_us, algbw, busbw, wrong);
        else
            printf(" %10.2f %7.2f %7.2f %6s", time_us, algbw, busbw, "N/A");
    }
    if (report->gpus_in_use.gpus)
        compare_with_copy(report, row, object);
    if (bench->prints_json)
        json_array_append_new(report->rows, object);
    else
        putchar('\n');
    fflush(stdout);
}

static json_t *describe_gpus(const struct report *report) {
    const struct gpus_in_use *gpus_in_use = &report->gpus_in_use;
    bool uses_nccl = report->bench->uses_nccl;
    return json_pack("{ss sb s{ss si sb sb ss*} so ss? sb}", "kernel", uses_nccl ? "nccl" : "cuda",
                     "assist", false, "gpu", "name", gpus_in_use->gpu_name, "count",
                     (int)gpus_in_use->gpus, "busy", report->bench->keeps_gpu_busy, "simulated",
                     is_simulated(gpus_in_use), "warning",
                     is_simulated(gpus_in_use) ? simulator_warning : NULL, "nccl_version",
                     uses_nccl ? json_integer(gpus_in_use->nccl_version) : json_null(), "engine",
                     uses_nccl ? NULL : gpus_in_use->engine, "graph", report->bench->uses_graph);
}

static double average_bandwidth(const struct report *report) {
    return report->bandwidth_sum / (double)MAX(report->bandwidth_count, 1);
}

json_t *report_take_json(struct report *report) {
    const struct bench *bench = report->bench;
    json_t *document =
        json_pack("{si ss si ss ss sb so sf}", "version", REPORT_VERSION, "operation",
                  shapes[bench->kind].name, "ranks", (int)report->ranks, "memory",
                  memory_name(bench), "kernel", cpu_selected()->name, "assist", ranks_assist(),
                  "results", report->rows, "avg_busbw_gb_s", average_bandwidth(report));
    report->rows = NULL;
    if (report->gpus_in_use.gpus)
        json_object_update_new(document, describe_gpus(report));
    return document;
}

void report_print_json(const json_t *document) {
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
}

void report_end(struct report *report) {
    if (report->bench->prints_json) {
        json_t *document = report_take_json(report);
        report_print_json(document);
        json_decref(document);
        return;
    }
    if (report->bench->checks)
        printf("# Out of bounds values : %" PRIu64 " %s\n", report->wrong,
               report->wrong ? "FAILED" : "OK");
    printf("# Avg bus bandwidth    : %.4g\n", average_bandwidth(report));
}

/* `gradbus bench --engines`: the same ranks measure each GPU engine in turn, and then plain NCCL.
 */
#include <string.h>

#include "cli/bench/fatal.h"
#include "cli/bench/report.h"
#include "cli/monitor/fields.h"
#include "shm/gpu_engine.h"

/* The engines come first. */
enum { PLAIN_NCCL = GPU_ENGINE_ANY, COLUMNS };

struct comparison {
    const struct bench *bench;
    json_t *documents; /* by column: a report, or an error */
    struct report title;
    bool has_failed;
};

static const char *column_name(unsigned column) {
    return column == PLAIN_NCCL ? "plain_nccl" : gpu_engine_name(column);
}

/* A client reads the variable when it connects. */
static void ask_for(enum gpu_engine engine) {
    if (setenv("GRADBUS_GPU_ENGINE", gpu_engine_name(engine), 1) < 0)
        exit_with_message("out of memory");
}

static void measure_column(struct comparison *comparison, unsigned column) {
    struct bench bench = *comparison->bench;
    bench.prints_json = true;
    bench.uses_nccl = column == PLAIN_NCCL;
    bench.uses_ordinary_memory |= bench.uses_nccl;
    ask_for(bench.uses_nccl ? GPU_ENGINE_WORKER : (enum gpu_engine)column);
    struct report report = {0};
    int status = bench_measure(&bench, column_name(column), &report);
    comparison->has_failed |= report.wrong || (status < 0 && status != GRADBUS_EUNSUPPORTED);
    if (status < 0)
        json_object_set_new(comparison->documents, column_name(column),
                            json_pack("{ss}", "error", error_text()));
    if (!report.bench)
        return;
    json_object_set_new(comparison->documents, column_name(column), report_take_json(&report));
    comparison->title = (struct report){comparison->bench, report.gpus_in_use, report.ranks};
    *comparison->title.gpus_in_use.engine = '\0';
}

static const json_t *document_of(const struct comparison *comparison, unsigned column) {
    return json_object_get(comparison->documents, column_name(column));
}

/* NULL past the last row, and in a column that could not run. */
static const json_t *row_of(const struct comparison *comparison, unsigned column, size_t index) {
    return json_array_get(json_object_get(document_of(comparison, column), "results"), index);
}

static bool print_row(const struct comparison *comparison, size_t index) {
    const json_t *row = NULL;
    for (unsigned column = 0; column < COLUMNS && !row; column++)
        row = row_of(comparison, column, index);
    if (!row)
        return false;
    printf("%12lld %12lld %6s %6s", integer_at(row, "size"), integer_at(row, "count"),
           text_at(row, "type"), text_at(row, "redop"));
    for (enum placement placement = 0; placement < PLACEMENT_COUNT; placement++) {
        for (unsigned column = 0; column < COLUMNS; column++) {
            const json_t *cell =
                json_object_get(row_of(comparison, column, index), placement_names[placement]);
            if (!cell || integer_at(cell, "wrong"))
                printf(" %10s", cell ? "WRONG" : "N/A");
            else
                printf(" %10.2f", number_at(cell, "time_us"));
        }
    }
    putchar('\n');
    return true;
}

static void print_table(const struct comparison *comparison) {
    if (comparison->title.bench)
        report_print_title(&comparison->title);
    for (unsigned column = 0; column < COLUMNS; column++)
        if (has_field(document_of(comparison, column), "error"))
            printf("# %s cannot run: %s\n", column_name(column),
                   text_at(document_of(comparison, column), "error"));
    printf("#\n#%82s%44s\n#%11s %12s %6s %6s", "out-of-place (us)", "in-place (us)", "size",
           "count", "type", "redop");
    for (unsigned cell = 0; cell < PLACEMENT_COUNT * COLUMNS; cell++)
        printf(" %10s", column_name(cell % COLUMNS));
    putchar('\n');
    for (size_t index = 0; print_row(comparison, index); index++) {
    }
}

int bench_compare_engines(const struct bench *bench) {
    /* Adding a variable is safe only before there are other threads. */
    ask_for(GPU_ENGINE_WORKER);
    /* This group keeps the job alive between the others. */
    gradbus_client *client;
    gradbus_group *group;
    exit_on_library_error(gradbus_connect(NULL, &client));
    exit_on_library_error(gradbus_join(client, NULL, &group));
    struct comparison comparison = {bench, json_object()};
    for (unsigned column = 0; column < COLUMNS; column++)
        measure_column(&comparison, column);
    CLEANUP_JSON json_t *document =
        json_pack("{si so}", "version", REPORT_VERSION, "engines", comparison.documents);
    bool reports = gradbus_rank(group) == 0;
    if (reports && bench->prints_json)
        report_print_json(document);
    else if (reports)
        print_table(&comparison);
    fflush(stdout);
    /* The launcher may end the other ranks once one has failed. */
    exit_on_library_error(gradbus_barrier(group, NULL));
    gradbus_disconnect(client);
    return comparison.has_failed || (reports && !comparison.title.bench) ? EXIT_FAILURE
                                                                         : EXIT_SUCCESS;
}

#include "cli/monitor/top/table.h"

#include <stdio.h>
#include <string.h>

#include "cli/monitor/format.h"
#include "cli/monitor/merged_report.h"
#include "cli/monitor/stacks.h"
#include "cli/monitor/top/banner.h"
#include "cli/monitor/top/trends.h"

const char *const order_names[ORDER_COUNT] = {"bytes", "ops", "latency", "wait", "memory", "name"};

enum column {
    COLUMN_OPS,
    COLUMN_BYTES,
    COLUMN_P50,
    COLUMN_P99,
    COLUMN_HOST,
    COLUMN_GPU,
    COLUMN_WAIT,
    COLUMN_BLAME,
    COLUMN_COUNT
};

enum {
    CELL_COLUMNS = 6,
    LEAST_TREND_COLUMNS = 7,
    LEAST_NAME_COLUMNS = 12,
    ROOMY_NAME_COLUMNS = 24
};

struct table {
    struct canvas *canvas;
    const struct layout *layout;
    int name_columns, trend_columns;
    bool has_several_nodes;
};

/* A label may run on over the empty cells that follow it. */
struct row {
    struct size_text cells[COLUMN_COUNT];
    enum style styles[COLUMN_COUNT];
    const json_t *trend;
    double trend_top; /* 0 scales the trend to its own highest value */
};

static double sort_value(const json_t *object, enum order order) {
    if (order == ORDER_LATENCY)
        return number_at(json_object_get(object, "latency_s"), "p99");
    if (order == ORDER_MEMORY)
        return number_at(object, "host_memory_bytes") + number_at(object, "gpu_memory_bytes");
    if (order == ORDER_WAIT)
        return number_at(object, "waiting_share") + number_at(object, "blame_share");
    return order == ORDER_NAME ? 0 : number_at(object, order == ORDER_OPS ? "rate" : "byte_rate");
}

/* Stalled and failed jobs sort first: they move no data, but matter most to the viewer. */
static int severity_of(const json_t *object) {
    return count_at(object, "stalls") ? 2 : has_field(object, "failure");
}
static int compare(const json_t *a, const json_t *b, const void *context) {
    const struct layout *layout = context;
    int stalls = severity_of(b) - severity_of(a);
    double difference = sort_value(b, layout->order) - sort_value(a, layout->order);
    int order = difference             ? (difference > 0) - (difference < 0)
                : has_field(a, "rank") ? (int)(integer_at(a, "rank") - integer_at(b, "rank"))
                                       : strverscmp(text_at(a, "name"), text_at(b, "name"));
    return stalls ? stalls : layout->is_reversed ? -order : order;
}

static void draw_trend(const struct table *table, const struct row *row) {
    /* Full blocks would run into the row above. */
    static const char *const bars[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇"};
    static const char *const marks[] = {"_", ".", ",", "-", "=", "+", "#"};
    size_t count = json_array_size(row->trend);
    size_t first = count - MIN(count, (size_t)table->trend_columns);
    double top = row->trend_top;
    for (size_t index = first; index < count; index++)
        top = MAX(top, json_number_value(json_array_get(row->trend, index)));
    for (size_t index = first; index < count; index++) {
        double value = json_number_value(json_array_get(row->trend, index));
        size_t level = value > 0 ? (size_t)(value / top * 6 + 0.5) : 0;
        canvas_print(table->canvas, row->trend_top ? STYLE_WARNING : STYLE_TREND, "%s%s",
                     index == first ? " " : "",
                     canvas_glyph(table->canvas, bars[level], marks[level]));
    }
}

static void finish_row(const struct table *table, const struct row *row) {
    for (int column = 0; column < COLUMN_COUNT; column++) {
        if (!*row->cells[column].chars)
            continue;
        canvas_fit(table->canvas, STYLE_PLAIN, table->name_columns + column * CELL_COLUMNS);
        canvas_print(table->canvas, row->styles[column], "%*s", CELL_COLUMNS,
                     row->cells[column].chars);
    }
    if (json_array_size(row->trend)) {
        canvas_fit(table->canvas, STYLE_PLAIN, table->name_columns + COLUMN_COUNT * CELL_COLUMNS);
        draw_trend(table, row);
    }
}

static void set_share(struct row *row, enum column column, double share, bool may_warn) {
    snprintf(row->cells[column].chars, sizeof row->cells[column].chars, "%.0f%%", 100 * share);
    row->styles[column] = may_warn && share >= 0.5 ? STYLE_WARNING : STYLE_PLAIN;
}

static struct row row_of(const json_t *object) {
    struct row row = {.cells = {{"-"}, {"-"}}, .trend = json_object_get(object, "trend")};
    const json_t *latency = json_object_get(object, "latency_s");
    if (has_field(object, "rate")) {
        row.cells[COLUMN_OPS] = format_count(number_at(object, "rate"));
        row.cells[COLUMN_BYTES] = format_bytes(number_at(object, "byte_rate"));
    }
    if (json_is_object(latency)) {
        row.cells[COLUMN_P50] = format_time(number_at(latency, "p50"));
        row.cells[COLUMN_P99] = format_time(number_at(latency, "p99"));
    }
    if (has_field(object, "waiting_share"))
        set_share(&row, COLUMN_WAIT, number_at(object, "waiting_share"), true);
    return row;
}

/* `is_last` has an entry for each level below the job. */
static void start_branch(const struct table *table, int depth, const bool *is_last) {
    struct canvas *canvas = table->canvas;
    canvas_start_line(canvas);
    if (depth > 1)
        canvas_print(canvas, STYLE_FAINT, "%s",
                     is_last[0] ? "  " : canvas_glyph(canvas, "│ ", "| "));
    canvas_print(canvas, STYLE_FAINT, "%s",
                 is_last[depth - 1] ? canvas_glyph(canvas, "└ ", "` ")
                                    : canvas_glyph(canvas, "├ ", "+ "));
}

static void draw_process(const struct table *table, const json_t *process) {
    const char *state = text_at(process, "state");
    if (strcmp(state, "running") != 0)
        canvas_print(table->canvas, STYLE_BAD, "  %s", state);
    canvas_print(table->canvas, STYLE_FAINT, "  %s, pid %lld", text_at(process, "name"),
                 integer_at(process, "pid"));
}

static void draw_group(const struct table *table, const json_t *group, bool is_last) {
    start_branch(table, 1, &is_last);
    canvas_print(table->canvas, has_field(group, "failure") ? STYLE_BAD : STYLE_PLAIN, "%s",
                 group_title(group).chars);
    canvas_print(table->canvas, STYLE_FAINT, " (%lld)", integer_at(group, "size"));
    struct row row = row_of(group);
    finish_row(table, &row);
    if (table->layout->hides_ranks)
        return;
    bool spans_nodes = integer_at(group, "nodes") > 1;
    bool may_warn = number_at(group, "waiting_share") >= 0.1;
    sort_array(json_object_get(group, "ranks"), compare, table->layout);
    FOR_EACH_AT (rank, group, "ranks") {
        start_branch(table, 2,
                     (bool[]){is_last, !spans_nodes && rank_index + 1 == count_at(group, "ranks")});
        canvas_print(table->canvas, STYLE_PLAIN, "rank %lld", integer_at(rank, "rank"));
        draw_process(table, rank);
        row = (struct row){.trend = json_object_get(rank, "trend"), .trend_top = 1};
        set_share(&row, COLUMN_BLAME, number_at(rank, "blame_share"), may_warn);
        finish_row(table, &row);
    }
    if (spans_nodes) {
        start_branch(table, 2, (bool[]){is_last, true});
        canvas_print(table->canvas, STYLE_PLAIN, "other nodes (%lld) and the network",
                     integer_at(group, "nodes") - 1);
        row = (struct row){0};
        set_share(&row, COLUMN_BLAME, number_at(group, "other_nodes_blame_share"), may_warn);
        finish_row(table, &row);
    }
}

static void draw_accumulator(const struct table *table, const json_t *accumulator, bool is_last) {
    start_branch(table, 1, &is_last);
    canvas_print(table->canvas, STYLE_PLAIN, "%s", text_at(accumulator, "name"));
    canvas_print(table->canvas, STYLE_FAINT, " (%lld)", integer_at(accumulator, "size"));
    struct row row = row_of(accumulator);
    row.trend = NULL;
    finish_row(table, &row);
    canvas_print(table->canvas, STYLE_PLAIN, "  round %lld, version %lld",
                 integer_at(accumulator, "round"), integer_at(accumulator, "model_version"));
    row = (struct row){.trend = json_object_get(accumulator, "trend")};
    finish_row(table, &row);
    FOR_EACH_AT (member, table->layout->hides_ranks ? NULL : accumulator, "members") {
        start_branch(table, 2,
                     (bool[]){is_last, member_index + 1 == count_at(accumulator, "members")});
        canvas_print(table->canvas, STYLE_PLAIN, "%s", text_at(member, "member"));
        draw_process(table, member);
        canvas_print(table->canvas,
                     strcmp(text_at(member, "stage"), "in step") == 0 ? STYLE_PLAIN : STYLE_WARNING,
                     "  %s, %lld counted, %lld late", text_at(member, "stage"),
                     integer_at(member, "counted"), integer_at(member, "late"));
    }
}

static bool is_shown(const json_t *group) {
    return has_field(group, "failure") ||
           (!has_field(group, "end_reason") &&
            (!has_field(group, "pair") || integer_at(group, "operations")));
}

static void draw_stack_line(void *canvas, int depth, const char *text) {
    canvas_wrap(canvas, depth ? STYLE_PLAIN : STYLE_STRONG, depth ? "      " : "    ", text);
}

static void draw_job(const struct table *table, const json_t *job) {
    struct canvas *canvas = table->canvas;
    canvas_start_line(canvas);
    canvas_print(canvas, count_at(job, "stalls") ? STYLE_BAD : STYLE_STRONG, "%s",
                 text_at(job, "name"));
    canvas_print(canvas, STYLE_FAINT, " %s", text_at(job, "user"));
    if (table->has_several_nodes)
        canvas_print(canvas, STYLE_FAINT, "@%s", text_at(job, "node"));
    struct row row = row_of(job);
    row.cells[COLUMN_HOST] = format_bytes(number_at(job, "host_memory_bytes"));
    row.cells[COLUMN_GPU] = format_bytes(number_at(job, "gpu_memory_bytes"));
    finish_row(table, &row);
    size_t left = count_at(job, "accumulators");
    FOR_EACH_AT (group, job, "groups")
        left += is_shown(group);
    const char *indent = left ? canvas_glyph(canvas, "│ ", "| ") : "  ";
    FOR_EACH_AT (stall, job, "stalls") {
        canvas_wrap(canvas, STYLE_BAD, indent, text_at(stall, "text"));
        if (table->layout->shows_stacks) {
            stacks_show_calls(stall, draw_stack_line, canvas);
            stacks_show(stall, draw_stack_line, canvas);
        }
    }
    canvas_wrap(canvas, STYLE_WARNING, indent, text_at(json_object_get(job, "failure"), "text"));
    FOR_EACH_AT (group, job, "groups")
        canvas_wrap(canvas, STYLE_WARNING, indent,
                    text_at(json_object_get(group, "straggler"), "text"));
    sort_array(json_object_get(job, "groups"), compare, table->layout);
    FOR_EACH_AT (group, job, "groups")
        if (is_shown(group))
            draw_group(table, group, --left == 0);
    FOR_EACH_AT (accumulator, job, "accumulators")
        draw_accumulator(table, accumulator, --left == 0);
}

static void draw_links(const json_t *daemon, struct canvas *canvas) {
    const json_t *cluster = json_object_get(daemon, "cluster");
    if (!count_at(cluster, "links"))
        return;
    canvas_start_line(canvas);
    canvas_start_line(canvas);
    canvas_print(canvas, STYLE_STRONG, "Links of node %s", text_at(daemon, "node"));
    canvas_wrap(canvas, STYLE_BAD, "  ", text_at(cluster, "trouble"));
    FOR_EACH_AT (link, cluster, "links") {
        canvas_start_line(canvas);
        canvas_print(canvas, STYLE_PLAIN, "  %s%s%s at %s", text_at(link, "role"),
                     has_field(link, "node") ? " " : "", text_at(link, "node"),
                     text_at(link, "address"));
        canvas_fit(canvas, STYLE_PLAIN, 40);
        canvas_print(canvas, has_field(link, "is_up") ? STYLE_GOOD : STYLE_BAD,
                     has_field(link, "is_up") ? " up" : " down");
        if (has_field(link, "is_up"))
            canvas_print(canvas, STYLE_PLAIN, ", round trip %s, heard %s ago",
                         format_time(number_at(link, "round_trip_s")).chars,
                         format_time(number_at(link, "silent_s")).chars);
    }
}

static void draw_heading(const struct table *table) {
    static const char *const titles[COLUMN_COUNT] = {"OPS/S", "B/S", "P50",  "P99",
                                                     "HOST",  "GPU", "WAIT", "BLAME"};
    struct canvas *canvas = table->canvas;
    canvas_start_line(canvas);
    canvas_print(canvas, STYLE_HEADING, "JOB, by %s%s", order_names[table->layout->order],
                 table->layout->is_reversed ? ", reversed" : "");
    canvas_fit(canvas, STYLE_HEADING, table->name_columns);
    for (int column = 0; column < COLUMN_COUNT; column++)
        canvas_print(canvas, STYLE_HEADING, "%*s", CELL_COLUMNS, titles[column]);
    canvas_print(canvas, STYLE_HEADING, " TREND");
    canvas_fit(canvas, STYLE_HEADING, canvas->width);
    canvas->fixed_count = canvas->count;
}

void table_draw(json_t *report, const struct layout *layout, struct canvas *canvas) {
    int room = canvas->width - COLUMN_COUNT * CELL_COLUMNS - 1;
    int trend_columns =
        MIN(MAX((room - ROOMY_NAME_COLUMNS) / 2, LEAST_TREND_COLUMNS), TREND_LENGTH);
    struct table table = {canvas, layout, MAX(room - trend_columns, LEAST_NAME_COLUMNS),
                          trend_columns};
    banner_draw(report, canvas);
    draw_heading(&table);
    CLEANUP_JSON json_t *all = json_pack("{s:[]}", "jobs");
    const char *node = NULL;

    FOR_EACH_AT (daemon, report, "daemons") {
        json_array_extend(json_object_get(all, "jobs"), json_object_get(daemon, "jobs"));
        if (has_field(daemon, "error")) {
            struct text text = {0};
            text_append(&text, "The daemon at %s cannot be asked: %s", text_at(daemon, "socket"),
                        text_at(daemon, "error"));
            canvas_wrap(canvas, STYLE_BAD, "", text.chars);
            continue;
        }
        node = node ? node : text_at(daemon, "node");
        table.has_several_nodes |= strcmp(node, text_at(daemon, "node")) != 0;
    }
    sort_array(json_object_get(all, "jobs"), compare, layout);
    FOR_EACH_AT (job, all, "jobs")
        draw_job(&table, job);
    if (!count_at(all, "jobs") && !merged_report_has_errors(report))
        canvas_wrap(canvas, STYLE_FAINT, "",
                    count_at(report, "daemons") ? "No jobs." : "No daemon is running.");
    FOR_EACH_AT (daemon, report, "daemons")
        draw_links(daemon, canvas);
}

/* `gradbus top`: takes a merged report at intervals, for the screen or for a pipe. */
#include <locale.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/error.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/monitor/merged_report.h"
#include "cli/monitor/top/screen.h"
#include "cli/monitor/top/trends.h"

/* The first frame needs two reports for its rates. */
#define FIRST_DELAY_NS (250 * NS_PER_MS)
#define LEAST_DELAY_NS (100 * NS_PER_MS)

enum { PIPE_COLUMNS = 120 };

static const char usage[] =
    "Usage: gradbus top [OPTION]...\n"
    "Watch this node's jobs, groups and ranks. The key h explains the columns.\n"
    "\n"
    "  -b, --batch    print plain text, as it does when the output is no terminal\n"
    "  -n, --count N  stop after so many pictures\n"
    "  -d, --delay TIME  between them (default: 1s)\n"
    "  --stacks       start with the stacks shown, as the key t does\n"
    "  --sort KEY     bytes (default), ops, latency, wait, memory or name\n" MERGED_REPORT_USAGE;

struct top {
    struct merged_report_options report;
    struct screen screen;
    bool is_batch;
    int64_t count; /* 0 for no end */
    uint64_t delay_ns;
};

static int parse_delay(void *context, const char *text) {
    struct top *top = context;
    int status = parse_duration("-d", text, MOST_BARE_PAUSE_S, &top->delay_ns);
    if (status == 0 && top->delay_ns < LEAST_DELAY_NS)
        return ERROR(GRADBUS_EINVAL, "-d must be at least 100ms");
    return status;
}

static int parse_order(void *context, const char *text) {
    struct top *top = context;
    int index = parse_choice("--sort", text, order_names, ORDER_COUNT);
    top->screen.layout.order = (enum order)MAX(index, 0);
    return MIN(index, 0);
}

static int batch_width(void) {
    struct winsize size = {0};
    int64_t columns;
    if (environment_text("COLUMNS") &&
        parse_integer("COLUMNS", getenv("COLUMNS"), 1, INT_MAX, &columns) == 0)
        return (int)columns;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : PIPE_COLUMNS;
}

static bool print_frame(json_t *report, const struct layout *layout) {
    struct canvas canvas = canvas_new(batch_width());
    table_draw(report, layout, &canvas);
    for (struct line *line = canvas.lines; line < canvas.lines + canvas.count; line++) {
        while (line->length && line->text[line->length - 1] == L' ')
            line->text[--line->length] = L'\0';
        printf("%ls\n", line->text);
    }
    canvas_free(&canvas);
    return putchar('\n') != EOF && fflush(stdout) == 0;
}

static int watch(struct top *top) {
    CLEANUP_JSON json_t *previous = NULL;
    for (int64_t frames = 0;; frames++) {
        top->report.wants_stacks = top->screen.layout.shows_stacks;
        CLEANUP_JSON json_t *report = merged_report_collect(&top->report);
        trends_add(report, &previous);
        uint64_t next_ns =
            clock_now_ns() + (frames ? top->delay_ns : MIN(top->delay_ns, FIRST_DELAY_NS));
        if (!top->is_batch && !screen_show(&top->screen, report, next_ns))
            return EXIT_SUCCESS;
        if (top->is_batch && frames && !print_frame(report, &top->screen.layout))
            return EXIT_FAILURE;
        if (top->count && frames == top->count)
            return merged_report_has_errors(report) ? EXIT_FAILURE : EXIT_SUCCESS;
        struct timespec until = ns_to_timespec(next_ns);
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    }
}

int command_top(int argc, char **argv) {
    struct top top = {.is_batch = !isatty(STDOUT_FILENO) || !isatty(STDIN_FILENO),
                      .delay_ns = NS_PER_S};
    const struct flag flags[] = {
        {"batch", 'b', &top.is_batch},
        {"count", 'n', .integer = &top.count, 1, INT64_MAX},
        {"delay", 'd', .parse = parse_delay},
        {"stacks", .is_given = &top.screen.layout.shows_stacks},
        {"sort", .parse = parse_order},
        {"socket", .text = &top.report.socket},
        {"job", .text = &top.report.job},
        {0},
    };
    if (flags_parse(argc, argv, usage, flags, OPERANDS_NONE, &top) < 0)
        return EXIT_USAGE;
    top.report.has_short_timeout = !top.is_batch;
    setlocale(LC_CTYPE, "");
    if (top.is_batch)
        return watch(&top);
    int status = screen_open();
    if (status < 0)
        return status;
    status = watch(&top);
    screen_close();
    return status;
}

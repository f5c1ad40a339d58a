/* `gradbus doctor`: runs the checks, and prints what they find. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/doctor/checks.h"
#include "cli/flags.h"
#include "cli/monitor/merged_report.h"
#include "proto/cluster_request.h"

enum { DRIVER_TIMEOUT_S = 120 };

static const char usage[] =
    "Usage: gradbus doctor [--socket PATH]\n"
    "Check this node's set-up, and say what to do about each problem. It exits with 1\n"
    "if something cannot work, and with 0 if there are only warnings.\n";

static bool has_failure, needs_remedy;
static const char *last_topic = "";

PRINTF_LIKE(3, 0)
static void print_line(const char *mark, const char *topic, const char *format, va_list arguments) {
    char text[2 * ERROR_TEXT_BYTES];
    char escaped[4 * ERROR_TEXT_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    text_defuse(escaped, text, sizeof escaped);
    printf("%-5s %-12s %s\n", mark, topic, escaped);
    fflush(stdout);
}

void print_finding(enum health health, const char *topic, const char *format, ...) {
    static const char *const marks[] = {"ok", "skip", "warn", "FAIL"};
    has_failure |= health == HEALTH_FAIL;
    needs_remedy |= health >= HEALTH_WARN;
    last_topic = topic;
    va_list arguments;
    va_start(arguments, format);
    print_line(marks[health], topic, format, arguments);
    va_end(arguments);
}

bool has_finding_on(const char *topic) {
    return strcmp(topic, last_topic) == 0;
}

void print_remedy(const char *format, ...) {
    if (!needs_remedy)
        return;
    needs_remedy = false;
    va_list arguments;
    va_start(arguments, format);
    print_line("", "     remedy:", format, arguments);
    va_end(arguments);
}

static void on_hung_driver(UNUSED int number) {
    static const char text[] =
        "FAIL  driver       it does not answer\n"
        "           remedy: look for Xid errors in dmesg; the GPU may need a reset\n";
    UNUSED ssize_t written = write(STDOUT_FILENO, text, sizeof text - 1);
    _exit(EXIT_FAILURE);
}

int command_doctor(int argc, char **argv) {
    struct merged_report_options options = {0};
    const struct flag flags[] = {{"socket", .text = &options.socket}, {0}};
    if (flags_parse(argc, argv, usage, flags, OPERANDS_NONE, NULL) < 0)
        return EXIT_USAGE;
    CLEANUP_JSON json_t *report = merged_report_collect(&options);
    bool is_in_cluster = cluster_request_is_in_environment();
    FOR_EACH_AT (daemon, report, "daemons")
        is_in_cluster |= has_field(daemon, "cluster");
    check_daemons(report);
    check_io_uring(report);
    check_huge_pages();
    check_limits(report);
    check_cpu_quota(report);
    signal(SIGALRM, on_hung_driver);
    alarm(DRIVER_TIMEOUT_S);
    check_gpus(report, is_in_cluster);
    alarm(0);
    check_ucx(check_sealing(report));
    check_coordinator(report);
    return has_failure ? EXIT_FAILURE : EXIT_SUCCESS;
}

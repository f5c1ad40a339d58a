#include "cli/monitor/merged_report.h"

#include <glob.h>
#include <pwd.h>
#include <string.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/environment.h"
#include "base/text.h"
#include "cli/monitor/py_spy.h"
#include "cli/monitor/query.h"
#include "proto/endpoint.h"
#include "proto/records.h"
#include "proto/wire.h"

#define QUERY_TIMEOUT_NS (5 * NS_PER_S)
#define MOST_RECORD_BYTES (256 * MIB)

/* While a daemon awaits other nodes' answers, it is asked again after doubling pauses. */
enum { FIRST_PAUSE_US = 10000, LONGEST_PAUSE_US = 400000, LONGEST_SHORT_PAUSE_US = 80000 };

static json_t *escaped_string(const char *text) {
    char escaped[8 * ERROR_TEXT_BYTES];
    text_defuse(escaped, text, sizeof escaped);
    return json_string(escaped);
}

/* jansson limits the depth of this recursion. */
static void escape_strings(json_t *value) { // NOLINT(misc-no-recursion)
    const char *key;
    size_t index;
    json_t *part;
    if (json_is_string(value)) {
        CLEANUP_JSON json_t *escaped = escaped_string(json_string_value(value));
        json_string_set(value, escaped ? json_string_value(escaped) : "");
    }
    json_object_foreach (value, key, part)
        escape_strings(part);
    json_array_foreach (value, index, part)
        escape_strings(part);
}

static void name_user(json_t *object) {
    const struct passwd *user = getpwuid((uid_t)integer_at(object, "uid"));
    json_object_set_new(object, "user",
                        user ? escaped_string(user->pw_name)
                             : json_sprintf("%lld", integer_at(object, "uid")));
}

static bool is_listed(const json_t *jobs, const json_t *job) {
    for (size_t index = 0; index < json_array_size(jobs); index++)
        if (strcmp(text_at(json_array_get(jobs, index), "id"), text_at(job, "id")) == 0)
            return true;
    return false;
}

static void take_jobs(json_t *to, const json_t *from, const char *key,
                      const struct merged_report_options *options) {
    CLEANUP_JSON json_t *wanted = options->job ? escaped_string(options->job) : NULL;
    FOR_EACH_AT (job, from, key) {
        if ((wanted && !json_equal(wanted, json_object_get(job, "name")) &&
             !json_equal(wanted, json_object_get(job, "id"))) ||
            is_listed(to, job))
            continue;
        name_user(job);
        FOR_EACH_AT (group, job, "groups")
            if (!(options->wants & QUERY_RECORDS))
                json_object_del(group, "record");
        if (!(options->wants & QUERY_RECORDS))
            json_object_del(job, "round_events");
        json_array_append(to, job);
    }
}

static int ask(const char *address, const struct merged_report_options *options,
               json_t **status_report, uint32_t *owner) {
    struct wire_query query = {{WIRE_MAGIC, WIRE_VERSION, WIRE_VERSION, ""}, options->wants};
    if (options->job && strlen(options->job) < sizeof query.hello.job)
        text_copy(query.hello.job, options->job, sizeof query.hello.job);
    for (useconds_t pause_us = FIRST_PAUSE_US;; pause_us *= 2) {
        int status =
            query_daemon(address, &query, options->has_short_timeout ? NS_PER_S : QUERY_TIMEOUT_NS,
                         status_report, owner);
        if (status < 0 || !has_field(*status_report, "is_awaiting") ||
            pause_us > (options->has_short_timeout ? LONGEST_SHORT_PAUSE_US : LONGEST_PAUSE_US))
            return status;
        json_decref(*status_report);
        usleep(pause_us);
    }
}

/* A daemon that the user did not name is left out if it is not there, or belongs to another
 * user. */
static void add_daemon(json_t *report, const char *address, bool is_named,
                       const struct merged_report_options *options) {
    CLEANUP_JSON json_t *status_report = NULL;
    uint32_t owner = geteuid();
    int status = ask(address, options, &status_report, &owner);
    /* Any user can bind an abstract name. */
    bool is_other_users = *address == '@' && geteuid() != 0 && owner != geteuid();
    if (!is_named && (status == GRADBUS_EDAEMON_LOST || is_other_users))
        return;
    escape_strings(status_report);
    json_t *daemon = json_pack("{s:o, s:o}", "socket", escaped_string(address), "error",
                               status < 0 ? escaped_string(error_text()) : json_null());
    json_object_update_missing(daemon, json_object_get(status_report, "daemon"));
    FOR_EACH_AT (user, daemon, "users")
        name_user(user);
    json_t *jobs = json_array();
    take_jobs(jobs, daemon, "jobs", options);
    json_object_set_new(daemon, "jobs", jobs);
    take_jobs(json_object_get(report, "ended"), status_report, "ended", options);
    json_array_append_new(json_object_get(report, "daemons"), daemon);
}

/* Each line of /proc/net/unix has flags, type, state, inode and name, after three other fields. */
static void find_private_daemons(json_t *addresses) {
    char prefix[ADDRESS_BYTES] = PRIVATE_SOCKET_PREFIX;
    if (geteuid() != 0)
        snprintf(prefix, sizeof prefix, PRIVATE_SOCKET_PREFIX "%u/", geteuid());
    CLEANUP_FCLOSE FILE *sockets = fopen("/proc/net/unix", "re");
    char line[512];
    while (sockets && fgets(line, sizeof line, sockets)) {
        char flags[16];
        char name[ADDRESS_BYTES];
        if (sscanf(line, "%*s %*s %*s %15s %*s %*s %*s %107s", flags, name) == 2 &&
            strcmp(flags, "00010000") == 0 && strncmp(name, prefix, strlen(prefix)) == 0)
            json_object_set_new(addresses, name, json_null());
    }
}

static void add_all_daemons(json_t *report, const struct merged_report_options *options) {
    CLEANUP_JSON json_t *addresses = json_pack("{s:n}", SYSTEM_SOCKET);
    char own[ADDRESS_BYTES];
    if (endpoint_of_user_service(own))
        json_object_set_new(addresses, own, json_null());
    glob_t found;
    if (geteuid() == 0 && glob("/run/user/*/" USER_SOCKET, 0, NULL, &found) == 0) {
        for (size_t index = 0; index < found.gl_pathc; index++)
            json_object_set_new(addresses, found.gl_pathv[index], json_null());
        globfree(&found);
    }
    find_private_daemons(addresses);
    const char *address;
    json_t *nothing;
    json_object_foreach (addresses, address, nothing)
        add_daemon(report, address, false, options);
}

static void add_record(json_t *report, const char *path,
                       const struct merged_report_options *options) {
    CLEANUP_CLOSE int fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) < 0 || !S_ISREG(file.st_mode) ||
        (size_t)file.st_size > MOST_RECORD_BYTES || (geteuid() != 0 && file.st_uid != geteuid()) ||
        time(NULL) - file.st_mtime > RECORD_LIFE_S)
        return;
    CLEANUP_FCLOSE FILE *stream = fdopen(fd_take(&fd), "r");
    CLEANUP_JSON json_t *record = stream ? json_loadf(stream, 0, NULL) : NULL;
    escape_strings(record);
    FOR_EACH_AT (job, record, "ended")
        json_object_set_new(job, "uid", json_integer(file.st_uid));
    take_jobs(json_object_get(report, "ended"), record, "ended", options);
}

static void add_records(json_t *report, const struct merged_report_options *options) {
    const char *named = environment_text(RECORDS_VARIABLE);
    char pattern[PATH_MAX];
    if (named || geteuid() == 0)
        snprintf(pattern, sizeof pattern, "%s/" RECORD_FILES,
                 named ? named : RECORDS_FOLDER_PREFIX "*");
    else
        snprintf(pattern, sizeof pattern, RECORDS_FOLDER_PREFIX "%u/" RECORD_FILES, geteuid());
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    for (size_t index = 0; index < found.gl_pathc; index++)
        add_record(report, found.gl_pathv[index], options);
    globfree(&found);
}

static int latest_first(const json_t *a, const json_t *b, UNUSED const void *context) {
    return (number_at(a, "ended") < number_at(b, "ended")) -
           (number_at(a, "ended") > number_at(b, "ended"));
}

json_t *merged_report_collect(const struct merged_report_options *options) {
    json_t *report = json_pack("{s:i, s:f, s:[], s:[]}", "version", STATUS_REPORT_VERSION, "time",
                               ns_to_seconds(clock_read_ns(CLOCK_REALTIME)), "daemons", "ended");
    const char *named = options->socket ? options->socket : environment_text("GRADBUS_SOCKET");
    if (named)
        add_daemon(report, named, true, options);
    else
        add_all_daemons(report, options);
    if (!named && (options->wants & QUERY_ENDED))
        add_records(report, options);
    if (options->wants_stacks)
        py_spy_add_stacks(report, options->has_short_timeout ? NS_PER_S : QUERY_TIMEOUT_NS);
    sort_array(json_object_get(report, "ended"), latest_first, NULL);
    return report;
}

bool merged_report_has_jobs(const json_t *report) {
    FOR_EACH_AT (daemon, report, "daemons")
        if (count_at(daemon, "jobs"))
            return true;
    return count_at(report, "ended") > 0;
}

bool merged_report_has_errors(const json_t *report) {
    FOR_EACH_AT (daemon, report, "daemons")
        if (has_field(daemon, "error"))
            return true;
    return !report;
}

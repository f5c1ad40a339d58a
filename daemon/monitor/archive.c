#include "daemon/monitor/archive.h"

#include <dirent.h>
#include <inttypes.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/hash.h"
#include "base/log.h"
#include "daemon/monitor/json.h"
#include "daemon/monitor/postmortem.h"
#include "daemon/monitor/status_report.h"
#include "proto/records.h"

struct archive {
    struct monitor *monitor;
    const char *path;
    char prefix[48]; /* of this socket's files, since daemons may share a folder */
    char node[NODE_NAME_BYTES];
    struct pager pager;

    /* While a file is being written. An ended job's history does not change. */
    struct pager_work work;
    struct job_history *writing;
    struct report_context context;
    json_t *kept; /* has the names of the files that stay as its keys */
};

typedef void file_visitor(struct archive *archive, int folder, const char *name);

/* The oldest first, since the prefix is followed by the time. */
static void visit_files(struct archive *archive, int folder, file_visitor *visit) {
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, NULL, versionsort);
    for (int index = 0; index < count; index++) {
        if (strncmp(entries[index]->d_name, archive->prefix, strlen(archive->prefix)) == 0)
            visit(archive, folder, entries[index]->d_name);
        free(entries[index]);
    }
    if (count >= 0)
        free(entries);
}

static void remove_unless_kept(struct archive *archive, int folder, const char *name) {
    if (archive->kept && !json_object_get(archive->kept, name))
        unlinkat(folder, name, 0);
}

/* NULL if memory is short. */
static json_t *list_kept(const struct monitor *monitor) {
    json_auto_t *kept = json_object();
    LIST_FOR_EACH_OF (struct job_history, history, &monitor->histories)
        if (json_object_set_new_nocheck(kept, history->file, json_null()) < 0)
            return NULL;
    return json_incref(kept);
}

static FILE *open_file(int folder, const char *name, int flags, const char *mode) {
    CLEANUP_CLOSE int fd = openat(folder, name, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    FILE *file = fd < 0 ? NULL : fdopen(fd, mode);
    if (file)
        fd_take(&fd);
    return file;
}

static bool write_line(struct archive *archive, bool is_whole, FILE *file) {
    archive->context.wants_records = is_whole;
    json_auto_t *line =
        json_pack("{s:i, s:o, s:o}", "version", STATUS_REPORT_VERSION, "bytes",
                  json_of_count(job_history_bytes(archive->writing)), "job",
                  status_report_describe_ended(archive->writing, &archive->context));
    return line && json_dumpf(line, file, JSON_COMPACT) == 0 && fputc('\n', file) >= 0;
}

static int write_file(struct archive *archive) {
    CLEANUP_CLOSE int folder = postmortem_open_folder(archive->path);
    if (folder < 0)
        return folder;
    visit_files(archive, folder, remove_unless_kept);
    FILE *file = open_file(folder, archive->writing->file, O_WRONLY | O_CREAT | O_EXCL, "w");
    bool is_written = file && write_line(archive, false, file) && fflush(file) == 0 &&
                      write_line(archive, true, file);
    /* The first line is of use even without the second. */
    is_written &= file && fclose(file) == 0;
    return is_written ? 0 : ERROR_SYSTEM(errno, "cannot write in %s", archive->path);
}

static void run_writing(struct pager_work *work) {
    if (write_file(CONTAINER_OF(work, struct archive, work)) < 0)
        log_line(LOG_WARNING, "an ended job's record will not outlast a restart: %s", error_text());
}

static void on_written(struct loop_call *call) {
    struct archive *archive = CONTAINER_OF(call, struct archive, work.done);
    struct job_history *history = archive->writing;
    archive->writing = NULL;
    json_decref(archive->kept);
    if (list_is_empty(&history->link))
        job_history_free(history);
    archive_update(archive);
}

void archive_update(struct archive *archive) {
    if (!archive || archive->writing)
        return;
    struct monitor *monitor = archive->monitor;
    LIST_FOR_EACH_OF (struct job_history, history, &monitor->histories) {
        if (history->job || *history->file)
            continue;
        archive->context = (struct report_context){timebase_now(), archive->node};
        snprintf(history->file, sizeof history->file, "%s%" PRIu64 "-%016" PRIx64 ".jsonl",
                 archive->prefix, timebase_unix_ns(&archive->context.timebase, history->ended_ns),
                 history->id);
        archive->writing = history;
        archive->kept = list_kept(monitor);
        archive->work = (struct pager_work){.run = run_writing, .done.run = on_written};
        pager_queue(&archive->pager, &archive->work);
        return;
    }
}

bool archive_is_writing(const struct archive *archive, const struct job_history *history) {
    return archive && archive->writing == history;
}

/* NULL if that line is missing or damaged. */
static json_t *read_line(int folder, const char *name, int number) {
    CLEANUP_FCLOSE FILE *file = open_file(folder, name, O_RDONLY, "r");
    CLEANUP_FREE char *line = NULL;
    size_t capacity = 0;
    for (int count = 0; count < number; count++)
        if (!file || getline(&line, &capacity, file) < 0)
            return NULL;
    return json_loads(line, 0, NULL);
}

json_t *archive_read_whole(const struct archive *archive, const struct job_history *history) {
    CLEANUP_CLOSE int folder = postmortem_open_folder(archive->path);
    json_auto_t *line = folder < 0 ? NULL : read_line(folder, history->file, 2);
    return json_incref(json_object_get(line, "job"));
}

/* Returns false if the line is not that of a job. */
static bool restore_from(struct archive *archive, json_t *line, const char *file) {
    json_t *job;
    json_t *failure;
    json_int_t bytes;
    json_int_t uid;
    const char *id;
    const char *name;
    double ended_s;
    if (json_unpack(line, "{s:I, s:o}", "bytes", &bytes, "job", &job) < 0 ||
        json_unpack(job, "{s:s, s:s, s:I, s:F, s:o}", "id", &id, "name", &name, "uid", &uid,
                    "ended", &ended_s, "failure", &failure) < 0)
        return false;
    double life_s = MIN(ended_s - ns_to_seconds(clock_read_ns(CLOCK_REALTIME)), 0) + RECORD_LIFE_S;
    struct job_history *history = life_s > 0 ? malloc(sizeof *history) : NULL;
    if (!history)
        return true;
    uint64_t now_ns = clock_now_ns();
    *history = (struct job_history){.monitor = archive->monitor,
                                    .id = strtoull(id, NULL, 16),
                                    .uid = (uid_t)uid,
                                    .ended_ns = now_ns,
                                    .fault.status = json_is_object(failure) ? GRADBUS_EABORTED : 0,
                                    .expires_ns = now_ns + (uint64_t)(life_s * NS_PER_S),
                                    .restored = json_incref(job),
                                    .restored_bytes = (size_t)bytes};
    text_copy(history->name, name, sizeof history->name);
    text_copy(history->file, file, sizeof history->file);
    list_init(&history->link);
    list_init(&history->records);
    job_history_keep(archive->monitor, history);
    return true;
}

static void restore(struct archive *archive, int folder, const char *name) {
    json_auto_t *line = read_line(folder, name, 1);
    if (!restore_from(archive, line, name))
        log_line(LOG_WARNING, "the record %s/%s cannot be read", archive->path, name);
}

struct archive *archive_open(struct monitor *monitor, const char *socket) {
    const char *path = environment_text(RECORDS_VARIABLE);
    path = path ? path : environment_text("STATE_DIRECTORY");
    struct archive *archive = path ? calloc(1, sizeof *archive) : NULL;
    if (!archive)
        return NULL;
    archive->monitor = monitor;
    archive->path = path;
    text_copy(archive->node, core_node_name(monitor->core), sizeof archive->node);
    snprintf(archive->prefix, sizeof archive->prefix, "gradbus-service-%016" PRIx64 "-",
             hash_text(HASH_SEED, socket));
    pager_init(&archive->pager, monitor->core->loop);
    CLEANUP_CLOSE int folder = access(path, F_OK) == 0 ? postmortem_open_folder(path) : -1;
    if (folder >= 0)
        visit_files(archive, folder, restore);
    return archive;
}

void archive_close(struct archive *archive) {
    if (!archive)
        return;
    pager_finish(&archive->pager);
    while (archive->writing)
        loop_run_posted(archive->monitor->core->loop);
    archive->monitor->archive = NULL;
    free(archive);
}

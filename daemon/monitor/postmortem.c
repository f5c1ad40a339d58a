#include "daemon/monitor/postmortem.h"

#include <dirent.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/log.h"
#include "daemon/monitor/status_report.h"
#include "proto/records.h"

enum { MOST_FILES = 16 };

/* Anyone can take a name in /tmp first. */
int postmortem_open_folder(const char *path) {
    mkdir(path, 0700);
    CLEANUP_CLOSE int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0)
        return ERROR_SYSTEM(errno, "cannot open %s", path);
    if (info.st_uid != geteuid() || (info.st_mode & (S_IWGRP | S_IWOTH)))
        return ERROR(GRADBUS_EDENIED, "another user owns %s or can write to it", path);
    return fd_take(&fd);
}

static int is_record(const struct dirent *entry) {
    return fnmatch(RECORD_FILES, entry->d_name, 0) == 0;
}

/* Their names start with the time. */
static void remove_oldest(int folder) {
    struct dirent **entries;
    int count = scandirat(folder, ".", &entries, is_record, versionsort);
    for (int index = 0; index < count; index++) {
        if (index < count - MOST_FILES)
            unlinkat(folder, entries[index]->d_name, 0);
        free(entries[index]);
    }
    if (count >= 0)
        free(entries);
}

static int write_file(struct monitor *monitor, const struct job_history *history) {
    char own[64];
    snprintf(own, sizeof own, RECORDS_FOLDER_PREFIX "%u", geteuid());
    const char *named = environment_text(RECORDS_VARIABLE);
    CLEANUP_CLOSE int folder = postmortem_open_folder(named ? named : own);
    if (folder < 0)
        return folder;
    char name[64];
    snprintf(name, sizeof name, RECORD_PREFIX "%" PRIu64 "-%016" PRIx64 ".json",
             clock_read_ns(CLOCK_REALTIME), history->id);
    CLEANUP_FREE char *text = status_report_of_ended_job(monitor, history);
    if (!text)
        return ERROR_NO_MEMORY();
    CLEANUP_CLOSE int fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    int status = 0;
    if (fd < 0 || dprintf(fd, "%s\n", text) < 0) {
        status = ERROR_SYSTEM(errno, "cannot write in %s", named ? named : own);
        unlinkat(folder, name, 0);
    }
    remove_oldest(folder);
    return status;
}

void postmortem_write(struct monitor *monitor, const struct job_history *history) {
    if (write_file(monitor, history) < 0)
        log_line(LOG_WARNING, "the failed job's record is lost: %s", error_text());
}

/* Keeps a service's histories of ended jobs in files, so that they outlast it.
 *
 * A job's file has two lines of JSON: the job as a status report lists it, and the same with every
 * operation. A start reads only the first. A thread writes one file at a time, so that a slow disk
 * holds up nothing. Failures are only logged, and each function takes NULL for no archive. */
#pragma once

#include "daemon/monitor/job_history.h"

/* Restores the histories of the last daemon on that socket. NULL if no folder has been named. */
struct archive *archive_open(struct monitor *monitor, const char *socket);
/* Writes what is still to be written. */
void archive_close(struct archive *archive);

/* Call when a history has been added. */
void archive_update(struct archive *archive);
bool archive_is_writing(const struct archive *archive, const struct job_history *history);
/* A restored job with every operation, or NULL. */
json_t *archive_read_whole(const struct archive *archive, const struct job_history *history);

/* Leaves a failed job's record in a file, for a daemon that exits with its job. */
#pragma once

#include "daemon/monitor/job_history.h"

/* A failure is only logged. */
void postmortem_write(struct monitor *monitor, const struct job_history *history);
/* Creates it if need be. Returns a descriptor, or a failure if another user could write there. */
int postmortem_open_folder(const char *path);

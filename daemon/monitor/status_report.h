/* The daemon's answer to the monitor: all that one user may see, as JSON. docs/monitor.md has the
 * fields. The caller frees the text, which is NULL if memory is short. */
#pragma once

#include "daemon/monitor/group_json.h"
#include "daemon/monitor/job_history.h"

char *status_report_for(struct monitor *monitor, uid_t viewer, const struct wire_query *query);
char *status_report_of_ended_job(struct monitor *monitor, const struct job_history *history);
/* Only the job, however long that takes. For any thread, once the job has been freed. */
json_t *status_report_describe_ended(const struct job_history *history,
                                     const struct report_context *context);

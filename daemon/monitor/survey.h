/* The daemon's answer to the monitor: all that one user may see, as JSON. docs/monitor.md has the
 * fields. The caller frees the text, which is NULL if memory is short. */
#pragma once

#include "daemon/monitor/biography.h"

/* `wants` is a wire_query's. */
char *survey_for(struct server *server, uid_t viewer, uint32_t wants);
char *survey_of_ended_job(struct server *server, const struct biography *biography);

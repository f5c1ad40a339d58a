/* One JSON document with all that this user may see of the node's daemons and of ended jobs, as
 * `gradbus status --json` prints it. Control characters in its strings are escaped. */
#pragma once

#include <stdint.h>

#include "cli/monitor/fields.h"

/* The flags that all of the monitor's commands take. */
#define MERGED_REPORT_USAGE                                \
    "  --job NAME     only the job with that name or id\n" \
    "  --socket PATH  only that daemon (default: $GRADBUS_SOCKET, or every daemon)\n"

struct merged_report_options {
    const char *socket, *job; /* or NULL */
    uint32_t wants;           /* as in a wire_query */
    bool wants_stacks;        /* py-spy is tried on the ranks that others wait for */
    bool has_short_timeout;   /* slow daemons get little time to answer */
};

/* A daemon that cannot be asked is listed with an "error". */
json_t *merged_report_collect(const struct merged_report_options *options);
bool merged_report_has_jobs(const json_t *report);
bool merged_report_has_errors(const json_t *report);

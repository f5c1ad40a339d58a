/* The daemon's log. The library never calls this. */
#pragma once

#include <syslog.h>

#include "base/macros.h"

/* Lines go to standard error unless one of these is called. */
void log_use_syslog(void);
/* Only if standard error leads to the journal. */
void log_prefer_journal(void);
/* Drops lines that matter less than this syslog priority. The default is LOG_INFO. */
void log_set_level(int priority);

/* Bytes outside printable ASCII are escaped, since messages quote clients' text. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2, 3);

struct log_field {
    const char *name, *value;
};

/* The same with fields for the journal, up to one without a name. */
void log_with(int priority, const struct log_field *fields, const char *text);

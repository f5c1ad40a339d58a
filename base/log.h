/* The daemon's log. The library never calls this. */
#pragma once

#include <syslog.h>

#include "base/macros.h"

/* Lines go to standard error unless this is called. */
void log_use_syslog(void);
/* Drops lines that matter less than this syslog priority. The default is LOG_INFO. */
void log_set_level(int priority);
/* Bytes outside printable ASCII are escaped, since messages quote clients' text. */
void log_line(int priority, const char *format, ...) PRINTF_LIKE(2, 3);

#include "base/log.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

static bool to_syslog;
static int level = LOG_INFO;

void log_use_syslog(void) {
    openlog(program_invocation_short_name, LOG_PID, LOG_USER);
    to_syslog = true;
}

void log_set_level(int priority) {
    level = priority;
}

static void escape(char *to, size_t capacity, const char *from) {
    size_t length = 0;
    for (; *from && length + sizeof "\\xff" < capacity; from++) {
        unsigned char byte = (unsigned char)*from;
        if (byte >= ' ' && byte <= '~')
            to[length++] = *from;
        else
            length += (size_t)snprintf(to + length, capacity - length, "\\x%02x", byte);
    }
    to[length] = '\0';
}

void log_line(int priority, const char *format, ...) {
    if (priority > level)
        return;
    char raw[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    char line[2048];
    escape(line, sizeof line, raw);
    if (to_syslog) {
        syslog(priority, "%s", line);
        return;
    }
    /* A line is dropped rather than let a full pipe stop the event loop. */
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&output, 1, 0) == 1)
        dprintf(STDERR_FILENO, "%s: %s%s\n", program_invocation_short_name,
                priority == LOG_WARNING ? "warning: " : "", line);
}

#include "base/log.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/environment.h"

enum { LINE_BYTES = 2048 };

static bool to_syslog;
static int journal = -1;
static int level = LOG_INFO;

void log_use_syslog(void) {
    openlog(program_invocation_short_name, LOG_PID, LOG_USER);
    to_syslog = true;
}

void log_prefer_journal(void) {
    const char *stream = environment_text("JOURNAL_STREAM");
    struct stat own;
    if (!stream || fstat(STDERR_FILENO, &own) < 0)
        return;
    char identity[64];
    snprintf(identity, sizeof identity, "%llu:%llu", (unsigned long long)own.st_dev,
             (unsigned long long)own.st_ino);
    if (strcmp(stream, identity) == 0)
        journal = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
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

/* Not sd_journal_send, which blocks while the journal is busy. Escaped values need no framing. */
static void send_to_journal(int priority, const struct log_field *fields, const char *line) {
    static const struct sockaddr_un address = {AF_UNIX, "/run/systemd/journal/socket"};
    char entry[4 * LINE_BYTES];
    size_t length =
        (size_t)snprintf(entry, sizeof entry, "PRIORITY=%d\nSYSLOG_IDENTIFIER=%s\nMESSAGE=%s\n",
                         priority, program_invocation_short_name, line);
    for (; fields && fields->name && length + LINE_BYTES < sizeof entry; fields++) {
        char value[LINE_BYTES / 2];
        escape(value, sizeof value, fields->value);
        length +=
            (size_t)snprintf(entry + length, sizeof entry - length, "%s=%s\n", fields->name, value);
    }
    sendto(journal, entry, length, MSG_DONTWAIT | MSG_NOSIGNAL, (const struct sockaddr *)&address,
           sizeof address);
}

void log_line(int priority, const char *format, ...) {
    if (priority > level)
        return;
    char text[LINE_BYTES / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_with(priority, NULL, text);
}

void log_with(int priority, const struct log_field *fields, const char *text) {
    if (priority > level)
        return;
    char line[LINE_BYTES];
    escape(line, sizeof line, text);
    /* An error may be the last line. The journal cannot tell the unit of a datagram whose sender
     * has exited, but it knows that of standard error. */
    if (journal >= 0 && (priority > LOG_ERR || fields)) {
        send_to_journal(priority, fields, line);
        return;
    }
    if (to_syslog) {
        syslog(priority, "%s", line);
        return;
    }
    /* A line is dropped rather than let a full pipe stop the event loop. */
    struct pollfd output = {.fd = STDERR_FILENO, .events = POLLOUT};
    if (poll(&output, 1, 0) != 1)
        return;
    if (journal >= 0)
        dprintf(STDERR_FILENO, "<%d>%s\n", priority, line);
    else
        dprintf(STDERR_FILENO, "%s: %s%s\n", program_invocation_short_name,
                priority == LOG_WARNING ? "warning: " : "", line);
}

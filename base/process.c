#include "base/process.h"

#include <signal.h>
#include <stdbool.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/text.h"

void process_look(struct process *process) {
    char line[128];
    snprintf(line, sizeof line, "/proc/%d/stat", process->pid);
    CLEANUP_CLOSE int fd = process->pid > 0 ? open(line, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t bytes = fd < 0 ? 0 : read(fd, line, sizeof line - 1);
    line[MAX(bytes, 0)] = '\0';
    /* "PID (NAME) STATE ...", where the name may hold parentheses. */
    const char *name = strchr(line, '(');
    const char *end = strrchr(line, ')');
    if (!name || !end || strlen(end) < 3) {
        /* /proc may hide other users' processes. */
        bool is_gone = process->pid > 0 && kill(process->pid, 0) < 0 && errno == ESRCH;
        process->state = is_gone ? PROCESS_GONE : PROCESS_UNKNOWN;
        return;
    }
    text_copy(process->name, name + 1, MIN((size_t)(end - name), sizeof process->name));
    process->state = strchr("Tt", end[2])   ? PROCESS_STOPPED
                     : strchr("ZX", end[2]) ? PROCESS_GONE
                                            : PROCESS_RUNNING;
}

const char *process_state_name(unsigned state) {
    static const char *const names[] = {"unknown", "running", "stopped", "gone"};
    return names[state < ARRAY_LENGTH(names) ? state : PROCESS_UNKNOWN];
}

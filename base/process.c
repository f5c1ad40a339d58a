#include "base/process.h"

#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/ioctl.h>

#include "base/cleanup.h"
#include "base/text.h"

/* The line is empty if it cannot be read. */
static void read_stat(const char *folder, pid_t id, char *line, size_t capacity) {
    snprintf(line, capacity, "%s/%d/stat", folder, id);
    CLEANUP_CLOSE int fd = id > 0 ? open(line, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t bytes = fd < 0 ? 0 : read(fd, line, capacity - 1);
    line[MAX(bytes, 0)] = '\0';
}

static bool read_name_and_state(const char *folder, struct process *process) {
    char line[128];
    read_stat(folder, process->pid, line, sizeof line);
    /* "PID (NAME) STATE ...", where the name may hold parentheses. */
    const char *name = strchr(line, '(');
    const char *end = strrchr(line, ')');
    if (!name || !end || strlen(end) < 3)
        return false;
    text_copy(process->name, name + 1, MIN((size_t)(end - name), sizeof process->name));
    process->state = strchr("Tt", end[2])   ? PROCESS_STOPPED
                     : strchr("ZX", end[2]) ? PROCESS_GONE
                     : end[2] == 'R'        ? PROCESS_COMPUTING
                     : end[2] == 'D'        ? PROCESS_ON_DISK
                                            : PROCESS_SLEEPING;
    return true;
}

void process_look(struct process *process) {
    if (read_name_and_state("/proc", process))
        return;
    /* /proc may hide other users' processes. */
    bool is_gone = process->pid > 0 && kill(process->pid, 0) < 0 && errno == ESRCH;
    process->state = is_gone ? PROCESS_GONE : PROCESS_UNKNOWN;
}

enum process_state process_state_of_own_thread(pid_t thread) {
    struct process process = {thread};
    read_name_and_state("/proc/self/task", &process);
    return process.state;
}

/* Linux 6.15 keeps it from the time that the process is reaped. */
static int status_from_pidfd(int pidfd) {
    enum { WANTS_EXIT = 1 << 3 };
    struct {
        uint64_t mask, cgroup;
        uint32_t ids[11];
        int32_t exit_code;
    } info = {WANTS_EXIT};
    bool is_told = pidfd >= 0 && ioctl(pidfd, _IOWR(0xff, 11, info), &info) == 0;
    return is_told && (info.mask & WANTS_EXIT) ? info.exit_code : -1;
}

/* Until then it is field 52 of its stat, where a reader who could not trace it finds 0. */
static int status_from_stat(pid_t pid) {
    char line[1024];
    read_stat("/proc", pid, line, sizeof line);
    const char *field = strrchr(line, ')');
    for (int number = 2; field && number < 52; number++)
        field = strchr(field + 1, ' ');
    int status = field ? (int)strtol(field, NULL, 10) : 0;
    return status ? status : -1;
}

int process_wait_status(pid_t pid, int pidfd) {
    int status = status_from_stat(pid);
    return status < 0 ? status_from_pidfd(pidfd) : status;
}

const char *process_state_name(unsigned state) {
    static const char *const names[PROCESS_STATE_COUNT] = {"unknown",
                                                           "computing",
                                                           "stopped",
                                                           "gone",
                                                           "sleeping",
                                                           "waiting for the disk",
                                                           "waiting for its GPU",
                                                           "inside a collective"};
    return names[state < ARRAY_LENGTH(names) ? state : PROCESS_UNKNOWN];
}

const char *process_coarse_state_name(unsigned state) {
    bool is_known = state != PROCESS_UNKNOWN && state < PROCESS_STATE_COUNT;
    return is_known && process_is_live(state) ? "running" : process_state_name(state);
}

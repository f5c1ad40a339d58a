#include "cli/watchdog.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/error.h"

static _Noreturn void keep_watch(const struct watchdog *watchdog, uint32_t ranks, int leash) {
    setsid();
    prctl(PR_SET_NAME, "gradbus-watch");
    dup2(leash, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    char nothing;
    while (read(STDIN_FILENO, &nothing, 1) < 0 && errno == EINTR) {
    }
    for (uint32_t rank = 0; rank < ranks; rank++)
        if (watchdog->groups[rank])
            kill(-watchdog->groups[rank], SIGKILL);
    _exit(EXIT_SUCCESS);
}

int watchdog_start(struct watchdog *watchdog, uint32_t ranks) {
    void *groups = mmap(NULL, ranks * sizeof(pid_t), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int ends[2];
    if (groups == MAP_FAILED || pipe2(ends, O_CLOEXEC) < 0)
        return ERROR_SYSTEM(errno, "cannot set up the watchdog");
    CLEANUP_CLOSE int its_end = ends[0];
    *watchdog = (struct watchdog){.pid = fork(), .leash = ends[1], .groups = groups};
    if (watchdog->pid == 0)
        keep_watch(watchdog, ranks, its_end);
    return watchdog->pid < 0 ? ERROR_SYSTEM(errno, "cannot start the watchdog") : 0;
}

void watchdog_stop(struct watchdog *watchdog) {
    if (watchdog->pid <= 0)
        return;
    close(watchdog->leash);
    waitpid(watchdog->pid, NULL, 0);
}

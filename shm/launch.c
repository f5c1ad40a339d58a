#include "shm/launch.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/error.h"

/* The library or program that holds this code. */
static bool find_own_file(char path[static PATH_MAX]) {
    static const char anchor;
    Dl_info info;
    bool is_library = dladdr(&anchor, &info) && strstr(info.dli_fname, "libgradbus");
    return realpath(is_library ? info.dli_fname : "/proc/self/exe", path) != NULL;
}

static char own_file[PATH_MAX];

/* At load time, because a relative library path stops working once the program changes directory.
 */
__attribute__((constructor)) static void remember_own_file(void) {
    if (!find_own_file(own_file))
        own_file[0] = '\0';
}

static const char *find_daemon(char *path, size_t capacity) {
    const char *named = environment_text("GRADBUS_DAEMON");
    if (named)
        return named;
    static const char *const places[] = {GRADBUS_BIN_FROM_LIB, "."};
    const char *slash = strrchr(own_file, '/');
    for (size_t place = 0; slash && place < ARRAY_LENGTH(places); place++) {
        snprintf(path, capacity, "%.*s/%s/gradbusd", (int)(slash - own_file), own_file,
                 places[place]);
        if (access(path, X_OK) == 0)
            return path;
    }
    return "gradbusd";
}

static char **environment_without_preload(void) {
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **kept = calloc(count + 1, sizeof *kept);
    for (size_t from = 0, to = 0; kept && from < count; from++)
        if (strncmp(environ[from], "LD_PRELOAD=", strlen("LD_PRELOAD=")) != 0)
            kept[to++] = environ[from];
    return kept;
}

int launch_daemon(int listener, bool embedded, pid_t *pid) {
    char **environment = environment_without_preload();
    if (!environment)
        return ERROR_NO_MEMORY();
    char path[PATH_MAX + 64];
    const char *program = find_daemon(path, sizeof path);
    char *arguments[] = {"gradbusd", embedded ? "--launched-by=library" : "--launched-by=run",
                         NULL};

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int number = posix_spawn_file_actions_adddup2(&actions, listener, LAUNCH_LISTENER_FD);
    for (int fd = 0; !number && fd <= (embedded ? STDERR_FILENO : STDOUT_FILENO); fd++)
        number = posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);

    /* A session of its own keeps signals meant for a rank, such as Ctrl-C, away from it. */
    posix_spawnattr_t attributes;
    sigset_t signals;
    posix_spawnattr_init(&attributes);
    sigemptyset(&signals);
    sigaddset(&signals, LAUNCH_RELEASE_SIGNAL); /* held until the daemon is ready to read it */
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    if (!number)
        number = posix_spawnp(pid, program, &actions, &attributes, arguments, environment);
    free(environment);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (!number)
        return 0;
    error_format_system(number, "cannot start %s (GRADBUS_DAEMON names another)", program);
    return GRADBUS_EDAEMON_LOST;
}

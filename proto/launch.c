#include "proto/launch.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/text.h"
#include "proto/cluster_request.h"

/* The library or program that holds this code. */
static char own_file[PATH_MAX];

/* At load time, because a relative library path stops working after a change of directory. */
__attribute__((constructor)) static void find_own_file(void) {
    static const char anchor;
    Dl_info info;
    bool is_library = dladdr(&anchor, &info) && strstr(info.dli_fname, "libgradbus");
    if (!realpath(is_library ? info.dli_fname : "/proc/self/exe", own_file))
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

bool launch_locate_daemon(char path[static PATH_MAX]) {
    char buffer[PATH_MAX + 64];
    const char *program = find_daemon(buffer, sizeof buffer);
    text_copy(path, program, PATH_MAX);
    if (strchr(program, '/'))
        return access(program, X_OK) == 0;
    for (const char *folder = getenv("PATH"); folder && *folder; folder += *folder == ':') {
        size_t length = strcspn(folder, ":");
        snprintf(buffer, sizeof buffer, "%.*s/%s", (int)length, folder, path);
        if (access(buffer, X_OK) == 0)
            return true;
        folder += length;
    }
    return false;
}

int launch_cluster_init(struct launch_cluster *cluster, const char *coordinator, const char *key) {
    *cluster = (struct launch_cluster){0};
    if (!coordinator != !key)
        return ERROR(GRADBUS_EINVAL, "give both a coordinator and a key, or neither");
    cluster->has_key =
        key || environment_text("GRADBUS_KEY") || environment_text("GRADBUS_KEY_FILE");
    if (key && *coordinator && !*key)
        return ERROR(GRADBUS_EINVAL, "the key for the coordinator is empty");
    if (!key || !*key)
        return cluster_request_read_environment(cluster->coordinator, sizeof cluster->coordinator);
    if (snprintf(cluster->coordinator, sizeof cluster->coordinator, "%s", coordinator) >=
            (int)sizeof cluster->coordinator ||
        snprintf(cluster->key, sizeof cluster->key, "%s", key) >= (int)sizeof cluster->key)
        return ERROR(GRADBUS_EINVAL, "the coordinator's address or the key is too long");
    return 0;
}

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

/* `to` has space for the whole variable. */
static char *path_without_shim(const char *variable, char *to) {
    const char *from = strchr(variable, '=') + 1;
    char *start = mempcpy(to, variable, (size_t)(from - variable));
    char *end = start;
    while (*from) {
        size_t length = strcspn(from, ":");
        length += from[length] == ':';
        if (!memmem(from, length, LAUNCH_PRELOAD_FOLDER, strlen(LAUNCH_PRELOAD_FOLDER)))
            end = mempcpy(end, from, length);
        from += length;
    }
    end[end > start && end[-1] == ':' ? -1 : 0] = '\0';
    return to;
}

/* The daemon must get the real NCCL. The caller frees the result. */
static char **environment_for(const struct launch_cluster *cluster) {
    size_t count = 0;
    size_t text_bytes = sizeof *cluster + sizeof "GRADBUS_COORDINATOR=" + sizeof "GRADBUS_KEY=";
    for (; environ && environ[count]; count++)
        text_bytes += strlen(environ[count]) + 1;
    size_t pointers = count + 3;
    char **kept = calloc(1, pointers * sizeof *kept + text_bytes);
    if (!kept)
        return NULL;
    char *buffer = (char *)(kept + pointers);
    char **to = kept;
    bool has_cluster = cluster && *cluster->key;
    for (size_t index = 0; index < count; index++) {
        char *variable = environ[index];
        if (starts_with(variable, "LD_LIBRARY_PATH=")) {
            *to++ = path_without_shim(variable, buffer);
            buffer += strlen(buffer) + 1;
        } else if (!starts_with(variable, "LD_PRELOAD=") &&
                   !(has_cluster && (starts_with(variable, "GRADBUS_KEY") ||
                                     starts_with(variable, "GRADBUS_ETCD=") ||
                                     starts_with(variable, "GRADBUS_COORDINATOR=")))) {
            *to++ = variable;
        }
    }
    if (has_cluster) {
        *to++ = buffer;
        *to = buffer + sprintf(buffer, "GRADBUS_COORDINATOR=%s", cluster->coordinator) + 1;
        sprintf(*to, "GRADBUS_KEY=%s", cluster->key);
    }
    return kept;
}

int launch_daemon(int listener, bool embedded, const struct launch_cluster *cluster, pid_t *pid) {
    char **environment = environment_for(cluster);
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

#include "cli/monitor/py_spy.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/process.h"
#include "base/text.h"

#define MOST_OUTPUT_BYTES (16 * MIB)

static pid_t start(pid_t target, int output) {
    char pid[16];
    snprintf(pid, sizeof pid, "%d", target);
    /* Not blocking, so that looking never stops a rank. */
    char *command[] = {"py-spy", "dump", "--json", "--nonblocking", "--pid", pid, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child;
    int number = posix_spawnp(&child, *command, &actions, NULL, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    return number ? -1 : child;
}

struct reading {
    int fd;
    uint64_t deadline_ns;
    size_t bytes;
};

static size_t read_output(void *to, size_t capacity, void *context) {
    struct reading *reading = context;
    if (reading->bytes > MOST_OUTPUT_BYTES ||
        poll(&(struct pollfd){reading->fd, POLLIN}, 1, clock_ms_until(reading->deadline_ns)) <= 0)
        return SIZE_MAX;
    ssize_t bytes = read(reading->fd, to, capacity);
    reading->bytes += (size_t)MAX(bytes, 0);
    return (size_t)bytes;
}

/* Its list of threads, or NULL. */
static json_t *dump(pid_t target, uint64_t deadline_ns) {
    int ends[2];
    if (clock_now_ns() >= deadline_ns || pipe2(ends, O_CLOEXEC) < 0)
        return NULL;
    CLEANUP_CLOSE int output = ends[0];
    pid_t child = start(target, ends[1]);
    close(ends[1]);
    if (child < 0)
        return NULL;
    json_t *threads =
        json_load_callback(read_output, &(struct reading){output, deadline_ns}, 0, NULL);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    return threads;
}

static json_t *list_frames(const json_t *thread) {
    json_t *frames = json_array();
    FOR_EACH_AT (frame, thread, "frames") {
        struct text text = {0};
        char inert[4 * sizeof text.chars];
        /* Without its class, so that it folds with the stacks that ranks give. */
        const char *dot = strrchr(text_at(frame, "name"), '.');
        text_append(&text, "%s:%lld in %s", text_at(frame, "filename"), integer_at(frame, "line"),
                    dot ? dot + 1 : text_at(frame, "name"));
        text_defuse(inert, text.chars, sizeof inert);
        json_array_append_new(frames, json_string(inert));
    }
    return frames;
}

/* The rank knows which of its threads matters, so that is the one with the outermost frame that it
 * gave. Otherwise it is the main thread. */
static bool is_wanted(const json_t *thread, const json_t *frames, const json_t *process) {
    const json_t *own = json_object_get(process, "stack");
    if (json_array_size(own))
        return json_equal(json_array_get(own, json_array_size(own) - 1),
                          json_array_get(frames, json_array_size(frames) - 1)) &&
               json_array_size(own) == json_array_size(frames);
    return strcmp(text_at(thread, "thread_name"), "MainThread") == 0 ||
           integer_at(thread, "os_thread_id") == integer_at(process, "pid");
}

static void add_stack(json_t *process, uint64_t deadline_ns) {
    CLEANUP_JSON json_t *threads = dump((pid_t)integer_at(process, "pid"), deadline_ns);
    for (size_t index = 0; index < json_array_size(threads); index++) {
        CLEANUP_JSON json_t *frames = list_frames(json_array_get(threads, index));
        if (json_array_size(frames) && is_wanted(json_array_get(threads, index), frames, process)) {
            json_object_set(process, "stack", frames);
            json_object_set_new(process, "from_py_spy", json_true());
            return;
        }
    }
}

/* The daemon may be in another PID namespace, where its numbers mean other processes. */
static bool is_named(const json_t *object, const char *name) {
    struct process process = {(pid_t)integer_at(object, "pid")};
    process_look(&process);
    return *name && strcmp(process.name, name) == 0;
}

void py_spy_add_stacks(json_t *report, uint64_t timeout_ns) {
    uint64_t deadline_ns = clock_now_ns() + timeout_ns;
    FOR_EACH_AT (daemon, report, "daemons")
        FOR_EACH_AT (job, is_named(daemon, "gradbusd") ? daemon : NULL, "jobs")
            FOR_EACH_AT (stall, job, "stalls")
                FOR_EACH_AT (process, stall, "waits_for")
                    if (strcmp(text_at(process, "node"), text_at(daemon, "node")) == 0 &&
                        is_named(process, text_at(process, "name")))
                        add_stack(process, deadline_ns);
}

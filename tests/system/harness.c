#include "tests/system/harness.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum { POLL_US = 1000, MOST_POLLS = 120000, LOG_BYTES = 1 << 16 };

struct shared_state *shared;
static struct daemon {
    pid_t pid;
    int log;
    char address[64];
} daemons[MOST_NODES], *current = daemons;
static const int *node_of_rank;
static int team_size;
static bool was_killed[MOST_RANKS];

bool harness_keeps_waiting(int *polls) {
    usleep(POLL_US);
    return ++*polls < MOST_POLLS;
}

static pid_t fork_child(void) {
    fflush(NULL);
    pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

const char *daemon_log(void) {
    static char text[LOG_BYTES];
    ssize_t length = pread(current->log, text, sizeof text - 1, 0);
    text[MAX(length, 0)] = '\0';
    return text;
}

void daemon_await_log(const char *text) {
    AWAIT(strstr(daemon_log(), text));
}

void daemon_select(int node) {
    current = &daemons[node];
}

const char *daemon_program(void) {
    const char *program = getenv("GRADBUS_DAEMON");
    return program ? program : GRADBUSD;
}

void daemon_start_with(const char *const *flags) {
    static int count;
    if (!*current->address)
        snprintf(current->address, sizeof current->address, "@gradbus-test/%d/%d", getpid(),
                 count++);
    setenv("GRADBUS_SOCKET", current->address, 1);
    current->log = memfd_create("log", MFD_CLOEXEC);
    current->pid = fork_child();
    if (current->pid == 0) {
        const char *arguments[32] = {"gradbusd", "--engines=3", "--socket", current->address};
        for (size_t index = 0; flags[index]; index++)
            arguments[4 + index] = flags[index];
        dup2(current->log, STDERR_FILENO);
        setenv("TSAN_OPTIONS", "halt_on_error=1 suppressions=" SYSTEM_TESTS "/tasks.tsan", 1);
        execv(daemon_program(), (char *const *)arguments);
        _exit(1);
    }
    daemon_await_log("listening");
}

void daemon_start(const char *flag, const char *other_flag) {
    daemon_start_with((const char *[]){flag, other_flag, NULL});
}

pid_t daemon_pid(void) {
    return current->pid;
}

void daemon_signal(int number) {
    int status;
    /* First, since it would cancel the stop with which LeakSanitizer halts an exiting process. */
    kill(current->pid, SIGCONT);
    kill(current->pid, number);
    if (number == SIGSTOP)
        waitpid(current->pid, &status, WUNTRACED);
    if (number != SIGKILL && number != SIGTERM)
        return;
    AWAIT(waitpid(current->pid, &status, WNOHANG) == current->pid);
    REQUIRE_THAT(number == SIGKILL || status == 0, "the daemon ended with %#x:\n%s", status,
                 daemon_log());
    current->pid = 0;
}

void daemon_stop(void) {
    if (current->pid)
        daemon_signal(SIGTERM);
    /* Nobody sees the exit status of a GPU worker whose job has ended. */
    REQUIRE_THAT(!strstr(daemon_log(), "Sanitizer"), "%s", daemon_log());
    close(current->log);
}

void daemon_restart(const char *flag) {
    daemon_stop();
    daemon_start(flag, NULL);
}

static glob_t list_descriptors(void) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/fd/*", current->pid);
    glob_t found;
    REQUIRE_THAT(glob(pattern, 0, NULL, &found) == 0, "the daemon has gone:\n%s", daemon_log());
    return found;
}

size_t daemon_descriptors(void) {
    glob_t found = list_descriptors();
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

size_t daemon_workers(pid_t *pid) {
    glob_t found;
    REQUIRE(glob("/proc/[0-9]*/stat", 0, NULL, &found) == 0);
    size_t count = 0;
    for (size_t index = 0; index < found.gl_pathc; index++) {
        char line[256] = "";
        int fd = open(found.gl_pathv[index], O_RDONLY);
        const char *name_end = read(fd, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
        close(fd);
        if (name_end && strtol(name_end + strlen(") S"), NULL, 10) == current->pid) {
            *pid = (pid_t)strtol(line, NULL, 10);
            count++;
        }
    }
    globfree(&found);
    return count;
}

static size_t segment_bytes(const char *label) {
    glob_t found = list_descriptors();
    size_t bytes = 0;
    for (size_t index = 0; index < found.gl_pathc; index++) {
        char target[128] = "";
        struct stat info;
        if (readlink(found.gl_pathv[index], target, sizeof target - 1) > 0 &&
            strstr(target, label) && stat(found.gl_pathv[index], &info) == 0)
            bytes += (size_t)info.st_blocks * 512;
    }
    globfree(&found);
    return bytes;
}

size_t daemon_arena_bytes(void) {
    return segment_bytes("gradbus-arena");
}

size_t daemon_round_buffer_bytes(void) {
    return segment_bytes("gradbus-round");
}

const char *daemon_socket(int node) {
    return daemons[node].address;
}

void harness_prepare(void) {
    for (int node = 0; node < MOST_NODES; node++)
        daemons[node].address[0] = '\0';
    if (!shared)
        shared =
            mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    memset(shared, 0, sizeof *shared);
    daemon_select(0);
    team_place(NULL);
    setenv("GRADBUS_JOB", "test", 1);
    setenv("GRADBUS_TIMEOUT", "100", 1);
    setenv("GRADBUS_FAILURE_GRACE", "100", 1);
    unsetenv("GRADBUS_ASSIST");
}

void harness_need_single_threads(void) {
#ifdef __SANITIZE_THREAD__
    SKIP("ThreadSanitizer gives each process a thread of its own");
#endif
}

int harness_set_up(UNUSED void **state) {
    harness_prepare();
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    daemon_start(NULL, NULL);
    return 0;
}

int harness_tear_down(UNUSED void **state) {
    daemon_stop();
    return 0;
}

static _Noreturn void be_rank(int index, int size, bool joins, rank_body *body) {
    /* cmocka's handlers would jump back into the test. */
    static const int caught[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    for (size_t at = 0; at < ARRAY_LENGTH(caught); at++)
        signal(caught[at], SIG_DFL);
    shared->pids[index] = getpid();
    struct rank self = {.index = index, .size = size};
    if (node_of_rank) {
        daemon_select(node_of_rank[index]);
        setenv("GRADBUS_SOCKET", current->address, 1);
    }
    OK(gradbus_connect(NULL, &self.client));
    gradbus_join_options options = join_options(NULL, index, size);
    if (joins)
        OK(gradbus_join(self.client, &options, &self.group));
    body(&self);
    gradbus_disconnect(self.client);
    exit(0);
}

static void start(int size, bool joins, rank_body *body) {
    memset(shared, 0, sizeof *shared);
    memset(was_killed, 0, sizeof was_killed);
    team_size = size;
    for (int index = 0; index < size; index++) {
        pid_t pid = fork_child();
        if (pid == 0)
            be_rank(index, size, joins, body);
        shared->pids[index] = pid;
    }
}

void team_place(const int *nodes) {
    node_of_rank = nodes;
}

void team_start_unjoined(int size, rank_body *body) {
    start(size, false, body);
}

void team_start(int size, rank_body *body) {
    start(size, true, body);
}

void team_signal(int rank, int number) {
    was_killed[rank] |= number == SIGKILL;
    kill(shared->pids[rank], number);
}

void team_await_stop(int rank) {
    int status;
    AWAIT(waitpid(shared->pids[rank], &status, WUNTRACED | WNOHANG) > 0);
    REQUIRE_THAT(WIFSTOPPED(status), "rank %d ended with %#x before it stopped", rank, status);
}

void team_finish(void) {
    for (int rank = 0; rank < team_size; rank++) {
        int status;
        AWAIT(waitpid(shared->pids[rank], &status, WNOHANG) > 0);
        REQUIRE_THAT(status == 0 ||
                         (was_killed[rank] && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL),
                     "rank %d of %d ended with %#x; the daemon's log:\n%s", rank, team_size, status,
                     daemon_log());
    }
}

void team_run(int size, rank_body *body) {
    team_start(size, body);
    team_finish();
}

void expect_status(int found, int expected, const char *file, int line) {
    REQUIRE_THAT(found == expected, "%s:%d: %s and not %s: %s", file, line,
                 gradbus_status_name(found), gradbus_status_name(expected), gradbus_last_error());
}

void expect_text(const char *file, int line, const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    REQUIRE_THAT(strstr(gradbus_last_error(), text), "%s:%d: no '%s' in '%s'", file, line, text,
                 gradbus_last_error());
}

float *floats_new(const struct rank *self, size_t count, bool is_ordinary) {
    void *floats = is_ordinary ? calloc(count, sizeof(float)) : NULL;
    if (!is_ordinary)
        OK(gradbus_alloc(self->client, count * sizeof(float), GRADBUS_HOST, &floats));
    REQUIRE(floats);
    return floats;
}

void floats_free(const struct rank *self, float *floats, bool is_ordinary) {
    if (is_ordinary)
        free(floats);
    else
        OK(gradbus_free(self->client, floats));
}

int sum_and_check(gradbus_group *group, float *floats, size_t count, const gradbus_call *call) {
    size_t rank = (size_t)gradbus_rank(group);
    size_t size = (size_t)gradbus_size(group);
    for (size_t index = 0; index < count; index++)
        floats[index] = (float)(rank + index % 251);
    int status = gradbus_allreduce(group, floats, floats, count, GRADBUS_F32, GRADBUS_SUM, call);
    if (status == 0 && call && call->request)
        status = gradbus_wait(*call->request);
    for (size_t index = 0; status == 0 && index < count; index++) {
        size_t expected = size * (size - 1) / 2 + size * (index % 251);
        REQUIRE_THAT(floats[index] == (float)expected, "a wrong sum at %zu of %zu", index, count);
    }
    return status;
}

void require_working(gradbus_group *group) {
    float floats[8];
    OK(sum_and_check(group, floats, ARRAY_LENGTH(floats), NULL));
}

gradbus_join_options join_options(const char *name, int rank, int size) {
    return (gradbus_join_options){sizeof(gradbus_join_options), GRADBUS_JOIN_RANK, name, rank,
                                  size};
}

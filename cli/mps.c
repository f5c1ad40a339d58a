#include "cli/mps.h"

#include <ftw.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/text.h"

#define CONTROL "nvidia-cuda-mps-control"
#define START_NS (30 * NS_PER_S)
/* For the clients to leave and the server to end, before it is killed. */
#define QUIT_NS (10 * NS_PER_S)

/* MPS makes sockets in the pipe folder, and a socket's path has at most 107 bytes. */
enum { MOST_TMPDIR_BYTES = 48, FOLDER_BYTES = 96, POLL_US = 2000 };

/* What the MPS supervisor tells the launch. */
struct startup {
    int status;
    struct error_copy reason;
    char pipes[FOLDER_BYTES], logs[FOLDER_BYTES];
};

static int make_folder(char path[static FOLDER_BYTES], const char *purpose) {
    const char *parent = environment_text("TMPDIR");
    if (!parent || *parent != '/' || strlen(parent) > MOST_TMPDIR_BYTES)
        parent = "/tmp";
    snprintf(path, FOLDER_BYTES, "%s/gradbus-mps-%s-XXXXXX", parent, purpose);
    if (mkdtemp(path))
        return 0;
    *path = '\0';
    return ERROR_SYSTEM(errno, "cannot make a folder for MPS in %s", parent);
}

static int remove_entry(const char *path, UNUSED const struct stat *status, UNUSED int type,
                        UNUSED struct FTW *place) {
    remove(path);
    return 0;
}

static void remove_folder(const char *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static int use_folders(const struct startup *startup) {
    return setenv("CUDA_MPS_PIPE_DIRECTORY", startup->pipes, 1) < 0 ||
                   setenv("CUDA_MPS_LOG_DIRECTORY", startup->logs, 1) < 0
               ? ERROR_NO_MEMORY()
               : 0;
}

/* For that child, or with -1 for all. Returns whether they ended in time. */
static bool await_end(pid_t child, uint64_t deadline_ns, int *how) {
    for (pid_t ended; (ended = waitpid(child, how, WNOHANG)) >= 0 && ended != child;) {
        if (ended)
            continue;
        if (clock_now_ns() >= deadline_ns)
            return false;
        usleep(POLL_US);
    }
    return true;
}

/* Returns 0 or an errno. */
static int spawn_control(char *flag, int input, int output, pid_t *pid) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int number = 0;
    for (int fd = STDIN_FILENO; !number && fd <= STDERR_FILENO; fd++)
        number = posix_spawn_file_actions_adddup2(&actions, fd ? output : input, fd);
    if (!number)
        number = posix_spawnp(pid, CONTROL, &actions, &attributes, (char *[]){CONTROL, flag, NULL},
                              environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return number;
}

/* Its output goes to a file, since the daemon that it leaves could hold a pipe open. */
static int run_control(char *flag, const char *commands, uint64_t limit_ns) {
    CLEANUP_CLOSE int input = memfd_create("mps-commands", MFD_CLOEXEC);
    CLEANUP_CLOSE int output = memfd_create("mps-output", MFD_CLOEXEC);
    if (input < 0 || output < 0 || pwrite(input, commands, strlen(commands), 0) < 0)
        return ERROR_SYSTEM(errno, "cannot run " CONTROL);
    pid_t pid = 0;
    int number = spawn_control(flag, input, output, &pid);
    if (number == ENOENT)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "--mps needs " CONTROL ", which comes with NVIDIA's driver, on PATH");
    if (number)
        return ERROR_SYSTEM(number, "cannot run " CONTROL);
    int how = 0;
    if (!await_end(pid, clock_now_ns() + limit_ns, &how))
        return ERROR(GRADBUS_ETIMEOUT, CONTROL " did not answer in %g s", ns_to_seconds(limit_ns));
    if (how == 0)
        return 0;
    char said[256] = "";
    ssize_t length = pread(output, said, sizeof said - 1, 0);
    while (length > 0 && said[length - 1] == '\n')
        said[--length] = '\0';
    return ERROR(GRADBUS_EDEVICE, CONTROL " %s %d%s%s",
                 WIFEXITED(how) ? "exited with status" : "was killed by signal",
                 WIFEXITED(how) ? WEXITSTATUS(how) : WTERMSIG(how), *said ? ": " : "", said);
}

static int start_server(struct startup *startup) {
    int status = make_folder(startup->pipes, "pipes");
    if (status == 0)
        status = make_folder(startup->logs, "logs");
    if (status == 0)
        status = use_folders(startup);
    if (status == 0)
        status = run_control("-d", "", START_NS);
    /* A client that finds no control daemon runs without MPS, and says nothing. */
    if (status == 0)
        status = run_control(NULL, "get_server_list\n", START_NS);
    return status < 0 ? ERROR(status, "cannot start MPS: %s", error_text()) : 0;
}

/* Each one's own children become this process's as it dies. */
static void kill_descendants(void) {
    uint64_t deadline_ns = clock_now_ns() + QUIT_NS;
    while (!await_end(-1, 0, NULL) && clock_now_ns() < deadline_ns) {
        CLEANUP_FCLOSE FILE *children = fopen("/proc/thread-self/children", "re");
        char word[16];
        while (children && fscanf(children, "%15s", word) == 1) {
            pid_t child = (pid_t)strtol(word, NULL, 10);
            /* /proc may be of another PID namespace. */
            if (child > 0 && waitpid(child, NULL, WNOHANG) == 0)
                kill(child, SIGKILL);
        }
        usleep(POLL_US);
    }
}

static void stop_server(void) {
    uint64_t deadline_ns = clock_now_ns() + QUIT_NS;
    if (run_control(NULL, "quit\n", QUIT_NS) < 0)
        fprintf(stderr, "gradbus run: MPS did not quit, and is killed: %s\n", error_text());
    else if (!await_end(-1, deadline_ns, NULL))
        fprintf(stderr, "gradbus run: MPS did not quit, and is killed\n");
}

static _Noreturn void supervise(int socket) {
    /* Signals that are meant for the launch must leave this process to clean up. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    setsid();
    signal(SIGCHLD, SIG_DFL);
    prctl(PR_SET_NAME, "gradbus-mps");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    dup2(socket, STDIN_FILENO);
    closefrom(STDERR_FILENO + 1);
    struct startup startup = {0};
    startup.status = start_server(&startup);
    startup.reason = error_save();
    send(STDIN_FILENO, &startup, sizeof startup, MSG_NOSIGNAL);
    bool keeps_logs = false;
    recv(STDIN_FILENO, &keeps_logs, sizeof keeps_logs, 0);
    if (startup.status == 0)
        stop_server();
    kill_descendants();
    remove_folder(startup.pipes);
    if (!keeps_logs)
        remove_folder(startup.logs);
    else if (*startup.logs && rmdir(startup.logs) < 0)
        fprintf(stderr, "gradbus run: MPS's logs are in %s\n", startup.logs);
    _exit(EXIT_SUCCESS);
}

/* The server has only the GPUs that this variable names, and its clients count them from 0. A UUID
 * means the same to both, and the driver ignores all from a negative number on. */
static int renumber_gpus(void) {
    const char *entry = environment_text("CUDA_VISIBLE_DEVICES");
    if (!entry)
        return 0;
    CLEANUP_FREE char *list = NULL;
    size_t bytes;
    FILE *stream = open_memstream(&list, &bytes);
    if (!stream)
        return ERROR_NO_MEMORY();
    for (unsigned position = 0; *entry; position++) {
        size_t length = strcspn(entry, ",");
        if (length && strspn(entry, " 0123456789") == length)
            fprintf(stream, "%u", position);
        else
            fwrite(entry, 1, length, stream);
        entry += length;
        if (*entry)
            fputc(*entry++, stream);
    }
    return fclose(stream) != 0 || setenv("CUDA_VISIBLE_DEVICES", list, 1) < 0 ? ERROR_NO_MEMORY()
                                                                              : 0;
}

int mps_start(struct mps *mps) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return ERROR_SYSTEM(errno, "cannot start MPS");
    CLEANUP_CLOSE int own = ends[0];
    CLEANUP_CLOSE int other = ends[1];
    pid_t pid = fork();
    if (pid < 0)
        return ERROR_SYSTEM(errno, "cannot start MPS");
    if (pid == 0)
        supervise(other);
    fd_close(&other);
    *mps = (struct mps){pid, fd_take(&own)};
    struct startup startup;
    if (recv(mps->socket, &startup, sizeof startup, 0) != sizeof startup)
        return ERROR(GRADBUS_ESYSTEM, "cannot start MPS: the process that starts it died");
    if (startup.status < 0)
        return ERROR(startup.status, "%s", startup.reason.text);
    int status = use_folders(&startup);
    return status < 0 ? status : renumber_gpus();
}

void mps_stop(struct mps *mps, bool keeps_logs) {
    if (!mps->pid)
        return;
    send(mps->socket, &keeps_logs, sizeof keeps_logs, MSG_NOSIGNAL);
    close(mps->socket);
    waitpid(mps->pid, NULL, 0);
}

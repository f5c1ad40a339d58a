#include "cli/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "base/cleanup.h"
#include "base/rank_set.h"
#include "cli/commands.h"
#include "cli/relay.h"
#include "cli/rendezvous.h"
#include "cli/watchdog.h"

/* A killed rank's peers can fail and exit before the kernel has finished with the rank itself. So
 * the report of the first failure waits this long, and prefers a rank that a signal killed in that
 * time. */
#define REPORT_DELAY_NS (500 * NS_PER_MS)
#define TERM_TO_KILL_NS (5 * NS_PER_S)
/* Longer, since a job that is told to stop may want to write a checkpoint. */
#define SIGNAL_TO_KILL_NS (30 * NS_PER_S)

enum { LAST_OUTPUT_MS = 1000, STREAMS = 2 };

struct rank {
    pid_t pid; /* 0 while it is not running */
    uint32_t restarts;
    struct relay output[STREAMS];
};

struct supervisor {
    const struct launch *launch;
    struct rendezvous rendezvous;
    struct rank ranks[MAX_RANKS];
    uint32_t running, failures;
    int signals;
    int finished; /* a file that is empty until a rank has ended with status 0 */
    struct output_queue output_queue;
    struct watchdog watchdog;
    sigset_t first_mask;
    struct rlimit first_descriptor_limit;

    struct text first_failure;
    bool was_first_killed;
    bool is_stopping, was_told_to_stop;
    uint64_t report_ns, terminate_ns, kill_ns;
};

PRINTF_LIKE(2, 3)
static void print_message(struct supervisor *supervisor, const char *format, ...) {
    char message[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    struct text line = {0};
    text_append(&line, "%s: %s", supervisor->launch->name, message);
    line.chars[line.length] = '\n';
    output_queue_put(&supervisor->output_queue, STDERR_FILENO, line.chars, line.length + 1);
}

static void signal_all(const struct supervisor *supervisor, int number) {
    for (uint32_t rank = 0; rank < supervisor->launch->ranks; rank++) {
        pid_t pid = supervisor->ranks[rank].pid;
        /* A rank that has only just been forked has no process group yet. */
        if (pid && kill(-pid, number) < 0)
            kill(pid, number);
    }
}

static void stop_all(struct supervisor *supervisor, int number, uint64_t kill_after_ns) {
    signal_all(supervisor, number);
    signal_all(supervisor, SIGCONT);
    supervisor->is_stopping = true;
    supervisor->terminate_ns = NEVER_NS;
    supervisor->kill_ns = clock_now_ns() + kill_after_ns;
}

static _Noreturn void become_rank(const struct supervisor *supervisor, uint32_t rank, pid_t parent,
                                  const int outputs[static STREAMS]) {
    /* In a session of its own, the rank and its children get each signal only from the
     * supervisor. */
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    if (rank != 0)
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(outputs[0], STDOUT_FILENO);
    dup2(outputs[1], STDERR_FILENO);
    /* A shell starts background commands with SIGINT and SIGQUIT ignored. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    sigprocmask(SIG_SETMASK, &supervisor->first_mask, NULL);
    rendezvous_set_rank_variables(&supervisor->rendezvous, rank, supervisor->ranks[rank].restarts);
    setrlimit(RLIMIT_NOFILE, &supervisor->first_descriptor_limit);
    char **command = supervisor->launch->command;
    execvp(*command, command);
    dprintf(STDERR_FILENO, "%s: cannot run %s: %s\n", supervisor->launch->name, *command,
            strerror(errno));
    _exit(EXIT_CANNOT_RUN);
}

static int start_rank(struct supervisor *supervisor, uint32_t index) {
    struct rank *rank = &supervisor->ranks[index];
    char tag[sizeof rank->output->tag] = "";
    if (supervisor->launch->tags_output)
        snprintf(tag, sizeof tag, "[%u] ", index);
    CLEANUP_CLOSE int out =
        relay_open(&rank->output[0], &supervisor->output_queue, STDOUT_FILENO, tag);
    CLEANUP_CLOSE int err =
        out < 0 ? -1 : relay_open(&rank->output[1], &supervisor->output_queue, STDERR_FILENO, tag);
    pid_t parent = getpid();
    pid_t pid = err < 0 ? -1 : fork();
    if (pid < 0)
        return ERROR_SYSTEM(errno, "cannot start rank %u", index);
    if (pid == 0)
        become_rank(supervisor, index, parent, (int[]){out, err});
    rank->pid = supervisor->watchdog.groups[index] = pid;
    supervisor->running++;
    return 0;
}

static void fail_launch(struct supervisor *supervisor) {
    print_message(supervisor, "%s", error_text());
    supervisor->failures++;
    stop_all(supervisor, SIGTERM, TERM_TO_KILL_NS);
}

static struct text describe_end(int status) {
    struct text text = {0};
    if (WIFEXITED(status)) {
        text_append(&text, "exited with status %d", WEXITSTATUS(status));
        return text;
    }
    const char *name = sigabbrev_np(WTERMSIG(status));
    text_append(&text, "was killed by signal %d (SIG%s)%s", WTERMSIG(status), name ? name : "RT",
                WCOREDUMP(status) ? " and dumped core" : "");
    return text;
}

static void record_failure(struct supervisor *supervisor, uint32_t rank, pid_t pid, int status) {
    bool is_first = supervisor->failures++ == 0;
    /* Once the ranks have been told to stop, none is blamed for ending first. */
    if (supervisor->was_told_to_stop && !supervisor->first_failure.length)
        return;
    if (is_first) {
        const struct launch *launch = supervisor->launch;
        supervisor->report_ns = clock_now_ns() + REPORT_DELAY_NS;
        if (!launch->keeps_going && !supervisor->is_stopping)
            supervisor->terminate_ns = clock_now_ns() + MAX(launch->grace_ns, REPORT_DELAY_NS);
    }
    /* SIGABRT does not count as a kill, since many programs abort after an error. */
    bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT;
    if (is_first ||
        (supervisor->report_ns != NEVER_NS && was_killed && !supervisor->was_first_killed)) {
        supervisor->was_first_killed = was_killed;
        supervisor->first_failure = (struct text){0};
        text_append(&supervisor->first_failure, "rank %u (pid %d) failed first: it %s", rank, pid,
                    describe_end(status).chars);
    }
}

static void on_rank_end(struct supervisor *supervisor, uint32_t index, int status) {
    struct rank *rank = &supervisor->ranks[index];
    pid_t pid = rank->pid;
    rank->pid = supervisor->watchdog.groups[index] = 0;
    /* Kill the rank's children, or a program started by a wrapper script would keep the rank in
     * use. If the ranks were told to stop, though, that program may be saving its state. */
    if (status != 0 && !supervisor->was_told_to_stop)
        kill(-pid, SIGKILL);
    supervisor->running--;
    for (size_t stream = 0; stream < STREAMS; stream++)
        relay_close(&rank->output[stream]);
    if (status == 0) {
        if (supervisor->finished >= 0 && ftruncate(supervisor->finished, 1) < 0)
            print_message(supervisor, "cannot note that rank %u has finished", index);
        return;
    }
    if (supervisor->is_stopping || supervisor->failures ||
        rank->restarts == supervisor->launch->max_restarts) {
        record_failure(supervisor, index, pid, status);
        return;
    }
    print_message(supervisor, "rank %u (pid %d) %s; starting it again (%u of %u)", index, pid,
                  describe_end(status).chars, ++rank->restarts, supervisor->launch->max_restarts);
    if (start_rank(supervisor, index) < 0)
        fail_launch(supervisor);
}

static void on_child_end(struct supervisor *supervisor, pid_t pid, int status) {
    for (uint32_t rank = 0; rank < supervisor->launch->ranks; rank++)
        if (supervisor->ranks[rank].pid == pid)
            on_rank_end(supervisor, rank, status);
    struct rendezvous *rendezvous = &supervisor->rendezvous;
    for (uint32_t node = 0; node < rendezvous->node_count; node++) {
        if (rendezvous->daemons[node] != pid)
            continue;
        struct text text = describe_end(status);
        if (rendezvous->has_local_nodes)
            print_message(supervisor, "the daemon of node%u (pid %d) %s", node, pid, text.chars);
        else
            print_message(supervisor, "the daemon (pid %d) %s", pid, text.chars);
        rendezvous->daemons[node] = 0;
    }
}

/* Pending SIGCHLDs merge into one, which names the child that ended first. */
static void reap(struct supervisor *supervisor, pid_t first) {
    int status;
    if (first > 0 && waitpid(first, &status, WNOHANG) == first)
        on_child_end(supervisor, first, status);
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        on_child_end(supervisor, pid, status);
}

static void on_signal(struct supervisor *supervisor) {
    struct signalfd_siginfo info;
    if (read(supervisor->signals, &info, sizeof info) != sizeof info)
        return;
    int number = (int)info.ssi_signo;
    if (number == SIGCHLD) {
        reap(supervisor, (pid_t)info.ssi_pid);
    } else if (number == SIGTSTP) {
        signal_all(supervisor, SIGSTOP);
        raise(SIGSTOP);
    } else if (number == SIGUSR1 || number == SIGUSR2 || number == SIGCONT) {
        signal_all(supervisor, number);
    } else {
        if (!supervisor->was_told_to_stop && supervisor->running)
            print_message(supervisor, "the launch was stopped by SIG%s; passing it on to the ranks",
                          sigabbrev_np(number));
        supervisor->was_told_to_stop = true;
        bool is_second_interrupt = supervisor->is_stopping && number == SIGINT;
        stop_all(supervisor, is_second_interrupt ? SIGKILL : number, SIGNAL_TO_KILL_NS);
    }
}

static void report_first_failure(struct supervisor *supervisor) {
    print_message(supervisor, "%s", supervisor->first_failure.chars);
    supervisor->report_ns = NEVER_NS;
}

static void on_time(struct supervisor *supervisor) {
    uint64_t now_ns = clock_now_ns();
    if (now_ns >= supervisor->report_ns)
        report_first_failure(supervisor);
    if (now_ns >= supervisor->terminate_ns && supervisor->running) {
        print_message(supervisor, "stopping the %u still running (--keep-going would let them run)",
                      supervisor->running);
        stop_all(supervisor, SIGTERM, TERM_TO_KILL_NS);
    }
    if (now_ns >= supervisor->kill_ns) {
        signal_all(supervisor, SIGKILL);
        supervisor->kill_ns = NEVER_NS;
    }
}

static void wait_once(struct supervisor *supervisor) {
    struct pollfd watches[2 + MAX_RANKS * STREAMS];
    watches[0] = (struct pollfd){supervisor->signals, POLLIN, 0};
    watches[1] = (struct pollfd){output_queue_flush(&supervisor->output_queue), POLLOUT, 0};
    /* While the reader is behind, output waits in the ranks' own pipes. */
    size_t all = watches[1].fd < 0 ? (size_t)supervisor->launch->ranks * STREAMS : 0;
    /* Only the open relays, since poll refuses more entries than the descriptor limit. */
    struct relay *relays[MAX_RANKS * STREAMS];
    size_t streams = 0;
    for (size_t at = 0; at < all; at++) {
        struct relay *relay = &supervisor->ranks[at / STREAMS].output[at % STREAMS];
        if (relay->from >= 0) {
            watches[2 + streams] = (struct pollfd){relay->from, POLLIN, 0};
            relays[streams++] = relay;
        }
    }
    uint64_t deadline_ns = MIN(supervisor->report_ns, supervisor->terminate_ns);
    poll(watches, 2 + streams, clock_ms_until(MIN(deadline_ns, supervisor->kill_ns)));
    for (size_t at = 0; at < streams; at++)
        if (watches[2 + at].revents)
            relay_read(relays[at]);
    if (watches[0].revents)
        on_signal(supervisor);
    on_time(supervisor);
}

/* Waits until the output has been read, but only briefly once the launch has been told to stop. */
static void finish_output(struct supervisor *supervisor) {
    for (int fd; (fd = output_queue_flush(&supervisor->output_queue)) >= 0;) {
        struct pollfd watches[] = {{supervisor->signals, POLLIN, 0}, {fd, POLLOUT, 0}};
        if (poll(watches, 2, supervisor->was_told_to_stop ? LAST_OUTPUT_MS : -1) == 0)
            break;
        on_signal(supervisor);
    }
    output_queue_deinit(&supervisor->output_queue);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        int number = supervisor->output_queue.errors[fd];
        if (number && number != EPIPE) {
            fprintf(stderr, "%s: output was lost: %s\n", supervisor->launch->name,
                    strerror(number));
            supervisor->failures++;
        }
    }
}

static int take_signals(struct supervisor *supervisor) {
    static const int numbers[] = {SIGINT,  SIGTERM, SIGQUIT, SIGUSR1,
                                  SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD};
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t index = 0; index < ARRAY_LENGTH(numbers); index++)
        sigaddset(&signals, numbers[index]);
    /* Under nohup a hang-up stays ignored. */
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN)
        sigaddset(&signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &signals, &supervisor->first_mask);
    supervisor->signals = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    return supervisor->signals < 0 ? ERROR_SYSTEM(errno, "cannot create a signalfd") : 0;
}

/* By this a replacement that finds no other rank learns that they have done the work. */
static int create_finished_file(struct supervisor *supervisor) {
    supervisor->finished = fd_avoid_streams(memfd_create("gradbus-finished", MFD_CLOEXEC));
    if (supervisor->finished < 0)
        return ERROR_SYSTEM(errno, "cannot create a file for the ranks");
    struct text path = {0};
    text_append(&path, "/proc/%d/fd/%d", getpid(), supervisor->finished);
    setenv("GRADBUS_FINISHED", path.chars, 1);
    return 0;
}

static int start_all(struct supervisor *supervisor) {
    const struct launch *launch = supervisor->launch;
    struct rlimit *limit = &supervisor->first_descriptor_limit;
    getrlimit(RLIMIT_NOFILE, limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit->rlim_max, limit->rlim_max});
    for (uint32_t rank = 0; rank < launch->ranks; rank++)
        supervisor->ranks[rank].output[0].from = supervisor->ranks[rank].output[1].from = -1;
    /* Before signals are blocked, so that Ctrl-C ends a wait for the service. */
    int status = rendezvous_plan(&supervisor->rendezvous, launch);
    if (status == 0)
        status = take_signals(supervisor);
    if (status == 0)
        status = watchdog_start(&supervisor->watchdog, (uint32_t)launch->ranks);
    if (status == 0)
        status = rendezvous_open(&supervisor->rendezvous);
    if (status == 0 && launch->max_restarts)
        status = create_finished_file(supervisor);
    for (uint32_t rank = 0; status == 0 && rank < launch->ranks; rank++)
        status = start_rank(supervisor, rank);
    return status;
}

int supervisor_run(const struct launch *launch) {
    struct supervisor supervisor = {
        .launch = launch,
        .signals = -1,
        .finished = -1,
        .report_ns = NEVER_NS,
        .terminate_ns = NEVER_NS,
        .kill_ns = NEVER_NS,
    };
    output_queue_init(&supervisor.output_queue);
    if (start_all(&supervisor) < 0)
        fail_launch(&supervisor);
    while (supervisor.running)
        wait_once(&supervisor);
    if (supervisor.report_ns != NEVER_NS)
        report_first_failure(&supervisor);
    finish_output(&supervisor);
    rendezvous_close(&supervisor.rendezvous);
    watchdog_stop(&supervisor.watchdog);
    return supervisor.failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

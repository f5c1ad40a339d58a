#include "gpu_worker/worker.h"

#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "gpu_worker/report.h"
#include "gpu_worker/turns.h"
#include "gpu_worker/weighted_sums.h"
#include "gpu_worker/worker_channel.h"

/* A stream's write wakes nobody, so the worker polls. It spins for this long after any progress,
 * and then sleeps between polls for a small share of the time that it has waited. */
#define SPIN_NS (200 * NS_PER_US)
/* The spin while the worker's own kernel runs. Sleeping would add a sixteenth to its time. */
#define SPIN_WHILE_RUNNING_NS (20 * NS_PER_MS)

#define MAX_GPU_SLEEP_NS (100 * NS_PER_US)
#define MAX_RANK_SLEEP_NS (2 * NS_PER_MS)
#define ORDER_INTERVAL_NS NS_PER_MS
enum { SLEEP_DIVISOR = 16, TIMER_SLACK_NS = 1000 };

static int execute_order(struct list *channels, const struct order_message *order,
                         struct wire_fds *fds, struct report *report, int *fd) {
    if (fds->truncated)
        return ERROR(GRADBUS_ELIMIT, "the GPU worker has run out of file descriptors");
    switch (order->type) {
    case ORDER_ALLOCATE:
        return memory_allocate(order, &report->share, fd);
    case ORDER_ADOPT:
        return memory_adopt(order, fds->fds[0]);
    case ORDER_DROP:
        exit_on_fault(devices_drain(false));
        memory_drop(order->block.number);
        return 0;
    case ORDER_WEIGHTED_SUM:
        return weighted_sums_run(order, &report->is_flawed);
    case ORDER_COPY:
        return weighted_sums_copy(order, fds->count ? fds->fds[0] : -1);
    case ORDER_ATTACH:
        return worker_channel_open(channels, order, fds);
    default:
        return 0;
    }
}

/* False once the daemon has hung up. */
static bool take_order(struct list *channels) {
    struct order_message order;
    CLEANUP_FDS struct wire_fds fds = {0};
    ssize_t bytes = wire_receive(WORKER_SOCKET_FD, &order, sizeof order, &fds);
    if (bytes != sizeof order)
        return bytes == -EAGAIN;
    CLEANUP_CLOSE int fd = -1;
    struct report report = {.type = REPORT_ANSWER};
    report.status = execute_order(channels, &order, &fds, &report, &fd);
    if (report.status == GRADBUS_EDEVICE)
        exit_on_fault(devices_drain(false));
    report_send(&report, fd);
    return true;
}

/* Returns whether the doorbell rang. */
static bool sleep_briefly(struct list *channels, uint64_t waited_ns) {
    worker_channels_set_asleep(channels, true);
    enum worker_channel_state state = worker_channels_step(channels);
    uint64_t longest_ns = state >= WORKER_CHANNEL_AWAITS_GPU ? MAX_GPU_SLEEP_NS : MAX_RANK_SLEEP_NS;
    struct timespec timeout = ns_to_timespec(MIN(waited_ns / SLEEP_DIVISOR, longest_ns));
    struct pollfd watches[] = {{WORKER_DOORBELL_FD, POLLIN},
                               {WORKER_SOCKET_FD, turns_hold_gpus() ? 0 : POLLIN}};
    if (state != WORKER_CHANNEL_MOVED)
        ppoll(watches, ARRAY_LENGTH(watches), state == WORKER_CHANNEL_IDLE ? NULL : &timeout, NULL);
    worker_channels_set_asleep(channels, false);
    eventfd_t rings;
    return state == WORKER_CHANNEL_MOVED ||
           (watches[0].revents && eventfd_read(WORKER_DOORBELL_FD, &rings) == 0);
}

static bool has_daemon_hung_up(void) {
    return poll(&(struct pollfd){WORKER_SOCKET_FD, 0}, 1, 0) == 1;
}

static void serve(struct list *channels) {
    uint64_t moved_ns = 0;
    uint64_t next_order_ns = 0;
    for (;;) {
        enum worker_channel_state state = worker_channels_step(channels);
        bool has_moved = state == WORKER_CHANNEL_MOVED;
        uint64_t now_ns = clock_now_ns();
        bool sleeps =
            !has_moved &&
            now_ns - moved_ns >= (state == WORKER_CHANNEL_RUNS ? SPIN_WHILE_RUNNING_NS : SPIN_NS);
        if (sleeps)
            has_moved = sleep_briefly(channels, now_ns - moved_ns);
        else if (!has_moved)
            sched_yield();
        if (has_moved)
            moved_ns = sleeps ? clock_now_ns() : now_ns;
        /* An order may wait for the GPU, so none is taken while the GPU waits for another node. */
        if (turns_hold_gpus() && sleeps && has_daemon_hung_up())
            return;
        if (!turns_hold_gpus() && (sleeps || now_ns >= next_order_ns)) {
            next_order_ns = now_ns + ORDER_INTERVAL_NS;
            if (!take_order(channels))
                return;
        }
    }
}

int worker_main(const char *node) {
    /* NCCL refuses two ranks on one GPU of one host, as when several daemons share a machine. */
    if (*node)
        setenv("NCCL_HOSTID", node, 0);
    /* These may have been meant for a training script. The first two would override what
     * base/nccl_pair.h relies on, and the third would give every rail the same id. */
    unsetenv("NCCL_COMM_BLOCKING");
    unsetenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
    unsetenv("NCCL_COMM_ID");
    prctl(PR_SET_NAME, "gradbusd-gpu");
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    /* Ctrl-C and a service's stop reach the whole process group. The daemon ends its workers
     * itself, so those signals stay blocked, as inherited from the daemon. */
    if (fcntl(WORKER_SOCKET_FD, F_SETFD, FD_CLOEXEC) < 0) {
        fputs("gradbusd: " WORKER_FLAG " is for the daemon's own use\n", stderr);
        return EXIT_FAILURE;
    }
    exit_on_fault(driver_start());

    struct list channels;
    list_init(&channels);
    serve(&channels);
    exit_on_fault(devices_drain(false));
    worker_channels_close(&channels);
    return EXIT_SUCCESS;
}

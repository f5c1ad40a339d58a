/* What sleeping ranks and engines wait on, and the descriptor for a program's own event loop. */
#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "shm/wait_ring.h"
#include "tests/system/harness.h"

enum { MOST_FDS = 256 };
enum { STAGE };

static void need_io_uring(void) {
    if (wait_ring_probe() < 0) {
        puts("skipped: futexes cannot be awaited through io_uring here");
        skip();
    }
}

/* The number after `label` in a file of /proc, or -1. */
static long read_number(const char *path, const char *label, int base) {
    char text[512] = "";
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    size_t length = fread(text, 1, sizeof text - 1, file);
    fclose(file);
    const char *found = length ? strstr(text, label) : NULL;
    return found ? strtol(found + strlen(label), NULL, base) : -1;
}

static bool sleeps_in_io_uring(pid_t pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/syscall", pid);
    return read_number(path, "", 10) == SYS_io_uring_enter;
}

static void wait_for_an_absent_rank(struct rank *self) {
    if (self->index == 1)
        AWAIT(shared->counters[STAGE] == 2);
    shared->counters[STAGE]++;
    if (self->index == 1)
        return;
    FAILS(gradbus_barrier(self->group, NULL), GRADBUS_EDAEMON_LOST, "died");
    shared->counters[STAGE]++;
}

/* The test keeps the daemon's sockets open, so that no look at those can show the death. */
TEST(a_sleeping_rank_is_woken_by_the_daemons_death) {
    need_io_uring();
    team_start(2, wait_for_an_absent_rank);
    AWAIT(shared->counters[STAGE] == 1 && sleeps_in_io_uring(shared->pids[0]));
    int daemon = (int)syscall(SYS_pidfd_open, daemon_pid(), 0);
    int sockets[MOST_FDS];
    int count = 0;
    for (int fd = 0; fd < MOST_FDS; fd++) {
        struct stat about;
        int copy = (int)syscall(SYS_pidfd_getfd, daemon, fd, 0);
        if (copy >= 0 && fstat(copy, &about) == 0 && S_ISSOCK(about.st_mode))
            sockets[count++] = copy;
        else if (copy >= 0)
            close(copy);
    }
    close(daemon);
    daemon_signal(SIGKILL);
    team_finish();
    assert_true(count > 2);
    while (count)
        close(sockets[--count]);
}

/* Nobody reads a doorbell, so its count is how often it has been rung. */
static long count_doorbells(void) {
    long total = 0;
    for (int fd = 0; fd < MOST_FDS; fd++) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/fdinfo/%d", fd);
        long count = read_number(path, "eventfd-count:", 16);
        total += MAX(count, 0);
    }
    return total;
}

static void leave_a_sum_to_the_daemon(const struct rank *self, volatile float *floats) {
    gradbus_request *request;
    floats[0]++;
    OK(gradbus_allreduce(self->group, (float *)floats, (float *)floats + 1, 1, GRADBUS_F32,
                         GRADBUS_SUM, &(gradbus_call){.request = &request}));
    AWAIT(floats[1] == floats[0]);
    OK(gradbus_wait(request));
    /* For the engine to go to sleep, as a rule. */
    usleep(5000);
}

static void ring_only_once(struct rank *self) {
    float *floats = floats_new(self, 2, false);
    for (int call = 0; call < 40; call++)
        leave_a_sum_to_the_daemon(self, floats);
    /* Beside the first call, only a wait that has lasted long rings. */
    REQUIRE(count_doorbells() < 10);
}

static void ring_each_time(struct rank *self) {
    float *floats = floats_new(self, 2, false);
    AWAIT((leave_a_sum_to_the_daemon(self, floats), count_doorbells() >= 10));
}

TEST(a_rank_wakes_a_sleeping_engine_without_the_event_loop) {
    need_io_uring();
    size_t descriptors = daemon_descriptors();
    team_run(1, ring_only_once);
    AWAIT(daemon_descriptors() == descriptors);
    daemon_restart("--loop=epoll");
    team_run(1, ring_each_time);
}

static void pass_a_barrier_asleep(const struct rank *self, gradbus_group *group, pid_t sleeper) {
    if (self->index == 1)
        AWAIT(sleeps_in_io_uring(sleeper));
    OK(gradbus_barrier(group, NULL));
}

static void sleep_before_and_after_a_fork(struct rank *self) {
    pass_a_barrier_asleep(self, self->group, shared->pids[0]);
    pid_t child = self->index == 0 ? fork() : 0;
    if (child) {
        int status;
        shared->counters[STAGE] = child;
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    } else {
        gradbus_client *client;
        gradbus_group *group;
        gradbus_join_options options = join_options("second", self->index, 2);
        OK(gradbus_connect(NULL, &client));
        OK(gradbus_join(client, &options, &group));
        AWAIT(shared->counters[STAGE]);
        pass_a_barrier_asleep(self, group, shared->counters[STAGE]);
        gradbus_disconnect(client);
        if (self->index == 0)
            _exit(0);
    }
    pass_a_barrier_asleep(self, self->group, shared->pids[0]);
}

TEST(a_forked_child_sleeps_on_a_ring_of_its_own) {
    need_io_uring();
    team_run(2, sleep_before_and_after_a_fork);
}

static bool is_readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){fd, POLLIN}, 1, timeout_ms) == 1;
}

static int end_when_readable(int fd, gradbus_request *request) {
    int done;
    AWAIT(is_readable(fd, 10));
    int status = gradbus_test(request, &done);
    REQUIRE(done);
    return status;
}

/* A join may make it readable before its end. */
static int end_join(int fd, gradbus_request *request) {
    int status = 0;
    for (int done = 0; !done; status = gradbus_test(request, &done))
        AWAIT(is_readable(fd, 10));
    return status;
}

static void watch_sums(struct rank *self) {
    int client_fd = -1;
    for (int variant = 0; variant < 4; variant++) {
        size_t count = variant & 1 ? 1 << 20 : 1;
        float *floats = floats_new(self, count, variant & 2);
        floats[count - 1] = 1;
        if (self->index == 1)
            AWAIT(shared->counters[STAGE] > variant);
        gradbus_request *sum;
        gradbus_request *barrier;
        OK(gradbus_allreduce(self->group, floats, floats, count, GRADBUS_F32, GRADBUS_SUM,
                             &(gradbus_call){.request = &sum}));
        OK(gradbus_barrier(self->group, &(gradbus_call){.request = &barrier}));
        int fd;
        OK(gradbus_watch(barrier, &fd));
        OK(gradbus_watch(barrier, &fd));
        REQUIRE(client_fd < 0 || fd == client_fd);
        if (self->index == 0) {
            REQUIRE(!is_readable(fd, 0));
            shared->counters[STAGE]++;
        }
        OK(end_when_readable(fd, barrier));
        REQUIRE(!is_readable(fd, 0) && floats[count - 1] == 2);
        /* This one has ended already. */
        OK(gradbus_watch(sum, &client_fd));
        REQUIRE(is_readable(fd, 0));
        OK(gradbus_wait(sum));
        REQUIRE(!is_readable(fd, 0));
        floats_free(self, floats, variant & 2);
    }
}

TEST(the_descriptor_is_readable_while_a_watched_request_has_ended) {
    team_run(2, watch_sums);
}

static void watch_failures(struct rank *self) {
    if (self->index == 1) {
        AWAIT(shared->counters[STAGE] == 2);
        return;
    }
    int fd;
    gradbus_request *request;
    OK(gradbus_barrier(self->group, &(gradbus_call){.timeout_ms = 100, .request = &request}));
    FAILS(gradbus_watch(request, NULL), GRADBUS_EINVAL, "nowhere");
    FAILS(gradbus_watch(NULL, &fd), GRADBUS_EINVAL, "null");
    OK(gradbus_watch(request, &fd));
    FAILS(end_when_readable(fd, request), GRADBUS_ETIMEOUT, "rank 1");

    gradbus_group *group;
    gradbus_join_options options = join_options("alone", 0, 1);
    OK(gradbus_join_start(self->client, &options, &group, &request));
    OK(gradbus_watch(request, &fd));
    OK(end_join(fd, request));
    require_working(group);
    REQUIRE(!is_readable(fd, 0));

    options = join_options("never", 0, 2);
    options.timeout_ms = 1000;
    OK(gradbus_join_start(self->client, &options, &group, &request));
    OK(gradbus_watch(request, &fd));
    kill(daemon_pid(), SIGSTOP);
    int status = end_join(fd, request);
    kill(daemon_pid(), SIGCONT);
    REQUIRE(status == GRADBUS_EDAEMON_LOST || status == GRADBUS_ETIMEOUT);
    REQUIRE(!is_readable(fd, 0));
    shared->counters[STAGE] = 2;
}

TEST(the_descriptor_shows_timeouts_joins_and_a_stopped_daemon) {
    team_run(2, watch_failures);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(a_sleeping_rank_is_woken_by_the_daemons_death),
        SYSTEM_TEST(a_rank_wakes_a_sleeping_engine_without_the_event_loop),
        SYSTEM_TEST(a_forked_child_sleeps_on_a_ring_of_its_own),
        SYSTEM_TEST(the_descriptor_is_readable_while_a_watched_request_has_ended),
        SYSTEM_TEST(the_descriptor_shows_timeouts_joins_and_a_stopped_daemon),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

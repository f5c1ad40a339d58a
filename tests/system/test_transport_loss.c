/* A transport whose nodes leave, die or stop. */
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "tests/system/transport_nodes.h"

enum { WINDOW = 4 };

static void outlast_node_2(struct member *self) {
    join(self);
    exchange(self, 8, 0, false);
    if (self->node == 2)
        leave(self);
    meet(self);
    if (self->node == 2)
        return;
    struct transport_batch batch = {0};
    uint32_t culprit;
    for (uint64_t tag = 1; tag < 100; tag++) {
        transport_send(self->transport, 1 - self->node, tag, NULL, 0, &batch);
        transport_receive(self->transport, 1 - self->node, tag, NULL, 0, NULL, &batch);
        finish(self, &batch);
    }
    transport_receive(self->transport, 2, 1, NULL, 0, NULL, &batch);
    REQUIRE(await(self, &batch, &culprit) == GRADBUS_EPEER_LOST && culprit == 2);
}

TEST(a_node_that_left_is_missed_only_when_needed) {
    run_nodes((struct member){.count = 3}, outlast_node_2);
}

static void connect_too_late(struct member *self) {
    publish(self);
    if (self->node == 0)
        leave(self);
    meet(self);
    if (self->node == 0)
        return;
    struct transport_batch batch = {0};
    uint32_t culprit = 0;
    int status = connect_to(self, 0);
    if (status == 0) {
        transport_receive(self->transport, 0, 0, NULL, 0, NULL, &batch);
        status = await(self, &batch, &culprit);
    }
    REQUIRE(status == GRADBUS_EPEER_LOST && culprit == 0);
}

TEST(a_node_that_is_gone_before_the_connection_is_lost) {
    run_nodes((struct member){.count = 2}, connect_too_late);
}

/* Traffic of random sizes among all nodes. */
struct traffic {
    char *memory;
    struct transport_batch batches[WINDOW];
    uint64_t round;
    unsigned seed;
};

enum { TRAFFIC_BYTES = 1 << 20 };

static struct traffic *traffic_new(const struct member *self) {
    struct traffic *traffic = calloc(1, sizeof *traffic);
    REQUIRE(traffic);
    traffic->memory = calloc(WINDOW * self->count + 1, TRAFFIC_BYTES);
    return traffic;
}

static void traffic_post(struct member *self, struct traffic *traffic) {
    size_t slot = traffic->round % WINDOW;
    size_t bytes =
        (size_t)TRAFFIC_BYTES >> (rand_r(&traffic->seed) % 4 ? rand_r(&traffic->seed) % 3 : 12);
    for (uint32_t node = 0; node < self->count; node++) {
        if (node == self->node)
            continue;
        char *in = traffic->memory + (1 + slot * self->count + node) * TRAFFIC_BYTES;
        transport_send(self->transport, node, traffic->round, traffic->memory, bytes,
                       &traffic->batches[slot]);
        transport_receive(self->transport, node, traffic->round, in, bytes, NULL,
                          &traffic->batches[slot]);
    }
    traffic->round++;
}

/* Counts passes and not time, so that even a busy machine stops in the middle of things. */
static int traffic_run(struct member *self, struct traffic *traffic, unsigned passes) {
    uint32_t culprit;
    int status = 0;
    while (status == 0 && passes > 0) {
        if (!traffic->batches[traffic->round % WINDOW].pending)
            traffic_post(self, traffic);
        else if (!transport_progress(self->transport) && transport_arm(self->transport))
            poll(&(struct pollfd){.fd = transport_fd(self->transport), .events = POLLIN}, 1, 1);
        passes--;
        status = transport_failure(self->transport, &culprit);
    }
    return status;
}

/* Under a sanitizer, this also shows that the transport has let go of the memory. */
static void traffic_end(struct member *self, struct traffic *traffic) {
    leave(self);
    free(traffic->memory);
    free(traffic);
}

static unsigned random_passes(struct member *self) {
    unsigned limit = 2U << rand_r(&self->seed) % 7;
    return (unsigned)rand_r(&self->seed) % limit;
}

static unsigned repeats(void) {
    const char *text = getenv("TRANSPORT_TEST_REPEATS");
    return text ? (unsigned)strtoul(text, NULL, 10) : 12;
}

static void survive(struct member *self) {
    struct traffic *traffic = traffic_new(self);
    int status = traffic_run(self, traffic, UINT_MAX);
    REQUIRE_THAT(status == GRADBUS_EPEER_LOST, "%s", error_text());
    /* Only zeros are sent, so whatever else has arrived is damaged, or is still sealed. */
    REQUIRE(!options.is_trusted || memcmp(traffic->memory, traffic->memory + 1,
                                          WINDOW * self->count * TRAFFIC_BYTES) == 0);
    traffic_end(self, traffic);
}

/* Only UCX misses a node that never connected. */
static void await_first_connections(struct member *self) {
    if (!getenv("GRADBUS_TRANSPORT"))
        exchange(self, 8, UINT64_C(1) << 32, false);
}

static void die_under_traffic(struct member *self) {
    join(self);
    await_first_connections(self);
    if (self->node == self->seed % self->count) {
        traffic_run(self, traffic_new(self), random_passes(self));
        raise(SIGKILL);
    }
    survive(self);
}

TEST(a_node_that_is_killed_at_any_moment_is_lost) {
    for (unsigned seed = 0; seed < repeats(); seed++)
        run_nodes((struct member){.count = 2 + seed % 2, .seed = seed}, die_under_traffic);
}

static void leave_under_traffic(struct member *self) {
    /* Small socket buffers leave most segments half sent. */
    if (self->seed % 2)
        setenv("UCX_TCP_SNDBUF", "64k", true);
    int descriptors = 0;
    for (unsigned repeat = 0; repeat < 3 * repeats(); repeat++) {
        publish(self);
        bool is_connected = true;
        for (uint32_t node = 0; node < self->count; node++)
            is_connected &= node == self->node || connect_to(self, node) == 0;
        await_first_connections(self);
        unsigned passes = random_passes(self);
        if (is_connected && self->node == repeat % self->count) {
            struct traffic *traffic = traffic_new(self);
            traffic_run(self, traffic, passes);
            traffic_end(self, traffic);
        } else if (is_connected) {
            survive(self);
        }
        leave(self);
        meet(self);
        if (repeat == 0)
            descriptors = count_descriptors();
    }
    REQUIRE(count_descriptors() <= descriptors);
}

TEST(a_node_may_leave_at_any_moment) {
    run_nodes((struct member){.count = 2, .seed = 1}, leave_under_traffic);
    run_nodes((struct member){.count = 3, .seed = 2}, leave_under_traffic);
}

static void leave_a_stopped_node(struct member *self) {
    join(self);
    if (self->seed % 4)
        exchange(self, 8, UINT32_MAX - 1, false);
    struct traffic *traffic = traffic_new(self);
    if (self->node == 1) {
        traffic_run(self, traffic, random_passes(self));
        atomic_fetch_add(&self->shared->arrivals, 1);
        raise(SIGSTOP);
    }
    while (atomic_load(&self->shared->arrivals) == self->barriers * self->count)
        SUCCEED(traffic_run(self, traffic, 1));
    /* More than the sockets hold, so that not even a farewell fits. */
    for (uint64_t tag = 0; self->seed % 2 && tag < 64; tag++)
        transport_send(self->transport, 1, UINT32_MAX + tag, traffic->memory, TRAFFIC_BYTES,
                       traffic->batches);
    SUCCEED(traffic_run(self, traffic, 100));
    traffic_end(self, traffic);
    kill(self->shared->nodes[1].pid, SIGKILL);
}

TEST(leaving_needs_no_help_from_a_stopped_node) {
    for (unsigned seed = 0; seed < repeats(); seed++)
        run_nodes((struct member){.count = 2, .seed = seed}, leave_a_stopped_node);
}

/* Returns whether any connection took a byte. */
static bool fill_connections(void) {
    static const char filler[1 << 16];
    bool has_room = false;
    for (int fd = 0; fd < FD_SETSIZE; fd++) {
        struct sockaddr_storage peer = {0};
        if (getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) < 0 ||
            peer.ss_family != AF_INET)
            continue;
        while (send(fd, filler, sizeof filler, MSG_DONTWAIT | MSG_NOSIGNAL) > 0)
            has_room = true;
        /* So that it stays full if a little more is acknowledged. */
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){1}, sizeof(int));
    }
    return has_room;
}

static void leave_with_full_sockets_and_no_descriptors(struct member *self) {
    join(self);
    exchange(self, 8, 0, false);
    self->shared->arrivals++;
    if (self->node == 1)
        pause();
    while (self->shared->arrivals < (self->barriers + 1) * self->count)
        usleep(100);
    /* Acknowledgements make room for a while. */
    while (fill_connections())
        usleep(100000);
    struct rlimit usual;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}) == 0);
    leave(self);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    kill(self->shared->nodes[1].pid, SIGKILL);
}

TEST(leaving_needs_no_free_descriptor) {
    run_nodes((struct member){.count = 2}, leave_with_full_sockets_and_no_descriptors);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH(seal, a_node_that_left_is_missed_only_when_needed),
        WITH(seal, a_node_that_is_gone_before_the_connection_is_lost),
        WITH(seal, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(seal, leaving_needs_no_help_from_a_stopped_node),
        WITH(seal_on_threads, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(seal_on_threads, a_node_may_leave_at_any_moment),
        WITH(trust, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(use_ucx, a_node_that_left_is_missed_only_when_needed),
        WITH(use_ucx, a_node_that_is_gone_before_the_connection_is_lost),
        WITH(use_ucx, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(use_ucx, a_node_may_leave_at_any_moment),
        WITH(use_ucx, leaving_needs_no_help_from_a_stopped_node),
        WITH(use_ucx, leaving_needs_no_free_descriptor),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

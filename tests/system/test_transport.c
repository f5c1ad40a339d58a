/* The transport between forked processes on loopback. The parent never loads UCX, whose thread
 * would not survive a fork. */
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <glob.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/error.h"
#include "daemon/transport/connector.h"
#include "daemon/transport/transport.h"
#include "daemon/transport/ucx.h"
#include "tests/support/require.h"
#include "tests/support/unit.h"

#define SUCCEED(call) REQUIRE_THAT((call) == 0, "%s: %s", #call, error_text())

enum { MAX_NODES = 5, LANES = 3, WINDOW = 4, WATCHDOG_S = 120 };

/* What the nodes of one transport share, in place of a coordinator. */
struct shared_state {
    atomic_uint arrivals;
    struct {
        pid_t pid;
        size_t bytes;
        char address[TRANSPORT_ADDRESS_BYTES];
    } nodes[MAX_NODES];
};

struct member {
    struct shared_state *shared;
    struct transport *transport;
    const char *ip;
    uint32_t node, count, barriers;
    unsigned seed;
};

static struct cluster_options options;

static int seal(UNUSED void **state) {
    options = (struct cluster_options){.key = {{1, 2, 3}}, .network_threads = 1};
    return unsetenv("GRADBUS_TRANSPORT");
}

static int seal_on_threads(void **state) {
    seal(state);
    options.network_threads = 3;
    return 0;
}

static int trust(void **state) {
    seal(state);
    options.is_trusted = true;
    return 0;
}

static int use_ucx(void **state) {
    trust(state);
    return setenv("GRADBUS_TRANSPORT", "ucx", true);
}

static struct net_address address_of(const char *ip) {
    struct net_address address = {0};
    REQUIRE(inet_pton(AF_INET6, ip, address.ip) == 1);
    return address;
}

/* A barrier, during which the transport makes progress. */
static void meet(struct member *self) {
    atomic_fetch_add(&self->shared->arrivals, 1);
    self->barriers++;
    while (atomic_load(&self->shared->arrivals) < self->barriers * self->count)
        if (!self->transport || !transport_progress(self->transport))
            usleep(100);
}

static void publish(struct member *self) {
    struct net_address own = address_of(self->ip);
    SUCCEED(transport_new(&options, &own, self->node, self->count, &self->transport));
    size_t bytes;
    const void *address = transport_address(self->transport, &bytes);
    memcpy(self->shared->nodes[self->node].address, address, bytes);
    self->shared->nodes[self->node].bytes = bytes;
    self->shared->nodes[self->node].pid = getpid();
    meet(self);
}

static int connect_to(struct member *self, uint32_t node) {
    return transport_connect(self->transport, node, self->shared->nodes[node].address,
                             self->shared->nodes[node].bytes);
}

static void join(struct member *self) {
    publish(self);
    for (uint32_t node = 0; node < self->count; node++)
        if (node != self->node)
            SUCCEED(connect_to(self, node));
}

static void leave(struct member *self) {
    transport_free(self->transport);
    self->transport = NULL;
}

/* Sleeps whenever it may, so a lost wake-up ends in the watchdog. */
static int await(struct member *self, const struct transport_batch *batch, uint32_t *culprit) {
    for (;;) {
        int status = transport_failure(self->transport, culprit);
        if (status < 0 || !batch->pending)
            return status;
        if (!transport_progress(self->transport) && transport_arm(self->transport))
            poll(&(struct pollfd){.fd = transport_fd(self->transport), .events = POLLIN}, 1, -1);
    }
}

static void finish(struct member *self, const struct transport_batch *batch) {
    uint32_t culprit;
    SUCCEED(await(self, batch, &culprit));
}

/* A node ends well by returning, or by SIGKILL, which only the tests send. */
static void run_nodes(struct member model, void (*run)(struct member *)) {
    size_t bytes = LANES * sizeof *model.shared;
    model.shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(model.shared != MAP_FAILED);
    model.ip = model.ip ? model.ip : "::ffff:127.0.0.1";
    pid_t pids[MAX_NODES] = {0};
    fflush(NULL);
    for (model.node = 0; model.node < model.count; model.node++) {
        pids[model.node] = fork();
        assert_true(pids[model.node] >= 0);
        if (pids[model.node] > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const int caught_by_cmocka[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS};
        for (size_t i = 0; i < ARRAY_LENGTH(caught_by_cmocka); i++)
            signal(caught_by_cmocka[i], SIG_DFL);
        alarm(WATCHDOG_S);
        transport_prepare();
        run(&model);
        leave(&model);
        exit(0);
    }
    int bad_status = 0;
    for (uint32_t left = model.count; left > 0; left--) {
        int status;
        pid_t ended = wait(&status);
        if (status != 0 && !(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
            bad_status = status;
        for (uint32_t node = 0; node < model.count; node++)
            if (pids[node] == ended)
                pids[node] = 0;
            else if (pids[node] && bad_status)
                kill(pids[node], SIGKILL);
    }
    munmap(model.shared, bytes);
    if (bad_status)
        fail_msg("a node ended with wait status %#x (seed %u)", bad_status, model.seed);
}

static uint8_t byte_of(uint32_t from, uint32_t to, size_t index) {
    return (uint8_t)(index * 7 + index / 251 + from * 31 + to * 101);
}

/* Every pair uses the same tag. With `is_early`, messages are under way before their receives. */
static void exchange(struct member *self, size_t bytes, uint64_t tag, bool is_early) {
    uint8_t *out = malloc(self->count * bytes + 1), *in = calloc(self->count * bytes + 1, 1);
    REQUIRE(out && in);
    struct transport_batch batch = {0};
    for (uint32_t node = 0; node < self->count; node++) {
        for (size_t i = 0; i < bytes; i++)
            out[node * bytes + i] = byte_of(self->node, node, i);
        if (node != self->node)
            transport_send(self->transport, node, tag, out + node * bytes, bytes, &batch);
    }
    if (is_early)
        meet(self);
    for (uint32_t node = 0; node < self->count; node++)
        if (node != self->node)
            transport_receive(self->transport, node, tag, in + node * bytes, bytes, NULL, &batch);
    finish(self, &batch);
    for (uint32_t node = 0; node < self->count; node++)
        for (size_t i = 0; node != self->node && i < bytes; i++)
            REQUIRE(in[node * bytes + i] == byte_of(node, self->node, i));
    free(out);
    free(in);
    meet(self);
}

static void exchange_all_sizes(struct member *self) {
    const size_t sizes[] = {0, 1, 2049, 64 * KIB, 256 * KIB, 257 * KIB, 2 * MIB + 3};
    join(self);
    for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
        exchange(self, sizes[i], i, false);
        exchange(self, sizes[i], (UINT64_C(1) << TRANSPORT_TAG_BITS) - 1 - i, true);
    }
}

TEST(messages_of_any_size_reach_the_right_node) {
    run_nodes((struct member){.count = 2}, exchange_all_sizes);
    run_nodes((struct member){.count = MAX_NODES}, exchange_all_sizes);
}

static struct ucx real_ucx;
static int registrations, uses;

static ucs_status_t count_map(ucp_context_h context, const ucp_mem_map_params_t *parameters,
                              ucp_mem_h *handle) {
    registrations++;
    return real_ucx.ucp_mem_map(context, parameters, handle);
}

static ucs_status_t count_unmap(ucp_context_h context, ucp_mem_h handle) {
    registrations--;
    return real_ucx.ucp_mem_unmap(context, handle);
}

static ucs_status_t refuse_map(UNUSED ucp_context_h context,
                               UNUSED const ucp_mem_map_params_t *parameters,
                               UNUSED ucp_mem_h *handle) {
    return UCS_ERR_IO_ERROR;
}

static void *count_send(ucp_ep_h endpoint, const void *data, size_t bytes, ucp_tag_t tag,
                        const ucp_request_param_t *parameters) {
    uses += !!(parameters->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH);
    return real_ucx.ucp_tag_send_nbx(endpoint, data, bytes, tag, parameters);
}

static void *count_receive(ucp_worker_h worker, void *data, size_t bytes, ucp_tag_t tag,
                           ucp_tag_t mask, const ucp_request_param_t *parameters) {
    uses += !!(parameters->op_attr_mask & UCP_OP_ATTR_FIELD_MEMH);
    return real_ucx.ucp_tag_recv_nbx(worker, data, bytes, tag, mask, parameters);
}

/* Sends the first `bytes` and receives behind them. Returns how many of the two were registered. */
static int swap_in(struct member *self, uint8_t *memory, size_t bytes) {
    uint32_t other = !self->node;
    struct transport_batch batch = {0};
    uses = 0;
    memset(memory + bytes, 0, bytes);
    for (size_t i = 0; i < bytes; i++)
        memory[i] = byte_of(self->node, other, i);
    transport_receive(self->transport, other, 0, memory + bytes, bytes, NULL, &batch);
    transport_send(self->transport, other, 0, memory, bytes, &batch);
    finish(self, &batch);
    for (size_t i = 0; i < bytes; i++)
        REQUIRE(memory[bytes + i] == byte_of(other, self->node, i));
    meet(self);
    return uses;
}

static void exchange_in_registered_memory(struct member *self) {
    static uint8_t memory[MIB];
    /* So that TCP takes the protocols that RDMA does. */
    setenv("UCX_RNDV_THRESH", "64k", true);
    setenv("UCX_ZCOPY_THRESH", "4k", true);
    join(self);
    real_ucx = ucx;
    ucx.ucp_mem_map = count_map;
    ucx.ucp_mem_unmap = count_unmap;
    ucx.ucp_tag_send_nbx = count_send;
    ucx.ucp_tag_recv_nbx = count_receive;
    transport_register(self->transport, memory, 512 * KIB);
    for (size_t bytes = 4; bytes <= 256 * KIB; bytes *= 16)
        REQUIRE(swap_in(self, memory, bytes) == 2);
    REQUIRE(swap_in(self, memory + 1, 256 * KIB) == 1);
    REQUIRE(registrations == 1);
    transport_unregister(self->transport, memory);
    REQUIRE(registrations == 0 && swap_in(self, memory, 256 * KIB) == 0);
    ucx.ucp_mem_map = refuse_map;
    transport_register(self->transport, memory, MIB);
    REQUIRE(swap_in(self, memory, 256 * KIB) == 0);
    ucx.ucp_mem_map = count_map;
    transport_register(self->transport, memory, MIB);
    leave(self);
    REQUIRE(registrations == 0);
}

TEST(memory_is_registered_once_for_all_messages_within_it) {
    run_nodes((struct member){.count = 2}, exchange_in_registered_memory);
}

TEST(any_loopback_address_will_do) {
    run_nodes((struct member){.count = 2, .ip = "::ffff:127.0.1.1"}, exchange_all_sizes);
    run_nodes((struct member){.count = 2, .ip = "::1"}, exchange_all_sizes);
}

static void *run_lane(void *argument) {
    exchange_all_sizes(argument);
    leave(argument);
    return NULL;
}

static void exchange_on_threads(struct member *self) {
    struct member lanes[LANES];
    pthread_t threads[LANES];
    for (int lane = 0; lane < LANES; lane++) {
        lanes[lane] = *self;
        lanes[lane].shared += lane;
        REQUIRE(pthread_create(&threads[lane], NULL, run_lane, &lanes[lane]) == 0);
    }
    for (int lane = 0; lane < LANES; lane++)
        pthread_join(threads[lane], NULL);
}

TEST(transports_on_different_threads_keep_apart) {
    run_nodes((struct member){.count = 2}, exchange_on_threads);
}

/* Node 1 sends to node 0, whose outcome is returned. */
static int pass_one(struct member *self, size_t sent, size_t expected, size_t *received) {
    char *data = calloc(self->node ? sent : expected, 1);
    struct transport_batch batch = {0};
    uint32_t culprit = 0;
    int status = 0;
    join(self);
    if (self->node == 1) {
        transport_send(self->transport, 0, 9, data, sent, &batch);
    } else {
        transport_receive(self->transport, 1, 9, data, expected, received, &batch);
        status = await(self, &batch, &culprit);
        REQUIRE(status == 0 || (culprit == 1 && batch.pending == 1));
    }
    meet(self);
    leave(self);
    free(data);
    return status;
}

static void pass_wrong_lengths(struct member *self) {
    int refusal = self->node ? 0 : GRADBUS_EPROTOCOL;
    for (size_t bytes = 16; bytes <= MIB; bytes *= 256) {
        size_t received = 0;
        REQUIRE(pass_one(self, bytes - 1, bytes, NULL) == refusal);
        REQUIRE(pass_one(self, bytes + 1, bytes, NULL) == refusal);
        REQUIRE(pass_one(self, bytes + 1, bytes, &received) == refusal);
        SUCCEED(pass_one(self, bytes - 1, bytes, &received));
        REQUIRE(self->node || received == bytes - 1);
    }
}

TEST(a_wrong_length_fails_unless_a_shorter_one_is_welcome) {
    run_nodes((struct member){.count = 2}, pass_wrong_lengths);
}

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

static int count_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    REQUIRE(directory);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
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

static void look_for_side_effects(struct member *self) {
    struct sigaction before[SIGSYS] = {0}, after;
    for (int number = 1; number < SIGSYS; number++)
        sigaction(number, NULL, &before[number]);
    REQUIRE(!dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD));
    join(self);
    exchange(self, MIB, 0, false);
    for (int number = 1; number < SIGSYS; number++)
        REQUIRE(sigaction(number, NULL, &after) == 0 &&
                after.sa_handler == before[number].sa_handler);
    FILE *maps = fopen("/proc/self/maps", "re");
    REQUIRE(maps);
    for (char line[1024]; fgets(line, sizeof line, maps);)
        REQUIRE_THAT(!strstr(line, "libcuda") && !strstr(line, "libuct_cma") &&
                         !strstr(line, "/SYSV") && !strstr(line, "ucx_shm"),
                     "%s", line);
    fclose(maps);
}

TEST(ucx_takes_no_signals_and_shares_no_memory) {
    run_nodes((struct member){.count = 2}, look_for_side_effects);
}

static void start_badly(struct member *self) {
    struct net_address own = address_of(self->ip), foreign = address_of("2001:db8::1");
    REQUIRE(transport_new(&options, &own, 2, 2, &self->transport) == GRADBUS_EINVAL);
    REQUIRE(transport_new(&options, &own, 0, 1025, &self->transport) == GRADBUS_ELIMIT);
    REQUIRE(transport_new(&options, &foreign, 0, 2, &self->transport) < 0);
    REQUIRE(strstr(error_text(), "2001:db8::1"));
    setenv("UCX_NET_DEVICES", "absent0", true);
    REQUIRE(transport_new(&options, &own, 0, 2, &self->transport) < 0);
    REQUIRE_THAT(strstr(error_text(), "absent0"), "%s", error_text());
    setenv("UCX_NET_DEVICES", "lo", true);
    SUCCEED(transport_new(&options, &own, 0, 2, &self->transport));
    REQUIRE(transport_connect(self->transport, 0, "", 1) == GRADBUS_EINVAL);
    REQUIRE(transport_connect(self->transport, 2, "", 1) == GRADBUS_EINVAL);
    REQUIRE(transport_connect(self->transport, 1, "", 0) == GRADBUS_EPROTOCOL);
    struct transport *second;
    options.is_trusted = false;
    setenv("GRADBUS_TRANSPORT", "ucx", true);
    REQUIRE(transport_new(&options, &own, 0, 2, &second) == GRADBUS_EINVAL);
    REQUIRE(strstr(error_text(), "needs --trusted-network"));
    setenv("GRADBUS_TRANSPORT", "udp", true);
    REQUIRE(transport_new(&options, &own, 0, 2, &second) == GRADBUS_EINVAL);
}

TEST(bad_settings_are_explained) {
    run_nodes((struct member){.count = 1}, start_badly);
}

static void connect_with_no_transport(struct member *self) {
    if (self->node == 0)
        setenv("UCX_TLS", "absent,self", true);
    publish(self);
    REQUIRE_THAT(connect_to(self, !self->node) == GRADBUS_ESYSTEM, "%s", error_text());
    REQUIRE_THAT(strstr(error_text(), self->node ? "UCX_TLS" : "'absent' is not available"), "%s",
                 error_text());
    meet(self);
}

TEST(a_lack_of_transports_is_no_loss_of_a_peer) {
    run_nodes((struct member){.count = 2}, connect_with_no_transport);
}

static void run_out_of_ports(struct member *self) {
    struct sockaddr_in taken = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t bytes = sizeof taken;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(bind(fd, (struct sockaddr *)&taken, bytes) == 0 && listen(fd, 1) == 0 &&
            getsockname(fd, (struct sockaddr *)&taken, &bytes) == 0);
    char range[16];
    snprintf(range, sizeof range, "%d-%d", ntohs(taken.sin_port) - 1, ntohs(taken.sin_port));
    setenv("UCX_TCP_PORT_RANGE", range, true);
    struct net_address own = address_of(self->ip);
    struct transport *second;
    /* Another program may have the range's other port. */
    int status = transport_new(&options, &own, 0, 2, &self->transport);
    if (status == 0)
        status = transport_new(&options, &own, 0, 2, &second);
    REQUIRE(status == GRADBUS_ELIMIT && strstr(error_text(), range));
}

TEST(a_full_port_range_is_an_error) {
    run_nodes((struct member){.count = 1}, run_out_of_ports);
}

static void disagree_on_trust(struct member *self) {
    options.is_trusted = self->node;
    publish(self);
    REQUIRE(connect_to(self, !self->node) == GRADBUS_EMISMATCH);
    REQUIRE(strstr(error_text(), "--trusted-network"));
}

TEST(nodes_that_disagree_on_trust_do_not_connect) {
    run_nodes((struct member){.count = 2}, disagree_on_trust);
}

static void call_with_another_key(struct member *self) {
    options.key.bytes[0] = (uint8_t)self->node;
    join(self);
    struct transport_batch batch = {0};
    uint32_t culprit;
    transport_send(self->transport, !self->node, 0, "secret", 6, &batch);
    if (self->node == 1)
        REQUIRE(await(self, &batch, &culprit) == GRADBUS_EPEER_LOST);
    meet(self);
    REQUIRE(batch.pending == 1);
}

TEST(a_node_with_another_key_gets_no_connection) {
    run_nodes((struct member){.count = 2}, call_with_another_key);
}

static int call_port_of(const struct member *self, uint32_t node) {
    struct connector_address address;
    memcpy(&address, self->shared->nodes[node].address, sizeof address);
    int fd = address_connect(&address.place);
    REQUIRE(fd >= 0 && poll(&(struct pollfd){fd, POLLOUT}, 1, -1) == 1);
    return fd;
}

/* Node 1's call comes behind strangers, most of which never finish a hello. */
static void connect_among_strangers(struct member *self) {
    enum { STRANGERS = 5 * CONNECTOR_MOST_STRANGERS };
    static const char junk[200] = {1};
    publish(self);
    int descriptors = count_descriptors();
    for (size_t index = 0; self->node == 1 && index < STRANGERS; index++)
        REQUIRE(write(call_port_of(self, 0), junk, index % 5 ? index % 5 - 1 : sizeof junk) >= 0);
    SUCCEED(connect_to(self, !self->node));
    exchange(self, MIB, 0, false);
    REQUIRE(self->node == 1 || count_descriptors() <= descriptors + 1 + CONNECTOR_MOST_STRANGERS);
}

TEST(strangers_keep_no_node_out_and_hold_few_descriptors) {
    run_nodes((struct member){.count = 2}, connect_among_strangers);
}

static int count_threads(void) {
    glob_t found;
    REQUIRE(glob("/proc/self/task/*", 0, NULL, &found) == 0);
    int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

static void use_unequal_threads(struct member *self) {
    options.network_threads = self->node ? 3 : MAX_NETWORK_THREADS;
    join(self);
    int threads = count_threads();
    exchange(self, MIB, 0, false);
    REQUIRE(count_threads() == threads);
    for (uint64_t tag = 1; tag < 8; tag++)
        exchange(self, MIB, tag, tag % 2);
    REQUIRE(count_threads() == threads + 2);
}

TEST(further_threads_start_when_needed_and_are_as_many_as_both_nodes_allow) {
    run_nodes((struct member){.count = 2}, use_unequal_threads);
}

#define WITH(set_up, test) \
    { #test " (" #set_up ")", test, set_up }

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH(seal, messages_of_any_size_reach_the_right_node),
        WITH(seal, any_loopback_address_will_do),
        WITH(seal, a_wrong_length_fails_unless_a_shorter_one_is_welcome),
        WITH(seal, a_node_that_left_is_missed_only_when_needed),
        WITH(seal, a_node_that_is_gone_before_the_connection_is_lost),
        WITH(seal, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(seal, leaving_needs_no_help_from_a_stopped_node),
        WITH(seal, bad_settings_are_explained),
        WITH(seal, a_full_port_range_is_an_error),
        WITH(seal, nodes_that_disagree_on_trust_do_not_connect),
        WITH(seal, a_node_with_another_key_gets_no_connection),
        WITH(seal, strangers_keep_no_node_out_and_hold_few_descriptors),
        WITH(seal, further_threads_start_when_needed_and_are_as_many_as_both_nodes_allow),
        WITH(seal_on_threads, messages_of_any_size_reach_the_right_node),
        WITH(seal_on_threads, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(seal_on_threads, a_node_may_leave_at_any_moment),
        WITH(trust, messages_of_any_size_reach_the_right_node),
        WITH(trust, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(trust, a_node_with_another_key_gets_no_connection),
        WITH(trust, strangers_keep_no_node_out_and_hold_few_descriptors),
        WITH(use_ucx, messages_of_any_size_reach_the_right_node),
        WITH(use_ucx, memory_is_registered_once_for_all_messages_within_it),
        WITH(use_ucx, any_loopback_address_will_do),
        WITH(use_ucx, transports_on_different_threads_keep_apart),
        WITH(use_ucx, a_wrong_length_fails_unless_a_shorter_one_is_welcome),
        WITH(use_ucx, a_node_that_left_is_missed_only_when_needed),
        WITH(use_ucx, a_node_that_is_gone_before_the_connection_is_lost),
        WITH(use_ucx, a_node_that_is_killed_at_any_moment_is_lost),
        WITH(use_ucx, a_node_may_leave_at_any_moment),
        WITH(use_ucx, leaving_needs_no_help_from_a_stopped_node),
        WITH(use_ucx, leaving_needs_no_free_descriptor),
        WITH(use_ucx, ucx_takes_no_signals_and_shares_no_memory),
        WITH(use_ucx, bad_settings_are_explained),
        WITH(use_ucx, a_lack_of_transports_is_no_loss_of_a_peer),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

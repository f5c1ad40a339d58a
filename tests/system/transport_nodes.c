#include "tests/system/transport_nodes.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { WATCHDOG_S = 120 };

struct cluster_options options;

int seal(UNUSED void **state) {
    options = (struct cluster_options){.key = {{1, 2, 3}}, .network_threads = 1};
    return unsetenv("GRADBUS_TRANSPORT");
}

int seal_on_threads(void **state) {
    seal(state);
    options.network_threads = 3;
    return 0;
}

int trust(void **state) {
    seal(state);
    options.is_trusted = true;
    return 0;
}

int use_ucx(void **state) {
    trust(state);
    return setenv("GRADBUS_TRANSPORT", "ucx", true);
}

struct net_address address_of(const char *ip) {
    struct net_address address = {0};
    REQUIRE(inet_pton(AF_INET6, ip, address.ip) == 1);
    return address;
}

void meet(struct member *self) {
    atomic_fetch_add(&self->shared->arrivals, 1);
    self->barriers++;
    while (atomic_load(&self->shared->arrivals) < self->barriers * self->count)
        if (!self->transport || !transport_progress(self->transport))
            usleep(100);
}

void publish(struct member *self) {
    struct net_address own = address_of(self->ip);
    SUCCEED(transport_new(&options, &own, self->node, self->count, &self->transport));
    size_t bytes;
    const void *address = transport_address(self->transport, &bytes);
    memcpy(self->shared->nodes[self->node].address, address, bytes);
    self->shared->nodes[self->node].bytes = bytes;
    self->shared->nodes[self->node].pid = getpid();
    meet(self);
}

int connect_to(struct member *self, uint32_t node) {
    return transport_connect(self->transport, node, self->shared->nodes[node].address,
                             self->shared->nodes[node].bytes);
}

void join(struct member *self) {
    publish(self);
    for (uint32_t node = 0; node < self->count; node++)
        if (node != self->node)
            SUCCEED(connect_to(self, node));
}

void leave(struct member *self) {
    transport_free(self->transport);
    self->transport = NULL;
}

int await(struct member *self, const struct transport_batch *batch, uint32_t *culprit) {
    for (;;) {
        int status = transport_failure(self->transport, culprit);
        if (status < 0 || !batch->pending)
            return status;
        if (!transport_progress(self->transport) && transport_arm(self->transport))
            poll(&(struct pollfd){.fd = transport_fd(self->transport), .events = POLLIN}, 1, -1);
    }
}

void finish(struct member *self, const struct transport_batch *batch) {
    uint32_t culprit;
    SUCCEED(await(self, batch, &culprit));
}

void run_nodes(struct member model, void (*run)(struct member *)) {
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

uint8_t byte_of(uint32_t from, uint32_t to, size_t index) {
    return (uint8_t)(index * 7 + index / 251 + from * 31 + to * 101);
}

void exchange(struct member *self, size_t bytes, uint64_t tag, bool is_early) {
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

int count_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    REQUIRE(directory);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* Starting a transport: its settings, whom it lets in, and what UCX may do to the process. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/transport/connector.h"
#include "tests/system/transport_nodes.h"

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

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH(seal, bad_settings_are_explained),
        WITH(seal, a_full_port_range_is_an_error),
        WITH(seal, nodes_that_disagree_on_trust_do_not_connect),
        WITH(seal, a_node_with_another_key_gets_no_connection),
        WITH(seal, strangers_keep_no_node_out_and_hold_few_descriptors),
        WITH(trust, a_node_with_another_key_gets_no_connection),
        WITH(trust, strangers_keep_no_node_out_and_hold_few_descriptors),
        WITH(use_ucx, ucx_takes_no_signals_and_shares_no_memory),
        WITH(use_ucx, bad_settings_are_explained),
        WITH(use_ucx, a_lack_of_transports_is_no_loss_of_a_peer),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

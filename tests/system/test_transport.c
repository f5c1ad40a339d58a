/* Messages between the nodes of a transport. */
#include <glob.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/transport/ucx.h"
#include "tests/system/transport_nodes.h"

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

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        WITH(seal, messages_of_any_size_reach_the_right_node),
        WITH(seal, any_loopback_address_will_do),
        WITH(seal, a_wrong_length_fails_unless_a_shorter_one_is_welcome),
        WITH(seal, further_threads_start_when_needed_and_are_as_many_as_both_nodes_allow),
        WITH(seal_on_threads, messages_of_any_size_reach_the_right_node),
        WITH(trust, messages_of_any_size_reach_the_right_node),
        WITH(use_ucx, messages_of_any_size_reach_the_right_node),
        WITH(use_ucx, memory_is_registered_once_for_all_messages_within_it),
        WITH(use_ucx, any_loopback_address_will_do),
        WITH(use_ucx, transports_on_different_threads_keep_apart),
        WITH(use_ucx, a_wrong_length_fails_unless_a_shorter_one_is_welcome),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}

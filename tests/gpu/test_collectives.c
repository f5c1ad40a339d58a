/* Every collective, type, operator, placement, kind of memory and way of ordering on GPUs, against
 * the reference that the CPU kernels are held to. */
#include "tests/gpu/gpu_checker.h"

enum { SMALL_BYTES = 3000 };
#define LARGE_BYTES (FIXTURE_STAGING_BYTES * 2 + 40000)

static void cross_types_and_operators(struct rank *self) {
    struct gpu_checker gpu = gpu_checker_open(self, (size_t)self->size * (SMALL_BYTES + 16));
    checker_run_every_kind(&gpu.checker, SMALL_BYTES);
    OK(gradbus_sync_channel(self->group, NULL));
}

/* Large enough for a slice on each GPU, and for every slot of staging to be used twice. */
static void cross_large_sizes(struct rank *self) {
    static const enum mix mixes[] = {ALL_DAEMON, ALL_DAEMON, ALL_ORDINARY, MIXED, MIXED};
    struct gpu_checker gpu = gpu_checker_open(self, LARGE_BYTES);
    uint64_t seed = 0;
    for (enum collective_kind kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        for (size_t mix = 0; mix < ARRAY_LENGTH(mixes); mix++) {
            struct test_case test_case = {kind, GRADBUS_I64, GRADBUS_SUM, .mix = mixes[mix],
                                          .seed = ++seed};
            test_case.is_in_place = seed % 2;
            bool is_sliced = kind == ALLREDUCE || kind == REDUCE || kind == BROADCAST;
            test_case.count = LARGE_BYTES / 8 / (is_sliced ? 1 : (size_t)self->size) - seed;
            checker_run(&gpu.checker, &test_case);
        }
    }
    OK(gradbus_sync_channel(self->group, NULL));
}

static void run_drawn_cases(struct rank *self) {
    enum { CELL_BYTES = 40000 };
    struct gpu_checker gpu = gpu_checker_open(self, (size_t)self->size * CELL_BYTES);
    struct checker host = checker_open(self->client, self->group, (size_t)self->size * CELL_BYTES);
    for (uint64_t seed = 0; seed < 150; seed++) {
        struct test_case test_case = test_case_draw(seed, CELL_BYTES);
        checker_run(random_mix(seed, 7) % 3 ? &gpu.checker : &host, &test_case);
    }
    OK(gradbus_sync_channel(self->group, NULL));
    checker_close(self->client, &host);
}

TEST(small_results_match_the_reference) {
    team_run(1, cross_types_and_operators);
    team_run(2, cross_types_and_operators);
    team_run(5, cross_types_and_operators);
}

TEST(large_results_match_the_reference) {
    team_run(2, cross_large_sizes);
    team_run(3, cross_large_sizes);
}

TEST(host_and_gpu_operations_share_a_channel) {
    team_run(3, run_drawn_cases);
}

TEST(ipc_handles_give_the_same_results) {
    fixture_need_worker("takes IPC handles");
    fixture_restart_daemon("--gpu-sharing=ipc");
    team_run(3, cross_large_sizes);
}

TEST(a_gpu_that_exports_no_descriptors_falls_back_to_ipc_handles) {
    fixture_need_worker("takes IPC handles");
    fixture_need_simulator("take virtual memory away");
    fixture_setenv("CUDASIM_VMM", "0");
    fixture_setenv("CUDASIM_PEERS", "oneway");
    fixture_restart_daemon(NULL);
    team_run(3, run_drawn_cases);
}

TEST(gpus_without_peer_access_give_the_same_results) {
    fixture_need_worker("serves GPUs that do not reach each other");
    fixture_need_simulator("take peer access away");
    fixture_setenv("CUDASIM_GPUS", "3");
    fixture_setenv("CUDASIM_PEERS", "none");
    fixture_restart_daemon(NULL);
    team_run(4, cross_large_sizes);
    fixture_setenv("CUDASIM_PEERS", "oneway");
    fixture_restart_daemon(NULL);
    team_run(3, cross_large_sizes);
    team_run(4, cross_types_and_operators);
}

TEST(streams_may_share_one_short_hardware_queue) {
    fixture_need_simulator("choose the hardware queues");
    fixture_setenv("CUDASIM_QUEUES", "1");
    fixture_setenv("CUDASIM_QUEUE_DEPTH", "4");
    fixture_restart_daemon(NULL);
    team_run(3, cross_large_sizes);
}

static void see_one_gpu_each(struct rank *self) {
    setenv("CUDA_VISIBLE_DEVICES", self->index % 2 ? "0" : "1", 1);
    run_drawn_cases(self);
}

TEST(ranks_may_number_the_gpus_differently) {
    fixture_need_worker("serves GPUs that do not reach each other");
    fixture_need_gpus(2);
    team_run(3, see_one_gpu_each);
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(small_results_match_the_reference),
        GPU_TEST(large_results_match_the_reference),
        GPU_TEST(host_and_gpu_operations_share_a_channel),
        GPU_TEST(ipc_handles_give_the_same_results),
        GPU_TEST(a_gpu_that_exports_no_descriptors_falls_back_to_ipc_handles),
        GPU_TEST(gpus_without_peer_access_give_the_same_results),
        GPU_TEST(streams_may_share_one_short_hardware_queue),
        GPU_TEST(ranks_may_number_the_gpus_differently),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

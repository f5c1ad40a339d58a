/* The choice of an engine, and what only the ranks' own kernels do. */
#include "tests/gpu/gpu_checker.h"

enum { FLOATS = 5000, LARGE_FLOATS = 100000, WAITING = 0, GO = 1 };

static void sum_and_wait(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    shared->counters[WAITING]++;
    AWAIT(shared->counters[GO]);
}

static void require_choice(int ranks, const char *expected) {
    team_start(ranks, sum_and_wait);
    AWAIT(shared->counters[WAITING] == ranks);
    char command[4096];
    snprintf(command, sizeof command, "%.*s/gradbus status --socket %s",
             (int)(strrchr(daemon_program(), '/') - daemon_program()), daemon_program(),
             daemon_socket(0));
    FILE *status = popen(command, "r"); // NOLINT(cert-env33-c)
    char text[8192] = "";
    REQUIRE(status && fread(text, 1, sizeof text - 1, status) && pclose(status) == 0);
    shared->counters[GO] = 1;
    team_finish();
    REQUIRE_THAT(strstr(text, expected), "no \"%s\" in:\n%s", expected, text);
}

TEST(the_status_shows_the_engine_and_its_reason) {
    fixture_need_simulator("choose the GPUs, MPS and peer access");
    fixture_setenv("GRADBUS_GPU_ENGINE", "");
    require_choice(2, "\"worker\", because no other engine has been tested on hardware");
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    require_choice(3, "\"ranks\", because GRADBUS_GPU_ENGINE asks for it");
    fixture_setenv("GRADBUS_GPU_ENGINE", "any");
    require_choice(2, "\"ranks\", because each rank has its own GPU");
    require_choice(3, "\"worker\", because ranks share a GPU without MPS");
    fixture_setenv("CUDASIM_MPS", "1");
    require_choice(3, "\"ranks\", because the ranks share GPUs under MPS");
    fixture_setenv("GRADBUS_ASSIST", "0");
    require_choice(2, "\"worker\", because a rank has GRADBUS_ASSIST=0");
    fixture_setenv("GRADBUS_ASSIST", "1");
    fixture_setenv("CUDASIM_PEERS", "oneway");
    fixture_need_nccl();
    require_choice(2, "\"nccl\", because the ranks cannot map each other's GPU memory");
}

static int refusal;
static const char *cause;

/* A second try gets the same answer, and the ranks are still in step. */
static void be_refused(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    for (int tries = 0; tries < 2; tries++)
        FAILS(vector_sum(self->group, &vector, &rank_gpu.on_stream), refusal, "%s", cause);
    require_working(self->group);
}

static void require_refusal(int ranks, int status, const char *text) {
    refusal = status;
    cause = text;
    team_run(ranks, be_refused);
}

TEST(an_engine_that_cannot_work_says_why) {
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    fixture_restart_daemon("--gpu-sharing=ipc");
    require_refusal(2, GRADBUS_EUNSUPPORTED, "shared by an IPC handle");
    fixture_need_simulator("take peer access away");
    fixture_restart_daemon(NULL);
    require_refusal(17, GRADBUS_EUNSUPPORTED, "cannot work, because a node has more than 16 ranks");
    fixture_setenv("CUDASIM_PEERS", "oneway");
    require_refusal(2, GRADBUS_EUNSUPPORTED, "rank 1: GPU 1 cannot map rank 0's memory");
}

TEST(peer_access_that_loses_data_is_found_before_first_use) {
    fixture_need_simulator("lose data between GPUs");
    fixture_setenv("CUDASIM_PEERS", "faulty");
    fixture_setenv("GRADBUS_GPU_ENGINE", "any");
    require_refusal(2, GRADBUS_EDEVICE,
                    "wrong between GPU-63756461-7369-6d00-0000-000000000002 (rank 1) and "
                    "GPU-63756461-7369-6d00-0000-000000000001 (rank 0)");
}

static void want_different_engines(struct rank *self) {
    setenv("GRADBUS_GPU_ENGINE", self->index ? "ranks" : "worker", 1);
    struct rank own = *self;
    OK(gradbus_connect(NULL, &own.client));
    gradbus_join_options options = join_options("other", self->index, self->size);
    OK(gradbus_join(own.client, &options, &own.group));
    struct rank_gpu rank_gpu = rank_gpu_take(&own);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    FAILS(vector_sum(own.group, &vector, NULL), GRADBUS_EMISMATCH,
          "asked for the GPU engine \"ranks\"");
    require_working(own.group);
    gradbus_disconnect(own.client);
    setenv("GRADBUS_GPU_ENGINE", "rank", 1);
    FAILS(gradbus_connect(NULL, &own.client), GRADBUS_EINVAL, "GRADBUS_GPU_ENGINE");
}

TEST(ranks_must_want_the_same_engine) {
    team_run(2, want_different_engines);
}

static void hold_two_ranks(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    gradbus_group *groups[2];
    gradbus_request *joins[2];
    for (int rank = 0; rank < 2; rank++) {
        gradbus_join_options options = join_options("two", rank, 2);
        OK(gradbus_join_start(self->client, &options, &groups[rank], &joins[rank]));
    }
    OK(gradbus_wait(joins[0]));
    OK(gradbus_wait(joins[1]));
    FAILS(vector_sum(groups[0], &vector, &rank_gpu.on_stream), GRADBUS_EUNSUPPORTED,
          "because one process has several ranks");
}

TEST(set_up_never_waits_for_a_rank_of_the_same_process) {
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    team_run(1, hold_two_ranks);
}

static void sum_with_the_worker_stopped(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vectors[] = {vector_new(&rank_gpu, FLOATS, true),
                               vector_new(&rank_gpu, LARGE_FLOATS, false)};
    OK(vector_round_trip(&rank_gpu, self->group, &vectors[0]));
    OK(gradbus_barrier(self->group, NULL));
    pid_t worker;
    REQUIRE(daemon_workers(&worker) == 1);
    kill(worker, SIGSTOP);
    for (size_t count = 0; count < 6; count++)
        OK(vector_round_trip(&rank_gpu, self->group, &vectors[count % 2]));
    OK(gradbus_barrier(self->group, NULL));
    kill(worker, SIGCONT);
}

TEST(the_ranks_need_no_worker_once_they_have_their_memory) {
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    team_run(3, sum_with_the_worker_stopped);
}

/* With the barriers, a block that is offered in one call is mapped by the end of the next. */
static void settle_offers(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    for (int count = 0; count < 3; count++) {
        OK(vector_round_trip(rank_gpu, rank_gpu->self->group, vector));
        OK(gradbus_barrier(rank_gpu->self->group, NULL));
    }
}

static void reuse_block_numbers(struct rank *self) {
    setenv("CUDASIM_CALLS", self->index ? "" : fixture_path("calls"), 1);
    struct rank_gpu rank_gpu = rank_gpu_take_on(self, 0);
    struct vector small = vector_new(&rank_gpu, FLOATS, true);
    OK(vector_round_trip(&rank_gpu, self->group, &small));
    size_t mapped = fixture_count_calls("cuMemMap") - fixture_count_calls("cuMemUnmap");
    for (size_t turn = 0; turn < 3; turn++) {
        /* Each size takes a block of its own, which the next allocation drops. */
        struct vector vector = vector_new(&rank_gpu, LARGE_FLOATS, true);
        vector.device = (float *)device_new(&rank_gpu, (10 + 30 * turn) * MIB, false) + 1000;
        settle_offers(&rank_gpu, &vector);
        if (self->index == 0)
            REQUIRE(fixture_count_calls("cuMemMap") - fixture_count_calls("cuMemUnmap") ==
                    mapped + 2);
        OK(gradbus_free(self->client, vector.device - 1000));
        settle_offers(&rank_gpu, &small);
        REQUIRE(self->index ||
                fixture_count_calls("cuMemMap") - fixture_count_calls("cuMemUnmap") == mapped);
    }
}

TEST(a_peers_block_is_mapped_while_it_is_in_use_and_no_longer) {
    fixture_need_simulator("list the driver's calls");
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    team_run(2, reuse_block_numbers);
}

/* A cell is large enough for several blocks and rounds, and for the buffers to be read in place. */
static void cross_large_cells(struct rank *self) {
    enum { CELL_BYTES = 70000 };
    static const enum mix mixes[] = {ALL_DAEMON, ALL_DAEMON, ALL_ORDINARY, MIXED, MIXED};
    struct gpu_checker gpu = gpu_checker_open(self, (size_t)self->size * CELL_BYTES);
    struct vector vector = vector_new(&gpu.rank_gpu, LARGE_FLOATS, false);
    settle_offers(&gpu.rank_gpu, &vector);
    uint64_t seed = 0;
    for (enum collective_kind kind = 0; kind < COLLECTIVE_KINDS; kind++) {
        for (size_t mix = 0; mix < ARRAY_LENGTH(mixes); mix++) {
            struct test_case test_case = {kind, GRADBUS_F32, GRADBUS_AVG, .mix = mixes[mix],
                                          .seed = ++seed};
            test_case.is_in_place = seed % 2;
            test_case.count = CELL_BYTES / sizeof(float) - seed;
            checker_run(&gpu.checker, &test_case);
        }
    }
    OK(gradbus_sync_channel(self->group, NULL));
}

TEST(buffers_that_are_read_in_place_give_the_reference) {
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    team_run(2, cross_large_cells);
    team_run(3, cross_large_cells);
}

static void report_different_sizes(struct rank *self) {
    setenv("CUDASIM_MULTIPROCESSORS", self->index ? "132" : "12", 1);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, LARGE_FLOATS, false);
    settle_offers(&rank_gpu, &vector);
}

TEST(ranks_on_unequal_gpus_cut_a_call_alike) {
    fixture_need_simulator("choose a GPU's size");
    fixture_setenv("GRADBUS_GPU_ENGINE", "ranks");
    team_run(3, report_different_sizes);
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(the_status_shows_the_engine_and_its_reason),
        GPU_TEST(an_engine_that_cannot_work_says_why),
        GPU_TEST(peer_access_that_loses_data_is_found_before_first_use),
        GPU_TEST(ranks_must_want_the_same_engine),
        GPU_TEST(set_up_never_waits_for_a_rank_of_the_same_process),
        GPU_TEST(the_ranks_need_no_worker_once_they_have_their_memory),
        GPU_TEST(a_peers_block_is_mapped_while_it_is_in_use_and_no_longer),
        GPU_TEST(buffers_that_are_read_in_place_give_the_reference),
        GPU_TEST(ranks_on_unequal_gpus_cut_a_call_alike),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

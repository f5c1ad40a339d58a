/* NCCL inside the ranks: when it is chosen, what it leaves to the worker, and how it fails. */
#include "libclient/core/channel.h"
#include "tests/gpu/gpu_checker.h"

enum { FLOATS = 5000, WAITING = 0, GO = 1, DONE = 2 };

static uint64_t group_flags;
static int expected_status;
static const char *expected_text;

static void start_nodes(int count, const char *engine) {
    fixture_setenv("GRADBUS_GPU_ENGINE", engine);
    fixture_start_nodes(count);
}

static void expect(int status, const char *text) {
    expected_status = status;
    expected_text = text;
}

#define FAILS_AS_EXPECTED(call) FAILS(call, expected_status, "%s", expected_text)

static struct vector warm_vector(const struct rank_gpu *rank_gpu) {
    struct vector vector = vector_new(rank_gpu, FLOATS, true);
    OK(vector_round_trip(rank_gpu, rank_gpu->self->group, &vector));
    return vector;
}

/* In a child of a group with the flags, which it inherits. */
static gradbus_group *split_from_flagged(struct rank *self) {
    gradbus_join_options options = join_options("flagged", self->index, self->size);
    options.flags |= group_flags;
    gradbus_group *parent;
    gradbus_group *child;
    OK(gradbus_join(self->client, &options, &parent));
    OK(gradbus_split(parent, 0, 0, &child, NULL));
    return child;
}

static enum gpu_engine expected_engine;
static enum gpu_engine_reason expected_reason;
static const char *last_ranks_variable;

static void require_choice_in(const gradbus_group *group) {
    const struct group_page_layout *page = group->group_page.shared;
    REQUIRE_THAT(page->gpu_engine == expected_engine && page->gpu_engine_reason == expected_reason,
                 "the engine is %d, for reason %d", page->gpu_engine, page->gpu_engine_reason);
}

static void sum_and_check_choice(struct rank *self) {
    if (last_ranks_variable && self->index == self->size - 1)
        putenv((char *)last_ranks_variable);
    self->group = split_from_flagged(self);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    warm_vector(&rank_gpu);
    require_choice_in(self->group);
}

static void require_choice(const char *placement, const char *variable, enum gpu_engine engine,
                           enum gpu_engine_reason reason) {
    last_ranks_variable = variable;
    expected_engine = engine;
    expected_reason = reason;
    team_run(nodes_place(placement), sum_and_check_choice);
}

TEST(all_nodes_make_the_same_choice) {
    fixture_need_simulator("choose the GPUs, MPS and peer access");
    fixture_setenv("CUDASIM_GPUS", "3");
    fixture_setenv("CUDASIM_PEERS", "none");
    start_nodes(2, "any");
    require_choice("001", NULL, GPU_ENGINE_NCCL, ENGINE_REASON_NODES);
    require_choice("00", NULL, GPU_ENGINE_NCCL, ENGINE_REASON_NO_PEER_ACCESS);
    require_choice("0011", NULL, GPU_ENGINE_WORKER, ENGINE_REASON_SHARED_GPU);
    require_choice("01", "CUDASIM_MPS=1", GPU_ENGINE_WORKER, ENGINE_REASON_NODES_WITH_MPS);
    require_choice("01", "CUDASIM_FAIL=ncclGetVersion", GPU_ENGINE_WORKER, ENGINE_REASON_NO_NCCL);
    group_flags = GRADBUS_JOIN_REPRODUCIBLE;
    require_choice("01", NULL, GPU_ENGINE_WORKER, ENGINE_REASON_REPRODUCIBLE);
    require_choice("00", NULL, GPU_ENGINE_WORKER, ENGINE_REASON_NO_PEER_ACCESS);
    group_flags = 0;
}

/* The first process has ranks 0 and 1, and calls for one after the other. */
static void hold_two_ranks_on_one_node(struct rank *self) {
    int count = self->index ? 1 : 2;
    gradbus_group *groups[2];
    gradbus_request *requests[2];
    struct vector vectors[2];
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    for (int index = 0; index < count; index++) {
        struct rank own = {2 * self->index + index, 3, self->client};
        gradbus_join_options options = join_options("three", own.index, own.size);
        OK(gradbus_join_start(self->client, &options, &groups[index], &requests[index]));
        vectors[index] = vector_new(&(struct rank_gpu){&own, rank_gpu.ordinal}, FLOATS, false);
        vector_upload(&vectors[index], NULL);
    }
    for (int index = 0; index < count; index++)
        OK(gradbus_wait(requests[index]));
    for (int index = 0; index < count; index++)
        OK(vector_sum(groups[index], &vectors[index],
                      &(gradbus_call){.request = &requests[index]}));
    for (int index = 0; index < count; index++) {
        OK(gradbus_wait(requests[index]));
        vector_download(&vectors[index], rank_gpu.stream);
        vector_check(&vectors[index], rank_gpu.stream, 3);
        require_choice_in(groups[index]);
    }
}

TEST(two_ranks_in_a_process_give_every_node_the_worker) {
    start_nodes(2, "any");
    expected_engine = GPU_ENGINE_WORKER;
    expected_reason = ENGINE_REASON_ONE_PROCESS;
    team_run(nodes_place("01"), hold_two_ranks_on_one_node);
}

static void be_refused(struct rank *self) {
    gradbus_group *group = split_from_flagged(self);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    FAILS_AS_EXPECTED(vector_sum(group, &vector, &rank_gpu.on_stream));
    require_working(group);
}

static void require_refusal(const char *placement, int status, const char *text) {
    expect(status, text);
    team_run(nodes_place(placement), be_refused);
}

TEST(where_it_cannot_work_it_says_why_and_the_group_goes_on) {
    start_nodes(2, "nccl");
    group_flags = GRADBUS_JOIN_REPRODUCIBLE;
    require_refusal("01", GRADBUS_EUNSUPPORTED, "because the group is reproducible");
    group_flags = 0;
    fixture_setenv("NCCL_COMM_BLOCKING", "0");
    require_refusal("01", GRADBUS_EUNSUPPORTED, "NCCL_COMM_BLOCKING overrides a setting");
    unsetenv("NCCL_COMM_BLOCKING");
    fixture_need_simulator("make NCCL fail");
    fixture_setenv("CUDASIM_SKIP", "ncclAllReduce");
    require_refusal("01", GRADBUS_EDEVICE, "rank 0: NCCL got a known sum wrong on GPU-");
    fixture_setenv("NCCLSIM_VERSION", "22707");
    require_refusal("01", GRADBUS_EUNSUPPORTED, "is 2.27.7, and the nccl engine needs 2.28");
    fixture_setenv("CUDASIM_FAIL", "ncclGetVersion");
    require_refusal("01", GRADBUS_EUNSUPPORTED, "does not give an NCCL version");
    fixture_setenv("NCCL_HOSTID", "one");
    require_refusal("000", GRADBUS_EUNSUPPORTED, "ranks share a GPU, which NCCL refuses");
}

static void run_drawn_cases(struct rank *self) {
    enum { CELL_BYTES = 90000 };
    struct gpu_checker gpu = gpu_checker_open(self, (size_t)self->size * CELL_BYTES);
    gpu.checker.nodes = nodes_in_order();
    for (uint64_t seed = 0; seed < 60; seed++) {
        struct test_case test_case = test_case_draw(seed, CELL_BYTES);
        checker_run(&gpu.checker, &test_case);
    }
    OK(gradbus_sync_channel(self->group, NULL));
}

/* Small integers and their quarters are exact in every type, whatever the order. */
static void reduce_floats(struct rank *self) {
    static const gradbus_op ops[] = {GRADBUS_SUM, GRADBUS_PROD, GRADBUS_AVG};
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    char *device = device_new(&rank_gpu, sizeof(double), true);
    uint64_t *host = pinned_new(sizeof *host);
    /* 1, 2, 3 and 4; then their sum, product and mean. */
    static const uint64_t values[][7] = {
        [GRADBUS_F16] = {0x3c00, 0x4000, 0x4200, 0x4400, 0x4900, 0x4e00, 0x4100},
        [GRADBUS_BF16] = {0x3f80, 0x4000, 0x4040, 0x4080, 0x4120, 0x41c0, 0x4020},
        [GRADBUS_F32] = {0x3f80, 0x4000, 0x4040, 0x4080, 0x4120, 0x41c0, 0x4020},
        [GRADBUS_F64] = {0x3ff0, 0x4000, 0x4008, 0x4010, 0x4024, 0x4038, 0x4004}};
    for (gradbus_dtype dtype = 0; dtype <= GRADBUS_F64; dtype++) {
        size_t shift = 8 * reference_size(dtype) - 16;
        for (size_t op = 0; op < ARRAY_LENGTH(ops); op++) {
            *host = values[dtype][self->index] << shift;
            copy_async(device, host, sizeof *host, CU_STREAM_PER_THREAD);
            OK(gradbus_allreduce(
                self->group, device, device, 1, dtype, ops[op],
                &(gradbus_call){.flags = GRADBUS_CALL_STREAM, .stream = CU_STREAM_PER_THREAD}));
            copy_async(host, device, sizeof *host, CU_STREAM_PER_THREAD);
            CU(cuStreamSynchronize(CU_STREAM_PER_THREAD));
            REQUIRE(*host == values[dtype][4 + op] << shift);
        }
    }
    OK(gradbus_sync_channel(self->group, NULL));
}

/* A cell is larger than a rank's share of the scratch, and only rank 0 is in place. */
static void swap_large_cells(struct rank *self) {
    enum { CELL = (1 << 20) + 1000, WORDS = 2 * CELL };
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    uint64_t *host = pinned_new(sizeof(uint64_t[WORDS]));
    char *send = device_new(&rank_gpu, sizeof(uint64_t[WORDS]), true);
    char *recv = self->index ? device_new(&rank_gpu, sizeof(uint64_t[WORDS]), true) : send;
    uint64_t rank = (uint64_t)self->index;
    for (uint64_t index = 0; index < WORDS; index++)
        host[index] = rank * WORDS + index;
    copy_async(send, host, sizeof(uint64_t[WORDS]), rank_gpu.stream);
    OK(gradbus_alltoall(self->group, send, recv, CELL, GRADBUS_U64, &rank_gpu.on_stream));
    copy_async(host, recv, sizeof(uint64_t[WORDS]), rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
    for (uint64_t index = 0; index < WORDS; index++)
        REQUIRE(host[index] == index / CELL * WORDS + rank * CELL + index % CELL);
}

TEST(results_across_nodes_match_the_reference) {
    start_nodes(2, "nccl");
    team_run(nodes_place("010"), run_drawn_cases);
    team_run(nodes_place("0011"), reduce_floats);
    team_run(nodes_place("01"), swap_large_cells);
}

static void disagree(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct vector shorter = vector;
    shorter.count -= (size_t)self->index;
    FAILS(vector_sum(self->group, &shorter, NULL), GRADBUS_EMISMATCH, "4999 elements");
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    /* Rank 0's kernel for this call is queued, and rank 1's is not. It must not meet the next. */
    gradbus_request *request = NULL;
    gradbus_call call = {.request = self->index ? NULL : &request};
    int status = vector_sum(self->group, &shorter, &call);
    int next = vector_sum(self->group, &vector, NULL);
    REQUIRE(next == GRADBUS_EMISMATCH);
    FAILS(request ? gradbus_wait(request) : status, GRADBUS_EMISMATCH, "4999 elements");
}

TEST(a_mismatch_fails_the_group_unless_all_callers_block) {
    start_nodes(2, "nccl");
    team_run(nodes_place("00"), disagree);
    team_run(nodes_place("01"), disagree);
}

static bool last_rank_calls;

static void go_on_without_the_last_rank(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct gate gate = gate_new();
    if (self->index == 2) {
        gate_close(&gate, rank_gpu.stream);
        if (last_rank_calls)
            OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        shared->counters[WAITING]++;
        AWAIT(shared->counters[DONE] == 2);
        gate_open(&gate);
        return;
    }
    AWAIT(shared->counters[WAITING]);
    rank_gpu.on_stream.timeout_ms = expected_status == GRADBUS_ETIMEOUT ? 1000 : 0;
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    vector.output[0] = -1;
    vector_download(&vector, rank_gpu.stream);
    shared->counters[WAITING]++;
    gradbus_keep_streams_held(1);
    AWAIT(gradbus_channel_status(self->group, 0) < 0);
    gradbus_keep_streams_held(0);
    REQUIRE(vector.output[0] == -1);
    FAILS_AS_EXPECTED(gradbus_sync_channel(self->group, NULL));
    CU(cuStreamSynchronize(rank_gpu.stream));
    if (expected_status == GRADBUS_EPEER_LOST) {
        gradbus_group *survivors;
        OK(gradbus_shrink(self->group, &survivors, NULL));
        gradbus_leave(self->group);
        OK(vector_round_trip(&rank_gpu, survivors, &vector));
    }
    shared->counters[DONE]++;
}

static void start_without_the_last_rank(bool calls, int status, const char *text) {
    last_rank_calls = calls;
    expect(status, text);
    team_start(nodes_place("012"), go_on_without_the_last_rank);
    AWAIT(shared->counters[WAITING] == 3);
}

/* A rank that has called lets the others into NCCL, where the first abort gives the rest junk. */
TEST(a_dead_or_late_rank_and_a_dead_node_are_named) {
    fixture_setenv("NCCLSIM_REPORT_DEATH", "1");
    start_nodes(3, "nccl");
    for (int calls = 0; calls < 2; calls++) {
        start_without_the_last_rank(calls, GRADBUS_EPEER_LOST, "rank 2 (pid");
        team_signal(2, SIGKILL);
        team_finish();
        start_without_the_last_rank(calls, GRADBUS_ETIMEOUT,
                                    calls ? "on node n2) to finish" : "on node n2) to call it");
        team_finish();
    }
    start_without_the_last_rank(true, GRADBUS_EPEER_LOST, "node n2");
    nodes_signal(2, SIGKILL);
    team_finish();
}

static void abort_before_the_other_node_knows(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct gate gate = gate_new();
    if (self->index == 0)
        gate_close(&gate, rank_gpu.stream);
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    const struct signal_slot *slots = self->group->channels[0]->streams.signals->slots[0];
    AWAIT(signal_has_reached(&slots[1].agreed, slots[0].ready + 1));
    shared->counters[WAITING]++;
    AWAIT(shared->counters[GO]);
    if (self->index == 0) {
        OK(gradbus_abort(self->group, "for the test"));
        gate_open(&gate);
        /* Which ends only after the abort. */
        AWAIT(atomic_load(&slots[0].aborts));
        shared->counters[DONE]++;
    } else {
        /* The junk has ended NCCL's kernel once the gate after it reads the clock. */
        AWAIT(shared->counters[DONE]);
        uint32_t clock = slots[0].gpu_clock;
        AWAIT(slots[0].gpu_clock != clock || slots[1].passed);
        REQUIRE(!slots[1].passed);
        shared->counters[DONE]++;
    }
    FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EABORTED, "for the test");
}

TEST(no_junk_from_an_abort_passes_for_a_result_on_another_node) {
    start_nodes(2, "nccl");
    team_start(nodes_place("01"), abort_before_the_other_node_knows);
    AWAIT(shared->counters[WAITING] == 2);
    nodes_signal(1, SIGSTOP);
    shared->counters[GO] = 1;
    AWAIT(shared->counters[DONE] == 2);
    nodes_signal(1, SIGCONT);
    team_finish();
}

static void sum_while_a_daemon_is_stopped(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    const struct signal_slot *slot = self->group->channels[0]->streams.signals->slots[0];
    struct gate gate = gate_new();
    vector_upload(&vector, rank_gpu.stream);
    gate_close(&gate, rank_gpu.stream);
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    vector_download(&vector, rank_gpu.stream);
    AWAIT(signal_has_reached(&slot[1].agreed, slot[0].ready + 1));
    shared->counters[WAITING]++;
    AWAIT(shared->counters[GO]);
    uint32_t clock = slot->gpu_clock;
    gate_open(&gate);
    AWAIT(slot->gpu_clock != clock && !slot->lease_end);
    REQUIRE(!slot[1].passed);
    shared->counters[DONE]++;
    OK(gradbus_sync_channel(self->group, NULL));
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(a_call_waits_while_a_daemon_is_stopped_for_longer_than_the_lease) {
    enum { LONGER_THAN_THE_LEASE_S = 4 };
    start_nodes(2, "nccl");
    team_start(nodes_place("01"), sum_while_a_daemon_is_stopped);
    AWAIT(shared->counters[WAITING] == 2);
    nodes_signal(1, SIGSTOP);
    sleep(LONGER_THAN_THE_LEASE_S);
    shared->counters[GO] = 1;
    AWAIT(shared->counters[DONE] == 2);
    nodes_signal(1, SIGCONT);
    team_finish();
}

static void leave_at_once(struct rank *self) {
    /* The others finish long after rank 0. */
    setenv("CUDASIM_DELAY_US", self->index ? "30000" : "0", 1);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    /* Real NCCL takes seconds for each group. */
    vector_sum_and_leave(&rank_gpu, &vector, fixture_is_simulated() ? 6 : 2);
}

TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there) {
    start_nodes(3, "nccl");
    team_run(nodes_place("0112"), leave_at_once);
}

static void sum_until_it_fails(struct rank *self) {
    if (self->index == 1)
        putenv((char *)last_ranks_variable);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    int status;
    while ((status = vector_round_trip(&rank_gpu, self->group, &vector)) == 0) {
    }
    FAILS_AS_EXPECTED(status);
    gradbus_group *group;
    OK(gradbus_shrink(self->group, &group, NULL));
    OK(vector_round_trip(&rank_gpu, group, &vector));
}

TEST(an_error_from_nccl_fails_the_group_and_the_next_one_works) {
    static const char *const faults[] = {
        "CUDASIM_FAIL=ncclCommInitRankConfig", "CUDASIM_FAIL=ncclCommSplit",
        "CUDASIM_FAIL=ncclAllReduce:3", "CUDASIM_FAIL=ncclCommGetAsyncError:300:3"};
    fixture_need_simulator("make NCCL fail");
    start_nodes(2, "nccl");
    expect(GRADBUS_EDEVICE, "(NCCL_DEBUG=WARN tells more)");
    for (size_t index = 0; index < ARRAY_LENGTH(faults); index++) {
        last_ranks_variable = faults[index];
        team_run(nodes_place("01"), sum_until_it_fails);
    }
}

/* Rank 1 leaves the known sum out, so rank 0 waits inside NCCL. */
static void wait_in_the_set_up(struct rank *self) {
    if (self->index == 1)
        setenv("CUDASIM_SKIP", "ncclAllReduce", 1);
    else
        setenv("CUDASIM_CALLS", fixture_path("calls"), 1);
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    FAILS(vector_sum(self->group, &vector, &rank_gpu.on_stream), GRADBUS_EPEER_LOST, "rank 1 (pid");
}

TEST(a_death_ends_the_set_up) {
    fixture_need_simulator("keep a rank out of the known sum");
    start_nodes(2, "nccl");
    team_start(nodes_place("01"), wait_in_the_set_up);
    AWAIT(fixture_count_calls("ncclAllReduce"));
    team_signal(1, SIGKILL);
    team_finish();
}

static void replay(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    CUgraphExec graphs[2];
    for (size_t index = 0; index < 2; index++) {
        CUgraph graph;
        CU(cuStreamBeginCapture(rank_gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        vector_upload(&vector, rank_gpu.stream);
        OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        FAILS(gradbus_allreduce(self->group, vector.device, vector.device, 1, GRADBUS_F32,
                                GRADBUS_MAX, &rank_gpu.on_stream),
              GRADBUS_EUNSUPPORTED, "leaves a minimum or maximum of floats to the worker");
        vector_download(&vector, rank_gpu.stream);
        CU(cuStreamEndCapture(rank_gpu.stream, &graph));
        CU(cuGraphInstantiateWithFlags(&graphs[index], graph, 0));
        CU(cuGraphDestroy(graph));
    }
    for (size_t turn = 0; turn < 80; turn++) {
        CU(cuGraphLaunch(graphs[turn % 2], rank_gpu.stream));
        vector_check(&vector, rank_gpu.stream, self->size);
    }
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    vector.output[0] = -1;
    CU(cuGraphLaunch(graphs[self->index == 2], rank_gpu.stream));
    gradbus_keep_streams_held(1);
    AWAIT(gradbus_channel_status(self->group, 0) < 0);
    gradbus_keep_streams_held(0);
    REQUIRE(vector.output[0] == -1);
    FAILS(gradbus_channel_status(self->group, 0), GRADBUS_EMISMATCH,
          "on node n1) replayed another CUDA graph than rank 0");
    CU(cuStreamSynchronize(rank_gpu.stream));
}

TEST(graphs_are_replayed_and_matched_across_nodes) {
    start_nodes(2, "nccl");
    team_run(nodes_place("001"), replay);
}

int main(int argc, char **argv) {
    setenv("GRADBUS_GPU_ENGINE", "nccl", 1);
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_NODES_TEST(all_nodes_make_the_same_choice),
        GPU_NODES_TEST(two_ranks_in_a_process_give_every_node_the_worker),
        GPU_NODES_TEST(where_it_cannot_work_it_says_why_and_the_group_goes_on),
        GPU_NODES_TEST(results_across_nodes_match_the_reference),
        GPU_NODES_TEST(a_mismatch_fails_the_group_unless_all_callers_block),
        GPU_NODES_TEST(a_dead_or_late_rank_and_a_dead_node_are_named),
        GPU_NODES_TEST(no_junk_from_an_abort_passes_for_a_result_on_another_node),
        GPU_NODES_TEST(a_call_waits_while_a_daemon_is_stopped_for_longer_than_the_lease),
        GPU_NODES_TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there),
        GPU_NODES_TEST(an_error_from_nccl_fails_the_group_and_the_next_one_works),
        GPU_NODES_TEST(a_death_ends_the_set_up),
        GPU_NODES_TEST(graphs_are_replayed_and_matched_across_nodes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

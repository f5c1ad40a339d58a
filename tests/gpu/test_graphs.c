/* Collectives that are captured in CUDA graphs and replayed. */
#include "shm/signals.h"
#include "tests/gpu/fixture.h"

enum { FLOATS = 500, LARGE_FLOATS = 40000, WAITING = 0, GO = 1 };

static void begin_capture(CUstream stream) {
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static CUgraphExec end_capture(CUstream stream) {
    CUgraph graph;
    CUgraphExec executable;
    CU(cuStreamEndCapture(stream, &graph));
    CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
    CU(cuGraphDestroy(graph));
    return executable;
}

static CUgraphExec capture_round_trip(const struct rank_gpu *rank_gpu,
                                      const struct vector *vector) {
    begin_capture(rank_gpu->stream);
    vector_upload(vector, rank_gpu->stream);
    OK(vector_sum(rank_gpu->self->group, vector, &rank_gpu->on_stream));
    vector_download(vector, rank_gpu->stream);
    return end_capture(rank_gpu->stream);
}

static void replay_and_check(const struct rank_gpu *rank_gpu, CUgraphExec graph,
                             const struct vector *vector) {
    CU(cuGraphLaunch(graph, rank_gpu->stream));
    vector_check(vector, rank_gpu->stream, rank_gpu->self->size);
    OK(gradbus_sync_channel(rank_gpu->self->group, NULL));
}

/* The first capture is the channel's first use of a GPU. */
static void mix_replays_and_calls(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    const struct vector vectors[] = {vector_new(&rank_gpu, FLOATS, self->index % 2),
                                     vector_new(&rank_gpu, LARGE_FLOATS, true),
                                     vector_new(&rank_gpu, LARGE_FLOATS, false)};
    CUgraphExec graphs[ARRAY_LENGTH(vectors)];
    for (size_t index = 0; index < ARRAY_LENGTH(vectors); index++) {
        graphs[index] = capture_round_trip(&rank_gpu, &vectors[index]);
        REQUIRE(vectors[index].output[1] == 0);
        for (int count = 0; count < 3; count++)
            OK(vector_round_trip(&rank_gpu, self->group, &vectors[2]));
    }
    for (size_t turn = 0; turn < 12; turn++) {
        replay_and_check(&rank_gpu, graphs[turn % 3], &vectors[turn % 3]);
        if (turn % 2)
            OK(vector_round_trip(&rank_gpu, self->group, &vectors[turn % 3]));
    }
}

TEST(replays_and_calls_take_turns) {
    team_run(1, mix_replays_and_calls);
    team_run(3, mix_replays_and_calls);
}

/* Each call triples the word, so one that is lost or repeated shows. That takes weights of 1 and 2,
 * or three ranks where weights cannot be captured. */
static void replay_past_the_slots(struct rank *self) {
    enum { CALLS = 5, REPLAYS = 2 * SIGNAL_SLOTS / CALLS + 10 };
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    uint64_t *host = pinned_new(sizeof *host);
    char *word = device_new(&rank_gpu, sizeof *host, true);
    const uint64_t weight = (uint64_t)self->index + 1;
    gradbus_call call = rank_gpu.on_stream;
    call.weight = fixture_uses_nccl_engine() ? NULL : &weight;
    begin_capture(rank_gpu.stream);
    for (int count = 0; count < CALLS; count++)
        OK(gradbus_allreduce(self->group, word, word, 1, GRADBUS_U64, GRADBUS_SUM, &call));
    CUgraphExec graph = end_capture(rank_gpu.stream);
    uint64_t expected = *host = 1;
    copy_async(word, host, sizeof *host, rank_gpu.stream);
    for (int count = 0; count < REPLAYS; count++)
        CU(cuGraphLaunch(graph, rank_gpu.stream));
    copy_async(host, word, sizeof *host, rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
    OK(gradbus_sync_channel(self->group, NULL));
    for (int count = 0; count < CALLS * REPLAYS; count++)
        expected *= 3;
    REQUIRE(*host == expected);
}

TEST(more_replays_than_slots_each_run_once) {
    fixture_setenv("CUDASIM_DELAY_US", "0");
    team_run(fixture_uses_nccl_engine() ? 3 : 2, replay_past_the_slots);
}

static void capture_on_branches(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    const struct vector vectors[] = {vector_new(&rank_gpu, LARGE_FLOATS, true),
                                     vector_new(&rank_gpu, LARGE_FLOATS, true)};
    CUstream branch = stream_new();
    CUevent event;
    gradbus_batch *batch;
    CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    OK(gradbus_batch_new(&batch));
    begin_capture(rank_gpu.stream);
    CU(cuEventRecord(event, rank_gpu.stream));
    CU(cuStreamWaitEvent(branch, event, 0));
    for (uint32_t index = 0; index < 2; index++) {
        gradbus_call call = rank_gpu.on_stream;
        call.stream = index ? branch : rank_gpu.stream;
        vector_upload(&vectors[index], call.stream);
        call.batch = batch;
        OK(vector_sum(self->group, &vectors[index], &call));
        call.channel = 1;
        OK(gradbus_barrier(self->group, &call));
    }
    OK(gradbus_batch_run(batch));
    vector_download(&vectors[0], rank_gpu.stream);
    vector_download(&vectors[1], branch);
    CU(cuEventRecord(event, branch));
    CU(cuStreamWaitEvent(rank_gpu.stream, event, 0));
    CUgraphExec graph = end_capture(rank_gpu.stream);
    for (int count = 0; count < 5; count++) {
        replay_and_check(&rank_gpu, graph, &vectors[0]);
        vector_check(&vectors[1], rank_gpu.stream, self->size);
    }
    gradbus_batch_free(batch);
}

TEST(a_batch_on_two_branches_keeps_each_channels_order) {
    team_run(2, capture_on_branches);
}

static void capture_wrongly(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    struct vector shorter = vector;
    shorter.count -= (size_t)self->index;
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    begin_capture(rank_gpu.stream);
    FAILS(vector_sum(self->group, &shorter, &rank_gpu.on_stream), GRADBUS_EMISMATCH, "elements");
    gradbus_request *request;
    gradbus_call call = rank_gpu.on_stream;
    call.request = &request;
    FAILS(vector_sum(self->group, &vector, &call), GRADBUS_EUNSUPPORTED, "gives no request");
    FAILS(gradbus_sync_compute(self->group, &rank_gpu.on_stream), GRADBUS_EUNSUPPORTED, "captured");
    if (self->index == 1)
        end_capture(rank_gpu.stream);
    FAILS(vector_sum(self->group, &vector, self->index ? NULL : &rank_gpu.on_stream),
          GRADBUS_EMISMATCH, "captured it in a CUDA graph");
    if (self->index == 0)
        end_capture(rank_gpu.stream);
    replay_and_check(&rank_gpu, capture_round_trip(&rank_gpu, &vector), &vector);
}

TEST(a_wrong_capture_is_an_error_at_once_and_the_group_goes_on) {
    team_run(2, capture_wrongly);
}

static int expected_status;
static const char *expected_text;

/* The graph's download stands for an optimizer's step. The sum's first element is never -1. */
static void require_held_until_told(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    gradbus_group *group = rank_gpu->self->group;
    gradbus_keep_streams_held(1);
    AWAIT(gradbus_channel_status(group, 0) < 0);
    gradbus_keep_streams_held(0);
    for (int look = 0; look < 50; look++) {
        REQUIRE(cuStreamQuery(rank_gpu->stream) == CUDA_ERROR_NOT_READY && vector->output[0] == -1);
        usleep(1000);
    }
    FAILS(gradbus_channel_status(group, 0), expected_status, "%s", expected_text);
    CU(cuStreamSynchronize(rank_gpu->stream));
}

static void replay_without_the_last_rank(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, LARGE_FLOATS, true);
    replay_and_check(&rank_gpu, capture_round_trip(&rank_gpu, &vector), &vector);
    rank_gpu.on_stream.timeout_ms = expected_status == GRADBUS_ETIMEOUT ? 1500 : 0;
    CUgraphExec graph = capture_round_trip(&rank_gpu, &vector);
    vector.output[0] = -1;
    for (int count = 0; count < 3 && self->index == 0; count++)
        CU(cuGraphLaunch(graph, rank_gpu.stream));
    shared->counters[WAITING]++;
    if (self->index == 1) {
        AWAIT(shared->counters[GO]);
        return;
    }
    require_held_until_told(&rank_gpu, &vector);
    /* A later replay cannot succeed, and holds nothing up. */
    CU(cuGraphLaunch(graph, rank_gpu.stream));
    CU(cuStreamSynchronize(rank_gpu.stream));
    shared->counters[GO] = 1;
}

static void start_without_the_last_rank(int status, const char *text) {
    expected_status = status;
    expected_text = text;
    team_start(2, replay_without_the_last_rank);
    AWAIT(shared->counters[WAITING] == 2);
}

TEST(a_replay_names_a_dead_rank_a_late_one_and_a_dead_daemon) {
    start_without_the_last_rank(GRADBUS_EPEER_LOST,
                                "allreduce #2 on channel 31 of group \"world\": rank 1 (pid");
    team_signal(1, SIGKILL);
    team_finish();
    start_without_the_last_rank(GRADBUS_ETIMEOUT, "for rank 1 (pid");
    team_finish();
    start_without_the_last_rank(GRADBUS_EDAEMON_LOST, "daemon");
    daemon_signal(SIGKILL);
    team_finish();
}

static size_t second_count;

static void replay_different_graphs(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    const struct vector vectors[] = {vector_new(&rank_gpu, FLOATS, true),
                                     vector_new(&rank_gpu, second_count, true)};
    CUgraphExec first = capture_round_trip(&rank_gpu, &vectors[0]);
    CUgraphExec second = capture_round_trip(&rank_gpu, &vectors[1]);
    vectors[self->index].output[0] = -1;
    CU(cuGraphLaunch(self->index ? second : first, rank_gpu.stream));
    require_held_until_told(&rank_gpu, &vectors[self->index]);
}

TEST(ranks_that_replay_different_graphs_get_a_mismatch) {
    expected_status = GRADBUS_EMISMATCH;
    expected_text = "elements";
    second_count = LARGE_FLOATS;
    team_run(2, replay_different_graphs);
    expected_text = "replayed another CUDA graph than rank 0";
    second_count = FLOATS;
    team_run(2, replay_different_graphs);
}

/* With a pause, the first replay has as a rule been taken before the second begins. */
static useconds_t pause_us;

static void replay_two_at_once(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    CUgraphExec first = capture_round_trip(&rank_gpu, &vector);
    CUgraphExec second = capture_round_trip(&rank_gpu, &vector);
    CUstream other = stream_new();
    if (self->index == 0) {
        CU(cuGraphLaunch(first, rank_gpu.stream));
        usleep(pause_us);
        CU(cuGraphLaunch(second, other));
    }
    AWAIT(gradbus_group_status(self->group) < 0);
    FAILS(gradbus_group_status(self->group), GRADBUS_EINVAL, "two CUDA graphs");
    CU(cuCtxSynchronize());
}

TEST(graphs_of_one_channel_that_overlap_fail_the_group) {
    for (pause_us = 0; pause_us <= 100000; pause_us += 100000)
        team_run(2, replay_two_at_once);
}

static void leave_with_replays_queued(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    CUgraphExec graph = capture_round_trip(&rank_gpu, &vector);
    for (int count = 0; count < 20; count++)
        CU(cuGraphLaunch(graph, rank_gpu.stream));
    gradbus_leave(self->group);
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(leaving_waits_for_the_graphs_that_have_been_launched) {
    team_run(2, leave_with_replays_queued);
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    setenv("GRADBUS_GPU_ENGINE", "ranks", 0);
    const struct CMUnitTest tests[] = {
        GPU_TEST(replays_and_calls_take_turns),
        GPU_TEST(more_replays_than_slots_each_run_once),
        GPU_TEST(a_batch_on_two_branches_keeps_each_channels_order),
        GPU_TEST(a_wrong_capture_is_an_error_at_once_and_the_group_goes_on),
        GPU_TEST(a_replay_names_a_dead_rank_a_late_one_and_a_dead_daemon),
        GPU_TEST(ranks_that_replay_different_graphs_get_a_mismatch),
        GPU_TEST(graphs_of_one_channel_that_overlap_fail_the_group),
        GPU_TEST(leaving_waits_for_the_graphs_that_have_been_launched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

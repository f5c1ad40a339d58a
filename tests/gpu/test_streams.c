/* When an operation on GPU memory runs, and what waits for it. */
#include <fcntl.h>
#include <pthread.h>

#include "tests/gpu/fixture.h"

enum { FLOATS = 5000, CALLED = 0, CHECKED = 1 };
#define SEVERAL_ROUNDS_FLOATS (FIXTURE_STAGING_BYTES * 2 / sizeof(float))

static bool uses_ordinary_memory;

static void with_both_kinds_of_memory(int size, rank_body *body) {
    for (int kind = 0; kind < 2; kind++) {
        uses_ordinary_memory = kind;
        team_run(size, body);
    }
}

/* The channel has been set up, and the device holds a stale sum. */
static struct vector warm_vector(const struct rank_gpu *rank_gpu, size_t count) {
    struct vector vector = vector_new(rank_gpu, count, uses_ordinary_memory);
    OK(vector_round_trip(rank_gpu, rank_gpu->self->group, &vector));
    return vector;
}

/* Watches for a while, so that a stream that fails to wait has time to show it. */
static void require_held_up(CUstream stream) {
    for (int look = 0; look < 30; look++, usleep(1000))
        REQUIRE_THAT(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY, "the stream did not wait");
}

static void call_before_the_others(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, SEVERAL_ROUNDS_FLOATS);
    if (self->index)
        AWAIT(shared->counters[CALLED]);
    vector_upload(&vector, rank_gpu.stream);
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    vector_download(&vector, rank_gpu.stream);
    if (self->index == 0)
        require_held_up(rank_gpu.stream);
    shared->counters[CALLED]++;
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(a_call_returns_at_once_and_later_work_waits_for_the_result) {
    with_both_kinds_of_memory(3, call_before_the_others);
}

static void hold_up_the_input(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, FLOATS);
    struct gate gate = gate_new();
    gradbus_request *request;
    gradbus_call call = rank_gpu.on_stream;
    call.request = &request;
    if (self->index == 0)
        gate_close(&gate, rank_gpu.stream);
    vector_upload(&vector, rank_gpu.stream);
    OK(vector_sum(self->group, &vector, &call));
    vector_download(&vector, rank_gpu.stream);
    shared->counters[CALLED]++;
    AWAIT(shared->counters[CALLED] == self->size);
    if (self->index == 1) {
        int done;
        require_held_up(rank_gpu.stream);
        OK(gradbus_test(request, &done));
        REQUIRE(!done);
        shared->counters[CHECKED]++;
    }
    AWAIT(shared->counters[CHECKED]);
    gate_open(&gate);
    OK(gradbus_wait(request));
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(an_operation_waits_for_the_earlier_work_of_every_stream) {
    with_both_kinds_of_memory(2, hold_up_the_input);
}

static void overlap_with_compute(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, SEVERAL_ROUNDS_FLOATS);
    struct gate gate = gate_new();
    if (self->index)
        AWAIT(shared->counters[CALLED]);
    gate_close(&gate, rank_gpu.stream);
    vector_upload(&vector, rank_gpu.stream);
    OK(gradbus_sync_compute(self->group, &rank_gpu.on_stream));
    OK(vector_sum(self->group, &vector, &(gradbus_call){.flags = GRADBUS_CALL_CHANNEL_STREAM}));
    if (self->index)
        require_held_up(rank_gpu.stream);
    gate_open(&gate);
    /* Rank 0's compute stream drains before the other ranks have even called. */
    CU(cuStreamSynchronize(rank_gpu.stream));
    OK(gradbus_sync_channel(self->group, &rank_gpu.on_stream));
    vector_download(&vector, rank_gpu.stream);
    if (self->index == 0)
        require_held_up(rank_gpu.stream);
    shared->counters[CALLED]++;
    vector_check(&vector, rank_gpu.stream, self->size);

    vector_upload(&vector, rank_gpu.stream);
    OK(gradbus_sync_compute(self->group, &rank_gpu.on_stream));
    OK(vector_sum(self->group, &vector, &(gradbus_call){.flags = GRADBUS_CALL_CHANNEL_STREAM}));
    OK(gradbus_sync_channel(self->group, NULL));
    vector_download(&vector, rank_gpu.stream);
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(the_channels_own_stream_is_ordered_only_by_the_sync_calls) {
    with_both_kinds_of_memory(2, overlap_with_compute);
}

static void get_there_out_of_order(struct rank *self) {
    struct rank_gpu first = rank_gpu_take(self);
    struct rank_gpu second = rank_gpu_take(self);
    struct vector vectors[] = {warm_vector(&first, FLOATS), warm_vector(&second, 2 * FLOATS)};
    struct gate gate = gate_new();
    /* Rank 0 holds up the first operation, while rank 1's input for it waits in its staging. */
    if (self->index == 0)
        gate_close(&gate, first.stream);
    for (size_t index = 0; index < 2; index++) {
        const struct rank_gpu *rank_gpu = index ? &second : &first;
        if (index && self->index)
            vectors[1].input[0] += 7;
        vector_upload(&vectors[index], rank_gpu->stream);
        OK(vector_sum(self->group, &vectors[index], &rank_gpu->on_stream));
        vector_download(&vectors[index], rank_gpu->stream);
    }
    require_held_up(second.stream);
    shared->counters[CHECKED]++;
    AWAIT(shared->counters[CHECKED] == self->size);
    gate_open(&gate);
    vector_check(&vectors[0], first.stream, self->size);
    CU(cuStreamSynchronize(second.stream));
    vectors[1].output[0] -= 7;
    vector_check(&vectors[1], second.stream, self->size);
}

TEST(streams_may_reach_a_channels_operations_out_of_order) {
    with_both_kinds_of_memory(2, get_there_out_of_order);
}

static void hold_up_a_mismatch(struct rank *self) {
    struct rank_gpu first = rank_gpu_take(self);
    struct rank_gpu second = rank_gpu_take(self);
    struct vector vector = warm_vector(&second, FLOATS);
    struct vector wrong = vector_new(&first, 1 + (size_t)self->index, false);
    struct gate gate = gate_new();
    gradbus_request *request;
    first.on_stream.request = &request;
    gate_close(&gate, first.stream);
    OK(vector_sum(self->group, &wrong, &first.on_stream));
    OK(vector_sum(self->group, &vector, &second.on_stream));
    shared->counters[CALLED]++;
    AWAIT(shared->counters[CALLED] == self->size);
    require_held_up(second.stream);
    gate_open(&gate);
    FAILS(gradbus_wait(request), GRADBUS_EMISMATCH, "elements");
    OK(gradbus_sync_channel(self->group, NULL));
}

TEST(no_operation_overtakes_a_mismatch_that_has_yet_to_be_reported) {
    fixture_need_recoverable_mismatch();
    uses_ordinary_memory = false;
    team_run(2, hold_up_a_mismatch);
}

/* Makes more calls than the ring has entries and the rank has slots. Each result is the next
 * input. */
static void chain_many(struct rank *self) {
    enum { CALLS = 1100 };
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    uint32_t *device = (uint32_t *)device_new(&rank_gpu, sizeof *device, uses_ordinary_memory);
    uint32_t *host = pinned_new(sizeof *host);
    OK(gradbus_allreduce(self->group, device, device, 1, GRADBUS_U32, GRADBUS_SUM, NULL));
    *host = 1;
    copy_async(device, host, sizeof *host, rank_gpu.stream);
    gradbus_call call = rank_gpu.on_stream;
    call.flags |= GRADBUS_CALL_CHANNEL_STREAM;
    /* Few enough for the driver's queue, of which a staged call takes more. */
    if (self->index)
        AWAIT(shared->counters[CALLED] >= (uses_ordinary_memory ? 20 : 100));
    uint32_t expected = 1;
    for (int count = 0; count < CALLS; count++, expected *= (uint32_t)self->size) {
        OK(gradbus_allreduce(self->group, device, device, 1, GRADBUS_U32, GRADBUS_SUM, &call));
        shared->counters[CALLED] += self->index == 0;
    }
    OK(gradbus_sync_channel(self->group, &rank_gpu.on_stream));
    copy_async(host, device, sizeof *host, rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
    REQUIRE(*host == expected);
}

TEST(any_number_of_operations_run_in_order) {
    with_both_kinds_of_memory(3, chain_many);
}

static void meet_at_a_barrier(struct rank *self) {
    if (self->index == 0) {
        OK(gradbus_barrier(self->group, NULL));
        OK(gradbus_barrier(self->group, NULL));
        REQUIRE_THAT(shared->counters[CHECKED], "the barrier did not wait for the stream");
        return;
    }
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct gate gate = gate_new();
    OK(gradbus_barrier(self->group, &rank_gpu.on_stream));
    CU(cuStreamSynchronize(rank_gpu.stream));
    gate_close(&gate, rank_gpu.stream);
    OK(gradbus_barrier(self->group, &rank_gpu.on_stream));
    require_held_up(rank_gpu.stream);
    shared->counters[CHECKED]++;
    gate_open(&gate);
    OK(gradbus_sync_channel(self->group, NULL));
}

TEST(a_barrier_on_a_stream_meets_one_on_the_host) {
    team_run(2, meet_at_a_barrier);
}

static void drive_two_ranks(struct rank *self) {
    struct rank ranks[2];
    gradbus_request *joins[2];
    struct rank_gpu rank_gpus[2];
    struct vector vectors[2];
    for (int index = 0; index < 2; index++) {
        ranks[index] = (struct rank){index, 2, self->client};
        gradbus_join_options options = join_options("pair", index, 2);
        OK(gradbus_join_start(self->client, &options, &ranks[index].group, &joins[index]));
    }
    for (int index = 0; index < 2; index++) {
        OK(gradbus_wait(joins[index]));
        rank_gpus[index] = rank_gpu_take_on(&ranks[index], 0);
        vectors[index] = vector_new(&rank_gpus[index], FLOATS, false);
    }
    for (int index = 0; index < 2; index++) {
        vector_upload(&vectors[index], rank_gpus[index].stream);
        OK(gradbus_sync_compute(ranks[index].group, &rank_gpus[index].on_stream));
        OK(vector_sum(ranks[index].group, &vectors[index],
                      &(gradbus_call){.flags = GRADBUS_CALL_CHANNEL_STREAM}));
    }
    for (int index = 0; index < 2; index++) {
        OK(gradbus_sync_channel(ranks[index].group, &rank_gpus[index].on_stream));
        vector_download(&vectors[index], rank_gpus[index].stream);
        vector_check(&vectors[index], rank_gpus[index].stream, 2);
    }
}

TEST(one_thread_can_drive_several_ranks_through_one_hardware_queue) {
    fixture_need_worker("serves several ranks in a process");
    fixture_setenv("CUDASIM_QUEUES", "1");
    fixture_setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    team_run(1, drive_two_ranks);
}

struct lane {
    struct rank_gpu rank_gpu;
    struct vector vector;
    pthread_t thread;
};

static void *work_on_channel(void *argument) {
    struct lane *lane = argument;
    CU(cuCtxSetCurrent(lane->rank_gpu.context));
    for (int count = 0; count < 30; count++)
        OK(vector_round_trip(&lane->rank_gpu, lane->rank_gpu.self->group, &lane->vector));
    return NULL;
}

static void use_a_channel_for_each_thread(struct rank *self) {
    struct lane lanes[3];
    for (uint32_t index = 0; index < ARRAY_LENGTH(lanes); index++) {
        lanes[index].rank_gpu = rank_gpu_take(self);
        lanes[index].rank_gpu.on_stream.channel = index;
        lanes[index].vector = warm_vector(&lanes[index].rank_gpu, FLOATS + index);
    }
    for (size_t index = 0; index < ARRAY_LENGTH(lanes); index++)
        REQUIRE(pthread_create(&lanes[index].thread, NULL, work_on_channel, &lanes[index]) == 0);
    for (size_t index = 0; index < ARRAY_LENGTH(lanes); index++)
        pthread_join(lanes[index].thread, NULL);
}

TEST(channels_run_independently) {
    fixture_setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    with_both_kinds_of_memory(2, use_a_channel_for_each_thread);
}

static void require_current(CUcontext expected) {
    CUcontext found;
    CU(cuCtxGetCurrent(&found));
    REQUIRE(found == expected);
}

static void call_with_no_context(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, uses_ordinary_memory);
    vector_upload(&vector, NULL);
    CU(cuCtxSetCurrent(NULL));
    void *buffer;
    OK(gradbus_alloc(self->client, 1, rank_gpu.ordinal, &buffer));
    OK(vector_sum(self->group, &vector, &(gradbus_call){.flags = GRADBUS_CALL_STREAM}));
    OK(gradbus_free(self->client, buffer));
    require_current(NULL);
    CU(cuCtxSetCurrent(rank_gpu.context));
    vector_download(&vector, NULL);
    vector_check(&vector, NULL, self->size);
}

TEST(the_default_stream_is_that_of_the_buffers_gpu_and_the_context_is_restored) {
    with_both_kinds_of_memory(2, call_with_no_context);
}

static void change_gpu(struct rank *self) {
    struct rank_gpu rank_gpus[2];
    struct vector vectors[2];
    for (int ordinal = 0; ordinal < 2; ordinal++) {
        rank_gpus[ordinal] = rank_gpu_take_on(self, ordinal);
        vectors[ordinal] = warm_vector(&rank_gpus[ordinal], FLOATS);
    }
    /* The input for GPU 0 is final once a stream on GPU 1 gets there. */
    struct gate gate = gate_new();
    CUevent uploaded;
    CU(cuCtxSetCurrent(rank_gpus[0].context));
    CU(cuEventCreate(&uploaded, CU_EVENT_DISABLE_TIMING));
    gate_close(&gate, rank_gpus[0].stream);
    vector_upload(&vectors[0], rank_gpus[0].stream);
    CU(cuEventRecord(uploaded, rank_gpus[0].stream));
    CU(cuCtxSetCurrent(rank_gpus[1].context));
    CU(cuStreamWaitEvent(rank_gpus[1].stream, uploaded, 0));
    OK(gradbus_sync_compute(self->group, &rank_gpus[1].on_stream));
    OK(vector_sum(self->group, &vectors[0], &(gradbus_call){.flags = GRADBUS_CALL_CHANNEL_STREAM}));
    require_current(rank_gpus[1].context);
    require_held_up(rank_gpus[1].stream);
    gate_open(&gate);
    OK(gradbus_sync_channel(self->group, NULL));
    CU(cuCtxSetCurrent(rank_gpus[0].context));
    vector_download(&vectors[0], rank_gpus[0].stream);
    vector_check(&vectors[0], rank_gpus[0].stream, self->size);
}

TEST(a_rank_may_use_several_gpus_on_one_channel) {
    fixture_need_worker("serves several GPUs on a rank's channel");
    fixture_need_gpus(2);
    with_both_kinds_of_memory(2, change_gpu);
}

static void use_managed_memory(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    CU(cuMemAllocManaged((CUdeviceptr *)&vector.device, sizeof(float[FLOATS]),
                         CU_MEM_ATTACH_GLOBAL));
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    float host[FLOATS];
    OK(sum_and_check(self->group, self->index ? host : vector.device, FLOATS, NULL));
}

TEST(managed_memory_is_the_gpus_with_a_stream_and_the_hosts_without) {
    team_run(2, use_managed_memory);
}

static void repeat_calls(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, SEVERAL_ROUNDS_FLOATS);
    for (int turn = 1; turn <= 2; turn++) {
        shared->counters[CALLED]++;
        AWAIT(shared->counters[CHECKED] == turn);
        for (int count = 0; turn == 1 && count < 20; count++)
            OK(vector_sum(self->group, &vector, count % 2 ? &rank_gpu.on_stream : NULL));
        OK(gradbus_sync_channel(self->group, NULL));
    }
}

static void require_only_steady_calls(void) {
    static const char allowed[] = " cuCtxGetCurrent cuCtxPopCurrent cuCtxPushCurrent cuEventRecord "
                                  "cuLaunchKernel cuMemcpyAsync cuMemcpyPeerAsync "
                                  "cuPointerGetAttributes cuStreamGetCtx cuStreamIsCapturing "
                                  "cuStreamWaitEvent cuStreamWaitValue32 cuStreamWriteValue32 ";
    FILE *calls = fopen(fixture_path("calls"), "r");
    size_t launches = 0;
    for (char name[64] = " "; fscanf(calls, "%60s", name + 1) == 1;) {
        launches += strcmp(name, " cuLaunchKernel") == 0;
        const char *found = strstr(allowed, name);
        REQUIRE_THAT(found && found[strlen(name)] == ' ', "an operation called%s", name);
    }
    fclose(calls);
    assert_true(launches >= 20);
}

TEST(a_steady_operation_allocates_opens_and_synchronises_nothing) {
    fixture_need_worker("has these calls");
    fixture_need_simulator("list the driver's calls");
    fixture_setenv("CUDASIM_CALLS", fixture_path("calls"));
    fixture_setenv("CUDASIM_PEERS", "oneway");
    for (int kind = 0; kind < 2; kind++) {
        fixture_restart_daemon(NULL);
        uses_ordinary_memory = kind;
        team_start(3, repeat_calls);
        AWAIT(shared->counters[CALLED] == 3);
        REQUIRE(truncate(fixture_path("calls"), 0) == 0);
        shared->counters[CHECKED]++;
        AWAIT(shared->counters[CALLED] == 6);
        require_only_steady_calls();
        shared->counters[CHECKED]++;
        team_finish();
    }
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(a_call_returns_at_once_and_later_work_waits_for_the_result),
        GPU_TEST(an_operation_waits_for_the_earlier_work_of_every_stream),
        GPU_TEST(the_channels_own_stream_is_ordered_only_by_the_sync_calls),
        GPU_TEST(streams_may_reach_a_channels_operations_out_of_order),
        GPU_TEST(no_operation_overtakes_a_mismatch_that_has_yet_to_be_reported),
        GPU_TEST(any_number_of_operations_run_in_order),
        GPU_TEST(a_barrier_on_a_stream_meets_one_on_the_host),
        GPU_TEST(one_thread_can_drive_several_ranks_through_one_hardware_queue),
        GPU_TEST(channels_run_independently),
        GPU_TEST(the_default_stream_is_that_of_the_buffers_gpu_and_the_context_is_restored),
        GPU_TEST(a_rank_may_use_several_gpus_on_one_channel),
        GPU_TEST(managed_memory_is_the_gpus_with_a_stream_and_the_hosts_without),
        GPU_TEST(a_steady_operation_allocates_opens_and_synchronises_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Hazards and gradient sets in GPU memory. */
#include <pthread.h>

#include "tests/gpu/fixture.h"
#include "tests/system/program.h"
#include "tests/system/set_checker.h"

enum { FLOATS = 5000, STREAMS = 3, CALLED = 0 };
#define SCRATCH_BYTES (2 * MIB)

/* Every rank's process has its own copy of these. */
static struct rank_gpu rank_gpu;
static CUstream streams[STREAMS];
static char *scratch;
static size_t scratch_used;

static void set_up_rank(const struct rank *self) {
    rank_gpu = rank_gpu_take(self);
    for (size_t index = 0; index < STREAMS; index++)
        streams[index] = stream_new();
    scratch = pinned_new(SCRATCH_BYTES);
}

static void copy_and_wait(UNUSED const struct program_setup *setup, void *to, const void *from,
                          size_t bytes) {
    CU(cuCtxSynchronize());
    copy_async(to, from, bytes, rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
}

static void draw_ordering(UNUSED const struct program_setup *setup, gradbus_call *call,
                          uint64_t *rng) {
    call->flags = (uint32_t)random_below(rng, 4);
    call->stream = streams[random_below(rng, STREAMS)];
    if (call->flags && random_below(rng, 2))
        call->request = NULL;
}

static void run_programs(struct rank *self) {
    static const size_t sizes[] = {400, 2 * FIXTURE_STAGING_BYTES / sizeof(uint32_t)};
    set_up_rank(self);
    uint64_t seed = 0;
    for (size_t index = 0; index < ARRAY_LENGTH(sizes); index++) {
        struct program_setup setup = {self->group, sizes[index], .copy = copy_and_wait,
                                      draw_ordering};
        for (int arena = 0; arena < PROGRAM_ARENAS; arena++)
            setup.arenas[arena] =
                (uint32_t *)device_new(&rank_gpu, sizes[index] * sizeof(uint32_t), arena);
        for (uint32_t channel = 0; channel < PROGRAM_CHANNELS; channel++)
            OK(gradbus_allreduce(self->group, setup.arenas[1], setup.arenas[1], 1, GRADBUS_U32,
                                 GRADBUS_SUM, &(gradbus_call){.channel = channel}));
        for (int count = 0; count < (index ? 2 : 10); count++)
            program_run(&setup, ++seed, 30);
    }
}

TEST(random_programs_give_what_they_would_one_call_at_a_time) {
    team_run(3, run_programs);
}

static void sum_on_the_host_and_then_on_the_gpu(struct rank *self) {
    set_up_rank(self);
    struct vector result = vector_new(&rank_gpu, FLOATS, true);
    OK(vector_round_trip(&rank_gpu, self->group, &result));
    float *managed;
    CU(cuMemAllocManaged((CUdeviceptr *)&managed, sizeof(float[FLOATS]), CU_MEM_ATTACH_GLOBAL));
    gradbus_request *request;
    usleep((useconds_t)self->index * 30000);
    OK(gradbus_allreduce(self->group, result.input, managed, FLOATS, GRADBUS_F32, GRADBUS_SUM,
                         &(gradbus_call){.request = &request}));
    OK(gradbus_allreduce(self->group, managed, result.device, FLOATS, GRADBUS_F32, GRADBUS_MIN,
                         &rank_gpu.on_stream));
    vector_download(&result, rank_gpu.stream);
    vector_check(&result, rank_gpu.stream, self->size);
    OK(gradbus_wait(request));
}

TEST(a_stream_stages_managed_memory_only_after_the_channels_host_operations) {
    team_run(2, sum_on_the_host_and_then_on_the_gpu);
}

static void conflict_in_opposite_orders(struct rank *self) {
    set_up_rank(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, self->index);
    for (uint32_t channel = 0; channel < 2; channel++)
        OK(vector_sum(self->group, &vector, &(gradbus_call){.channel = channel}));
    for (int turn = 0; turn < 2; turn++)
        OK(vector_sum(self->group, &vector,
                      &(gradbus_call){.flags = GRADBUS_CALL_STREAM,
                                      .channel = turn != self->index,
                                      .stream = streams[turn]}));
    FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EDEADLOCK,
          "rank 1's #%d on channel 0 needs the bytes of its #%d on channel 1",
          fixture_call_number(2), fixture_call_number(2));
    CU(cuCtxSynchronize());
}

TEST(a_deadlock_releases_the_streams) {
    team_run(2, conflict_in_opposite_orders);
}

static gradbus_call draw_call(UNUSED const struct set_checker *checker, uint64_t *rng) {
    uint64_t choice = random_below(rng, STREAMS + 2);
    if (choice > STREAMS)
        return (gradbus_call){0};
    return (gradbus_call){.flags = GRADBUS_CALL_STREAM,
                          .stream = choice < STREAMS ? streams[choice] : CU_STREAM_PER_THREAD};
}

/* The copy is left on the stream, so only the set's ordering makes the result right. */
static void upload(UNUSED const struct set_checker *checker, void *to, const void *from,
                   size_t bytes, const gradbus_call *call) {
    if (scratch_used + bytes > SCRATCH_BYTES) {
        CU(cuCtxSynchronize());
        scratch_used = 0;
    }
    if (bytes)
        copy_async(to, memcpy(scratch + scratch_used, from, bytes), bytes, call->stream);
    scratch_used += bytes;
}

static void download(UNUSED const struct set_checker *checker, void *to, const void *from,
                     size_t bytes, const gradbus_call *call) {
    if (bytes)
        copy_async(to, from, bytes, call->stream);
    CU(cuStreamSynchronize(call->stream));
}

static struct set_checker set_checker_for(const struct rank *self) {
    set_up_rank(self);
    return (struct set_checker){
        self->group, {.flags = GRADBUS_SET_DEVICE, .device = rank_gpu.ordinal},
        NULL,        draw_call,
        upload,      download};
}

static void run_steps(struct rank *self) {
    struct set_checker checker = set_checker_for(self);
    set_checker_run_all(&checker, 2);
}

TEST(steps_match_the_reference_on_any_streams) {
    team_run(3, run_steps);
}

/* With two nodes NCCL's sum has only one order. */
static void run_steps_across_nodes(struct rank *self) {
    struct set_checker checker = set_checker_for(self);
    checker.nodes = nodes_in_order();
    checker.options.scale = 0.1;
    checker.options.bucket_bytes = 6000;
    for (int32_t strategy = 0; strategy < 2; strategy++) {
        checker.options.strategy = strategy;
        set_checker_run(&checker, 1, 2);
    }
}

TEST(steps_match_the_reference_across_nodes) {
    fixture_need_nccl();
    fixture_start_nodes(2);
    team_run(nodes_place("010"), run_steps_across_nodes);
}

/* Two gradients, in a bucket each. */
static gradbus_set *pair_new(const struct rank *self, struct vector vectors[2]) {
    gradbus_set *set;
    OK(gradbus_set_new(
        self->group,
        &(gradbus_set_options){
            .flags = GRADBUS_SET_DEVICE, .device = rank_gpu.ordinal, .bucket_bytes = 1, .scale = 1},
        &set));
    for (int index = 0; index < 2; index++) {
        vectors[index] = vector_new(&rank_gpu, FLOATS, true);
        OK(gradbus_set_declare(set, index ? "b" : "a", GRADBUS_F32, (size_t[]){FLOATS}, 1,
                               GRADBUS_ROLE_GRADIENT));
    }
    OK(gradbus_set_commit(set, NULL));
    for (int index = 0; index < 2; index++) {
        gradbus_tensor tensor = {0};
        OK(gradbus_set_find(set, index ? "b" : "a", &tensor));
        vectors[index].device = tensor.gradient;
    }
    return set;
}

static void *open_soon(void *gate) {
    usleep(30000);
    gate_open(gate);
    return NULL;
}

static void hold_up_the_second(struct rank *self) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    set_up_rank(self);
    struct vector vectors[2];
    gradbus_set *set = pair_new(self, vectors);
    struct gate gate = gate_new();
    const gradbus_call other = {.flags = GRADBUS_CALL_STREAM, .stream = streams[0]};
    vector_upload(&vectors[0], rank_gpu.stream);
    OK(gradbus_set_ready(set, "a", &rank_gpu.on_stream));
    gate_close(&gate, rank_gpu.stream);
    vector_upload(&vectors[1], rank_gpu.stream);
    OK(gradbus_set_ready(set, "b", &rank_gpu.on_stream));
    OK(gradbus_set_wait(set, "a", &other));
    OK(gradbus_set_finish(set, &rank_gpu.on_stream));
    vector_download(&vectors[1], rank_gpu.stream);

    vector_download(&vectors[0], streams[0]);
    vector_check(&vectors[0], streams[0], self->size);
    gate_open(&gate);
    vector_check(&vectors[1], rank_gpu.stream, self->size);
    OK(gradbus_set_wait(set, NULL, NULL));

    /* An update has yet to read b when the next step leaves b out. */
    gate_close(&gate, rank_gpu.stream);
    vector_download(&vectors[1], rank_gpu.stream);
    OK(gradbus_set_ready(set, "a", &rank_gpu.on_stream));
    pthread_t opener;
    REQUIRE(pthread_create(&opener, NULL, open_soon, &gate) == 0);
    OK(gradbus_set_finish(set, NULL));
    pthread_join(opener, NULL);
    vector_check(&vectors[1], rank_gpu.stream, self->size);
    gradbus_set_free(set);
}

TEST(a_bucket_overlaps_with_later_work_on_its_stream) {
    team_run(2, hold_up_the_second);
}

static void fetch_and_reshape(struct rank *self) {
    set_up_rank(self);
    struct vector vectors[2];
    gradbus_set *set = pair_new(self, vectors);
    OK(gradbus_set_allgather(set, "a", "all", NULL));
    vector_upload(&vectors[0], rank_gpu.stream);
    OK(gradbus_set_ready(set, "a", &rank_gpu.on_stream));
    OK(gradbus_set_allgather(set, "a", "all",
                             &(gradbus_call){.flags = GRADBUS_CALL_CHANNEL_STREAM}));
    static float copies[2][4 * FLOATS];
    gradbus_fetch fetches[] = {{"all", copies[0], sizeof copies[0]},
                               {"a", copies[1], sizeof copies[1]}};
    OK(gradbus_set_fetch(set, fetches, 2, GRADBUS_FETCH_JOINED, &(gradbus_call){.channel = 1}));
    for (size_t at = 0; at < 4 * FLOATS; at++)
        REQUIRE(copies[0][at] == (float)(1 + 2 * (at % FLOATS % 251)) &&
                (at >= 2 * FLOATS || copies[1][at] == copies[0][at]));
    fetches[0].copy = vectors[1].device;
    FAILS(gradbus_set_fetch(set, fetches, 1, 0, NULL), GRADBUS_EINVAL, "must be in host memory");

    CUgraph graph;
    CU(cuStreamBeginCapture(streams[0], CU_STREAM_CAPTURE_MODE_RELAXED));
    FAILS(gradbus_set_ready(set, "b",
                            &(gradbus_call){.flags = GRADBUS_CALL_STREAM, .stream = streams[0]}),
          GRADBUS_EUNSUPPORTED, "captured");
    CU(cuStreamEndCapture(streams[0], &graph));
    CU(cuGraphDestroy(graph));
    OK(gradbus_set_finish(set, NULL));
    gradbus_set_free(set);
}

TEST(fetches_and_shaped_collectives_need_no_sync_call) {
    team_run(2, fetch_and_reshape);
}

static void outlive_a_rank(struct rank *self) {
    set_up_rank(self);
    struct vector vectors[2];
    gradbus_set *set = pair_new(self, vectors);
    struct gate gate = gate_new();
    if (self->index)
        gate_close(&gate, rank_gpu.stream);
    OK(gradbus_set_finish(set, &rank_gpu.on_stream));
    shared->counters[CALLED]++;
    FAILS(gradbus_set_wait(set, NULL, NULL), GRADBUS_EPEER_LOST, "rank 1 (pid");
    CU(cuStreamSynchronize(rank_gpu.stream));
    gradbus_set_free(set);
}

TEST(a_dead_rank_releases_the_stream_that_waits_for_the_step) {
    team_start(2, outlive_a_rank);
    AWAIT(shared->counters[CALLED] == 2);
    team_signal(1, SIGKILL);
    team_finish();
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(random_programs_give_what_they_would_one_call_at_a_time),
        GPU_TEST(a_stream_stages_managed_memory_only_after_the_channels_host_operations),
        GPU_TEST(a_deadlock_releases_the_streams),
        GPU_TEST(steps_match_the_reference_on_any_streams),
        GPU_NODES_TEST(steps_match_the_reference_across_nodes),
        GPU_TEST(a_bucket_overlaps_with_later_work_on_its_stream),
        GPU_TEST(fetches_and_shaped_collectives_need_no_sync_call),
        GPU_TEST(a_dead_rank_releases_the_stream_that_waits_for_the_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

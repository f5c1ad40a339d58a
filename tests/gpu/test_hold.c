/* Work that is queued behind a failed call does not run before the program knows of the failure. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/wait.h>

#include "tests/gpu/fixture.h"

enum { FLOATS = FIXTURE_STAGING_BYTES, LOOKS = 200, LOOK_US = 1000 };

/* The download stands for an optimizer's step. The input's first element is never -1. */
static void queue_later_work(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    vector->output[0] = -1;
    vector_download(vector, rank_gpu->stream);
}

static void require_held(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    for (int look = 0; look < LOOKS; look++) {
        REQUIRE(cuStreamQuery(rank_gpu->stream) == CUDA_ERROR_NOT_READY && vector->output[0] == -1);
        usleep(LOOK_US);
    }
}

static void require_released(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    CU(cuStreamSynchronize(rank_gpu->stream));
    REQUIRE(vector->output[0] != -1);
}

static struct vector warm_vector(const struct rank_gpu *rank_gpu, bool is_ordinary) {
    struct vector vector = vector_new(rank_gpu, FLOATS, is_ordinary);
    OK(vector_round_trip(rank_gpu, rank_gpu->self->group, &vector));
    return vector;
}

/* Rank 1 aborts the group once rank 0 has made its call. A barrier on another group tells rank 0
 * that this has happened, without telling it of the failure. Returns whether this is rank 0. */
static bool fail_under_a_call(const struct rank_gpu *rank_gpu, const struct vector *vector,
                              const gradbus_call *call) {
    const struct rank *self = rank_gpu->self;
    gradbus_group *other;
    OK(gradbus_split(self->group, 0, 0, &other, NULL));
    if (self->index == 0) {
        OK(vector_sum(self->group, vector, call));
        if (call->flags & GRADBUS_CALL_CHANNEL_STREAM)
            OK(gradbus_sync_channel(self->group, &rank_gpu->on_stream));
        queue_later_work(rank_gpu, vector);
    }
    OK(gradbus_barrier(other, NULL));
    if (self->index == 1)
        OK(gradbus_abort(self->group, "for the test"));
    OK(gradbus_barrier(other, NULL));
    return self->index == 0;
}

static enum {
    BY_SYNC,
    BY_GROUP_STATUS,
    BY_CHANNEL_STATUS,
    BY_REQUEST,
    BY_NEXT_CALL,
    BY_ABORTING,
    BY_LEAVING,
    WAYS
} way;

static void learn(struct rank *self, const struct vector *vector, gradbus_request *request) {
    if (way == BY_SYNC)
        FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EABORTED, "for the test");
    else if (way == BY_GROUP_STATUS)
        FAILS(gradbus_group_status(self->group), GRADBUS_EABORTED, "for the test");
    else if (way == BY_CHANNEL_STATUS)
        AWAIT(gradbus_channel_status(self->group, 0) == GRADBUS_EABORTED);
    else if (way == BY_REQUEST)
        FAILS(gradbus_wait(request), GRADBUS_EABORTED, "for the test");
    else if (way == BY_NEXT_CALL)
        FAILS(vector_sum(self->group, vector, NULL), GRADBUS_EABORTED, "for the test");
    else if (way == BY_ABORTING)
        OK(gradbus_abort(self->group, NULL));
    else
        gradbus_leave(self->group);
}

static void learn_late(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, way % 2);
    gradbus_request *request = NULL;
    gradbus_call call = rank_gpu.on_stream;
    call.flags |= way % 3 == 1 ? GRADBUS_CALL_CHANNEL_STREAM : 0;
    call.request = way == BY_REQUEST ? &request : NULL;
    if (!fail_under_a_call(&rank_gpu, &vector, &call))
        return;
    gradbus_keep_streams_held(1);
    FAILS(gradbus_group_status(self->group), GRADBUS_EABORTED, "for the test");
    gradbus_keep_streams_held(0);
    require_held(&rank_gpu, &vector);
    learn(self, &vector, request);
    require_released(&rank_gpu, &vector);
}

TEST(a_stream_waits_until_the_program_has_learnt_of_the_failure_in_any_way) {
    for (way = 0; way < WAYS; way++)
        team_run(2, learn_late);
}

static void mismatch_and_succeed(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, false);
    struct vector shorter = vector;
    shorter.count -= (size_t)self->index;
    gradbus_request *failed;
    gradbus_request *later;
    gradbus_call call = {.flags = GRADBUS_CALL_CHANNEL_STREAM, .request = &failed};
    OK(vector_sum(self->group, &shorter, &call));
    call.request = &later;
    OK(vector_sum(self->group, &vector, &call));
    OK(gradbus_wait(later));
    OK(gradbus_sync_channel(self->group, &rank_gpu.on_stream));
    queue_later_work(&rank_gpu, &vector);
    require_held(&rank_gpu, &vector);
    FAILS(gradbus_wait(failed), GRADBUS_EMISMATCH, "elements");
    require_released(&rank_gpu, &vector);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
}

TEST(a_later_success_does_not_release_the_stream_from_a_mismatch) {
    fixture_need_recoverable_mismatch();
    team_run(2, mismatch_and_succeed);
}

static void lose_the_worker_under_two_calls(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, false);
    pid_t worker;
    REQUIRE(daemon_workers(&worker) == 1);
    kill(worker, SIGSTOP);
    for (int count = 0; count < 2; count++)
        OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    queue_later_work(&rank_gpu, &vector);
    kill(worker, SIGKILL);
    FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EDEVICE, "GPU worker");
    require_released(&rank_gpu, &vector);
}

TEST(a_call_behind_a_held_one_does_not_keep_the_program_from_being_told) {
    fixture_need_worker("waits for a worker that is stopped");
    team_run(1, lose_the_worker_under_two_calls);
}

static void receive_from_two(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, false);
    for (int turn = 0; turn < 2; turn++) {
        for (int peer = 1; peer < self->size && self->index == 0; peer++)
            OK(gradbus_recv(self->group, vector.device, 1, GRADBUS_F32, peer, &rank_gpu.on_stream));
        if (self->index && turn == 0)
            OK(gradbus_send(self->group, vector.device, 1, GRADBUS_F32, 0, &rank_gpu.on_stream));
        if (turn == 0)
            OK(gradbus_sync_channel(self->group, NULL));
    }
    shared->counters[0]++;
    AWAIT(shared->counters[0] >= self->size);
    if (self->index == 1)
        OK(gradbus_abort(self->group, "for the test"));
    if (self->index == 0) {
        queue_later_work(&rank_gpu, &vector);
        FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EABORTED, "for the test");
        require_released(&rank_gpu, &vector);
        shared->counters[1]++;
    }
    AWAIT(shared->counters[1]);
}

TEST(one_transfers_error_releases_the_streams_of_all_that_have_failed) {
    team_run(3, receive_from_two);
}

/* Makes calls on the rank's stream that write to the vector. Both ranks do so once. */
static void (*make_calls)(const struct rank_gpu *rank_gpu, struct vector *vector);
static gradbus_set *set;

static void receive(const struct rank_gpu *rank_gpu, struct vector *vector) {
    gradbus_group *group = rank_gpu->self->group;
    OK(rank_gpu->self->index
           ? gradbus_send(group, vector->device, FLOATS, GRADBUS_F32, 0, &rank_gpu->on_stream)
           : gradbus_recv(group, vector->device, FLOATS, GRADBUS_F32, 1, &rank_gpu->on_stream));
}

static void run_batch(const struct rank_gpu *rank_gpu, struct vector *vector) {
    gradbus_group *group = rank_gpu->self->group;
    struct vector half = *vector;
    half.count /= 2;
    gradbus_call call = rank_gpu->on_stream;
    OK(gradbus_batch_new(&call.batch));
    OK(vector_sum(group, &half, &call));
    OK(vector_sum(group, &half, &call));
    OK(rank_gpu->self->index
           ? gradbus_send(group, half.device + half.count, 1, GRADBUS_F32, 0, &call)
           : gradbus_recv(group, half.device + half.count, 1, GRADBUS_F32, 1, &call));
    OK(gradbus_batch_run(call.batch));
    gradbus_batch_free(call.batch);
}

static gradbus_tensor tensor_of_set(const struct rank_gpu *rank_gpu) {
    gradbus_tensor tensor = {sizeof tensor};
    if (!set) {
        gradbus_set_options options = {sizeof options, GRADBUS_SET_DEVICE,
                                       .device = rank_gpu->ordinal};
        OK(gradbus_set_new(rank_gpu->self->group, &options, &set));
        OK(gradbus_set_declare(set, "w", GRADBUS_F32, &(size_t){FLOATS}, 1,
                               GRADBUS_ROLE_PARAMETER));
        OK(gradbus_set_commit(set, NULL));
    }
    OK(gradbus_set_find(set, "w", &tensor));
    return tensor;
}

static void take_step(const struct rank_gpu *rank_gpu, struct vector *vector) {
    vector->device = tensor_of_set(rank_gpu).gradient;
    OK(gradbus_set_ready(set, "w", &rank_gpu->on_stream));
    OK(gradbus_set_finish(set, &rank_gpu->on_stream));
}

static void spread_values(const struct rank_gpu *rank_gpu, struct vector *vector) {
    vector->device = tensor_of_set(rank_gpu).value;
    OK(gradbus_set_broadcast(set, 1, &rank_gpu->on_stream));
}

/* Rank 0 makes the calls a second time, with later work behind them, and rank 1 aborts instead. */
static bool fail_under_the_calls(const struct rank_gpu *rank_gpu, struct vector *vector) {
    const struct rank *self = rank_gpu->self;
    make_calls(rank_gpu, vector);
    CU(cuStreamSynchronize(rank_gpu->stream));
    if (self->index == 1) {
        AWAIT(shared->counters[0]);
        OK(gradbus_abort(self->group, "for the test"));
        shared->counters[1]++;
        return false;
    }
    make_calls(rank_gpu, vector);
    queue_later_work(rank_gpu, vector);
    shared->counters[0]++;
    AWAIT(shared->counters[1]);
    return true;
}

static void learn_after_the_calls(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, way % 2);
    if (fail_under_the_calls(&rank_gpu, &vector)) {
        require_held(&rank_gpu, &vector);
        FAILS(set ? gradbus_set_wait(set, NULL, NULL) : gradbus_sync_channel(self->group, NULL),
              GRADBUS_EABORTED, "for the test");
        require_released(&rank_gpu, &vector);
    }
    gradbus_set_free(set);
}

TEST(transfers_batches_and_sets_hold_their_streams_too) {
    static __typeof__(make_calls) const all[] = {receive, run_batch, take_step, spread_values};
    for (size_t index = 0; index < 2 * ARRAY_LENGTH(all); index++) {
        make_calls = all[index / 2];
        way = index % 2;
        team_run(2, learn_after_the_calls);
    }
}

static void *free_the_set(UNUSED void *argument) {
    gradbus_set_free(set);
    return NULL;
}

/* Freeing waits for the GPU, and so for the held stream. */
static void free_the_set_unaware(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, false);
    if (!fail_under_the_calls(&rank_gpu, &vector)) {
        gradbus_set_free(set);
        return;
    }
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, free_the_set, NULL) == 0);
    require_held(&rank_gpu, &vector);
    FAILS(gradbus_group_status(self->group), GRADBUS_EABORTED, "for the test");
    pthread_join(thread, NULL);
    require_released(&rank_gpu, &vector);
}

TEST(freeing_a_set_tells_the_program_nothing_and_releases_no_stream) {
    make_calls = take_step;
    team_run(2, free_the_set_unaware);
}

static void make_a_mistake_first(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, false);
    gradbus_group *working;
    OK(gradbus_split(self->group, self->index, 0, &working, NULL));
    if (!fail_under_a_call(&rank_gpu, &vector, &rank_gpu.on_stream))
        return;
    gradbus_call call = {sizeof call};
    OK(gradbus_batch_new(&call.batch));
    OK(gradbus_allreduce(working, NULL, NULL, 1, GRADBUS_F32, GRADBUS_SUM, &call));
    OK(gradbus_barrier(self->group, &call));
    FAILS(gradbus_batch_run(call.batch), GRADBUS_EABORTED, "for the test");
    require_released(&rank_gpu, &vector);
    gradbus_batch_free(call.batch);
}

TEST(a_batch_returns_the_failure_that_releases_a_stream_before_a_lesser_one) {
    team_run(2, make_a_mistake_first);
}

static void never_ask(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu, true);
    if (self->index == 0)
        dup2(open(fixture_path("errors"), O_CREAT | O_WRONLY, 0600), STDERR_FILENO);
    if (fail_under_a_call(&rank_gpu, &vector, &rank_gpu.on_stream))
        cuStreamSynchronize(rank_gpu.stream);
}

TEST(a_program_that_never_asks_is_ended_with_the_cause) {
    fixture_setenv("GRADBUS_FAILURE_GRACE", "500ms");
    team_start(2, never_ask);
    int statuses[2];
    for (int rank = 0; rank < 2; rank++)
        AWAIT(waitpid(shared->pids[rank], &statuses[rank], WNOHANG) > 0);
    assert_true(WIFEXITED(statuses[0]) && WEXITSTATUS(statuses[0]) == EXIT_FAILURE);
    char text[1024] = "";
    int errors = open(fixture_path("errors"), O_RDONLY);
    assert_true(read(errors, text, sizeof text - 1) > 0);
    close(errors);
    char cause[64];
    snprintf(cause, sizeof cause, "allreduce #%d on group \"world\": rank 1 (pid",
             fixture_call_number(2));
    assert_non_null(strstr(text, cause));
    assert_non_null(strstr(text, "ending this process"));
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(a_stream_waits_until_the_program_has_learnt_of_the_failure_in_any_way),
        GPU_TEST(a_later_success_does_not_release_the_stream_from_a_mismatch),
        GPU_TEST(a_call_behind_a_held_one_does_not_keep_the_program_from_being_told),
        GPU_TEST(one_transfers_error_releases_the_streams_of_all_that_have_failed),
        GPU_TEST(transfers_batches_and_sets_hold_their_streams_too),
        GPU_TEST(freeing_a_set_tells_the_program_nothing_and_releases_no_stream),
        GPU_TEST(a_batch_returns_the_failure_that_releases_a_stream_before_a_lesser_one),
        GPU_TEST(a_program_that_never_asks_is_ended_with_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

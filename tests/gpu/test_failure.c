/* Whatever fails, the program can read the error, and every stream goes on once it has. */
#include <fcntl.h>
#include <sys/eventfd.h>

#include "base/driver.h"
#include "libclient/core/channel.h"
#include "shm/doorbell.h"
#include "tests/gpu/fixture.h"

enum { FLOATS = 5000, WAITING = 0, GO = 1, DONE = 2, REFUSED = 3 };
#define SEVERAL_ROUNDS_FLOATS (FIXTURE_STAGING_BYTES * 2 / sizeof(float))

/* Odd ranks stage, so that streams are caught at both kinds of wait. */
static struct vector warm_vector(const struct rank_gpu *rank_gpu) {
    struct vector vector = vector_new(rank_gpu, SEVERAL_ROUNDS_FLOATS, rank_gpu->self->index % 2);
    OK(vector_round_trip(rank_gpu, rank_gpu->self->group, &vector));
    return vector;
}

/* Leaves more operations on the stream than the ring holds, and then asks for the outcome. */
static int await_release(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    gradbus_group *group = rank_gpu->self->group;
    for (int count = 0; count < (rank_gpu->self->index % 2 ? 3 : RING_ENTRIES + 5); count++)
        vector_sum(group, vector, &rank_gpu->on_stream);
    shared->counters[WAITING]++;
    int status = gradbus_sync_channel(group, NULL);
    CU(cuStreamSynchronize(rank_gpu->stream));
    return status;
}

static void lose_the_last_rank(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    if (self->index == 2) {
        shared->counters[WAITING]++;
        pause();
    }
    FAILS(await_release(&rank_gpu, &vector), GRADBUS_EPEER_LOST,
          "#%d on group \"world\": rank 2 (pid", fixture_call_number(2));
    FAILS(vector_sum(self->group, &vector, &rank_gpu.on_stream), GRADBUS_EPEER_LOST, "died");
    gradbus_group *survivors;
    OK(gradbus_shrink(self->group, &survivors, NULL));
    gradbus_leave(self->group);
    OK(vector_round_trip(&rank_gpu, survivors, &vector));
}

TEST(a_dead_rank_releases_every_stream_and_the_survivors_go_on) {
    team_start(3, lose_the_last_rank);
    AWAIT(shared->counters[WAITING] == 3);
    team_signal(2, SIGKILL);
    team_finish();
}

static bool last_rank_calls;

static void time_out(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct gate gate = gate_new();
    if (self->index == 2) {
        gate_close(&gate, rank_gpu.stream);
        if (last_rank_calls)
            OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        shared->counters[GO]++;
        AWAIT(shared->counters[DONE] == 2);
        gate_open(&gate);
        FAILS(gradbus_group_status(self->group), GRADBUS_ETIMEOUT, "rank 2");
        CU(cuStreamSynchronize(rank_gpu.stream));
        return;
    }
    /* Only rank 0 times out, and only once rank 1's stream is waiting. */
    AWAIT(shared->counters[GO] && (self->index || shared->counters[WAITING]));
    rank_gpu.on_stream.timeout_ms = self->index ? 0 : 1500;
    int status = await_release(&rank_gpu, &vector);
    FAILS(status, GRADBUS_ETIMEOUT, "rank 2 (pid %d) to %s", shared->pids[2],
          last_rank_calls ? "get there" : "call it");
    if (last_rank_calls)
        FAILS(status, GRADBUS_ETIMEOUT, "rank 2 is waiting for its GPU");
    shared->counters[DONE]++;
}

TEST(a_timeout_releases_every_stream_and_names_the_rank) {
    for (int calls = 0; calls < 2; calls++) {
        last_rank_calls = calls;
        team_run(3, time_out);
    }
}

static void outlive_the_daemon(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    if (self->index < 2) {
        FAILS(await_release(&rank_gpu, &vector), GRADBUS_EDAEMON_LOST, "daemon");
        shared->counters[DONE]++;
        return;
    }
    shared->counters[WAITING]++;
    AWAIT(shared->counters[DONE] == 2);
    vector_download(&vector, rank_gpu.stream);
    vector_check(&vector, rank_gpu.stream, self->size);
}

TEST(a_dead_daemon_releases_every_stream_and_buffers_keep_their_contents) {
    static const int signals[] = {SIGKILL, SIGTERM};
    for (size_t index = 0; index < ARRAY_LENGTH(signals); index++) {
        fixture_restart_daemon(NULL);
        team_start(3, outlive_the_daemon);
        AWAIT(shared->counters[WAITING] == 3);
        daemon_signal(signals[index]);
        team_finish();
    }
}

static void disagree_on_the_count(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct vector shorter = vector;
    shorter.count -= (size_t)self->index;
    gradbus_request *request;
    gradbus_call call = rank_gpu.on_stream;
    call.request = &request;
    OK(vector_sum(self->group, &shorter, &call));
    FAILS(gradbus_wait(request), GRADBUS_EMISMATCH, "elements");
    CU(cuStreamSynchronize(rank_gpu.stream));
    OK(vector_round_trip(&rank_gpu, self->group, &vector));

    /* With no request, the group fails, and a later operation's success cannot hide it. */
    const gradbus_call on_channel = {.flags = GRADBUS_CALL_CHANNEL_STREAM};
    OK(vector_sum(self->group, &shorter, &on_channel));
    vector_sum(self->group, &vector, &on_channel);
    gradbus_sync_channel(self->group, &rank_gpu.on_stream);
    FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EMISMATCH, "elements");
    FAILS(gradbus_group_status(self->group), GRADBUS_EMISMATCH, "allreduce #%d",
          fixture_call_number(4));
    CU(cuStreamSynchronize(rank_gpu.stream));
}

TEST(a_mismatch_releases_the_stream_and_reaches_the_caller) {
    fixture_need_recoverable_mismatch();
    team_run(2, disagree_on_the_count);
}

static void leave_at_once(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, SEVERAL_ROUNDS_FLOATS, self->index % 2);
    vector_sum_and_leave(&rank_gpu, &vector, 15);
}

TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there) {
    fixture_setenv("CUDASIM_DELAY_US", "3000");
    team_run(3, leave_at_once);
}

static struct rank join_other_job(void) {
    struct rank other = {.size = 1};
    gradbus_join_options options = join_options(NULL, 0, 1);
    OK(gradbus_connect(&(gradbus_connect_options){.job = "other"}, &other.client));
    OK(gradbus_join(other.client, &options, &other.group));
    return other;
}

static void go_on_without_the_worker(const struct rank_gpu *rank_gpu, const struct vector *vector) {
    gradbus_group *group = rank_gpu->self->group;
    FAILS(vector_sum(group, vector, NULL), GRADBUS_EDEVICE, "a new one gets a new worker");
    require_working(group);
    gradbus_group *fresh;
    OK(gradbus_split(group, 0, 0, &fresh, NULL));
    OK(vector_round_trip(rank_gpu, fresh, vector));
}

static void lose_the_worker(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    struct gate gate = gate_new();
    pid_t worker;
    if (self->index == 0) {
        REQUIRE(daemon_workers(&worker) == 1);
        struct rank other = join_other_job();
        struct rank_gpu other_rank_gpu = rank_gpu_take(&other);
        struct vector other_vector = warm_vector(&other_rank_gpu);
        gate_close(&gate, rank_gpu.stream);
        OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        AWAIT(shared->counters[WAITING] == 2);
        kill(worker, SIGKILL);
        AWAIT(shared->counters[DONE] == 2);
        gate_open(&gate);
        FAILS(gradbus_group_status(self->group), GRADBUS_EDEVICE, "GPU worker");
        OK(vector_round_trip(&other_rank_gpu, other.group, &other_vector));
        gradbus_disconnect(other.client);
    } else {
        OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        shared->counters[WAITING]++;
        AWAIT(gradbus_group_status(self->group) < 0);
        FAILS(gradbus_group_status(self->group), GRADBUS_EDEVICE, "was killed by signal 9");
        CU(cuStreamSynchronize(rank_gpu.stream));
        shared->counters[DONE]++;
    }
    FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EDEVICE, "GPU worker");
    go_on_without_the_worker(&rank_gpu, &vector);
}

TEST(a_killed_worker_costs_only_its_jobs_gpu_operations) {
    fixture_need_worker("fails apart from its group");
    team_run(3, lose_the_worker);
}

static void be_ahead_when_the_worker_dies(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    pid_t worker;
    if (self->index == 0) {
        AWAIT(shared->counters[WAITING]);
        OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
        REQUIRE(daemon_workers(&worker) == 1);
        kill(worker, SIGKILL);
        AWAIT(gradbus_group_status(self->group) < 0);
        CU(cuStreamSynchronize(rank_gpu.stream));
        FAILS(gradbus_sync_channel(self->group, &rank_gpu.on_stream), GRADBUS_EDEVICE, "signal 9");
        FAILS(gradbus_sync_channel(self->group, NULL), GRADBUS_EDEVICE, "out of step");
        shared->counters[DONE]++;
    }
    shared->counters[WAITING]++;
    AWAIT(shared->counters[DONE]);
    gradbus_group *fresh;
    OK(gradbus_shrink(self->group, &fresh, NULL));
    OK(vector_round_trip(&rank_gpu, fresh, &vector));
}

TEST(a_call_that_the_others_never_make_does_not_hide_the_workers_death) {
    fixture_need_worker("fails apart from its group");
    team_run(2, be_ahead_when_the_worker_dies);
}

static void lose_memory_with_the_worker(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    pid_t worker;
    REQUIRE(daemon_workers(&worker) == 1);
    kill(worker, SIGKILL);
    AWAIT(gradbus_group_status(self->group) == GRADBUS_EDEVICE);
    gradbus_group *group;
    OK(gradbus_split(self->group, 0, 0, &group, NULL));
    FAILS(vector_sum(group, &vector, NULL), GRADBUS_EDEVICE, "lost with an earlier GPU worker");
    OK(gradbus_free(self->client, vector.device));
    OK(gradbus_split(self->group, 0, 0, &group, NULL));
    vector = vector_new(&rank_gpu, FLOATS, false);
    OK(vector_round_trip(&rank_gpu, group, &vector));
}

TEST(buffers_shared_by_ipc_handle_are_lost_with_their_worker) {
    fixture_need_worker("fails apart from its group");
    fixture_restart_daemon("--gpu-sharing=ipc");
    team_run(1, lose_memory_with_the_worker);
}

static void meet_a_fault(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take_on(self, 0);
    struct vector vector = vector_new(&rank_gpu, FLOATS, self->index % 2);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    FAILS(vector_round_trip(&rank_gpu, self->group, &vector), GRADBUS_EDEVICE,
          "CUDA_ERROR_ILLEGAL_ADDRESS");
    go_on_without_the_worker(&rank_gpu, &vector);
}

TEST(a_sticky_error_ends_the_worker_and_nothing_else) {
    fixture_need_worker("fails apart from its group");
    fixture_need_simulator("make a kernel fault");
    fixture_restart_daemon_with("CUDASIM_FAIL", "cuLaunchKernel:2:700");
    team_run(2, meet_a_fault);
    daemon_await_log("CUDA_ERROR_ILLEGAL_ADDRESS");
}

static void time_out_under_a_kernel(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, false);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    close(open(fixture_path("stall"), O_CREAT | O_WRONLY, 0600));
    vector_upload(&vector, rank_gpu.stream);
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    AWAIT(access(fixture_path("stall.reached"), F_OK) == 0);
    FAILS(gradbus_sync_channel(self->group, &(gradbus_call){.timeout_ms = 100}), GRADBUS_ETIMEOUT,
          "the job's GPU worker to run it");
    CU(cuStreamSynchronize(rank_gpu.stream));
    gradbus_group *group;
    OK(gradbus_shrink(self->group, &group, NULL));
    FAILS(vector_sum(group, &vector, NULL), GRADBUS_EQUARANTINED, "quarantined");
    unlink(fixture_path("stall"));
    AWAIT(gradbus_reclaim(self->client, vector.device) == 0);
    OK(vector_round_trip(&rank_gpu, group, &vector));
}

TEST(a_buffer_under_a_kernel_that_is_still_running_is_quarantined) {
    fixture_need_worker("writes to other ranks' buffers");
    fixture_need_simulator("hold a kernel up");
    fixture_restart_daemon_with("CUDASIM_STALL", fixture_path("stall"));
    team_run(1, time_out_under_a_kernel);
}

/* Rank 0's GPU runs the kernel, which writes to rank 1's. */
static void replace_a_buffer_under_a_kernel(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    device_new(&rank_gpu, 1, false);
    struct vector vector = vector_new(&rank_gpu, 100, false);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    OK(gradbus_barrier(self->group, NULL));
    close(open(fixture_path("stall"), O_CREAT | O_WRONLY, 0600));
    OK(vector_sum(self->group, &vector, &rank_gpu.on_stream));
    AWAIT(access(fixture_path("stall.reached"), F_OK) == 0);
    OK(gradbus_abort(self->group, NULL));
    gradbus_leave(self->group);
    shared->counters[WAITING]++;
    AWAIT(shared->counters[WAITING] == 2);
    if (self->index == 0) {
        /* Leaves time for an allocation that wrongly does not wait for the kernel. */
        for (int look = 0; look < 500 && !shared->counters[DONE]; look++)
            usleep(1000);
        unlink(fixture_path("stall"));
        return;
    }
    OK(gradbus_free(self->client, vector.device));
    usleep(50000); /* lets the daemon forget the group, which is the case of interest */
    vector.device = (float *)device_new(&rank_gpu, sizeof(float[100]), false);
    shared->counters[DONE]++;
    void *behind_the_kernel;
    OK(gradbus_alloc(self->client, 1, 0, &behind_the_kernel));
    vector_download(&vector, rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
    for (size_t index = 0; index < vector.count; index++)
        REQUIRE_THAT(vector.output[index] == 0, "a late kernel wrote to a new buffer");
}

TEST(a_late_kernel_cannot_reach_a_new_buffer_even_once_its_group_has_gone) {
    fixture_need_worker("writes to other ranks' buffers");
    fixture_need_simulator("hold a kernel up");
    fixture_restart_daemon_with("CUDASIM_STALL", fixture_path("stall"));
    team_run(2, replace_a_buffer_under_a_kernel);
}

static void jam_the_doorbell(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    warm_vector(&rank_gpu);
    pid_t worker;
    REQUIRE(daemon_workers(&worker) == 1);
    kill(worker, SIGSTOP);
    int doorbell = self->group->channels[0]->streams.doorbell;
    eventfd_t rings;
    eventfd_read(doorbell, &rings);
    REQUIRE(eventfd_write(doorbell, UINT64_MAX - 1) == 0 && fcntl(doorbell, F_SETFL, 0) == 0);
    OK(gradbus_abort(self->group, NULL));
    struct rank other = join_other_job();
    require_working(other.group);
    gradbus_disconnect(other.client);
    kill(worker, SIGKILL);
}

TEST(a_client_cannot_block_the_daemon_through_the_workers_doorbell) {
    team_run(1, jam_the_doorbell);
}

static const char *reason;

static void be_refused(struct rank *self) {
    void *buffer;
    FAILS(gradbus_alloc(self->client, 8, 0, &buffer), GRADBUS_EUNSUPPORTED, "%s", reason);
    FAILS(gradbus_barrier(self->group, &(gradbus_call){.flags = GRADBUS_CALL_STREAM}),
          GRADBUS_EUNSUPPORTED, "%s", reason);
    require_working(self->group);
}

TEST(without_a_usable_driver_host_work_goes_on_and_gpu_requests_say_why) {
    fixture_need_simulator("change the driver");
    reason = "the GPU driver is too old: it supports CUDA 11.4";
    fixture_restart_daemon_with("CUDASIM_DRIVER_VERSION", "11040");
    team_run(2, be_refused);
    reason = "CUDA_ERROR_NO_DEVICE";
    fixture_restart_daemon_with("CUDASIM_GPUS", "0");
    team_run(2, be_refused);
    reason = "the GPU driver is too old: it supports CUDA 10.2";
    fixture_restart_daemon(NULL);
    fixture_setenv("CUDASIM_DRIVER_VERSION", "10020");
    team_run(2, be_refused);
}

/* Makes only calls that are not under test, or whose failure it can pass over. */
static void try_everything(struct rank *self) {
    float *buffer;
    int status = gradbus_alloc(self->client, sizeof(float[FLOATS]), self->index, (void **)&buffer);
    gradbus_call call = {.flags = GRADBUS_CALL_STREAM, .timeout_ms = 20000};
    for (int turn = 0; turn < 2 && status == 0; turn++) {
        status = gradbus_sync_compute(self->group, NULL);
        if (status == 0)
            status = gradbus_allreduce(self->group, buffer, buffer, FLOATS, GRADBUS_F32,
                                       GRADBUS_SUM, turn ? &call : NULL);
    }
    if (status == 0)
        status = gradbus_sync_channel(self->group, NULL);
    REQUIRE_THAT(status != GRADBUS_ETIMEOUT && status != GRADBUS_EPROTOCOL &&
                     status != GRADBUS_EDAEMON_LOST,
                 "%s", gradbus_last_error());
    shared->counters[REFUSED] += status < 0;
}

TEST(any_driver_call_may_fail) {
    fixture_need_simulator("make a call fail");
#define NAME(function) #function,
    static const char *const names[] = {DRIVER_FUNCTIONS(NAME)};
    int refusals = 0;
    for (size_t index = 0; index < 2 * ARRAY_LENGTH(names); index++) {
        if (index % 2) {
            fixture_restart_daemon(NULL);
            fixture_setenv("CUDASIM_FAIL", names[index / 2]);
        } else {
            fixture_restart_daemon_with("CUDASIM_FAIL", names[index / 2]);
        }
        team_run(2, try_everything);
        refusals += shared->counters[REFUSED] > 0;
    }
    assert_true(refusals > 30);
}

static void forge_descriptors(struct rank *self) {
    const uint8_t sum = KIND_ALLREDUCE;
    const struct descriptor forgeries[] = {
        {32 * MIB + 1, TAG_GPU, .kind = sum, .dtype = GRADBUS_U8},
        {1, TAG_GPU, .recv = 32 * MIB, .kind = sum},
        {1, TAG_GPU, .recv = 2, .kind = sum, .dtype = GRADBUS_F32},
        {1, TAG_GPU, .send = place_make(MAX_GPU_BLOCKS, 0), .kind = sum},
        {1, TAG_GPU, .kind = sum, .op = OP_COUNT},
        {1, 0, .kind = sum},
    };
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = warm_vector(&rank_gpu);
    for (size_t index = 0; index < ARRAY_LENGTH(forgeries); index++) {
        gradbus_group *group;
        OK(gradbus_split(self->group, 0, 0, &group, NULL));
        OK(gradbus_sync_compute(group, NULL));
        struct channel *channel = group->channels[0];
        struct descriptor descriptor = forgeries[index];
        descriptor.flags = DESCRIPTOR_STREAM;
        channel->streams.signals->slots[0][0].ready = 1;
        ring_entry(&channel->map, 0, FIRST_SEQUENCE)->lane = lane_make(FIRST_SEQUENCE, 0);
        ring_entry_publish(ring_entry(&channel->map, 0, FIRST_SEQUENCE), FIRST_SEQUENCE,
                           &descriptor);
        signals_call_worker(channel->streams.signals, channel->streams.doorbell, FIRST_SEQUENCE);
        AWAIT(gradbus_group_status(group) < 0);
        FAILS(gradbus_group_status(group), GRADBUS_EPROTOCOL, "#1 on group");
        gradbus_leave(group);
    }
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
}

TEST(a_forged_descriptor_fails_its_group_and_never_reaches_a_kernel) {
    team_run(1, forge_descriptors);
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    const struct CMUnitTest tests[] = {
        GPU_TEST(a_dead_rank_releases_every_stream_and_the_survivors_go_on),
        GPU_TEST(a_timeout_releases_every_stream_and_names_the_rank),
        GPU_TEST(a_dead_daemon_releases_every_stream_and_buffers_keep_their_contents),
        GPU_TEST(a_mismatch_releases_the_stream_and_reaches_the_caller),
        GPU_TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there),
        GPU_TEST(a_killed_worker_costs_only_its_jobs_gpu_operations),
        GPU_TEST(a_call_that_the_others_never_make_does_not_hide_the_workers_death),
        GPU_TEST(buffers_shared_by_ipc_handle_are_lost_with_their_worker),
        GPU_TEST(a_sticky_error_ends_the_worker_and_nothing_else),
        GPU_TEST(a_buffer_under_a_kernel_that_is_still_running_is_quarantined),
        GPU_TEST(a_late_kernel_cannot_reach_a_new_buffer_even_once_its_group_has_gone),
        GPU_TEST(a_client_cannot_block_the_daemon_through_the_workers_doorbell),
        GPU_TEST(without_a_usable_driver_host_work_goes_on_and_gpu_requests_say_why),
        GPU_TEST(any_driver_call_may_fail),
        GPU_TEST(a_forged_descriptor_fails_its_group_and_never_reaches_a_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

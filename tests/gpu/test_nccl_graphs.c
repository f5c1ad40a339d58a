/* CUDA graphs through the NCCL shim, captured as PyTorch's ProcessGroupNCCL does it. */
#include <nccl.h>
#include <pthread.h>
#include <sys/mman.h>

#include "tests/gpu/fixture.h"

enum { FLOATS = 40000, RANKS = 2, HAS_ID = 0, REPLAYED = 1 };

#define NCCL_GIVES(call, expected, text)                                                        \
    REQUIRE_THAT((call) == (expected) && strstr(ncclGetLastError(NULL), text), "%s: %s", #call, \
                 ncclGetLastError(NULL))
#define NCCL(call) NCCL_GIVES(call, ncclSuccess, "")

static ncclUniqueId *id;

static ncclComm_t communicator_new(const struct rank *self) {
    if (self->index == 0) {
        NCCL(ncclGetUniqueId(id));
        shared->counters[HAS_ID]++;
    }
    AWAIT(shared->counters[HAS_ID]);
    ncclComm_t communicator;
    NCCL(ncclCommInitRank(&communicator, self->size, *id, self->index));
    return communicator;
}

static ncclComm_t duplicate(ncclComm_t communicator) {
    ncclComm_t copy;
    NCCL(ncclCommSplit(communicator, 0, 0, &copy, NULL));
    return copy;
}

static void begin_capture(CUstream stream) {
    CU(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static CUgraphExec end_capture(CUstream stream) {
    CUgraph graph;
    CUgraphExec executable;
    CU(cuStreamEndCapture(stream, &graph));
    CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
    return executable;
}

static void follow(CUstream later, CUstream earlier) {
    CUevent event;
    CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    CU(cuEventRecord(event, earlier));
    CU(cuStreamWaitEvent(later, event, 0));
    CU(cuEventDestroy(event));
}

static ncclResult_t sum(const struct vector *vector, ncclComm_t communicator, CUstream stream) {
    return ncclAllReduce(vector->device, vector->device, vector->count, ncclFloat, ncclSum,
                         communicator, stream);
}

static CUgraphExec capture_round_trip(const struct vector *vector, ncclComm_t communicator,
                                      CUstream stream) {
    begin_capture(stream);
    vector_upload(vector, stream);
    NCCL(sum(vector, communicator, stream));
    vector_download(vector, stream);
    return end_capture(stream);
}

static ncclResult_t state_of(ncclComm_t communicator) {
    ncclResult_t state;
    NCCL(ncclCommGetAsyncError(communicator, &state));
    return state;
}

static void *watch_once(void *communicator) {
    NCCL(state_of(communicator));
    return NULL;
}

static void *watch_until_failure(void *communicator) {
    AWAIT(state_of(communicator) != ncclSuccess);
    return NULL;
}

static void run_watchdog(void *(*watch)(void *), ncclComm_t communicator) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, watch, communicator) == 0);
    pthread_join(thread, NULL);
}

/* One call by itself, one group on one communicator, and one on two, on a stream of NCCL's own. */
static void capture_calls_and_groups(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    CUstream side = stream_new();
    ncclComm_t first = communicator_new(self);
    ncclComm_t second = duplicate(first);
    struct vector vectors[5];
    for (size_t index = 0; index < ARRAY_LENGTH(vectors); index++)
        vectors[index] = vector_new(&rank_gpu, index % 2 ? 500 : FLOATS, true);
    NCCL(ncclMemAlloc((void **)&vectors[0].device, FLOATS * sizeof(float)));
    begin_capture(rank_gpu.stream);
    for (size_t index = 0; index < ARRAY_LENGTH(vectors); index++)
        vector_upload(&vectors[index], rank_gpu.stream);
    follow(side, rank_gpu.stream);
    NCCL(sum(&vectors[0], first, side));
    for (size_t index = 1; index < ARRAY_LENGTH(vectors); index += 2) {
        NCCL(ncclGroupStart());
        NCCL(sum(&vectors[index], first, side));
        NCCL(sum(&vectors[index + 1], index == 1 ? first : second, side));
        NCCL(ncclGroupEnd());
    }
    run_watchdog(watch_once, first);
    follow(rank_gpu.stream, side);
    for (size_t index = 0; index < ARRAY_LENGTH(vectors); index++)
        vector_download(&vectors[index], rank_gpu.stream);
    CUgraphExec graph = end_capture(rank_gpu.stream);
    for (int turn = 0; turn < 3; turn++) {
        CU(cuGraphLaunch(graph, rank_gpu.stream));
        for (size_t index = 0; index < ARRAY_LENGTH(vectors); index++)
            vector_check(&vectors[index], rank_gpu.stream, RANKS);
        NCCL(sum(&vectors[1], first, rank_gpu.stream));
    }
    NCCL(ncclCommDestroy(second));
    NCCL(ncclCommDestroy(first));
}

TEST(calls_and_groups_are_replayed) {
    team_run(RANKS, capture_calls_and_groups);
}

static void destroy_behind_replays(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    ncclComm_t communicator = communicator_new(self);
    CUgraphExec graph = capture_round_trip(&vector, communicator, rank_gpu.stream);
    for (int count = 0; count < 10; count++)
        CU(cuGraphLaunch(graph, rank_gpu.stream));
    NCCL(ncclCommDestroy(communicator));
    vector_check(&vector, rank_gpu.stream, RANKS);
}

TEST(destroying_a_communicator_waits_for_its_queued_replays) {
    team_run(RANKS, destroy_behind_replays);
}

static void capture_what_needs_the_host(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    CUstream stream = rank_gpu.stream;
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    ncclComm_t communicator = communicator_new(self);
    ncclComm_t copies[] = {duplicate(communicator), duplicate(communicator)};
    ncclRedOp_t op;
    NCCL(ncclRedOpCreatePreMulSum(&op, vector.device, ncclFloat, ncclScalarDevice, copies[1]));
    begin_capture(stream);
    NCCL_GIVES(ncclBcast(vector.input, 1, ncclFloat, 0, copies[0], stream), ncclInvalidUsage,
               "cannot hold a call on host memory");
    NCCL_GIVES(ncclAllReduce(vector.device, vector.device, 1, ncclFloat, op, copies[1], stream),
               ncclInvalidUsage, "cannot hold a sum whose scalar is on the device");
    NCCL(ncclGroupStart());
    NCCL(ncclSend(vector.device, 1, ncclFloat, !self->index, communicator, stream));
    NCCL(ncclRecv(vector.device + 1, 1, ncclFloat, !self->index, communicator, stream));
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage, "cannot hold a transfer");
    end_capture(stream);
    CU(cuGraphLaunch(capture_round_trip(&vector, communicator, stream), stream));
    vector_check(&vector, stream, RANKS);
    NCCL(ncclCommDestroy(communicator));
}

TEST(what_needs_the_host_is_refused) {
    team_run(RANKS, capture_what_needs_the_host);
}

static bool finalizes;

static void replay_without_the_last_rank(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, true);
    ncclComm_t communicator = communicator_new(self);
    CUgraphExec graph = capture_round_trip(&vector, communicator, rank_gpu.stream);
    if (self->index == 0)
        CU(cuGraphLaunch(graph, rank_gpu.stream));
    shared->counters[REPLAYED]++;
    while (self->index == 1)
        pause();
    if (finalizes) {
        NCCL_GIVES(ncclCommFinalize(communicator), ncclRemoteError, "rank 1 (pid");
    } else {
        run_watchdog(watch_until_failure, communicator);
        usleep(50000);
        REQUIRE(cuStreamQuery(rank_gpu.stream) == CUDA_ERROR_NOT_READY);
        NCCL_GIVES(state_of(communicator), ncclRemoteError, "rank 1 (pid");
    }
    CU(cuStreamSynchronize(rank_gpu.stream));
    NCCL(ncclCommAbort(communicator));
}

static void kill_the_last_rank(void) {
    team_start(RANKS, replay_without_the_last_rank);
    AWAIT(shared->counters[REPLAYED] == RANKS);
    team_signal(1, SIGKILL);
    team_finish();
}

TEST(a_failed_replay_is_an_asynchronous_error) {
    finalizes = false;
    kill_the_last_rank();
}

TEST(finalizing_reports_a_failed_replay) {
    finalizes = true;
    kill_the_last_rank();
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("GRADBUS_GPU_ENGINE", "ranks", 0);
    id = mmap(NULL, sizeof *id, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(id != MAP_FAILED);
    const struct CMUnitTest tests[] = {
        GPU_TEST(calls_and_groups_are_replayed),
        GPU_TEST(destroying_a_communicator_waits_for_its_queued_replays),
        GPU_TEST(what_needs_the_host_is_refused),
        GPU_TEST(a_failed_replay_is_an_asynchronous_error),
        GPU_TEST(finalizing_reports_a_failed_replay),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

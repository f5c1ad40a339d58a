/* A program for the real NCCL, which knows nothing of gradbus, and checks every result.
 *
 *   nccl_program host|gpu SCENARIO ID_FILE [RANK SIZE]
 *
 * Rank 0 writes the unique id to the file. Without the last two, RANK and WORLD_SIZE give them.
 */
#include <fcntl.h>
#include <nccl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "base/driver.h"
#include "tests/support/reference.h"
#include "tests/support/require.h"

#define FAILS(call, expected, text)                                                           \
    do {                                                                                      \
        ncclResult_t result_ = (call);                                                        \
        REQUIRE_THAT(result_ == (expected) && strstr(ncclGetLastError(NULL), text),           \
                     "rank %d: %s gave \"%s\": %s", rank, #call, ncclGetErrorString(result_), \
                     ncclGetLastError(NULL));                                                 \
    } while (0)
#define NCCL(call) FAILS(call, ncclSuccess, "")
#define CUDA(function, ...) REQUIRE_THAT(DRIVER(function, __VA_ARGS__) == 0, "%s", error_text())

enum { MOST_RANKS = 8, COUNT = 3001, BYTES = MOST_RANKS * COUNT * 8 };

static int rank, size;
static bool is_on_gpu;
static CUstream stream;
static const char *id_file;
/* `out` is from ncclMemAlloc, and the others are ordinary memory. */
static char *in, *out, *scalar, *shadow;

static char *allocate(void) {
    CUdeviceptr address = 0;
    if (is_on_gpu)
        CUDA(cuMemAlloc, &address, BYTES);
    return is_on_gpu ? pointer_of(address) : malloc(BYTES);
}

static void copy(void *to, const void *from, size_t bytes) {
    if (!is_on_gpu) {
        memcpy(to, from, bytes);
        return;
    }
    CUDA(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
    CUDA(cuStreamSynchronize, stream);
}

static int32_t number_of(int from, size_t index) {
    return 100000 * from + (int32_t)index;
}

static void fill(char *buffer, int from) {
    for (size_t index = 0; index < (size_t)MOST_RANKS * COUNT; index++)
        ((int32_t *)shadow)[index] = number_of(from, index);
    copy(buffer, shadow, BYTES);
}

/* That cell of the buffer holds that rank's cell `first`. */
static void expect_cell(const char *buffer, int cell, int from, int first) {
    copy(shadow, buffer, BYTES);
    for (size_t index = 0; index < COUNT; index++)
        REQUIRE_THAT(((int32_t *)shadow)[(size_t)cell * COUNT + index] ==
                         number_of(from, (size_t)first * COUNT + index),
                     "element %zu of cell %d is wrong on rank %d", index, cell, rank);
}

static void expect_sum(const char *buffer, int ranks, int cell) {
    copy(shadow, buffer, BYTES);
    for (size_t index = 0; index < COUNT; index++)
        REQUIRE(((int32_t *)shadow)[index] == ranks * number_of(0, (size_t)cell * COUNT + index) +
                                                  number_of(ranks * (ranks - 1) / 2, 0));
}

static void require_working(ncclComm_t comm, int ranks) {
    int own;
    int count;
    NCCL(ncclCommUserRank(comm, &own));
    NCCL(ncclCommCount(comm, &count));
    REQUIRE(count == ranks);
    fill(in, own);
    NCCL(ncclAllReduce(in, out, COUNT, ncclInt32, ncclSum, comm, stream));
    expect_sum(out, ranks, 0);
}

static ncclUniqueId share_id(void) {
    ncclUniqueId id;
    if (rank == 0)
        NCCL(ncclGetUniqueId(&id));
    int fd = open(id_file, O_RDWR | O_CREAT, 0600);
    REQUIRE(fd >= 0 && (rank != 0 || write(fd, &id, sizeof id) == sizeof id));
    while (pread(fd, &id, sizeof id, 0) != sizeof id)
        usleep(1000);
    close(fd);
    return id;
}

static void reduce_one_way(ncclComm_t comm, ncclDataType_t type, gradbus_dtype dtype, int way) {
    static const ncclRedOp_t ops[] = {[GRADBUS_SUM] = ncclSum,
                                      [GRADBUS_PROD] = ncclProd,
                                      [GRADBUS_MIN] = ncclMin,
                                      [GRADBUS_MAX] = ncclMax,
                                      [GRADBUS_AVG] = ncclAvg};
    bool is_weighted = way >= (int)ARRAY_LENGTH(ops);
    uint64_t weights[MOST_RANKS];
    uint64_t inputs[MOST_RANKS];
    for (int from = 0; from < size; from++)
        weights[from] = reference_input(dtype, 99, (uint32_t)from, (size_t)way);
    ncclRedOp_t op = is_weighted ? ncclSum : ops[way];
    if (is_weighted)
        NCCL(ncclRedOpCreatePreMulSum(&op, way % 2 ? (void *)&weights[rank] : scalar, type,
                                      way % 2 ? ncclScalarHostImmediate : ncclScalarDevice, comm));
    copy(scalar, &weights[rank], sizeof *weights);
    for (size_t index = 0; index < COUNT; index++)
        element_write(dtype, shadow, index,
                      reference_input(dtype, (uint64_t)way, (uint32_t)rank, index));
    copy(in, shadow, BYTES);
    NCCL(ncclAllReduce(in, out, COUNT, type, op, comm, stream));
    if (is_weighted)
        NCCL(ncclRedOpDestroy(op, comm));
    copy(shadow, out, BYTES);
    for (size_t index = 0; index < COUNT; index++) {
        for (int from = 0; from < size; from++)
            inputs[from] = reference_input(dtype, (uint64_t)way, (uint32_t)from, index);
        uint64_t expected = is_weighted
                                ? reference_weigh(dtype, dtype, inputs, weights, (uint32_t)size)
                                : reference_reduce(dtype, (gradbus_op)way, inputs, (uint32_t)size);
        REQUIRE_THAT(element_read(dtype, shadow, index) == expected,
                     "type %d, way %d: element %zu is wrong", type, way, index);
    }
}

static void reduce_every_way(ncclComm_t comm) {
    static const gradbus_dtype dtypes[ncclNumTypes] = {
        [ncclInt8] = GRADBUS_I8,           [ncclUint8] = GRADBUS_U8,
        [ncclInt32] = GRADBUS_I32,         [ncclUint32] = GRADBUS_U32,
        [ncclInt64] = GRADBUS_I64,         [ncclUint64] = GRADBUS_U64,
        [ncclFloat16] = GRADBUS_F16,       [ncclFloat32] = GRADBUS_F32,
        [ncclFloat64] = GRADBUS_F64,       [ncclBfloat16] = GRADBUS_BF16,
        [ncclFloat8e4m3] = GRADBUS_F8E4M3, [ncclFloat8e5m2] = GRADBUS_F8E5M2};
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
        for (int way = 0; way < ncclNumOps + 2; way++)
            reduce_one_way(comm, type, dtypes[type], way);
}

static void call_every_collective(ncclComm_t comm) {
    int root = size - 1;
    fill(in, rank);
    NCCL(ncclReduce(in, rank == root ? out : NULL, COUNT, ncclInt32, ncclSum, root, comm, stream));
    if (rank == root)
        expect_sum(out, size, 0);
    NCCL(ncclReduceScatter(in, out, COUNT, ncclInt32, ncclSum, comm, stream));
    expect_sum(out, size, rank);
    NCCL(ncclBroadcast(rank == root ? in : NULL, out, COUNT, ncclInt32, root, comm, stream));
    expect_cell(out, 0, root, 0);
    NCCL(ncclAlltoAll(in, out, COUNT, ncclInt32, comm, stream));
    for (int from = 0; from < size; from++)
        expect_cell(out, from, from, rank);
    NCCL(ncclScatter(rank == root ? in : NULL, out, COUNT, ncclInt32, root, comm, stream));
    expect_cell(out, 0, root, rank);
    NCCL(ncclGather(in, rank == root ? out : NULL, COUNT, ncclInt32, root, comm, stream));
    for (int from = 0; rank == root && from < size; from++)
        expect_cell(out, from, from, 0);
    fill(out, -1);
    NCCL(pncclAllGather(in, out, COUNT, ncclInt32, comm, stream));
    for (int from = 0; from < size; from++)
        expect_cell(out, from, from, 0);
    NCCL(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclSum, comm, stream));
    NCCL(ncclBcast(in, COUNT, ncclInt32, root, comm, stream));
    expect_cell(in, 0, root, 0);
}

static void exchange_in_a_group(ncclComm_t comm) {
    const size_t cell_bytes = COUNT * sizeof(int32_t);
    fill(in, rank);
    NCCL(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) {
        NCCL(ncclGroupStart());
        NCCL(ncclSend(in + (size_t)peer * cell_bytes, COUNT, ncclInt32, peer, comm, stream));
        NCCL(ncclRecv(out + (size_t)peer * cell_bytes, COUNT, ncclInt32, peer, comm, stream));
        NCCL(ncclGroupEnd());
    }
    NCCL(ncclGroupEnd());
    for (int from = 0; from < size; from++)
        expect_cell(out, from, from, rank);
    if (rank > 0)
        NCCL(ncclRecv(in, COUNT, ncclInt32, rank - 1, comm, stream));
    if (rank + 1 < size)
        NCCL(ncclSend(in, COUNT, ncclInt32, rank + 1, comm, stream));
    expect_cell(in, 0, 0, 0);
}

static void derive(ncclComm_t comm) {
    ncclComm_t part;
    int own;
    NCCL(ncclCommSplit(comm, rank ? 7 : NCCL_SPLIT_NOCOLOR, -rank, &part, NULL));
    REQUIRE(!part == !rank);
    if (part) {
        NCCL(ncclCommUserRank(part, &own));
        REQUIRE(own == size - 1 - rank);
        require_working(part, size - 1);
        NCCL(ncclCommDestroy(part));
    }
    if (rank != 1) {
        NCCL(ncclCommShrink(comm, (int[]){1}, 1, &part, NULL, NCCL_SHRINK_DEFAULT));
        require_working(part, size - 1);
        NCCL(ncclCommDestroy(part));
    }
    require_working(comm, size);
}

static void init_without_blocking(ncclComm_t comm) {
    ncclUniqueId id = {0};
    ncclComm_t second;
    ncclResult_t state = ncclInProgress;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (rank == size - 1)
        NCCL(ncclGetUniqueId(&id));
    copy(in, &id, sizeof id);
    NCCL(ncclBcast(in, sizeof id, ncclChar, size - 1, comm, stream));
    copy(&id, in, sizeof id);
    FAILS(ncclCommInitRankScalable(&second, size, rank, 1, &id, &config), ncclInProgress, "");
    for (; state == ncclInProgress; usleep(1000))
        NCCL(ncclCommGetAsyncError(second, &state));
    NCCL(state);
    require_working(second, size);

    ncclComm_t third;
    NCCL(ncclCommSplit(comm, 0, 0, &third, NULL));
    require_working(third, size);
    NCCL(ncclCommDestroy(third));
    NCCL(ncclCommRevoke(second, NCCL_REVOKE_DEFAULT));
    FAILS(ncclBcast(in, 1, ncclChar, 0, second, stream), ncclInvalidUsage, "revoked");
    NCCL(ncclCommSplit(second, 0, 0, &third, NULL));
    NCCL(ncclCommDestroy(second));
    require_working(third, size);
    NCCL(ncclCommDestroy(third));

    NCCL(ncclGetUniqueId(&id));
    FAILS(ncclCommInitRankConfig(&second, 2, id, 0, &config), ncclInProgress, "");
    NCCL(ncclCommAbort(second));
}

static void drive_two_ranks(void) {
    ncclComm_t comms[2];
    ncclUniqueId id;
    for (int turn = 0; turn < 2; turn++) {
        NCCL(ncclGetUniqueId(&id));
        NCCL(ncclGroupStart());
        for (int index = 0; turn && index < 2; index++)
            NCCL(ncclCommInitRank(&comms[index], 2, id, index));
        NCCL(ncclGroupEnd());
        if (!turn)
            NCCL(ncclCommInitAll(comms, 2, (int[]){0, 0}));
        char *other;
        NCCL(ncclMemAlloc((void **)&other, BYTES));
        fill(out, 0);
        fill(other, 1);
        NCCL(ncclGroupStart());
        NCCL(ncclAllReduce(out, out, COUNT, ncclInt32, ncclSum, comms[0], stream));
        NCCL(ncclAllReduce(other, other, COUNT, ncclInt32, ncclSum, comms[1], stream));
        NCCL(ncclGroupEnd());
        expect_sum(other, 2, 0);
        NCCL(ncclMemFree(other));
        for (int index = 0; index < 2; index++)
            NCCL(ncclCommDestroy(comms[index]));
    }
}

/* The stream writes the scalar, and the thread that calls has no context. */
static void weigh_by_a_pinned_scalar(ncclComm_t comm) {
    static _Alignas(4096) int32_t pinned[1024];
    ncclRedOp_t op;
    CUcontext context;
    CUDA(cuMemHostRegister, pinned, sizeof pinned, CU_MEMHOSTREGISTER_DEVICEMAP);
    NCCL(ncclRedOpCreatePreMulSum(&op, pinned, ncclInt32, ncclScalarDevice, comm));
    fill(in, rank);
    copy(scalar, &(int32_t){1}, sizeof(int32_t));
    CUDA(cuMemcpyAsync, (CUdeviceptr)pinned, (CUdeviceptr)scalar, sizeof(int32_t), stream);
    CUDA(cuCtxPopCurrent, &context);
    NCCL(ncclAllReduce(in, out, COUNT, ncclInt32, op, comm, stream));
    CUDA(cuCtxPushCurrent, context);
    expect_sum(out, size, 0);
    NCCL(ncclRedOpDestroy(op, comm));
    CUDA(cuMemHostUnregister, pinned);
}

/* Only rank 0 calls, and the others abort once it has got free by itself. */
static void abort_two_that_are_stuck(ncclComm_t comm) {
    ncclComm_t stuck[2];
    for (int index = 0; index < 2; index++) {
        NCCL(ncclCommSplit(comm, 0, 0, &stuck[index], NULL));
        require_working(stuck[index], size);
    }
    for (int index = 0; rank == 0 && index < 2; index++)
        NCCL(ncclAllReduce(in, in, COUNT, ncclInt32, ncclSum, stuck[index], stream));
    if (rank != 0)
        require_working(comm, size);
    NCCL(ncclGroupStart());
    for (int index = 0; index < 2; index++)
        NCCL(ncclCommAbort(stuck[index]));
    NCCL(ncclGroupEnd());
    FAILS(ncclCommCount(stuck[1], &(int){0}), ncclInvalidArgument, "destroyed");
    if (rank == 0)
        require_working(comm, size);
}

static void make_mistakes(ncclComm_t comm) {
    ncclComm_t none;
    ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
    FAILS(ncclCommInitRank(&none, 1, (ncclUniqueId){"junk"}, 0), ncclInvalidArgument, "preload");
    FAILS(ncclAllReduce(in, out, 1, ncclInt32, ncclSum, NULL, stream), ncclInvalidArgument, "null");
    FAILS(ncclSend(in, 1, ncclInt32, size, comm, stream), ncclInvalidArgument, "out of range");
    FAILS(ncclAllReduce(in, out, 1, ncclNumTypes, ncclSum, comm, stream), ncclInvalidArgument,
          "type");
    FAILS(ncclAllReduce(in, out, 1, ncclInt32, ncclNumOps, comm, stream), ncclInvalidArgument,
          "operator");
    FAILS(ncclMemFree(in), ncclInvalidArgument, "not from ncclMemAlloc");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group");
    NCCL(ncclGroupStart());
    NCCL(ncclBcast(in, 1, ncclInt32, 0, comm, stream));
    FAILS(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "not supported");
    /* On a stream, a mismatch ends the communicator. */
    if (!is_on_gpu)
        FAILS(ncclAllReduce(in, out, 1 + !rank, ncclInt32, ncclSum, comm, stream), ncclInvalidUsage,
              "passed 2 elements");
    require_working(comm, size);
}

static void register_memory(ncclComm_t comm) {
    void *handle;
    ncclWindow_t window;
    int number;
    NCCL(ncclCommRegister(comm, out, BYTES, &handle));
    NCCL(ncclCommWindowRegister(comm, out, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    require_working(comm, size);
    NCCL(ncclCommWindowDeregister(comm, window));
    NCCL(ncclCommDeregister(comm, handle));
    NCCL(ncclCommCuDevice(comm, &number));
    REQUIRE(number == 0);
    NCCL(ncclGetVersion(&number));
    REQUIRE(number / 100 == NCCL_VERSION(2, 28, 0) / 100);
}

static void *await_the_death(void *comm) {
    ncclResult_t state = ncclSuccess;
    for (; state == ncclSuccess; usleep(1000))
        NCCL(ncclCommGetAsyncError(comm, &state));
    FAILS(state, ncclRemoteError, "died");
    return NULL;
}

/* Each rank adds a byte to the id's file, and waits until all have. */
static void meet_in_the_file(void) {
    int fd = open(id_file, O_WRONLY | O_APPEND);
    REQUIRE(fd >= 0 && write(fd, "", 1) == 1);
    while (lseek(fd, 0, SEEK_END) < (off_t)sizeof(ncclUniqueId) + size)
        usleep(1000);
    close(fd);
}

static void require_held_after_a_watchdog_asks(ncclComm_t comm) {
    pthread_t watchdog;
    REQUIRE(pthread_create(&watchdog, NULL, await_the_death, comm) == 0);
    pthread_join(watchdog, NULL);
    usleep(50000);
    REQUIRE(driver.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY);
}

static void lose_the_last_rank(ncclComm_t *comm) {
    ncclComm_t survivors;
    require_working(*comm, size);
    if (rank != size - 1)
        ncclAllReduce(in, out, COUNT, ncclInt32, ncclSum, *comm, stream);
    if (is_on_gpu)
        meet_in_the_file();
    if (rank == size - 1)
        raise(SIGKILL);
    if (is_on_gpu)
        require_held_after_a_watchdog_asks(*comm);
    await_the_death(*comm);
    if (is_on_gpu)
        CUDA(cuStreamSynchronize, stream);
    NCCL(ncclCommShrink(*comm, (int[]){size - 1}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    NCCL(ncclCommAbort(*comm));
    *comm = survivors;
    require_working(*comm, size - 1);
}

enum { FAST_STEP_S = 5, LATE_S = 1500 };
static atomic_bool is_clock_fast;
static atomic_long gained_s;

/* The libraries get this one. While the clock is fast, each reading puts it forward. */
int clock_gettime(clockid_t clock, struct timespec *now) { // NOLINT(readability-inconsistent-*)
    int result = (int)syscall(SYS_clock_gettime, clock, now);
    if (is_clock_fast)
        gained_s += FAST_STEP_S;
    now->tv_sec += gained_s;
    return result;
}

static void *meet_much_later(UNUSED void *nothing) {
    while (gained_s < LATE_S)
        usleep(1000);
    is_clock_fast = false;
    meet_in_the_file();
    return NULL;
}

/* By rank 0's clock, the others call 25 minutes after it. */
static void wait_long(ncclComm_t comm) {
    pthread_t thread;
    require_working(comm, size);
    if (rank != 0) {
        meet_in_the_file();
        require_working(comm, size);
        return;
    }
    REQUIRE(pthread_create(&thread, NULL, meet_much_later, NULL) == 0);
    is_clock_fast = true;
    require_working(comm, size);
    pthread_join(thread, NULL);
}

/* The ids beyond the first are made for no rank of their own. */
static void init_with_spare_ids(ncclComm_t comm) {
    ncclUniqueId ids[MOST_RANKS];
    ncclComm_t second;
    ncclComm_t none;
    NCCL(ncclGetUniqueId(&ids[rank]));
    NCCL(ncclAllGather(&ids[rank], ids, sizeof *ids, ncclChar, comm, stream));
    NCCL(ncclCommInitRankScalable(&second, size, rank, size, ids, NULL));
    require_working(second, size);
    for (int index = 0; index < size; index++)
        FAILS(ncclCommInitRank(&none, 1, ids[index], 0), ncclInvalidArgument, "no more ranks");
    NCCL(ncclCommDestroy(second));
}

static void hold(void) {
    puts("formed");
    fflush(stdout);
    while (getchar() != EOF) {
    }
}

static void set_up(int argc, char **argv) {
    const char *place[] = {argc == 6 ? argv[4] : getenv("RANK"),
                           argc == 6 ? argv[5] : getenv("WORLD_SIZE")};
    REQUIRE(argc >= 4 && place[0] && place[1]);
    is_on_gpu = strcmp(argv[1], "gpu") == 0;
    id_file = argv[3];
    rank = (int)strtol(place[0], NULL, 10);
    size = (int)strtol(place[1], NULL, 10);
    REQUIRE(size >= 2 && size <= MOST_RANKS);
    shadow = calloc(1, BYTES);
    if (is_on_gpu) {
        const struct gpu *gpu;
        REQUIRE_THAT(gpu_by_ordinal(0, &gpu) == 0, "%s", error_text());
        CUDA(cuCtxPushCurrent, gpu->context);
        CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    }
    in = allocate();
    scalar = allocate();
}

int main(int argc, char **argv) {
    ncclComm_t comm;
    set_up(argc, argv);
    NCCL(ncclCommInitRank(&comm, size, share_id(), rank));
    NCCL(ncclMemAlloc((void **)&out, BYTES));
    if (strcmp(argv[2], "death") == 0) {
        lose_the_last_rank(&comm);
    } else if (strcmp(argv[2], "late") == 0) {
        wait_long(comm);
    } else if (strcmp(argv[2], "ids") == 0) {
        init_with_spare_ids(comm);
        hold();
    } else {
        /* Between nodes, the reference would have to know where the ranks are. */
        if (strcmp(argv[2], "nodes") != 0)
            reduce_every_way(comm);
        call_every_collective(comm);
        exchange_in_a_group(comm);
        derive(comm);
        init_without_blocking(comm);
        if (strcmp(argv[2], "one-rank-a-process") != 0)
            drive_two_ranks();
        if (is_on_gpu) {
            weigh_by_a_pinned_scalar(comm);
            abort_two_that_are_stuck(comm);
        }
        make_mistakes(comm);
        register_memory(comm);
    }
    NCCL(ncclCommRevoke(NULL, NCCL_REVOKE_DEFAULT));
    NCCL(ncclCommFinalize(NULL));
    NCCL(ncclCommFinalize(comm));
    NCCL(ncclCommDestroy(comm));
    FAILS(ncclCommCount(comm, &size), ncclInvalidArgument, "destroyed");
    NCCL(ncclMemFree(out));
    printf("rank %d: all is right\n", rank);
    return 0;
}

/* One rank's measurements on a GPU.
 *
 * The host's clock times a whole run of calls, up to the moment when the stream has drained. That
 * leaves out nothing that a trainer would wait for, and spreads the cost of the one
 * synchronisation over the run.
 */
#include <sched.h>
#include <string.h>

#include "base/clock.h"
#include "base/environment.h"
#include "base/hash.h"
#include "cli/bench/fatal.h"
#include "cli/bench/gpu/engine.h"
#include "cli/bench/gpu/gpu.h"
#include "cli/bench/gpu/load.h"
#include "cli/bench/gpu/plain_nccl.h"
#include "cli/bench/pattern.h"

#define BYTES_PER_RUN (16 * GIB)
enum { LEAST_ITERATIONS = 20, MOST_ITERATIONS = 200 };
/* A rank offers a buffer in one call, and the others map it in the next. Until then it is copied to
 * scratch, and a graph would do that for good. */
enum { CALLS_TO_MAP = 2 };

struct gpu_runner {
    const struct bench *bench;
    gradbus_group *group;
    uint32_t rank, ranks;
    uint64_t gpu_hash;
    bool is_first_on_gpu, maps_buffers;
    CUstream stream;
    char *memory[SIDE_COUNT];
    char *host_copy;         /* on the host, for making inputs and checking results */
    struct load *load;       /* with --busy */
    struct plain_nccl *nccl; /* with --nccl */
};

static const struct gpu *enter_gpu(const struct gpu_runner *runner) {
    int ordinal = (int)runner->bench->device;
    if (ordinal == EVERY_GPU) {
        int count = 0;
        exit_on_error(driver_start());
        exit_on_error(DRIVER(cuDeviceGetCount, &count));
        ordinal = (int)runner->rank % MAX(count, 1);
    }
    const struct gpu *gpu = NULL;
    exit_on_error(gpu_by_ordinal(ordinal, &gpu));
    exit_on_error(DRIVER(cuCtxPushCurrent, gpu->context));
    return gpu;
}

/* Counts the different values of `id` among the ranks. */
static uint32_t count_different(const struct gpu_runner *runner, uint64_t id, bool *is_first) {
    uint64_t *ids = allocate_zeroed(runner->ranks * sizeof *ids);
    exit_on_library_error(gradbus_allgather(runner->group, &id, ids, 1, GRADBUS_U64, NULL));
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < runner->ranks; rank++) {
        uint32_t first = 0;
        while (ids[first] != ids[rank])
            first++;
        count += first == rank;
        if (rank == runner->rank)
            *is_first = first == rank;
    }
    free(ids);
    return count;
}

static char *allocate(const struct gpu_runner *runner, gradbus_client *client,
                      const struct gpu *gpu, size_t bytes) {
    if (runner->bench->uses_ordinary_memory) {
        CUdeviceptr address = 0;
        exit_on_error(DRIVER(cuMemAlloc, &address, bytes));
        return pointer_of(address);
    }
    void *memory = NULL;
    exit_on_library_error(gradbus_alloc(client, bytes, gpu->ordinal, &memory));
    return memory;
}

struct gpu_runner *gpu_runner_new(const struct bench *bench, gradbus_client *client,
                                  gradbus_group *group, size_t bytes,
                                  struct gpus_in_use *gpus_in_use) {
    struct gpu_runner *runner = allocate_zeroed(sizeof *runner);
    runner->bench = bench;
    runner->group = group;
    runner->rank = (uint32_t)gradbus_rank(group);
    runner->ranks = (uint32_t)gradbus_size(group);
    const struct gpu *gpu = enter_gpu(runner);
    exit_on_error(
        DRIVER(cuDeviceGetName, gpus_in_use->gpu_name, sizeof gpus_in_use->gpu_name, gpu->device));
    /* Not the ordinal, since each rank may have its own CUDA_VISIBLE_DEVICES. */
    runner->gpu_hash = hash_bytes(HASH_SEED, &gpu->id, sizeof gpu->id);
    gpus_in_use->gpus = count_different(runner, runner->gpu_hash, &runner->is_first_on_gpu);
    exit_on_error(DRIVER(cuStreamCreate, &runner->stream, CU_STREAM_NON_BLOCKING));
    for (enum side side = SEND; side < SIDE_COUNT; side++)
        runner->memory[side] = allocate(runner, client, gpu, bytes);
    runner->host_copy = allocate_zeroed(bytes);
    if (bench->keeps_gpu_busy)
        runner->load = load_new(gpu);
    return runner;
}

void gpu_runner_free(struct gpu_runner *runner) {
    if (runner->load)
        load_free(runner->load);
    if (runner->nccl)
        plain_nccl_free(runner->nccl);
    for (enum side side = SEND; side < SIDE_COUNT && runner->bench->uses_ordinary_memory; side++)
        exit_on_error(DRIVER(cuMemFree, (CUdeviceptr)runner->memory[side]));
    exit_on_error(DRIVER(cuStreamDestroy, runner->stream));
    free(runner->host_copy);
    free(runner);
}

static void copy(const struct gpu_runner *runner, char *to, const char *from, uint64_t bytes,
                 int64_t times) {
    for (int64_t index = 0; index < times && bytes; index++)
        exit_on_error(
            DRIVER(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, runner->stream));
    exit_on_error(DRIVER(cuStreamSynchronize, runner->stream));
}

static void fill(const struct gpu_runner *runner, const struct pattern *pattern, struct trial trial,
                 uint64_t salt) {
    if (!shape_uses(&trial.call, SEND, trial.rank))
        return;
    char *on_gpu = trial.send;
    trial.send = runner->host_copy;
    pattern_fill(pattern, &trial, salt);
    copy(runner, on_gpu, runner->host_copy, shape_bytes(&trial.call, SEND, trial.ranks), 1);
}

static uint64_t count_wrong(const struct gpu_runner *runner, const struct pattern *pattern,
                            struct trial trial, uint64_t salt) {
    if (!shape_uses(&trial.call, RECV, trial.rank))
        return 0;
    copy(runner, runner->host_copy, trial.recv, shape_bytes(&trial.call, RECV, trial.ranks), 1);
    trial.recv = runner->host_copy;
    return pattern_check(pattern, &trial, salt);
}

static double mean_us_since(uint64_t began_ns, int64_t times) {
    uint64_t elapsed_ns = clock_now_ns() - began_ns;
    return (double)MAX(elapsed_ns, 1) / (double)MAX(times, 1) / 1e3;
}

/* Polls, because after a failure the stream never drains, and NCCL does not notice a dead rank. */
static void await_stream(const struct gpu_runner *runner) {
    CUresult result;
    while ((result = driver.cuStreamQuery(runner->stream)) == CUDA_ERROR_NOT_READY) {
        if (runner->nccl)
            plain_nccl_check(runner->nccl);
        exit_on_library_error(gradbus_group_status(runner->group));
        sched_yield();
    }
    exit_on_error(driver_check(result, "cuStreamQuery"));
}

/* A failure is the library's. */
static int enqueue_calls(const struct gpu_runner *runner, const struct trial *trial,
                         int64_t times) {
    const gradbus_call how = {sizeof how, GRADBUS_CALL_STREAM, .stream = runner->stream};
    int status = 0;
    for (int64_t index = 0; index < times && status == 0; index++) {
        if (runner->nccl)
            plain_nccl_call(runner->nccl, trial, runner->stream);
        else
            status = trial_call(trial, runner->group, &how);
    }
    return status;
}

/* A failure is the library's. The mode lets the load's thread go on. */
static int capture_calls(const struct gpu_runner *runner, const struct trial *trial, int64_t times,
                         CUgraphExec *executable) {
    CUgraph graph = NULL;
    exit_on_error(
        DRIVER(cuStreamBeginCapture, runner->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    int status = enqueue_calls(runner, trial, times);
    int ended = DRIVER(cuStreamEndCapture, runner->stream, &graph);
    if (status == 0) {
        exit_on_error(ended);
        exit_on_error(DRIVER(cuGraphInstantiateWithFlags, executable, graph, 0));
    }
    if (ended == 0)
        exit_on_error(DRIVER(cuGraphDestroy, graph));
    return status;
}

/* Some calls in a row. */
struct run {
    const struct trial *trial;
    int64_t times;
    CUgraphExec graph; /* NULL if they are made one by one */
};

static struct run run_new(const struct gpu_runner *runner, const struct trial *trial,
                          int64_t times) {
    struct run run = {trial, times};
    if (runner->bench->uses_graph)
        exit_on_library_error(capture_calls(runner, trial, times, &run.graph));
    return run;
}

static void run_free(struct run run) {
    if (run.graph)
        exit_on_error(DRIVER(cuGraphExecDestroy, run.graph));
}

/* Returns the mean time of a call, in microseconds. */
static double time_run(const struct gpu_runner *runner, struct run run) {
    exit_on_library_error(gradbus_barrier(runner->group, NULL));
    uint64_t began_ns = clock_now_ns();
    if (run.graph)
        exit_on_error(DRIVER(cuGraphLaunch, run.graph, runner->stream));
    else
        exit_on_library_error(enqueue_calls(runner, run.trial, run.times));
    await_stream(runner);
    double time_us = mean_us_since(began_ns, run.times);
    exit_on_library_error(gradbus_sync_channel(runner->group, NULL));
    return time_us;
}

static int start_plain_nccl(struct gpu_runner *runner, struct gpus_in_use *gpus_in_use) {
    /* NCCL takes ranks whose NCCL_HOSTID differs to be on different machines. */
    const char *host = environment_text("NCCL_HOSTID");
    uint64_t place = hash_text(runner->gpu_hash, host ? host : "");
    if (count_different(runner, place, &(bool){0}) < runner->ranks)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "NCCL needs a GPU for each rank, and these %u ranks share %u", runner->ranks,
                     gpus_in_use->gpus);
    return plain_nccl_new(runner->group, runner->bench->kind, &gpus_in_use->nccl_version,
                          &runner->nccl);
}

/* A group gets its engine in its first call with data. */
int gpu_runner_start(struct gpu_runner *runner, struct gpus_in_use *gpus_in_use) {
    if (runner->bench->uses_nccl)
        return start_plain_nccl(runner, gpus_in_use);
    struct trial trial = {
        {.count = 1, .kind = KIND_ALLREDUCE, .dtype = GRADBUS_U8, .op = GRADBUS_SUM},
        runner->rank,
        runner->ranks};
    trial_place(&trial, runner->memory, IN_PLACE);
    struct run run = {0};
    int status = enqueue_calls(runner, &trial, 1);
    if (status == 0)
        status = gradbus_sync_channel(runner->group, NULL);
    if (status == 0 && runner->bench->uses_graph)
        status = capture_calls(runner, &trial, 1, &run.graph);
    if (status < 0)
        return ERROR(status, "%s", gradbus_last_error());
    run_free(run);
    char *engine = gpus_in_use->engine;
    if (runner->rank == 0)
        engine_find(engine, sizeof gpus_in_use->engine);
    exit_on_library_error(gradbus_broadcast(runner->group, engine, engine,
                                            sizeof gpus_in_use->engine, GRADBUS_U8, 0, NULL));
    runner->maps_buffers = strcmp(engine, "worker") != 0 && !runner->bench->uses_ordinary_memory;
    return 0;
}

static void measure(const struct gpu_runner *runner, struct row *row, enum placement placement,
                    int64_t iterations) {
    const struct bench *bench = runner->bench;
    bool checks = bench_checks(bench, placement);
    struct trial trial = {row->call, runner->rank, runner->ranks};
    trial_place(&trial, runner->memory, placement);
    struct pattern pattern;
    pattern_init(&pattern, &trial);

    for (int count = 0; runner->maps_buffers && count < CALLS_TO_MAP; count++)
        time_run(runner, (struct run){&trial, 1});
    struct run single = run_new(runner, &trial, 1);
    struct run timed = run_new(runner, &trial, iterations);

    fill(runner, &pattern, trial, 0);
    time_run(runner, single);
    if (checks)
        row->wrong[placement] += count_wrong(runner, &pattern, trial, 0);

    if (runner->load)
        load_start(runner->load);
    /* A graph's first launch also uploads it. */
    time_run(runner, timed.graph ? timed : (struct run){&trial, bench_warmup(bench, iterations)});
    /* With a new input, a result left over from the calls above does not pass. */
    fill(runner, &pattern, trial, 1);
    row->time_us[placement] = time_run(runner, timed);
    /* In place, each of the timed calls has taken the last one's result as its input. */
    if (checks && placement == IN_PLACE) {
        fill(runner, &pattern, trial, 1);
        time_run(runner, single);
    }
    if (runner->load) {
        exit_on_library_error(gradbus_barrier(runner->group, NULL));
        load_stop(runner->load);
    }
    if (checks)
        row->wrong[placement] += count_wrong(runner, &pattern, trial, 1);
    run_free(single);
    run_free(timed);
}

/* The barriers keep the other ranks' work off the GPUs. That work would slow the copy, and so make
 * the collective look better. */
static double time_copy(const struct gpu_runner *runner, uint64_t bytes, int64_t iterations) {
    double time_us = 0;
    exit_on_library_error(gradbus_barrier(runner->group, NULL));
    if (runner->is_first_on_gpu && bytes) {
        copy(runner, runner->memory[RECV], runner->memory[SEND], bytes, iterations / 4);
        uint64_t began_ns = clock_now_ns();
        copy(runner, runner->memory[RECV], runner->memory[SEND], bytes, iterations);
        time_us = mean_us_since(began_ns, iterations);
    }
    exit_on_library_error(gradbus_barrier(runner->group, NULL));
    return time_us;
}

void gpu_runner_measure(struct gpu_runner *runner, struct row *row) {
    int64_t iterations = runner->bench->iterations;
    if (iterations < 0) {
        iterations = (int64_t)(BYTES_PER_RUN / MAX(row->bytes, 1));
        iterations = MIN(MAX(iterations, LEAST_ITERATIONS), MOST_ITERATIONS);
    }
    for (enum placement placement = 0; placement < PLACEMENT_COUNT; placement++)
        measure(runner, row, placement, iterations);
    row->copy_time_us = time_copy(runner, row->bytes, MAX(iterations, LEAST_ITERATIONS));
}

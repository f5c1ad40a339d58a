/* One rank's part of the benchmark.
 *
 * On the host, the input is rewritten before every call, as a training step would. Otherwise each
 * slice stays in the cache of the core that sums it, and shared memory looks several times faster
 * than it is.
 */
#include <string.h>

#include "base/clock.h"
#include "cli/bench/fatal.h"
#include "cli/bench/gpu/gpu.h"
#include "cli/bench/pattern.h"
#include "cli/bench/report.h"

/* From this size up, ranks finish rewriting their input at such different times that a barrier must
 * come before each timed call. */
#define ALIGNED_START_BYTES (1 * MIB)
enum { PAGE_BYTES = 4096, LEAST_ITERATIONS = 5 };

struct runner {
    const struct bench *bench;
    gradbus_client *client;
    gradbus_group *group;
    uint32_t rank, ranks;
    char *memory[SIDE_COUNT]; /* for a run on the host */
    struct gpu_runner *gpu;
    struct report *report;
};

static void measure(const struct runner *runner, struct row *row, enum placement placement) {
    const struct bench *bench = runner->bench;
    int64_t iterations = bench->iterations;
    if (iterations < 0)
        iterations =
            (int64_t)(512 * MIB / runner->ranks / (row->bytes + 16 * KIB * runner->ranks)) +
            LEAST_ITERATIONS;
    int64_t warmup = bench_warmup(bench, iterations);
    struct trial trial = {row->call, runner->rank, runner->ranks};
    trial_place(&trial, runner->memory, placement);
    struct pattern pattern;
    pattern_init(&pattern, &trial);
    uint64_t total_ns = 0;
    for (int64_t index = -warmup; index < iterations; index++) {
        uint64_t salt = (uint64_t)(index + warmup);
        pattern_fill(&pattern, &trial, salt);
        if (index == 0 || row->bytes >= ALIGNED_START_BYTES)
            exit_on_library_error(gradbus_barrier(runner->group, NULL));
        uint64_t began_ns = clock_now_ns();
        exit_on_library_error(trial_call(&trial, runner->group, NULL));
        if (index >= 0)
            total_ns += clock_now_ns() - began_ns;
        /* Reading a result changes the caches, so of the timed calls only the last is checked. */
        if (bench->checks && (index < 0 || index + 1 == iterations))
            row->wrong[placement] += pattern_check(&pattern, &trial, salt);
    }
    row->time_us[placement] = (double)MAX(total_ns, 1) / (double)iterations / 1e3;
}

static void measure_size(struct runner *runner, struct descriptor descriptor, uint64_t bytes) {
    descriptor.count = 1;
    uint64_t unit = MAX(shape_bytes(&descriptor, SEND, runner->ranks),
                        shape_bytes(&descriptor, RECV, runner->ranks));
    descriptor.count = bytes / unit;
    struct row row = {.call = descriptor, .bytes = descriptor.count * unit};
    if (runner->gpu) {
        gpu_runner_measure(runner->gpu, &row);
        exit_on_library_error(gradbus_allreduce(runner->group, &row.copy_time_us, &row.copy_time_us,
                                                1, GRADBUS_F64, GRADBUS_MAX, NULL));
    } else {
        for (enum placement placement = 0; placement < PLACEMENT_COUNT; placement++)
            measure(runner, &row, placement);
    }
    exit_on_library_error(gradbus_allreduce(runner->group, row.time_us, row.time_us,
                                            PLACEMENT_COUNT, GRADBUS_F64, GRADBUS_MAX, NULL));
    exit_on_library_error(gradbus_allreduce(runner->group, row.wrong, row.wrong, PLACEMENT_COUNT,
                                            GRADBUS_U64, GRADBUS_SUM, NULL));
    if (runner->rank == 0)
        report_row(runner->report, &row);
}

static void measure_sizes(struct runner *runner, uint8_t dtype, uint8_t op) {
    const struct bench *bench = runner->bench;
    struct descriptor descriptor = {
        .root = (uint16_t)bench->root, .kind = (uint8_t)bench->kind, .dtype = dtype, .op = op};
    if (bench->kind == KIND_BARRIER) {
        measure_size(runner, descriptor, 0);
        return;
    }
    for (uint64_t bytes = bench->min_bytes; bytes <= bench->max_bytes;
         bytes = bench->step_bytes ? bytes + bench->step_bytes
                                   : MAX(bytes * (uint64_t)bench->step_factor, 1))
        measure_size(runner, descriptor, bytes);
}

static void pin(uint32_t rank, cpu_set_t allowed) {
    uint32_t skip = rank % (uint32_t)CPU_COUNT(&allowed);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- != 0)
            CPU_CLR(cpu, &allowed);
    sched_setaffinity(0, sizeof allowed, &allowed);
}

static char *allocate(const struct runner *runner, size_t bytes) {
    void *memory = NULL;
    if (!runner->bench->uses_ordinary_memory)
        exit_on_library_error(gradbus_alloc(runner->client, bytes, GRADBUS_HOST, &memory));
    else
        memory = aligned_alloc(PAGE_BYTES, bytes);
    if (!memory)
        exit_with_message(strerror(errno));
    return memory;
}

static void measure_all(struct runner *runner, size_t bytes,
                        const struct gpus_in_use *gpus_in_use) {
    const struct bench *bench = runner->bench;
    cpu_set_t allowed;
    bool pins = !bench->skips_pinning && sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    if (pins)
        pin(runner->rank, allowed);
    for (enum side side = SEND; side < SIDE_COUNT && !runner->gpu; side++)
        runner->memory[side] = allocate(runner, bytes);
    if (runner->rank == 0)
        report_begin(runner->report, bench, gpus_in_use, runner->ranks);
    uint32_t ops = shapes[bench->kind].reduces ? bench->ops : 1U << GRADBUS_SUM;
    for (uint32_t dtype = 0; dtype < BENCH_DTYPES; dtype++)
        for (uint32_t op = 0; op < OP_COUNT; op++)
            if ((bench->dtypes >> dtype & 1) && (ops >> op & 1))
                measure_sizes(runner, (uint8_t)dtype, (uint8_t)op);
    for (enum side side = SEND; side < SIDE_COUNT && bench->uses_ordinary_memory; side++)
        free(runner->memory[side]);
    if (pins)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

int bench_measure(const struct bench *bench, const char *group_name, struct report *report) {
    struct runner runner = {.bench = bench, .report = report};
    const gradbus_join_options options = {sizeof options, .name = group_name};
    exit_on_library_error(gradbus_connect(NULL, &runner.client));
    exit_on_library_error(gradbus_join(runner.client, &options, &runner.group));
    runner.rank = (uint32_t)gradbus_rank(runner.group);
    runner.ranks = (uint32_t)gradbus_size(runner.group);
    size_t bytes = bench->kind == KIND_BARRIER ? 0 : bench->max_bytes;
    bytes = round_up(MAX(bytes, 1), PAGE_BYTES);
    struct gpus_in_use gpus_in_use = {0};
    int status = 0;
    /* Before pinning, which the driver's threads, the library's and NCCL's would inherit. */
    if (bench->device != NO_GPU) {
        runner.gpu = gpu_runner_new(bench, runner.client, runner.group, bytes, &gpus_in_use);
        status = gpu_runner_start(runner.gpu, &gpus_in_use);
    }
    if (status == 0)
        measure_all(&runner, bytes, &gpus_in_use);
    /* A rank that left sooner could hide the reason from the others. */
    if (status < 0)
        gradbus_barrier(runner.group, NULL);
    if (runner.gpu)
        gpu_runner_free(runner.gpu);
    gradbus_disconnect(runner.client);
    return status;
}

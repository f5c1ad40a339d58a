/* Times an in-place f32 sum, or the collective that BENCH_OPERATION names. docs/performance.md
 * gives the method, and gloo.py follows it too.
 *
 * Each argument is BYTES:CALLS. Each rank prints "result BYTES MICROSECONDS" for it.
 */
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "peer.h"

enum { WARM_UP_PASSES = 1, TIMED_PASSES = 3, ALIGNED_START_BYTES = 1 << 20, PERIOD = 1024 };

static int rank, ranks;
static enum operation operation;
static float *scattered; /* the result, which may be the data itself */

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void pin_to_one_cpu(void) {
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    int wanted = rank % CPU_COUNT(&cpus);
    for (size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && seen++ != (size_t)wanted)
            CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

static void choose_operation(void) {
    static const char *const names[] = {"allreduce",      "broadcast", "reduce", "allgather",
                                        "reduce_scatter", "alltoall",  "gather", "scatter"};
    const char *name = getenv("BENCH_OPERATION");
    while (name && strcmp(name, names[operation]) != 0)
        if (++operation == OPERATIONS)
            exit(EXIT_FAILURE);
}

static bool is_out_of_place(void) {
    return operation == REDUCE_SCATTER || operation == ALLTOALL || operation == SCATTER;
}

/* Rank r's element i is i % PERIOD + r. */
static int expected_at(size_t index, size_t cell) {
    size_t source = is_out_of_place() ? cell * (size_t)rank + index % cell : index;
    int base = (int)(source % PERIOD);
    if (operation == BROADCAST || operation == SCATTER)
        return base;
    if (operation == ALLGATHER || operation == GATHER || operation == ALLTOALL)
        return base + (int)(index / cell);
    return ranks * base + ranks * (ranks - 1) / 2;
}

static void require_result(size_t count) {
    size_t cell = count / (size_t)ranks;
    size_t end = operation == REDUCE_SCATTER || operation == SCATTER ? cell : count;
    if (rank != 0 && (operation == REDUCE || operation == GATHER))
        return;
    for (size_t index = 0; index < end; index++) {
        if (scattered[index] != (float)expected_at(index, cell)) {
            fprintf(stderr, "a wrong result at element %zu of %zu\n", index, count);
            exit(EXIT_FAILURE);
        }
    }
}

/* Returns the mean seconds of a call. */
static double time_pass(float *data, size_t count, int calls) {
    double total = 0;
    peer_barrier();
    for (int left = calls; left--;) {
        for (size_t index = 0; index < count; index++)
            data[index] = (float)((int)(index % PERIOD) + left % 100 + rank);
        if (count * sizeof *data >= ALIGNED_START_BYTES)
            peer_barrier();
        total -= seconds();
        peer_run(operation, data, count, scattered);
        total += seconds();
    }
    require_result(count);
    return total / calls;
}

static double middle_of_three(const double values[static TIMED_PASSES]) {
    double low = values[0] < values[1] ? values[0] : values[1];
    double high = values[0] < values[1] ? values[1] : values[0];
    return values[2] < low ? low : values[2] > high ? high : values[2];
}

int main(int argc, char **argv) {
    size_t most_bytes = 0;
    for (int index = 1; index < argc; index++) {
        size_t bytes = strtoul(argv[index], NULL, 10);
        most_bytes = bytes > most_bytes ? bytes : most_bytes;
    }
    choose_operation();
    peer_start(&rank, &ranks);
    pin_to_one_cpu();
    float *data = peer_allocate((most_bytes | 4095) + 1);
    scattered = is_out_of_place() ? peer_allocate((most_bytes | 4095) + 1) : data;
    for (int index = 1; data && scattered && index < argc; index++) {
        char *colon;
        size_t bytes = strtoul(argv[index], &colon, 10);
        int calls = (int)strtol(colon + 1, NULL, 10);
        double passes[WARM_UP_PASSES + TIMED_PASSES];
        for (int pass = 0; pass < WARM_UP_PASSES + TIMED_PASSES; pass++)
            passes[pass] = time_pass(data, bytes / sizeof *data, calls);
        printf("result %zu %.4f\n", bytes, 1e6 * middle_of_three(passes + WARM_UP_PASSES));
        fflush(stdout);
    }
    peer_stop();
    return data && scattered ? EXIT_SUCCESS : EXIT_FAILURE;
}

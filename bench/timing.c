/* Times an in-place f32 sum. docs/performance.md gives the method, and gloo.py follows it too.
 *
 * Each argument is BYTES:CALLS. Each rank prints "result BYTES MICROSECONDS" for it.
 */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "peer.h"

enum { WARM_UP_PASSES = 1, TIMED_PASSES = 3, ALIGNED_START_BYTES = 1 << 20, PERIOD = 1024 };

static int rank, ranks;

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

static void require_sum(const float *data, size_t count, int offset) {
    for (size_t index = 0; index < count; index++) {
        int expected = ranks * ((int)(index % PERIOD) + offset) + ranks * (ranks - 1) / 2;
        if (data[index] != (float)expected) {
            fprintf(stderr, "a wrong sum at element %zu of %zu\n", index, count);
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
        peer_sum_in_place(data, count);
        total += seconds();
    }
    require_sum(data, count, 0);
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
    peer_start(&rank, &ranks);
    pin_to_one_cpu();
    float *data = peer_allocate((most_bytes | 4095) + 1);
    for (int index = 1; data && index < argc; index++) {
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
    return data ? EXIT_SUCCESS : EXIT_FAILURE;
}

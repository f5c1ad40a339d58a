/* The bare loop: an allreduce in shared memory with no daemon, no checks and no way to fail. It
 * forks BENCH_RANKS ranks. Each sums a slice of all buffers, and stores it to all. */
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "peer.h"

enum { MOST_RANKS = 64, LINE_FLOATS = 16, CARRIED_FLOATS = 14, HUGE_PAGE_BYTES = 2 << 20 };
/* Rooms that lie a power of two apart get in each other's way in the caches. */
enum { ROOM_FLOATS = (1 << 28) + 3 * HUGE_PAGE_BYTES / 4, COLLAPSE_INTO_HUGE_PAGES = 25 };
typedef float line __attribute__((vector_size(LINE_FLOATS * sizeof(float))));

/* Barriers use a rank's two in turn, so that one can be read while the next is written. */
struct arrival {
    _Alignas(128) _Atomic size_t barrier;
    float carried[CARRIED_FLOATS];
};

static struct {
    line rooms[MOST_RANKS][ROOM_FLOATS / LINE_FLOATS];
    struct arrival arrivals[MOST_RANKS][2];
} * shared;
static size_t self, size, barriers;
static int is_crowded;

void peer_start(int *rank, int *ranks) {
    const char *wanted = getenv("BENCH_RANKS");
    cpu_set_t cpus;
    size = wanted ? strtoul(wanted, NULL, 10) : 1;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (shared == MAP_FAILED || size > MOST_RANKS || sched_getaffinity(0, sizeof cpus, &cpus) < 0)
        exit(EXIT_FAILURE);
    is_crowded = size > (size_t)CPU_COUNT(&cpus);
    for (size_t child = 1; child < size && self == 0; child++)
        self = fork() ? 0 : child;
    *rank = (int)self;
    *ranks = (int)size;
}

float *peer_allocate(size_t bytes) {
    size_t rounded = ((bytes - 1) | (HUGE_PAGE_BYTES - 1)) + 1;
    if (rounded > sizeof *shared->rooms)
        return NULL;
    memset(shared->rooms[self], 0, rounded);
    madvise(shared->rooms[self], rounded, COLLAPSE_INTO_HUGE_PAGES);
    return (float *)shared->rooms[self];
}

void peer_barrier(void) {
    size_t turn = ++barriers % 2;
    atomic_store_explicit(&shared->arrivals[self][turn].barrier, barriers, memory_order_release);
    for (size_t other = 0; other < size; other++) {
        _Atomic size_t *reached = &shared->arrivals[other][turn].barrier;
        while (atomic_load_explicit(reached, memory_order_acquire) < barriers)
            if (is_crowded)
                sched_yield();
    }
}

static void sum_carried(float *data, size_t count) {
    size_t turn = (barriers + 1) % 2;
    for (size_t index = 0; index < count; index++)
        shared->arrivals[self][turn].carried[index] = data[index];
    peer_barrier();
    for (size_t index = 0; index < count; index++) {
        float sum = 0;
        for (size_t other = 0; other < size; other++)
            sum += shared->arrivals[other][turn].carried[index];
        data[index] = sum;
    }
}

static void sum_slice(size_t first, size_t end, size_t ranks, typeof(*shared->rooms) *rooms) {
    for (size_t at = first; at < end; at++) {
        line sum = rooms[0][at];
        for (size_t other = 1; other < ranks; other++)
            sum += rooms[other][at];
        for (size_t other = 0; other < ranks; other++)
            rooms[other][at] = sum;
    }
}

// NOLINTNEXTLINE(readability-non-const-parameter): the other peers write there
void peer_run(enum operation operation, float *data, size_t count, float *scattered) {
    (void)scattered;
    if (operation != ALLREDUCE)
        exit(EXIT_FAILURE);
    if (count <= CARRIED_FLOATS) {
        sum_carried(data, count);
        return;
    }
    size_t lines = (count - 1) / LINE_FLOATS + 1;
    peer_barrier();
    sum_slice(lines * self / size, lines * (self + 1) / size, size, shared->rooms);
    peer_barrier();
}

void peer_stop(void) {
    for (int status; wait(&status) > 0;)
        if (status)
            exit(EXIT_FAILURE);
}

/* One thread's io_uring, on which it waits for several futexes and descriptors at once.
 *
 * It needs Linux 6.7. It is written without liburing so that libgradbus, which is preloaded into
 * other programs, needs only the C library. It holds no descriptor, a forked child gets none of it,
 * and its completions never interrupt another system call of the thread. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct wait_ring {
    char *queues; /* NULL while it is closed */
    size_t queue_bytes;
    struct io_uring_sqe *submissions;
    const struct io_uring_cqe *completions;
    _Atomic uint32_t *submitted, *queued, *flags, *reaped, *completed;
    uint32_t index, enter_flags;
};

/* Returns a negative errno if the kernel lacks it or denies it. */
int wait_ring_open(struct wait_ring *ring);
void wait_ring_close(struct wait_ring *ring);
/* The same result, for a thread that wants no ring of its own. */
int wait_ring_probe(void);

/* How many more of the next three calls fit before wait_ring_enter. */
uint32_t wait_ring_room(const struct wait_ring *ring);
/* Each of these two completes once, with its token, which is not 0. A futex does so when it is
 * woken, or at once if it does not hold the value. */
void wait_ring_add_futex(struct wait_ring *ring, _Atomic uint32_t *word, uint32_t value,
                         uint64_t token);
void wait_ring_add_hang_up(struct wait_ring *ring, int fd, uint64_t token);
void wait_ring_cancel(struct wait_ring *ring, uint64_t token);

/* Whether wait_ring_enter has anything to submit or to complete. It asks only shared memory. */
bool wait_ring_has_news(const struct wait_ring *ring);
/* Submits, and waits that long for a completion. It may return early. False if the kernel has
 * refused. */
bool wait_ring_enter(struct wait_ring *ring, uint64_t timeout_ns);
/* The token of the next completion, or 0. `result` is a negative errno if it failed. */
uint64_t wait_ring_next(struct wait_ring *ring, int *result);

#include "shm/wait_ring.h"

#include <errno.h>
#include <linux/time_types.h>
/* It needs the one above. */
#include <liburing/io_uring.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/cleanup.h"
#include "base/clock.h"

/* From Linux's interface, which Debian 12's headers have only in part. */
enum {
    SETUP_NO_SQARRAY = 1 << 16,
    FEATURE_NO_IOWAIT = 1 << 17,
    ENTER_NO_IOWAIT = 1 << 7,
    OP_FUTEX_WAIT = 51,
    FUTEX_OF_32_BITS = 2,
};
#define REGISTER_BY_INDEX (1U << 31)

enum { SUBMISSIONS = 16, COMPLETIONS = 2 * SUBMISSIONS };

static void *map_part(int fd, size_t bytes, off_t offset) {
    void *part = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, offset);
    if (part == MAP_FAILED)
        return NULL;
    madvise(part, bytes, MADV_DONTFORK);
    return part;
}

static void unmap(struct wait_ring *ring) {
    if (ring->queues)
        munmap(ring->queues, ring->queue_bytes);
    if (ring->submissions)
        munmap(ring->submissions, SUBMISSIONS * sizeof *ring->submissions);
    *ring = (struct wait_ring){0};
}

static int set_up(struct wait_ring *ring) {
    struct io_uring_params parameters = {.flags = IORING_SETUP_SINGLE_ISSUER |
                                                  IORING_SETUP_DEFER_TASKRUN |
                                                  IORING_SETUP_TASKRUN_FLAG | SETUP_NO_SQARRAY};
    CLEANUP_CLOSE int fd = (int)syscall(SYS_io_uring_setup, SUBMISSIONS, &parameters);
    if (fd < 0)
        return errno == EINVAL ? -EOPNOTSUPP : -errno;
    ring->queue_bytes = parameters.cq_off.cqes + COMPLETIONS * sizeof *ring->completions;
    ring->queues = map_part(fd, ring->queue_bytes, IORING_OFF_SQ_RING);
    ring->submissions = map_part(fd, SUBMISSIONS * sizeof *ring->submissions, IORING_OFF_SQES);
    struct io_uring_rsrc_update update = {.offset = UINT32_MAX, .data = (unsigned)fd};
    if (!ring->queues || !ring->submissions ||
        syscall(SYS_io_uring_register, fd, IORING_REGISTER_RING_FDS, &update, 1) < 0) {
        int failure = -errno;
        unmap(ring);
        return failure;
    }
    ring->index = update.offset;
    ring->completions = (void *)(ring->queues + parameters.cq_off.cqes);
    ring->submitted = (void *)(ring->queues + parameters.sq_off.head);
    ring->queued = (void *)(ring->queues + parameters.sq_off.tail);
    ring->flags = (void *)(ring->queues + parameters.sq_off.flags);
    ring->reaped = (void *)(ring->queues + parameters.cq_off.head);
    ring->completed = (void *)(ring->queues + parameters.cq_off.tail);
    /* Otherwise a sleeping rank counts as one that waits for the disk. */
    ring->enter_flags = IORING_ENTER_GETEVENTS | IORING_ENTER_EXT_ARG |
                        IORING_ENTER_REGISTERED_RING |
                        (parameters.features & FEATURE_NO_IOWAIT ? ENTER_NO_IOWAIT : 0);
    return 0;
}

int wait_ring_open(struct wait_ring *ring) {
    *ring = (struct wait_ring){0};
    int result = set_up(ring);
    if (result < 0)
        return result;
    /* A seccomp profile may deny only the call that submits. */
    _Atomic uint32_t word = 0;
    wait_ring_add_futex(ring, &word, 1, 1);
    if (!wait_ring_enter(ring, 0))
        result = -errno;
    else if (wait_ring_next(ring, &result) && result == -EAGAIN)
        return 0;
    else
        result = -EOPNOTSUPP;
    wait_ring_close(ring);
    return result;
}

void wait_ring_close(struct wait_ring *ring) {
    if (ring->queues)
        syscall(SYS_io_uring_register, ring->index, IORING_UNREGISTER_RING_FDS | REGISTER_BY_INDEX,
                &(struct io_uring_rsrc_update){.offset = ring->index}, 1);
    unmap(ring);
}

int wait_ring_probe(void) {
    struct wait_ring ring;
    int result = wait_ring_open(&ring);
    wait_ring_close(&ring);
    return result;
}

/* The kernel uses the queues only within this thread's system calls, so nothing needs ordering. */
static uint32_t load(const _Atomic uint32_t *word) {
    return atomic_load_explicit(word, memory_order_relaxed);
}

static void increment(_Atomic uint32_t *word) {
    atomic_store_explicit(word, load(word) + 1, memory_order_relaxed);
}

uint32_t wait_ring_room(const struct wait_ring *ring) {
    return SUBMISSIONS - (load(ring->queued) - load(ring->submitted));
}

static void queue(struct wait_ring *ring, struct io_uring_sqe submission) {
    ring->submissions[load(ring->queued) % SUBMISSIONS] = submission;
    increment(ring->queued);
}

void wait_ring_add_futex(struct wait_ring *ring, _Atomic uint32_t *word, uint32_t value,
                         uint64_t token) {
    queue(ring, (struct io_uring_sqe){.opcode = OP_FUTEX_WAIT,
                                      .fd = FUTEX_OF_32_BITS,
                                      .addr = (uintptr_t)word,
                                      .addr2 = value,
                                      .addr3 = FUTEX_BITSET_MATCH_ANY,
                                      .user_data = token});
}

/* A poll always reports a hang-up, so it names no event. */
void wait_ring_add_hang_up(struct wait_ring *ring, int fd, uint64_t token) {
    queue(ring, (struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = fd, .user_data = token});
}

void wait_ring_cancel(struct wait_ring *ring, uint64_t token) {
    queue(ring, (struct io_uring_sqe){.opcode = IORING_OP_ASYNC_CANCEL,
                                      .flags = IOSQE_CQE_SKIP_SUCCESS,
                                      .addr = token});
}

bool wait_ring_has_news(const struct wait_ring *ring) {
    return wait_ring_room(ring) < SUBMISSIONS ||
           (load(ring->flags) & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW));
}

bool wait_ring_enter(struct wait_ring *ring, uint64_t timeout_ns) {
    struct __kernel_timespec timeout = {(int64_t)(timeout_ns / NS_PER_S),
                                        (int64_t)(timeout_ns % NS_PER_S)};
    struct io_uring_getevents_arg argument = {.ts =
                                                  timeout_ns == NEVER_NS ? 0 : (uintptr_t)&timeout};
    return syscall(SYS_io_uring_enter, ring->index, SUBMISSIONS - wait_ring_room(ring),
                   timeout_ns != 0, ring->enter_flags, &argument, sizeof argument) >= 0 ||
           errno == ETIME || errno == EINTR || errno == EBUSY;
}

uint64_t wait_ring_next(struct wait_ring *ring, int *result) {
    uint64_t token = 0;
    for (; !token && load(ring->reaped) != load(ring->completed); increment(ring->reaped)) {
        const struct io_uring_cqe *completion =
            &ring->completions[load(ring->reaped) % COMPLETIONS];
        token = completion->user_data;
        *result = completion->res;
    }
    return token;
}

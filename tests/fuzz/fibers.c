#include "tests/fuzz/fibers.h"

#include <poll.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "shm/futex.h"
#include "tests/fuzz/fake.h"

enum { MOST_FIBERS = 48, WATCHES = 2 };
#define STACK_BYTES MIB

/* Reading the clock and yielding take time, or a loop that waits for a deadline would not end. */
#define READING_NS 200
#define YIELD_NS (250 * NS_PER_US)

struct fiber {
    enum { ENDED, READY, WAITING } state;
    ucontext_t context;
    char *stack;
    void *(*run)(void *);
    void *argument, *family;
    struct error_copy error;

    /* Any of these ends a wait. */
    struct pollfd watches[WATCHES];
    uint64_t deadline_ns;
    const void *condition;
};

static struct fiber fibers[MOST_FIBERS], scheduler;
static struct fiber *current;
static size_t fiber_count;
static const void *scheduler_stack;
static size_t scheduler_stack_bytes;
static uint64_t now_ns = 1000 * NS_PER_S;
void *fiber_family;

/* Not swapcontext, at which AddressSanitizer forgets the stack's red zones. */
static void switch_to(struct fiber *from, struct fiber *to) {
    void *fake_stack = NULL;
    volatile bool is_back = false;
    bool has_ended = from != &scheduler && from->state == ENDED;
    getcontext(&from->context);
    if (is_back) {
        __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
        return;
    }
    is_back = true;
    __sanitizer_start_switch_fiber(has_ended ? NULL : &fake_stack,
                                   to->stack ? to->stack : scheduler_stack,
                                   to->stack ? STACK_BYTES : scheduler_stack_bytes);
    setcontext(&to->context);
}

static void notify(const void *condition) {
    for (struct fiber *fiber = fibers; fiber < fibers + fiber_count; fiber++)
        if (fiber->state == WAITING && fiber->condition == condition)
            fiber->state = READY;
}

static void begin(void) {
    __sanitizer_finish_switch_fiber(NULL, &scheduler_stack, &scheduler_stack_bytes);
    current->run(current->argument);
    current->state = ENDED;
    notify(current);
    switch_to(current, &scheduler);
}

static void wait_for(const void *condition, const struct pollfd *watches, size_t count,
                     uint64_t deadline_ns) {
    CHECK(current && count <= WATCHES, "no fiber can wait for that");
    current->state = WAITING;
    current->condition = condition;
    current->deadline_ns = deadline_ns;
    for (size_t index = 0; index < WATCHES; index++)
        current->watches[index] = index < count ? watches[index] : (struct pollfd){-1};
    switch_to(current, &scheduler);
}

void fibers_reset(void) {
    for (size_t index = 0; index < fiber_count; index++)
        CHECK(fibers[index].state == ENDED, "a thread has outlived its daemon");
    fiber_count = 0;
    now_ns = 1000 * NS_PER_S;
}

bool fibers_pass(void) {
    size_t count = fiber_count;
    struct pollfd watches[MOST_FIBERS * WATCHES];
    for (size_t index = 0; index < count * WATCHES; index++)
        watches[index] = fibers[index / WATCHES].state == WAITING
                             ? fibers[index / WATCHES].watches[index % WATCHES]
                             : (struct pollfd){-1};
    while (poll(watches, count * WATCHES, 0) < 0)
        CHECK(errno == EINTR, "poll has failed");

    bool has_run = false;
    for (size_t index = 0; index < count; index++) {
        struct fiber *fiber = &fibers[index];
        bool is_due = watches[index * WATCHES].revents || watches[index * WATCHES + 1].revents ||
                      fiber->deadline_ns <= now_ns;
        if (fiber->state == ENDED || (fiber->state == WAITING && !is_due))
            continue;
        has_run = true;
        current = fiber;
        fiber->state = READY;
        fiber_family = fiber->family;
        error_restore(&fiber->error);
        switch_to(&scheduler, fiber);
        fiber->error = error_save();
        current = NULL;
    }
    return has_run;
}

void fibers_let_time_pass(uint64_t ns) {
    now_ns += ns;
}

void fiber_yield(void) {
    wait_for(NULL, NULL, 0, 0);
}

void fiber_await(int fd) {
    wait_for(NULL, &(struct pollfd){fd, POLLIN}, 1, NEVER_NS);
}

WRAP(int, thread_start)(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    if (fiber_count == MOST_FIBERS)
        return ERROR_SYSTEM(EAGAIN, "cannot start the thread %s", name);
    *thread = fiber_count;
    struct fiber *fiber = &fibers[fiber_count++];
    char *stack = fiber->stack;
    if (!stack) {
        stack = mmap(NULL, 2 * STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(stack != MAP_FAILED, "there is no room for a stack");
        stack += STACK_BYTES;
        mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE);
    }
    /* The last one on this stack has left the red zones of its outermost frames. */
    __asan_unpoison_memory_region(stack + STACK_BYTES - 4 * KIB, 4 * KIB);
    *fiber = (struct fiber){READY, .stack = stack, run, argument, fiber_family};
    getcontext(&fiber->context);
    fiber->context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->context, begin, 0);
    return 0;
}

FAKE(int, pthread_join)(pthread_t thread, UNUSED void **result) {
    while (fibers[thread].state != ENDED)
        wait_for(&fibers[thread], NULL, 0, NEVER_NS);
    return 0;
}

FAKE(int, pthread_cond_wait)(pthread_cond_t *condition, pthread_mutex_t *lock) {
    pthread_mutex_unlock(lock);
    wait_for(condition, NULL, 0, NEVER_NS);
    return pthread_mutex_lock(lock);
}

FAKE(int, pthread_cond_signal)(pthread_cond_t *condition) {
    notify(condition);
    return 0;
}

/* Only engines wait, and with no timeout. */
WRAP(void, futex_wait)
(_Atomic uint32_t *word, uint32_t value, UNUSED const struct timespec *timeout) {
    if (*word == value)
        wait_for((void *)word, NULL, 0, NEVER_NS);
}

WRAP(void, futex_wake_all)(_Atomic uint32_t *word) {
    notify((void *)word);
}

FAKE(int, sched_yield)(void) {
    now_ns += YIELD_NS;
    fiber_yield();
    return 0;
}

FAKE(int, usleep)(useconds_t us) {
    now_ns += us * NS_PER_US;
    fiber_yield();
    return 0;
}

static uint64_t deadline_in(int ms) {
    return ms < 0 ? NEVER_NS : now_ns + (uint64_t)ms * NS_PER_MS;
}

FAKE(int, epoll_wait)(int fd, struct epoll_event *events, int capacity, int timeout_ms) {
    if (timeout_ms)
        wait_for(NULL, &(struct pollfd){fd, POLLIN}, 1, deadline_in(timeout_ms));
    return epoll_wait(fd, events, capacity, 0);
}

FAKE(int, poll)(struct pollfd *watches, nfds_t count, int timeout_ms) {
    if (watches->fd == STDERR_FILENO)
        return 1;
    wait_for(NULL, watches, count, deadline_in(timeout_ms));
    return poll(watches, count, 0);
}

FAKE(int, ppoll)
(struct pollfd *watches, nfds_t count, const struct timespec *timeout,
 UNUSED const sigset_t *mask) {
    /* A nap is longer than it was meant to be, or a few threads would keep each other awake. */
    wait_for(NULL, watches, count, deadline_in(timeout ? 1 + (int)timeout->tv_sec * 1000 : -1));
    return poll(watches, count, 0);
}

FAKE(int, clock_gettime)(UNUSED clockid_t clock, struct timespec *time) {
    now_ns += READING_NS;
    *time = ns_to_timespec(now_ns);
    return 0;
}

unsigned long long fake_ticks(void) {
    return now_ns;
}

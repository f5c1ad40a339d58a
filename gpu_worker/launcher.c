#include "gpu_worker/launcher.h"

#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"

/* A round's launches follow each other closely, so the thread stays awake for this long. */
#define SPIN_NS (200 * NS_PER_US)

enum { POLL_US = 200 };

static struct {
    pthread_t thread;
    sem_t has_work;                /* releases the next two */
    int (*launch)(void *argument); /* NULL ends the thread */
    void *argument;                /* NULL while there is no thread */
    _Atomic bool is_running;       /* releases the next two */
    int status;
    struct error_copy reason;
} launcher;

static void await_work(void) {
    for (uint64_t began_ns = clock_now_ns(); clock_now_ns() - began_ns < SPIN_NS; sched_yield())
        if (sem_trywait(&launcher.has_work) == 0)
            return;
    TEMP_FAILURE_RETRY(sem_wait(&launcher.has_work));
}

static void *run_thread(UNUSED void *argument) {
    for (;;) {
        await_work();
        if (!launcher.launch)
            return NULL;
        launcher.status = launcher.launch(launcher.argument);
        if (launcher.status < 0)
            launcher.reason = error_save();
        atomic_store_explicit(&launcher.is_running, false, memory_order_release);
    }
}

static void await_idle(void) {
    while (atomic_load_explicit(&launcher.is_running, memory_order_acquire))
        usleep(POLL_US);
}

int launcher_begin(int (*launch)(void *argument), void *argument) {
    if (!launcher.argument) {
        sem_init(&launcher.has_work, 0, 0);
        int status = thread_start(&launcher.thread, "gradbusd-nccl", run_thread, NULL);
        if (status < 0)
            return status;
    }
    await_idle();
    launcher.launch = launch;
    launcher.argument = argument;
    atomic_store_explicit(&launcher.is_running, true, memory_order_relaxed);
    sem_post(&launcher.has_work);
    return 0;
}

int launcher_poll(const void *argument) {
    if (argument != launcher.argument)
        return 1;
    if (atomic_load_explicit(&launcher.is_running, memory_order_acquire))
        return 0;
    if (launcher.status == 0)
        return 1;
    error_restore(&launcher.reason);
    return launcher.status;
}

void launcher_end(const void *argument) {
    if (argument != launcher.argument)
        return;
    await_idle();
    launcher.launch = NULL;
    launcher.argument = NULL;
    sem_post(&launcher.has_work);
    pthread_join(launcher.thread, NULL);
    sem_destroy(&launcher.has_work);
}

#include "base/thread.h"

#include <signal.h>

#include "base/error.h"

NOINLINE int thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                          void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int number = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (number)
        return ERROR_SYSTEM(number, "cannot start the thread %s", name);
    pthread_setname_np(*thread, name);
    return 0;
}

#include "libclient/core/completions.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/cleanup.h"
#include "base/error.h"

static int create(struct completions *completions) {
    completions->poller = epoll_create1(EPOLL_CLOEXEC);
    if (completions->poller >= 0)
        completions->counter = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE);
    int status = completions->counter < 0 ? ERROR_SYSTEM(errno, "cannot create a descriptor")
                                          : completions_watch_fd(completions, completions->counter);
    if (status < 0) {
        fd_close(&completions->poller);
        fd_close(&completions->counter);
    }
    return status;
}

int completions_open(struct completions *completions) {
    pthread_mutex_lock(&completions->lock);
    int status = completions->poller < 0 ? create(completions) : 0;
    pthread_mutex_unlock(&completions->lock);
    return status;
}

void completions_deinit(struct completions *completions) {
    fd_close(&completions->poller);
    fd_close(&completions->counter);
    pthread_mutex_destroy(&completions->lock);
}

/* The lock keeps whoever sees the flag from taking a count that is not yet there. */
void completions_add(struct completions *completions, _Atomic bool *is_done) {
    pthread_mutex_lock(&completions->lock);
    atomic_store_explicit(is_done, true, memory_order_release);
    eventfd_write(completions->counter, 1);
    pthread_mutex_unlock(&completions->lock);
}

void completions_take(struct completions *completions) {
    eventfd_t one;
    pthread_mutex_lock(&completions->lock);
    eventfd_read(completions->counter, &one);
    pthread_mutex_unlock(&completions->lock);
}

int completions_watch_fd(const struct completions *completions, int fd) {
    return epoll_ctl(completions->poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN}) < 0
               ? ERROR_SYSTEM(errno, "cannot watch a descriptor")
               : 0;
}

/* Closing it would not be enough, if a forked child has a copy. */
void completions_unwatch_fd(const struct completions *completions, int fd) {
    epoll_ctl(completions->poller, EPOLL_CTL_DEL, fd, NULL);
}

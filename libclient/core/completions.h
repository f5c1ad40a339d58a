/* A client's descriptor for event loops: see gradbus_watch. It is an epoll instance. In it are an
 * eventfd, which counts the watched collectives that have ended and are not yet gone, and the
 * descriptors of watched joins. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct completions {
    pthread_mutex_t lock;
    int poller, counter; /* -1 until something is watched */
};

#define COMPLETIONS_NONE ((struct completions){PTHREAD_MUTEX_INITIALIZER, -1, -1})

int completions_open(struct completions *completions);
void completions_deinit(struct completions *completions);

/* Sets the flag, which releases the collective, and only then makes the descriptor readable. */
void completions_add(struct completions *completions, _Atomic bool *is_done);
/* For one whose flag has been seen. */
void completions_take(struct completions *completions);

int completions_watch_fd(const struct completions *completions, int fd);
void completions_unwatch_fd(const struct completions *completions, int fd);

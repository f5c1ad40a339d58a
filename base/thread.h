#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Starts a named thread that takes no signals, so that handlers run where their owner expects. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

/* Whether thread_start has started the calling thread. */
bool thread_is_ours(void);
/* Whether every other thread of the process was started by thread_start. False if in doubt. */
bool thread_is_the_only_caller(void);

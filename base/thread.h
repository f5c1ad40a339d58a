#pragma once

#include <pthread.h>

/* Starts a named thread that takes no signals, so that handlers run where their owner expects. */
int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

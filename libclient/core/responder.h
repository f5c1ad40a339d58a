/* A thread that tells the daemon where the program is now. It runs only in a process that has a
 * stack reader, and sleeps until it is asked. */
#pragma once

#include "libclient/conn/connection.h"

struct responder {
    int socket; /* -1 if there is no thread */
    pthread_t thread;
};

/* A client works as well without one, so a failure is not reported. */
void responder_start(struct responder *responder, struct connection *connection);
void responder_stop(struct responder *responder);

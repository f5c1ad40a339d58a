/* A thread for reserving and punching pages, which can take seconds that the loop does not have.
 *
 * Chores run in the order given. So a range may be handed out again as soon as its punch is queued.
 */
#pragma once

#include <pthread.h>

#include "daemon/loop.h"

struct chore {
    void (*run)(struct chore *chore); /* on the pager's thread */
    struct loop_call done;            /* then on the loop's */
    struct list link;
};

struct pager {
    struct loop *loop;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list chores;
    pthread_t thread;
    bool started, finished;
};

void pager_init(struct pager *pager, struct loop *loop);
/* Where there is no thread to be had, the chore runs on the caller's. */
void pager_queue(struct pager *pager, struct chore *chore);
/* Runs the queued chores and ends the thread. */
void pager_finish(struct pager *pager);

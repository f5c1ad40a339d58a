#include "daemon/pager.h"

#include "base/thread.h"

void pager_init(struct pager *pager, struct loop *loop) {
    *pager = (struct pager){
        .loop = loop,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
    };
    list_init(&pager->chores);
}

static void run_chore(struct pager *pager, struct chore *chore) {
    chore->run(chore);
    loop_post(pager->loop, &chore->done);
}

static void *run(void *argument) {
    struct pager *pager = argument;
    for (;;) {
        pthread_mutex_lock(&pager->lock);
        while (list_is_empty(&pager->chores) && !pager->finished)
            pthread_cond_wait(&pager->changed, &pager->lock);
        struct list *link = list_pop(&pager->chores);
        pthread_mutex_unlock(&pager->lock);
        if (!link)
            return NULL;
        run_chore(pager, CONTAINER_OF(link, struct chore, link));
    }
}

void pager_queue(struct pager *pager, struct chore *chore) {
    if (!pager->started && !pager->finished)
        pager->started = thread_start(&pager->thread, "gradbus-pager", run, pager) == 0;
    if (!pager->started) {
        run_chore(pager, chore);
        return;
    }
    pthread_mutex_lock(&pager->lock);
    list_append(&pager->chores, &chore->link);
    pthread_cond_signal(&pager->changed);
    pthread_mutex_unlock(&pager->lock);
}

void pager_finish(struct pager *pager) {
    pthread_mutex_lock(&pager->lock);
    pager->finished = true;
    pthread_cond_signal(&pager->changed);
    pthread_mutex_unlock(&pager->lock);
    if (pager->started)
        pthread_join(pager->thread, NULL);
    pager->started = false;
}

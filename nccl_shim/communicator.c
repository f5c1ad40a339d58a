#include "nccl_shim/communicator.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/thread.h"
#include "nccl_shim/device.h"

#define MAGIC UINT64_C(0x7375626461726721)

enum { POLL_US = 200 };

static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list all = {&all, &all}; /* the newest first */

int communicator_new(struct bootstrap *bootstrap, uint64_t number, int device,
                     struct communicator **made) {
    *made = malloc(sizeof **made);
    if (!*made)
        return ERROR_NO_MEMORY();
    **made =
        (struct communicator){MAGIC, bootstrap, number, device, .lock = PTHREAD_MUTEX_INITIALIZER};
    pthread_mutex_lock(&all_lock);
    list_append(all.next, &(*made)->link);
    pthread_mutex_unlock(&all_lock);
    return 0;
}

int communicator_join(struct communicator *communicator, int rank, int size) {
    char name[32];
    snprintf(name, sizeof name, "nccl-%016" PRIx64, communicator->number);
    if (size < 1)
        return ERROR(GRADBUS_EINVAL, "a communicator cannot have %d ranks", size);
    gradbus_join_options options = {sizeof options, GRADBUS_JOIN_RANK, name, rank, size};
    /* NCCL waits for a live rank for ever. The group's calls and splits inherit this. */
    options.timeout_ms = environment_text("GRADBUS_TIMEOUT") ? 0 : UINT64_MAX;
    pthread_mutex_lock(&communicator->lock);
    int status = relay(gradbus_join_start(communicator->bootstrap->client, &options,
                                          &communicator->group, &communicator->forming));
    pthread_mutex_unlock(&communicator->lock);
    return status;
}

int communicator_hold(struct communicator *communicator) {
    if (!communicator || communicator->magic != MAGIC)
        return ERROR(GRADBUS_EINVAL, "the communicator is null, or not from gradbus");
    communicator->users++;
    if (!communicator->is_ended)
        return 0;
    communicator->users--;
    return ERROR(GRADBUS_EINVAL, "the communicator has been destroyed");
}

void communicator_release(struct communicator *communicator) {
    communicator->users--;
}

static void keep(struct communicator *communicator, int status) {
    if (status < 0 && !communicator->failure) {
        communicator->failure = status;
        communicator->reason = error_save();
    }
}

static int kept(const struct communicator *communicator) {
    if (communicator->failure)
        error_restore(&communicator->reason);
    return communicator->failure;
}

static int test(struct communicator *communicator) {
    int is_done = 1;
    pthread_mutex_lock(&communicator->lock);
    if (communicator->forming)
        keep(communicator, relay(gradbus_test(communicator->forming, &is_done)));
    communicator->forming = is_done ? NULL : communicator->forming;
    int status = !is_done ? 1 : communicator->group ? 0 : kept(communicator);
    pthread_mutex_unlock(&communicator->lock);
    return status;
}

/* It polls, so that another thread can abort the communicator meanwhile. */
int communicator_settle(struct communicator *communicator, bool waits) {
    int status;
    while ((status = test(communicator)) > 0 && waits) {
        if (communicator->is_ended)
            return ERROR(GRADBUS_EABORTED, "the communicator was aborted while it was being made");
        usleep(POLL_US);
    }
    return status;
}

int communicator_enter(struct communicator *communicator) {
    int status = communicator_hold(communicator);
    if (status == 0 && (status = communicator_settle(communicator, true)) < 0)
        communicator_release(communicator);
    return status;
}

int communicator_note(struct communicator *communicator, int status) {
    if (status < 0 && gradbus_group_status(communicator->group) == status) {
        pthread_mutex_lock(&communicator->lock);
        keep(communicator, status);
        pthread_mutex_unlock(&communicator->lock);
    }
    return status;
}

int communicator_outcome(struct communicator *communicator, bool waits) {
    int status = relay(waits ? gradbus_sync_channel(communicator->group, NULL)
                             : gradbus_channel_status(communicator->group, 0));
    pthread_mutex_lock(&communicator->lock);
    keep(communicator, status);
    status = communicator->is_revoked ? 0 : kept(communicator);
    pthread_mutex_unlock(&communicator->lock);
    return status;
}

static void *await_gpu(void *communicator) {
    device_await_all(((const struct communicator *)communicator)->device);
    return NULL;
}

/* The library knows only of the replays that have begun, and leaving would cut the rest short. A
 * failed one holds its stream until this thread has asked, so another thread waits for the GPU. */
static int await_replays(struct communicator *communicator) {
    pthread_t thread;
    int status = thread_start(&thread, "gradbus", await_gpu, communicator);
    while (status == 0 && pthread_tryjoin_np(thread, NULL) != 0) {
        status = communicator_outcome(communicator, false);
        if (status < 0)
            pthread_detach(thread);
        usleep(POLL_US);
    }
    return status;
}

int communicator_finish(struct communicator *communicator) {
    int status = communicator->has_graphs && !communicator->is_revoked && !communicator->failure
                     ? await_replays(communicator)
                     : 0;
    return status < 0 ? status : communicator_outcome(communicator, true);
}

static _Thread_local bool has_communicated;

void communicator_note_thread(void) {
    has_communicated = true;
}

/* PyTorch's watchdog hears of a failure a minute before it ends the process. Meanwhile the trainer
 * would take steps on undefined gradients, and might save them. */
int communicator_poll(struct communicator *communicator) {
    gradbus_keep_streams_held(!has_communicated);
    int status = communicator_outcome(communicator, false);
    gradbus_keep_streams_held(false);
    return status;
}

static int always_interrupt(UNUSED void *context) {
    return 1;
}

/* On a thread of its own, since the caller's may have a way to be interrupted already. */
static void *cancel_request(void *request) {
    gradbus_interrupt_if(always_interrupt, NULL);
    gradbus_wait(request);
    return NULL;
}

void communicator_end(struct communicator *communicator) {
    ERROR_KEEP();
    bool is_first = !atomic_exchange(&communicator->is_ended, true);
    /* Only to release other threads. Leaving ends this rank's calls, and not those between others.
     */
    if (communicator->users > 1 && test(communicator) == 0 && communicator->group)
        gradbus_abort(communicator->group, "it ended the communicator");
    communicator_release(communicator);
    if (!is_first)
        return;
    admission_close(communicator->number);
    while (communicator->users)
        usleep(POLL_US);
    pthread_t thread;
    if (communicator->forming &&
        thread_start(&thread, "gradbus", cancel_request, communicator->forming) == 0)
        pthread_join(thread, NULL);
    gradbus_leave(communicator->group);
    free(communicator->multipliers);
    communicator->multipliers = NULL;
}

struct bootstrap *communicators_find_bootstrap(void) {
    struct bootstrap *found = NULL;
    gradbus_keep_streams_held(true);
    pthread_mutex_lock(&all_lock);
    LIST_FOR_EACH_OF (struct communicator, communicator, &all) {
        if (found || communicator_hold(communicator) < 0)
            continue;
        if (test(communicator) == 0 && gradbus_group_status(communicator->group) == 0)
            found = communicator->bootstrap;
        communicator_release(communicator);
    }
    pthread_mutex_unlock(&all_lock);
    gradbus_keep_streams_held(false);
    return found;
}

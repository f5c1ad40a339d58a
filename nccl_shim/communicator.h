/* An ncclComm_t. Its memory is never freed, so a stale handle gives an error and no crash. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "nccl_shim/bootstrap.h"
#include "nccl_shim/result.h"

struct multiplier {
    bool exists;
    int dtype;           /* NCCL's */
    const void *address; /* to be read at each call, or NULL */
    uint64_t bits;
};

struct communicator {
    uint64_t magic;
    struct bootstrap *bootstrap;
    uint64_t number; /* the same on all its ranks */
    int device;
    struct list link;
    _Atomic int users;
    atomic_bool is_ended, is_revoked, has_graphs;

    pthread_mutex_t lock; /* for the rest */
    gradbus_request *forming;
    gradbus_group *group;
    int failure; /* of its forming, or one that has ended the group */
    struct error_copy reason;
    uint64_t splits;
    struct multiplier *multipliers;
    size_t multiplier_count;
};

int communicator_new(struct bootstrap *bootstrap, uint64_t number, int device,
                     struct communicator **made);
/* Starts to join the group that has the communicator's number. */
int communicator_join(struct communicator *communicator, int rank, int size);

/* Checks the handle, and keeps its group from being left until the release. */
int communicator_hold(struct communicator *communicator);
void communicator_release(struct communicator *communicator);
/* Returns 1 while it is being formed, and otherwise how that has ended. */
int communicator_settle(struct communicator *communicator, bool waits);
/* Holds it and waits until it has been formed. After a failure it is not held. */
int communicator_enter(struct communicator *communicator);

/* Remembers a call's failure if the group has failed. Returns the status. */
int communicator_note(struct communicator *communicator, int status);
/* The first failure of its calls, those on streams included. */
int communicator_outcome(struct communicator *communicator, bool waits);
/* The same after waiting for them, and for the replays that are queued on its GPU. */
int communicator_finish(struct communicator *communicator);
/* The same without waiting. It releases held streams only for a thread that has been noted as one
 * that makes collectives or transfers. */
int communicator_poll(struct communicator *communicator);
void communicator_note_thread(void);
/* Leaves, once nobody else holds it. The caller's hold ends. */
void communicator_end(struct communicator *communicator);

/* The bootstrap of the newest communicator that works, or NULL. */
struct bootstrap *communicators_find_bootstrap(void);

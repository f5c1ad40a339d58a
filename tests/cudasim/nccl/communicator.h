/* One rank's end of a clique. Its record is never freed, so a stale handle is always noticed. */
#pragma once

#include "base/list.h"
#include "tests/cudasim/nccl/clique.h"

enum state {
    STATE_DECLARED, /* in a group that is still open */
    STATE_INITIALISING,
    STATE_READY,
    STATE_SPLITTING,
    STATE_LAUNCHING,
    STATE_FINALISING,
    STATE_FINALISED,
    STATE_ABORTED,
    STATE_DESTROYED,
};

struct ncclComm {
    struct ncclComm *next, *next_declared;
    enum state state;
    ncclResult_t error; /* once set, its operations stand still until it is aborted */
    bool is_blocking, was_grouped, shares_on_split;
    struct ncclComm *parent, *child;
    struct ncclComm **child_handle; /* where the child goes once the split has ended */
    bool is_connecting;             /* a thread waits inside a launch */
    pid_t creator, driver; /* threads: the one that initialised it, and the last to communicate */
    uint64_t rng;
    unsigned polls_left; /* before what is in progress may end */

    struct context *context;
    ncclUniqueId id;
    struct clique *clique; /* null if it was never there, and once it is no longer needed */
    int size, rank;

    struct group *deferred;                  /* what is still to reach its streams */
    struct list operations;                  /* launched and unfinished */
    uint64_t pieces[MOST_RANKS][KIND_COUNT]; /* launched so far; a collective's peer is 0 */
};

extern struct ncclComm *communicators;

static inline bool communicator_is_closed(const struct ncclComm *comm) {
    return comm->state >= STATE_ABORTED;
}

/* A child has its parent's abort flag. */
static inline bool communicator_is_aborted(const struct ncclComm *comm) {
    return comm->state == STATE_ABORTED || (comm->parent && comm->parent->state == STATE_ABORTED);
}

struct ncclComm *communicator_new(const ncclUniqueId *id, int size, int rank, bool is_blocking);
/* Each is a violation unless the handle is so. One that has an error passes for ready. */
void communicator_require_open(const struct ncclComm *comm);
void communicator_require_ready(const struct ncclComm *comm);

/* How many polls are to find it in progress: none half of the time, and none if it blocks. */
unsigned communicator_draw_delay(struct ncclComm *comm);
void communicator_join(struct ncclComm *comm);
/* Moves on if it can, and gives the asynchronous error. */
ncclResult_t communicator_poll(struct ncclComm *comm);
/* The same, until it is no longer in progress if it blocks. */
ncclResult_t communicator_settle(struct ncclComm *comm);
void communicator_close(struct ncclComm *comm, enum state state);
/* Lets go of the clique if it is closed, and has no operations left. */
void communicator_tidy(struct ncclComm *comm);

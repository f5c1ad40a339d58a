/* The functions that make, watch and end a communicator. */
#include <string.h>
#include <unistd.h>

#include "tests/cudasim/nccl/group.h"

static bool read_blocking(const ncclConfig_t *config) {
    static const ncclConfig_t model = NCCL_CONFIG_INITIALIZER;
    if (!config)
        return true;
    CHECK(config->magic == model.magic, "the configuration lacks NCCL_CONFIG_INITIALIZER");
    CHECK(config->blocking == model.blocking || config->blocking == 0 || config->blocking == 1,
          "blocking cannot be %d", config->blocking);
    return config->blocking != 0;
}

static void check_siblings(const struct ncclComm *comm) {
    for (const struct ncclComm *other = comm->next; other; other = other->next)
        if (other->creator == comm->creator && !communicator_is_closed(other) &&
            memcmp(&other->id, &comm->id, sizeof comm->id) == 0)
            CHECK(other->was_grouped && comm->was_grouped,
                  "one thread initialises several ranks without a group");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    ENTRY();
    *comm = NULL;
    if (!entry.proceeds)
        return group_spoil(entry.result);
    if (!SIM.is_usable())
        return group_spoil(fail_for_driver());
    CHECK(rank >= 0 && rank < nranks, "there is no rank %d among %d", rank, nranks);
    CHECK(nranks <= MOST_RANKS, "more than %d ranks are not simulated", MOST_RANKS);
    *comm = communicator_new(&commId, nranks, rank, read_blocking(config));
    (*comm)->shares_on_split = config && config->splitShare == 1;
    (*comm)->was_grouped = group_is_open();
    check_siblings(*comm);
    return group_add_communicator(*comm);
}

/* The child takes over the clique, so the parent must never communicate. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    ENTRY();
    *newcomm = NULL;
    if (!entry.proceeds)
        return entry.result;
    communicator_require_ready(comm);
    CHECK(comm->shares_on_split && !comm->child && !comm->driver && color == 0 &&
              key == comm->rank && config,
          "only one split of an unused communicator into the same ranks, with splitShare, is "
          "simulated");
    struct ncclComm *child = communicator_new(&comm->id, comm->size, key, read_blocking(config));
    child->context = comm->context;
    child->parent = comm;
    child->clique = clique_attach(&comm->id);
    child->state = STATE_READY;
    comm->child = child;
    comm->child_handle = newcomm;
    comm->state = STATE_SPLITTING;
    comm->polls_left = communicator_draw_delay(comm);
    atomic_store(&comm->clique->members[comm->rank].has_split, true);
    return communicator_settle(comm);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    ENTRY_OR_RETURN();
    communicator_require_ready(comm);
    *count = comm->size;
    return comm->error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    ENTRY();
    communicator_require_open(comm);
    if (!entry.proceeds) {
        if (!comm->error && entry.result != ncclInProgress)
            comm->error = entry.result;
        *asyncError = entry.result;
        return ncclSuccess;
    }
    group_poll(comm);
    communicator_require_open(comm);
    *asyncError = communicator_poll(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    ENTRY_OR_RETURN();
    communicator_require_ready(comm);
    if (comm->error)
        return comm->error;
    comm->state = STATE_FINALISING;
    comm->polls_left = communicator_draw_delay(comm);
    atomic_store(&comm->clique->members[comm->rank].has_finalised, true);
    return communicator_settle(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    ENTRY_OR_RETURN();
    if (!comm)
        return ncclSuccess;
    communicator_require_open(comm);
    CHECK(!comm->error, "a communicator that has failed must be aborted");
    if (comm->state != STATE_FINALISED)
        communicator_require_ready(comm);
    atomic_store(&comm->clique->members[comm->rank].has_finalised, true);
    for (uint64_t nap_us = 0; !list_is_empty(&comm->operations) && SIM.is_usable();)
        nap_longer(&nap_us);
    communicator_require_open(comm);
    communicator_close(comm, STATE_DESTROYED);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    ENTRY_OR_RETURN();
    if (!comm)
        return ncclSuccess;
    communicator_require_open(comm);
    CHECK(!comm->is_connecting, "another thread is inside a call on the communicator");
    group_withdraw(comm);
    communicator_close(comm, STATE_ABORTED);
    return ncclSuccess;
}

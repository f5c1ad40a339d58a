#include "tests/cudasim/nccl/communicator.h"

#include <unistd.h>

#include "tests/cudasim/nccl/operation.h"

enum { LONGEST_DELAY_POLLS = 3 };

struct ncclComm *communicators;

struct ncclComm *communicator_new(const ncclUniqueId *id, int size, int rank, bool is_blocking) {
    static uint64_t count;
    struct ncclComm *comm = SIM.record_new(sizeof *comm);
    *comm = (struct ncclComm){
        .next = communicators,
        .is_blocking = is_blocking,
        .creator = gettid(),
        .rng = scramble(SIM.seed()) + count++ * MOST_RANKS + (uint64_t)rank,
        .context = SIM.current_context(),
        .id = *id,
        .size = size,
        .rank = rank,
    };
    list_init(&comm->operations);
    return communicators = comm;
}

static void require_state(const struct ncclComm *comm, bool is_allowed) {
    static const char *const names[] = {
        [STATE_DECLARED] = "not ready: the group that initialises it is open",
        [STATE_INITIALISING] = "not ready: it is initialising",
        [STATE_SPLITTING] = "not ready: it is being split",
        [STATE_LAUNCHING] = "not ready: its last group is in progress",
        [STATE_FINALISING] = "not ready: it is finalising",
        [STATE_FINALISED] = "finalised",
        [STATE_ABORTED] = "aborted",
        [STATE_DESTROYED] = "destroyed",
    };
    CHECK(is_allowed, "the communicator is %s", names[comm->state]);
}

void communicator_require_open(const struct ncclComm *comm) {
    const struct ncclComm *known = communicators;
    while (known && known != comm)
        known = known->next;
    CHECK(known, "communicator %p never existed", (const void *)comm);
    require_state(comm, !communicator_is_closed(comm));
}

void communicator_require_ready(const struct ncclComm *comm) {
    communicator_require_open(comm);
    require_state(comm, comm->state == STATE_READY || comm->error);
}

unsigned communicator_draw_delay(struct ncclComm *comm) {
    comm->rng = scramble(comm->rng);
    if (comm->is_blocking || comm->rng % 2)
        return 0;
    return 1 + (unsigned)(comm->rng / 2 % LONGEST_DELAY_POLLS);
}

void communicator_join(struct ncclComm *comm) {
    comm->state = STATE_INITIALISING;
    comm->polls_left = communicator_draw_delay(comm);
    comm->clique = clique_attach(&comm->id);
    if (comm->clique)
        clique_join(comm->clique, comm->size, comm->rank, SIM.physical_gpu(comm->context));
}

static bool is_quiescent(const struct ncclComm *comm) {
    for (int rank = 0; rank < comm->size; rank++)
        if (!atomic_load(&comm->clique->members[rank].has_finalised))
            return false;
    return list_is_empty(&comm->operations);
}

static bool have_all_split(const struct ncclComm *comm) {
    for (int rank = 0; rank < comm->size; rank++)
        if (!atomic_load(&comm->clique->members[rank].has_split))
            return false;
    return true;
}

/* NCCL hands out the child even if the split was aborted. */
static void hand_out_child(struct ncclComm *comm) {
    if (comm->child_handle)
        *comm->child_handle = comm->child;
    comm->child_handle = NULL;
}

/* Death is seen first, and progress after it: a peer may do its part and then go. */
static bool waits_for_the_dead(const struct ncclComm *comm) {
    if (comm->state == STATE_INITIALISING)
        return !comm->clique || (clique_is_broken(comm->clique) && !clique_forms(comm->clique));
    if (comm->state == STATE_SPLITTING)
        return clique_is_broken(comm->clique) && !have_all_split(comm);
    for (int rank = 0; comm->state == STATE_FINALISING && rank < comm->size; rank++) {
        const struct member *member = &comm->clique->members[rank];
        if (member_is_gone(member) && !atomic_load(&member->has_finalised))
            return true;
    }
    LIST_FOR_EACH (link, &comm->operations)
        if (operation_is_doomed(CONTAINER_OF(link, struct operation, in_communicator)))
            return true;
    return false;
}

ncclResult_t communicator_poll(struct ncclComm *comm) {
    if (!comm->error && is_asked_for("NCCLSIM_REPORT_DEATH") && waits_for_the_dead(comm))
        comm->error = fail_because(ncclRemoteError, "a peer has died or closed its communicator");
    if (comm->error)
        return comm->error;
    if (comm->polls_left > 0)
        comm->polls_left--;
    else if ((comm->state == STATE_INITIALISING && comm->clique && clique_forms(comm->clique)) ||
             (comm->state == STATE_SPLITTING && have_all_split(comm)) ||
             (comm->state == STATE_LAUNCHING && !comm->deferred))
        comm->state = STATE_READY;
    else if (comm->state == STATE_FINALISING && is_quiescent(comm))
        comm->state = STATE_FINALISED;
    if (comm->state == STATE_READY)
        hand_out_child(comm);
    return comm->state == STATE_READY || comm->state == STATE_FINALISED ? ncclSuccess
                                                                        : ncclInProgress;
}

ncclResult_t communicator_settle(struct ncclComm *comm) {
    for (uint64_t nap_us = 0; !communicator_is_closed(comm); nap_longer(&nap_us)) {
        ncclResult_t result = communicator_poll(comm);
        if (result != ncclInProgress || !comm->is_blocking)
            return result;
    }
    return fail_because(ncclInternalError, "another thread aborted the communicator");
}

void communicator_close(struct ncclComm *comm, enum state state) {
    comm->state = state;
    hand_out_child(comm);
    if (comm->clique)
        atomic_store(&comm->clique->members[comm->rank].has_left, true);
    communicator_tidy(comm);
}

void communicator_tidy(struct ncclComm *comm) {
    if (comm->clique && communicator_is_closed(comm) && list_is_empty(&comm->operations)) {
        clique_detach(comm->clique);
        comm->clique = NULL;
    }
}

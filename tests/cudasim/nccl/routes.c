#include "tests/cudasim/nccl/routes.h"

/* A member's routes are a bit for each peer, and then one for each form of collective. */
static uint64_t route_of(const struct operation *operation, int peer) {
    return UINT64_C(1) << (operation->kind == KIND_COLLECTIVE ? MOST_RANKS + (int)operation->form
                                                              : peer);
}

static ncclResult_t await_peer(const struct operation *operation, int peer) {
    const struct ncclComm *comm = operation->comm;
    const struct member *member = &comm->clique->members[peer];
    for (uint64_t nap_us = 0;; nap_longer(&nap_us)) {
        /* Death is seen first: a peer may connect and then go. */
        bool is_reported = is_asked_for("NCCLSIM_REPORT_DEATH") && member_is_gone(member);
        if (atomic_load(&member->routes) & route_of(operation, comm->rank))
            return ncclSuccess;
        if (communicator_is_aborted(comm))
            return fail_because(ncclInternalError, "another thread aborted the communicator");
        if (is_reported)
            return fail_because(ncclRemoteError, "a peer has died or closed its communicator");
    }
}

static bool connects_in_launch(const struct ncclComm *comm) {
    return comm->parent && comm->is_blocking;
}

ncclResult_t routes_connect(struct list *operations) {
    LIST_FOR_EACH (link, operations) {
        const struct operation *operation = OPERATION_AT(link);
        struct ncclComm *comm = operation->comm;
        comm->is_connecting = connects_in_launch(comm);
        if (comm->is_connecting)
            atomic_fetch_or(&comm->clique->members[comm->rank].routes,
                            route_of(operation, operation->peer));
    }
    ncclResult_t result = ncclSuccess;
    LIST_FOR_EACH (link, operations) {
        const struct operation *operation = OPERATION_AT(link);
        for (int peer = 0; peer < operation->comm->size && result == ncclSuccess; peer++)
            if (operation->comm->is_connecting && operation_involves(operation, peer))
                result = await_peer(operation, peer);
    }
    LIST_FOR_EACH (link, operations)
        OPERATION_AT(link)->comm->is_connecting = false;
    return result;
}

#include "tests/cudasim/nccl/fixture.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>

enum { MOST_PARTNERS = 8, POLL_NAP_US = 100 };

struct partner partners[MOST_PARTNERS];

ncclUniqueId id_new(void) {
    ncclUniqueId id;
    DONE(ncclGetUniqueId(&id));
    return id;
}

ncclComm_t join(ncclUniqueId id, int size, int rank, bool is_blocking) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_blocking;
    ncclComm_t comm;
    ncclResult_t result = ncclCommInitRankConfig(&comm, size, id, rank, &config);
    REQUIRE(result == ncclSuccess || (result == ncclInProgress && !is_blocking));
    return comm;
}

ncclResult_t settle(ncclComm_t comm) {
    for (ncclResult_t state;; usleep(POLL_NAP_US)) {
        DONE(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress)
            return state;
    }
}

ncclComm_t join_and_split(ncclUniqueId id, int size, int rank, ncclComm_t *parent) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.splitShare = 1;
    ncclCommInitRankConfig(parent, size, id, rank, &config);
    DONE(settle(*parent));
    config.blocking = 1;
    ncclComm_t child;
    ncclCommSplit(*parent, 0, rank, &child, &config);
    DONE(settle(*parent));
    return child;
}

ncclComm_t alone(bool is_blocking) {
    ncclComm_t comm = join(id_new(), 1, 0, is_blocking);
    DONE(settle(comm));
    return comm;
}

void join_both(ncclComm_t *comms) {
    ncclUniqueId id = id_new();
    DONE(ncclGroupStart());
    for (int rank = 1; rank >= 0; rank--) {
        use(rank);
        comms[rank] = join(id, 2, rank, true);
    }
    DONE(ncclGroupEnd());
}

void *buffer_new(size_t bytes) {
    return as_pointer(allocate(bytes));
}

void copy(void *to, const void *from, size_t bytes) {
    OK(cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, NULL));
}

ncclResult_t sum_bytes(ncclComm_t comm, size_t count) {
    void *buffer = buffer_new(count);
    return ncclAllReduce(buffer, buffer, count, ncclUint8, ncclSum, comm, NULL);
}

static int fork_ranks(int size) {
    for (int rank = 1; rank < size; rank++) {
        int sockets[2];
        REQUIRE(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
        pid_t pid = fork();
        REQUIRE(pid >= 0);
        close(sockets[pid == 0]);
        partners[pid == 0 ? 0 : rank] = (struct partner){pid, sockets[pid != 0]};
        if (pid == 0) {
            /* Where this is not allowed, the ranks share a network namespace. */
            (void)unshare(CLONE_NEWUSER | CLONE_NEWNET);
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return rank;
        }
    }
    return 0;
}

int spread(int size, ncclUniqueId *ids) {
    int rank = fork_ranks(size);
    setenv("NCCL_HOSTID", (char[]){(char)('a' + rank), '\0'}, 1);
    start();
    if (rank > 0) {
        partner_read(partners[0].socket, ids, 2 * sizeof *ids);
        return rank;
    }
    ids[0] = id_new();
    ids[1] = id_new();
    for (int other = 1; other < size; other++)
        partner_write(partners[other].socket, ids, 2 * sizeof *ids);
    return 0;
}

void gather(int size, int rank) {
    OK(cuCtxSynchronize());
    if (rank > 0)
        _exit(0);
    for (int other = 1; other < size; other++)
        partner_join(partners[other]);
}

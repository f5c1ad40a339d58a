/* What the stand-in NCCL's own tests are built from, beside the driver's fixture. */
#pragma once

#include <nccl.h>

#include "tests/cudasim/fixture.h"
#include "tests/cudasim/violation.h"

#define YIELDS(expected, call) \
    require_result((CUresult)(expected), (CUresult)(call), #call, __FILE__, __LINE__)
#define DONE(call) YIELDS(ncclSuccess, call)

ncclUniqueId id_new(void);
/* On the current GPU. One that does not block may still be initialising. */
ncclComm_t join(ncclUniqueId id, int size, int rank, bool is_blocking);
/* Polls until it is no longer in progress. */
ncclResult_t settle(ncclComm_t comm);
/* Joins without blocking, and gives the blocking child of a split that shares the abort flag. */
ncclComm_t join_and_split(ncclUniqueId id, int size, int rank, ncclComm_t *parent);
/* A ready communicator of one rank. */
ncclComm_t alone(bool is_blocking);
/* Two blocking ranks in this process, one on each GPU. Leaves the first GPU current. */
void join_both(ncclComm_t *comms);

void *buffer_new(size_t bytes);
void copy(void *to, const void *from, size_t bytes);
/* Sums that many bytes of a new buffer in place, on the default stream. */
ncclResult_t sum_bytes(ncclComm_t comm, size_t count);

/* Forks a process for each rank but 0, and starts the driver in all. Each rank has GPU 0 of a host
 * of its own, and the same two ids. Gives the rank. */
int spread(int size, ncclUniqueId *ids);
/* In rank 0, by rank. The other ranks have rank 0 first. */
extern struct partner partners[];
/* The other ranks end here, and rank 0 waits for that. */
void gather(int size, int rank);

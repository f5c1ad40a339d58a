/* A rank's communicator in the real NCCL, for one channel.
 *
 * It has a thread that watches for NCCL's errors, and aborts it once the group has failed, which
 * ends any wait for a dead rank. The thread does nothing else,
 * since an abort waits for streams that may be held, and until the graphs that use the communicator
 * are destroyed. In a build without nccl.h, nccl_communicator_off.c implements this. */
#pragma once

#include "base/driver.h"
#include "libclient/core/channel.h"
#include "libclient/gpu/gpu.h"

struct nccl_communicator;

/* Gives GRADBUS_EUNSUPPORTED if NCCL cannot be loaded. On rank 0, it fills in the id. */
int nccl_communicator_new(const struct channel *channel, const struct gpu *gpu, char *id,
                          struct nccl_communicator **communicator);
/* Aborts it. Unless the group has failed, nothing is running on it. It may be NULL. */
void nccl_communicator_free(struct nccl_communicator *communicator);

/* The rest needs the GPU's context to be current. Each gives up after `timeout_ns`. Any other
 * failure fails the group, since the other ranks would wait inside NCCL. */

int nccl_communicator_connect(struct nccl_communicator *communicator, const char *id,
                              uint64_t timeout_ns);
int nccl_communicator_await_stream(struct nccl_communicator *communicator, CUstream stream,
                                   uint64_t timeout_ns);

/* For an alltoall in place. */
enum { NCCL_SCRATCH_BYTES = 16 << 20 };

struct nccl_call {
    struct descriptor descriptor;
    char *send, *recv;
    char *scratch;
    bool is_captured;
};

/* Returns once the call is in the stream, or the group has failed, as a timeout here makes it. */
int nccl_communicator_launch(struct nccl_communicator *communicator, const struct nccl_call *call,
                             CUstream stream, uint64_t timeout_ns);

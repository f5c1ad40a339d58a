/* A group's NCCL communicators: one for each rail, which joins one GPU of every node. None of these
 * calls waits for another node. A build without nccl.h has nccl_communicators_off.c in their place.
 */
#pragma once

#include "base/list.h"
#include "base/nccl_pair.h"
#include "gpu_worker/device.h"
#include "shm/gpu_mailbox.h"

struct nccl_communicators {
    uint64_t group_id;
    uint32_t references;
    struct list link;

    uint64_t layout; /* a hash of every node's GPUs; 0 while there are no communicators */
    uint32_t rails;
    const struct device *devices[MAX_RAILS];
    struct nccl_pair by_rail[MAX_RAILS];

    struct nccl_rail_call *calls; /* since nccl_communicators_begin */
    size_t call_count, call_capacity;
    int status; /* the first failure among them */
};

/* Opens the library on first use. */
int nccl_communicators_load(void);
int nccl_communicators_make_ids(struct notice *notice, uint32_t rails);
/* Starts to build the communicators. Set `rails` and `devices` first, and poll afterwards. */
int nccl_communicators_build(struct nccl_communicators *communicators, const struct notice *ids,
                             uint32_t nodes, uint32_t own);
/* Frees the rails' streams from whatever they are stuck in, without help from another node. */
void nccl_communicators_abort(struct nccl_communicators *communicators);

/* The calls between these two are launched together on the network streams. Poll afterwards,
 * until that gives 1. */
void nccl_communicators_begin(struct nccl_communicators *communicators);
int nccl_communicators_end(struct nccl_communicators *communicators);
void nccl_communicators_send(struct nccl_communicators *communicators, uint32_t rail, uint32_t node,
                             const char *data, uint64_t bytes);
void nccl_communicators_receive(struct nccl_communicators *communicators, uint32_t rail,
                                uint32_t node, char *data, uint64_t bytes);
void nccl_communicators_allreduce(struct nccl_communicators *communicators, uint32_t rail,
                                  char *data, uint64_t count, uint32_t dtype, uint32_t op);

/* Returns 1 once all calls have reached the streams, 0 before, or NCCL's asynchronous failure. */
int nccl_communicators_poll(struct nccl_communicators *communicators);

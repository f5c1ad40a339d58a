/* Two NCCL communicators that act as one whose launches start no thread, and that can be aborted at
 * any time.
 *
 * NCCL starts a thread for each launch on a non-blocking communicator. On a blocking one, a launch
 * that connects to a dead peer never returns, and NCCL forbids an abort while a thread is inside.
 * So a non-blocking parent is split into a blocking child of the same ranks, which takes all
 * launches. With `splitShare` they have one abort flag, so the parent's abort ends the child's
 * waits.
 *
 * To end a pair: abort the parent, wait until no thread is launching, and abort the child. Each
 * call needs the GPU's context to be current. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct nccl_pair {
    struct ncclComm *parent;
    struct ncclComm *child; /* NCCL's thread sets it, so a pair must not move */
    uint32_t rank;
    bool is_split, is_ready;
};

/* Gives GRADBUS_EUNSUPPORTED if a variable of NCCL's would override those settings. */
int nccl_pair_check_environment(void);
/* The two steps of making a pair. Each returns at once; poll until it has ended. Before NCCL 2.27,
 * a thread with several pairs must take a step for all in one NCCL group. `id` is an ncclUniqueId.
 */
int nccl_pair_connect(struct nccl_pair *pair, const void *id, uint32_t ranks, uint32_t rank);
int nccl_pair_split(struct nccl_pair *pair);
/* Gives 1 if no step is in progress, 0 if one is, or NCCL's asynchronous failure. Not during a
 * launch. */
int nccl_pair_poll(struct nccl_pair *pair);
/* Both do nothing if there is no such communicator. */
void nccl_pair_abort_parent(struct nccl_pair *pair);
void nccl_pair_abort_child(struct nccl_pair *pair);

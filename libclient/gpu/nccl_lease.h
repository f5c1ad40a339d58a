/* Keeps another node's abort from passing for a result, even if this node has not heard of it.
 *
 * An aborted kernel of NCCL's sends junk. So the gate accepts NCCL's result only while the rank
 * holds a lease, which lasts for a few seconds from a request that every other node has answered.
 * Without one, as while a daemon is stopped or cut off, it waits for a renewal or for the group's
 * failure. In turn, a rank aborts only once every other node has failed the group, or all leases
 * that its own node has given have run out.
 *
 * The lease's end is written in the GPU's time, so it also holds while the rank's process is
 * stopped. daemon/internode/lease.h carries the requests. */
#pragma once

#include "shm/group_page.h"
#include "shm/signals.h"

struct nccl_lease {
    struct group_page_layout *page;
    struct signal_slot *slot; /* the rank's first */
    uint32_t request;
    uint64_t requested_ns;
    uint64_t end_ns;     /* 0 before the first grant */
    uint32_t gpu_clock;  /* the last reading that the gate has published */
    uint64_t reading_ns; /* no earlier than that was taken */
};

/* Makes the first request. */
void nccl_lease_init(struct nccl_lease *lease, struct group_page_layout *page,
                     struct signal_slot *slot);
/* Call many times in a lease's length. */
void nccl_lease_renew(struct nccl_lease *lease);
/* After the group has failed on this node: returns once no other node can accept a result. */
void nccl_lease_await_other_nodes(const struct nccl_lease *lease);

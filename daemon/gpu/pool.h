/* A job's GPU memory as the daemon accounts for it: blocks, and the buffers that are cut from them.
 *
 * The worker makes and zeroes the memory. The daemon keeps each block's descriptor, so that buffers
 * outlive a worker. Blocks are never shared between jobs, and an empty one is kept for a moment.
 */
#pragma once

#include "base/range_map.h"
#include "daemon/core/client.h"
#include "gpu_worker/orders.h"

struct pool {
    struct block **blocks; /* by number; NULL where there is none */
    uint32_t capacity;
    struct loop_timer trim;
};

void pool_init(struct pool *pool);
/* The job has no worker and no buffers any more. */
void pool_deinit(struct pool *pool);

/* A range of a block. Its memory is there, and zeroed, once the worker has carried out its order.
 */
struct lease {
    struct job *job;
    struct block *block; /* NULL for none */
    struct range range;
};

/* With `is_private` it gets a block to itself. */
int lease_take(struct lease *lease, struct job *job, const struct gpu_id *gpu, uint64_t bytes,
               bool is_private);
struct order_message lease_order(const struct lease *lease);
/* Takes the order's report, and returns its outcome. */
int lease_settle(const struct lease *lease, const struct report *report, struct wire_fds *fds);
uint64_t lease_place(const struct lease *lease);
/* The descriptor stays the block's. */
void lease_share(const struct lease *lease, struct gpu_share *share, struct wire_fds *fds);
void lease_end(struct lease *lease);

/* On success the client gets its reply later. */
int pool_allocate(struct client *client, const struct wire_request *request);
/* For a rank that is to read another's buffers. The descriptor stays the block's. */
int pool_share_block(struct job *job, uint32_t number, struct gpu_share *share,
                     struct wire_fds *fds);
/* False if the client owns no buffer that starts there. */
bool pool_free(struct client *client, uint64_t place, bool quarantined);

void pool_lose_worker(struct pool *pool);
/* Gives a new worker the blocks that outlived the last. */
void pool_adopt_blocks(struct pool *pool);

/* One rank's side of shm/block_offers.h. The channel's gpu_lock guards it, and the GPU's context is
 * current. */
#pragma once

#include "libclient/core/channel.h"
#include "libclient/gpu/memory.h"

struct peer_blocks;

int peer_blocks_new(const struct channel *channel, const struct gpu *gpu,
                    struct peer_blocks **blocks);
/* It `unmaps` only if the GPU is idle. `blocks` may be NULL. */
void peer_blocks_free(struct peer_blocks *blocks, bool unmaps);

/* Withdraws the blocks that this rank has freed, and follows the others' offers. `stream` comes
 * after the channel's earlier kernels. What cannot be mapped is simply staged by its owner. */
void peer_blocks_update(struct peer_blocks *blocks, CUstream stream);
/* Offers the buffer's block. If all ranks have mapped it, fills in the address for each. */
void peer_blocks_expose(struct peer_blocks *blocks, const struct buffer *buffer, char *address,
                        char **addresses);

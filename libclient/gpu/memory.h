/* The blocks of GPU memory that hold this client's buffers. Each is mapped while it holds one. */
#pragma once

#include "libclient/gpu/gpu.h"
#include "shm/gpu_block.h"

/* As gpu_alloc, in a block that no other buffer ever gets. */
int gpu_alloc_alone(gradbus_client *client, size_t bytes, int ordinal, struct buffer **buffer);
/* Maps a block of another rank's for this GPU's kernels. */
int gpu_map_block(gradbus_client *client, uint32_t number, const struct gpu *gpu,
                  struct gpu_block *block);
/* What stands for the buffer's block in shm/block_offers.h, and whether that is still mapped. */
uint64_t gpu_offer_of(const struct buffer *buffer);
bool gpu_offer_is_mapped(struct buffers *buffers, uint64_t offer);

/* As connection_ask, with the time that a GPU worker may take. */
int gpu_ask(gradbus_client *client, const struct wire_request *request, struct wire_reply *reply,
            struct wire_fds *fds);

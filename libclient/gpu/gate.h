/* What a channel needs to run collectives on its ranks' own streams: the kernels of
 * kernels/cuda/gate.cu, and either every rank's scratch or NCCL. The channel's gpu_lock guards it.
 */
#pragma once

#include "kernels/cuda/gate_parameters.h"
#include "libclient/gpu/nccl_communicator.h"
#include "libclient/gpu/peer_blocks.h"

struct gate {
    const struct gpu *gpu;
    struct gate_kernels {
        CUfunction gate, collective, add_patterns, before_nccl, after_nccl;
    } kernels;
    struct segment group_page; /* a second mapping of its start, which is registered */
    CUstream check_stream;
    struct gate_parameters common; /* the fields that no call changes */

    /* For the engine "ranks". */
    uint32_t most_lanes; /* a kernel's blocks; the same on all ranks */
    struct buffer *scratch;
    struct gpu_block peer_scratch[GATE_MOST_RANKS];
    struct peer_blocks *peer_blocks; /* NULL in a channel for replays, which uses its parent's */

    /* For the engine "nccl". */
    struct nccl_communicator *communicator;
    struct segment node_slots;                 /* a second mapping, which is registered */
    CUdeviceptr private_page, private_scratch; /* the latter is 0 until it is needed */
};

/* Gives the channel's port a gate, with what both engines need. The GPU's context is current. */
int gate_new(struct channel *channel, const struct gpu *gpu, struct gate **gate);
/* Lets kernels reach shared memory, at *address. The driver registers an address once, so this
 * takes a second mapping. */
int gate_register(struct segment *mapping, void *shared, size_t bytes, char **address);
/* Of all that the ranks must agree on. */
uint64_t gate_hash_call(const struct descriptor *call);

/* Frees what is not the driver's, for a GPU that has failed or is still busy. `gate` may be NULL.
 */
void gate_forget(struct gate *gate);

/* A rank's part of the known sum. No byte is 0, and each differs from the nearby ranks', so a wrong
 * address or a lost access changes the sum. */
static inline uint32_t gate_pattern_of(uint32_t rank) {
    return 0x01010101U * (rank % UINT8_MAX + 1);
}

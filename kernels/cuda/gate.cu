/* The kernels that the library launches on a rank's own stream. */
#ifdef __CUDACC__
#include "kernels/cuda/block.cuh"
#endif

#include "kernels/cuda/nccl_gate.cuh"
#include "kernels/cuda/ranks_engine.cuh"

/* One block, before a collective of many. So only it waits for a late rank, and the trainer's other
 * streams keep the GPU. If it is cancelled, the collective finds that out for itself. */
GATE_KERNEL(gate) {
    BLOCK_SHARED gate_block block;
    gate_begin(call, block);
    gate_exchange(call, block);
}

GATE_KERNEL(collective) {
    BLOCK_SHARED gate_block block;
    BLOCK_SHARED cuda_parameters task;
    gate_begin(call, block);
    collective_block(call, block, task).run();
    gate_end(call, block);
}

GATE_KERNEL(before_nccl) {
    BLOCK_SHARED gate_block block;
    gate_begin(call, block);
    admit_nccl(call, block);
}

GATE_KERNEL(after_nccl) {
    BLOCK_SHARED gate_block block;
    gate_begin(call, block);
    accept_nccl_result(call, block);
    gate_end(call, block);
}

/* It waits for nobody, since it finds out whether flags can arrive at all. */
GATE_KERNEL(add_patterns) {
    first_threads(call.ranks, [&](uint32_t rank) {
        gate_page *other = page_of(call, rank);
        store_relaxed(&other->sums[call.rank],
                      load_relaxed<uint32_t>(&other->pattern) +
                          load_relaxed<uint32_t>(&page_of(call, call.rank)->pattern));
    });
}

/* For kernels whose blocks wait for other GPUs. tests/cudasim/kernels.cc has the same names.
 *
 * Such a kernel is written as one block's program. Threads differ only inside first_threads() and
 * ALL_THREADS, and write only there. So the program also runs as host code, with loops for those.
 */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/gate_parameters.h"

#define GATE_KERNEL(name)                                               \
    extern "C" __global__ void __launch_bounds__(GATE_BLOCK_THREADS, 1) \
        name(const __grid_constant__ gate_parameters call)
#define BLOCK_SHARED __shared__

/* Within the block, which runs its tasks alone. */
DEVICE size_t thread_index() {
    return threadIdx.x;
}

DEVICE size_t thread_count() {
    return blockDim.x;
}

DEVICE uint32_t block_index() {
    return blockIdx.x;
}

DEVICE uint32_t block_count() {
    return gridDim.x;
}

/* The first barrier keeps the step's writes behind every thread's earlier reads. */
template <typename Step> DEVICE void first_threads(uint32_t count, Step step) {
    __syncthreads();
    if (threadIdx.x < count)
        step(threadIdx.x);
    __syncthreads();
}

/* Precedes a statement, which comes between two calls of first_threads. They order it. */
#define ALL_THREADS

/* Other GPUs and the host take part, so all of these have the system's scope. */

DEVICE void fence() {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

template <typename Word> DEVICE Word load_relaxed(const void *from) {
    if constexpr (sizeof(Word) == sizeof(uint32_t)) {
        uint32_t value;
        asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
        return value;
    } else {
        uint64_t value;
        asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
        return value;
    }
}

DEVICE uint64_t load_acquire(const void *from) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void store_relaxed(void *to, uint32_t value) {
    asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

DEVICE void store_relaxed(void *to, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

/* These two are relaxed, are for this GPU's own words, and give the earlier value. */

DEVICE uint32_t increment(uint32_t *word) {
    return atomicAdd(word, 1);
}

DEVICE uint32_t replace_zero(uint32_t *word, uint32_t value) {
    return atomicCAS(word, 0, value);
}

DEVICE uint64_t gpu_time_ns() {
    uint64_t value;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(value) : : "memory");
    return value;
}

/* Between the looks of a thread that waits. */
DEVICE void relax(uint32_t looks) {
    constexpr uint32_t EAGER_LOOKS = 256, NAP_NS = 500;
    if (looks > EAGER_LOOKS)
        __nanosleep(NAP_NS);
}

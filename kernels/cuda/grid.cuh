/* For kernels whose threads never communicate. tests/cudasim/kernels.cc has the same names. */
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/parameters.h"

/* Four blocks to a multiprocessor leave each thread 64 registers. */
#define KERNEL(name)                                                    \
    extern "C" __global__ void __launch_bounds__(CUDA_BLOCK_THREADS, 4) \
        name(const __grid_constant__ cuda_parameters task)

DEVICE size_t thread_index() {
    return size_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

DEVICE size_t thread_count() {
    return size_t{gridDim.x} * blockDim.x;
}

/* The GPU worker's kernels, in each of which a whole grid runs one task: one for each type and
 * operator, a copy, the weighted sums, and mean.cuh's. */
#ifdef __CUDACC__
#include "kernels/cuda/grid.cuh"
#endif

#include "kernels/cuda/reduce.cuh"

#include "kernels/cuda/mean.cuh"
#include "kernels/cuda/weighted_sum.cuh"

KERNEL(copy) {
    copy_bytes(task);
}

#define DEFINE_REDUCTION(type, op)                                          \
    KERNEL(reduce_##type##_##op) {                                          \
        reduce<under<type, operation::op>::type_used, operation::op>(task); \
    }
CUDA_REDUCTIONS(DEFINE_REDUCTION)

#define DEFINE_MEAN_HALVES(type)                                      \
    KERNEL(sum_to_wide_##type) {                                      \
        sum_to_wide<under<type, operation::avg>::type_used>(task);    \
    }                                                                 \
    KERNEL(mean_from_wide_##type) {                                   \
        mean_from_wide<under<type, operation::avg>::type_used>(task); \
    }
CUDA_INTEGERS(DEFINE_MEAN_HALVES)

#define DEFINE_WEIGHTED_SUM(type) \
    KERNEL(weighted_sum_##type) { \
        weighted_sum<type>(task); \
    }
CUDA_WEIGHTED_SUMS(DEFINE_WEIGHTED_SUM)

/* What the kernels and the code that launches them agree on, beside the parameter. */
#pragma once

enum {
    CUDA_BLOCK_THREADS = 256,
    CUDA_VECTOR_BYTES = 16,
    /* What a thread takes from each source in one turn of its loop. */
    CUDA_THREAD_VECTORS = 2,
};

/* Calls X(type, operator) for each kernel, whose name is reduce_TYPE_OPERATOR. A conversion counts
 * as a type. */
#define CUDA_REDUCTIONS(X)             \
    CUDA_SAME_TYPE_REDUCTIONS(X)       \
    CUDA_OPERATORS(X, f8e4m3_to_f32)   \
    CUDA_OPERATORS(X, f8e5m2_to_f32)   \
    CUDA_OPERATORS(X, f8e4m3_from_f32) \
    CUDA_OPERATORS(X, f8e5m2_from_f32) \
    CUDA_OPERATORS(X, f16_to_f32)      \
    CUDA_OPERATORS(X, bf16_to_f32)     \
    CUDA_OPERATORS(X, f16_from_f32)    \
    CUDA_OPERATORS(X, bf16_from_f32)
/* In the order of gradbus_dtype, and then of the operators of a task. */
#define CUDA_SAME_TYPE_REDUCTIONS(X) \
    CUDA_OPERATORS(X, f16)           \
    CUDA_OPERATORS(X, bf16)          \
    CUDA_OPERATORS(X, f32)           \
    CUDA_OPERATORS(X, f64)           \
    CUDA_OPERATORS(X, i8)            \
    CUDA_OPERATORS(X, u8)            \
    CUDA_OPERATORS(X, i32)           \
    CUDA_OPERATORS(X, u32)           \
    CUDA_OPERATORS(X, i64)           \
    CUDA_OPERATORS(X, u64)           \
    CUDA_OPERATORS(X, f8e4m3)        \
    CUDA_OPERATORS(X, f8e5m2)
#define CUDA_OPERATORS(X, type) \
    X(type, sum) X(type, prod) X(type, min) X(type, max) X(type, avg) X(type, weighted)

/* Calls X(type) for each two kernels whose names are sum_to_wide_TYPE and mean_from_wide_TYPE. */
#define CUDA_INTEGERS(X) X(i8) X(u8) X(i32) X(u32) X(i64) X(u64)

/* Calls X(type) for each kernel whose name is weighted_sum_TYPE. */
#define CUDA_WEIGHTED_SUMS(X) X(f16) X(bf16) X(f32) X(f64)

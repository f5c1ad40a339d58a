/* Stands in for device.cuh, grid.cuh and block.cuh of kernels/cuda. A grid runs one block after
 * another, and a block one thread after another. Kernels of different streams run side by side. */

/* GCC 12's vectoriser gets the sum of i32 wrong: it stores the last operand, not the total. */
#ifndef __clang__
#pragma GCC optimize("no-tree-vectorize")
#endif

#include "tests/cudasim/kernels.h"

#include <string.h>
#include <time.h>

#include "kernels/cpu/float_mode.h"
#include "kernels/cuda/gate_parameters.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/parameters.h"

#define LANES(bytes) 1
#include "kernels/cpu/vectors.h"
#undef LANES

#define DEVICE inline
#define UNROLLED
#define ROLLED
#define KERNEL(name) static void name(const cuda_parameters &task)
#define GATE_KERNEL(name) static void name(const gate_parameters &call)
#define BLOCK_SHARED
#define ALL_THREADS for (current.index = 0; current.index < current.count; current.index++)

struct vector {
    uint32_t words[4];
};

static thread_local struct {
    size_t index, count;
    uint32_t block, blocks;
} current;

static size_t thread_index() {
    return current.index;
}

static size_t thread_count() {
    return current.count;
}

template <typename Unit> static Unit global_load(const char *from) {
    Unit unit;
    memcpy(&unit, sim_kernel_access(reinterpret_cast<uintptr_t>(from), sizeof unit, false),
           sizeof unit);
    return unit;
}

template <typename Unit> static void global_store(char *to, Unit unit) {
    memcpy(sim_kernel_access(reinterpret_cast<uintptr_t>(to), sizeof unit, true), &unit,
           sizeof unit);
}

static float half_to_float(uint16_t bits) {
    return f16_widen(halves{bits})[0];
}

static uint16_t float_to_half(float value) {
    return f16_narrow(floats{value})[0];
}

static uint32_t block_index() {
    return current.block;
}

static uint32_t block_count() {
    return current.blocks;
}

template <typename Step> static void first_threads(uint32_t count, Step step) {
    for (uint32_t thread = 0; thread < count && thread < current.count; thread++)
        step(thread);
}

template <typename Word> static Word *word_at(const void *address, bool writes) {
    return static_cast<Word *>(
        sim_kernel_access(reinterpret_cast<uintptr_t>(address), sizeof(Word), writes));
}

static void fence() {
    __atomic_thread_fence(__ATOMIC_ACQ_REL);
}

template <typename Word> static Word load_relaxed(const void *from) {
    return __atomic_load_n(word_at<Word>(from, false), __ATOMIC_RELAXED);
}

static uint64_t load_acquire(const void *from) {
    return __atomic_load_n(word_at<uint64_t>(from, false), __ATOMIC_ACQUIRE);
}

template <typename Word> static void store_relaxed(void *to, Word value) {
    __atomic_store_n(word_at<Word>(to, true), value, __ATOMIC_RELAXED);
}

static uint32_t increment(uint32_t *word) {
    return __atomic_fetch_add(word_at<uint32_t>(word, true), 1, __ATOMIC_RELAXED);
}

static uint32_t replace_zero(uint32_t *word, uint32_t value) {
    uint32_t seen = 0;
    __atomic_compare_exchange_n(word_at<uint32_t>(word, true), &seen, value, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return seen;
}

/* Not the host's monotonic clock, so that mixing the two up shows. */
static uint64_t gpu_time_ns() {
    timespec now{};
    clock_gettime(CLOCK_REALTIME, &now);
    return static_cast<uint64_t>(now.tv_sec) * 1000000000 + static_cast<uint64_t>(now.tv_nsec);
}

static void relax(uint32_t looks) {
    sim_kernel_nap(looks);
}

#include "kernels/cuda/gate.cu"
#include "kernels/cuda/reduce.cu"

template <void kernel(const cuda_parameters &)>
static void run_grid(const void *parameter, uint32_t blocks, uint32_t threads_per_block) {
    cuda_parameters task;
    memcpy(&task, parameter, sizeof task);
    /* A GPU's rounding does not depend on the mode of the thread that launched. */
    float_mode mode = float_mode_enter();
    current.count = size_t{blocks} * threads_per_block;
    for (current.index = 0; current.index < current.count; current.index++)
        kernel(task);
    float_mode_restore(mode);
}

template <void kernel(const gate_parameters &)>
static void run_blocks(const void *parameter, uint32_t blocks, uint32_t threads_per_block) {
    gate_parameters call;
    memcpy(&call, parameter, sizeof call);
    float_mode mode = float_mode_enter();
    current.count = threads_per_block;
    current.blocks = blocks;
    for (current.block = 0; current.block < blocks; current.block++)
        kernel(call);
    float_mode_restore(mode);
}

const sim_kernel *sim_kernel_find(const char *name) {
#define ENTRY(kernel) {#kernel, run_grid<kernel>, sizeof(cuda_parameters)},
#define GATE_ENTRY(kernel) {#kernel, run_blocks<kernel>, sizeof(gate_parameters)},
#define REDUCTION_ENTRY(type, op) ENTRY(reduce_##type##_##op)
#define WEIGHTED_SUM_ENTRY(type) ENTRY(weighted_sum_##type)
#define MEAN_ENTRIES(type) ENTRY(sum_to_wide_##type) ENTRY(mean_from_wide_##type)
    static const sim_kernel kernels[] = {
        ENTRY(copy) CUDA_REDUCTIONS(REDUCTION_ENTRY) CUDA_WEIGHTED_SUMS(WEIGHTED_SUM_ENTRY)
            CUDA_INTEGERS(MEAN_ENTRIES) GATE_ENTRY(gate) GATE_ENTRY(collective)
                GATE_ENTRY(add_patterns) GATE_ENTRY(before_nccl) GATE_ENTRY(after_nccl)};
    for (const sim_kernel &kernel : kernels)
        if (strcmp(kernel.name, name) == 0)
            return &kernel;
    return nullptr;
}

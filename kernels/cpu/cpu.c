#include "kernels/cpu/cpu.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/parse.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/float_mode.h"

/* A block is still in the first-level cache when it is copied to the other destinations. */
#define BLOCK_BYTES (8 * KIB)
enum { SMALLEST_VECTOR_BYTES = 16, MOST_KERNELS = 3 };

static bool always(void) {
    return true;
}

static const struct cpu_kernel portable = {"portable", always, &reducers_portable};

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned eax;
    unsigned ebx;
    unsigned ecx;
    unsigned edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static const struct cpu_kernel avx512 = {"avx512", has_avx512, &reducers_avx512};
static const struct cpu_kernel avx2 = {"avx2", has_avx2, &reducers_avx2};
const struct cpu_kernel *const cpu_kernels[MOST_KERNELS + 1] = {&avx512, &avx2, &portable, NULL};
#else
static const struct cpu_kernel neon = {"neon", always, &reducers_neon};
const struct cpu_kernel *const cpu_kernels[MOST_KERNELS + 1] = {&neon, &portable, NULL};
#endif

static const struct cpu_kernel *_Atomic selected = &portable;

int cpu_select(void) {
    const struct cpu_kernel *usable[MOST_KERNELS] = {&portable};
    const char *names[MOST_KERNELS];
    int count = 0;
    for (const struct cpu_kernel *const *kernel = cpu_kernels; *kernel; kernel++) {
        if ((*kernel)->is_supported()) {
            usable[count] = *kernel;
            names[count++] = (*kernel)->name;
        }
    }
    const char *wanted = environment_text("GRADBUS_KERNEL");
    int index = wanted ? parse_choice("GRADBUS_KERNEL", wanted, names, count) : 0;
    if (index < 0)
        return index;
    atomic_store_explicit(&selected, usable[index], memory_order_relaxed);
    return 0;
}

const struct cpu_kernel *cpu_selected(void) {
    return atomic_load_explicit(&selected, memory_order_relaxed);
}

/* On these CPUs, storing a sum in place to all ranks from registers is up to a tenth faster than
 * copying each block from the first destination. */
bool cpu_favours_stores(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd") || __builtin_cpu_is("icelake-server");
#else
    return false;
#endif
}

static void fan_out(const struct task *task, const char *from, size_t offset, size_t bytes) {
    for (uint32_t index = 0; index < task->destination_count; index++)
        if (task->destinations[index] != from)
            cpu_copy(task->destinations[index] + offset, from + offset, bytes);
}

static void reduce_block(const struct cpu_kernel *kernel, const struct task *task, size_t first,
                         size_t end) {
    uint32_t targets = task->stores_to_all ? task->destination_count : 1;
    if ((end - first) * dtype_size(task->dtype) >= SMALLEST_VECTOR_BYTES)
        first = kernel->reducers->of[task->dtype][task->conversion](task, targets, first, end);
    if (first < end)
        reducers_scalar.of[task->dtype][task->conversion](task, targets, first, end);
}

void cpu_run_with(const struct cpu_kernel *kernel, const struct task *task) {
    /* Bytes are those of the destinations. */
    int shift = __builtin_ctzll(task_destination_size(task));
    size_t bytes = task->count << shift;
    float_mode mode = float_mode_enter();
    for (size_t offset = 0; offset < bytes; offset += BLOCK_BYTES) {
        size_t length = MIN(BLOCK_BYTES, bytes - offset);
        if (task->op != TASK_COPY)
            reduce_block(kernel, task, offset >> shift, (offset + length) >> shift);
        if (task->op == TASK_COPY)
            fan_out(task, task->sources[0], offset, length);
        else if (!task->stores_to_all)
            fan_out(task, task->destinations[0], offset, length);
    }
    float_mode_restore(mode);
}

void cpu_run(const struct task *task) {
    cpu_run_with(cpu_selected(), task);
}

bool cpu_weighted_sum(const struct cpu_kernel *kernel, const struct weighted_sum *weighted_sum) {
    float_mode mode = float_mode_enter();
    bool is_finite = kernel->reducers->weighted_sum[weighted_sum->dtype](weighted_sum);
    float_mode_restore(mode);
    return is_finite;
}

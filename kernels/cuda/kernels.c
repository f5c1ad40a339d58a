#include "kernels/cuda/kernels.h"

#include <stdio.h>
#include <string.h>

#include "kernels/cuda/launch.h"

extern const unsigned char reduce_fatbin[];

/* A conversion has no kernels for f32 and f64, and one for each integer. */
static int find_reductions(CUfunction by_op[static TASK_REDUCTIONS], CUmodule module,
                           uint32_t conversion, uint32_t dtype) {
    static const char *const suffixes[TASK_CONVERSION_COUNT] = {
        [TASK_SAME_TYPE] = "", [TASK_TO_WIDE] = "_to_f32", [TASK_FROM_WIDE] = "_from_f32"};
    char name[48];
    if (conversion != TASK_SAME_TYPE && dtype_is_integer(dtype)) {
        bool sums = conversion == TASK_TO_WIDE;
        snprintf(name, sizeof name, "%s_%s", sums ? "sum_to_wide" : "mean_from_wide",
                 dtype_names[dtype]);
        return DRIVER(cuModuleGetFunction, &by_op[sums ? GRADBUS_SUM : GRADBUS_AVG], module, name);
    }
    if (conversion != TASK_SAME_TYPE && !dtype_is_narrow_float(dtype))
        return 0;
    int status = 0;
    for (uint32_t op = 0; op < TASK_REDUCTIONS && status == 0; op++) {
        snprintf(name, sizeof name, "reduce_%s%s_%s", dtype_names[dtype], suffixes[conversion],
                 op == TASK_WEIGHTED_SUM ? "weighted" : op_names[op]);
        status = DRIVER(cuModuleGetFunction, &by_op[op], module, name);
    }
    return status;
}

int cuda_kernels_load(struct cuda_kernels *kernels) {
    CUmodule module;
    int status = DRIVER(cuModuleLoadData, &module, reduce_fatbin);
    for (uint32_t conversion = 0; conversion < TASK_CONVERSION_COUNT; conversion++)
        for (uint32_t dtype = 0; dtype < DTYPE_COUNT && status == 0; dtype++)
            status = find_reductions(kernels->reduce[conversion][dtype], module, conversion, dtype);
    for (uint32_t dtype = 0; dtype < WEIGHTED_SUM_DTYPES && status == 0; dtype++) {
        char name[32];
        snprintf(name, sizeof name, "weighted_sum_%s", dtype_names[dtype]);
        status = DRIVER(cuModuleGetFunction, &kernels->weighted_sum[dtype], module, name);
    }
    return status < 0 ? status : DRIVER(cuModuleGetFunction, &kernels->copy, module, "copy");
}

int cuda_kernels_run(const struct cuda_kernels *kernels, const struct task *task, CUstream stream) {
    if (task->source_count == 0 || task->source_count > CUDA_MOST_OPERANDS ||
        task->destination_count > CUDA_MOST_OPERANDS)
        return ERROR(GRADBUS_EINVAL,
                     "a GPU task has %u sources and %u destinations; it takes 1 to %d sources and "
                     "at most as many destinations",
                     task->source_count, task->destination_count, CUDA_MOST_OPERANDS);
    bool is_copy = task->op == TASK_COPY;
    size_t bytes = task->count * dtype_size(task->dtype);
    double factor = task_factor(task);
    struct cuda_parameters parameters = {.count = is_copy ? bytes : task->count,
                                         .source_count = task->source_count,
                                         .divisor = task_divisor(task),
                                         .multiplies = factor != 0,
                                         .factor_f32 = (float)factor,
                                         .factor_f64 = factor};
    for (uint32_t index = 0; index < task->source_count; index++)
        parameters.sources[index] = task->sources[index];
    if (task->op == TASK_WEIGHTED_SUM)
        memcpy(parameters.weights, task->weights, task->source_count * sizeof *task->weights);
    for (uint32_t index = 0; index < task->destination_count; index++)
        if (!is_copy || task->destinations[index] != task->sources[0])
            parameters.destinations[parameters.destination_count++] = task->destinations[index];
    if (bytes == 0 || parameters.destination_count == 0)
        return 0;

    /* Blocks start in order, so a full grid moves through memory as one front. That is 4% faster
     * than a smaller grid that loops. The largest buffer takes 2^29 blocks. */
    uint64_t blocks =
        divide_up(bytes, CUDA_BLOCK_THREADS * CUDA_THREAD_VECTORS * CUDA_VECTOR_BYTES);
    CUfunction kernel =
        is_copy ? kernels->copy : kernels->reduce[task->conversion][task->dtype][task->op];
    return DRIVER(cuLaunchKernel, kernel, (unsigned)blocks, 1, 1, CUDA_BLOCK_THREADS, 1, 1, 0,
                  stream, (void *[]){&parameters}, NULL);
}

_Static_assert((int)WEIGHTED_SUM_MOST_SOURCES <= (int)CUDA_MOST_OPERANDS,
               "one launch takes them all");

int cuda_kernels_weighted_sum(const struct cuda_kernels *kernels,
                              const struct weighted_sum *weighted_sum, char *not_finite,
                              CUstream stream) {
    struct cuda_parameters parameters = {
        .count = weighted_sum->count,
        .source_count = weighted_sum->source_count,
        .weighted_sum = {.to = weighted_sum->to,
                         .not_finite = not_finite,
                         .divisor = weighted_sum->divisor,
                         .is_wide = weighted_sum->is_wide},
    };
    for (uint32_t index = 0; index < weighted_sum->source_count; index++) {
        const struct weighted_sum_source *source = &weighted_sum->sources[index];
        parameters.sources[index] = source->data;
        parameters.weighted_sum.weights[index] = source->weight;
        parameters.weighted_sum.wide_sources[index / 64] |= (uint64_t)source->is_wide << index % 64;
    }
    uint64_t blocks = divide_up(weighted_sum->count * dtype_size(weighted_sum->dtype),
                                CUDA_BLOCK_THREADS * CUDA_VECTOR_BYTES);
    return DRIVER(cuLaunchKernel, kernels->weighted_sum[weighted_sum->dtype], (unsigned)blocks, 1,
                  1, CUDA_BLOCK_THREADS, 1, 1, 0, stream, (void *[]){&parameters}, NULL);
}

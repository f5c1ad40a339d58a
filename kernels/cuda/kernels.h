/* Runs tasks on a GPU, with the same bits as on the CPU. */
#pragma once

#include "base/driver.h"
#include "kernels/cuda/parameters.h"
#include "kernels/task.h"

struct cuda_kernels {
    CUfunction reduce[TASK_CONVERSION_COUNT][DTYPE_COUNT][OP_COUNT], copy;
};

/* Loads every kernel into the current context. A later load could synchronise. */
int cuda_kernels_load(struct cuda_kernels *kernels);
/* Enqueues a task of at most CUDA_MOST_OPERANDS sources and as many destinations. Its pointers are
 * aligned to its elements, and the context that is current may access them. */
int cuda_kernels_run(const struct cuda_kernels *kernels, const struct task *task, CUstream stream);

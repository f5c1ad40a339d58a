/* What one hop of an allreduce computes. Every hop rounds to the type, and min and max drop NaNs.
 */
#pragma once

#include "tests/cudasim/nccl/entry.h"

/* 0 for a type that is not simulated. */
size_t arithmetic_size(ncclDataType_t type);
/* Multiplies floats by 1 / ranks, which is how an average begins. */
void arithmetic_scale(ncclDataType_t type, char *values, size_t bytes, int ranks);
void arithmetic_fold(ncclDataType_t type, ncclRedOp_t op, char *totals, const char *operands,
                     size_t bytes);

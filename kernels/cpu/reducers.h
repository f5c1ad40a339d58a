/* Each instruction set's reducers, by type. A file of its own builds each from all_types.h. */
#pragma once

#include "kernels/cpu/cpu.h"

extern cpu_reducer *const reducers_avx512[DTYPE_COUNT];
extern cpu_reducer *const reducers_avx2[DTYPE_COUNT];
extern cpu_reducer *const reducers_neon[DTYPE_COUNT];
extern cpu_reducer *const reducers_portable[DTYPE_COUNT];
extern cpu_reducer *const reducers_scalar[DTYPE_COUNT];

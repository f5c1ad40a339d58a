/* 16-byte vectors in plain C, for any CPU. */
#define LANES(bytes) (16 / (bytes))
#include "kernels/cpu/vectors.h"

#define REDUCERS reducers_portable
#include "kernels/cpu/all_types.h"

/* The AVX-512 kernel's template at its full width, in instructions that any CPU has. */
#define LANES(bytes) (64 / (bytes))
#include "kernels/cpu/vectors.h"

#define REDUCERS reducers_wide
#include "kernels/cpu/all_types.h"

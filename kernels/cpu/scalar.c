/* One element at a time, for what is left after the last whole vector. */
#define LANES(bytes) 1
#include "kernels/cpu/vectors.h"

#define REDUCERS reducers_scalar
#include "kernels/cpu/all_types.h"

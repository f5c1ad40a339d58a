/* The product's GPU kernels, compiled for the host. Several threads may run them at once. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct sim_kernel {
    const char *name;
    /* Runs the whole one-dimensional grid. */
    void (*run)(const void *parameter, uint32_t blocks, uint32_t threads_per_block);
    size_t parameter_bytes;
};

/* NULL if there is none. */
const struct sim_kernel *sim_kernel_find(const char *name);

/* For a kernel that waits. After a sticky error it ends the kernel, and does not return. */
void sim_kernel_nap(uint32_t looks);
/* The simulator defines this, and every access to global memory goes through it. It checks bounds,
 * alignment to `bytes` and rights, and returns the host address. */
void *sim_kernel_access(uintptr_t address, size_t bytes, bool writes);

#ifdef __cplusplus
}
#endif

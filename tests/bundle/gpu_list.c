/* Describes the driver and each GPU, and does a little work on each. None of that involves a daemon
 * or the product's kernels, so a failure here is the machine's, or that of a tool wrapped round it.
 *
 * With the argument "nccl", it only says which NCCL gradbus would use, and fails if there is none.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/driver.h"
#include "base/nccl_library.h"
#include "base/text.h"

static void check(int status) {
    if (status < 0) {
        puts(error_text());
        exit(EXIT_FAILURE);
    }
}

static int attribute(const struct gpu *gpu, CUdevice_attribute which) {
    int value = 0;
    check(DRIVER(cuDeviceGetAttribute, &value, which, gpu->device));
    return value;
}

static const char *mps_state(UNUSED const struct gpu *gpu) {
#if CUDA_VERSION >= 12030
    int is_on = 0;
    if (driver.cuDeviceGetAttribute(&is_on, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, gpu->device) ==
        CUDA_SUCCESS)
        return is_on ? "on" : "off";
#endif
    return "unknown";
}

static void describe(int ordinal) {
    const struct gpu *gpu = NULL;
    check(gpu_by_ordinal(ordinal, &gpu));
    GPU_ENTER(status, gpu);
    check(status);
    char name[128] = "";
    size_t free_bytes = 0;
    size_t bytes = 0;
    check(DRIVER(cuDeviceGetName, name, sizeof name, gpu->device));
    check(DRIVER(cuMemGetInfo, &free_bytes, &bytes));
    printf("GPU %d: %s, sm_%d%d, %s, ", ordinal, name,
           attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
           attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR), text_of_size(bytes).chars);
    printf("%s compute mode, descriptor export %s, MPS %s\n",
           attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) ? "restricted" : "default",
           attribute(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) ? "on"
                                                                                           : "off",
           strstr(name, "simulated") ? "off" : mps_state(gpu));
    CUdeviceptr memory = 0;
    check(DRIVER(cuMemAlloc, &memory, MIB));
    check(DRIVER(cuMemsetD8Async, memory, 1, MIB, NULL));
    check(DRIVER(cuStreamSynchronize, NULL));
    check(DRIVER(cuMemFree, memory));
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "nccl") == 0) {
        struct nccl_library nccl;
        check(nccl_library_open(&nccl));
        printf("NCCL: %d at %s\n", nccl.version, nccl.path);
        return EXIT_SUCCESS;
    }
    int version = 0;
    int count = 0;
    check(driver_start());
    check(DRIVER(cuDriverGetVersion, &version));
    check(DRIVER(cuDeviceGetCount, &count));
    printf("Driver API: CUDA %d.%d\n", version / 1000, version % 1000 / 10);
    for (int ordinal = 0; ordinal < count; ordinal++)
        describe(ordinal);
    return EXIT_SUCCESS;
}

/* The CUDA driver, opened at run time, so that one binary serves machines with and without it. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/gpu.h"

#define DRIVER_FUNCTIONS(X)           \
    X(cuCtxEnablePeerAccess)          \
    X(cuCtxGetCurrent)                \
    X(cuCtxGetDevice)                 \
    X(cuCtxPopCurrent)                \
    X(cuCtxPushCurrent)               \
    X(cuCtxSynchronize)               \
    X(cuDeviceCanAccessPeer)          \
    X(cuDeviceGet)                    \
    X(cuDeviceGetAttribute)           \
    X(cuDeviceGetCount)               \
    X(cuDeviceGetName)                \
    X(cuDeviceGetUuid)                \
    X(cuDevicePrimaryCtxRetain)       \
    X(cuDriverGetVersion)             \
    X(cuEventCreate)                  \
    X(cuEventDestroy)                 \
    X(cuEventQuery)                   \
    X(cuEventRecord)                  \
    X(cuGetErrorName)                 \
    X(cuGraphDestroy)                 \
    X(cuGraphExecDestroy)             \
    X(cuGraphInstantiateWithFlags)    \
    X(cuGraphLaunch)                  \
    X(cuInit)                         \
    X(cuIpcCloseMemHandle)            \
    X(cuIpcGetMemHandle)              \
    X(cuIpcOpenMemHandle)             \
    X(cuLaunchHostFunc)               \
    X(cuLaunchKernel)                 \
    X(cuMemAddressFree)               \
    X(cuMemAddressReserve)            \
    X(cuMemAlloc)                     \
    X(cuMemCreate)                    \
    X(cuMemExportToShareableHandle)   \
    X(cuMemFree)                      \
    X(cuMemGetAllocationGranularity)  \
    X(cuMemGetInfo)                   \
    X(cuMemHostGetDevicePointer)      \
    X(cuMemHostRegister)              \
    X(cuMemHostUnregister)            \
    X(cuMemImportFromShareableHandle) \
    X(cuMemMap)                       \
    X(cuMemRelease)                   \
    X(cuMemSetAccess)                 \
    X(cuMemUnmap)                     \
    X(cuMemcpyAsync)                  \
    X(cuMemcpyPeerAsync)              \
    X(cuMemsetD8Async)                \
    X(cuModuleGetFunction)            \
    X(cuModuleLoadData)               \
    X(cuPointerGetAttributes)         \
    X(cuStreamBeginCapture)           \
    X(cuStreamCreate)                 \
    X(cuStreamDestroy)                \
    X(cuStreamEndCapture)             \
    X(cuStreamGetCaptureInfo)         \
    X(cuStreamGetCtx)                 \
    X(cuStreamGetId)                  \
    X(cuStreamIsCapturing)            \
    X(cuStreamQuery)                  \
    X(cuStreamSynchronize)            \
    X(cuStreamWaitEvent)              \
    X(cuStreamWaitValue32)            \
    X(cuStreamWriteValue32)           \
    X(cuThreadExchangeStreamCaptureMode)

/* Many of the names are macros for a versioned symbol. Types and symbols both follow the header. */
struct driver {
#define DRIVER_MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    DRIVER_FUNCTIONS(DRIVER_MEMBER)
#undef DRIVER_MEMBER
};

extern struct driver driver;

/* Opens the library if there is one, but does not initialise it. What it lacks stays null. */
void driver_load(void);
/* Makes every function usable, or says why not, with GRADBUS_EUNSUPPORTED. */
int driver_start(void);

/* Whether this is a child that was forked after driver_start. */
bool driver_was_forked(void);

COLD void driver_explain(CUresult result, const char *function);

static inline int driver_check(CUresult result, const char *function) {
    if (result == CUDA_SUCCESS)
        return 0;
    driver_explain(result, function);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? GRADBUS_ENOMEM : GRADBUS_EDEVICE;
}

/* Calls a function and gives a gradbus_status. */
#define DRIVER(function, ...) driver_check(driver.function(__VA_ARGS__), #function)

static inline char *pointer_of(CUdeviceptr address) {
    return (char *)address; // NOLINT(performance-no-int-to-ptr)
}

/* A GPU as this process knows it. Its primary context is retained for good. */
struct gpu {
    int ordinal;
    CUdevice device;
    CUcontext context;
    struct gpu_id id;
};

/* Each starts the driver. An unknown ordinal gives GRADBUS_EINVAL. */
int gpu_by_ordinal(int ordinal, const struct gpu **gpu);
int gpu_by_id(const struct gpu_id *id, const struct gpu **gpu);
int gpu_of_current_context(const struct gpu **gpu);

void gpu_leave(const int *status);

/* Declares `status`. Unless that is a failure, the GPU's context is current until the scope ends,
 * and the caller's own is then restored. */
#define GPU_ENTER(status, gpu)                                   \
    __attribute__((cleanup(gpu_leave))) const int gpu_entered_ = \
        DRIVER(cuCtxPushCurrent, (gpu)->context);                \
    int status = gpu_entered_ // NOLINT(bugprone-macro-parentheses)

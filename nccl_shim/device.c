#include "nccl_shim/device.h"

#include "base/driver.h"

bool device_is_active(void) {
    CUcontext context = NULL;
    driver_load();
    return driver.cuCtxGetCurrent && driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS && context;
}

int device_current(void) {
    const struct gpu *gpu;
    int count = 0;
    if (driver_start() < 0 || DRIVER(cuDeviceGetCount, &count) < 0 || !count)
        return GRADBUS_HOST;
    return device_is_active() && gpu_of_current_context(&gpu) == 0 ? gpu->ordinal : 0;
}

bool device_holds(const void *address) {
    unsigned type = 0;
    unsigned is_managed = 0;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED};
    driver_load();
    /* Where a fault keeps the driver from saying, the library finds out. */
    if (driver.cuPointerGetAttributes)
        driver.cuPointerGetAttributes(ARRAY_LENGTH(asked), asked, (void *[]){&type, &is_managed},
                                      (CUdeviceptr)address);
    return type == CU_MEMORYTYPE_DEVICE || is_managed;
}

bool device_is_capturing(void *stream) {
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    return stream && driver.cuStreamIsCapturing(stream, &state) == CUDA_SUCCESS &&
           state != CU_STREAM_CAPTURE_STATUS_NONE;
}

void device_await_all(int ordinal) {
    const struct gpu *gpu;
    if (gpu_by_ordinal(ordinal, &gpu) < 0)
        return;
    GPU_ENTER(status, gpu);
    if (status == 0)
        driver.cuCtxSynchronize();
}

int device_await(void *stream) {
    return DRIVER(cuStreamSynchronize, stream);
}

int device_read(int ordinal, void *to, const void *from, size_t bytes, void *stream) {
    const struct gpu *gpu;
    int found = gpu_by_ordinal(ordinal, &gpu);
    if (found < 0)
        return found;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = DRIVER(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
    return status < 0 ? status : device_await(stream);
}

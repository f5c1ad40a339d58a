#include "tests/cudasim/device.h"

#include <stdio.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/settings.h"
#include "tests/cudasim/space.h"

bool device_exists(CUdevice device) {
    return device >= 0 && device < settings.visible_count;
}

bool device_reaches(CUdevice device, CUdevice owner) {
    return device == owner || settings.peers == PEERS_ALL || settings.peers == PEERS_FAULTY ||
           (settings.peers == PEERS_ONE_WAY &&
            settings.physical[device] < settings.physical[owner]);
}

CUdevice device_by_physical(int physical) {
    for (CUdevice device = 0; device < settings.visible_count; device++)
        if (settings.physical[device] == physical)
            return device;
    return -1;
}

CUresult cuInit(unsigned flags) {
    ENTER_AS(CALL_INITIALISING);
    CHECK(flags == 0, "flags must be 0");
    if (settings.visible_count == 0)
        return CUDA_ERROR_NO_DEVICE;
    if (!is_initialised)
        is_initialised = space_init();
    return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER_AS(CALL_STATELESS);
    *version = (int)setting_number("CUDASIM_DRIVER_VERSION", CUDA_VERSION, INT_MAX);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER();
    *count = settings.visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    if (!device_exists(ordinal))
        return CUDA_ERROR_INVALID_DEVICE;
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int bytes, CUdevice device) {
    ENTER();
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    CHECK(bytes > 0, "there is no room for the name");
    snprintf(name, (size_t)bytes, "simulated GPU %d", settings.physical[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    ENTER();
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    /* Only the last byte differs, after a zero, so comparing a part of it goes wrong. */
    *uuid = (CUuuid){"cudasim"};
    uuid->bytes[sizeof uuid->bytes - 1] = (char)(settings.physical[device] + 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can_access, CUdevice device, CUdevice peer) {
    ENTER();
    if (!device_exists(device) || !device_exists(peer))
        return CUDA_ERROR_INVALID_DEVICE;
    *can_access = device != peer && device_reaches(device, peer);
    return CUDA_SUCCESS;
}

static int attribute_value(CUdevice_attribute attribute) {
    enum { MPS_ENABLED = 133 }; /* older headers lack it */
    if ((int)attribute == MPS_ENABLED)
        return settings.has_mps;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        return settings.has_vmm;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
        return 0;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        return 1;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return (int)setting_number("CUDASIM_MULTIPROCESSORS", 2, 1024);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 9;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
        return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return 2048;
    default:
        violation("device attribute %d is not simulated", (int)attribute);
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    if (!device_exists(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *value = attribute_value(attribute);
    return CUDA_SUCCESS;
}

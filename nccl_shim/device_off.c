/* Stands in for device.c in a build without the CUDA toolkit. */
#include "base/error.h"
#include "nccl_shim/device.h"

int device_current(void) {
    return GRADBUS_HOST;
}

bool device_holds(UNUSED const void *address) {
    return false;
}

bool device_is_active(void) {
    return false;
}

bool device_is_capturing(UNUSED void *stream) {
    return false;
}

void device_await_all(UNUSED int ordinal) {}

int device_await(UNUSED void *stream) {
    return ERROR(GRADBUS_EUNSUPPORTED, "GPU support is off");
}

int device_read(UNUSED int ordinal, UNUSED void *to, UNUSED const void *from, UNUSED size_t bytes,
                void *stream) {
    return device_await(stream);
}

#include "gpu_worker/host_relay.h"

#include <string.h>

void host_relay_begin(struct host_relay *relay, const struct device *device) {
    relay->device = device;
    relay->offset = 0;
    memset(relay->messages, 0, sizeof relay->messages);
}

static uint64_t bytes_left(const struct host_relay *relay, enum parcel_direction direction,
                           uint32_t node) {
    uint64_t bytes = relay->messages[direction][node].bytes;
    return bytes - MIN(bytes, relay->offset);
}

static int copy_parcels(const struct host_relay *relay, enum parcel_direction direction) {
    CUstream stream = relay->device->network_stream;
    GPU_ENTER(status, relay->device->gpu);
    for (uint32_t node = 0; node < relay->nodes && status == 0; node++) {
        uint64_t bytes = MIN(bytes_left(relay, direction, node), parcel_capacity(relay->nodes));
        CUdeviceptr host = (CUdeviceptr)parcel_data(relay->parcels, relay->nodes, direction, node);
        CUdeviceptr gpu = (CUdeviceptr)relay->messages[direction][node].data + relay->offset;
        if (bytes)
            status = DRIVER(cuMemcpyAsync, direction == PARCEL_OUT ? host : gpu,
                            direction == PARCEL_OUT ? gpu : host, bytes, stream);
    }
    return status < 0 ? status : DRIVER(cuStreamSynchronize, stream);
}

int host_relay_pack(struct host_relay *relay) {
    bool has_more = false;
    for (enum parcel_direction direction = 0; direction < PARCEL_DIRECTIONS; direction++) {
        for (uint32_t node = 0; node < relay->nodes; node++) {
            uint64_t left = bytes_left(relay, direction, node);
            has_more |= left > parcel_capacity(relay->nodes);
            atomic_store_explicit(&relay->parcels->bytes[direction][node],
                                  MIN(left, parcel_capacity(relay->nodes)), memory_order_relaxed);
        }
    }
    int status = copy_parcels(relay, PARCEL_OUT);
    return status < 0 ? status : has_more;
}

int host_relay_unpack(struct host_relay *relay) {
    int status = copy_parcels(relay, PARCEL_IN);
    relay->offset += parcel_capacity(relay->nodes);
    for (enum parcel_direction direction = 0; direction < PARCEL_DIRECTIONS; direction++)
        for (uint32_t node = 0; node < relay->nodes; node++)
            atomic_store_explicit(&relay->parcels->bytes[direction][node], 0, memory_order_relaxed);
    return status;
}

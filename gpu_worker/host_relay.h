/* Carries one exchange between nodes' GPUs through the mailbox, and so through the daemons' sealed
 * connections, where NCCL may not be used. Messages go a parcel at a time. */
#pragma once

#include "gpu_worker/device.h"
#include "shm/gpu_mailbox.h"

struct host_relay {
    struct parcels *parcels;
    uint32_t nodes;
    const struct device *device;
    uint64_t offset; /* of the present parcel, in every message */
    struct relayed_message {
        char *data; /* on the device */
        uint64_t bytes;
    } messages[PARCEL_DIRECTIONS][MAX_GPU_NODES];
};

/* Fill in the messages afterwards. */
void host_relay_begin(struct host_relay *relay, const struct device *device);
/* Both wait for the device's network stream. The first returns 1 if a parcel is to follow. */
int host_relay_pack(struct host_relay *relay);
int host_relay_unpack(struct host_relay *relay);

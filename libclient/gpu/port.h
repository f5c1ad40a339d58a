/* A channel's port: the streams, events and staging that a rank needs to take part in the channel
 * through CUDA streams. All of it is set up on first use, and guarded by the channel's gpu_lock. */
#pragma once

#include "libclient/core/channel.h"
#include "libclient/gpu/memory.h"

/* A port's part for one GPU. */
struct device_port {
    const struct gpu *gpu;
    CUdeviceptr slots; /* this rank's, as the GPU sees them */
    CUstream stream;   /* the channel's own */
    CUevent handover;
    struct buffer *staging;
    CUevent staging_drained; /* after the last copy out of it */
    struct device_port *next;
};

struct port {
    const struct gpu *registered_on;
    struct device_port *device_ports;
    const struct gpu *latest;

    struct gate *gate;            /* NULL under the worker engine */
    unsigned long long stream_id; /* of the latest call, while there is a gate */
    CUevent last_captured;        /* after the latest call in a graph, or NULL */
    cuuint64_t capture_id;

    uint32_t next_slot, next_base;
    bool has_had_requests;
    /* By slot. */
    uint32_t last_done[SIGNAL_SLOTS];        /* what `done` will be at the operation's end */
    bool may_mismatch[SIGNAL_SLOTS];         /* without failing the group */
    struct collective records[SIGNAL_SLOTS]; /* for calls that have no request to live in */
};

/* Finds or makes the port's part for that GPU, whose context is current. The first call opens the
 * port. */
int port_open_device(struct channel *channel, const struct gpu *gpu,
                     struct device_port **device_port);
int port_need_staging(struct channel *channel, struct device_port *device_port);

static inline CUdeviceptr device_port_word(const struct device_port *device_port, uint32_t slot,
                                           size_t offset) {
    return device_port->slots + slot % SIGNAL_SLOTS * sizeof(struct signal_slot) + offset;
}

#define READY_WORD offsetof(struct signal_slot, ready)
#define DONE_WORD offsetof(struct signal_slot, done)

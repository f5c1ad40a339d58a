#include "libclient/gpu/port.h"

#include "base/cleanup.h"
#include "libclient/gpu/gate.h"
#include "shm/block_offers.h"

static struct signal_slot *own_slots(const struct channel *channel, const struct segment *segment) {
    return ((struct signal_page *)segment->base)->slots[channel->group->local_rank];
}

static void free_device_port(struct device_port *device_port) {
    if (device_port->stream)
        driver.cuStreamDestroy(device_port->stream);
    if (device_port->handover)
        driver.cuEventDestroy(device_port->handover);
    if (device_port->staging_drained)
        driver.cuEventDestroy(device_port->staging_drained);
    free(device_port);
}

static void close_device_port(struct device_port *device_port) {
    GPU_ENTER(status, device_port->gpu);
    if (device_port->staging) {
        /* The daemon knows whether the worker is still writing to it. */
        device_port->staging->is_quarantined = true;
        buffer_release(device_port->staging);
    }
    if (status == 0)
        free_device_port(device_port);
    else
        free(device_port);
}

void gpu_close_port(struct channel *channel) {
    struct port *port = channel->port;
    if (!port)
        return;
    /* Streams that have been released may yet read their words. */
    bool is_idle = true;
    while (port->device_ports) {
        struct device_port *device_port = port->device_ports;
        port->device_ports = device_port->next;
        is_idle &= gpu_await_work(device_port->gpu);
        close_device_port(device_port);
    }
    GPU_ENTER(status, port->registered_on);
    if (status == 0 && port->last_captured)
        driver.cuEventDestroy(port->last_captured);
    /* Otherwise kernels may yet use its memory, which then stays mapped for good. */
    if (is_idle)
        gpu_gate_abandon(channel);
    else
        gate_forget(port->gate);
    struct segment *segment = &channel->streams.segment;
    if (status < 0 || !is_idle ||
        driver.cuMemHostUnregister(own_slots(channel, segment)) != CUDA_SUCCESS)
        *segment = SEGMENT_NONE; /* stays mapped for good */
    channel->port = NULL;
    free(port);
}

static int open_port(struct channel *channel, const struct gpu *gpu) {
    const gradbus_group *group = channel->group;
    struct wire_request request = {.type = WIRE_GPU_CHANNEL, .member = group->member, .text = ""};
    request.channel = channel->map.index;
    struct wire_reply reply;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1, -1}};
    int status = gpu_ask(group->client, &request, &reply, &fds);
    if (status != 0)
        return status;
    struct port *port = calloc(1, sizeof *port);
    struct hold *hold = calloc(1, sizeof *hold);
    struct segment segment = SEGMENT_NONE;
    status = port && hold
                 ? segment_attach(&segment, fds.fds[0],
                                  signals_bytes(group->group_page.size) +
                                      (group->spans_nodes ? 0 : offer_tables_bytes(group->size)))
                 : ERROR_NO_MEMORY();
    if (status == 0)
        status = DRIVER(cuMemHostRegister, own_slots(channel, &segment),
                        SIGNAL_SLOTS * sizeof(struct signal_slot),
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status != 0) {
        segment_deinit(&segment);
        free(hold);
        free(port);
        return status;
    }
    segment_hide_from_children(&segment);
    port->registered_on = gpu;
    port->next_base = FIRST_TICK;
    channel->port = port;
    channel->hold = hold;
    channel->streams.doorbell = fd_take(&fds.fds[1]);
    channel->streams.slot_bytes = reply.bytes;
    channel->streams.segment = segment;
    atomic_store_explicit(&channel->streams.signals, (struct signal_page *)segment.base,
                          memory_order_release);
    return 0;
}

int port_open_device(struct channel *channel, const struct gpu *gpu, struct device_port **found) {
    int status = channel->port ? 0 : open_port(channel, gpu);
    if (status != 0)
        return status;
    struct port *port = channel->port;
    for (*found = port->device_ports; *found; *found = (*found)->next)
        if ((*found)->gpu == gpu)
            return 0;
    struct device_port *device_port = malloc(sizeof *device_port);
    if (!device_port)
        return ERROR_NO_MEMORY();
    *device_port = (struct device_port){.gpu = gpu, .next = port->device_ports};
    status = DRIVER(cuMemHostGetDevicePointer, &device_port->slots,
                    own_slots(channel, &channel->streams.segment), 0);
    if (status == 0)
        status = DRIVER(cuStreamCreate, &device_port->stream, CU_STREAM_NON_BLOCKING);
    if (status == 0)
        status = DRIVER(cuEventCreate, &device_port->handover, CU_EVENT_DISABLE_TIMING);
    if (status == 0)
        status = DRIVER(cuEventCreate, &device_port->staging_drained, CU_EVENT_DISABLE_TIMING);
    if (status < 0)
        free_device_port(device_port);
    else
        *found = port->device_ports = device_port;
    return status;
}

int port_need_staging(struct channel *channel, struct device_port *device_port) {
    if (device_port->staging)
        return 0;
    int status = gpu_alloc(channel->group->client, STAGING_SLOTS * channel->streams.slot_bytes,
                           device_port->gpu->ordinal, &device_port->staging);
    return status < 0 ? ERROR(status, "no staging for ordinary device memory: %s", error_text())
                      : 0;
}

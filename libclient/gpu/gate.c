/* The steps of setting a gate up. libclient/api/gpu_engine.c has the ranks take them together. */
#include "libclient/gpu/gate.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/hash.h"
#include "libclient/gpu/port.h"
#include "shm/block_offers.h"

#define HAS_OFFSET(field, offset) (offsetof(struct signal_slot, field) == (offset))
_Static_assert(HAS_OFFSET(ready, GATE_SLOT_READY) && HAS_OFFSET(done, GATE_SLOT_DONE) &&
                   HAS_OFFSET(cancelled, GATE_SLOT_CANCELLED) && HAS_OFFSET(site, GATE_SLOT_SITE) &&
                   HAS_OFFSET(passed, GATE_SLOT_PASSED) &&
                   HAS_OFFSET(has_overlapped, GATE_SLOT_OVERLAP) &&
                   HAS_OFFSET(agreed, GATE_SLOT_AGREED) && HAS_OFFSET(keys, GATE_SLOT_KEYS) &&
                   HAS_OFFSET(aborts, GATE_SLOT_ABORTS) && HAS_OFFSET(gpu_clock, GATE_SLOT_CLOCK) &&
                   HAS_OFFSET(lease_end, GATE_SLOT_LEASE_END) &&
                   sizeof(struct signal_slot) == GATE_SLOT_BYTES &&
                   (int)SIGNAL_SLOTS == (int)GATE_SLOTS &&
                   (int)MOST_OFFERING_RANKS == (int)GATE_MOST_RANKS,
               "the kernels have the same layouts");

extern const unsigned char gate_fatbin[];

/* Once for each GPU, since loading may wait for its work. */
static int load_kernels(const struct gpu *gpu, struct gate_kernels *kernels) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmodule modules[MAX_GPUS];
    pthread_mutex_lock(&lock);
    CUmodule module = modules[gpu->ordinal];
    int status = module ? 0 : DRIVER(cuModuleLoadData, &module, gate_fatbin);
    if (status == 0)
        modules[gpu->ordinal] = module;
    pthread_mutex_unlock(&lock);
    if (status == 0)
        status = DRIVER(cuModuleGetFunction, &kernels->gate, module, "gate");
    if (status == 0)
        status = DRIVER(cuModuleGetFunction, &kernels->collective, module, "collective");
    if (status == 0)
        status = DRIVER(cuModuleGetFunction, &kernels->before_nccl, module, "before_nccl");
    if (status == 0)
        status = DRIVER(cuModuleGetFunction, &kernels->after_nccl, module, "after_nccl");
    return status < 0 ? status
                      : DRIVER(cuModuleGetFunction, &kernels->add_patterns, module, "add_patterns");
}

int gate_register(struct segment *mapping, void *shared, size_t bytes, char **address) {
    char *copy = mremap(shared, 0, bytes, MREMAP_MAYMOVE);
    if (copy == MAP_FAILED)
        return ERROR_SYSTEM(errno, "cannot map shared memory again");
    int status = DRIVER(cuMemHostRegister, copy, bytes,
                        CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status < 0) {
        munmap(copy, bytes);
        return status;
    }
    mapping->base = copy;
    mapping->bytes = bytes;
    CUdeviceptr on_gpu = 0;
    status = DRIVER(cuMemHostGetDevicePointer, &on_gpu, copy, 0);
    *address = pointer_of(on_gpu);
    return status;
}

static void unregister(struct segment *mapping) {
    if (mapping->base && driver.cuMemHostUnregister(mapping->base) == CUDA_SUCCESS)
        segment_deinit(mapping);
}

/* Weights differ between ranks, and travel in the flags. */
uint64_t gate_hash_call(const struct descriptor *call) {
    const uint64_t fields[] = {call->count,          call->op == OP_WEIGHTED_SUM ? 0 : call->tag,
                               (uint64_t)call->root, call->kind,
                               call->dtype,          call->op};
    return hash_bytes(HASH_SEED, fields, sizeof fields);
}

static CUdeviceptr own_page(const struct gate *gate, size_t offset) {
    return gate->scratch->range.start + offset;
}

static int write_pattern(const struct gate *gate) {
    int status = DRIVER(cuMemsetD8Async, own_page(gate, offsetof(struct gate_page, pattern)),
                        (unsigned char)gate_pattern_of(gate->common.rank), sizeof(uint32_t),
                        gate->check_stream);
    return status < 0 ? status : DRIVER(cuStreamSynchronize, gate->check_stream);
}

void gpu_describe(const struct gpu *gpu, struct gpu_facts *facts) {
    enum { MPS_ENABLED = 133 }; /* older drivers refuse it, and older headers lack it */
    int has_mps = 0;
    driver.cuDeviceGetAttribute(&has_mps, (CUdevice_attribute)MPS_ENABLED, gpu->device);
    int multiprocessors = 0;
    driver.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                gpu->device);
    const char *host = environment_text("NCCL_HOSTID");
    *facts = (struct gpu_facts){gpu->id, has_mps != 0, (uint32_t)multiprocessors,
                                hash_text(HASH_SEED, host ? host : "")};
}

int gate_new(struct channel *channel, const struct gpu *gpu, struct gate **created) {
    _Static_assert(offsetof(struct group_page_layout, failed_by) == 0, "it starts the page");
    struct device_port *device_port;
    int status = port_open_device(channel, gpu, &device_port);
    if (status != 0)
        return status;
    struct gate *gate = *created = channel->port->gate = calloc(1, sizeof *gate);
    if (!gate)
        return ERROR_NO_MEMORY();
    gate->gpu = gpu;
    gate->group_page = gate->node_slots = SEGMENT_NONE;
    gate->common.slots = pointer_of(device_port->slots);
    status = load_kernels(gpu, &gate->kernels);
    if (status == 0)
        status = gate_register(&gate->group_page, channel->group->group_page.shared,
                               (size_t)getpagesize(), &gate->common.failed_by);
    return status < 0 ? status
                      : DRIVER(cuStreamCreate, &gate->check_stream, CU_STREAM_NON_BLOCKING);
}

int gpu_gate_open(struct channel *channel, const struct gpu *gpu, uint32_t *block) {
    const gradbus_group *group = channel->group;
    struct gate *gate;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = gate_new(channel, gpu, &gate);
    if (status != 0)
        return status;
    uint64_t half_bytes = channel->streams.slot_bytes / GATE_MOST_BLOCKS;
    gate->common.half_bytes = half_bytes - half_bytes % KIB;
    gate->common.rank = group->rank;
    gate->common.ranks = group->size;
    if (!channel->is_for_replays)
        status = peer_blocks_new(channel, gpu, &gate->peer_blocks);
    /* The others may still be reading it when this rank has gone, so its block takes no other. */
    if (status == 0)
        status = gpu_alloc_alone(group->client,
                                 GATE_PAGE_BYTES + gate->common.half_bytes * 2 * GATE_MOST_BLOCKS,
                                 gpu->ordinal, &gate->scratch);
    if (status != 0)
        return status;
    *block = place_arena(gate->scratch->place);
    gate->common.scratch[group->rank] = pointer_of(own_page(gate, 0));
    return write_pattern(gate);
}

int gpu_gate_connect(struct channel *channel, const uint32_t *blocks, uint32_t most_lanes) {
    struct gate *gate = channel->port->gate;
    gate->most_lanes = most_lanes;
    GPU_ENTER(status, gate->gpu);
    for (uint32_t rank = 0; rank < gate->common.ranks && status == 0; rank++) {
        if (rank == gate->common.rank)
            continue;
        struct gpu_block block;
        status = gpu_map_block(channel->group->client, blocks[rank], gate->gpu, &block);
        if (status < 0)
            return ERROR(status == GRADBUS_EDEVICE ? GRADBUS_EUNSUPPORTED : status,
                         "GPU %d cannot map rank %u's memory: %s", gate->gpu->ordinal, rank,
                         error_text());
        gate->peer_scratch[rank] = block;
        gate->common.scratch[rank] = block.base;
    }
    if (status == 0)
        status = DRIVER(cuLaunchKernel, gate->kernels.add_patterns, 1, 1, 1, GATE_MOST_RANKS, 1, 1,
                        0, gate->check_stream, (void *[]){&gate->common}, NULL);
    return status < 0 ? status : DRIVER(cuStreamSynchronize, gate->check_stream);
}

int gpu_gate_check(struct channel *channel, uint32_t *wrong_rank) {
    const struct gate *gate = channel->port->gate;
    uint32_t sums[GATE_MOST_RANKS] = {0};
    GPU_ENTER(status, gate->gpu);
    if (status == 0)
        status = DRIVER(cuMemcpyAsync, (CUdeviceptr)sums,
                        own_page(gate, offsetof(struct gate_page, sums)), sizeof sums,
                        gate->check_stream);
    if (status == 0)
        status = DRIVER(cuStreamSynchronize, gate->check_stream);
    *wrong_rank = 0;
    while (*wrong_rank < gate->common.ranks &&
           sums[*wrong_rank] == gate_pattern_of(*wrong_rank) + gate_pattern_of(gate->common.rank))
        ++*wrong_rank;
    return status;
}

void gate_forget(struct gate *gate) {
    if (!gate)
        return;
    nccl_communicator_free(gate->communicator);
    peer_blocks_free(gate->peer_blocks, false);
    if (gate->scratch)
        buffer_release(gate->scratch);
    free(gate);
}

static void release_resources(struct gate *gate) {
    GPU_ENTER(status, gate->gpu);
    if (status < 0)
        return;
    peer_blocks_free(gate->peer_blocks, true);
    gate->peer_blocks = NULL;
    for (uint32_t rank = 0; rank < GATE_MOST_RANKS; rank++)
        if (gate->peer_scratch[rank].base)
            gpu_block_deinit(&gate->peer_scratch[rank]);
    if (gate->check_stream)
        driver.cuStreamDestroy(gate->check_stream);
    if (gate->private_page)
        driver.cuMemFree(gate->private_page);
    if (gate->private_scratch)
        driver.cuMemFree(gate->private_scratch);
    unregister(&gate->node_slots);
    unregister(&gate->group_page);
}

void gpu_gate_abandon(struct channel *channel) {
    struct gate *gate = channel->port ? channel->port->gate : NULL;
    if (!gate)
        return;
    ERROR_KEEP();
    channel->port->gate = NULL;
    /* First, since freeing memory may wait for a kernel that only the abort ends. */
    nccl_communicator_free(gate->communicator);
    gate->communicator = NULL;
    release_resources(gate);
    gate_forget(gate);
}

#include "gpu_worker/chunk.h"

struct gpu_carrier {
    struct carrier carrier;
    const struct chunk_setup *setup;
    const struct chunk *chunk;
    uint32_t rail;
    enum route_step step;
    struct nccl_communicators *communicators;
    int status;
};

/* NCCL's minimum and maximum do not promise to propagate NaN. */
static bool uses_nccl_allreduce(const struct chunk_setup *setup) {
    const struct descriptor *call = setup->round->descriptors;
    bool compares = call->op == GRADBUS_MIN || call->op == GRADBUS_MAX;
    return call->kind == KIND_ALLREDUCE && !(setup->options & GRADBUS_JOIN_REPRODUCIBLE) &&
           !(compares && (call->dtype <= GRADBUS_F64 || dtype_is_f8(call->dtype)));
}

static uint64_t scratch_needed(const struct slice *slice, const struct chunk_setup *setup) {
    return uses_nccl_allreduce(setup) ? slice->route.inbox : slice->route.scratch_bytes;
}

static bool has_scratch(const struct slice *slice, const struct chunk_setup *setup, uint32_t rail) {
    return slice->device == setup->devices[rail] &&
           slice->scratch_bytes >= scratch_needed(slice, setup);
}

bool chunk_plan(struct chunk *chunk, const struct chunk_setup *setup, uint64_t number) {
    const struct round *round = setup->round;
    uint64_t bytes = cut_round_bytes(round->plan, number);
    uint64_t share = round_slice_bytes(bytes, setup->rails);
    bool lacks_scratch = false;
    chunk->number = number;
    chunk->slice_count = (uint32_t)divide_up(bytes, share);
    for (uint32_t rail = 0; rail < chunk->slice_count; rail++) {
        struct slice *slice = &chunk->slices[rail];
        slice->offset = rail * share;
        route_init(&slice->route, round->placement, round->descriptors,
                   MIN(share, bytes - slice->offset), setup->options & GRADBUS_JOIN_F32_PARTIALS);
        slice->route.scratch = slice->scratch;
        lacks_scratch |= !has_scratch(slice, setup, rail);
    }
    return lacks_scratch;
}

static void free_scratch(struct slice *slice) {
    if (!slice->device)
        return;
    GPU_ENTER(status, slice->device->gpu);
    if (status == 0 && slice->scratch)
        driver.cuMemFree((CUdeviceptr)slice->scratch);
    if (status == 0 && slice->event)
        driver.cuEventDestroy(slice->event);
    *slice = (struct slice){slice->route, slice->offset};
}

/* Rounds up in growing steps, so that a rising series of sizes does not allocate for each. */
static uint64_t scratch_to_allocate(const struct slice *slice, const struct chunk_setup *setup) {
    uint64_t needed = scratch_needed(slice, setup);
    return round_up(needed,
                    MAX(GPU_BLOCK_UNIT_BYTES, UINT64_C(1) << (61 - __builtin_clzll(needed | 8))));
}

uint64_t chunk_scratch_held(const struct chunk *chunk) {
    uint64_t bytes = 0;
    for (uint32_t rail = 0; rail < MAX_RAILS; rail++)
        bytes += chunk->slices[rail].scratch_bytes;
    return bytes;
}

uint64_t chunk_scratch_planned(const struct chunk *chunk, const struct chunk_setup *setup) {
    uint64_t bytes = chunk_scratch_held(chunk);
    for (uint32_t rail = 0; rail < chunk->slice_count; rail++) {
        const struct slice *slice = &chunk->slices[rail];
        if (!has_scratch(slice, setup, rail))
            bytes += scratch_to_allocate(slice, setup) - slice->scratch_bytes;
    }
    return bytes;
}

static int allocate_scratch(struct slice *slice, const struct device *device, uint64_t bytes) {
    CUdeviceptr scratch = 0;
    free_scratch(slice);
    slice->device = device;
    GPU_ENTER(status, device->gpu);
    if (status == 0)
        status = DRIVER(cuEventCreate, &slice->event, CU_EVENT_DISABLE_TIMING);
    if (status == 0)
        status = DRIVER(cuMemAlloc, &scratch, bytes);
    if (status < 0)
        return ERROR(status, "the daemon cannot get %s of scratch on a GPU: %s",
                     text_of_size(bytes).chars, error_text());
    slice->route.scratch = slice->scratch = pointer_of(scratch);
    slice->scratch_bytes = bytes;
    return 0;
}

int chunk_get_scratch(struct chunk *chunk, const struct chunk_setup *setup) {
    int status = 0;
    for (uint32_t rail = 0; rail < chunk->slice_count && status == 0; rail++) {
        struct slice *slice = &chunk->slices[rail];
        if (!has_scratch(slice, setup, rail))
            status =
                allocate_scratch(slice, setup->devices[rail], scratch_to_allocate(slice, setup));
    }
    return status;
}

void chunk_deinit(struct chunk *chunk) {
    for (uint32_t rail = 0; rail < MAX_RAILS; rail++)
        free_scratch(&chunk->slices[rail]);
}

bool chunk_has_spread_step(const struct chunk *chunk, const struct chunk_setup *setup) {
    bool spreads = false;
    for (uint32_t rail = 0; rail < chunk->slice_count; rail++)
        spreads |= chunk->slices[rail].route.piece_count != 0;
    return spreads && !uses_nccl_allreduce(setup);
}

static struct gpu_carrier *gpu_of(struct carrier *carrier) {
    return CONTAINER_OF(carrier, struct gpu_carrier, carrier);
}

/* An address that is in none of the ranks' blocks is in scratch. */
static struct operand operand_at(const struct round *round, const struct device *device,
                                 const char *address) {
    for (enum side side = SEND; side < SIDE_COUNT; side++) {
        for (uint32_t local_rank = 0; local_rank < round->local_ranks; local_rank++) {
            struct block *block = round->blocks[side][local_rank];
            if (block && (uintptr_t)address - (uintptr_t)block->memory.base < block->memory.bytes)
                return (struct operand){(char *)address, block->device,
                                        !memory_is_accessible(block, device)};
        }
    }
    return (struct operand){(char *)address, device};
}

static void run_task(struct carrier *carrier, const struct task *task) {
    struct gpu_carrier *gpu = gpu_of(carrier);
    const struct round *round = gpu->setup->round;
    const struct device *device = gpu->chunk->slices[gpu->rail].device;
    if (gpu->status < 0)
        return;
    if (gpu->step == ROUTE_COMBINE) {
        gpu->status = cuda_kernels_run(&device->kernels, task, device->network_stream);
        return;
    }
    struct operand sources[CUDA_MOST_OPERANDS];
    struct operand destinations[CUDA_MOST_OPERANDS];
    for (uint32_t index = 0; index < task->source_count; index++)
        sources[index] = operand_at(round, device, task->sources[index]);
    for (uint32_t index = 0; index < task->destination_count; index++)
        destinations[index] = operand_at(round, device, task->destinations[index]);
    gpu->status = device_run(device, task, sources, destinations);
}

static void send(struct carrier *carrier, uint32_t node, const char *data, uint64_t bytes) {
    if (bytes)
        nccl_communicators_send(gpu_of(carrier)->communicators, gpu_of(carrier)->rail, node, data,
                                bytes);
}

static void receive(struct carrier *carrier, uint32_t node, char *data, uint64_t bytes) {
    if (bytes)
        nccl_communicators_receive(gpu_of(carrier)->communicators, gpu_of(carrier)->rail, node,
                                   data, bytes);
}

static char *locate(struct carrier *carrier, enum side side, uint32_t local_rank, uint32_t cell) {
    const struct gpu_carrier *gpu = gpu_of(carrier);
    return round_address(gpu->setup->round, gpu->chunk->number, side, local_rank, cell) +
           gpu->chunk->slices[gpu->rail].offset;
}

/* NCCL's own average would divide by the nodes, and its sum of integers could wrap. */
static void enqueue_nccl_allreduce(const struct gpu_carrier *gpu, const struct route *route) {
    uint32_t dtype = route->call.dtype;
    uint32_t part = route->packed_size == route->size ? dtype : dtype_wide_part(dtype);
    uint32_t op = shape_task_op(&route->call);
    nccl_communicators_allreduce(gpu->communicators, gpu->rail, route->scratch,
                                 dtype_count(part, route->count * route->packed_size), part,
                                 op == GRADBUS_AVG ? GRADBUS_SUM : op);
}

static void enqueue_step(struct gpu_carrier *gpu) {
    const struct route *route = &gpu->chunk->slices[gpu->rail].route;
    if (!uses_nccl_allreduce(gpu->setup) || gpu->step == ROUTE_PACK)
        route_take(route, gpu->step, &gpu->carrier);
    else if (gpu->step == ROUTE_DELIVER)
        route_deliver_outbox(route, &gpu->carrier);
    else
        enqueue_nccl_allreduce(gpu, route);
}

int chunk_enqueue_slice(const struct chunk *chunk, const struct chunk_setup *setup,
                        enum route_step step, uint32_t rail,
                        struct nccl_communicators *communicators) {
    _Static_assert((int)MAX_GPU_NODES <= (int)CUDA_MOST_OPERANDS, "one launch takes every node");
    const char *sources[CUDA_MOST_OPERANDS];
    char *destinations[CUDA_MOST_OPERANDS];
    uint64_t weights[CUDA_MOST_OPERANDS];
    struct gpu_carrier gpu = {{run_task, send, receive, locate, sources, destinations, weights,
                               setup->round->descriptors},
                              setup,
                              chunk,
                              rail,
                              step,
                              communicators};
    GPU_ENTER(status, chunk->slices[rail].device->gpu);
    if (status < 0)
        return status;
    if (communicators)
        nccl_communicators_begin(communicators);
    enqueue_step(&gpu);
    return communicators ? nccl_communicators_end(communicators) : gpu.status;
}

int chunk_enqueue(const struct chunk *chunk, const struct chunk_setup *setup,
                  enum route_step step) {
    int status = 0;
    for (uint32_t rail = 0; rail < chunk->slice_count && status == 0; rail++)
        status = chunk_enqueue_slice(chunk, setup, step, rail, NULL);
    return status;
}

struct message_lister {
    struct carrier carrier;
    struct host_relay *relay;
};

static void list_send(struct carrier *carrier, uint32_t node, const char *data, uint64_t bytes) {
    CONTAINER_OF(carrier, struct message_lister, carrier)->relay->messages[PARCEL_OUT][node] =
        (struct relayed_message){(char *)data, bytes};
}

static void list_receive(struct carrier *carrier, uint32_t node, char *data, uint64_t bytes) {
    struct relayed_message *message =
        &CONTAINER_OF(carrier, struct message_lister, carrier)->relay->messages[PARCEL_IN][node];
    message->data = data;
    message->bytes = bytes;
}

void chunk_list_messages(const struct chunk *chunk, enum route_step step,
                         struct host_relay *relay) {
    struct message_lister lister = {{.send = list_send, .receive = list_receive}, relay};
    host_relay_begin(relay, chunk->slices->device);
    route_take(&chunk->slices->route, step, &lister.carrier);
}

int chunk_record_events(const struct chunk *chunk, bool on_network) {
    for (const struct slice *slice = chunk->slices; slice < chunk->slices + chunk->slice_count;
         slice++) {
        GPU_ENTER(status, slice->device->gpu);
        if (status == 0)
            status = DRIVER(cuEventRecord, slice->event,
                            on_network ? slice->device->network_stream : slice->device->stream);
        if (status < 0)
            return status;
    }
    return 0;
}

int chunk_has_finished(const struct chunk *chunk) {
    int passed = 1;
    for (uint32_t rail = 0; rail < chunk->slice_count && passed == 1; rail++)
        passed = device_has_passed(chunk->slices[rail].device, chunk->slices[rail].event);
    return passed;
}

#include "daemon/gpu/pool.h"

#include <string.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "daemon/core/owned_memory.h"
#include "daemon/gpu/job_gpu.h"
#include "daemon/gpu/worker_supervisor.h"

#define BUFFER_UNIT_BYTES (4 * KIB)
/* Buffers of up to a quarter of this share a block. */
#define SHARED_BLOCK_BYTES (32 * MIB)
#define TRIM_NS NS_PER_S

struct block {
    uint32_t number;
    struct gpu_id gpu;
    uint64_t bytes;
    struct charge charge;
    struct range_map ranges; /* of offsets */
    struct gpu_share share;  /* of 0 bytes until the worker has made it */
    int fd;
    bool is_lost;     /* no worker has it, so it takes no new buffer */
    bool is_private;  /* it takes no other either */
    bool has_buffers; /* its leases are clients' buffers, and not an accumulator's */
    bool is_adopting; /* the order is queued */
    struct order order;
};

struct gpu_buffer {
    struct owned_memory owned_memory;
    struct lease lease;
    struct order order;
};

static struct job_gpu *owner_of(struct pool *pool) {
    return CONTAINER_OF(pool, struct job_gpu, pool);
}

static void free_block(struct block *block) {
    range_map_deinit(&block->ranges);
    fd_close(&block->fd);
    free(block);
}

static void on_dropped(struct order *order, UNUSED const struct report *report,
                       UNUSED struct wire_fds *fds) {
    free_block(CONTAINER_OF(order, struct block, order));
}

/* Orders run in turn, so the number may be given out again at once. */
static void drop(struct pool *pool, struct block *block) {
    struct worker_supervisor *supervisor = owner_of(pool)->supervisor;
    pool->blocks[block->number] = NULL;
    charge_release(&block->charge);
    fd_close(&block->fd);
    block->order = (struct order){{ORDER_DROP, .block.number = block->number}, .done = on_dropped};
    if (supervisor)
        worker_supervisor_queue(supervisor, &block->order);
    else
        free_block(block);
}

static void trim(struct pool *pool) {
    for (uint32_t number = 0; number < pool->capacity; number++) {
        struct block *block = pool->blocks[number];
        if (block && !block->ranges.count && block->is_adopting)
            loop_timer_start(owner_of(pool)->job->core->loop, &pool->trim, TRIM_NS);
        else if (block && !block->ranges.count)
            drop(pool, block);
    }
}

static void on_trim(struct loop_timer *timer) {
    trim(CONTAINER_OF(timer, struct pool, trim));
}

void pool_init(struct pool *pool) {
    *pool = (struct pool){0};
    loop_timer_init(&pool->trim, on_trim);
}

void pool_deinit(struct pool *pool) {
    trim(pool);
    loop_timer_stop(&pool->trim);
    free(pool->blocks);
}

void pool_lose_worker(struct pool *pool) {
    for (uint32_t number = 0; number < pool->capacity; number++)
        if (pool->blocks[number] && pool->blocks[number]->fd < 0)
            pool->blocks[number]->is_lost = true;
}

static void on_adopted(struct order *order, const struct report *report,
                       UNUSED struct wire_fds *fds) {
    struct block *block = CONTAINER_OF(order, struct block, order);
    block->is_adopting = false;
    block->is_lost = report->status < 0;
}

void pool_adopt_blocks(struct pool *pool) {
    for (uint32_t number = 0; number < pool->capacity; number++) {
        struct block *block = pool->blocks[number];
        if (!block || block->fd < 0)
            continue;
        block->is_adopting = true;
        block->order = (struct order){
            {ORDER_ADOPT, {.number = number, .gpu = block->gpu, .bytes = block->share.bytes}},
            {.fds = {block->fd}, .count = 1},
            on_adopted,
        };
        worker_supervisor_queue(owner_of(pool)->supervisor, &block->order);
    }
}

static int add_block(struct pool *pool, const struct gpu_id *gpu, uint64_t bytes,
                     struct block **added) {
    uint32_t number = 0;
    while (number < pool->capacity && pool->blocks[number])
        number++;
    if (number == MAX_GPU_BLOCKS)
        return ERROR(GRADBUS_ELIMIT, "the job has %d blocks of GPU memory already", MAX_GPU_BLOCKS);
    if (number == pool->capacity) {
        uint32_t capacity = MAX(2 * number, 16);
        struct block **blocks = reallocarray(pool->blocks, capacity, sizeof(struct block *));
        if (!blocks)
            return ERROR_NO_MEMORY();
        memset(blocks + number, 0, (capacity - number) * sizeof(struct block *));
        pool->blocks = blocks;
        pool->capacity = capacity;
    }
    struct block *block = malloc(sizeof *block);
    if (!block)
        return ERROR_NO_MEMORY();
    *block = (struct block){.number = number, .gpu = *gpu, .bytes = bytes, .fd = -1};
    int status =
        charge_block(&block->charge, &owner_of(pool)->job->payer, RESOURCE_GPU_MEMORY, bytes);
    if (status < 0)
        free(block);
    else
        *added = pool->blocks[number] = block;
    return status;
}

static bool is_on(const struct block *block, const struct gpu_id *gpu) {
    return block && memcmp(&block->gpu, gpu, sizeof *gpu) == 0;
}

static int find_room(struct pool *pool, const struct gpu_id *gpu, struct range *range,
                     struct block **found) {
    /* A small buffer in a large block would keep all of it from being given back. */
    uint64_t largest = MAX(SHARED_BLOCK_BYTES, 2 * range->length);
    for (uint32_t number = 0; number < pool->capacity; number++) {
        *found = pool->blocks[number];
        if (is_on(*found, gpu) && !(*found)->is_lost && !(*found)->is_private &&
            (*found)->bytes <= largest &&
            range_map_find_gap(&(*found)->ranges, range->length, BUFFER_UNIT_BYTES, (*found)->bytes,
                               &range->start))
            return 0;
    }
    trim(pool);
    range->start = 0;
    return add_block(pool, gpu,
                     range->length <= SHARED_BLOCK_BYTES / 4
                         ? SHARED_BLOCK_BYTES
                         : round_up(range->length, GPU_BLOCK_UNIT_BYTES),
                     found);
}

int lease_take(struct lease *lease, struct job *job, const struct gpu_id *gpu, uint64_t bytes,
               bool is_private) {
    struct pool *pool = &job_gpu_of(job)->pool;
    struct block *block = NULL;
    *lease = (struct lease){job, .range.length = round_up(bytes, BUFFER_UNIT_BYTES)};

    int status = is_private ? add_block(pool, gpu, round_up(bytes, GPU_BLOCK_UNIT_BYTES), &block)
                            : find_room(pool, gpu, &lease->range, &block);
    /* Only now, since a worker takes GPU memory of its own, which the user may not be allowed. */
    if (status == 0)
        status = worker_supervisor_start(job);
    if (status == 0)
        status = range_map_insert(&block->ranges, &lease->range);
    if (status != 0) {
        trim(pool);
        return status;
    }
    block->is_private = is_private;
    lease->block = block;
    job_ref(job);
    return 0;
}

struct order_message lease_order(const struct lease *lease) {
    const struct block *block = lease->block;
    return (struct order_message){
        ORDER_ALLOCATE,
        {.number = block->number,
         .may_create = !block->share.bytes,
         .wants_ipc = lease->job->core->options->shares_by_ipc,
         .gpu = block->gpu,
         .bytes = block->bytes,
         .zero_offset = lease->range.start,
         .zero_bytes = lease->range.length},
    };
}

static int explain(const struct lease *lease, const struct report *report) {
    if (report->status != GRADBUS_ENOMEM)
        return ERROR(report->status, "%s", report->text);
    const struct pool *pool = &job_gpu_of(lease->job)->pool;
    uint64_t held = 0;
    for (uint32_t number = 0; number < pool->capacity; number++)
        if (is_on(pool->blocks[number], &lease->block->gpu))
            held += pool->blocks[number]->share.bytes;
    return ERROR(GRADBUS_ENOMEM, "%s; this job's buffers take %s there", report->text,
                 text_of_size(held).chars);
}

int lease_settle(const struct lease *lease, const struct report *report, struct wire_fds *fds) {
    struct block *block = lease->block;
    if (report->share.bytes) {
        block->share = report->share;
        block->fd = fds->count ? fd_take(&fds->fds[0]) : -1;
    }
    if (report->status < 0)
        return explain(lease, report);
    if (block->fd >= 0 || block->share.is_ipc)
        return 0;
    block->is_lost = true;
    return ERROR(GRADBUS_ELIMIT, "the daemon has run out of file descriptors; raise its ulimit -n");
}

uint64_t lease_place(const struct lease *lease) {
    return place_make(lease->block->number, lease->range.start);
}

void lease_share(const struct lease *lease, struct gpu_share *share, struct wire_fds *fds) {
    *share = lease->block->share;
    *fds = (struct wire_fds){.fds = {lease->block->fd}, .count = lease->block->fd >= 0};
}

void lease_end(struct lease *lease) {
    if (!lease->block)
        return;
    range_map_remove(&lease->block->ranges, &lease->range);
    if (lease->block->is_private && !lease->block->is_adopting)
        drop(&job_gpu_of(lease->job)->pool, lease->block);
    else if (!lease->block->ranges.count)
        loop_timer_start(lease->job->core->loop, &job_gpu_of(lease->job)->pool.trim, TRIM_NS);
    lease->block = NULL;
    job_unref(lease->job);
}

static void release(struct owned_memory *owned_memory) {
    struct gpu_buffer *buffer = CONTAINER_OF(owned_memory, struct gpu_buffer, owned_memory);
    lease_end(&buffer->lease);
    free(buffer);
}

static void on_allocated(struct order *order, const struct report *report, struct wire_fds *fds) {
    struct gpu_buffer *buffer = CONTAINER_OF(order, struct gpu_buffer, order);
    struct wire_reply reply = {.status = lease_settle(&buffer->lease, report, fds)};
    struct wire_fds shared;
    reply.gpu_buffer.place = lease_place(&buffer->lease);
    lease_share(&buffer->lease, &reply.gpu_buffer.share, &shared);
    owned_memory_deliver(&buffer->owned_memory, &reply, &shared);
}

int pool_allocate(struct client *client, const struct wire_request *request) {
    int status = owned_memory_check_size(request->gpu_alloc.bytes);
    if (status < 0)
        return status;
    struct gpu_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return ERROR_NO_MEMORY();
    status = lease_take(&buffer->lease, client->job, &request->gpu_alloc.gpu,
                        request->gpu_alloc.bytes, request->gpu_alloc.is_alone);
    if (status != 0) {
        free(buffer);
        return status;
    }
    buffer->lease.block->has_buffers = true;
    buffer->owned_memory = (struct owned_memory){.owner = client, .release = release};
    buffer->order = (struct order){lease_order(&buffer->lease), .done = on_allocated};
    client->allocating = &buffer->owned_memory;
    worker_supervisor_queue(job_gpu_of(client->job)->supervisor, &buffer->order);
    return 0;
}

static struct block *find_block_of_buffers(struct job *job, uint32_t number) {
    const struct pool *pool = &job_gpu_of(job)->pool;
    struct block *block = number < pool->capacity ? pool->blocks[number] : NULL;
    return block && block->has_buffers ? block : NULL;
}

int pool_share_block(struct job *job, uint32_t number, struct gpu_share *share,
                     struct wire_fds *fds) {
    const struct block *block = find_block_of_buffers(job, number);
    if (!block || !block->share.bytes)
        return ERROR(GRADBUS_EINVAL, "the job has no block %u of GPU memory", number);
    /* The daemon could not free it before every rank had closed it. */
    if (block->fd < 0)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "it is shared by an IPC handle, and not by a descriptor");
    *share = block->share;
    *fds = (struct wire_fds){.fds = {block->fd}, .count = 1};
    return 0;
}

bool pool_free(struct client *client, uint64_t place, bool quarantined) {
    struct block *block = find_block_of_buffers(client->job, place_arena(place));
    struct range *range = block ? range_map_find(&block->ranges, place_offset(place)) : NULL;
    return range && range->start == place_offset(place) &&
           owned_memory_free(client,
                             &CONTAINER_OF(range, struct gpu_buffer, lease.range)->owned_memory,
                             quarantined);
}

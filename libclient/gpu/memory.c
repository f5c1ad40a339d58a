#include "libclient/gpu/memory.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/resources.h"
#include "libclient/core/channel.h"
#include "libclient/gpu/ordering.h"
#include "shm/block_offers.h"

struct gpu_mapping {
    struct gpu_block block;
    uint32_t number;
    uint64_t offer;
    size_t buffer_count;
    struct list link;
};

struct gpu_buffer {
    struct buffer buffer; /* first, since buffer_destroy frees it */
    struct gpu_mapping *mapping;
};

struct pointer_facts {
    unsigned memory_type, is_managed;
    int ordinal;
    CUdeviceptr start;
    size_t bytes;
};

static struct gpu_mapping *mapping_of(const struct buffer *buffer) {
    return CONTAINER_OF(buffer, struct gpu_buffer, buffer)->mapping;
}

bool gpu_load_driver(void) {
    driver_load();
    return driver.cuPointerGetAttributes != NULL;
}

/* All zeros for memory that the driver does not know. */
static CUresult look_up(const void *address, struct pointer_facts *facts) {
    CUpointer_attribute asked[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&facts->memory_type, &facts->is_managed, &facts->ordinal, &facts->start,
                       &facts->bytes};
    *facts = (struct pointer_facts){0};
    return driver.cuPointerGetAttributes(ARRAY_LENGTH(asked), asked, answers, (CUdeviceptr)address);
}

NOINLINE bool gpu_owns(const void *address) {
    struct pointer_facts facts;
    CUresult result = look_up(address, &facts);
    if (result == CUDA_SUCCESS)
        return facts.memory_type == CU_MEMORYTYPE_DEVICE && !facts.is_managed;
    /* After a fault, or in a forked child, the driver cannot say. Host collectives must go on, and
     * the others must get the error and not a crash. */
    return (result != CUDA_ERROR_NOT_INITIALIZED || driver_was_forked()) &&
           result != CUDA_ERROR_STUB_LIBRARY && result != CUDA_ERROR_NO_DEVICE &&
           !resources_is_readable(address);
}

int gpu_ask(gradbus_client *client, const struct wire_request *request, struct wire_reply *reply,
            struct wire_fds *fds) {
    struct connection *connection = &client->connection;
    return connection_ask(connection, request, connection->timeout_ns + 2 * NS_PER_S * GPU_ANSWER_S,
                          reply, fds);
}

static int map(struct buffers *buffers, const struct gpu *gpu, const struct wire_reply *reply,
               int fd, struct gpu_mapping **mapped) {
    uint32_t number = place_arena(reply->gpu_buffer.place);
    LIST_FOR_EACH (link, &buffers->gpu_mappings) {
        *mapped = CONTAINER_OF(link, struct gpu_mapping, link);
        if ((*mapped)->number == number) {
            (*mapped)->buffer_count++;
            return 0;
        }
    }
    struct gpu_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return ERROR_NO_MEMORY();
    *mapping = (struct gpu_mapping){.number = number,
                                    .offer = offer_make(++buffers->last_gpu_serial, number),
                                    .buffer_count = 1};
    int status = gpu_block_import(&mapping->block, gpu, &reply->gpu_buffer.share, fd);
    if (status < 0) {
        free(mapping);
        return ERROR(status, "cannot map the daemon's GPU memory: %s", error_text());
    }
    pthread_mutex_lock(&buffers->lock);
    list_append(&buffers->gpu_mappings, &mapping->link);
    pthread_mutex_unlock(&buffers->lock);
    *mapped = mapping;
    return 0;
}

static int ask_and_map(gradbus_client *client, const struct gpu *gpu, bool is_alone,
                       struct gpu_buffer *created) {
    struct buffer *buffer = &created->buffer;
    struct wire_request request = {.type = WIRE_GPU_ALLOC, .text = ""};
    request.gpu_alloc.bytes = buffer->range.length;
    request.gpu_alloc.gpu = gpu->id;
    request.gpu_alloc.is_alone = is_alone;
    struct wire_reply reply = {.status = GRADBUS_EDAEMON_LOST};
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = gpu_ask(client, &request, &reply, &fds);
    if (reply.status != 0)
        return MIN(status, -1);
    buffer->place = reply.gpu_buffer.place;
    if (status == 0)
        status = map(&client->buffers, gpu, &reply, fds.fds[0], &created->mapping);
    if (status != 0)
        buffers_give_back(&client->buffers, WIRE_GPU_FREE, buffer->place, false);
    else
        buffer->range.start = (uintptr_t)created->mapping->block.base + place_offset(buffer->place);
    return status;
}

static int allocate(gradbus_client *client, size_t bytes, int ordinal, bool is_alone,
                    struct buffer **allocated) {
    const struct gpu *gpu;
    int status = gpu_by_ordinal(ordinal, &gpu);
    if (status < 0)
        return status;
    struct gpu_buffer *created = malloc(sizeof *created);
    if (!created)
        return ERROR_NO_MEMORY();
    *created = (struct gpu_buffer){
        {.range.length = bytes, .owner = &client->buffers, .references = 1, .is_on_gpu = true}};
    pthread_mutex_lock(&client->buffers.gpu_lock);
    status = ask_and_map(client, gpu, is_alone, created);
    pthread_mutex_unlock(&client->buffers.gpu_lock);
    if (status == 0) {
        *allocated = &created->buffer;
        return 0;
    }
    free(created);
    return ERROR(status, "cannot allocate %s on GPU %d: %s", text_of_size(bytes).chars, ordinal,
                 error_text());
}

int gpu_alloc(gradbus_client *client, size_t bytes, int ordinal, struct buffer **buffer) {
    return allocate(client, bytes, ordinal, false, buffer);
}

int gpu_alloc_alone(gradbus_client *client, size_t bytes, int ordinal, struct buffer **buffer) {
    return allocate(client, bytes, ordinal, true, buffer);
}

int gpu_map_block(gradbus_client *client, uint32_t number, const struct gpu *gpu,
                  struct gpu_block *block) {
    struct wire_request request = {.type = WIRE_GPU_BLOCK, .text = ""};
    request.arena = number;
    struct wire_reply reply;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    int status = gpu_ask(client, &request, &reply, &fds);
    return status < 0 ? status : gpu_block_import(block, gpu, &reply.gpu_buffer.share, fds.fds[0]);
}

uint64_t gpu_offer_of(const struct buffer *buffer) {
    return mapping_of(buffer)->offer;
}

bool gpu_offer_is_mapped(struct buffers *buffers, uint64_t offer) {
    bool is_mapped = false;
    pthread_mutex_lock(&buffers->lock);
    LIST_FOR_EACH_OF (struct gpu_mapping, mapping, &buffers->gpu_mappings)
        is_mapped |= mapping->offer == offer;
    pthread_mutex_unlock(&buffers->lock);
    return is_mapped;
}

bool gpu_await_work(const struct gpu *gpu) {
    GPU_ENTER(status, gpu);
    return status == 0 && driver.cuCtxSynchronize() == CUDA_SUCCESS;
}

void gpu_free_unused(gradbus_client *client) {
    ERROR_KEEP();
    struct buffers *buffers = &client->buffers;
    for (struct buffer *buffer; (buffer = buffers_take_unused(buffers));) {
        struct gpu_mapping *mapping = mapping_of(buffer);
        /* As with cudaFree: the caller's own kernels may still be using it. */
        if (!gpu_await_work(mapping->block.gpu)) {
            buffers_put_unused(buffer);
            return;
        }
        pthread_mutex_lock(&buffers->gpu_lock);
        if (--mapping->buffer_count == 0) {
            pthread_mutex_lock(&buffers->lock);
            list_remove(&mapping->link);
            pthread_mutex_unlock(&buffers->lock);
            atomic_fetch_add_explicit(&buffers->gpu_unmappings, 1, memory_order_release);
            gpu_block_deinit(&mapping->block);
            free(mapping);
        }
        buffer_destroy(buffer, WIRE_GPU_FREE);
        pthread_mutex_unlock(&buffers->gpu_lock);
    }
}

void gpu_abandon_buffers(gradbus_client *client) {
    for (struct buffer *buffer; (buffer = buffers_take_unused(&client->buffers));)
        buffer_destroy(buffer, WIRE_GPU_FREE);
    for (struct list *link; (link = list_pop(&client->buffers.gpu_mappings));)
        free(CONTAINER_OF(link, struct gpu_mapping, link));
}

static int locate_ordinary(const char *address, uint64_t bytes, struct gpu_location *location,
                           const struct gpu **gpu) {
    struct pointer_facts facts;
    int status = driver_check(look_up(address, &facts), "cuPointerGetAttributes");
    if (status < 0)
        return status;
    if (facts.memory_type != CU_MEMORYTYPE_DEVICE && !facts.is_managed) {
        location->refusal = REFUSAL_STREAM;
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "it is host memory, and a CUDA stream orders only GPU memory");
    }
    /* For virtual memory the range is the reservation, of which the end may not be mapped. */
    struct pointer_facts end;
    if (!range_holds(&(struct range){facts.start, facts.bytes}, (uintptr_t)address, bytes) ||
        (look_up(address + bytes - 1, &end) == CUDA_SUCCESS &&
         end.memory_type != facts.memory_type)) {
        location->refusal = REFUSAL_RANGE;
        return ERROR(GRADBUS_EINVAL, "%" PRIu64 " bytes at %p run past the end of their allocation",
                     bytes, (const void *)address);
    }
    return gpu_by_ordinal(facts.ordinal, gpu);
}

int gpu_copy(void *to, const void *from, size_t bytes, const void *on_gpu, void *stream) {
    const struct gpu *gpu = NULL;
    int found = driver_start();
    if (found == 0)
        found = locate_ordinary(on_gpu, bytes, &(struct gpu_location){0}, &gpu);
    if (found != 0)
        return found;
    GPU_ENTER(status, gpu);
    if (status == 0)
        status = ordering_check_stream(stream, gpu);
    if (status == 0)
        status = DRIVER(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
    return status < 0 ? status : DRIVER(cuStreamSynchronize, stream);
}

/* Otherwise a freed buffer would pass for ordinary memory, and be written to. */
static bool is_in_mapping(struct buffers *buffers, const char *address) {
    bool is_in = false;
    pthread_mutex_lock(&buffers->lock);
    LIST_FOR_EACH_OF (struct gpu_mapping, mapping, &buffers->gpu_mappings)
        is_in |= (uintptr_t)address - (uintptr_t)mapping->block.base < mapping->block.bytes;
    pthread_mutex_unlock(&buffers->lock);
    return is_in;
}

int gpu_check_side(struct collective *collective, enum side side, struct gpu_location *location) {
    const gradbus_group *group = collective->channel->group;
    struct buffers *buffers = &group->client->buffers;
    struct descriptor *descriptor = &collective->descriptor;
    const char *address = collective->addresses[side];
    uint64_t bytes = shape_bytes(descriptor, side, group->size);
    int status = driver_start();
    if (status < 0)
        return status;
    const struct gpu *gpu = NULL;
    if (is_in_mapping(buffers, address)) {
        status = buffers_hold(buffers, address, bytes, &collective->buffers[side],
                              side == SEND ? &descriptor->send : &descriptor->recv);
        if (status < 0)
            location->refusal = status == GRADBUS_EQUARANTINED ? REFUSAL_QUARANTINE : REFUSAL_RANGE;
        else
            gpu = mapping_of(collective->buffers[side])->block.gpu;
    } else {
        status = locate_ordinary(address, bytes, location, &gpu);
    }
    if (status < 0)
        return status;
    if (location->gpu && location->gpu != gpu) {
        location->refusal = REFUSAL_MIXED;
        return ERROR(GRADBUS_EINVAL, "it is on GPU %d, and send is on GPU %d", gpu->ordinal,
                     location->gpu->ordinal);
    }
    location->gpu = gpu;
    return 0;
}

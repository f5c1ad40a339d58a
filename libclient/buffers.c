#include "libclient/buffers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "libclient/group.h"
#include "libclient/options.h"

/* The time that the daemon gets to find pages, on top of its usual time to answer. */
enum { RESERVE_NS_PER_BYTE = 10 };

struct suspect {
    gradbus_group *group;
    struct suspect *next;
};

struct buffer {
    struct range range; /* addresses */
    uint64_t place;
    struct buffers *owner;
    _Atomic size_t references; /* the user's, and one for each use by an operation */

    /* Under the owner's lock. With no suspects, there was no memory to list one. */
    bool is_quarantined, is_beyond_reclaim;
    struct suspect *suspects;
};

/* Rises whenever any buffer of the process stops being usable. */
static _Atomic uint64_t withdrawals = 1;

/* The buffer that this thread last checked, which is still good if there has been none since. */
static _Thread_local struct {
    uint64_t withdrawals;
    struct range range;
} last_checked;

static void count_withdrawal(void) {
    atomic_fetch_add_explicit(&withdrawals, 1, memory_order_relaxed);
}

void buffers_init(struct buffers *buffers, struct connection *connection) {
    *buffers = (struct buffers){
        .connection = connection,
        .mapping_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
}

void buffers_free_all(struct buffers *buffers) {
    count_withdrawal();
    for (size_t index = 0; index < buffers->by_address.count; index++)
        buffer_release(CONTAINER_OF(buffers->by_address.ranges[index], struct buffer, range));
    range_map_deinit(&buffers->by_address);
}

void buffers_deinit(struct buffers *buffers) {
    for (uint32_t index = 0; index < MAX_ARENAS; index++)
        segment_deinit(&buffers->arenas[index]);
    pthread_mutex_destroy(&buffers->mapping_lock);
    pthread_mutex_destroy(&buffers->lock);
}

static bool is_mapped(const struct buffers *buffers, uint32_t arena) {
    return atomic_load_explicit(&buffers->mapped, memory_order_acquire) >> arena & 1;
}

static int map_arena(struct buffers *buffers, uint32_t arena, uint64_t timeout_ns) {
    pthread_mutex_lock(&buffers->mapping_lock);
    int status = 0;
    if (!is_mapped(buffers, arena)) {
        struct wire_request request = {.type = WIRE_ARENA};
        request.arena = arena;
        struct wire_reply reply;
        CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
        status = connection_ask(buffers->connection, &request, timeout_ns, &reply, &fds);
        if (status == 0)
            status = segment_attach(&buffers->arenas[arena], fds.fds[0], reply.bytes);
        if (status == 0)
            atomic_fetch_or_explicit(&buffers->mapped, UINT64_C(1) << arena, memory_order_release);
    }
    pthread_mutex_unlock(&buffers->mapping_lock);
    return status;
}

int buffers_resolve(struct buffers *buffers, uint64_t place, uint64_t bytes, uint64_t timeout_ns,
                    char **address) {
    uint32_t arena = place_arena(place);
    if (arena < MAX_ARENAS && !is_mapped(buffers, arena)) {
        int status = map_arena(buffers, arena, timeout_ns);
        if (status < 0)
            return status;
    }
    if (arena >= MAX_ARENAS ||
        !range_holds(&(struct range){0, buffers->arenas[arena].bytes}, place_offset(place), bytes))
        return ERROR(GRADBUS_EPROTOCOL, "%" PRIu64 " bytes at %#" PRIx64 " are in no arena", bytes,
                     place);
    *address = buffers->arenas[arena].base + place_offset(place);
    return 0;
}

static bool touches_arena(const struct buffers *buffers, uintptr_t address, uint64_t bytes) {
    uint64_t mapped = atomic_load_explicit(&buffers->mapped, memory_order_acquire);
    for (; mapped; mapped &= mapped - 1) {
        const struct segment *arena = &buffers->arenas[__builtin_ctzll(mapped)];
        if (address < (uintptr_t)arena->base + arena->bytes &&
            (uintptr_t)arena->base < address + bytes)
            return true;
    }
    return false;
}

static struct buffer *find(const struct buffers *buffers, const void *address) {
    struct range *range = range_map_find(&buffers->by_address, (uintptr_t)address);
    return range ? CONTAINER_OF(range, struct buffer, range) : NULL;
}

NOINLINE static void forget_suspects(struct buffer *buffer) {
    while (buffer->suspects) {
        struct suspect *suspect = buffer->suspects;
        buffer->suspects = suspect->next;
        group_unref(suspect->group);
        free(suspect);
    }
}

NOINLINE static int end_quarantine(struct buffer *buffer) {
    bool is_threatened = buffer->is_beyond_reclaim;
    for (const struct suspect *suspect = buffer->suspects; suspect; suspect = suspect->next)
        is_threatened |= group_has_late_workers(suspect->group);
    if (is_threatened)
        return ERROR(GRADBUS_EQUARANTINED,
                     "the buffer is quarantined: a rank that was stopped in the middle of a failed "
                     "operation may still write to it; use another buffer, or end that rank");
    forget_suspects(buffer);
    buffer->is_quarantined = false;
    return 0;
}

static int check_use(struct buffer *buffer, const void *address, uint64_t bytes) {
    if (!buffer)
        return ERROR(
            GRADBUS_EINVAL,
            "%p is the daemon's memory, but in none of this client's buffers; was it freed?",
            address);
    if (!range_holds(&buffer->range, (uintptr_t)address, bytes))
        return ERROR(GRADBUS_EINVAL,
                     "%" PRIu64 " bytes at offset %" PRIu64
                     " run past the end of a buffer of %" PRIu64,
                     bytes, (uintptr_t)address - buffer->range.start, buffer->range.length);
    if (!buffer->is_quarantined)
        return 0;
    /* The late write may have come after the caller filled the buffer for this very operation. */
    int status = end_quarantine(buffer);
    return status < 0 ? status
                      : ERROR(GRADBUS_EQUARANTINED,
                              "the buffer's quarantine has just ended, and a late rank may have "
                              "overwritten it; fill it again and repeat the call");
}

int buffers_check(struct buffers *buffers, const void *address, uint64_t bytes) {
    if (!touches_arena(buffers, (uintptr_t)address, bytes))
        return 0;
    uint64_t seen = atomic_load_explicit(&withdrawals, memory_order_relaxed);
    if (last_checked.withdrawals == seen &&
        range_holds(&last_checked.range, (uintptr_t)address, bytes))
        return 0;
    pthread_mutex_lock(&buffers->lock);
    struct buffer *buffer = find(buffers, address);
    int status = check_use(buffer, address, bytes);
    if (status == 0) {
        last_checked.withdrawals = seen;
        last_checked.range = buffer->range;
    }
    pthread_mutex_unlock(&buffers->lock);
    return status;
}

NOINLINE int buffers_hold(struct buffers *buffers, const void *address, uint64_t bytes,
                          struct buffer **held, uint64_t *place) {
    *held = NULL;
    if (!touches_arena(buffers, (uintptr_t)address, bytes))
        return 0;
    pthread_mutex_lock(&buffers->lock);
    struct buffer *buffer = find(buffers, address);
    int status = check_use(buffer, address, bytes);
    if (status == 0) {
        atomic_fetch_add_explicit(&buffer->references, 1, memory_order_relaxed);
        *place = buffer->place + ((uintptr_t)address - buffer->range.start);
        *held = buffer;
    }
    pthread_mutex_unlock(&buffers->lock);
    return status;
}

NOINLINE static void give_back(struct buffers *buffers, uint64_t place, bool is_quarantined) {
    ERROR_KEEP();
    struct wire_request request = {.type = WIRE_FREE};
    request.free.place = place;
    request.free.quarantined = is_quarantined;
    connection_tell(buffers->connection, &request);
}

void buffer_release(struct buffer *buffer) {
    if (atomic_fetch_sub_explicit(&buffer->references, 1, memory_order_acq_rel) != 1)
        return;
    give_back(buffer->owner, buffer->place, buffer->is_quarantined);
    forget_suspects(buffer);
    free(buffer);
}

void buffer_quarantine(struct buffer *buffer, gradbus_group *group) {
    struct suspect *suspect = malloc(sizeof *suspect);
    pthread_mutex_lock(&buffer->owner->lock);
    count_withdrawal();
    buffer->is_quarantined = true;
    buffer->is_beyond_reclaim |= !suspect;
    if (suspect) {
        group_ref(group);
        *suspect = (struct suspect){group, buffer->suspects};
        buffer->suspects = suspect;
    }
    pthread_mutex_unlock(&buffer->owner->lock);
}

static int adopt(struct buffers *buffers, uint64_t place, size_t bytes, void **adopted) {
    char *address;
    int status = buffers_resolve(buffers, place, bytes, buffers->connection->timeout_ns, &address);
    if (status < 0)
        return status;
    struct buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return ERROR_NO_MEMORY();
    *buffer = (struct buffer){{(uintptr_t)address, bytes}, place, buffers, .references = 1};
    pthread_mutex_lock(&buffers->lock);
    status = range_map_insert(&buffers->by_address, &buffer->range);
    pthread_mutex_unlock(&buffers->lock);
    if (status < 0)
        free(buffer);
    else
        *adopted = address;
    return status;
}

int gradbus_alloc_with(gradbus_client *client, size_t bytes, int device,
                       const gradbus_alloc_options *given, void **buffer) {
    if (!buffer)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the buffer");
    *buffer = NULL;
    gradbus_alloc_options options;
    int status = client_check_usable(client);
    if (status == 0)
        status = options_read_alloc(given, &options);
    if (status < 0)
        return status;
    if (!bytes)
        return ERROR(GRADBUS_EINVAL, "a buffer needs at least one byte");
    if (device < GRADBUS_HOST)
        return ERROR(GRADBUS_EINVAL, "device %d is neither GRADBUS_HOST nor a CUDA ordinal",
                     device);
    unsigned node = 0;
    getcpu(NULL, &node);
    struct wire_request request = {.type = WIRE_ALLOC};
    request.alloc.bytes = bytes;
    request.alloc.device = device;
    request.alloc.numa_node =
        options.flags & GRADBUS_ALLOC_NUMA_NODE ? options.numa_node : (int)node;
    request.alloc.backing = (uint32_t)options.backing;
    request.alloc.flags = (uint32_t)options.flags;
    struct wire_reply reply;
    uint64_t timeout_ns =
        client->connection.timeout_ns + MIN(bytes, MAX_BUFFER_BYTES) * RESERVE_NS_PER_BYTE;
    status = connection_ask(&client->connection, &request, timeout_ns, &reply, NULL);
    if (status < 0)
        return status;
    status = adopt(&client->buffers, reply.place, bytes, buffer);
    if (status < 0)
        give_back(&client->buffers, reply.place, false);
    return status;
}

int gradbus_alloc(gradbus_client *client, size_t bytes, int device, void **buffer) {
    return gradbus_alloc_with(client, bytes, device, NULL, buffer);
}

/* On success the lock is held. */
static int lock_and_find(gradbus_client *client, const void *address, struct buffer **buffer) {
    int status = client_check_usable(client);
    if (status < 0)
        return status;
    pthread_mutex_lock(&client->buffers.lock);
    *buffer = find(&client->buffers, address);
    if (*buffer && (*buffer)->range.start == (uintptr_t)address)
        return 0;
    pthread_mutex_unlock(&client->buffers.lock);
    return ERROR(GRADBUS_EINVAL, "%p is not a buffer of this client; was it freed already?",
                 address);
}

int gradbus_free(gradbus_client *client, void *address) {
    if (!address)
        return client_check_usable(client);
    struct buffer *buffer;
    int status = lock_and_find(client, address, &buffer);
    if (status < 0)
        return status;
    range_map_remove(&client->buffers.by_address, &buffer->range);
    count_withdrawal();
    pthread_mutex_unlock(&client->buffers.lock);
    buffer_release(buffer);
    return 0;
}

int gradbus_reclaim(gradbus_client *client, void *address) {
    struct buffer *buffer;
    int status = lock_and_find(client, address, &buffer);
    if (status < 0)
        return status;
    status = end_quarantine(buffer);
    pthread_mutex_unlock(&client->buffers.lock);
    return status;
}

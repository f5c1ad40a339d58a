/* The job's arenas, which are the large shared segments that the daemon cuts host buffers from, as
 * this client maps them; and the client's own buffers, on the host and on GPUs. */
#pragma once

#include "base/list.h"
#include "base/range_map.h"
#include "libclient/conn/connection.h"
#include "shm/place.h"
#include "shm/segment.h"

/* Whoever may still write to a buffer after an operation on it has failed. */
struct late_writer {
    bool (*may_write)(const struct late_writer *writer);
    void (*free)(struct late_writer *writer);
    struct late_writer *next;
};

struct buffer {
    struct range range; /* addresses */
    uint64_t place;
    struct buffers *owner;
    _Atomic size_t references; /* the program's, and one for each operation */
    bool is_on_gpu;

    /* Under the owner's lock. */
    bool is_quarantined;
    bool is_beyond_reclaim; /* there was no memory to list one of its late writers */
    struct late_writer *late_writers;
    struct buffer *next_unused;
};

struct buffers {
    struct connection *connection;

    /* A slot is written once, and may be read with no lock when its bit is set. */
    pthread_mutex_t mapping_lock;
    _Atomic uint64_t mapped;
    struct segment arenas[MAX_ARENAS];

    pthread_mutex_t lock;
    struct range_map by_address;
    /* GPU buffers that wait to be freed. Any thread may drop a buffer's last reference, but not
     * every thread may call CUDA. */
    struct buffer *unused;

    /* Keeps the daemon's view of what is mapped in step with the list of GPU mappings. A change to
     * the list takes both this lock and `lock`. */
    pthread_mutex_t gpu_lock;
    struct list gpu_mappings;
    uint64_t last_gpu_serial;
    _Atomic uint64_t gpu_unmappings; /* it rises after one has left the list */
};

void buffers_init(struct buffers *buffers, struct connection *connection);
void buffers_free_all(struct buffers *buffers, bool only_on_gpus);
void buffers_deinit(struct buffers *buffers);

/* The first takes over the program's reference to the buffer, and the second gives it back. */
int buffers_add(struct buffers *buffers, struct buffer *buffer);
int buffers_remove(struct buffers *buffers, const void *address, struct buffer **buffer);
/* Ends the buffer's quarantine, or fails with GRADBUS_EQUARANTINED if it cannot end yet. */
int buffers_reclaim(struct buffers *buffers, const void *address);

/* For a range in the daemon's memory: keeps its buffer alive, and gives its place. Fails with
 * GRADBUS_EINVAL or GRADBUS_EQUARANTINED. */
int buffers_hold(struct buffers *buffers, const void *address, uint64_t bytes,
                 struct buffer **buffer, uint64_t *place);
void buffer_release(struct buffer *buffer);
/* Fails as buffers_hold does, but holds nothing, and as a rule takes no lock. */
int buffers_check(struct buffers *buffers, const void *address, uint64_t bytes);

/* Whether any of the range is in the daemon's host memory. */
bool buffers_touch_arena(const struct buffers *buffers, const void *address, uint64_t bytes);

/* A GPU buffer that has lost its last reference, or NULL. */
struct buffer *buffers_take_unused(struct buffers *buffers);
void buffers_put_unused(struct buffer *buffer);
/* Both tell the daemon, with WIRE_FREE or WIRE_GPU_FREE. */
void buffer_destroy(struct buffer *buffer, enum wire_type type);
void buffers_give_back(struct buffers *buffers, enum wire_type type, uint64_t place,
                       bool is_quarantined);

/* Takes over `writer`, and refuses every use of the buffer while that may write to it. With NULL,
 * the quarantine never ends. */
void buffer_quarantine(struct buffer *buffer, struct late_writer *writer);

/* The address of any rank's memory. The first use of an arena asks the daemon for it. */
int buffers_resolve(struct buffers *buffers, uint64_t place, uint64_t bytes, uint64_t timeout_ns,
                    char **address);

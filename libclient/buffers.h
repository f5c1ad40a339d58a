/* The job's arenas as this client maps them, and the buffers in them that are its own. */
#pragma once

#include "base/list.h"
#include "base/range_map.h"
#include "libclient/connection.h"
#include "shm/place.h"
#include "shm/segment.h"

struct buffer;

struct buffers {
    struct connection *connection;

    /* A slot is written once, and may be read with no lock when its bit is set. */
    pthread_mutex_t mapping_lock;
    _Atomic uint64_t mapped;
    struct segment arenas[MAX_ARENAS];

    pthread_mutex_t lock;
    struct range_map by_address;
};

void buffers_init(struct buffers *buffers, struct connection *connection);
void buffers_free_all(struct buffers *buffers);
void buffers_deinit(struct buffers *buffers);

/* Keeps the buffer that holds the range alive, and gives the range's place. For ordinary memory
 * *buffer is NULL. Fails with GRADBUS_EINVAL or GRADBUS_EQUARANTINED. */
int buffers_hold(struct buffers *buffers, const void *address, uint64_t bytes,
                 struct buffer **buffer, uint64_t *place);
void buffer_release(struct buffer *buffer);
/* Fails as buffers_hold does, but holds nothing, and as a rule takes no lock. */
int buffers_check(struct buffers *buffers, const void *address, uint64_t bytes);

/* A late worker of that failed group may still write to the buffer. */
void buffer_quarantine(struct buffer *buffer, gradbus_group *group);

/* The address of any rank's memory. The first use of an arena asks the daemon for it. */
int buffers_resolve(struct buffers *buffers, uint64_t place, uint64_t bytes, uint64_t timeout_ns,
                    char **address);

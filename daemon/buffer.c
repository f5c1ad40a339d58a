#include "daemon/buffer.h"

#include <numaif.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "daemon/server.h"

#define QUARANTINE_REVIEW_NS (200 * NS_PER_MS)
enum { MAX_NUMA_NODES = 1024, LONG_BITS = 8 * sizeof(long) };

struct buffer {
    struct range range; /* offsets in the arena, in whole pages */
    uint32_t arena;
    struct job *job;
    struct client *owner; /* NULL once it has been freed, or its client has gone */
    struct list link;     /* in the owner's buffers, or the job's quarantine */
    struct charge charge;

    struct chore chore;
    int numa_node;
    bool is_node_required, wants_huge_pages;
    int status;
    char *error;
};

static const struct segment *segment_of(const struct buffer *buffer) {
    return &buffer->job->heap.arenas[buffer->arena].segment;
}

static void destroy(struct loop_call *call) {
    struct buffer *buffer = CONTAINER_OF(call, struct buffer, chore.done);
    job_unref(buffer->job);
    free(buffer->error);
    free(buffer);
}

static void punch(struct chore *chore) {
    struct buffer *buffer = CONTAINER_OF(chore, struct buffer, chore);
    segment_punch(segment_of(buffer), buffer->range.start, buffer->range.length);
}

static void release(struct buffer *buffer) {
    list_remove(&buffer->link);
    heap_remove(&buffer->job->heap, buffer->arena, &buffer->range);
    charge_release(&buffer->charge);
    buffer->chore = (struct chore){.run = punch, .done.run = destroy};
    if (buffer->job->server->is_stopping)
        destroy(&buffer->chore.done);
    else
        pager_queue(&buffer->job->server->pager, &buffer->chore);
}

/* Sets the pager's own policy, which new pages follow. A policy on each range would split the
 * arena's mapping into as many pieces as there are buffers. */
static int prefer_node(const struct buffer *buffer) {
    unsigned long nodes[MAX_NUMA_NODES / LONG_BITS] = {0};
    nodes[buffer->numa_node / LONG_BITS] = 1UL << buffer->numa_node % LONG_BITS;
    if (set_mempolicy(MPOL_PREFERRED, nodes, MAX_NUMA_NODES + 1) == 0)
        return 0;
    /* Other failures come from kernels and containers that allow no placement at all. */
    if (errno == EINVAL && buffer->is_node_required)
        return ERROR(GRADBUS_EINVAL, "the daemon cannot use NUMA node %d", buffer->numa_node);
    set_mempolicy(MPOL_DEFAULT, NULL, 0);
    return 0;
}

static void reserve(struct chore *chore) {
    struct buffer *buffer = CONTAINER_OF(chore, struct buffer, chore);
    const struct range *range = &buffer->range;
    int status = quota_check_room(range->length);
    if (status == 0)
        status = prefer_node(buffer);
    if (status == 0) {
        /* A client may have written here since the range was last freed. */
        segment_punch(segment_of(buffer), range->start, range->length);
        if (buffer->wants_huge_pages)
            segment_prefer_huge_pages(segment_of(buffer), range->start, range->length);
        status = segment_reserve(segment_of(buffer), range->start, range->length);
    }
    buffer->status = status;
    buffer->error = status < 0 ? strdup(error_text()) : NULL;
}

static void on_reserved(struct loop_call *call) {
    struct buffer *buffer = CONTAINER_OF(call, struct buffer, chore.done);
    struct client *client = buffer->owner;
    struct wire_reply reply = {.status = buffer->status};
    if (reply.status < 0)
        error_format("%s", buffer->error ? buffer->error : "out of memory");
    else
        reply.place = place_make(buffer->arena, buffer->range.start);
    if (client && reply.status == 0)
        list_append(&client->buffers, &buffer->link);
    else
        release(buffer);
    if (!client)
        return;
    client->allocating = NULL;
    if (client_reply(client, &reply, NULL) < 0)
        client_drop_for_error(client);
}

static int check_request(const struct client *client, const struct wire_request *request) {
    if (request->alloc.device != GRADBUS_HOST)
        return ERROR(GRADBUS_EUNSUPPORTED,
                     "device %d was asked for, but GPU support is off in this daemon",
                     request->alloc.device);
    if (!request->alloc.bytes || request->alloc.backing > GRADBUS_BACKING_POSIX ||
        (uint32_t)request->alloc.numa_node >= MAX_NUMA_NODES)
        return ERROR(GRADBUS_EINVAL, "the size, backing or NUMA node is out of range");
    if (request->alloc.bytes > MAX_BUFFER_BYTES)
        return ERROR(GRADBUS_ENOMEM, "%s were asked for, but the limit for one buffer is %s",
                     text_of_size(request->alloc.bytes).chars,
                     text_of_size(MAX_BUFFER_BYTES).chars);
    if (request->alloc.backing == GRADBUS_BACKING_POSIX && client->uid != geteuid())
        return ERROR(GRADBUS_EDENIED,
                     "POSIX shared memory cannot be sealed, so only the daemon's own user gets it");
    return 0;
}

int buffer_allocate(struct client *client, const struct wire_request *request) {
    int status = check_request(client, request);
    if (status < 0)
        return status;
    struct job *job = client->job;
    struct buffer *buffer = malloc(sizeof *buffer);
    if (!buffer)
        return ERROR_NO_MEMORY();
    *buffer = (struct buffer){
        .range.length = round_up(request->alloc.bytes, (size_t)getpagesize()),
        .job = job,
        .owner = client,
        .chore = {.run = reserve, .done.run = on_reserved},
        .numa_node = request->alloc.numa_node,
        .is_node_required = request->alloc.flags & GRADBUS_ALLOC_NUMA_NODE,
        .wants_huge_pages = !(request->alloc.flags & GRADBUS_ALLOC_SMALL_PAGES),
    };
    list_init(&buffer->link);
    status = quota_charge(&job->server->quota, buffer->range.length, &buffer->charge);
    if (status == 0)
        status = heap_insert(&job->heap, &buffer->range,
                             request->alloc.backing ? request->alloc.backing : job->backing);
    if (status < 0) {
        charge_release(&buffer->charge);
        free(buffer);
        return status;
    }
    buffer->arena = (uint32_t)status;
    job_ref(job);
    client->allocating = buffer;
    pager_queue(&job->server->pager, &buffer->chore);
    return 0;
}

static void quarantine(struct buffer *buffer) {
    buffer->owner = NULL;
    list_remove(&buffer->link);
    list_append(&buffer->job->quarantine, &buffer->link);
}

bool buffer_free(struct client *client, uint64_t place, bool quarantined) {
    struct range *range = heap_find(&client->job->heap, place);
    struct buffer *buffer = range ? CONTAINER_OF(range, struct buffer, range) : NULL;
    if (!buffer || buffer->owner != client || buffer == client->allocating ||
        range->start != place_offset(place))
        return false;
    if (quarantined) {
        quarantine(buffer);
        buffer_review_quarantine(client->job);
    } else {
        buffer->owner = NULL;
        release(buffer);
    }
    return true;
}

void buffer_free_all(struct client *client) {
    if (client->allocating)
        client->allocating->owner = NULL;
    LIST_FOR_EACH (link, &client->buffers)
        quarantine(CONTAINER_OF(link, struct buffer, link));
    buffer_review_quarantine(client->job);
}

void buffer_review_quarantine(struct job *job) {
    if (!list_is_empty(&job->quarantine) && job_has_late_workers(job)) {
        loop_timer_start(job->server->loop, &job->quarantine_review, QUARANTINE_REVIEW_NS);
        return;
    }
    loop_timer_stop(&job->quarantine_review);
    /* Newest first, which removes each range from the end of its map. */
    for (struct list *link = job->quarantine.previous, *earlier; link != &job->quarantine;
         link = earlier) {
        earlier = link->previous;
        release(CONTAINER_OF(link, struct buffer, link));
    }
}

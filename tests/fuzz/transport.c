/* daemon/transport/transport.h in this process's memory, with the same checks. An address is a
 * random number. */
#include "daemon/transport/transport.h"

#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "tests/fuzz/corruption.h"
#include "tests/fuzz/fake.h"
#include "tests/fuzz/machine.h"
#include "tests/fuzz/memory.h"

enum { GROWTH_BYTES = 64 };

/* A message that has arrived, or a receive. */
struct transfer {
    struct list link;
    uint32_t node;
    uint64_t tag;
    void *data;
    size_t bytes, *received;
    struct transport_batch *batch;
    uint8_t contents[];
};

struct transport {
    struct list link, messages, receives;
    uint64_t serial;
    int fd, failure;
    uint32_t own_node, node_count, failed_node;
    uint64_t peers[];
};

static struct list transports = {&transports, &transports};

static struct transport *find(uint64_t serial) {
    LIST_FOR_EACH_OF (struct transport, transport, &transports)
        if (transport->serial == serial)
            return transport;
    return NULL;
}

static void fail(struct transport *transport, uint32_t node, int status) {
    if (transport->failure)
        return;
    transport->failure = status;
    transport->failed_node = node;
}

int transport_new(UNUSED const struct cluster_options *options,
                  UNUSED const struct net_address *own, uint32_t own_node, uint32_t node_count,
                  struct transport **created) {
    if (own_node >= node_count)
        return ERROR(GRADBUS_EINVAL, "there is no node %u among %u", own_node, node_count);
    struct transport *transport = *created =
        calloc(1, sizeof *transport + node_count * sizeof(uint64_t));
    CHECK(transport, "out of memory");
    *transport = (struct transport){
        .fd = eventfd(0, EFD_NONBLOCK), .own_node = own_node, .node_count = node_count};
    transport->serial = machine_random();
    list_init(&transport->messages);
    list_init(&transport->receives);
    list_append(&transports, &transport->link);
    return 0;
}

static void transfer_free(struct transfer *transfer) {
    list_remove(&transfer->link);
    free(transfer);
}

void transport_free(struct transport *transport) {
    if (!transport)
        return;
    list_move_all(&transport->messages, &transport->receives);
    LIST_FOR_EACH_OF (struct transfer, transfer, &transport->messages)
        transfer_free(transfer);
    list_remove(&transport->link);
    close(transport->fd);
    free(transport);
    LIST_FOR_EACH_OF (struct transport, other, &transports)
        eventfd_write(other->fd, 1);
}

void transport_register(UNUSED struct transport *transport, UNUSED void *data,
                        UNUSED size_t bytes) {}

void transport_unregister(UNUSED struct transport *transport, UNUSED const void *data) {}

const void *transport_address(const struct transport *transport, size_t *bytes) {
    *bytes = sizeof transport->serial;
    return &transport->serial;
}

int transport_connect(struct transport *transport, uint32_t node, const void *address,
                      size_t bytes) {
    if (node >= transport->node_count || node == transport->own_node || transport->peers[node])
        return ERROR(GRADBUS_EINVAL, "node %u is not one that is left to connect to", node);
    if (bytes != sizeof(uint64_t))
        return ERROR(GRADBUS_EPROTOCOL, "an address cannot have %zu bytes", bytes);
    memcpy(&transport->peers[node], address, bytes);
    return 0;
}

static struct transfer *transfer_new(struct transfer model, size_t room) {
    struct transfer *transfer = malloc(sizeof *transfer + room);
    CHECK(transfer, "out of memory");
    *transfer = model;
    return transfer;
}

void transport_send(struct transport *transport, uint32_t node, uint64_t tag, const void *data,
                    size_t bytes, struct transport_batch *batch) {
    memory_check(data, bytes);
    struct transport *to = find(transport->peers[node]);
    if (!to) {
        batch->pending++;
        fail(transport, node, GRADBUS_EPEER_LOST);
        return;
    }
    struct transfer *message =
        transfer_new((struct transfer){.node = transport->own_node, tag}, bytes + GROWTH_BYTES);
    if (bytes)
        memcpy(message->contents, data, bytes);
    struct corruptible subject = {message->contents, bytes, bytes + GROWTH_BYTES};
    corruptions_apply(CORRUPT_DATA, &subject);
    message->bytes = subject.size;
    list_append(&to->messages, &message->link);
    if (subject.is_dropped)
        transfer_free(message);
    eventfd_write(to->fd, 1);
}

void transport_receive(struct transport *transport, uint32_t node, uint64_t tag, void *data,
                       size_t bytes, size_t *received, struct transport_batch *batch) {
    CHECK(node < transport->node_count, "there is no node %u", node);
    memory_check(data, bytes);
    batch->pending++;
    struct transfer receive = {.node = node, tag, data, bytes, received, batch};
    list_append(&transport->receives, &transfer_new(receive, 0)->link);
}

/* Returns whether the receive has ended. */
static bool match(struct transport *transport, const struct transfer *receive) {
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a message leaves the list when it is freed
    LIST_FOR_EACH_OF (struct transfer, message, &transport->messages) {
        if (message->node != receive->node || message->tag != receive->tag)
            continue;
        if (receive->received ? message->bytes > receive->bytes
                              : message->bytes != receive->bytes) {
            fail(transport, receive->node, GRADBUS_EPROTOCOL);
        } else {
            memory_check(receive->data, message->bytes);
            if (message->bytes)
                memcpy(receive->data, message->contents, message->bytes);
            if (receive->received)
                *receive->received = message->bytes;
            receive->batch->pending--;
        }
        transfer_free(message);
        return true;
    }
    bool is_lost = transport->peers[receive->node] && !find(transport->peers[receive->node]);
    if (is_lost)
        fail(transport, receive->node, GRADBUS_EPEER_LOST);
    return is_lost;
}

bool transport_progress(struct transport *transport) {
    bool has_moved = false;
    LIST_FOR_EACH_OF (struct transfer, receive, &transport->receives) {
        if (match(transport, receive)) {
            transfer_free(receive);
            has_moved = true;
        }
    }
    return has_moved;
}

int transport_failure(const struct transport *transport, uint32_t *node) {
    *node = transport->failed_node;
    return transport->failure ? ERROR(transport->failure, "the data connection failed") : 0;
}

int transport_fd(const struct transport *transport) {
    return transport->fd;
}

bool transport_arm(struct transport *transport) {
    eventfd_read(transport->fd, &(eventfd_t){0});
    return !transport_progress(transport);
}

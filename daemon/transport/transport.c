/* Losing a node is a failure only once a transfer needs that node, so one that has done its part
 * may leave while the others finish. */
#include "daemon/transport/transport.h"

#include <string.h>
#include <sys/epoll.h>

#include "base/cleanup.h"
#include "base/log.h"
#include "daemon/transport/connector.h"
#include "daemon/transport/devices.h"
#include "daemon/transport/stripe.h"
#include "daemon/transport/ucx_worker.h"

enum { EVENTS_PER_TURN = 32 };

struct transfer {
    struct stream_transfer part;
    struct list link; /* among the active or the spare ones */
    uint32_t node;
    size_t *received;
    struct transport_batch *batch;
};

struct peer {
    enum { ROUTE_UNKNOWN, ROUTE_TCP, ROUTE_UCX } route;
    struct connector_address address;
    struct stream *streams[MAX_NETWORK_THREADS];
    bool is_attached[MAX_NETWORK_THREADS];
};

struct transport {
    int poller;
    uint32_t node_count;
    struct connector connector;
    struct stripe *stripes[MAX_NETWORK_THREADS]; /* all but the first are made when needed */
    struct ucx_worker *ucx;                      /* or NULL */
    struct list active, spare;
    bool has_news;
    int failure;
    uint32_t failed_node;
    struct error_copy reason;
    size_t address_bytes;
    char address[TRANSPORT_ADDRESS_BYTES]; /* the connector's, and then any of UCX's */
    struct peer peers[];
};

/* Keeps the thread's last error, if it is the first. */
static void fail(struct transport *transport, uint32_t node, int status) {
    transport->has_news = true;
    if (transport->failure)
        return;
    transport->failure = status;
    transport->failed_node = node;
    transport->reason = error_save();
}

int transport_failure(const struct transport *transport, uint32_t *node) {
    if (!transport->failure)
        return transport->ucx ? ucx_worker_failure(transport->ucx, node) : 0;
    *node = transport->failed_node;
    error_restore(&transport->reason);
    return transport->failure;
}

/* NULL once the transport has failed for lack of one. */
static struct stream *ensure_stream(struct transport *transport, uint32_t node, uint32_t index) {
    struct stream **stream = &transport->peers[node].streams[index];
    struct stripe **stripe = &transport->stripes[index];
    int status = *stripe ? 0 : stripe_new(transport->poller, index > 0, stripe);
    if (status == 0 && !*stream)
        *stream = stripe_add_stream(*stripe);
    if (!*stream)
        fail(transport, node, status < 0 ? status : ERROR_NO_MEMORY());
    return *stream;
}

/* A stream gets one connection, so its keys never start their nonces again. */
static bool on_connected(struct connector *connector, const struct connection *connection) {
    struct transport *transport = CONTAINER_OF(connector, struct transport, connector);
    uint32_t node = connection->node;
    if (node >= transport->node_count || node == connector->own_node ||
        connection->stripe >= connector->address.stripes ||
        transport->peers[node].is_attached[connection->stripe])
        return false;
    struct stream *stream = ensure_stream(transport, node, connection->stripe);
    int status = stream ? MIN(connection->fd, 0) : GRADBUS_ENOMEM;
    if (status == 0)
        status = cipher_init(&stream->out, connection->cipher, &connection->out);
    if (status == 0)
        status = cipher_init(&stream->in, connection->cipher, &connection->in);
    /* The other node sees only a closed connection, and its report may come first. */
    if (status < 0 && status != GRADBUS_EPEER_LOST)
        log_line(LOG_WARNING, "closed a data connection: %s", error_text());
    if (!stream)
        return false;
    transport->peers[node].is_attached[connection->stripe] = true;
    stripe_attach(stream, status < 0 ? status : connection->fd);
    return status == 0;
}

static int watch(struct transport *transport, int fd, void *pointer) {
    return epoll_ctl(transport->poller, EPOLL_CTL_ADD, fd,
                     &(struct epoll_event){EPOLLIN, {.ptr = pointer}}) < 0
               ? ERROR_SYSTEM(errno, "the daemon cannot watch the network")
               : 0;
}

static int open_ucx(struct transport *transport, const struct net_address *own, bool is_trusted) {
    enum ucx_use use;
    int status = devices_choose_ucx(is_trusted, &use);
    if (status < 0 || use == UCX_UNUSED)
        return status;
    status =
        ucx_worker_new(own, transport->connector.own_node, transport->node_count, &transport->ucx);
    if (status < 0 && use == UCX_FOR_RDMA) {
        log_line(LOG_WARNING, "a group goes over TCP and not RDMA: %s", error_text());
        return 0;
    }
    if (status < 0)
        return status;
    size_t bytes, room = sizeof transport->address - transport->address_bytes;
    const void *address = ucx_worker_address(transport->ucx, &bytes);
    if (bytes > room)
        return ERROR(GRADBUS_ELIMIT,
                     "UCX's address has %zu bytes, over the limit of %zu; name fewer devices in "
                     "UCX_NET_DEVICES",
                     bytes, room);
    memcpy(transport->address + transport->address_bytes, address, bytes);
    transport->address_bytes += bytes;
    return watch(transport, ucx_worker_fd(transport->ucx), NULL);
}

static int open_network(struct transport *transport, const struct net_address *own,
                        bool is_trusted) {
    struct connector *connector = &transport->connector;
    int status = connector_init(connector);
    if (status < 0)
        return status;
    transport->address_bytes = sizeof connector->address;
    memcpy(transport->address, &connector->address, sizeof connector->address);
    transport->poller = epoll_create1(EPOLL_CLOEXEC);
    if (transport->poller < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a descriptor");
    status = watch(transport, connector->poller, connector);
    return status < 0 ? status : open_ucx(transport, own, is_trusted);
}

int transport_new(const struct cluster_options *options, const struct net_address *own,
                  uint32_t own_node, uint32_t node_count, struct transport **created) {
    if (node_count > TRANSPORT_MOST_NODES)
        return ERROR(GRADBUS_ELIMIT, "a group spans at most %d nodes, not %u", TRANSPORT_MOST_NODES,
                     node_count);
    if (own_node >= node_count)
        return ERROR(GRADBUS_EINVAL, "there is no node %u among %u", own_node, node_count);
    struct net_address place;
    int status = devices_choose_address(own, &place);
    if (status < 0)
        return status;
    struct transport *transport =
        calloc(1, sizeof *transport + node_count * sizeof *transport->peers);
    if (!transport)
        return ERROR_NO_MEMORY();
    transport->poller = -1;
    transport->node_count = node_count;
    list_init(&transport->active);
    list_init(&transport->spare);
    transport->connector =
        (struct connector){on_connected,
                           options->key,
                           own_node,
                           {place, .cipher = options->is_trusted ? CIPHER_NONE : cipher_fastest(),
                            .stripes = options->network_threads}};
    status = open_network(transport, own, options->is_trusted);
    if (status < 0)
        transport_free(transport);
    else
        *created = transport;
    return status;
}

void transport_free(struct transport *transport) {
    if (!transport)
        return;
    connector_deinit(&transport->connector);
    for (size_t index = 0; index < MAX_NETWORK_THREADS; index++)
        stripe_free(transport->stripes[index]);
    ucx_worker_free(transport->ucx);
    list_move_all(&transport->spare, &transport->active);
    LIST_FOR_EACH_OF (struct transfer, transfer, &transport->spare)
        free(transfer);
    fd_close(&transport->poller);
    free(transport);
}

const void *transport_address(const struct transport *transport, size_t *bytes) {
    *bytes = transport->address_bytes;
    return transport->address;
}

void transport_register(struct transport *transport, void *data, size_t bytes) {
    if (transport->ucx)
        ucx_worker_register(transport->ucx, data, bytes);
}

void transport_unregister(struct transport *transport, const void *data) {
    if (transport->ucx)
        ucx_worker_unregister(transport->ucx, data);
}

/* A node whose first connection has ended will make no further call. */
static void stop_awaiting_calls(struct transport *transport, uint32_t node) {
    struct peer *peer = &transport->peers[node];
    if (node < transport->connector.own_node || !peer->streams[0] || !peer->streams[0]->failure)
        return;
    for (size_t index = 1; index < MAX_NETWORK_THREADS; index++) {
        if (!peer->streams[index] || peer->is_attached[index])
            continue;
        peer->is_attached[index] = true;
        error_restore(&peer->streams[0]->reason);
        stripe_attach(peer->streams[index], peer->streams[0]->failure);
    }
}

/* The higher of two nodes calls the lower. */
static struct stream *open_stream(struct transport *transport, uint32_t node, uint32_t index) {
    struct peer *peer = &transport->peers[node];
    if (peer->streams[index] || !ensure_stream(transport, node, index))
        return peer->streams[index];
    if (node < transport->connector.own_node)
        connector_call(&transport->connector, node, index, &peer->address);
    stop_awaiting_calls(transport, node);
    return peer->streams[index];
}

static bool collect(struct transport *transport) {
    struct list ended;
    list_init(&ended);
    for (size_t index = 0; index < MAX_NETWORK_THREADS; index++)
        if (transport->stripes[index])
            stripe_collect(transport->stripes[index], &ended);
    bool has_any = !list_is_empty(&ended);
    for (struct list *link; (link = list_pop(&ended));) {
        struct transfer *transfer = CONTAINER_OF(link, struct transfer, part.link);
        if (transfer->part.status < 0) {
            error_restore(&transfer->part.stream->reason);
            fail(transport, transfer->node, transfer->part.status);
        } else {
            if (transfer->received)
                *transfer->received = transfer->part.bytes;
            transfer->batch->pending--;
        }
        list_move(transport->spare.next, &transfer->link);
    }
    return has_any;
}

static void dispatch(struct transport *transport, struct transfer *transfer) {
    const struct peer *peer = &transport->peers[transfer->node];
    struct stream_transfer *part = &transfer->part;
    if (peer->route == ROUTE_TCP) {
        uint32_t stripes = MIN(peer->address.stripes, transport->connector.address.stripes);
        part->stream = open_stream(transport, transfer->node,
                                   (uint32_t)(part->tag % MAX_NETWORK_THREADS) % stripes);
        if (part->stream)
            stripe_post(part);
        transport->has_news |= collect(transport);
        return;
    }
    transfer->batch->pending--;
    if (part->is_receive)
        ucx_worker_receive(transport->ucx, transfer->node, part->tag, part->data, part->bytes,
                           transfer->received, transfer->batch);
    else
        ucx_worker_send(transport->ucx, transfer->node, part->tag, part->data, part->bytes,
                        transfer->batch);
    list_move(transport->spare.next, &transfer->link);
}

static int take_address(struct transport *transport, struct peer *peer, const void *address,
                        size_t bytes) {
    if (bytes < sizeof peer->address || bytes > TRANSPORT_ADDRESS_BYTES)
        return ERROR(GRADBUS_EPROTOCOL, "a node's address cannot have %zu bytes", bytes);
    memcpy(&peer->address, address, sizeof peer->address);
    if (!peer->address.stripes)
        return ERROR(GRADBUS_EPROTOCOL, "a node's address is corrupt");
    if (!peer->address.cipher != !transport->connector.address.cipher)
        return ERROR(GRADBUS_EMISMATCH,
                     "only some nodes have --trusted-network; give it to all or to none");
    return 0;
}

int transport_connect(struct transport *transport, uint32_t node, const void *address,
                      size_t bytes) {
    if (node >= transport->node_count || node == transport->connector.own_node ||
        transport->peers[node].route)
        return ERROR(GRADBUS_EINVAL, "node %u is not one that is left to connect to", node);
    struct peer *peer = &transport->peers[node];
    int status = take_address(transport, peer, address, bytes);
    bool uses_ucx = transport->ucx && bytes > sizeof peer->address;
    if (status == 0 && uses_ucx)
        status =
            ucx_worker_connect(transport->ucx, node, (const char *)address + sizeof peer->address);
    if (status < 0)
        return status;
    peer->route = uses_ucx ? ROUTE_UCX : ROUTE_TCP;
    if (!uses_ucx)
        open_stream(transport, node, 0);
    struct list waiting;
    list_init(&waiting);
    LIST_FOR_EACH_OF (struct transfer, transfer, &transport->active)
        if (transfer->node == node)
            list_append(&waiting, &transfer->part.link);
    for (struct list *link; (link = list_pop(&waiting));)
        dispatch(transport, CONTAINER_OF(link, struct transfer, part.link));
    return 0;
}

static void post(struct transport *transport, struct transfer model) {
    model.batch->pending++;
    struct list *link = list_pop(&transport->spare);
    struct transfer *transfer =
        link ? CONTAINER_OF(link, struct transfer, link) : malloc(sizeof *transfer);
    if (!transfer) {
        fail(transport, model.node, ERROR_NO_MEMORY());
        return;
    }
    *transfer = model;
    list_append(&transport->active, &transfer->link);
    if (transport->peers[model.node].route)
        dispatch(transport, transfer);
    else if (!model.part.is_receive)
        fail(transport, model.node, ERROR(GRADBUS_EPEER_LOST, "there is no data connection"));
}

void transport_send(struct transport *transport, uint32_t node, uint64_t tag, const void *data,
                    size_t bytes, struct transport_batch *batch) {
    post(transport,
         (struct transfer){{.tag = tag, (char *)data, bytes}, .node = node, .batch = batch});
}

void transport_receive(struct transport *transport, uint32_t node, uint64_t tag, void *data,
                       size_t bytes, size_t *received, struct transport_batch *batch) {
    post(transport,
         (struct transfer){
             {.tag = tag, data, bytes, true, received != NULL}, .node = node, received, batch});
}

/* Only a stranger may be waiting to be accepted, so that alone is no failure. */
static void check_shortage(struct transport *transport) {
    struct connector *connector = &transport->connector;
    for (uint32_t node = connector->own_node + 1; node < transport->node_count; node++) {
        for (size_t index = 0; index < MAX_NETWORK_THREADS && !transport->failure; index++) {
            const struct peer *peer = &transport->peers[node];
            if (connector->shortage && peer->streams[index] && !peer->is_attached[index])
                connector_progress(connector);
            if (connector->shortage && peer->streams[index] && !peer->is_attached[index])
                fail(transport, node,
                     ERROR_SYSTEM(connector->shortage, "the daemon cannot take a data connection"));
        }
    }
}

bool transport_progress(struct transport *transport) {
    struct epoll_event events[EVENTS_PER_TURN];
    int count = epoll_wait(transport->poller, events, EVENTS_PER_TURN, 0);
    bool has_moved = transport->ucx && ucx_worker_progress(transport->ucx);
    for (int index = 0; index < count; index++) {
        void *pointer = events[index].data.ptr;
        if (pointer == &transport->connector)
            connector_progress(pointer);
        else if (pointer && !stripe_serve(pointer, events[index].events))
            for (uint32_t node = 0; node < transport->node_count; node++)
                stop_awaiting_calls(transport, node);
        has_moved |= pointer != NULL;
    }
    if (transport->connector.shortage)
        check_shortage(transport);
    has_moved |= collect(transport);
    has_moved |= transport->has_news;
    transport->has_news = false;
    return has_moved;
}

int transport_fd(const struct transport *transport) {
    return transport->poller;
}

bool transport_arm(struct transport *transport) {
    return !transport_progress(transport) && (!transport->ucx || ucx_worker_arm(transport->ucx));
}

/* A UCX worker with an endpoint for each other node. The sender's number fills the top of the tag,
 * since UCX matches receives by tag alone. */
#include "daemon/transport/ucx_worker.h"

#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/list.h"
#include "base/log.h"
#include "daemon/transport/devices.h"
#include "daemon/transport/sockets.h"
#include "daemon/transport/ucx.h"

enum { CONNECTION_NAP_US = 250 };

struct peer {
    struct ucx_worker *worker;
    ucp_ep_h endpoint;
    ucs_status_t loss;
    uint32_t pending;
    bool has_answered; /* a send has ended, so the connection stands */
};

/* UCX's request lies just before it, in the same allocation. We own both, so a transfer that UCX
 * never completes is freed all the same. */
struct transfer {
    struct list link;
    struct peer *peer;
    struct transport_batch *batch;
    size_t bytes;
    size_t *received;
    bool is_receive;
};

struct region {
    struct list link;
    uintptr_t start, end;
    ucp_mem_h handle;
};

struct ucx_worker {
    const struct ucx_context *context;
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_bytes, request_bytes;
    int fd;
    uint32_t own_node, node_count;
    struct list active, spare, regions;
    bool has_news; /* a transfer ended or failed, which UCX does not always count */
    bool is_closing;
    int failure;
    uint32_t failed_node;
    struct error_copy reason;
    struct peer peers[];
};

/* Keeps other threads from the free port that one has found. */
static pthread_mutex_t ports_lock = PTHREAD_MUTEX_INITIALIZER;

/* Keeps the thread's last error, if it is the first. */
static void fail(struct peer *peer, int status) {
    struct ucx_worker *worker = peer->worker;
    if (worker->failure)
        return;
    worker->has_news = true;
    worker->failure = status;
    worker->failed_node = (uint32_t)(peer - worker->peers);
    worker->reason = error_save();
}

static COLD void fail_with(struct peer *peer, ucs_status_t result) {
    ERROR_KEEP();
    fail(peer, result == UCS_ERR_NO_MEMORY
                   ? ERROR_NO_MEMORY()
                   : ERROR(GRADBUS_EPEER_LOST, "the data connection failed: %s",
                           ucx.ucs_status_string(result)));
}

static COLD void fail_by_length(const struct transfer *transfer, size_t bytes, bool is_cut) {
    ERROR_KEEP();
    fail(transfer->peer,
         is_cut ? ERROR(GRADBUS_EPROTOCOL, "a message is longer than the %zu bytes expected",
                        transfer->bytes)
                : ERROR(GRADBUS_EPROTOCOL, "a message has %zu bytes instead of %zu", bytes,
                        transfer->bytes));
}

int ucx_worker_failure(const struct ucx_worker *worker, uint32_t *node) {
    if (worker->failure) {
        *node = worker->failed_node;
        error_restore(&worker->reason);
    }
    return worker->failure;
}

static int start_worker(struct ucx_worker *worker) {
    ucp_context_h context = worker->context->handle;
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    /* Serialized, so that one thread may make a transport and hand it to another. */
    const ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                            .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucx_listen();
    ucs_status_t result = ucx.ucp_context_query(context, &attributes);
    worker->request_bytes = round_up(attributes.request_size, alignof(max_align_t));
    if (result == UCS_OK)
        result = ucx.ucp_worker_create(context, &parameters, &worker->handle);
    if (result == UCS_OK)
        result = ucx.ucp_worker_get_efd(worker->handle, &worker->fd);
    if (result == UCS_OK)
        result =
            ucx.ucp_worker_get_address(worker->handle, &worker->address, &worker->address_bytes);
    return ucx_check(result, "open the network");
}

int ucx_worker_new(const struct net_address *own, uint32_t own_node, uint32_t node_count,
                   struct ucx_worker **result) {
    const struct ucx_context *context;
    int status = ucx_context(own, &context);
    if (status < 0)
        return status;
    struct ucx_worker *worker = calloc(1, sizeof *worker + node_count * sizeof *worker->peers);
    if (!worker)
        return ERROR_NO_MEMORY();
    worker->context = context;
    worker->fd = -1;
    worker->own_node = own_node;
    worker->node_count = node_count;
    list_init(&worker->active);
    list_init(&worker->spare);
    list_init(&worker->regions);
    for (uint32_t node = 0; node < node_count; node++)
        worker->peers[node].worker = worker;
    pthread_mutex_lock(&ports_lock);
    status = devices_check_ports(own);
    if (status == 0)
        status = start_worker(worker);
    pthread_mutex_unlock(&ports_lock);
    if (status < 0)
        ucx_worker_free(worker);
    else
        *result = worker;
    return status;
}

static void close_endpoint(struct peer *peer) {
    const ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                            .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(peer->endpoint, &parameters);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
    peer->endpoint = NULL;
}

static void stop_worker(struct ucx_worker *worker) {
    worker->is_closing = true;
    /* When UCX closes a TCP endpoint it writes a last message to the socket, even in the middle of
     * another, and waits without end for room. On a socket that is shut down, that write fails. */
    sockets_shut_down(worker->fd);
    LIST_FOR_EACH_OF (struct transfer, transfer, &worker->active)
        if (transfer->is_receive)
            ucx.ucp_request_cancel(worker->handle, transfer);
    for (uint32_t node = 0; node < worker->node_count; node++)
        if (worker->peers[node].endpoint)
            close_endpoint(&worker->peers[node]);
    /* Closing goes on in the next few passes. A peer that keeps sending must not hold us. */
    for (int pass = 0; pass < 64 && ucx.ucp_worker_progress(worker->handle); pass++)
        continue;
    if (worker->address)
        ucx.ucp_worker_release_address(worker->handle, worker->address);
    ucx.ucp_worker_destroy(worker->handle);
}

void ucx_worker_register(struct ucx_worker *worker, void *data, size_t bytes) {
    if (!worker->context->registers)
        return;
    ERROR_KEEP();
    const ucp_mem_map_params_t parameters = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = data,
        .length = bytes,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    struct region *region = malloc(sizeof *region);
    ucp_mem_h handle = NULL;
    ucx_listen();
    ucs_status_t result =
        region ? ucx.ucp_mem_map(worker->context->handle, &parameters, &handle) : UCS_ERR_NO_MEMORY;
    if (ucx_check(result, "register memory") < 0 || !region) {
        log_line(LOG_WARNING, "%s; check the limit on locked memory", error_text());
        free(region);
        return;
    }
    *region =
        (struct region){.start = (uintptr_t)data, .end = (uintptr_t)data + bytes, .handle = handle};
    list_append(&worker->regions, &region->link);
}

static void region_free(const struct ucx_worker *worker, struct region *region) {
    ucx.ucp_mem_unmap(worker->context->handle, region->handle);
    list_remove(&region->link);
    free(region);
}

void ucx_worker_unregister(struct ucx_worker *worker, const void *data) {
    LIST_FOR_EACH_OF (struct region, region, &worker->regions)
        if (region->start == (uintptr_t)data)
            region_free(worker, region);
}

static void use_registration(const struct ucx_worker *worker, const void *data, size_t bytes,
                             ucp_request_param_t *parameters) {
    LIST_FOR_EACH_OF (const struct region, region, &worker->regions) {
        if (bytes && region->start <= (uintptr_t)data && (uintptr_t)data + bytes <= region->end) {
            parameters->op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
            parameters->memh = region->handle;
            return;
        }
    }
}

void ucx_worker_free(struct ucx_worker *worker) {
    if (!worker)
        return;
    if (worker->handle)
        stop_worker(worker);
    LIST_FOR_EACH_OF (struct region, region, &worker->regions)
        region_free(worker, region);
    list_move_all(&worker->spare, &worker->active);
    LIST_FOR_EACH_OF (struct transfer, transfer, &worker->spare)
        free((char *)transfer - worker->request_bytes);
    free(worker);
}

const void *ucx_worker_address(const struct ucx_worker *worker, size_t *bytes) {
    *bytes = worker->address_bytes;
    return worker->address;
}

static void on_loss(void *argument, UNUSED ucp_ep_h endpoint, ucs_status_t result) {
    struct peer *peer = argument;
    peer->loss = result;
    if (peer->pending)
        fail_with(peer, result);
}

int ucx_worker_connect(struct ucx_worker *worker, uint32_t node, const void *address) {
    struct peer *peer = &worker->peers[node];
    const ucp_ep_params_t parameters = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {.cb = on_loss, .arg = peer},
    };
    ucp_ep_h endpoint;
    ucx_listen();
    ucs_status_t result = ucx.ucp_ep_create(worker->handle, &parameters, &endpoint);
    int status = ucx_check(result, "connect");
    if (status == 0)
        peer->endpoint = endpoint;
    if (result != UCS_ERR_UNREACHABLE)
        return status;
    const struct text *warning = &worker->context->warning;
    return ERROR(status,
                 "UCX has no transport between the nodes; check UCX_TLS and "
                 "UCX_NET_DEVICES on each: %s%s%s",
                 warning->chars, warning->length ? "; " : "", error_text());
}

static struct transfer *begin_transfer(struct peer *peer, struct transport_batch *batch) {
    struct ucx_worker *worker = peer->worker;
    batch->pending++;
    struct list *link = list_pop(&worker->spare);
    struct transfer *transfer;
    if (link) {
        transfer = CONTAINER_OF(link, struct transfer, link);
    } else {
        char *memory = calloc(1, worker->request_bytes + sizeof *transfer);
        if (!memory) {
            fail_with(peer, UCS_ERR_NO_MEMORY);
            return NULL;
        }
        transfer = (struct transfer *)(memory + worker->request_bytes);
    }
    *transfer = (struct transfer){.peer = peer, .batch = batch};
    list_append(&worker->active, &transfer->link);
    peer->pending++;
    return transfer;
}

static void end_transfer(struct transfer *transfer, ucs_status_t result) {
    struct peer *peer = transfer->peer;
    if (peer->worker->is_closing)
        return;
    if (result == UCS_OK)
        transfer->batch->pending--;
    else
        fail_with(peer, result);
    peer->worker->has_news = true;
    peer->has_answered |= !transfer->is_receive;
    peer->pending--;
    list_move(peer->worker->spare.next, &transfer->link);
}

static void on_sent(void *request, ucs_status_t result, UNUSED void *argument) {
    end_transfer(request, result);
}

static void on_received(void *request, ucs_status_t result, const ucp_tag_recv_info_t *message,
                        UNUSED void *argument) {
    struct transfer *transfer = request;
    if (transfer->peer->worker->is_closing)
        return;
    if (result == UCS_OK && transfer->received) {
        *transfer->received = message->length;
    } else if (result == UCS_ERR_MESSAGE_TRUNCATED) {
        fail_by_length(transfer, 0, true);
    } else if (result == UCS_OK && message->length != transfer->bytes) {
        fail_by_length(transfer, message->length, false);
        result = UCS_ERR_MESSAGE_TRUNCATED;
    }
    end_transfer(transfer, result);
}

static ucp_tag_t tag_from(uint32_t node, uint64_t tag) {
    return (uint64_t)node << TRANSPORT_TAG_BITS | (tag & ((UINT64_C(1) << TRANSPORT_TAG_BITS) - 1));
}

void ucx_worker_send(struct ucx_worker *worker, uint32_t node, uint64_t tag, const void *data,
                     size_t bytes, struct transport_batch *batch) {
    struct peer *peer = &worker->peers[node];
    struct transfer *transfer = begin_transfer(peer, batch);
    if (!transfer)
        return;
    if (peer->loss != UCS_OK || !peer->endpoint) {
        end_transfer(transfer, peer->endpoint ? peer->loss : UCS_ERR_NOT_CONNECTED);
        return;
    }
    ucp_request_param_t parameters = {
        .op_attr_mask =
            UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        .request = transfer,
        .cb.send = on_sent,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    use_registration(worker, data, bytes, &parameters);
    void *request = ucx.ucp_tag_send_nbx(peer->endpoint, data, bytes,
                                         tag_from(worker->own_node, tag), &parameters);
    if (!UCS_PTR_IS_PTR(request))
        end_transfer(transfer, UCS_PTR_STATUS(request));
}

void ucx_worker_receive(struct ucx_worker *worker, uint32_t node, uint64_t tag, void *data,
                        size_t bytes, size_t *received, struct transport_batch *batch) {
    struct peer *peer = &worker->peers[node];
    struct transfer *transfer = begin_transfer(peer, batch);
    if (!transfer)
        return;
    transfer->bytes = bytes;
    transfer->received = received;
    transfer->is_receive = true;
    /* Only the callback tells the length, so it must run for a message that is here already. */
    ucp_request_param_t parameters = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK |
                        UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .request = transfer,
        .cb.recv = on_received,
        .memory_type = UCS_MEMORY_TYPE_HOST,
    };
    use_registration(worker, data, bytes, &parameters);
    void *request = ucx.ucp_tag_recv_nbx(worker->handle, data, bytes, tag_from(node, tag),
                                         UINT64_MAX, &parameters);
    if (UCS_PTR_IS_ERR(request))
        end_transfer(transfer, UCS_PTR_STATUS(request));
    else if (peer->loss != UCS_OK && peer->pending)
        fail_with(peer, peer->loss);
}

bool ucx_worker_progress(struct ucx_worker *worker) {
    worker->has_news = false;
    return ucx.ucp_worker_progress(worker->handle) != 0 || worker->has_news;
}

int ucx_worker_fd(const struct ucx_worker *worker) {
    return worker->fd;
}

static bool awaits_a_connection(const struct ucx_worker *worker) {
    LIST_FOR_EACH_OF (const struct transfer, transfer, &worker->active)
        if (!transfer->is_receive && !transfer->peer->has_answered)
            return true;
    return false;
}

bool ucx_worker_arm(struct ucx_worker *worker) {
    /* UCX wakes nobody for work that it has put off until its next pass. */
    if (ucx_worker_progress(worker))
        return false;
    /* While a send waits for its peer to accept, the descriptor is readable all the time. */
    if (awaits_a_connection(worker))
        usleep(CONNECTION_NAP_US);
    return ucx.ucp_worker_arm(worker->handle) == UCS_OK;
}

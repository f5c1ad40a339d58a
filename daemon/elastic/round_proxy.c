#include "daemon/elastic/round_proxy.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "base/cleanup.h"
#include "base/log.h"
#include "base/thread.h"

/* While a transfer is under way, an answer is often nearer than a wake-up. */
#define EAGER_NS (50 * NS_PER_US)

struct peer_address {
    struct proxy_order order;
    uint32_t number;
    size_t bytes;
    char data[];
};

struct round_proxy {
    struct loop *loop;
    pthread_t thread;
    int wake;
    pthread_mutex_t lock;
    struct list orders;
    atomic_bool has_orders;
    atomic_uint openings; /* not yet run; any order before one is for a transport that is to end */

    /* The thread's own. */
    struct transport *transport; /* NULL after a failure */
    int failure;                 /* which ended that */
    struct error_copy reason;
    struct list transfers;
    bool is_stopping;
};

static void fail_transfer(struct round_proxy *proxy, struct proxy_transfer *transfer) {
    transfer->status = proxy->failure ? proxy->failure : GRADBUS_EPEER_LOST;
    transfer->reason = proxy->reason;
    loop_post(proxy->loop, &transfer->done);
}

static void close_transport(struct round_proxy *proxy) {
    transport_free(proxy->transport);
    proxy->transport = NULL;
    for (struct list *link; (link = list_pop(&proxy->transfers));)
        fail_transfer(proxy, CONTAINER_OF(link, struct proxy_transfer, link));
}

static void give_up(struct round_proxy *proxy, int status) {
    proxy->failure = status;
    proxy->reason = error_save();
    log_line(LOG_NOTICE, "an accumulator's transport is to be built again: %s", error_text());
    close_transport(proxy);
}

static void open_transport(struct round_proxy *proxy, struct proxy_order *order) {
    struct opening *opening = CONTAINER_OF(order, struct opening, order);
    close_transport(proxy);
    proxy->failure = 0;
    if (--proxy->openings)
        opening->topology = 0;
    if (opening->topology)
        opening->status = transport_new(opening->options, &opening->own, opening->number,
                                        MAX_PARTICIPANTS + 1, &proxy->transport);
    if (opening->status < 0)
        opening->reason = error_save();
    if (proxy->transport) {
        const void *address = transport_address(proxy->transport, &opening->bytes);
        memcpy(opening->address, address, opening->bytes);
    }
    loop_post(proxy->loop, &opening->done);
}

static void connect_peer(struct round_proxy *proxy, struct proxy_order *order) {
    struct peer_address *peer = CONTAINER_OF(order, struct peer_address, order);
    int status = proxy->transport && !proxy->openings
                     ? transport_connect(proxy->transport, peer->number, peer->data, peer->bytes)
                     : 0;
    if (status < 0)
        give_up(proxy, status);
    free(peer);
}

static void begin_transfer(struct round_proxy *proxy, struct proxy_order *order) {
    struct proxy_transfer *transfer = CONTAINER_OF(order, struct proxy_transfer, order);
    if (proxy->transport && !proxy->openings) {
        list_append(&proxy->transfers, &transfer->link);
        proxy_transfer_begin(transfer, proxy->transport);
    } else {
        fail_transfer(proxy, transfer);
    }
}

static void stop(struct round_proxy *proxy, UNUSED struct proxy_order *order) {
    proxy->is_stopping = true;
}

/* Returns false once it is to stop. */
static bool run_orders(struct round_proxy *proxy) {
    struct list orders;
    list_init(&orders);
    pthread_mutex_lock(&proxy->lock);
    list_move_all(&orders, &proxy->orders);
    proxy->has_orders = false;
    pthread_mutex_unlock(&proxy->lock);
    LIST_FOR_EACH_OF (struct proxy_order, order, &orders)
        order->run(proxy, order);
    return !proxy->is_stopping;
}

static bool step(struct round_proxy *proxy) {
    bool has_moved = transport_progress(proxy->transport);
    LIST_FOR_EACH_OF (struct proxy_transfer, transfer, &proxy->transfers) {
        enum proxy_transfer_state state = proxy_transfer_step(transfer, proxy->transport);
        has_moved |= state != PROXY_TRANSFER_WAITS;
        if (state == PROXY_TRANSFER_ENDED) {
            list_remove(&transfer->link);
            loop_post(proxy->loop, &transfer->done);
        }
    }
    uint32_t node;
    int status = transport_failure(proxy->transport, &node);
    if (status < 0)
        give_up(proxy, status);
    return has_moved;
}

static void sleep_once(struct round_proxy *proxy) {
    if (proxy->transport && !transport_arm(proxy->transport))
        return;
    struct pollfd watches[] = {{proxy->wake, POLLIN},
                               {proxy->transport ? transport_fd(proxy->transport) : -1, POLLIN}};
    eventfd_t count;
    if (poll(watches, ARRAY_LENGTH(watches), -1) > 0 && watches->revents)
        eventfd_read(proxy->wake, &count);
}

static void *run(void *argument) {
    struct round_proxy *proxy = argument;
    uint64_t moved_ns = 0;
    while (!proxy->has_orders || run_orders(proxy)) {
        if (proxy->transport && step(proxy))
            moved_ns = clock_now_ns();
        else if (!list_is_empty(&proxy->transfers) && clock_now_ns() - moved_ns < EAGER_NS)
            sched_yield();
        else
            sleep_once(proxy);
    }
    close_transport(proxy);
    return NULL;
}

int round_proxy_start(struct loop *loop, struct round_proxy **started) {
    struct round_proxy *proxy = malloc(sizeof *proxy);
    if (!proxy)
        return ERROR_NO_MEMORY();
    *proxy = (struct round_proxy){.loop = loop,
                                  .wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&proxy->orders);
    list_init(&proxy->transfers);
    int status = proxy->wake < 0 ? ERROR_SYSTEM(errno, "the daemon cannot create an eventfd")
                                 : thread_start(&proxy->thread, "gradbus-proxy", run, proxy);
    if (status == 0) {
        *started = proxy;
        return 0;
    }
    fd_close(&proxy->wake);
    free(proxy);
    return status;
}

static void post(struct round_proxy *proxy, struct proxy_order *order) {
    pthread_mutex_lock(&proxy->lock);
    list_append(&proxy->orders, &order->link);
    proxy->has_orders = true;
    pthread_mutex_unlock(&proxy->lock);
    eventfd_write(proxy->wake, 1);
}

void round_proxy_stop(struct round_proxy **holder) {
    struct round_proxy *proxy = *holder;
    if (!proxy)
        return;
    struct proxy_order order = {stop};
    post(proxy, &order);
    pthread_join(proxy->thread, NULL);
    fd_close(&proxy->wake);
    free(proxy);
    *holder = NULL;
}

void round_proxy_open(struct round_proxy *proxy, struct opening *opening) {
    proxy->openings++;
    opening->order.run = open_transport;
    post(proxy, &opening->order);
}

int round_proxy_connect(struct round_proxy *proxy, uint32_t number, const void *address,
                        size_t bytes) {
    struct peer_address *peer = proxy ? malloc(sizeof *peer + bytes) : NULL;
    if (!peer)
        return ERROR_NO_MEMORY();
    *peer = (struct peer_address){{connect_peer}, number, bytes};
    memcpy(peer->data, address, bytes);
    post(proxy, &peer->order);
    return 0;
}

void round_proxy_send(struct round_proxy *proxy, struct proxy_transfer *transfer) {
    transfer->order.run = begin_transfer;
    post(proxy, &transfer->order);
}

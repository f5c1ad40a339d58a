#include "daemon/internode/group_proxy.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "base/cleanup.h"
#include "base/clock.h"
#include "base/thread.h"
#include "collective/backoff.h"
#include "daemon/internode/proxy_channel.h"
#include "shm/doorbell.h"

/* How long to sleep while waiting for a CUDA stream, whose write rings no doorbell. */
#define NAP_NS (100 * NS_PER_US)

enum news { NEWS_OPENED = 1, NEWS_FAILED = 2, NEWS_ENDED = 4 };

struct peer_address {
    size_t bytes;
    char data[];
};

struct group_proxy {
    struct internode *internode;
    struct loop *loop;
    pthread_t thread;
    bool has_thread;
    int poller, wake;
    struct channel *_Atomic channels[MAX_CHANNELS];
    atomic_bool is_stopping;

    /* The thread fills each piece of news in once, and then sets its bit. It also rings when a
     * channel needs scratch memory charged. */
    struct loop_watch news_doorbell;
    _Atomic unsigned news;
    struct open_message opened;
    int failure;
    uint32_t failed_node;
    struct error_copy reason;

    /* The thread's own. */
    struct transport *transport;
    uint32_t connected; /* the nodes before this */

    struct peer_address *_Atomic addresses[]; /* by node */
};

static void announce(struct group_proxy *proxy, enum news news) {
    atomic_fetch_or_explicit(&proxy->news, news, memory_order_release);
    eventfd_write(proxy->news_doorbell.fd, 1);
}

static void fail(struct group_proxy *proxy, int status, uint32_t node) {
    if (proxy->failure)
        return;
    proxy->failure = status;
    proxy->failed_node = node;
    proxy->reason = error_save();
    announce(proxy, NEWS_FAILED);
}

/* NULL if the group has not opened it. */
static struct channel *channel_at(const struct group_proxy *proxy, uint32_t index) {
    return atomic_load_explicit(&proxy->channels[index], memory_order_acquire);
}

static void charge_scratch(struct group_proxy *proxy) {
    struct group *group = proxy->internode->group;
    for (uint32_t index = 0; index < MAX_CHANNELS && !group_has_failed(group); index++) {
        const struct channel *channel = channel_at(proxy, index);
        int charged = channel ? proxy_channel_charge_scratch(proxy_channel_of(channel)) : 0;
        if (charged < 0)
            group_fail(group, charged, error_text(), NULL);
        else if (charged)
            group_proxy_wake(proxy);
    }
}

static void on_news(struct loop_watch *watch) {
    struct group_proxy *proxy = CONTAINER_OF(watch, struct group_proxy, news_doorbell);
    charge_scratch(proxy);
    unsigned news = atomic_exchange_explicit(&proxy->news, 0, memory_order_acquire);
    struct message *opened = &proxy->opened.head;
    if (news & NEWS_OPENED)
        internode_tell_all(proxy->internode, opened, sizeof *opened + opened->count);
    if (news & NEWS_FAILED)
        internode_on_proxy_failed(proxy->internode, proxy->failure, proxy->failed_node,
                                  proxy->reason.text);
    if (news & NEWS_ENDED)
        internode_on_proxy_ended(proxy->internode);
}

static int open_transport(struct group_proxy *proxy) {
    const struct placement *placement = &proxy->internode->placement;
    int status = transport_new(&proxy->internode->group->job->core->options->cluster,
                               &proxy->internode->peers[placement->own].node.address,
                               placement->own, placement->nodes, &proxy->transport);
    if (status < 0)
        return status;
    if (epoll_ctl(proxy->poller, EPOLL_CTL_ADD, transport_fd(proxy->transport),
                  &(struct epoll_event){.events = EPOLLIN}) < 0)
        return ERROR_SYSTEM(errno, "cannot watch the transport");
    size_t bytes;
    const void *address = transport_address(proxy->transport, &bytes);
    proxy->opened.head = (struct message){MESSAGE_OPEN, (uint32_t)bytes};
    memcpy(proxy->opened.address, address, bytes);
    announce(proxy, NEWS_OPENED);
    return 0;
}

static bool connect_peers(struct group_proxy *proxy) {
    const struct placement *placement = &proxy->internode->placement;
    for (; proxy->connected < placement->nodes; proxy->connected++) {
        uint32_t node = proxy->connected;
        const struct peer_address *address =
            atomic_load_explicit(&proxy->addresses[node], memory_order_acquire);
        if (node == placement->own)
            continue;
        int status =
            address ? transport_connect(proxy->transport, node, address->data, address->bytes) : 0;
        if (status < 0)
            fail(proxy, status, node);
        if (!address || status < 0)
            return false;
    }
    return true;
}

static enum proxy_channel_state step(struct group_proxy *proxy) {
    const struct group *group = proxy->internode->group;
    enum proxy_channel_state most = PROXY_CHANNEL_WAITS;
    if (proxy->transport && transport_progress(proxy->transport))
        most = PROXY_CHANNEL_MOVED;
    if (proxy->failure || group_has_failed(group) || group_page_has_failed(&group->group_page) ||
        !connect_peers(proxy))
        return most;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        struct channel *channel = channel_at(proxy, index);
        int state = channel ? proxy_channel_step(proxy_channel_of(channel), proxy->transport)
                            : PROXY_CHANNEL_WAITS;
        if (state < 0)
            fail(proxy, state, UINT32_MAX);
        else
            most = MAX(most, (enum proxy_channel_state)state);
        if (channel && proxy_channel_wants_scratch(proxy_channel_of(channel)))
            eventfd_write(proxy->news_doorbell.fd, 1);
    }
    uint32_t node;
    int status = transport_failure(proxy->transport, &node);
    if (status < 0)
        fail(proxy, status, node);
    return most;
}

static void set_asleep(const struct group_proxy *proxy, bool asleep) {
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        const struct channel *channel = channel_at(proxy, index);
        if (channel)
            doorbell_set_engine_asleep(&channel->map, asleep ? ENGINE_ON_DOORBELL : ENGINE_AWAKE);
    }
}

static void sleep_once(struct group_proxy *proxy) {
    set_asleep(proxy, true);
    enum proxy_channel_state state = step(proxy);
    struct epoll_event events[MAX_CHANNELS];
    struct timespec nap = ns_to_timespec(NAP_NS);
    if (state != PROXY_CHANNEL_MOVED && (!proxy->transport || transport_arm(proxy->transport)) &&
        ppoll(&(struct pollfd){proxy->poller, POLLIN}, 1,
              state == PROXY_CHANNEL_POLLS ? &nap : NULL, NULL) > 0)
        epoll_wait(proxy->poller, events, ARRAY_LENGTH(events), 0);
    set_asleep(proxy, false);
}

/* Whether ranks are computing while their data moves. Polling would then take the trainers' CPU
 * time, and the rounds in flight cover a wake-up. */
static bool overlaps(const struct group_proxy *proxy) {
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        const struct channel *channel = channel_at(proxy, index);
        if (channel && proxy_channel_overlaps(proxy_channel_of(channel)))
            return true;
    }
    return false;
}

static void *run(void *argument) {
    struct group_proxy *proxy = argument;
    int status = open_transport(proxy);
    if (status < 0)
        fail(proxy, status, UINT32_MAX);
    const struct patience patience = patience_for(proxy->internode->group->crowding, 1);
    struct backoff backoff = {0};
    while (!atomic_load_explicit(&proxy->is_stopping, memory_order_relaxed)) {
        if (step(proxy) == PROXY_CHANNEL_MOVED)
            backoff = (struct backoff){0};
        else if (overlaps(proxy) || !backoff_yield(&backoff, &patience))
            sleep_once(proxy);
    }
    transport_free(proxy->transport);
    announce(proxy, NEWS_ENDED);
    return NULL;
}

/* An eventfd fires on each write, and is never read. */
static int watch_doorbell(const struct group_proxy *proxy, int fd) {
    if (epoll_ctl(proxy->poller, EPOLL_CTL_ADD, fd,
                  &(struct epoll_event){.events = EPOLLIN | EPOLLET}) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot watch a doorbell");
    return 0;
}

int group_proxy_new(struct internode *internode, struct group_proxy **created) {
    struct group_proxy *proxy =
        calloc(1, sizeof *proxy + internode->placement.nodes * sizeof *proxy->addresses);
    if (!proxy)
        return ERROR_NO_MEMORY();
    proxy->internode = internode;
    proxy->loop = internode->group->job->core->loop;
    proxy->poller = epoll_create1(EPOLL_CLOEXEC);
    proxy->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    proxy->news_doorbell = (struct loop_watch){
        .fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), .edge = true, .ready = on_news};
    int status = proxy->poller < 0 || proxy->wake < 0 || proxy->news_doorbell.fd < 0
                     ? ERROR_SYSTEM(errno, "the daemon cannot create a descriptor")
                     : watch_doorbell(proxy, proxy->wake);
    if (status == 0)
        status = loop_watch(proxy->loop, &proxy->news_doorbell);
    if (status < 0)
        group_proxy_free(&proxy);
    *created = proxy;
    return status;
}

void group_proxy_start(struct group_proxy *proxy) {
    int status = thread_start(&proxy->thread, "gradbus-proxy", run, proxy);
    proxy->has_thread = status == 0;
    if (status < 0) {
        fail(proxy, status, UINT32_MAX);
        announce(proxy, NEWS_ENDED);
    }
}

void group_proxy_wake(struct group_proxy *proxy) {
    eventfd_write(proxy->wake, 1);
}

void group_proxy_connect(struct group_proxy *proxy, uint32_t node, const void *data, size_t bytes) {
    struct peer_address *address = malloc(sizeof *address + bytes);
    if (!address) {
        group_fail(proxy->internode->group, GRADBUS_ENOMEM, "the daemon is out of memory", NULL);
        return;
    }
    address->bytes = bytes;
    memcpy(address->data, data, bytes);
    atomic_store_explicit(&proxy->addresses[node], address, memory_order_release);
    group_proxy_wake(proxy);
}

int group_proxy_add_channel(struct group_proxy *proxy, struct channel *channel) {
    int status = watch_doorbell(proxy, channel->doorbell);
    if (status == 0)
        atomic_store_explicit(&proxy->channels[channel->map.index], channel, memory_order_release);
    return status;
}

void group_proxy_stop(struct group_proxy *proxy) {
    atomic_store_explicit(&proxy->is_stopping, true, memory_order_relaxed);
    group_proxy_wake(proxy);
}

void group_proxy_free(struct group_proxy **holder) {
    struct group_proxy *proxy = *holder;
    if (!proxy)
        return;
    if (proxy->has_thread) {
        group_proxy_stop(proxy);
        pthread_join(proxy->thread, NULL);
    }
    loop_close(proxy->loop, &proxy->news_doorbell);
    fd_close(&proxy->poller);
    fd_close(&proxy->wake);
    for (uint32_t node = 0; node < proxy->internode->placement.nodes; node++)
        free(atomic_load_explicit(&proxy->addresses[node], memory_order_relaxed));
    free(proxy);
    *holder = NULL;
}

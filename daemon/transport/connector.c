#include "daemon/transport/connector.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/log.h"
#include "daemon/transport/devices.h"

enum { MOST_TRIES = 20, EVENTS_PER_TURN = 16, SILENCE_S = 10, KEEP_ALIVE_S = 30 };
/* With the kernel's own number, a port that a firewall hides would take two minutes to fail. */
enum { SYN_RETRIES = 2 };

struct hello {
    uint32_t node, stripe, cipher, unused;
    uint8_t salt[32];
    struct key proof;
};

/* All from the cluster's key, the listener's salt and the hello. */
struct secrets {
    struct key callers_proof, listeners_proof, callers_key, listeners_key;
};

/* A call of this node's, or a stranger's until its hello has proved it a node. */
struct handshake {
    struct list link;
    int fd;
    size_t filled;
    struct hello hello;

    bool is_call, has_sent;
    uint32_t node, tries;
    struct connector_address callee;
    struct key answer;
};

static void derive(const struct connector *connector, const uint8_t *listeners_salt,
                   const struct hello *hello, struct secrets *secrets) {
    static const uint8_t purpose[crypto_generichash_blake2b_PERSONALBYTES] = "gradbus data";
    uint8_t input[sizeof hello->salt + offsetof(struct hello, proof)];
    memcpy(input, listeners_salt, sizeof hello->salt);
    memcpy(input + sizeof hello->salt, hello, offsetof(struct hello, proof));
    for (size_t index = 0; index < sizeof *secrets / sizeof(struct key); index++) {
        const uint8_t number[crypto_generichash_blake2b_SALTBYTES] = {(uint8_t)index};
        crypto_generichash_blake2b_salt_personal((uint8_t *)secrets + index * sizeof(struct key),
                                                 sizeof(struct key), input, sizeof input,
                                                 connector->key.bytes, KEY_BYTES, number, purpose);
    }
}

static int watch(const struct connector *connector, int action, struct handshake *handshake,
                 uint32_t events) {
    return epoll_ctl(connector->poller, action, handshake->fd,
                     &(struct epoll_event){events, {.ptr = handshake}});
}

static int take_socket(const struct connector *connector, struct handshake *handshake) {
    if (handshake->fd >= 0)
        watch(connector, EPOLL_CTL_DEL, handshake, 0);
    return fd_take(&handshake->fd);
}

static void handshake_free(struct connector *connector, struct handshake *handshake) {
    CLEANUP_CLOSE int fd = take_socket(connector, handshake);
    connector->stranger_count -= !handshake->is_call;
    list_remove(&handshake->link);
    free(handshake);
}

static void hand_over(struct connector *connector, struct handshake *handshake,
                      struct secrets *secrets) {
    bool is_call = handshake->is_call;
    struct connection connection = {is_call ? handshake->node : handshake->hello.node,
                                    handshake->hello.stripe,
                                    take_socket(connector, handshake),
                                    (enum cipher_kind)handshake->hello.cipher,
                                    is_call ? secrets->callers_key : secrets->listeners_key,
                                    is_call ? secrets->listeners_key : secrets->callers_key};
    handshake_free(connector, handshake);
    setsockopt(connection.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    /* A firewall forgets a flow that is idle for long, as during an evaluation. */
    setsockopt(connection.fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(connection.fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEP_ALIVE_S}, sizeof(int));
    setsockopt(connection.fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEP_ALIVE_S}, sizeof(int));
    if (!connector->connected(connector, &connection))
        close(connection.fd);
    sodium_memzero(&connection, sizeof connection);
    sodium_memzero(secrets, sizeof *secrets);
}

/* Returns 1 once it has all, 0 before, or a negative errno. */
static int read_exactly(struct handshake *handshake, void *to, size_t bytes) {
    ssize_t got = recv(handshake->fd, (char *)to + handshake->filled, bytes - handshake->filled, 0);
    if (got <= 0)
        return got == 0 ? -ECONNRESET : errno == EAGAIN || errno == EINTR ? 0 : -errno;
    handshake->filled += (size_t)got;
    return handshake->filled == bytes;
}

/* A new socket has room for all of it. Returns a negative errno. */
static int write_first(const struct handshake *handshake, const void *data, size_t bytes) {
    ssize_t sent = send(handshake->fd, data, bytes, MSG_NOSIGNAL);
    return sent < 0 ? -errno : (size_t)sent == bytes ? 0 : -ENOBUFS;
}

static void hear_stranger(struct connector *connector, struct handshake *stranger) {
    const struct hello *hello = &stranger->hello;
    int state = read_exactly(stranger, &stranger->hello, sizeof *hello);
    if (state == 0)
        return;
    struct secrets secrets;
    derive(connector, connector->address.salt, hello, &secrets);
    /* A node's cipher is at most as fast as ours, and is none only if ours is. */
    if (state > 0 && sodium_memcmp(&hello->proof, &secrets.callers_proof, KEY_BYTES) == 0 &&
        hello->cipher <= connector->address.cipher &&
        !hello->cipher == !connector->address.cipher &&
        write_first(stranger, &secrets.listeners_proof, KEY_BYTES) == 0) {
        hand_over(connector, stranger, &secrets);
        return;
    }
    log_line(LOG_DEBUG, "closed a stray connection to data port %u", connector->address.place.port);
    handshake_free(connector, stranger);
}

static void drop_oldest_stranger(struct connector *connector) {
    handshake_free(connector,
                   CONTAINER_OF(list_pop(&connector->strangers), struct handshake, link));
}

static int add_stranger(struct connector *connector, int fd) {
    struct handshake *stranger = calloc(1, sizeof *stranger);
    if (!stranger) {
        close(fd);
        return ENOMEM;
    }
    stranger->fd = fd;
    list_append(&connector->strangers, &stranger->link);
    connector->stranger_count++;
    if (watch(connector, EPOLL_CTL_ADD, stranger, EPOLLIN) < 0)
        handshake_free(connector, stranger);
    else
        hear_stranger(connector, stranger);
    if (connector->stranger_count > CONNECTOR_MOST_STRANGERS)
        drop_oldest_stranger(connector);
    return 0;
}

/* The listener is watched for one event at a time, so that a shortage does not make it spin. */
static int watch_listener(const struct connector *connector, int action) {
    return epoll_ctl(connector->poller, action, connector->listener,
                     &(struct epoll_event){.events = EPOLLIN | EPOLLONESHOT});
}

static void accept_some(struct connector *connector) {
    connector->shortage = 0;
    for (int count = 0; count < EVENTS_PER_TURN; count++) {
        int fd = accept4(connector->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        int number = fd < 0 ? errno : add_stranger(connector, fd);
        bool is_short =
            number == EMFILE || number == ENFILE || number == ENOMEM || number == ENOBUFS;
        if (is_short && connector->stranger_count) {
            drop_oldest_stranger(connector);
        } else if (is_short) {
            connector->shortage = number;
            return;
        } else if (number) {
            break;
        }
    }
    if (watch_listener(connector, EPOLL_CTL_MOD) < 0)
        connector->shortage = errno;
}

static void fail_call(struct connector *connector, struct handshake *call, int number) {
    int status = error_status_of(number);
    struct connection connection = {call->node, call->hello.stripe};
    connection.fd = status == GRADBUS_ENOMEM || status == GRADBUS_ELIMIT
                        ? ERROR_SYSTEM(number, "the daemon cannot make a data connection")
                        : ERROR(GRADBUS_EPEER_LOST, "the data connection to %s failed: %s",
                                address_text(&call->callee.place).chars, strerror(number));
    handshake_free(connector, call);
    connector->connected(connector, &connection);
}

static void dial(struct connector *connector, struct handshake *call) {
    CLEANUP_CLOSE int former = take_socket(connector, call);
    call->filled = 0;
    call->has_sent = false;
    call->tries++;
    call->fd = address_connect(&call->callee.place);
    if (call->fd >= 0)
        setsockopt(call->fd, IPPROTO_TCP, TCP_SYNCNT, &(int){SYN_RETRIES}, sizeof(int));
    if (call->fd < 0 || watch(connector, EPOLL_CTL_ADD, call, EPOLLOUT) < 0)
        fail_call(connector, call, call->fd < 0 ? -call->fd : errno);
}

static void continue_call(struct connector *connector, struct handshake *call) {
    struct secrets secrets;
    derive(connector, call->callee.salt, &call->hello, &secrets);
    int state;
    if (call->has_sent) {
        state = read_exactly(call, &call->answer, sizeof call->answer);
    } else {
        call->has_sent = true;
        call->hello.proof = secrets.callers_proof;
        state = write_first(call, &call->hello, sizeof call->hello);
        if (state == 0 && watch(connector, EPOLL_CTL_MOD, call, EPOLLIN) < 0)
            state = -errno;
    }
    if (state > 0 && sodium_memcmp(&call->answer, &secrets.listeners_proof, KEY_BYTES) == 0)
        hand_over(connector, call, &secrets);
    /* A slow call may have had to make room for strangers. */
    else if ((state == -ECONNRESET || state == -EPIPE) && call->tries < MOST_TRIES)
        dial(connector, call);
    else if (state)
        fail_call(connector, call, state > 0 ? EPROTO : -state);
}

void connector_call(struct connector *connector, uint32_t node, uint32_t stripe,
                    const struct connector_address *address) {
    struct handshake *call = malloc(sizeof *call);
    if (!call) {
        connector->connected(connector, &(struct connection){node, stripe, ERROR_NO_MEMORY()});
        return;
    }
    *call = (struct handshake){
        .fd = -1,
        .hello = {connector->own_node, stripe, MIN(connector->address.cipher, address->cipher)},
        .is_call = true,
        .node = node,
        .callee = *address};
    memcpy(call->hello.salt, connector->address.salt, sizeof call->hello.salt);
    list_append(&connector->calls, &call->link);
    dial(connector, call);
}

void connector_progress(struct connector *connector) {
    struct epoll_event events[EVENTS_PER_TURN];
    int count = epoll_wait(connector->poller, events, EVENTS_PER_TURN, 0);
    bool has_callers = connector->shortage != 0;
    for (int index = 0; index < count; index++) {
        struct handshake *handshake = events[index].data.ptr;
        if (!handshake)
            has_callers = true;
        else if (handshake->is_call)
            continue_call(connector, handshake);
        else
            hear_stranger(connector, handshake);
    }
    /* Last, since it may free strangers that have events. */
    if (has_callers)
        accept_some(connector);
}

/* UCX's variable serves these ports too, so that a firewall needs one range. */
static int listen_in_range(struct net_address place) {
    struct port_range range;
    int status = devices_read_ports(&range);
    if (status < 0)
        return status;
    int fd = -EADDRINUSE;
    for (unsigned port = range.first; port <= range.last && fd == -EADDRINUSE; port++) {
        place.port = (uint16_t)port;
        fd = address_listen(&place);
    }
    if (fd == -EADDRINUSE && range.last)
        return ERROR(GRADBUS_ELIMIT,
                     "no port is free in UCX_TCP_PORT_RANGE=%s; widen it, since each group that "
                     "spans nodes takes one",
                     range.text);
    return fd < 0 ? ERROR_SYSTEM(-fd, "cannot listen for data at %s", address_ip_text(&place).chars)
                  : fd;
}

int connector_init(struct connector *connector) {
    list_init(&connector->calls);
    list_init(&connector->strangers);
    connector->listener = -1;
    connector->poller = epoll_create1(EPOLL_CLOEXEC);
    if (connector->poller < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot create a descriptor");
    int fd = listen_in_range(connector->address.place);
    if (fd < 0)
        return fd;
    connector->listener = fd;
    /* The kernel holds a silent caller back, and a node's hello is there as it is accepted. */
    setsockopt(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, &(int){SILENCE_S}, sizeof(int));
    connector->address.place.port = address_of_socket(fd).port;
    randombytes_buf(connector->address.salt, sizeof connector->address.salt);
    if (!connector->address.place.port || watch_listener(connector, EPOLL_CTL_ADD) < 0)
        return ERROR_SYSTEM(errno, "the daemon cannot listen for data");
    return 0;
}

void connector_deinit(struct connector *connector) {
    list_move_all(&connector->calls, &connector->strangers);
    LIST_FOR_EACH_OF (struct handshake, handshake, &connector->calls)
        handshake_free(connector, handshake);
    fd_close(&connector->listener);
    fd_close(&connector->poller);
    sodium_memzero(&connector->key, sizeof connector->key);
}

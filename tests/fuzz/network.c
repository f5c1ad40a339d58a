#include "tests/fuzz/network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/fuzz/fake.h"
#include "tests/fuzz/nodes.h"

enum { MOST_LISTENERS = 2 * NODES, BACKLOG = 16 };

struct listener_end {
    struct net_address address; /* with a port of 0 if it is not in use */
    int fd;
    size_t count;
    struct caller {
        int fd;
        struct ucred credentials;
    } callers[BACKLOG];
};

static struct listener_end listeners[MOST_LISTENERS];
static struct ucred last_accepted;
static size_t trickle_bytes;

static struct listener_end *find(const struct net_address *address) {
    for (struct listener_end *end = listeners; end < listeners + MOST_LISTENERS; end++)
        if (end->address.port == address->port && address_has_ip_of(&end->address, address))
            return end;
    return NULL;
}

void network_reset(void) {
    trickle_bytes = 0;
}

int network_listen(const struct net_address *address) {
    struct listener_end *end = find(&(struct net_address){0});
    CHECK(end && address->port, "nothing can listen there");
    *end = (struct listener_end){*address, eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK)};
    return end->fd;
}

int network_connect(const struct net_address *address, int type, struct ucred caller) {
    struct listener_end *end = address->port ? find(address) : NULL;
    int ends[2];
    if (!end || end->count == BACKLOG)
        return -ECONNREFUSED;
    if (socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, ends) < 0)
        return -errno;
    /* Small, so that it soon fills up. */
    for (size_t index = 0; index < 2; index++)
        setsockopt(ends[index], SOL_SOCKET, SO_SNDBUF, &(int){16 << 10}, sizeof(int));
    end->callers[end->count++] = (struct caller){ends[1], caller};
    eventfd_write(end->fd, 1);
    return ends[0];
}

void network_forget(const struct net_address *address) {
    struct listener_end *end = find(address);
    if (!end)
        return;
    while (end->count)
        close(end->callers[--end->count].fd);
    end->address = (struct net_address){0};
}

void network_trickle(size_t bytes) {
    trickle_bytes = bytes;
}

FAKE(int, accept4)(int fd, UNUSED __SOCKADDR_ARG name, UNUSED socklen_t *bytes, UNUSED int flags) {
    for (struct listener_end *end = listeners; end < listeners + MOST_LISTENERS; end++) {
        if (!end->address.port || end->fd != fd || !end->count)
            continue;
        struct caller caller = end->callers[0];
        memmove(end->callers, end->callers + 1, --end->count * sizeof caller);
        eventfd_read(fd, &(eventfd_t){0});
        last_accepted = caller.credentials;
        return caller.fd;
    }
    errno = EAGAIN;
    return -1;
}

FAKE(int, getsockopt)(UNUSED int fd, int level, int name, void *value, UNUSED socklen_t *bytes) {
    if (level != SOL_SOCKET || name != SO_PEERCRED) {
        errno = EINVAL;
        return -1;
    }
    memcpy(value, &last_accepted, sizeof last_accepted);
    return 0;
}

FAKE(ssize_t, recv)(int fd, void *to, size_t bytes, int flags) {
    return recv(fd, to, trickle_bytes && !flags ? MIN(bytes, trickle_bytes) : bytes, flags);
}

FAKE(int, socket)(UNUSED int family, UNUSED int type, UNUSED int protocol) {
    CHECK(false, "the product has asked for a socket of the real network");
}

FAKE(int, getaddrinfo)
(const char *host, UNUSED const char *service, UNUSED const struct addrinfo *hints,
 UNUSED struct addrinfo **found) {
    CHECK(false, "the product has looked up \"%s\"", host);
}

WRAP(void, host_port_resolve)(const struct host_port *place, struct addresses *found) {
    *found = (struct addresses){.count = 1, .each = {{{[10] = 0xff, 0xff}, place->port}}};
    CHECK(inet_pton(AF_INET, place->host, found->each->ip + 12) == 1, "%s is a name", place->host);
}

WRAP(int, address_listen)(const struct net_address *address) {
    return network_listen(address);
}

WRAP(int, address_connect)(const struct net_address *address) {
    return network_connect(address, SOCK_STREAM, (struct ucred){0});
}

WRAP(struct net_address, address_of_socket)(UNUSED int fd) {
    return node_address(node_running(), CLUSTER_PORT);
}

WRAP(struct net_address, address_of_peer)(UNUSED int fd) {
    return node_address(NODES, CLUSTER_PORT);
}

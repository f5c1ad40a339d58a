#include "daemon/net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/parse.h"
#include "base/text.h"

enum { IPV4_AT = 12, IPV4_BYTES = 4 };

static const struct net_address ipv4_wildcard = {.ip = {[10] = 0xff, [11] = 0xff}};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static struct net_address from_kernel(const union socket_address *name) {
    struct net_address address = ipv4_wildcard;
    if (name->any.sa_family == AF_INET6) {
        memcpy(address.ip, &name->v6.sin6_addr, sizeof address.ip);
        address.port = ntohs(name->v6.sin6_port);
    } else {
        memcpy(address.ip + IPV4_AT, &name->v4.sin_addr, IPV4_BYTES);
        address.port = ntohs(name->v4.sin_port);
    }
    return address;
}

static socklen_t to_kernel(const struct net_address *address, union socket_address *name) {
    if (address_is_ipv4(address)) {
        name->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&name->v4.sin_addr, address->ip + IPV4_AT, IPV4_BYTES);
        return sizeof name->v4;
    }
    name->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    memcpy(&name->v6.sin6_addr, address->ip, sizeof address->ip);
    return sizeof name->v6;
}

int host_port_parse(const char *what, const char *text, uint16_t least_port,
                    struct host_port *place) {
    const char *colon = strrchr(text, ':');
    size_t length = colon ? (size_t)(colon - text) : 0;
    bool has_brackets = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    const char *host = text + has_brackets;
    length -= has_brackets ? 2 : 0;
    int64_t port = 0;
    if (!length || length >= HOST_BYTES ||
        strcspn(host, has_brackets ? "[]%/ " : "[]%/ :") != length ||
        parse_integer(what, colon + 1, least_port, UINT16_MAX, &port) < 0)
        return ERROR(GRADBUS_EINVAL,
                     "%s is \"%s\"; it must be HOST:PORT, such as head:7000, 10.0.0.1:7000 or "
                     "[fd00::1]:7000, with a port from %u to 65535",
                     what, text, least_port);
    text_copy(place->host, host, length + 1);
    place->port = (uint16_t)port;
    return 0;
}

struct address_text host_port_text(const struct host_port *place) {
    struct address_text text;
    snprintf(text.chars, sizeof text.chars, strchr(place->host, ':') ? "[%s]:%u" : "%s:%u",
             place->host, place->port);
    return text;
}

bool host_port_is_numeric(const struct host_port *place) {
    struct in6_addr ip;
    return inet_pton(AF_INET, place->host, &ip) == 1 || inet_pton(AF_INET6, place->host, &ip) == 1;
}

void host_port_resolve(const struct host_port *place, struct addresses *found) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *list = NULL;
    *found = (struct addresses){.error = getaddrinfo(place->host, NULL, &hints, &list)};
    if (found->error)
        return;
    for (struct addrinfo *at = list; at && found->count < MOST_ADDRESSES; at = at->ai_next) {
        union socket_address name = {0};
        memcpy(&name, at->ai_addr, MIN(at->ai_addrlen, sizeof name));
        found->each[found->count] = from_kernel(&name);
        found->each[found->count++].port = place->port;
    }
    freeaddrinfo(list);
}

bool host_port_hides_behind(const struct host_port *place, const struct net_address *address) {
    struct in_addr short_form;
    return address_is_loopback(address) && !host_port_is_numeric(place) &&
           !inet_aton(place->host, &short_form) && !strcasestr(place->host, "localhost") &&
           !strcasestr(place->host, "loopback");
}

bool address_parse(const char *text, struct net_address *address) {
    struct host_port place;
    struct addresses found = {0};
    if (host_port_parse("", text, 1, &place) == 0 && host_port_is_numeric(&place))
        host_port_resolve(&place, &found);
    *address = found.each[0];
    return found.count > 0;
}

static void list_family(const struct ifaddrs *all, bool is_ipv4, struct addresses *found) {
    for (const struct ifaddrs *at = all; at && found->count < MOST_ADDRESSES; at = at->ifa_next) {
        struct net_address address;
        if ((at->ifa_flags & IFF_RUNNING) && !(at->ifa_flags & IFF_LOOPBACK) &&
            address_of_interface(at, is_ipv4, &address) && !address_needs_scope(&address))
            found->each[found->count++] = address;
    }
}

void address_list_machine(const struct net_address *wildcard, struct addresses *found) {
    *found = (struct addresses){.count = 1};
    found->each[0] = from_kernel(&(union socket_address){
        .v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}});
    struct ifaddrs *all;
    if (getifaddrs(&all) == 0) {
        list_family(all, true, found);
        if (!address_is_ipv4(wildcard))
            list_family(all, false, found);
        freeifaddrs(all);
    }
    for (uint32_t index = 0; index < found->count; index++)
        found->each[index].port = wildcard->port;
}

bool address_is_ipv4(const struct net_address *address) {
    return memcmp(address->ip, ipv4_wildcard.ip, IPV4_AT) == 0;
}

bool address_is_loopback(const struct net_address *address) {
    return address_is_ipv4(address)
               ? address->ip[IPV4_AT] == IN_LOOPBACKNET
               : memcmp(address->ip, &in6addr_loopback, sizeof address->ip) == 0;
}

bool address_needs_scope(const struct net_address *address) {
    return address->ip[0] == 0xfe && (address->ip[1] & 0xc0) == 0x80;
}

bool address_is_private(const struct net_address *address) {
    const uint8_t *ip = address->ip;
    if (address_is_loopback(address))
        return true;
    if (!address_is_ipv4(address))
        return (ip[0] & 0xfe) == 0xfc || address_needs_scope(address);
    ip += IPV4_AT;
    return ip[0] == 10 || (ip[0] == 172 && (ip[1] & 0xf0) == 16) ||
           (ip[0] == 192 && ip[1] == 168) || (ip[0] == 169 && ip[1] == 254) ||
           (ip[0] == 100 && (ip[1] & 0xc0) == 64);
}

bool address_is_wildcard(const struct net_address *address) {
    return address_has_ip_of(address, &ipv4_wildcard) ||
           address_has_ip_of(address, &(struct net_address){0});
}

bool address_has_ip_of(const struct net_address *address, const struct net_address *other) {
    return memcmp(address->ip, other->ip, sizeof address->ip) == 0;
}

void address_take_ip(struct net_address *address, const struct net_address *from) {
    memcpy(address->ip, from->ip, sizeof address->ip);
}

struct address_text address_ip_text(const struct net_address *address) {
    struct address_text text;
    bool is_ipv4 = address_is_ipv4(address);
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, address->ip + (is_ipv4 ? IPV4_AT : 0), text.chars,
              sizeof text.chars);
    return text;
}

struct address_text address_text(const struct net_address *address) {
    struct host_port place = {.port = address->port};
    text_copy(place.host, address_ip_text(address).chars, sizeof place.host);
    return host_port_text(&place);
}

struct net_address address_of_socket(int fd) {
    union socket_address name = {.v6 = {0}};
    getsockname(fd, &name.any, &(socklen_t){sizeof name});
    return from_kernel(&name);
}

struct net_address address_of_peer(int fd) {
    union socket_address name = {.v6 = {0}};
    getpeername(fd, &name.any, &(socklen_t){sizeof name});
    return from_kernel(&name);
}

bool address_of_interface(const struct ifaddrs *interface, bool is_ipv4,
                          struct net_address *address) {
    if (!interface->ifa_addr || interface->ifa_addr->sa_family != (is_ipv4 ? AF_INET : AF_INET6))
        return false;
    union socket_address name = {.v6 = {0}};
    memcpy(&name, interface->ifa_addr, is_ipv4 ? sizeof name.v4 : sizeof name.v6);
    *address = from_kernel(&name);
    return true;
}

/* Callers reuse addresses too: one that happened to be given a daemon's port as its own would
 * otherwise keep that daemon from listening for a minute. */
static int open_socket(const union socket_address *name) {
    int fd = socket(name->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return fd;
}

int address_listen(const struct net_address *address) {
    union socket_address name;
    socklen_t bytes = to_kernel(address, &name);
    CLEANUP_CLOSE int fd = open_socket(&name);
    if (fd < 0 && errno == EAFNOSUPPORT && address_is_wildcard(address)) {
        struct net_address without_ipv6 = ipv4_wildcard;
        without_ipv6.port = address->port;
        bytes = to_kernel(&without_ipv6, &name);
        fd = open_socket(&name);
    }
    if (fd >= 0 && name.any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (fd < 0 || bind(fd, &name.any, bytes) < 0 || listen(fd, SOMAXCONN) < 0)
        return -errno;
    return fd_take(&fd);
}

int address_connect(const struct net_address *address) {
    union socket_address name;
    socklen_t bytes = to_kernel(address, &name);
    CLEANUP_CLOSE int fd = open_socket(&name);
    if (fd < 0 || (connect(fd, &name.any, bytes) < 0 && errno != EINPROGRESS))
        return -errno;
    return fd_take(&fd);
}

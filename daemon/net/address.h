/* Network addresses, as people write them and as sockets take them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { HOST_BYTES = 256, NODE_NAME_BYTES = 64, MOST_ADDRESSES = 8 };

struct ifaddrs;

/* Daemons send it to each other as it is, in little-endian order. */
struct net_address {
    uint8_t ip[16]; /* IPv4 is mapped into IPv6 */
    uint16_t port;
    uint16_t unused[3];
};

/* HOST:PORT before it is resolved. The host is empty if none was given. */
struct host_port {
    char host[HOST_BYTES];
    uint16_t port;
};

struct addresses {
    int error; /* getaddrinfo's, if there are none */
    uint32_t count;
    struct net_address each[MOST_ADDRESSES];
};

/* The result lives to the end of the full expression. */
struct address_text {
    char chars[HOST_BYTES + 8];
};

/* "10.0.0.1:7000", "[::1]:7000", "head:7000". `what` names the flag or variable. */
int host_port_parse(const char *what, const char *text, uint16_t least_port,
                    struct host_port *place);
struct address_text host_port_text(const struct host_port *place);
bool host_port_is_numeric(const struct host_port *place);
/* Blocks, unless the host is numeric. */
void host_port_resolve(const struct host_port *place, struct addresses *found);
/* Whether this is a machine's public name that its own /etc/hosts maps to `address`, as Debian
 * does with 127.0.1.1. Other machines reach it by that name at some other address. */
bool host_port_hides_behind(const struct host_port *place, const struct net_address *address);

/* Reads what address_text gives. */
bool address_parse(const char *text, struct net_address *address);
/* Where others may reach a socket that listens on this wildcard: loopback, and then the addresses
 * of this machine's interfaces. */
void address_list_machine(const struct net_address *wildcard, struct addresses *found);

bool address_is_ipv4(const struct net_address *address);
bool address_is_loopback(const struct net_address *address);
/* Whether it is one of IPv6's link-local addresses. */
bool address_needs_scope(const struct net_address *address);
/* Loopback, or in a range that the Internet does not route. */
bool address_is_private(const struct net_address *address);
bool address_is_wildcard(const struct net_address *address);
bool address_has_ip_of(const struct net_address *address, const struct net_address *other);
void address_take_ip(struct net_address *address, const struct net_address *from);
struct address_text address_text(const struct net_address *address);
struct address_text address_ip_text(const struct net_address *address);

struct net_address address_of_socket(int fd);
struct net_address address_of_peer(int fd);
/* False if the entry has no address of that family. */
bool address_of_interface(const struct ifaddrs *interface, bool is_ipv4,
                          struct net_address *address);
/* These return a non-blocking TCP socket or a negative errno. The IPv6 wildcard takes IPv4 too. */
int address_listen(const struct net_address *address);
int address_connect(const struct net_address *address);

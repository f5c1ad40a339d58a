#include "daemon/transport/devices.h"

#include <arpa/inet.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/parse.h"

static bool has_address(const struct ifaddrs *interface, const struct net_address *own) {
    struct net_address address;
    if (!address_of_interface(interface, address_is_ipv4(own), &address))
        return false;
    /* Loopback answers to the whole of its network. */
    if (address_is_ipv4(own) && address_is_loopback(own))
        return interface->ifa_flags & IFF_LOOPBACK;
    return address_has_ip_of(&address, own);
}

static int add_interface(struct devices *devices, const struct net_address *own) {
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) < 0)
        return ERROR_SYSTEM(errno, "cannot list the network interfaces");
    const struct ifaddrs *interface = interfaces;
    while (interface && !has_address(interface, own))
        interface = interface->ifa_next;
    /* An alias such as eth0:1 is no device. */
    if (interface)
        text_append(&devices->names, "%.*s", (int)strcspn(interface->ifa_name, ":"),
                    interface->ifa_name);
    freeifaddrs(interfaces);
    if (devices->names.length || getenv("UCX_NET_DEVICES"))
        return 0;
    return ERROR(GRADBUS_EINVAL,
                 "no network interface has this node's address %s; name one in UCX_NET_DEVICES",
                 address_ip_text(own).chars);
}

static bool is_active(const char *state_path) {
    CLEANUP_FCLOSE FILE *file = fopen(state_path, "re");
    char state[32];
    return file && fgets(state, sizeof state, file) && strstr(state, ": ACTIVE");
}

/* `names` has commas between them. */
static bool is_named(const char *names, const char *name) {
    size_t length = strlen(name);
    for (const char *at = names; (at = strstr(at, name)); at++)
        if ((at == names || at[-1] == ',') && (!at[length] || at[length] == ','))
            return true;
    return false;
}

/* NULL if the user leaves the choice open. */
static const char *named_devices(void) {
    const char *names = environment_text("UCX_NET_DEVICES");
    return names && strcmp(names, "all") != 0 && *names != '^' ? names : NULL;
}

static bool is_allowed(const char *name) {
    const char *names = environment_text("UCX_NET_DEVICES");
    if (names && *names == '^')
        return !is_named(names + 1, name);
    return !named_devices() || is_named(names, name);
}

static void add_rdma_ports(struct devices *devices) {
    glob_t found;
    if (glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char device[64], port[8], name[80];
        if (sscanf(found.gl_pathv[i], "/sys/class/infiniband/%63[^/]/ports/%7[^/]", device, port) !=
            2)
            continue;
        snprintf(name, sizeof name, "%s:%s", device, port);
        if (is_active(found.gl_pathv[i]) && is_allowed(name)) {
            text_append(&devices->names, "%s%s", devices->names.length ? "," : "", name);
            devices->has_rdma = true;
        }
    }
    globfree(&found);
}

bool devices_allow_rdma(const struct devices *devices) {
    const char *transports = getenv("UCX_TLS");
    return devices->has_rdma && (!transports || strcmp(transports, "tcp") != 0);
}

enum wish { WISH_AUTO, WISH_TCP, WISH_UCX };

static int read_wish(void) {
    static const char *const names[] = {"auto", "tcp", "ucx"};
    const char *wish = environment_text("GRADBUS_TRANSPORT");
    return wish ? parse_choice("GRADBUS_TRANSPORT", wish, names, ARRAY_LENGTH(names)) : WISH_AUTO;
}

int devices_choose_ucx(bool is_trusted, enum ucx_use *use) {
    int wish = read_wish();
    if (wish < 0)
        return wish;
    if (wish == WISH_UCX && !is_trusted)
        return ERROR(GRADBUS_EINVAL, "GRADBUS_TRANSPORT=ucx needs --trusted-network, since UCX's "
                                     "data is not sealed");
    struct devices devices = {0};
    if (wish == WISH_AUTO && is_trusted)
        add_rdma_ports(&devices);
    *use = wish == WISH_UCX               ? UCX_ASKED_FOR
           : devices_allow_rdma(&devices) ? UCX_FOR_RDMA
                                          : UCX_UNUSED;
    return 0;
}

/* False if it has none of the family of `place`, or only one that needs a scope. */
static bool take_address(const struct ifaddrs *interface, struct net_address *place) {
    struct net_address address;
    if (!address_of_interface(interface, address_is_ipv4(place), &address) ||
        address_needs_scope(&address))
        return false;
    address_take_ip(place, &address);
    return true;
}

int devices_choose_address(const struct net_address *own, struct net_address *place) {
    const char *names = named_devices();
    *place = *own;
    if (!names)
        return 0;
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) < 0)
        return ERROR_SYSTEM(errno, "cannot list the network interfaces");
    bool is_found = false;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next)
        is_found |= is_named(names, each->ifa_name) && has_address(each, own);
    for (const struct ifaddrs *each = interfaces; each && !is_found; each = each->ifa_next)
        is_found = is_named(names, each->ifa_name) && take_address(each, place);
    freeifaddrs(interfaces);
    /* An RDMA port's name has a colon. */
    if (is_found || strchr(names, ':'))
        return 0;
    return ERROR(GRADBUS_EINVAL, "UCX_NET_DEVICES=%s names no interface with an IPv%d address",
                 names, address_is_ipv4(own) ? 4 : 6);
}

int devices_find(const struct net_address *own, struct devices *devices) {
    *devices =
        (struct devices){.is_ipv6 = !address_is_ipv4(own), .is_only_rdma = read_wish() != WISH_UCX};
    int status = devices->is_only_rdma ? 0 : add_interface(devices, own);
    if (status == 0)
        add_rdma_ports(devices);
    return status;
}

int devices_read_ports(struct port_range *range) {
    *range = (struct port_range){environment_text("UCX_TCP_PORT_RANGE")};
    int fields = range->text ? sscanf(range->text, "%u-%u", &range->first, &range->last) : 2;
    if (fields == 1)
        range->last = range->first;
    if (fields < 1 || range->first > range->last || range->last > UINT16_MAX)
        return ERROR(GRADBUS_EINVAL, "UCX_TCP_PORT_RANGE is \"%s\"; it must be like 7400-7499",
                     range->text);
    return 0;
}

int devices_check_ports(const struct net_address *own) {
    struct port_range range;
    int status = devices_read_ports(&range);
    if (status < 0 || !range.last)
        return status;
    CLEANUP_CLOSE int fd =
        socket(address_is_ipv4(own) ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return ERROR_SYSTEM(errno, "cannot make a socket");
    /* On every address, since UCX chooses which one. */
    for (unsigned port = range.first; port <= range.last; port++) {
        struct sockaddr_in6 any6 = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)};
        struct sockaddr_in any4 = {.sin_family = AF_INET, .sin_port = any6.sin6_port};
        int result = address_is_ipv4(own) ? bind(fd, (struct sockaddr *)&any4, sizeof any4)
                                          : bind(fd, (struct sockaddr *)&any6, sizeof any6);
        if (result == 0 || errno != EADDRINUSE)
            return 0;
    }
    return ERROR(GRADBUS_ELIMIT,
                 "no port is free in UCX_TCP_PORT_RANGE=%s; widen it, since a group that spans "
                 "nodes holds one for up to a minute after it ends",
                 range.text);
}

/* Two spellings count as one coordinator only if this machine can tell that they are. Doubt is
 * harmless: a daemon of the job's own then calls the coordinator by the job's spelling. */
#include "proto/lookup/coordinator.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "base/parse.h"
#include "base/text.h"
#include "proto/cluster_request.h"

enum { MOST_IPS = 16, IPV4_AT = 12 };

struct host {
    size_t count;
    struct in6_addr ips[MOST_IPS]; /* IPv4 is mapped into IPv6 */
    bool is_local;                 /* one of them is this machine's */
    bool is_whole_machine;         /* a coordinator there has all of this machine's addresses */
};

static bool read_ip(const struct sockaddr *name, struct in6_addr *ip) {
    *ip = (struct in6_addr){.s6_addr = {[10] = 0xff, [11] = 0xff}};
    if (name && name->sa_family == AF_INET)
        memcpy(ip->s6_addr + IPV4_AT, &((const struct sockaddr_in *)name)->sin_addr, 4);
    else if (name && name->sa_family == AF_INET6)
        *ip = ((const struct sockaddr_in6 *)name)->sin6_addr;
    else
        return false;
    return true;
}

static bool has_ip(const struct host *host, const struct in6_addr *ip) {
    for (size_t index = 0; index < host->count; index++)
        if (IN6_ARE_ADDR_EQUAL(&host->ips[index], ip))
            return true;
    return false;
}

static bool has_an_interface(const struct host *host) {
    struct ifaddrs *all;
    struct in6_addr ip;
    bool is_found = false;
    if (getifaddrs(&all) < 0)
        return false;
    for (const struct ifaddrs *next = all; next; next = next->ifa_next)
        is_found |= read_ip(next->ifa_addr, &ip) && has_ip(host, &ip);
    freeifaddrs(all);
    return is_found;
}

/* A daemon listens everywhere for a machine's name that resolves to loopback, as on Debian. */
static bool is_machine_name(const char *name) {
    struct in_addr number;
    return !strchr(name, ':') && !inet_aton(name, &number) && !strcasestr(name, "localhost") &&
           !strcasestr(name, "loopback");
}

static struct host resolve(const char *name) {
    struct host host = {0};
    struct addrinfo *all;
    if (getaddrinfo(name, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all) != 0)
        return host;
    for (const struct addrinfo *next = all; next && host.count < MOST_IPS; next = next->ai_next) {
        struct in6_addr *ip = &host.ips[host.count];
        if (!read_ip(next->ai_addr, ip))
            continue;
        host.count++;
        bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(ip);
        bool is_wildcard = is_ipv4 ? !ip->s6_addr32[3] : IN6_IS_ADDR_UNSPECIFIED(ip);
        bool is_loopback =
            is_ipv4 ? ip->s6_addr[IPV4_AT] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(ip);
        host.is_local |= is_wildcard || is_loopback;
        host.is_whole_machine |= is_wildcard || (is_loopback && is_machine_name(name));
    }
    freeaddrinfo(all);
    host.is_local = host.is_local || has_an_interface(&host);
    return host;
}

static bool is_its_host(const char *name, const struct daemon_info *info) {
    if (strcasecmp(name, info->coordinator_host) == 0)
        return true;
    struct host asked = resolve(name);
    struct host its = resolve(info->coordinator_host);
    for (size_t index = 0; index < asked.count; index++)
        if (has_ip(&its, &asked.ips[index]))
            return true;
    return asked.is_local && its.is_local &&
           (asked.is_whole_machine || its.is_whole_machine || info->listens_everywhere);
}

static bool is_its_coordinator(const char *asked, const struct daemon_info *info) {
    if (cluster_request_is_for_etcd(asked) || cluster_request_is_for_etcd(info->coordinator_host))
        return cluster_requests_share_etcd(asked, info->coordinator_host);
    const char *colon = strrchr(asked, ':');
    int64_t port;
    if (!colon || parse_integer("", colon + 1, 1, UINT16_MAX, &port) < 0 ||
        port != info->coordinator_port)
        return false;
    bool has_brackets = *asked == '[' && colon[-1] == ']';
    char name[COORDINATOR_HOST_BYTES];
    snprintf(name, sizeof name, "%.*s", (int)(colon - asked) - 2 * has_brackets,
             asked + has_brackets);
    return is_its_host(name, info);
}

int coordinator_check(const char *asked, const char *address, const struct daemon_info *info) {
    const char *host = info->coordinator_host;
    if (!*asked || (*host && is_its_coordinator(asked, info)))
        return 0;
    struct text its = {0};
    if (cluster_request_is_for_etcd(host))
        text_append(&its, "the cluster %s", host);
    else if (*host)
        text_append(&its, strchr(host, ':') ? "that of [%s]:%u" : "that of %s:%u", host,
                    info->coordinator_port);
    return ERROR(GRADBUS_EINVAL, "the job asks for the cluster %s%s, but the daemon at %s is in %s",
                 cluster_request_is_for_etcd(asked) ? "" : "of the coordinator ", asked, address,
                 *host ? its.chars : "no cluster");
}

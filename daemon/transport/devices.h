/* The network devices that carry a node's data, unless the user names them. */
#pragma once

#include <stdbool.h>

#include "base/text.h"
#include "daemon/net/address.h"

struct devices {
    struct text names; /* as for UCX_NET_DEVICES */
    bool is_ipv6;
    bool has_rdma, is_only_rdma;
};

enum ucx_use { UCX_UNUSED, UCX_FOR_RDMA, UCX_ASKED_FOR };

/* UCX checks no key, and a stray connection to its TCP port can crash the process. So unless
 * GRADBUS_TRANSPORT says otherwise, it serves only RDMA, and never an untrusted network. */
int devices_choose_ucx(bool is_trusted, enum ucx_use *use);
/* Where TCP data is to arrive: at `own`, unless UCX_NET_DEVICES names only other interfaces. */
int devices_choose_address(const struct net_address *own, struct net_address *place);

/* For UCX: every active RDMA port and, if UCX was asked for, the interface that has `own`. */
int devices_find(const struct net_address *own, struct devices *devices);

/* Whether UCX's settings leave it an RDMA device. */
bool devices_allow_rdma(const struct devices *devices);

struct port_range {
    const char *text;
    unsigned first, last; /* both 0 for any port */
};

/* From UCX_TCP_PORT_RANGE. */
int devices_read_ports(struct port_range *range);
/* Fails if UCX_TCP_PORT_RANGE has no free port, for which UCX would search without end. */
int devices_check_ports(const struct net_address *own);

/* A daemon as other daemons know it. These structs travel as they are, in little-endian order. */
#pragma once

#include "daemon/net/address.h"

/* The version covers every message between daemons, and the way that they cut an operation. */
enum { CLUSTER_VERSION = 6 };

struct node {
    uint64_t id; /* random, and new for each run of a daemon */
    char name[NODE_NAME_BYTES];
    struct net_address address; /* where it listens */
};

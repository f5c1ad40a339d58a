/* Makes a transport's TCP connections, and keeps strangers from them. README.md here has the
 * handshake. */
#pragma once

#include "base/list.h"
#include "daemon/net/address.h"
#include "daemon/transport/cipher.h"

enum { CONNECTOR_MOST_STRANGERS = 8 };

/* What another node needs to call this one. It travels as it is. */
struct connector_address {
    struct net_address place;
    uint8_t salt[32]; /* new for each transport */
    uint32_t cipher;  /* the fastest, or CIPHER_NONE on a trusted network */
    uint32_t stripes;
};

struct connection {
    uint32_t node, stripe;
    int fd; /* or the status of the thread's last error, if a call has failed */
    enum cipher_kind cipher;
    struct key out, in;
};

struct connector {
    /* Takes the socket over, unless it returns false. */
    bool (*connected)(struct connector *connector, const struct connection *connection);
    struct key key;
    uint32_t own_node;
    struct connector_address address;
    int poller; /* is readable when connector_progress has work */
    int listener;
    int shortage; /* the errno that has left callers waiting, or 0 */
    struct list calls, strangers;
    uint32_t stranger_count;
};

/* Set the members up to `address`, except for its port and salt. It needs connector_deinit even
 * after a failure. */
int connector_init(struct connector *connector);
void connector_deinit(struct connector *connector);

/* `connected` gets the outcome, perhaps before this returns. */
void connector_call(struct connector *connector, uint32_t node, uint32_t stripe,
                    const struct connector_address *address);
/* Also tries again after a shortage. */
void connector_progress(struct connector *connector);

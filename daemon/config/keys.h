/* The daemon's settings. Each is a flag, and a key of the same name in the configuration file. */
#pragma once

#include "base/text.h"
#include "daemon/config/options.h"

enum key_id {
    KEY_SOCKET,
    KEY_SOCKET_MODE,
    KEY_MEMORY_LIMIT,
    KEY_METRICS,
    KEY_BACKING,
    KEY_ENGINES,
    KEY_LOOP,
    KEY_GPU_SHARING,
    KEY_GPU_STAGING,
    KEY_NODE,
    KEY_LISTEN,
    KEY_COORDINATOR,
    KEY_ETCD,
    KEY_CLUSTER_NAME,
    KEY_ETCD_CA_FILE,
    KEY_ETCD_CERT_FILE,
    KEY_ETCD_KEY_FILE,
    KEY_KEY_FILE,
    KEY_TRUSTED_NETWORK,
    KEY_NETWORK_THREADS,
    KEY_HEARTBEAT_LIMIT,
    KEY_COUNT
};

extern const char *const key_names[KEY_COUNT];

static inline const char *key_section(enum key_id key) {
    return key < KEY_NODE ? "daemon" : "cluster";
}

static inline bool key_is_path(enum key_id key, const char *value) {
    return (key >= KEY_ETCD_CA_FILE && key <= KEY_KEY_FILE) || (key == KEY_SOCKET && *value != '@');
}

void keys_set_defaults(struct options *options);
/* `what` names the flag or key in an error. */
int key_set(struct options *options, enum key_id key, const char *what, const char *value);
/* Empty for one that has no value. The result lies in the options or in `room`, which is empty. */
const char *key_show(const struct options *options, enum key_id key, struct text *room);

/* gradbusd's settings: its defaults, then its configuration file, then its command line. A launched
 * daemon is told of its cluster by the environment. */
#pragma once

#include "base/clock.h"
#include "daemon/config/cluster_key.h"
#include "daemon/config/etcd_urls.h"
#include "daemon/config/quotas.h"
#include "daemon/event/loop.h"
#include "daemon/net/address.h"
#include "proto/endpoint.h"

/* A launched daemon inherits its listening socket, and serves its own user alone. */
enum launcher { LAUNCHER_NONE, LAUNCHER_LIBRARY, LAUNCHER_RUN };

enum { MAX_ENGINES = 256, MAX_NETWORK_THREADS = 4 };

#define LEAST_HEARTBEAT_LIMIT_NS (100 * NS_PER_MS)

struct etcd_options {
    char urls[ETCD_URLS_BYTES]; /* empty with a fixed coordinator */
    char cluster_name[NODE_NAME_BYTES];
    char ca_file[PATH_MAX], cert_file[PATH_MAX], key_file[PATH_MAX];
};

struct cluster_options {
    char node[NODE_NAME_BYTES];
    struct host_port listen, coordinator;
    char key_file[PATH_MAX];
    struct key key;
    struct etcd_options etcd;
    uint32_t network_threads;
    bool is_trusted;         /* data between nodes is not sealed */
    bool claims_coordinator; /* it listens at the coordinator's address if it can */
    bool takes_any_name;     /* the coordinator may alter its name to make it unique */
};

struct options {
    char socket[ADDRESS_BYTES];
    uint32_t socket_mode;
    enum launcher launcher;
    enum loop_kind loop;
    gradbus_backing backing;
    uint32_t engines;
    uint64_t memory_limit_bytes;
    struct quotas quotas;
    struct host_port metrics;
    uint64_t gpu_staging_bytes;
    uint64_t heartbeat_limit_ns;
    struct cluster_options cluster;
    /* A launched daemon has nobody but its clients to tell that its settings are bad. */
    struct bad_setting {
        int status;
        struct error_copy error;
    } bad_setting;
    bool shares_by_ipc;
    char config[PATH_MAX]; /* the file that was read, if any */
};

struct command_line {
    enum { ACTION_SERVE, ACTION_CHECK, ACTION_NONE /* it has been answered */ } action;
    const char *config;
    enum launcher launcher;
    bool names_socket;
    int argc;
    char **argv;
};

static inline bool cluster_options_are_set(const struct cluster_options *options) {
    return *options->listen.host || *options->coordinator.host || *options->etcd.urls;
}

/* Checks the settings against each other. `dashes` goes before their names. */
int settings_check(const struct cluster_options *options, const char *dashes);
/* Fails for wrong usage. */
int command_line_parse(struct command_line *line, int argc, char **argv);
/* May be called again, for a reload. It takes the cluster's key out of the environment. The options
 * need options_deinit even after a failure. */
int options_load(struct options *options, const struct command_line *line);
void options_deinit(struct options *options);

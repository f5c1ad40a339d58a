#include "daemon/config/keys.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/parse.h"
#include "base/resources.h"
#include "daemon/config/spelling.h"

enum { DEFAULT_MOST_ENGINES = 16, CPUS_PER_NETWORK_THREAD = 4 };

#define MOST_HEARTBEAT_LIMIT_NS (24 * 3600 * NS_PER_S)
/* Any more would be a valid limit in milliseconds too. */
#define MOST_BARE_HEARTBEAT_LIMIT_S (LEAST_HEARTBEAT_LIMIT_NS / NS_PER_MS - 1)

const char *const key_names[KEY_COUNT] = {
    "socket",          "socket-mode",   "memory-limit", "metrics",         "backing",
    "engines",         "loop",          "gpu-sharing",  "gpu-staging",     "node",
    "listen",          "coordinator",   "etcd",         "cluster-name",    "etcd-ca-file",
    "etcd-cert-file",  "etcd-key-file", "key-file",     "trusted-network", "network-threads",
    "heartbeat-limit",
};

static const char *const backings[] = {"memfd", "posix"};
static const char *const loops[] = {"auto", "io_uring", "epoll"};
static const char *const sharings[] = {"auto", "ipc"};

void keys_set_defaults(struct options *options) {
    bool is_root = geteuid() == 0;
    uint32_t cpus = resources_usable_cpus();
    *options = (struct options){
        .socket_mode = is_root ? 0666 : 0600,
        .backing = GRADBUS_BACKING_MEMFD,
        .engines = MIN(cpus, DEFAULT_MOST_ENGINES),
        .memory_limit_bytes = resources_memory_limit() / 4 * 3,
        .gpu_staging_bytes = 64 * MIB,
        .heartbeat_limit_ns = 5 * NS_PER_S,
        .cluster.network_threads = MIN(MAX(cpus / CPUS_PER_NETWORK_THREAD, 1), MAX_NETWORK_THREADS),
    };
    if (is_root || !endpoint_of_user_service(options->socket))
        text_copy(options->socket, SYSTEM_SOCKET, ADDRESS_BYTES);
}

static int parse_path(const char *what, const char *text, char *path, size_t capacity) {
    if (!*text || strlen(text) >= capacity)
        return ERROR(GRADBUS_EINVAL, "%s takes 1 to %zu bytes", what, capacity - 1);
    text_copy(path, text, capacity);
    return 0;
}

static int parse_mode(const char *what, const char *text, uint32_t *mode) {
    char *end;
    unsigned long value = strtoul(text, &end, 8);
    if (end == text || *end || value > 0777)
        return ERROR(GRADBUS_EINVAL, "%s is \"%s\"; it must be a mode such as 660", what, text);
    *mode = (uint32_t)value;
    return 0;
}

static int parse_staging(const char *what, const char *text, uint64_t *bytes) {
    int status = parse_size(what, text, bytes);
    if (status == 0 && (*bytes < 64 * KIB || *bytes > 4 * GIB))
        return ERROR(GRADBUS_EINVAL, "%s must be from 64K to 4G", what);
    *bytes = round_up(*bytes, 4 * KIB);
    return status;
}

static int parse_node(const char *what, const char *text, char node[static NODE_NAME_BYTES]) {
    size_t length = 0;
    while (text[length] > ' ' && text[length] <= '~')
        length++;
    if (!length || text[length] || length >= NODE_NAME_BYTES)
        return ERROR(GRADBUS_EINVAL,
                     "%s is \"%s\"; it must be 1 to %d ASCII characters without spaces", what, text,
                     NODE_NAME_BYTES - 1);
    text_copy(node, text, NODE_NAME_BYTES);
    return 0;
}

/* It becomes a part of etcd's keys. */
static int parse_cluster_name(const char *what, const char *text,
                              char name[static NODE_NAME_BYTES]) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || (text[length] && strchr("-_.", text[length])))
        length++;
    if (!length || text[length] || length >= NODE_NAME_BYTES)
        return ERROR(GRADBUS_EINVAL,
                     "%s is \"%s\"; it must be 1 to %d letters, digits, '-', '_' or '.'", what,
                     text, NODE_NAME_BYTES - 1);
    text_copy(name, text, NODE_NAME_BYTES);
    return 0;
}

static int parse_heartbeat_limit(const char *what, const char *text, uint64_t *limit_ns) {
    int status = parse_duration(what, text, MOST_BARE_HEARTBEAT_LIMIT_S, limit_ns);
    if (status == 0 &&
        (*limit_ns < LEAST_HEARTBEAT_LIMIT_NS || *limit_ns > MOST_HEARTBEAT_LIMIT_NS))
        return ERROR(GRADBUS_EINVAL, "%s must be from 100ms to 24h", what);
    return status;
}

static int choose(const char *what, const char *text, const char *const *names, int count) {
    int index = parse_choice(what, text, names, count);
    if (index >= 0)
        return index;
    return ERROR(index, "%s; the nearest is %s", error_text(),
                 names[spelling_nearest(text, names, (size_t)count)]);
}

int key_set(struct options *options, enum key_id key, const char *what, const char *value) {
    struct cluster_options *cluster = &options->cluster;
    int64_t number = 0;
    int result = 0, is_on = 0;
    switch (key) {
    case KEY_SOCKET:
        return parse_path(what, value, options->socket, sizeof options->socket);
    case KEY_SOCKET_MODE:
        return parse_mode(what, value, &options->socket_mode);
    case KEY_MEMORY_LIMIT:
        if (parse_check_memory_unit(what, value) < 0)
            return GRADBUS_EINVAL;
        result = parse_share(what, value, resources_memory_limit(), &options->memory_limit_bytes);
        if (result == 0 && !options->memory_limit_bytes)
            return ERROR(GRADBUS_EINVAL, "%s must be more than 0", what);
        break;
    case KEY_METRICS:
        options->metrics = (struct host_port){0};
        return strcasecmp(value, "off") == 0 ? 0
                                             : host_port_parse(what, value, 0, &options->metrics);
    case KEY_BACKING:
        result = choose(what, value, backings, ARRAY_LENGTH(backings));
        options->backing = result == 1 ? GRADBUS_BACKING_POSIX : GRADBUS_BACKING_MEMFD;
        break;
    case KEY_ENGINES:
        result = parse_integer(what, value, 1, MAX_ENGINES, &number);
        options->engines = (uint32_t)number;
        break;
    case KEY_LOOP:
        result = choose(what, value, loops, ARRAY_LENGTH(loops));
        options->loop = (enum loop_kind)MAX(result, 0);
        break;
    case KEY_GPU_SHARING:
        result = choose(what, value, sharings, ARRAY_LENGTH(sharings));
        options->shares_by_ipc = result == 1;
        break;
    case KEY_GPU_STAGING:
        return parse_staging(what, value, &options->gpu_staging_bytes);
    case KEY_NODE:
        return parse_node(what, value, cluster->node);
    case KEY_LISTEN:
        return host_port_parse(what, value, 0, &cluster->listen);
    case KEY_COORDINATOR:
        return host_port_parse(what, value, 1, &cluster->coordinator);
    case KEY_ETCD:
        return etcd_urls_parse(what, value, cluster->etcd.urls);
    case KEY_CLUSTER_NAME:
        return parse_cluster_name(what, value, cluster->etcd.cluster_name);
    case KEY_ETCD_CA_FILE:
        return parse_path(what, value, cluster->etcd.ca_file, PATH_MAX);
    case KEY_ETCD_CERT_FILE:
        return parse_path(what, value, cluster->etcd.cert_file, PATH_MAX);
    case KEY_ETCD_KEY_FILE:
        return parse_path(what, value, cluster->etcd.key_file, PATH_MAX);
    case KEY_KEY_FILE:
        return parse_path(what, value, cluster->key_file, sizeof cluster->key_file);
    case KEY_TRUSTED_NETWORK:
        result = parse_switch(what, value, &is_on);
        cluster->is_trusted = is_on;
        break;
    case KEY_NETWORK_THREADS:
        result = parse_integer(what, value, 1, MAX_NETWORK_THREADS, &number);
        cluster->network_threads = (uint32_t)number;
        break;
    default:
        return parse_heartbeat_limit(what, value, &options->heartbeat_limit_ns);
    }
    return MIN(result, 0);
}

static const char *show_place(const struct host_port *place, struct text *room) {
    if (*place->host)
        text_append(room, "%s", host_port_text(place).chars);
    return room->chars;
}

const char *key_show(const struct options *options, enum key_id key, struct text *room) {
    switch (key) {
    case KEY_SOCKET:
        return options->socket;
    case KEY_SOCKET_MODE:
        text_append(room, "%03o", options->socket_mode);
        break;
    case KEY_MEMORY_LIMIT:
        text_append(room, "%s", text_of_size(options->memory_limit_bytes).chars);
        break;
    case KEY_METRICS:
        return show_place(&options->metrics, room);
    case KEY_BACKING:
        return backings[options->backing == GRADBUS_BACKING_POSIX];
    case KEY_ENGINES:
        text_append(room, "%u", options->engines);
        break;
    case KEY_LOOP:
        return loops[options->loop];
    case KEY_GPU_SHARING:
        return sharings[options->shares_by_ipc];
    case KEY_GPU_STAGING:
        text_append(room, "%s", text_of_size(options->gpu_staging_bytes).chars);
        break;
    case KEY_NODE:
        return options->cluster.node;
    case KEY_LISTEN:
        return show_place(&options->cluster.listen, room);
    case KEY_COORDINATOR:
        return show_place(&options->cluster.coordinator, room);
    case KEY_ETCD:
        return options->cluster.etcd.urls;
    case KEY_CLUSTER_NAME:
        return options->cluster.etcd.cluster_name;
    case KEY_ETCD_CA_FILE:
        return options->cluster.etcd.ca_file;
    case KEY_ETCD_CERT_FILE:
        return options->cluster.etcd.cert_file;
    case KEY_ETCD_KEY_FILE:
        return options->cluster.etcd.key_file;
    case KEY_KEY_FILE:
        return options->cluster.key_file;
    case KEY_TRUSTED_NETWORK:
        return options->cluster.is_trusted ? "yes" : "no";
    case KEY_NETWORK_THREADS:
        text_append(room, "%u", options->cluster.network_threads);
        break;
    default:
        text_append(room, "%gs", ns_to_seconds(options->heartbeat_limit_ns));
    }
    return room->chars;
}

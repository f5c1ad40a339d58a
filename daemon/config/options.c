#include "daemon/config/options.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/version.h"
#include "daemon/config/file.h"
#include "daemon/config/keys.h"
#include "proto/cluster_request.h"
#include "proto/records.h"

#define CONFIG_FILE "gradbus.conf"
#define CONFIG_NAME "gradbus/" CONFIG_FILE
#define WHERE_KEYS_COME_FROM                                                                      \
    "copy the key that the cluster's other nodes have, or for a new cluster run 'gradbus keygen " \
    "FILE'"

static const char usage[] =
    "Usage: gradbusd [OPTION]...\n"
    "Own the training processes' buffers on this node, and reduce them.\n"
    "\n"
    "  --config FILE        the configuration; these options override it (default, without\n"
    "                       --socket: ~/.config/" CONFIG_NAME ", for root under /etc)\n"
    "  --check-config       check it, print the settings that result, and exit\n"
    "  --socket PATH        where to listen; @NAME is an abstract socket (default:\n"
    "                       $XDG_RUNTIME_DIR/gradbus/gradbus.sock, for root " SYSTEM_SOCKET ")\n"
    "  --socket-mode OCTAL  who may connect (default: 600, for root 666)\n"
    "  --memory-limit SIZE  the most shared memory to hand out (default: 75% of the\n"
    "                       machine's memory or of the cgroup's limit)\n"
    "  --metrics ADDR:PORT  serve /metrics there (default: off)\n"
    "  --backing KIND       memfd (default) or posix\n"
    "  --engines COUNT      threads that reduce (default: one for each CPU, at most 16)\n"
    "  --loop KIND          auto (default), io_uring or epoll\n"
    "  --gpu-sharing KIND   auto (default: descriptors where the GPU has them) or ipc\n"
    "  --gpu-staging SIZE   GPU memory for each rank and channel that is given ordinary\n"
    "                       device pointers (default: 64M)\n"
    "  --help, --version\n"
    "\n"
    "In a cluster (it joins none without --listen, --coordinator or --etcd):\n"
    "  --coordinator ADDR:PORT  the coordinator's address (default: this daemon's own)\n"
    "  --listen ADDR:PORT       where other nodes reach this one (default: a free port on\n"
    "                           the address that reaches the coordinator)\n"
    "  --key-file FILE          the cluster's key, from 'gradbus keygen'\n"
    "  --node NAME              this node's name (default: the host name)\n"
    "  --trusted-network        send data unsealed, and allow RDMA; all nodes must agree\n"
    "  --network-threads COUNT  the most that carry one group's data (default: one for\n"
    "                           every 4 CPUs, at most 4)\n"
    "  --heartbeat-limit TIME   how long a node may be silent (default: 5s)\n"
    "\n"
    "To elect the coordinator, so that any node may be lost:\n"
    "  --etcd URL[,URL...]      etcd's members, such as http://head:2379\n"
    "  --cluster-name NAME      tells clusters on one etcd apart (default: " DEFAULT_CLUSTER_NAME
    ")\n"
    "  --etcd-ca-file FILE      the authority of etcd's certificate (default: the system's)\n"
    "  --etcd-cert-file FILE    this daemon's certificate, if etcd asks for one\n"
    "  --etcd-key-file FILE     that certificate's key (default: in the same file)\n";

enum { FLAG_OF_FIRST_KEY = 256 };

static int next_flag(const struct command_line *line) {
    struct option flags[KEY_COUNT + 6] = {
        [KEY_COUNT] = {"config", required_argument, NULL, 'c'},
        {"check-config", no_argument, NULL, 't'},
        {"launched-by", required_argument, NULL, 'L'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
    };
    for (int key = 0; key < KEY_COUNT; key++)
        flags[key] =
            (struct option){key_names[key], required_argument, NULL, FLAG_OF_FIRST_KEY + key};
    flags[KEY_TRUSTED_NETWORK].has_arg = optional_argument;
    return getopt_long(line->argc, line->argv, ":h", flags, NULL);
}

static int set_by_flag(struct options *options, int flag) {
    enum key_id key = (enum key_id)(flag - FLAG_OF_FIRST_KEY);
    struct text what = {0};
    text_append(&what, "--%s", key_names[key]);
    if (key_is_path(key, optarg) && parse_check_path(what.chars, optarg) < 0)
        return GRADBUS_EINVAL;
    return key_set(options, key, what.chars, optarg ? optarg : "yes");
}

static int take_flag(struct command_line *line, struct options *options, int flag) {
    static const char *const launchers[] = {"library", "run"};
    int result = 0;
    if (flag >= FLAG_OF_FIRST_KEY)
        return set_by_flag(options, flag);
    if (flag == '?' || flag == ':')
        return parse_refuse_flag(flag, line->argv);
    if (flag == 'c') {
        line->config = optarg;
        result = parse_check_path("--config", optarg);
    } else if (flag == 't') {
        line->action = ACTION_CHECK;
    } else if (flag == 'L') {
        result = parse_choice("--launched-by", optarg, launchers, ARRAY_LENGTH(launchers));
        line->launcher = result == 1 ? LAUNCHER_RUN : LAUNCHER_LIBRARY;
    } else {
        fputs(flag == 'V' ? "gradbusd " VERSION_TEXT "\n" : usage, stdout);
        line->action = ACTION_NONE;
    }
    return MIN(result, 0);
}

static void name_default_config(char path[static PATH_MAX]) {
    const char *of_unit = environment_text("CONFIGURATION_DIRECTORY");
    const char *of_user = environment_text("XDG_CONFIG_HOME");
    const char *home = environment_text("HOME");
    if (of_unit)
        snprintf(path, PATH_MAX, "%s/" CONFIG_FILE, of_unit);
    else if (geteuid() == 0 || (!of_user && !home))
        snprintf(path, PATH_MAX, "/etc/" CONFIG_NAME);
    else
        snprintf(path, PATH_MAX, "%s%s/" CONFIG_NAME, of_user ? of_user : home,
                 of_user ? "" : "/.config");
}

/* The default file is for the daemon at the default socket. It need not exist. */
static void find_config(const struct command_line *line, char path[static PATH_MAX]) {
    *path = '\0';
    if (line->config)
        text_copy(path, line->config, PATH_MAX);
    if (line->config || line->launcher || line->names_socket)
        return;
    name_default_config(path);
    if (access(path, F_OK) < 0 && errno == ENOENT)
        *path = '\0';
}

static int check_etcd_settings(const struct cluster_options *options, const char *dashes) {
    const struct etcd_options *etcd = &options->etcd;
    bool has_tls_file = *etcd->ca_file || *etcd->cert_file || *etcd->key_file;
    if (*etcd->urls && *options->coordinator.host)
        return ERROR(GRADBUS_EINVAL, "set %scoordinator or %setcd, but not both", dashes, dashes);
    if (!*etcd->urls && (has_tls_file || *etcd->cluster_name))
        return ERROR(GRADBUS_EINVAL, "%scluster-name and the files for etcd need %setcd", dashes,
                     dashes);
    if (has_tls_file && strstr(etcd->urls, "http://"))
        return ERROR(GRADBUS_EINVAL, "the files for etcd are for TLS, so its URLs need https://");
    if (*etcd->key_file && !*etcd->cert_file)
        return ERROR(GRADBUS_EINVAL, "%setcd-key-file needs %setcd-cert-file", dashes, dashes);
    return 0;
}

int settings_check(const struct cluster_options *options, const char *dashes) {
    if (check_etcd_settings(options, dashes) < 0)
        return GRADBUS_EINVAL;
    if (*options->etcd.urls && !*options->key_file)
        return ERROR(GRADBUS_EINVAL, "%setcd needs %skey-file; " WHERE_KEYS_COME_FROM, dashes,
                     dashes);
    if (cluster_options_are_set(options) && !*options->key_file)
        return ERROR(GRADBUS_EINVAL,
                     "%slisten and %scoordinator need %skey-file; " WHERE_KEYS_COME_FROM, dashes,
                     dashes, dashes);
    if (!cluster_options_are_set(options) && *options->key_file)
        return ERROR(GRADBUS_EINVAL, "%skey-file needs %slisten or %scoordinator, or %setcd",
                     dashes, dashes, dashes, dashes);
    return 0;
}

int command_line_parse(struct command_line *line, int argc, char **argv) {
    *line = (struct command_line){.argc = argc, .argv = argv};
    struct options options = {0};
    for (int flag; line->action != ACTION_NONE && (flag = next_flag(line)) >= 0;) {
        int status = take_flag(line, &options, flag);
        if (status < 0)
            return status;
    }
    if (line->action == ACTION_NONE)
        return 0;
    if (line->action == ACTION_CHECK && !line->config && optind < argc)
        line->config = argv[optind++];
    if (optind < argc)
        return ERROR(GRADBUS_EINVAL, "unexpected argument \"%s\"", argv[optind]);
    if (line->config && !*line->config)
        return ERROR(GRADBUS_EINVAL, "--config needs a file");
    line->names_socket = *options.socket != '\0';
    find_config(line, options.config);
    return *options.config ? 0 : settings_check(&options.cluster, "--");
}

static int check_path_variable(const char *name) {
    const char *path = environment_text(name);
    return path ? parse_check_path(name, path) : 0;
}

static int read_key_from_environment(struct key *key) {
    const char *path = environment_text("GRADBUS_KEY_FILE");
    const char *text = environment_text("GRADBUS_KEY");
    if (path && text)
        return ERROR(GRADBUS_EINVAL, "set GRADBUS_KEY_FILE or GRADBUS_KEY, but not both");
    if (!path && !text)
        return ERROR(GRADBUS_EINVAL,
                     "%s needs GRADBUS_KEY_FILE or GRADBUS_KEY; " WHERE_KEYS_COME_FROM,
                     environment_text("GRADBUS_ETCD") ? "GRADBUS_ETCD" : "GRADBUS_COORDINATOR");
    if (check_path_variable("GRADBUS_KEY_FILE") < 0)
        return GRADBUS_EINVAL;
    return path ? key_read(path, key) : key_parse("GRADBUS_KEY", text, key);
}

static int set_by_variable(struct options *options, enum key_id key, const char *name) {
    const char *value = environment_text(name);
    if (value && key_is_path(key, value) && parse_check_path(name, value) < 0)
        return GRADBUS_EINVAL;
    return value ? key_set(options, key, name, value) : 0;
}

static int read_etcd_from_environment(struct options *options) {
    if (set_by_variable(options, KEY_ETCD, "GRADBUS_ETCD") < 0 ||
        set_by_variable(options, KEY_CLUSTER_NAME, "GRADBUS_CLUSTER_NAME") < 0 ||
        set_by_variable(options, KEY_ETCD_CA_FILE, "GRADBUS_ETCD_CA_FILE") < 0 ||
        set_by_variable(options, KEY_ETCD_CERT_FILE, "GRADBUS_ETCD_CERT_FILE") < 0 ||
        set_by_variable(options, KEY_ETCD_KEY_FILE, "GRADBUS_ETCD_KEY_FILE") < 0)
        return GRADBUS_EINVAL;
    return check_etcd_settings(&options->cluster, "");
}

static int read_cluster_from_environment(struct options *options) {
    options->cluster.claims_coordinator = !environment_text("GRADBUS_LISTEN");
    options->cluster.takes_any_name = !environment_text("GRADBUS_NODE");
    if (set_by_variable(options, KEY_COORDINATOR, "GRADBUS_COORDINATOR") < 0 ||
        set_by_variable(options, KEY_LISTEN, "GRADBUS_LISTEN") < 0 ||
        set_by_variable(options, KEY_NODE, "GRADBUS_NODE") < 0 ||
        set_by_variable(options, KEY_HEARTBEAT_LIMIT, "GRADBUS_HEARTBEAT_LIMIT") < 0 ||
        (environment_text("GRADBUS_ETCD") && read_etcd_from_environment(options) < 0))
        return GRADBUS_EINVAL;
    return read_key_from_environment(&options->cluster.key);
}

/* Workers inherit the environment, and /proc shows the original bytes even of an unset variable. */
static void forget_key_text(void) {
    char *text = getenv("GRADBUS_KEY");
    if (text)
        explicit_bzero(text, strlen(text));
    unsetenv("GRADBUS_KEY");
}

/* It is read at each new connection, when a launched daemon has left its working directory. Links
 * are not followed, since a renewed certificate may lie at a link's new target. */
static int settle_tls_file(enum key_id key, char path[static PATH_MAX]) {
    char whole[2 * PATH_MAX];
    if (*path && *path != '/' && getcwd(whole, PATH_MAX)) {
        snprintf(whole + strlen(whole), PATH_MAX, "/%s", path);
        text_copy(path, whole, PATH_MAX);
    }
    if (*path && access(path, R_OK) < 0)
        return ERROR(GRADBUS_EINVAL, "cannot read the %s %s: %s", key_names[key], path,
                     strerror(errno));
    return 0;
}

static int complete_etcd(struct etcd_options *etcd) {
    if (!*etcd->cluster_name)
        text_copy(etcd->cluster_name, DEFAULT_CLUSTER_NAME, NODE_NAME_BYTES);
    if (settle_tls_file(KEY_ETCD_CA_FILE, etcd->ca_file) < 0 ||
        settle_tls_file(KEY_ETCD_CERT_FILE, etcd->cert_file) < 0)
        return GRADBUS_EINVAL;
    return settle_tls_file(KEY_ETCD_KEY_FILE, etcd->key_file);
}

static int complete_cluster(struct options *options) {
    struct cluster_options *cluster = &options->cluster;
    char host[HOST_BYTES] = "";
    gethostname(host, sizeof host - 1);
    if (!*cluster->node)
        text_copy(cluster->node, *host ? host : "unnamed", NODE_NAME_BYTES);
    int status = 0;
    if (*cluster->key_file)
        status = key_read(cluster->key_file, &cluster->key);
    else if (options->launcher && cluster_request_is_in_environment())
        status = read_cluster_from_environment(options);
    forget_key_text();
    return status == 0 && *cluster->etcd.urls ? complete_etcd(&cluster->etcd) : status;
}

int options_load(struct options *options, const struct command_line *line) {
    keys_set_defaults(options);
    options->launcher = line->launcher;
    find_config(line, options->config);
    int status = set_by_variable(options, KEY_TRUSTED_NETWORK, "GRADBUS_TRUSTED_NETWORK");
    if (status == 0 && *options->config)
        status = config_read(options, options->config);
    optind = 0;
    for (int flag; status == 0 && (flag = next_flag(line)) >= 0;)
        status = flag >= FLAG_OF_FIRST_KEY ? set_by_flag(options, flag) : 0;
    if (status == 0 && settings_check(&options->cluster, "") < 0)
        return ERROR(GRADBUS_EINVAL, "%s: %s", options->config, error_text());
    if (status == 0)
        status = complete_cluster(options);
    if (status < 0 || !line->launcher)
        return status;
    /* The files that a launched daemon writes. */
    status = check_path_variable("GRADBUS_LOG");
    return status < 0 ? status : check_path_variable(RECORDS_VARIABLE);
}

void options_deinit(struct options *options) {
    quotas_deinit(&options->quotas);
}

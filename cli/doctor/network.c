/* Checks of what a job on several nodes needs. */
#include <dlfcn.h>
#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/libraries.h"
#include "base/parse.h"
#include "base/text.h"
#include "cli/doctor/checks.h"
#include "daemon/config/etcd_urls.h"
#include "daemon/net/address.h"
#include "proto/cluster_request.h"

enum { CONNECT_MS = 3000 };

static void print_sealing(const char *whose, bool is_trusted) {
    print_finding(HEALTH_OK, "network data", "%s %s", whose,
                  is_trusted ? "trusts the network, and seals no data"
                             : "seals its data, and uses NCCL only between private addresses");
}

bool check_sealing(const json_t *report) {
    bool is_any_trusted = false;
    FOR_EACH_DAEMON (daemon, report) {
        const json_t *cluster = json_object_get(daemon, "cluster");
        bool is_trusted = json_is_true(json_object_get(cluster, "trusted_network"));
        struct text whose = {0};
        text_append(&whose, "node %s", text_at(daemon, "node"));
        if (json_is_object(cluster))
            print_sealing(whose.chars, is_trusted);
        is_any_trusted |= is_trusted;
    }
    if (has_finding_on("network data"))
        return is_any_trusted;
    const char *setting = environment_text("GRADBUS_TRUSTED_NETWORK");
    int is_on = 0;
    if (setting && parse_switch("GRADBUS_TRUSTED_NETWORK", setting, &is_on) < 0)
        print_finding(HEALTH_FAIL, "network data", "%s", error_text());
    else
        print_sealing("a job's own daemon", is_on);
    print_remedy("set it to 1 on a private fabric, and otherwise unset it");
    return is_on;
}

/* Only RDMA needs it, on a trusted network. */
void check_ucx(bool is_trusted) {
    void *library = library_open_ucx();
    void (*get_version)(unsigned *, unsigned *, unsigned *) =
        library ? (__typeof__(get_version))dlsym(library, "ucp_get_version") : NULL;
    unsigned major = 0, minor = 0, release = 0;
    if (get_version)
        get_version(&major, &minor, &release);
    bool is_fit = major > 1 || minor >= LEAST_UCX_MINOR;
    bool has_rdma = access("/dev/infiniband", F_OK) == 0;
    enum health health = is_fit ? HEALTH_OK : is_trusted ? HEALTH_WARN : HEALTH_SKIP;
    Dl_info place;
    if (get_version && dladdr((void *)get_version, &place) &&
        strstr(place.dli_fname, "gradbus.libs/"))
        print_finding(has_rdma && is_trusted ? HEALTH_WARN : HEALTH_OK, "UCX",
                      "%u.%u.%u from the wheel, without RDMA", major, minor, release);
    else if (get_version)
        print_finding(health, "UCX", "%u.%u.%u, %s", major, minor, release,
                      !has_rdma    ? "unused, as there is no RDMA device"
                      : is_trusted ? "with RDMA devices"
                                   : "unused, as RDMA needs --trusted-network");
    else
        print_finding(health, "UCX", "jobs cannot use RDMA: %s", error_text());
    print_remedy("install UCX 1.%d or later (Debian's libucx0)", LEAST_UCX_MINOR);
}

/* Returns 0 once an address has taken a connection, or else the last one's errno. */
static int try_each(const struct addresses *found) {
    int number = ENOENT;
    for (uint32_t index = 0; number && index < found->count; index++) {
        CLEANUP_CLOSE int fd = address_connect(&found->each[index]);
        number = fd < 0 ? -fd : ETIMEDOUT;
        if (fd >= 0 && poll(&(struct pollfd){fd, POLLOUT}, 1, CONNECT_MS) == 1)
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &number, &(socklen_t){sizeof number});
    }
    return number;
}

static void check_named_coordinator(const char *named) {
    struct host_port place;
    struct addresses found = {0};
    int status = host_port_parse("GRADBUS_COORDINATOR", named, 1, &place);
    if (status == 0)
        host_port_resolve(&place, &found);
    if (found.error)
        status =
            ERROR(GRADBUS_EINVAL, "cannot resolve %s: %s", place.host, gai_strerror(found.error));
    if (status == 0 && !environment_text("GRADBUS_KEY_FILE") && !environment_text("GRADBUS_KEY"))
        status = ERROR(GRADBUS_EINVAL, "there is no key for it");
    if (status < 0) {
        print_finding(HEALTH_FAIL, "coordinator", "%s", error_text());
        print_remedy(
            "set GRADBUS_COORDINATOR to HOST:PORT, and GRADBUS_KEY_FILE to a file from 'gradbus "
            "keygen'");
        return;
    }
    int number = try_each(&found);
    print_finding(number ? HEALTH_WARN : HEALTH_OK, "coordinator", "%s: %s", named,
                  number ? strerror(number) : "it takes connections");
    print_remedy("a job's own coordinator listens only while the job runs; otherwise check the "
                 "address and the firewall");
}

/* Returns how many of its members take no connection, and says why. */
static int try_etcd(char *urls, int *members, struct text *causes) {
    int failures = 0;
    for (const char *url; (url = strsep(&urls, ",")); ++*members) {
        struct host_port place;
        struct addresses found;
        host_port_parse("", strrchr(url, '/') + 1, 1, &place);
        host_port_resolve(&place, &found);
        int number = try_each(&found);
        if (number)
            text_append(causes, "%s%s: %s", failures++ ? "; " : "", url,
                        found.error ? gai_strerror(found.error) : strerror(number));
    }
    return failures;
}

static void check_named_etcd(const char *named) {
    char urls[ETCD_URLS_BYTES];
    int status = cluster_request_read_environment(urls, sizeof urls);
    if (status == 0)
        status = etcd_urls_parse("GRADBUS_ETCD", named, urls);
    if (status == 0 && !environment_text("GRADBUS_KEY_FILE") && !environment_text("GRADBUS_KEY"))
        status = ERROR(GRADBUS_EINVAL, "there is no key for the cluster");
    if (status < 0 || !library_open_curl()) {
        print_finding(HEALTH_FAIL, "etcd", "%s", error_text());
        print_remedy("install libcurl, set GRADBUS_ETCD to etcd's URLs, and GRADBUS_KEY_FILE to a "
                     "file from 'gradbus keygen'");
        return;
    }
    int members = 0;
    struct text causes = {0};
    int failures = try_etcd(urls, &members, &causes);
    enum health health = !failures ? HEALTH_OK : failures < members ? HEALTH_WARN : HEALTH_FAIL;
    print_finding(health, "etcd", "%s", failures ? causes.chars : "it takes connections");
    print_remedy("start etcd, and check its addresses and the firewall");
}

static void check_election(const json_t *daemon, const json_t *etcd) {
    if (has_field(etcd, "trouble"))
        print_finding(HEALTH_WARN, "etcd", "node %s %s", text_at(daemon, "node"),
                      text_at(etcd, "trouble"));
    else if (has_field(etcd, "coordinator"))
        print_finding(HEALTH_OK, "etcd", "node %s is elected", text_at(etcd, "coordinator"));
    else
        return;
    print_remedy("mend that; until then no node can be added, and no coordinator replaced");
}

void check_coordinator(const json_t *report) {
    FOR_EACH_AT (daemon, report, "daemons") {
        const json_t *cluster = json_object_get(daemon, "cluster");
        bool has_trouble = has_field(cluster, "trouble");
        if (!json_is_object(cluster))
            continue;
        print_finding(has_trouble ? HEALTH_FAIL : HEALTH_OK, "coordinator", "node %s %s",
                      text_at(daemon, "node"),
                      has_trouble ? text_at(cluster, "trouble") : "has been admitted");
        print_remedy("start the coordinator, open its port, and give every node the same key file "
                     "and its own name");
        check_election(daemon, json_object_get(cluster, "etcd"));
    }
    if (has_finding_on("coordinator"))
        return;
    const char *named = environment_text("GRADBUS_COORDINATOR");
    if (environment_text("GRADBUS_ETCD"))
        check_named_etcd(environment_text("GRADBUS_ETCD"));
    else if (named)
        check_named_coordinator(named);
    else
        print_finding(HEALTH_SKIP, "coordinator", "this node stands alone");
}

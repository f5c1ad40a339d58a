#include "proto/cluster_request.h"

#include <stdio.h>
#include <string.h>

#include "base/environment.h"

#define IN_ETCD " in etcd at "

bool cluster_request_is_in_environment(void) {
    return environment_text("GRADBUS_COORDINATOR") || environment_text("GRADBUS_ETCD");
}

int cluster_request_read_environment(char *request, size_t capacity) {
    const char *coordinator = environment_text("GRADBUS_COORDINATOR");
    const char *urls = environment_text("GRADBUS_ETCD");
    const char *name = environment_text("GRADBUS_CLUSTER_NAME");
    if (coordinator && urls)
        return ERROR(GRADBUS_EINVAL, "set GRADBUS_COORDINATOR or GRADBUS_ETCD, but not both");
    if (urls)
        cluster_request_name_etcd(request, capacity, name ? name : DEFAULT_CLUSTER_NAME, urls);
    else if ((size_t)snprintf(request, capacity, "%s", coordinator ? coordinator : "") >= capacity)
        return ERROR(GRADBUS_EINVAL, "the coordinator's address is too long");
    return 0;
}

void cluster_request_name_etcd(char *request, size_t capacity, const char *name, const char *urls) {
    snprintf(request, capacity, "%s" IN_ETCD "%s", name, urls);
}

bool cluster_request_is_for_etcd(const char *request) {
    return strstr(request, IN_ETCD) != NULL;
}

/* Moves *urls to the start of the next URL, and returns its length without a last slash. */
static size_t find_url(const char **urls) {
    *urls += strspn(*urls, ETCD_URL_SEPARATORS "/");
    size_t length = strcspn(*urls, ETCD_URL_SEPARATORS);
    return length - (length && (*urls)[length - 1] == '/');
}

static bool has_url(const char *urls, const char *url, size_t url_length) {
    for (size_t length; (length = find_url(&urls)); urls += length)
        if (length == url_length && strncasecmp(urls, url, length) == 0)
            return true;
    return false;
}

bool cluster_requests_share_etcd(const char *one, const char *other) {
    const char *mark = strstr(one, IN_ETCD);
    size_t start = mark ? (size_t)(mark - one) + strlen(IN_ETCD) : 0;
    if (!mark || strncmp(one, other, start) != 0)
        return false;
    const char *url = one + start;
    for (size_t length; (length = find_url(&url)); url += length)
        if (has_url(other + start, url, length))
            return true;
    return false;
}

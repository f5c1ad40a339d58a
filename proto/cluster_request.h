/* The text by which a job asks for a cluster, and a daemon says which one it is in. It is a fixed
 * coordinator's HOST:PORT, or "NAME in etcd at URL,URL". */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define DEFAULT_CLUSTER_NAME "default"
#define ETCD_URL_SEPARATORS ", \t\r\n"

/* Whether GRADBUS_COORDINATOR or GRADBUS_ETCD is set. */
bool cluster_request_is_in_environment(void);
/* Empty if neither is. */
int cluster_request_read_environment(char *request, size_t capacity);

/* The last URLs are cut off if they do not fit. */
void cluster_request_name_etcd(char *request, size_t capacity, const char *name, const char *urls);
bool cluster_request_is_for_etcd(const char *request);
/* Whether both have the same name, and a URL in common. */
bool cluster_requests_share_etcd(const char *one, const char *other);

/* The variable that makes such a request. */
static inline const char *cluster_request_variable(const char *request) {
    return cluster_request_is_for_etcd(request) ? "GRADBUS_ETCD" : "GRADBUS_COORDINATOR";
}

#include "daemon/config/etcd_urls.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "daemon/net/address.h"
#include "proto/cluster_request.h"

static const char *find_scheme(const char *url) {
    static const char *const schemes[] = {"http://", "https://"};
    for (size_t index = 0; index < ARRAY_LENGTH(schemes); index++)
        if (strncasecmp(url, schemes[index], strlen(schemes[index])) == 0)
            return schemes[index];
    return NULL;
}

static int append_url(const char *what, char *url, char urls[static ETCD_URLS_BYTES]) {
    if (strchr(url, '@'))
        return ERROR(GRADBUS_EINVAL, "%s takes no user or password; use a client certificate",
                     what);
    const char *scheme = find_scheme(url);
    size_t length = strlen(url);
    if (url[length - 1] == '/')
        url[length - 1] = '\0';
    struct host_port place;
    if (!scheme || strlen(url) < strlen(scheme) || strpbrk(url, "?#;\"'") ||
        host_port_parse(what, url + strlen(scheme), 1, &place) < 0)
        return ERROR(GRADBUS_EINVAL,
                     "%s has \"%s\"; each URL must be http://HOST:PORT or https://HOST:PORT, such "
                     "as http://head:2379, with commas between them",
                     what, url);
    size_t used = strlen(urls);
    size_t added = (size_t)snprintf(urls + used, ETCD_URLS_BYTES - used, "%s%s%s", used ? "," : "",
                                    scheme, host_port_text(&place).chars);
    return used + added < ETCD_URLS_BYTES ? 0 : ERROR(GRADBUS_EINVAL, "%s is too long", what);
}

int etcd_urls_parse(const char *what, const char *text, char urls[static ETCD_URLS_BYTES]) {
    char copy[ETCD_URLS_BYTES];
    if (strlen(text) >= sizeof copy)
        return ERROR(GRADBUS_EINVAL, "%s is too long", what);
    text_copy(copy, text, sizeof copy);
    *urls = '\0';
    char *rest = copy;
    for (char *url; (url = strsep(&rest, ETCD_URL_SEPARATORS));)
        if (*url && append_url(what, url, urls) < 0)
            return GRADBUS_EINVAL;
    return *urls ? 0 : ERROR(GRADBUS_EINVAL, "%s needs a URL, such as http://head:2379", what);
}

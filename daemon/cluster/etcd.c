#include "daemon/cluster/etcd.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <sodium.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/libraries.h"
#include "base/symbol.h"
#include "base/text.h"
#include "daemon/cluster/byte_queue.h"

#define BASE64 sodium_base64_VARIANT_ORIGINAL
#define MOST_REPLY_BYTES (16 * MIB)

#define CURL_FUNCTIONS(X) \
    X(easy_cleanup)       \
    X(easy_getinfo)       \
    X(easy_init)          \
    X(easy_perform)       \
    X(easy_setopt)        \
    X(easy_strerror)

static struct {
#define MEMBER(name) __typeof__(curl_##name) *name; // NOLINT(bugprone-macro-parentheses)
    CURL_FUNCTIONS(MEMBER)
} curl;

struct etcd {
    const struct etcd_options *options;
    const char *url; /* the one to try first, within the options' list */
    CURL *handle;
    struct byte_queue body;
    char cause[CURL_ERROR_SIZE];
    char local_ip[HOST_BYTES];
};

/* At run time, so that only those who use etcd need it, and pay for its TLS library. */
static int load_library(void) {
    void *library = library_open_curl();
    if (!library)
        return GRADBUS_EUNSUPPORTED;
    const char *missing = NULL;
#define FIND(name) curl.name = (__typeof__(curl.name))symbol_find(library, "curl_" #name, &missing);
    CURL_FUNCTIONS(FIND)
    return missing ? ERROR(GRADBUS_EUNSUPPORTED, "libcurl lacks %s", missing) : 0;
}

static size_t take_bytes(char *bytes, UNUSED size_t one, size_t count, void *context) {
    struct byte_queue *body = context;
    void *room =
        byte_queue_bytes(body) + count <= MOST_REPLY_BYTES ? byte_queue_reserve(body, count) : NULL;
    if (!room)
        return 0;
    memcpy(room, bytes, count);
    body->end += count;
    return count;
}

static int check_cancellation(void *is_cancelled, UNUSED curl_off_t to_receive,
                              UNUSED curl_off_t received, UNUSED curl_off_t to_send,
                              UNUSED curl_off_t sent) {
    return atomic_load_explicit((atomic_bool *)is_cancelled, memory_order_relaxed);
}

/* libcurl does not, and a GPU worker would inherit the connection. */
static int close_on_exec(UNUSED void *context, curl_socket_t fd, UNUSED curlsocktype purpose) {
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

static bool set_file(CURL *handle, CURLoption option, const char *path) {
    return !*path || curl.easy_setopt(handle, option, path) == CURLE_OK;
}

static bool configure(struct etcd *etcd, uint64_t timeout_ns, const atomic_bool *is_cancelled) {
    const struct etcd_options *options = etcd->options;
    CURL *handle = etcd->handle;
    curl.easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(handle, CURLOPT_TIMEOUT_MS, (long)(timeout_ns / NS_PER_MS));
    /* With HTTP/2, a connection that has stalled would be used again. */
    curl.easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl.easy_setopt(handle, CURLOPT_ERRORBUFFER, etcd->cause);
    curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, take_bytes);
    curl.easy_setopt(handle, CURLOPT_WRITEDATA, &etcd->body);
    curl.easy_setopt(handle, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
    curl.easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, check_cancellation);
    curl.easy_setopt(handle, CURLOPT_XFERINFODATA, is_cancelled);
    curl.easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    /* The authority that is named is the only one. */
    if (*options->ca_file)
        curl.easy_setopt(handle, CURLOPT_CAPATH, NULL);
    /* A job's http_proxy is meant for its downloads, and would hide this machine's address. */
    return curl.easy_setopt(handle, CURLOPT_PROXY, "") == CURLE_OK &&
           set_file(handle, CURLOPT_CAINFO, options->ca_file) &&
           set_file(handle, CURLOPT_SSLCERT, options->cert_file) &&
           set_file(handle, CURLOPT_SSLKEY, options->key_file);
}

int etcd_new(const struct etcd_options *options, uint64_t timeout_ns,
             const atomic_bool *is_cancelled, struct etcd **created) {
    int status = load_library();
    if (status < 0)
        return status;
    struct etcd *etcd = malloc(sizeof *etcd);
    if (!etcd)
        return ERROR_NO_MEMORY();
    *etcd = (struct etcd){options, options->urls, curl.easy_init()};
    if (!etcd->handle || !configure(etcd, timeout_ns, is_cancelled)) {
        etcd_free(etcd);
        return ERROR(GRADBUS_ESYSTEM, "libcurl cannot be set up");
    }
    *created = etcd;
    return 0;
}

void etcd_free(struct etcd *etcd) {
    if (!etcd)
        return;
    curl.easy_cleanup(etcd->handle);
    byte_queue_clear(&etcd->body);
    free(etcd);
}

static const char *advise(const struct etcd *etcd, CURLcode code) {
    bool has_tls = strncmp(etcd->url, "https:", strlen("https:")) == 0;
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return "; etcd's certificate must name that host, and come from the authority in "
               "etcd-ca-file";
    if (code == CURLE_SSL_CERTPROBLEM || (has_tls && code == CURLE_BAD_FUNCTION_ARGUMENT))
        return "; etcd-cert-file and etcd-key-file must be a certificate and its key, in PEM";
    if (code != CURLE_SSL_CONNECT_ERROR && code != CURLE_RECV_ERROR && code != CURLE_SEND_ERROR &&
        code != CURLE_GOT_NOTHING)
        return "";
    if (!has_tls)
        return "; if it uses TLS, write https://";
    if (code == CURLE_SSL_CONNECT_ERROR && !strcasestr(etcd->cause, "certificate"))
        return "; if it does not use TLS, write http://";
    return *etcd->options->cert_file ? "; it may not accept the certificate in etcd-cert-file"
                                     : "; it may want a client certificate, in etcd-cert-file";
}

/* libcurl's own words for these have the time taken, so the log would never see one repeated. */
static int explain_failure(const struct etcd *etcd, CURLcode code) {
    long number = 0;
    curl.easy_getinfo(etcd->handle, CURLINFO_OS_ERRNO, &number);
    if (code == CURLE_OPERATION_TIMEDOUT)
        return ERROR(GRADBUS_ETIMEOUT, "it does not answer in time");
    if (code == CURLE_COULDNT_CONNECT)
        return ERROR(GRADBUS_ESYSTEM, "%s", number ? strerror((int)number) : "cannot connect");
    return ERROR(GRADBUS_ESYSTEM, "%s%s", *etcd->cause ? etcd->cause : curl.easy_strerror(code),
                 advise(etcd, code));
}

/* The gateway wraps what a streaming method gives in "result" or "error". */
static int read_reply(struct etcd *etcd, json_t **reply) {
    size_t bytes = byte_queue_bytes(&etcd->body);
    const char *body = bytes ? byte_queue_front(&etcd->body) : "";
    json_auto_t *all = json_loadb(body, bytes, JSON_DISABLE_EOF_CHECK, NULL);
    json_t *result = json_object_get(all, "result");
    json_t *error = json_object_get(all, "error");
    if (json_is_object(json_object_get(result ? result : all, "header"))) {
        *reply = json_incref(result ? result : all);
        return 0;
    }
    const char *message =
        json_string_value(json_object_get(json_is_object(error) ? error : all, "message"));
    if (message)
        return ERROR(GRADBUS_ESYSTEM, "it says \"%.200s\"", message);
    long http_status = 0;
    char start[160];
    curl.easy_getinfo(etcd->handle, CURLINFO_RESPONSE_CODE, &http_status);
    text_copy(start, body, MIN(bytes + 1, sizeof start));
    start[strcspn(start, "\r\n")] = '\0';
    return ERROR(GRADBUS_EPROTOCOL,
                 "it answers with HTTP status %ld (\"%s\"), and not as the client port of etcd 3.4 "
                 "or later does with its gateway enabled",
                 http_status, start);
}

static int post(struct etcd *etcd, const char *method, const char *request, json_t **reply) {
    struct text url = {0};
    text_append(&url, "%.*s/v3/%s", (int)strcspn(etcd->url, ","), etcd->url, method);
    byte_queue_clear(&etcd->body);
    *etcd->cause = '\0';
    curl.easy_setopt(etcd->handle, CURLOPT_POSTFIELDS, request);
    CURLcode code = curl.easy_setopt(etcd->handle, CURLOPT_URL, url.chars);
    if (code == CURLE_OK)
        code = curl.easy_perform(etcd->handle);
    if (code != CURLE_OK)
        return explain_failure(etcd, code);
    const char *ip = NULL;
    if (curl.easy_getinfo(etcd->handle, CURLINFO_LOCAL_IP, &ip) == CURLE_OK && ip && *ip)
        text_copy(etcd->local_ip, ip, sizeof etcd->local_ip);
    return read_reply(etcd, reply);
}

int etcd_call(struct etcd *etcd, const char *method, json_t *request, json_t **reply) {
    CLEANUP_FREE char *text = request ? json_dumps(request, JSON_COMPACT) : NULL;
    json_decref(request);
    if (!text)
        return ERROR_NO_MEMORY();
    struct text causes = {0};
    const char *first = etcd->url;
    int status;
    do {
        status = post(etcd, method, text, reply);
        if (status == 0)
            return 0;
        size_t length = strcspn(etcd->url, ",");
        text_append(&causes, "%s at %.*s: %s", causes.length ? "; nor" : "cannot use etcd",
                    (int)length, etcd->url, error_text());
        etcd->url = etcd->url[length] ? etcd->url + length + 1 : etcd->options->urls;
    } while (etcd->url != first);
    char inert[ERROR_TEXT_BYTES];
    text_defuse(inert, causes.chars, sizeof inert);
    return ERROR(status, "%s", inert);
}

const char *etcd_local_ip(const struct etcd *etcd) {
    return etcd->local_ip;
}

json_t *etcd_encode(const char *text) {
    size_t capacity = sodium_base64_encoded_len(strlen(text), BASE64);
    char *encoded = malloc(capacity);
    if (!encoded)
        return NULL;
    sodium_bin2base64(encoded, capacity, (const uint8_t *)text, strlen(text), BASE64);
    json_t *string = json_string(encoded);
    free(encoded);
    return string;
}

void etcd_decode(const json_t *object, const char *field, char *text, size_t capacity) {
    const char *encoded = json_string_value(json_object_get(object, field));
    size_t length = 0;
    if (encoded && sodium_base642bin((uint8_t *)text, capacity - 1, encoded, strlen(encoded), NULL,
                                     &length, NULL, BASE64) < 0)
        length = 0;
    text[length] = '\0';
}

int64_t etcd_number(const json_t *object, const char *field) {
    const char *text = json_string_value(json_object_get(object, field));
    return text ? strtoll(text, NULL, 10) : 0;
}

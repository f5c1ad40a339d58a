#include "daemon/transport/ucx.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/libraries.h"
#include "base/log.h"
#include "base/symbol.h"
#include "base/text.h"
#include "daemon/transport/transport.h"

struct ucx ucx;

static const struct {
    const char *name, *value;
} defaults[] = {
    /* The process is ours: no signal handlers, no patching of mmap, no file system. */
    {"UCX_HANDLE_ERRORS", "none"},
    {"UCX_ERROR_SIGNALS", ""},
    {"UCX_DEBUG_SIGNO", "0"},
    {"UCX_MEM_EVENTS", "n"},
    {"UCX_MEMTYPE_CACHE", "n"},
    {"UCX_VFS_ENABLE", "n"},
    {"UCX_LOG_FILE", "stderr"},
    /* Merely loading a GPU module starts its driver. */
    {"UCX_MODULES", "^cuda,gda,rocm,ze,gaudi,cma,knem,xpmem,fuse"},
    /* Daemons that share a machine must behave like those that do not. */
    {"UCX_TLS", "^sm,self"},
    /* Heartbeats find silent nodes. UCX's own need its wire-up exchange, and 1.13 aborts when an
     * endpoint is closed in the middle of that. */
    {"UCX_KEEPALIVE_INTERVAL", "inf"},
    /* Otherwise a first or last endpoint makes it open files, and it aborts if it cannot. */
    {"UCX_ADAPTIVE_PROGRESS", "n"},
    {"UCX_TCP_CONN_NB", "y"},
    /* In a batch of events, 1.13 aborts on one whose socket an earlier one has closed. */
    {"UCX_TCP_MAX_POLL", "1"},
    /* 256 KiB and a header. A message that fits in one is written to the socket without a copy. */
    {"UCX_TCP_TX_SEG_SIZE", "257k"},
    {"UCX_TCP_RX_SEG_SIZE", "257k"},
};

static bool is_loaded;
static unsigned minor_version;

static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ucx_context *contexts;

static _Thread_local bool is_listening;
static _Thread_local struct text complaint;

void transport_prepare(void) {
    for (size_t i = 0; i < ARRAY_LENGTH(defaults); i++)
        setenv(defaults[i].name, defaults[i].value, false);
}

/* UCX logs errors for each socket of a lost peer, which the transport reports once and by name. */
PRINTF_LIKE(6, 0)
static ucs_log_func_rc_t divert_log(UNUSED const char *file, UNUSED unsigned line,
                                    UNUSED const char *function, ucs_log_level_t level,
                                    UNUSED const ucs_log_component_config_t *component,
                                    const char *format, va_list arguments) {
    if (level == UCS_LOG_LEVEL_FATAL)
        return UCS_LOG_FUNC_RC_CONTINUE;
    char message[ERROR_TEXT_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    if (is_listening && level <= UCS_LOG_LEVEL_WARN)
        text_append(&complaint, "%s%s", complaint.length ? "; " : "", message);
    else
        log_line(LOG_DEBUG, "UCX: %s", message);
    return UCS_LOG_FUNC_RC_STOP;
}

void ucx_listen(void) {
    is_listening = true;
    complaint = (struct text){0};
}

int ucx_check(ucs_status_t result, const char *action) {
    bool has_complaint = is_listening && complaint.length;
    is_listening = false;
    if (result == UCS_OK) {
        if (has_complaint)
            log_line(LOG_WARNING, "UCX: %s", complaint.chars);
        return 0;
    }
    return ERROR(result == UCS_ERR_NO_MEMORY ? GRADBUS_ENOMEM : GRADBUS_ESYSTEM,
                 "UCX cannot %s: %s", action,
                 has_complaint ? complaint.chars : ucx.ucs_status_string(result));
}

/* A failure is not remembered, since it may come from a passing lack of memory or descriptors. */
static int load(void) {
    void *library = library_open_ucx();
    if (!library)
        return ERROR(GRADBUS_EUNSUPPORTED, "groups that span nodes need UCX (Debian's libucx0): %s",
                     error_text());
    const char *missing = NULL;
#define FIND(name) ucx.name = (__typeof__(ucx.name))symbol_find(library, #name, &missing);
    UCX_FUNCTIONS(FIND)
    if (missing)
        return ERROR(GRADBUS_EUNSUPPORTED, "this UCX is too old: it lacks %s", missing);
    unsigned major_version, release;
    ucx.ucp_get_version(&major_version, &minor_version, &release);
    if (!getenv("UCX_LOG_LEVEL"))
        ucx.ucs_log_push_handler(divert_log);
    is_loaded = true;
    return 0;
}

static ucs_status_t suggest(ucp_config_t *config, const char *variable, const char *value) {
    return getenv(variable) ? UCS_OK
                            : ucx.ucp_config_modify(config, variable + strlen("UCX_"), value);
}

static ucs_status_t configure(ucp_config_t *config, const struct devices *devices) {
    ucs_status_t result = suggest(config, "UCX_NET_DEVICES", devices->names.chars);
    /* Its TCP port would take strangers' calls, whatever the user's variables name. */
    if (result == UCS_OK && devices->is_only_rdma)
        result = ucx.ucp_config_modify(config, "NET_DEVICES", devices->names.chars);
    /* Over TCP a rendezvous is no faster, costs a round trip, and needs the wire-up exchange. */
    if (result == UCS_OK && !devices_allow_rdma(devices))
        result = suggest(config, "UCX_RNDV_THRESH", "inf");
    /* If the peer dies while a zero-copy segment is half sent, UCX completes it twice and aborts.
     */
    if (result == UCS_OK && !devices_allow_rdma(devices))
        result = suggest(config, "UCX_ZCOPY_THRESH", "inf");
    /* From 1.17 on, a transport's settings go by their prefix here too. */
    if (result == UCS_OK && devices->is_ipv6 && !getenv("UCX_TCP_AF_PRIO"))
        result = ucx.ucp_config_modify(config, minor_version < 17 ? "AF_PRIO" : "TCP_AF_PRIO",
                                       "inet6,inet");
    return result;
}

static int add_context(const struct devices *devices, const struct ucx_context **added) {
    struct ucx_context *context = calloc(1, sizeof *context);
    if (!context)
        return ERROR_NO_MEMORY();
    const ucp_params_t parameters = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
        .mt_workers_shared = true,
    };
    ucp_config_t *config;
    ucx_listen();
    ucs_status_t result = ucx.ucp_config_read(NULL, NULL, &config);
    if (result == UCS_OK) {
        result = configure(config, devices);
        if (result == UCS_OK)
            result = ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config,
                                          &context->handle);
        ucx.ucp_config_release(config);
    }
    int status = ucx_check(result, "start");
    if (status < 0) {
        free(context);
        return status;
    }
    context->next = contexts;
    context->devices = *devices;
    context->registers =
        devices_allow_rdma(devices) || getenv("UCX_RNDV_THRESH") || getenv("UCX_ZCOPY_THRESH");
    context->warning = complaint;
    *added = contexts = context;
    return 0;
}

int ucx_context(const struct net_address *own, const struct ucx_context **found) {
    struct devices devices;
    pthread_mutex_lock(&contexts_lock);
    int status = is_loaded ? 0 : load();
    pthread_mutex_unlock(&contexts_lock);
    if (status == 0)
        status = devices_find(own, &devices);
    if (status < 0)
        return status;
    pthread_mutex_lock(&contexts_lock);
    const struct ucx_context *context = contexts;
    while (context && (context->devices.is_ipv6 != devices.is_ipv6 ||
                       strcmp(context->devices.names.chars, devices.names.chars) != 0))
        context = context->next;
    if (context)
        *found = context;
    else
        status = add_context(&devices, found);
    pthread_mutex_unlock(&contexts_lock);
    return status;
}

/* UCX, opened at run time, so that a daemon with no other nodes never loads it. */
#pragma once

#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

#include "base/error.h"
#include "daemon/transport/devices.h"

#define UCX_FUNCTIONS(X)          \
    X(ucp_config_modify)          \
    X(ucp_config_read)            \
    X(ucp_config_release)         \
    X(ucp_context_query)          \
    X(ucp_ep_close_nbx)           \
    X(ucp_ep_create)              \
    X(ucp_get_version)            \
    X(ucp_init_version)           \
    X(ucp_mem_map)                \
    X(ucp_mem_unmap)              \
    X(ucp_request_cancel)         \
    X(ucp_request_free)           \
    X(ucp_tag_recv_nbx)           \
    X(ucp_tag_send_nbx)           \
    X(ucp_worker_arm)             \
    X(ucp_worker_create)          \
    X(ucp_worker_destroy)         \
    X(ucp_worker_get_address)     \
    X(ucp_worker_get_efd)         \
    X(ucp_worker_progress)        \
    X(ucp_worker_release_address) \
    X(ucs_log_push_handler)       \
    X(ucs_status_string)

struct ucx {
#define UCX_MEMBER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    UCX_FUNCTIONS(UCX_MEMBER)
#undef UCX_MEMBER
};

/* Usable once ucx_context has succeeded. */
extern struct ucx ucx;

struct ucx_context {
    struct ucx_context *next;
    struct devices devices;
    ucp_context_h handle;
    bool registers;      /* UCX may register the memory of a message, instead of copying it */
    struct text warning; /* what UCX said as it started, which may explain a later failure */
};

/* The context for the interface that has `own`. Threads share it, and it is kept for good. */
int ucx_context(const struct net_address *own, const struct ucx_context **context);

/* UCX's statuses say little, and its log says more. After this call, the thread's next ucx_check
 * quotes what UCX has logged in between. */
void ucx_listen(void);
int ucx_check(ucs_status_t result, const char *action);

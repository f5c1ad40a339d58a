/* A client: a connection, its buffers and its groups. It lasts while a group or request needs it.
 */
#pragma once

#include "libclient/conn/discovery.h"
#include "libclient/core/completions.h"
#include "libclient/core/responder.h"
#include "libclient/memory/buffers.h"
#include "shm/gpu_engine.h"

/* The options and the environment, taken together. */
struct client_settings {
    struct discovery_request discovery;
    uint64_t failure_grace_ns;     /* how long streams may be held after a failure */
    bool has_own_timeout;          /* the program has set it, and not the environment */
    char timeout_name[NAME_BYTES]; /* of the program's own setting */
    enum gpu_engine gpu_engine;    /* that it wants */
    bool has_gpu_engine;           /* the environment has named that */
    int assists;                   /* a rank that waits runs tasks itself */
};

struct gradbus_client {
    struct connection connection;
    struct responder responder;
    struct buffers buffers;
    struct completions completions;
    struct client_settings settings; /* the name of its socket is not kept */
    bool has_driver;                 /* without one, no pointer can be a GPU's */
    bool is_inherited; /* this is a forked child's copy, of which nothing may be touched */

    _Atomic size_t references;
    pthread_mutex_t groups_lock;
    struct list groups;
    struct list link; /* among the process's clients */
};

int client_new(const struct client_settings *settings, bool has_driver, gradbus_client **client);
void client_ref(gradbus_client *client);
void client_unref(gradbus_client *client);

static inline int client_check_usable(const gradbus_client *client) {
    if (!client)
        return ERROR(GRADBUS_EINVAL, "the client is null");
    if (client->is_inherited)
        return ERROR(GRADBUS_EINVAL, "a forked child cannot use its parent's client, groups or "
                                     "requests; call gradbus_connect in the child");
    return 0;
}

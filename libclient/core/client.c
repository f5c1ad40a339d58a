#include "libclient/core/client.h"

#include <stdlib.h>

#include "base/cleanup.h"

static pthread_mutex_t clients_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list clients = {&clients, &clients};

static void lock_clients(void) {
    pthread_mutex_lock(&clients_lock);
}

static void unlock_clients(void) {
    pthread_mutex_unlock(&clients_lock);
}

/* A child must not keep its parent's socket open, nor speak on it. Buffers stay mapped. */
static void disown_clients(void) {
    for (struct list *link; (link = list_pop(&clients));) {
        gradbus_client *client = CONTAINER_OF(link, gradbus_client, link);
        client->is_inherited = true;
        fd_close(&client->connection.socket);
        fd_close(&client->connection.exit_pipe);
        fd_close(&client->responder.socket);
    }
    unlock_clients();
}

static void watch_forks(void) {
    pthread_atfork(lock_clients, unlock_clients, disown_clients);
}

int client_new(const struct client_settings *settings, bool has_driver,
               gradbus_client **connected) {
    gradbus_client *client = malloc(sizeof *client);
    if (!client)
        return ERROR_NO_MEMORY();
    *client = (gradbus_client){
        .completions = COMPLETIONS_NONE,
        .responder.socket = -1,
        .settings = *settings,
        .has_driver = has_driver,
        .references = 1,
        .groups_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    client->settings.discovery.socket = NULL;
    connection_init(&client->connection, settings->discovery.timeout_ns);
    buffers_init(&client->buffers, &client->connection);
    list_init(&client->groups);
    list_init(&client->link);
    int status = discovery_connect(&client->connection, &settings->discovery);
    if (status < 0) {
        client_unref(client);
        return status;
    }
    responder_start(&client->responder, &client->connection);
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    lock_clients();
    list_append(&clients, &client->link);
    unlock_clients();
    *connected = client;
    return 0;
}

void client_ref(gradbus_client *client) {
    atomic_fetch_add_explicit(&client->references, 1, memory_order_relaxed);
}

void client_unref(gradbus_client *client) {
    if (atomic_fetch_sub_explicit(&client->references, 1, memory_order_acq_rel) != 1)
        return;
    lock_clients();
    list_remove(&client->link);
    unlock_clients();
    completions_deinit(&client->completions);
    responder_stop(&client->responder);
    buffers_deinit(&client->buffers);
    connection_deinit(&client->connection);
    pthread_mutex_destroy(&client->groups_lock);
    free(client);
}

#include "libclient/api/client.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/parse.h"
#include "kernels/cpu/cpu.h"
#include "libclient/api/group.h"
#include "libclient/api/options.h"
#include "libclient/core/group.h"
#include "libclient/gpu/gpu.h"
#include "proto/lookup/identity.h"
#include "proto/lookup/service.h"

/* Less than `gradbus run` gives the survivors of a failure, so that the reason gets printed. */
#define DEFAULT_FAILURE_GRACE_NS (3 * NS_PER_S)

/* The default becomes GPU_ENGINE_ANY once the other engines have passed the bundle on hardware.
 * Under MPS that includes its failures: killing a client whose kernel waits may harm the others. */
static int read_gpu_engine(struct client_settings *settings) {
    const char *text = environment_text("GRADBUS_GPU_ENGINE");
    int engine = text ? parse_choice("GRADBUS_GPU_ENGINE", text, gpu_engine_names, GPU_ENGINE_COUNT)
                      : GPU_ENGINE_WORKER;
    if (engine < 0)
        return engine;
    settings->gpu_engine = (enum gpu_engine)engine;
    settings->has_gpu_engine = text != NULL;
    return 0;
}

int client_read_settings(const gradbus_connect_options *given, struct client_settings *settings) {
    gradbus_connect_options options;
    int status = options_read_connect(given, &options);
    if (status < 0)
        return status;
    *settings = (struct client_settings){
        .discovery.socket = options.socket,
        .has_own_timeout = options.timeout_ms || options.timeout_name,
        .failure_grace_ns = DEFAULT_FAILURE_GRACE_NS,
        .discovery.timeout_ns =
            options.timeout_ms ? ms_to_ns(options.timeout_ms) : DEFAULT_TIMEOUT_NS,
        .assists = !(options.flags & GRADBUS_CONNECT_NO_ASSIST),
        .discovery.is_embedded = (options.flags & GRADBUS_CONNECT_EMBEDDED) != 0,
    };
    text_copy(settings->timeout_name,
              options.timeout_name ? options.timeout_name : "the timeout that the program sets",
              sizeof settings->timeout_name);
    struct discovery_request *discovery = &settings->discovery;
    status = launch_cluster_init(&discovery->cluster, options.coordinator, options.key);
    if (status < 0)
        return status;
    if (!discovery->socket && !discovery->is_embedded)
        discovery->socket = environment_text("GRADBUS_SOCKET");
    status = options.job ? options_copy_name("a job", options.job, discovery->job, NAME_BYTES)
                         : identity_job(discovery->job);
    discovery->is_confined = status == 0 && identity_is_confined(discovery->job);
    if (status == 0 && !options.timeout_ms)
        status = environment_timeout(&discovery->timeout_ns);
    if (status == 0)
        status = environment_duration("GRADBUS_FAILURE_GRACE", MOST_BARE_PAUSE_S,
                                      &settings->failure_grace_ns);
    if (status == 0 && settings->assists)
        status = environment_switch("GRADBUS_ASSIST", &settings->assists);
    if (status == 0 && !discovery->is_embedded)
        status = environment_switch("GRADBUS_EMBEDDED", &discovery->is_embedded);
    if (status == 0)
        status = read_gpu_engine(settings);
    return status;
}

int client_connect(const struct client_settings *settings, gradbus_client **client) {
    int status = cpu_select();
    return status < 0 ? status : client_new(settings, gpu_load_driver(), client);
}

int gradbus_connect(const gradbus_connect_options *options, gradbus_client **connected) {
    if (!connected)
        return ERROR(GRADBUS_EINVAL, "there is nowhere to store the client");
    *connected = NULL;
    struct client_settings settings;
    int status = client_read_settings(options, &settings);
    return status < 0 ? status : client_connect(&settings, connected);
}

static void leave_all(gradbus_client *client) {
    struct list groups;
    list_init(&groups);
    pthread_mutex_lock(&client->groups_lock);
    list_move_all(&groups, &client->groups);
    pthread_mutex_unlock(&client->groups_lock);
    LIST_FOR_EACH (link, &groups)
        group_finish_replays(CONTAINER_OF(link, gradbus_group, link));
    /* Leaving waits for the GPUs, where no group may still be holding a stream up. */
    LIST_FOR_EACH (link, &groups)
        group_withdraw(CONTAINER_OF(link, gradbus_group, link));
    for (struct list *link; (link = list_pop(&groups));)
        gradbus_leave(CONTAINER_OF(link, gradbus_group, link));
}

void gradbus_disconnect(gradbus_client *client) {
    if (!client || client->is_inherited)
        return;
    ERROR_KEEP();
    leave_all(client);
    /* The daemon takes the end of the connection to mean that the blocks have been unmapped. */
    buffers_free_all(&client->buffers, true);
    gpu_free_unused(client);
    /* First, so that the daemon frees the buffers in one go. */
    connection_close(&client->connection);
    gpu_abandon_buffers(client);
    buffers_free_all(&client->buffers, false);
    client_unref(client);
}

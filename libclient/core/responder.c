#include "libclient/core/responder.h"

#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/process.h"
#include "base/thread.h"
#include "libclient/core/sites.h"

enum { SAMPLES = 5, SAMPLE_PAUSE_US = 1000 };

/* A thread that computes or reads also sleeps now and then, as on a lock. */
static enum process_state sample_state(pid_t thread) {
    unsigned counts[PROCESS_STATE_COUNT] = {0};
    for (int sample = 0; sample < SAMPLES; sample++) {
        counts[process_state_of_own_thread(thread)]++;
        usleep(SAMPLE_PAUSE_US);
    }
    return counts[PROCESS_ON_DISK] >= 2     ? PROCESS_ON_DISK
           : counts[PROCESS_COMPUTING] >= 2 ? PROCESS_COMPUTING
           : counts[PROCESS_SLEEPING]       ? PROCESS_SLEEPING
                                            : PROCESS_UNKNOWN;
}

static void *respond(void *argument) {
    const struct responder *responder = argument;
    while (recv(responder->socket, &(char){0}, 1, 0) > 0) {
        struct wire_stack answer = {0};
        gradbus_stack_reader read_stack = sites_stack_reader();
        int awaits_gpu = 0;
        pid_t thread =
            read_stack ? read_stack(answer.text, sizeof answer.text - 1, &awaits_gpu) : 0;
        answer.state = awaits_gpu ? PROCESS_ON_GPU
                       : thread   ? sample_state(thread)
                                  : PROCESS_UNKNOWN;
        wire_send(responder->socket, &answer,
                  offsetof(struct wire_stack, text) + strlen(answer.text), NULL);
    }
    return NULL;
}

void responder_start(struct responder *responder, struct connection *connection) {
    if (!sites_stack_reader())
        return;
    ERROR_KEEP();
    const struct wire_request request = {.type = WIRE_RESPOND, .text = ""};
    struct wire_reply reply;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    if (connection_ask(connection, &request, connection->timeout_ns, &reply, &fds) < 0)
        return;
    responder->socket = fd_take(&fds.fds[0]);
    if (responder->socket >= 0 &&
        thread_start(&responder->thread, "gradbus-stack", respond, responder) < 0)
        fd_close(&responder->socket);
}

void responder_stop(struct responder *responder) {
    if (responder->socket < 0)
        return;
    shutdown(responder->socket, SHUT_RDWR);
    pthread_join(responder->thread, NULL);
    fd_close(&responder->socket);
}

/* The socket to the daemon. No exchange on it waits for ever. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "proto/daemon_info.h"
#include "proto/endpoint.h"

/* Why the connection cannot be used: the daemon closed it or did not answer, or this process closed
 * it. */
enum loss { LOSS_NONE, LOSS_HUNG_UP, LOSS_SILENT, LOSS_CLOSED };

struct connection {
    int socket;
    int exit_pipe;   /* it hangs up when the daemon exits; -1 if the daemon has no io_uring */
    uint64_t serial; /* no other connection of this process has had it; not 0 */
    pid_t daemon_pid;
    struct daemon_info daemon;
    char address[ADDRESS_BYTES];
    uint64_t timeout_ns;
    pthread_mutex_t exchange_lock; /* replies come in the order of the requests */
    _Atomic enum loss loss;
    _Atomic uint64_t next_look_ns;
};

void connection_init(struct connection *connection, uint64_t timeout_ns);
void connection_deinit(struct connection *connection);

/* Takes over `socket` and checks the daemon's version. After a failure it may be tried again. */
int connection_greet(struct connection *connection, int socket, const char *job);
/* The daemon sees the client go. The descriptor stays, since other threads may be using it. */
void connection_close(struct connection *connection);

/* These send a one-way request, and return whether it went. They keep the thread's last error. */
bool connection_tell(struct connection *connection, const struct wire_request *request);
bool connection_tell_text(struct connection *connection, enum wire_type type, uint32_t member,
                          const char *text);
/* Returns the reply's status. A daemon that takes longer than `timeout_ns` counts as lost. */
int connection_ask(struct connection *connection, const struct wire_request *request,
                   uint64_t timeout_ns, struct wire_reply *reply, struct wire_fds *fds);
/* The same in two steps, for a reply that may be longer than a wire_reply. The first returns its
 * length. */
ssize_t connection_exchange(struct connection *connection, const struct wire_request *request,
                            uint64_t timeout_ns, struct wire_reply *reply, size_t capacity,
                            struct wire_fds *fds);
int connection_outcome(const struct wire_reply *reply, const struct wire_fds *fds);

enum { CONNECTION_NOT_YET = 1 };
/* A request that waits for other ranks is answered later, on a socket of its own. This reads that
 * reply, or returns CONNECTION_NOT_YET at `wait_until_ns`. A daemon that has not answered some
 * seconds after `due_ns` counts as lost. */
int connection_await_reply(struct connection *connection, int reply_socket, uint64_t wait_until_ns,
                           uint64_t due_ns, struct wire_reply *reply, struct wire_fds *fds);

void connection_note_exit(struct connection *connection);
/* Fails once the daemon is known to be lost. It asks the kernel only every few milliseconds. */
int connection_check(struct connection *connection);

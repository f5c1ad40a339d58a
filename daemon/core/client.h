/* One process's connection: what it owns, how it is answered, and what it leaves behind. */
#pragma once

#include "base/process.h"
#include "base/resources.h"
#include "daemon/core/job.h"
#include "daemon/core/stack_query.h"

/* Its socket and its pidfd. */
enum { CLIENT_DESCRIPTORS = 2 };

/* Lives in something that must hear when its client is dropped. It is taken out of the client's
 * list before the call. `fate` completes "rank 2 (pid 8113) ...". */
struct client_subscription {
    void (*dropped)(struct client_subscription *subscription, const char *fate);
    struct list link;
};

struct client {
    struct core *core;
    struct list link;
    struct job *job; /* NULL until it has greeted */
    pid_t pid;
    uid_t uid;
    struct payer payer;
    struct charge charge;
    bool is_over_quota; /* so it may only be a monitor */
    struct process process;
    uint64_t looked_ns;
    struct stack_query stack_query;
    struct oom_counter oom_counter;
    bool has_enrolled; /* and so has paid for a doorbell */
    struct loop_watch socket, death;
    struct loop_timer greeting;

    struct list owned;
    struct owned_memory *allocating; /* that it awaits the reply for */
    bool is_attaching;               /* it awaits the reply for a GPU channel */
    struct list opening;             /* among those who wait for a channel */
    struct list members, applicants;
    /* Subscriptions that are told before it leaves its groups, and after. */
    struct list before_departure, after_departure;
    uint32_t last_member_id;
    uint32_t group_count; /* members and applicants */
    uint64_t last_failed_join;
};

/* The caller sets the callbacks of its watches and its timer, and starts them. NULL if memory is
 * short; otherwise it has taken the socket. */
struct client *client_new(struct core *core, int fd);
/* Tells a new connection this thread's last error. */
void client_refuse(int fd, int status);
/* After a message to it has failed with that errno: it would wait for ever. The loop drops it. */
void client_hang_up(const struct client *client, int number);
/* Answers its greeting. A failing status takes this thread's last error. */
void client_welcome(const struct client *client, int status);
/* The state of its process, at most a few milliseconds old. */
const struct process *client_look(struct client *client);
/* `fate` completes "rank 2 (pid 8113) ..." for its peers. */
void client_drop(struct client *client, const char *fate);
/* Logs this thread's last error as the reason. */
void client_drop_for_error(struct client *client);

/* A failing reply takes this thread's last error for its text. These fail only if the client does
 * not read its replies. */
int client_reply(struct client *client, struct wire_reply *reply, const struct wire_fds *fds);
/* On any socket, for a reply that is the start of so many bytes. */
int client_send(int fd, struct wire_reply *reply, size_t bytes, const struct wire_fds *fds);

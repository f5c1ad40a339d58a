/* A stripe is one thread's share of a transport: a stream to each other node.
 *
 * The transport's owner runs the first stripe itself. Each further one has a thread, which seals,
 * writes, reads and opens its messages. These calls are for the owner. */
#pragma once

#include "daemon/transport/stream.h"

struct stripe;

/* It adds a descriptor to the epoll set `poller` for each thing that can need stripe_serve or
 * stripe_collect. An event's pointer is for stripe_serve, unless it is NULL. */
int stripe_new(int poller, bool has_thread, struct stripe **stripe);
/* Frees its streams too, and forgets their transfers. */
void stripe_free(struct stripe *stripe);

/* NULL for lack of memory. */
struct stream *stripe_add_stream(struct stripe *stripe);
/* Once for each stream, whose ciphers are set: gives it its socket, or else the thread's last error
 * with the status `fd`. */
void stripe_attach(struct stream *stream, int fd);
void stripe_post(struct stream_transfer *transfer);

/* False if the stream has failed. */
bool stripe_serve(void *pointer, uint32_t events);
/* Appends the transfers that have ended. */
void stripe_collect(struct stripe *stripe, struct list *ended);

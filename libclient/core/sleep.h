/* How a thread of a rank sleeps on a channel.
 *
 * With io_uring, one system call waits for the channel's futex and for the daemon's death. Without
 * it, or for a short sleep, the thread waits for the futex alone, and finds the death when it next
 * wakes. */
#pragma once

#include "libclient/conn/connection.h"
#include "shm/ring.h"

/* As doorbell_sleep. If the daemon dies meanwhile, the connection may be lost on return. */
void sleep_on_channel(const struct channel_map *map, uint32_t armed, uint64_t timeout_ns,
                      struct connection *connection);

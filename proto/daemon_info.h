/* What a daemon says of itself. It takes the place of the text in a welcome that refuses nothing.
 *
 * A greeting whose job is empty asks only for this. It enters no job, and the daemon then closes
 * the connection. */
#pragma once

#include "proto/wire.h"

enum { COORDINATOR_HOST_BYTES = 256 };

struct daemon_info {
    uint64_t instance; /* tells this run of a daemon from any other, and is not 0 */
    uint8_t has_jobs;
    uint8_t listens_everywhere; /* on the coordinator's port, at every address of its machine */
    uint16_t coordinator_port;
    /* With etcd, the text of cluster_request.h. Empty in no cluster. */
    char coordinator_host[COORDINATOR_HOST_BYTES];
};

_Static_assert(sizeof(struct daemon_info) <= sizeof((struct wire_welcome *)0)->text,
               "it must fit in the welcome");

/* Finds out what a client has died of. The daemon is not its parent, and so has to make do with
 * what the kernel shows to others. */
#pragma once

#include "daemon/core/client.h"

/* Call while it lives. */
void death_prepare(struct client *client);
/* For a client whose connection has ended: completes "rank 2 (pid 8113) ...". */
struct text death_describe(struct client *client);

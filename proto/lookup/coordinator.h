/* Tells whether a daemon is in the cluster that a job asks for. */
#pragma once

#include "proto/daemon_info.h"

/* `asked` is as in cluster_request.h, or empty if any daemon will do. A failure says what the
 * daemon at `address` belongs to, and leaves the advice to the caller. It may look names up. */
int coordinator_check(const char *asked, const char *address, const struct daemon_info *info);

/* Finds the daemon: the socket that was named, a service, or one that it starts for the job. */
#pragma once

#include "libclient/connection.h"

/* `named` may be NULL. `embedded` passes over the services. */
int discovery_connect(struct connection *connection, const char *named, bool embedded,
                      const char *job);

/* Asks one daemon for its survey. */
#pragma once

#include <jansson.h>
#include <stdint.h>

/* `wants` is a wire_query's. GRADBUS_EDAEMON_LOST means that no daemon is there. *owner is the user
 * who listens at the address. */
int query_daemon(const char *address, uint32_t wants, uint64_t patience_ns, json_t **survey,
                 uint32_t *owner);

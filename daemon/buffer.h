/* A buffer's life: reserved by the pager, owned by a client, perhaps quarantined, then punched. */
#pragma once

#include "daemon/client.h"

/* On success the client gets its reply later, once the pages are there. */
int buffer_allocate(struct client *client, const struct wire_request *request);
/* False if the client owns no buffer that starts there. */
bool buffer_free(struct client *client, uint64_t place, bool quarantined);
/* Call once the client's groups have failed. */
void buffer_free_all(struct client *client);
/* Punches the job's quarantined buffers if no late worker is left. */
void buffer_review_quarantine(struct job *job);

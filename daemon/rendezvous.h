/* Forms groups: by name for a join, or from a parent for a split or a shrink.
 *
 * Each applicant holds a ticket, on which it is answered once all have come or the meeting fails.
 */
#pragma once

#include "daemon/group.h"

/* `parent` is NULL for a join. On success the client's end of the ticket is in *ticket. */
int rendezvous_apply(struct client *client, struct member *parent,
                     const struct wire_request *request, int *ticket);

/* The client has gone, so its joins cannot succeed. */
void rendezvous_withdraw_client(struct client *client, const char *fate);
/* A split fails with its parent. */
void rendezvous_parent_failed(struct group *parent, const struct failure *failure);
/* A shrink goes on without a member that has gone. */
void rendezvous_excuse(struct group *parent, uint32_t rank);

void rendezvous_fail_joins(struct job *job, int status, const char *text);
/* Drops the records of failed joins, once the job has no clients. */
void rendezvous_forget_joins(struct job *job);

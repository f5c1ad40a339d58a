/* The requests of a client that is a member of an accumulator. */
#pragma once

#include "daemon/core/client.h"
#include "daemon/elastic/participant/contributor.h"
#include "daemon/elastic/registry.h"

/* These fail only if the client is to be dropped. */
int member_requests_enrol(struct registry *registry, struct client *client,
                          struct enrolment *enrolment);
int member_requests_handle(struct client *client, const struct member_request *request,
                           const struct site_text *site);

/* NULL unless the client has enrolled. */
struct contributor *member_requests_contributor(const struct client *client);
/* Appends the words and "submit at train.py:88", or nothing. */
void member_requests_describe_last_call(const struct contributor *contributor, const char *words,
                                        struct text *text);

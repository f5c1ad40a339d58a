/* Forms groups from a parent, by a split or a shrink. Across nodes it needs no coordinator. */
#pragma once

#include "daemon/rendezvous.h"

/* On success it has taken the applicant. */
int successor_apply(struct applicant *applicant, const struct member *member,
                    const struct wire_request *request);

/* A split fails with its parent. */
void successor_parent_failed(struct group *parent, const struct failure *failure);
/* A shrink goes on without a member that has gone. */
void successor_excuse(struct group *parent, uint32_t rank);
/* Call when another node has offered seats, left or been lost. */
void successor_review(struct group *parent);
/* Another node has begun a shrink, and needs this one's seats even if no rank here applies. */
void successor_prompt(struct group *parent, uint64_t timeout_ns);
/* NULL unless one is under way. */
const struct rendezvous *successor_rendezvous(const struct group *parent);
/* For a parent that is being destroyed. */
void successor_drop(struct group *parent);

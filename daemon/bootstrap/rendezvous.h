/* What a join, a split and a shrink have in common: applicants wait, and groups are formed of them.
 *
 * An applicant is a rank that has asked for a group. It is answered on a socket of its own, once
 * all ranks have come or the rendezvous has failed.
 */
#pragma once

#include "collective/call_sites.h"
#include "daemon/core/group.h"
#include "daemon/core/rank_table.h"

struct applicant {
    struct rendezvous *rendezvous;
    struct client *client;
    struct list link;                        /* in the client's applicants */
    struct client_subscription subscription; /* only in a join; the others hear from the parent */
    uint32_t rank;
    struct site_text site;
    uint32_t member_id;  /* that it is to have */
    bool takes_minority; /* in a shrink */
    int reply_socket;
    struct charge charge;
    uint64_t timeout_ns;
    struct loop_timer deadline;
};

/* Lives in a join, a split or a shrink, which answers every applicant before it is freed. */
struct rendezvous {
    enum wire_type type;
    struct job *job;
    uint64_t began_ns;
    uint32_t size;
    struct rank_set accounted_for; /* ranks that have come, or that a shrink goes on without */
    struct applicant *applicants[MAX_RANKS]; /* by rank; this node's */
    void (*overdue)(struct rendezvous *rendezvous, uint64_t timeout_ns);
};

void rendezvous_init(struct rendezvous *rendezvous, struct job *job, enum wire_type type,
                     uint32_t size);

/* Does all that can fail before an application is looked at. The client's end of the socket is in
 * *reply_socket. */
int applicant_new(struct client *client, const struct wire_request *request,
                  struct applicant **applicant, int *reply_socket);
/* For one that has not been given to rendezvous_place. */
void applicant_free(struct applicant *applicant);
void rendezvous_place(struct rendezvous *rendezvous, struct applicant *applicant, uint32_t rank);

struct rank_set rendezvous_awaited(const struct rendezvous *rendezvous);
/* The applicants on this node. */
struct waiters rendezvous_waiters(const struct rendezvous *rendezvous);
/* Whether an applicant on this node waits for it. */
bool rendezvous_is_attended(const struct rendezvous *rendezvous);

/* These answer, if that rank is here: with no group, or with this thread's last error. */
void rendezvous_answer(struct rendezvous *rendezvous, uint32_t rank, int status);
void rendezvous_refuse_all(struct rendezvous *rendezvous, int status);
/* Makes the group, whose ranks are `ranks` here, and answers. It fills in the table's clients. */
void rendezvous_form(struct rendezvous *rendezvous, struct rank_table *rank_table,
                     const uint32_t *ranks);
/* The same for these ranks of a parent, in this order, if any of them is on this node. */
void rendezvous_form_from(struct rendezvous *rendezvous, const struct group *parent,
                          const char *name, const uint32_t *ranks, uint32_t size);

/* Forms a group by name. Unless all its ranks come to this node, the coordinator is told which
 * have, and forms it.
 */
#pragma once

#include "base/clock.h"
#include "collective/match.h"
#include "daemon/bootstrap/rendezvous.h"
#include "daemon/internode/messages.h"
#include "daemon/internode/remote_query.h"

/* A failed join is remembered for this long, so that ranks which come a moment later learn of it
 * and do not wait out their timeout. */
#define JOIN_FAILURE_MEMORY_NS (10 * NS_PER_S)

struct join {
    struct rendezvous rendezvous;
    struct list link; /* in the job's joins */
    struct job_subscription subscription;
    char name[NAME_BYTES];
    uint64_t id;
    uint32_t options;
    uint64_t expired_ns;     /* the timeout that has run out, or 0 */
    struct loop_timer timer; /* for the verdict, or the end of the memory of a failure */

    struct remote_query remote_query; /* to the coordinator, for the monitor */
    struct rank_set absent;           /* its answer */

    int status;
    struct rank_set told;
    char text[ERROR_TEXT_BYTES];
};

/* On success it has taken the applicant. */
int join_apply(struct applicant *applicant, const struct wire_request *request);
/* `shared` is what the ranks must have in common besides the job. Returns GRADBUS_ETIMEOUT. */
int join_explain_timeout(uint64_t timeout_ns, const struct rank_set *absent, uint32_t size,
                         const struct waiters *waiters, const char *job, const char *shared);
/* Adds to this thread's last error where the two ranks called it. Returns the status. */
int join_explain_sites(int status, const struct sides *sides);

/* Fails the client's joins of that name. */
void joins_withdraw_client(struct client *client, const char *name, const char *fate);

/* Gives the ranks that have not come to this node, and if it returns true, to any. *is_awaiting is
 * set if the coordinator is about to say. */
bool join_find_absent(struct join *join, struct rank_set *absent, bool *is_awaiting);
void join_take_absentees(struct core *core, struct absentees_message *message, size_t bytes);

/* Reports every open join again, to a coordinator that knows nothing yet. */
void joins_report_all(struct core *core);
void join_take_rank_table(struct core *core, struct rank_table_message *message, size_t bytes);
void join_take_refusal(struct core *core, struct refusal_message *message, size_t bytes);

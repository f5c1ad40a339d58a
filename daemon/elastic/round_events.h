/* Watches an accumulator's participant, and tells the job's subscribers what has happened. */
#pragma once

#include "daemon/elastic/instance.h"

enum round_event_kind {
    ROUND_EVENT_ROUND,  /* it has been published; `words` say what closed it */
    ROUND_EVENT_ANSWER, /* "gradient", "skip" or "late gradient" */
    ROUND_EVENT_HANDOVER,
    ROUND_EVENT_STAGE,
};

/* Only the names do not outlive the call. */
struct round_event {
    const char *accumulator, *member; /* a round has no member */
    struct round_facts {
        enum round_event_kind kind;
        bool is_void;
        const char *words;
        uint64_t round;
        uint64_t amount; /* samples, or for a hand-over the model's version */
        uint64_t began_ns, closed_ns, ended_ns; /* the first two are 0 where they do not apply */
    } facts;
};

const char *stage_name(enum stage stage);

/* As contributor_handle_request. */
int round_events_handle_request(struct contributor *contributor,
                                const struct member_request *request);
/* Call after each advance. `began_ns` is of a round that has just been published, and otherwise 0.
 */
void round_events_review(struct instance *instance, uint64_t began_ns);
void round_events_tell_stage(const struct contributor *contributor, enum stage stage);

#include "daemon/elastic/round_events.h"

const char *stage_name(enum stage stage) {
    static const char *const names[] = {"seeking", "loading", "catching up", "in step",
                                        "behind",  "evicted", "gone"};
    return names[stage];
}

static void tell(const struct participant *participant, const char *member,
                 struct round_facts facts) {
    facts.ended_ns = clock_now_ns();
    const struct round_event event = {participant->key.name, member, facts};
    JOB_TELL(instance_of(participant)->job, round_event, &event);
}

static uint64_t count_skips(const struct contributor *contributor) {
    uint64_t skips = 0;
    for (uint32_t index = 0; index < ROUND_WINDOW; index++)
        skips += contributor->contributions[index].share.skips;
    return skips;
}

int round_events_handle_request(struct contributor *contributor,
                                const struct member_request *request) {
    struct member_connection *connection = contributor->owner;
    const struct participant *participant = contributor->participant;
    uint64_t submissions = contributor->submissions;
    uint64_t skips = count_skips(contributor);
    int status = contributor_handle_request(contributor, request);
    struct round_facts facts = {ROUND_EVENT_ANSWER, .round = contributor->last_answered};
    if (contributor->submissions != submissions) {
        facts.words = "gradient";
        facts.amount = request->value;
    } else if (count_skips(contributor) != skips) {
        facts.words = "skip";
    } else if (request->verb == VERB_SUBMIT && status == GRADBUS_ELATE) {
        facts = (struct round_facts){ROUND_EVENT_ANSWER, .words = "late gradient",
                                     contributor->position.round + 1, request->value};
    } else if (request->verb == VERB_ALLOCATE_SNAPSHOT) {
        connection->handover_began_ns = clock_now_ns();
    } else if (request->verb == VERB_GIVE ||
               (request->verb == VERB_LOADED && contributor->position.stamp)) {
        facts = (struct round_facts){ROUND_EVENT_HANDOVER,
                                     .words = request->verb == VERB_GIVE ? "gives its state"
                                                                         : "gets the state",
                                     contributor->position.round, contributor->position.version,
                                     connection->handover_began_ns};
    }
    if (facts.words)
        tell(participant, contributor->identity.name, facts);
    return status;
}

void round_events_tell_stage(const struct contributor *contributor, enum stage stage) {
    struct member_connection *connection = contributor->owner;
    if (connection->told_stage == stage_name(stage))
        return;
    connection->told_stage = stage_name(stage);
    if (stage == STAGE_SEEKING || !connection->handover_began_ns)
        connection->handover_began_ns = clock_now_ns();
    tell(contributor->participant, contributor->identity.name,
         (struct round_facts){ROUND_EVENT_STAGE, .words = stage_name(stage),
                              contributor->participant->head.round});
}

/* Of the conditions for closing, the one that was met last. */
static const char *name_cause(const struct participant *participant,
                              const struct receipt *receipt) {
    uint32_t answers = 0;
    for (const gradbus_share *share = receipt->shares;
         share < receipt->shares + receipt->share_count; share++)
        answers += share->gradients || share->skips || share->rejected;
    bool has_spare_answer = receipt->gradients + receipt->rejected + receipt->skips > answers ||
                            answers - 1.0 >= receipt->members * participant->terms.quorum;
    return has_spare_answer && participant->tuning.batch_size > 1 ? "the batch size"
           : answers < receipt->members                           ? "the quorum"
                                                                  : "all members' answers";
}

static void tell_round(const struct instance *instance, uint64_t began_ns) {
    const struct participant *participant = &instance->participant;
    const struct closing *closing = &instance->closings[participant->head.round % ROUND_WINDOW];
    struct round_facts facts = {ROUND_EVENT_ROUND, .words = "unknown", participant->head.round,
                                .began_ns = began_ns};
    const struct receipt *receipt =
        list_is_empty(&participant->results)
            ? NULL
            : CONTAINER_OF(participant->results.previous, struct result, link)->receipt;
    if (receipt && receipt->position.round == facts.round) {
        facts.words = name_cause(participant, receipt);
        facts.amount = receipt->samples;
        facts.is_void = receipt->outcome != GRADBUS_VALID;
    }
    if (closing->round == facts.round) {
        facts.closed_ns = closing->ns;
        facts.words = closing->has_expired ? "the deadline" : facts.words;
    }
    tell(participant, NULL, facts);
}

void round_events_review(struct instance *instance, uint64_t began_ns) {
    const struct participant *participant = &instance->participant;
    if (began_ns)
        tell_round(instance, began_ns);
    for (uint32_t index = 0;
         index < ROUND_WINDOW && participant->head.round + index < participant->closed_through;
         index++) {
        uint64_t round = participant->head.round + 1 + index;
        struct closing *closing = &instance->closings[round % ROUND_WINDOW];
        if (closing->round != round)
            *closing = (struct closing){round, clock_now_ns(), participant->expired >> index & 1};
    }
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->owner)
            round_events_tell_stage(contributor, contributor->stage);
}

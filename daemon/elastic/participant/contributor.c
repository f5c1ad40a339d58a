#include "daemon/elastic/participant/contributor.h"

#include <stdlib.h>

#include "collective/terms.h"
#include "daemon/elastic/participant/ancestry.h"
#include "daemon/elastic/participant/handover.h"
#include "daemon/elastic/participant/node_status.h"
#include "daemon/elastic/participant/participant.h"
#include "daemon/elastic/participant/slots.h"
#include "daemon/elastic/receipt.h"
#include "kernels/weighted_sum.h"

_Static_assert((int)MAX_CONTRIBUTORS <= (int)WEIGHTED_SUM_MOST_SOURCES,
               "one weighted sum takes them all");

static int find_site(struct participant *participant, const struct gpu_id *gpu) {
    if (!participant->terms.is_on_gpu)
        return HOST_SITE;
    for (uint32_t site = HOST_SITE + 1; site < participant->site_count; site++)
        if (memcmp(&participant->gpus[site], gpu, sizeof *gpu) == 0)
            return (int)site;
    if (participant->site_count == MAX_SITES)
        return ERROR(GRADBUS_ELIMIT, "an accumulator uses at most %d GPUs of a node",
                     MAX_SITES - 1);
    participant->gpus[participant->site_count] = *gpu;
    return (int)participant->site_count++;
}

static int check_member_limits(const struct participant *participant) {
    if (participant->contributor_count == MAX_CONTRIBUTORS)
        return ERROR(GRADBUS_ELIMIT,
                     "an accumulator has at most %d members on a node, with the dead whose "
                     "gradients are still in a round",
                     MAX_CONTRIBUTORS);
    if (participant->cluster_status.awake + participant->contributor_count >= MAX_MEMBERS)
        return ERROR(GRADBUS_ELIMIT, "an accumulator has at most %d members", MAX_MEMBERS);
    return 0;
}

static void insert_in_order(struct participant *participant, struct contributor *contributor) {
    gradbus_share own = slots_share(contributor);
    struct list *place = &participant->contributors;
    FOR_EACH_CONTRIBUTOR (other, participant) {
        gradbus_share share = slots_share(other);
        if (share_order(&own, &share) < 0) {
            place = &other->link;
            break;
        }
    }
    list_append(place, &contributor->link);
    participant->contributor_count++;
}

int contributor_new(struct participant *participant, const struct enrolment *enrolment, void *owner,
                    struct contributor **created) {
    int status = check_member_limits(participant);
    int site = status < 0 ? status : find_site(participant, &enrolment->gpu);
    if (site < 0)
        return site;
    struct contributor *contributor = *created = malloc(sizeof *contributor);
    if (!contributor)
        return ERROR_NO_MEMORY();
    *contributor = (struct contributor){
        .participant = participant,
        .owner = owner,
        .identity = enrolment->identity,
        .site = (uint32_t)site,
        .numa_node = enrolment->numa_node,
        .wants_zeros = enrolment->wants_zeros,
        .position = enrolment->position,
        .last_membership = enrolment->last_membership,
        .last_seen = enrolment->last_seen,
        .serial = ++participant->last_serial,
    };
    tuning_merge(&participant->tuning, &enrolment->tuning, false);
    insert_in_order(participant, contributor);
    handover_seek(contributor);
    return 0;
}

void contributor_leave_behind(struct contributor *contributor) {
    if (contributor_gets_results(contributor))
        contributor->stage = STAGE_ADRIFT;
}

static void deactivate(struct contributor *contributor, enum stage stage) {
    contributor_leave_behind(contributor);
    contributor->stage = stage;
    if (contributor->owner)
        contributor->participant->port->revoke(contributor);
    contributor->participant->may_trim = true;
    round_buffer_drop(contributor->participant, &contributor->state);
    round_buffer_drop(contributor->participant, &contributor->snapshot);
}

void contributor_detach(struct contributor *contributor) {
    contributor->owner = NULL;
    deactivate(contributor, STAGE_GONE);
}

void contributor_free(struct contributor *contributor) {
    struct participant *participant = contributor->participant;
    contributor_detach(contributor);
    slots_deinit(contributor);
    if (participant->candidate == contributor)
        participant->candidate = NULL;
    participant->contributor_count--;
    list_remove(&contributor->link);
    free(contributor);
}

void contributor_fail(struct contributor *contributor, int status) {
    if (status == 0 || contributor->stage == STAGE_GONE)
        return;
    contributor->failure = status;
    contributor->reason = error_save();
    contributor->participant->failed_members++;
    deactivate(contributor, STAGE_GONE);
}

int contributor_failure(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    if (contributor->failure || participant->failure)
        error_restore(contributor->failure ? &contributor->reason : &participant->reason);
    return contributor->failure ? contributor->failure : participant->failure;
}

/* The member has applied its pinned result. An eviction may have spoilt the member's model in two
 * ways: the result's memory was reused, which clears the pin, or the member was working on a copy
 * of the result in a slot that has been emptied. */
static void release_result(struct contributor *contributor, const struct member_request *request) {
    bool has_lost_slot = (uint32_t)request->slot < contributor->slot_count &&
                         contributor->slots[request->slot].state == SLOT_EMPTIED;
    bool is_valid = request->stamp && contributor->pin.position.stamp == request->stamp &&
                    !(has_lost_slot && contributor->pin.replicas);
    contributor->position = is_valid ? contributor->pin.position : (struct position){0};
    contributor->cursor = contributor->position.round;
    memset(&contributor->pin, 0, sizeof contributor->pin);
    if (!is_valid)
        contributor_leave_behind(contributor);
}

static int restore_model(struct contributor *contributor, const struct member_request *request) {
    if (request->value > MAX_VERSION || !request->stamp)
        return ERROR(GRADBUS_EPROTOCOL, "it claimed a model that cannot be");
    contributor_leave_behind(contributor);
    contributor->position =
        position_brought(request->value, request->stamp, request->is_on_purpose);
    ancestry_restart(contributor);
    return 0;
}

static int dispatch_request(struct contributor *contributor, const struct member_request *request) {
    switch (request->verb) {
    case VERB_LOOK:
    case VERB_MAP:
        return 0;
    case VERB_SUBMIT:
        return slots_submit(contributor, request->slot, request->value);
    case VERB_SKIP:
        slots_skip(contributor);
        return 0;
    case VERB_RELEASE:
        release_result(contributor, request);
        return 0;
    case VERB_ALLOCATE_SNAPSHOT:
        return handover_allocate_snapshot(contributor, request->value);
    case VERB_GIVE:
        handover_give(contributor);
        return 0;
    case VERB_LOADED:
        handover_confirm(contributor, request->value);
        return 0;
    case VERB_RESTORE:
        return restore_model(contributor, request);
    case VERB_BATCH_SIZE:
    case VERB_PARALLEL:
        return tuning_change(&contributor->participant->tuning, request->verb, request->value);
    default:
        return ERROR(GRADBUS_EPROTOCOL, "it made a request of type %u", request->verb);
    }
}

enum request_effect contributor_foresee_request(const struct contributor *contributor,
                                                const struct member_request *request) {
    bool is_usual = contributor->stage == STAGE_IN_STEP && !request->is_deferred;
    for (uint32_t index = 0; index < contributor->slot_count; index++)
        is_usual &= contributor->slots[index].state != SLOT_EMPTIED;
    uint32_t verb = request->verb;
    if (is_usual && (verb == VERB_LOOK || verb == VERB_MAP) && !request->awaits_slot)
        return EFFECT_NONE;
    return is_usual && (verb == VERB_LOOK || verb == VERB_SUBMIT || verb == VERB_SKIP ||
                        verb == VERB_RELEASE)
               ? EFFECT_ROUTINE
               : EFFECT_ANY;
}

int contributor_handle_request(struct contributor *contributor,
                               const struct member_request *request) {
    contributor->last_request = *request;
    contributor->deferred_member_requests += request->is_deferred != 0;
    /* The answer carries the whole view, so the doorbell need not ring. */
    contributor->is_notified |= !request->is_deferred;
    if (contributor->failure || contributor->participant->failure)
        return 0;
    int status = dispatch_request(contributor, request);
    if (request->verb >= VERB_SUBMIT && request->verb <= VERB_RESTORE)
        contributor->evict_at_ns = 0;
    if (!contributor_gets_results(contributor) && !request->is_reading)
        handover_seek(contributor);
    if (contributor->stage != STAGE_EVICTED)
        slots_take_back(contributor, request->busy_slots);
    return status;
}

static bool holds_others_up(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    if (contributor->stage == STAGE_CATCHING_UP)
        return contributor->position.round < participant->head.round;
    if (contributor->stage != STAGE_IN_STEP)
        return contributor->stage == STAGE_OFFERED || contributor->stage == STAGE_ADRIFT;
    uint64_t open = participant->closed_through - participant->head.round;
    bool is_awaited = participant->cluster_status.is_awaited &&
                      open < participant->tuning.parallel &&
                      !contribution_has_answered(&contributor->contributions[open]);
    return node_status_lags(contributor) || handover_is_asked(contributor) ||
           (participant_is_current(participant) && is_awaited);
}

static bool has_other_members(const struct contributor *contributor) {
    FOR_EACH_CONTRIBUTOR (other, contributor->participant)
        if (other != contributor && other->stage < STAGE_EVICTED)
            return true;
    return contributor->participant->cluster_status.awake > 0;
}

static void update_eviction_timer(struct contributor *contributor) {
    bool is_timed = holds_others_up(contributor) && has_other_members(contributor);
    if (!is_timed)
        contributor->evict_at_ns = 0;
    contributor->is_overdue =
        is_timed && participant_has_timed_out(contributor->participant, &contributor->evict_at_ns);
}

/* An eviction takes memory that the member may be reading, which spoils its model. So one member
 * that is in step must always remain. Across nodes the round coordinator says which one, or two
 * nodes could evict their last members at the same time. */
static bool may_evict(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    if (contributor == participant->candidate)
        return participant_is_current(participant) &&
               participant->cluster_status.may_evict_candidate;
    return participant->candidate || participant->cluster_status.in_step;
}

static void evict(struct contributor *contributor) {
    struct participant *participant = contributor->participant;
    deactivate(contributor, STAGE_EVICTED);
    contributor->is_reserved = false;
    contributor->serial = ++participant->last_serial;
    participant->port->evicted(contributor);
}

static bool is_settled(const struct contributor *contributor) {
    for (uint32_t index = 0; index < ROUND_WINDOW; index++)
        if (contribution_is_listed(&contributor->contributions[index]))
            return false;
    return true;
}

void contributors_advance(struct participant *participant) {
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        if (!contributor->owner && is_settled(contributor))
            contributor_free(contributor);
        else
            update_eviction_timer(contributor);
    }
    node_status_nominate(participant);
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->is_overdue && may_evict(contributor))
            evict(contributor);
}

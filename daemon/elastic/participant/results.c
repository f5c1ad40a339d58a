#include "daemon/elastic/participant/results.h"

#include <stdlib.h>

#include "daemon/elastic/participant/handover.h"
#include "daemon/elastic/participant/reserve.h"
#include "daemon/elastic/participant/slots.h"
#include "daemon/elastic/participant/summing.h"

enum { SPARES_KEPT = 2 };

#define FOR_EACH_RESULT(name, participant) \
    LIST_FOR_EACH_OF (struct result, name, &(participant)->results)
#define FOR_EACH_SPARE(name, participant) \
    LIST_FOR_EACH_OF (struct replica_set, name, &(participant)->spare_replica_sets)

/* The spare that was used last is reused first, since it may still be in the CPU's caches. */
void results_take_back(struct participant *participant, struct replica_set **replicas) {
    if (*replicas)
        list_append(participant->spare_replica_sets.next, &(*replicas)->link);
    *replicas = NULL;
}

static void result_free(struct participant *participant, struct result *result) {
    list_remove(&result->link);
    results_take_back(participant, &result->replicas);
    free(result->receipt);
    free(result);
}

void results_deinit(struct participant *participant) {
    FOR_EACH_RESULT (result, participant)
        result_free(participant, result);
    FOR_EACH_SPARE (replicas, participant) {
        replica_set_deinit(participant, replicas);
        free(replicas);
    }
}

static bool is_pinned(const struct participant *participant, const struct replica_set *replicas) {
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->pin.replicas == replicas && contributor->stage < STAGE_EVICTED)
            return true;
    return false;
}

/* Clears evicted members' pins on a spare replica set. Returns false, and does nothing, if another
 * member may be reading the set. */
static bool take_from_evicted(const struct participant *participant,
                              const struct replica_set *replicas) {
    if (is_pinned(participant, replicas))
        return false;
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->pin.replicas == replicas)
            memset(&contributor->pin, 0, sizeof contributor->pin);
    return true;
}

struct replica_set *results_add_spare(struct participant *participant) {
    struct replica_set *replicas = participant_allocate(participant, sizeof *replicas);
    if (replicas) {
        list_append(&participant->replica_sets, &replicas->sibling);
        list_append(&participant->spare_replica_sets, &replicas->link);
    }
    return replicas;
}

static struct replica_set *find_replica_set(struct participant *participant, uint32_t site) {
    for (int needs_pages = 1; needs_pages >= 0; needs_pages--)
        FOR_EACH_SPARE (replicas, participant)
            if ((!needs_pages || replica_set_has_pages(replicas, site)) &&
                take_from_evicted(participant, replicas))
                return replicas;
    return results_add_spare(participant);
}

static void free_read_results(struct participant *participant) {
    uint64_t cursor = participant->head.round;
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor_gets_results(contributor))
            cursor = MIN(cursor, contributor->cursor);
    FOR_EACH_RESULT (result, participant) {
        if (result->receipt->position.round > cursor)
            break;
        result_free(participant, result);
    }
}

/* Keeps at most `backlog` results for the member. A member is not left behind by a round that it
 * has answered, since no other member might be there to apply the result. */
static void limit_backlog(struct contributor *contributor, uint64_t backlog) {
    uint64_t round = contributor->participant->head.round;
    if (!contributor_gets_results(contributor) || contributor->last_answered >= round ||
        round - contributor->cursor <= backlog)
        return;
    if (contributor->stage == STAGE_SEEKING) {
        contributor->cursor = round - backlog;
        return;
    }
    if (contributor->stage == STAGE_CATCHING_UP)
        handover_note_miss(contributor);
    contributor_leave_behind(contributor);
}

static void trim_site(struct participant *participant, uint32_t site, uint32_t kept) {
    uint32_t reserved = reserve_result_count(participant, site);
    uint32_t total = 0;
    FOR_EACH_REPLICA_SET (replicas, participant)
        total += replica_set_has_pages(replicas, site);
    uint32_t spares = 0;
    /* Members on GPUs do not read the host's copy. */
    bool is_read = site != HOST_SITE || !participant->terms.is_on_gpu;
    FOR_EACH_SPARE (replicas, participant)
        if (total > reserved && replica_set_has_pages(replicas, site) &&
            (++spares > kept || !reserved) && replica_set_is_idle(replicas) &&
            (!is_read || take_from_evicted(participant, replicas)))
            total -= round_buffer_empty(participant, replicas->copies[site]);
}

void results_trim(struct participant *participant, uint32_t kept) {
    for (uint32_t site = 0; site < participant->site_count; site++)
        trim_site(participant, site, kept);
}

/* The others wait once for a newcomer that has tried to catch up. If the newcomer fails again it is
 * refused; otherwise the model would be handed to it again and again. */
void results_shorten_backlog(struct participant *participant, const struct round_buffer *failed) {
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        if (contributor->stage == STAGE_IN_STEP) {
            limit_backlog(contributor, participant->tuning.parallel);
        } else if (contributor_gets_results(contributor) &&
                   contributor->cursor < participant->head.round) {
            contributor->ceiling = MIN(contributor->ceiling, participant->head.round);
            if (contributor->ceiling_state == CEILING_NONE)
                limit_backlog(contributor, 0);
            else if (contributor->ceiling_state == CEILING_SPENT)
                contributor_fail(contributor, round_buffer_failure(failed));
        }
        if (contributor->stage == STAGE_ADRIFT && contributor->may_lose_pin &&
            contributor->pin.replicas) {
            participant->port->revoke(contributor);
            memset(&contributor->pin, 0, sizeof contributor->pin);
        }
    }
    free_read_results(participant);
}

bool results_swap_spare(struct participant *participant, struct round_buffer **needed) {
    struct round_buffer *failed = *needed;
    bool is_for_result = false;
    FOR_EACH_REPLICA_SET (replicas, participant)
        is_for_result |= needed == &replicas->copies[failed->site];
    FOR_EACH_SPARE (replicas, participant) {
        struct round_buffer **spare = &replicas->copies[failed->site];
        if (is_for_result && replica_set_has_pages(replicas, failed->site) &&
            replica_set_is_idle(replicas) && take_from_evicted(participant, replicas)) {
            *needed = *spare;
            *spare = failed;
            round_buffer_forget_failure(failed);
            return true;
        }
    }
    return false;
}

bool results_are_being_read(const struct participant *participant) {
    FOR_EACH_SPARE (replicas, participant)
        if (is_pinned(participant, replicas) || !replica_set_is_idle(replicas))
            return true;
    return !list_is_empty(&participant->results);
}

struct round_buffer *results_get_destination(struct participant *participant,
                                             struct replica_set **replicas, uint32_t site) {
    if (!*replicas && (*replicas = find_replica_set(participant, site)))
        list_remove(&(*replicas)->link);
    return *replicas ? replica_set_get_destination(participant, *replicas, site) : NULL;
}

static void pass_round(struct participant *participant, enum fate fate) {
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        slots_settle(contributor, fate);
    summing_abandon(participant);
    participant->expired >>= 1;
    uint64_t *offered = participant->offered_samples;
    memmove(offered, offered + 1, (ROUND_WINDOW - 1) * sizeof *offered);
    offered[ROUND_WINDOW - 1] = 0;
    participant->head.round++;
}

/* The leader lags only if all members do. The rounds that still end were then answered by members
 * that have gone, and must not leave the last holder of the model behind. */
static void limit_backlogs(struct participant *participant, uint64_t leader) {
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        uint64_t extra = contributor->identity.id == leader ? participant->tuning.parallel : 0;
        limit_backlog(contributor, participant_backlog(participant) + extra);
    }
}

static void publish_result(struct participant *participant, uint64_t leader) {
    struct attempt *attempt = &participant->attempt;
    struct result *result = participant_allocate(participant, sizeof *result);
    if (!result)
        return;
    *result = (struct result){.receipt = attempt->receipt, .replicas = attempt->result};
    attempt->receipt = NULL;
    attempt->result = NULL;
    list_append(&participant->results, &result->link);
    pass_round(participant, result->replicas ? FATE_COUNTED : FATE_VOIDED);
    participant->head = result->receipt->position;
    limit_backlogs(participant, leader);
    free_read_results(participant);
}

/* What became of this node's gradients in an attempt whose end it missed. They cannot have counted
 * unless the node had been ordered to exchange its sum. */
static enum fate fate_of_attempt(const struct participant *participant,
                                 const struct cluster_status *cluster_status) {
    const struct attempt *attempt = &participant->attempt;
    uint32_t outcome = cluster_status->ruled_stamp == attempt->stamp ? cluster_status->outcome
                                                                     : ATTEMPT_OUTCOME_UNKNOWN;
    if (attempt->receipt &&
        (outcome == ATTEMPT_OUTCOME_COMMITTED || cluster_status->position.stamp == attempt->stamp))
        return attempt->receipt->outcome == GRADBUS_VALID ? FATE_COUNTED : FATE_VOIDED;
    /* Another round coordinator may have adopted the earlier attempt's result. */
    if (attempt->follows_order &&
        cluster_status->model_epoch != participant->cluster_status.model_epoch)
        return FATE_LOST;
    return attempt->receipt && outcome == ATTEMPT_OUTCOME_UNKNOWN && participant->has_been_away
               ? FATE_LOST
               : FATE_LATE;
}

static void skip_to_head(struct participant *participant,
                         const struct cluster_status *cluster_status) {
    /* Within one model epoch, gradients for the rounds after the new head can still count. */
    bool is_ahead = cluster_status->model_epoch == participant->cluster_status.model_epoch &&
                    cluster_status->position.round > participant->head.round;
    uint64_t missed =
        is_ahead ? cluster_status->position.round - participant->head.round : ROUND_WINDOW;
    pass_round(participant, fate_of_attempt(participant, cluster_status));
    for (uint32_t index = 1; index < MIN(missed, ROUND_WINDOW); index++)
        pass_round(participant, FATE_LATE);
    FOR_EACH_RESULT (result, participant)
        result_free(participant, result);
    round_buffer_drop(participant, &participant->snapshot.buffer);
    participant->head = cluster_status->position;
    participant->started_through = participant->head.round;
    participant->closed_through =
        MAX(is_ahead ? participant->closed_through : 0, participant->head.round);
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        if (contributor->stage == STAGE_SEEKING)
            handover_seek(contributor);
        else
            contributor_leave_behind(contributor);
    }
}

void results_follow(struct participant *participant, const struct cluster_status *cluster_status) {
    uint64_t stamp = cluster_status->position.stamp;
    if (stamp == participant->attempt.stamp && participant->attempt.phase == PHASE_HELD)
        publish_result(participant, cluster_status->leader.id);
    else if (!positions_match(cluster_status->position, participant->head))
        skip_to_head(participant, cluster_status);
    participant->head.origin = cluster_status->position.origin;
}

const struct result *results_next(const struct contributor *contributor) {
    if (!contributor_reads_results(contributor))
        return NULL;
    /* From the newest, which is where most readers are. */
    const struct list *head = &contributor->participant->results;
    for (struct list *link = head->previous; link != head; link = link->previous) {
        const struct result *result = CONTAINER_OF(link, struct result, link);
        if (result->receipt->position.round <= contributor->cursor + 1)
            return result->receipt->position.round > contributor->cursor ? result : NULL;
    }
    return NULL;
}

void results_advance(struct participant *participant) {
    free_read_results(participant);
    if (participant->may_trim)
        results_trim(participant, SPARES_KEPT);
    participant->may_trim = false;
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        const struct result *result = results_next(contributor);
        if (result && result->replicas)
            replica_set_fetch(participant, result->replicas, contributor->site);
    }
}

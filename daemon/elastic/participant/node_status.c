#include "daemon/elastic/participant/node_status.h"

#include "daemon/elastic/precedence.h"

uint32_t node_status_members(const struct participant *participant) {
    return participant->cluster_status.in_step + participant->node_status.in_step;
}

struct last_membership node_status_last_membership(const struct participant *participant) {
    return (struct last_membership){participant->cluster_status.incarnation,
                                    participant->cluster_status.members +
                                        participant->node_status.members};
}

bool node_status_is_leader(const struct contributor *contributor) {
    return contributor->stage == STAGE_IN_STEP &&
           contributor->participant->cluster_status.leader.id == contributor->identity.id;
}

bool node_status_lags(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    return participant->head.round - contributor->position.round > participant->tuning.parallel;
}

static int fitness_of(const struct contributor *contributor) {
    if (contributor->stage != STAGE_IN_STEP)
        return FITNESS_NONE;
    return contributor->is_overdue
               ? FITNESS_OVERDUE
               : FITNESS_AWAKE + !node_status_lags(contributor) + !contributor->withholds_state;
}

/* Members reach each version at slightly different times, so a candidate stays until it lags. */
void node_status_nominate(struct participant *participant) {
    struct contributor *best = participant->candidate && fitness_of(participant->candidate)
                                   ? participant->candidate
                                   : NULL;
    FOR_EACH_CONTRIBUTOR (other, participant) {
        int margin = fitness_of(other) - (best ? fitness_of(best) : 0);
        if (margin > 0 || (margin == 0 && best && node_status_lags(best) &&
                           other->position.round > best->position.round))
            best = other;
    }
    participant->candidate = best;
}

static void count_contributions(const struct contributor *contributor,
                                struct node_status *node_status) {
    for (uint32_t index = 0; index < ROUND_WINDOW; index++) {
        const struct contribution *contribution = &contributor->contributions[index];
        struct tally *tally = &node_status->tallies[index];
        tally->answers += contribution_has_answered(contribution);
        tally->members +=
            contribution_has_answered(contribution) || contributor->stage == STAGE_IN_STEP;
        tally->has_gradients |= contribution_has_gradients(contribution);
        tally->has_expired = contributor->participant->expired >> index & 1;
    }
}

static void count_member(const struct contributor *contributor, struct node_status *node_status) {
    node_status->members += contributor->stage != STAGE_GONE;
    node_status->awake += contributor->stage < STAGE_EVICTED;
    node_status->in_step += contributor->stage == STAGE_IN_STEP;
    node_status->holders += contributor_holds_model(contributor);
    if (contributor->stage != STAGE_GONE && contributor->last_membership.members) {
        node_status->returned++;
        if (contributor->last_membership.members > node_status->last_membership.members)
            node_status->last_membership = contributor->last_membership;
    }
    if (contributor->ceiling_state == CEILING_SET && contributor_gets_results(contributor))
        node_status->ceiling = MIN(node_status->ceiling, contributor->ceiling);
    node_status->seekers += contributor_wants_model(contributor);
    if (contributor_wants_model(contributor))
        node_status->floor = MAX(node_status->floor, contributor->cursor);
}

static void count_model(const struct contributor *contributor, struct node_status *node_status) {
    struct position own = contributor->position;
    if (contributor->stage == STAGE_GONE ||
        (contributor->ancestry == ANCESTRY_CONFLICTS && !contributor->participant->vacancy.is_lost))
        return;
    if (!participant_is_current(contributor->participant))
        node_status->seen = better_of(node_status->seen, contributor->last_seen.position);
    if (contributor->stage == STAGE_SEEKING) {
        struct position *best = !position_was_common(own) && position_is_from_checkpoint(own)
                                    ? &node_status->checkpoint
                                    : &node_status->claim;
        /* A newcomer's own model counts only once the newcomer has got its memory. */
        if (position_was_common(own) || contributor->is_reserved)
            *best = better_of(*best, own);
    } else if (!contributor_gets_results(contributor)) {
        /* The member may be applying the result that it was last shown. */
        struct position reached = contributor->pin.position.stamp ? contributor->pin.position : own;
        if (position_is_better(reached, node_status->adrift)) {
            node_status->adrift = reached;
            node_status->holder = contributor->identity;
        }
    } else if (contributor->stage != STAGE_IN_STEP && !node_status->holder.id) {
        node_status->holder = contributor->identity;
    }
}

void node_status_send(struct participant *participant) {
    const struct attempt *attempt = &participant->attempt;
    struct node_status node_status = {
        .head = {MESSAGE_NODE_STATUS, .id = participant->id},
        .key = participant->key,
        .terms = participant->terms,
        .tuning = participant->tuning,
        .model_epoch = participant->cluster_status.model_epoch,
        .position = participant->head,
        .closed_through = participant->closed_through,
        .ballot = attempt->ballot,
        .stamp = attempt->stamp,
        .held = attempt->phase == PHASE_HELD ? attempt->receipt->position : (struct position){0},
        .broken_topology = participant->broken_topology,
        .ceiling = UINT64_MAX,
        .snapshot_transfer = participant->last_arrival,
    };
    if (participant->snapshot.buffer)
        node_status.snapshot =
            (struct snapshot){participant->snapshot.buffer->id, participant->snapshot.buffer->bytes,
                              participant->snapshot.position};
    for (uint32_t index = 0; index < ROUND_WINDOW; index++)
        node_status.tallies[index].samples = participant->offered_samples[index];
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        if (participant_is_current(participant) &&
            !position_outranks(contributor->position, participant->head))
            contributor->last_membership = (struct last_membership){0};
        count_member(contributor, &node_status);
        count_model(contributor, &node_status);
        count_contributions(contributor, &node_status);
    }
    node_status_nominate(participant);
    if (participant->candidate) {
        node_status.candidate = participant->candidate->identity;
        node_status.fitness = (uint64_t)fitness_of(participant->candidate);
    }
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): a false difference does no harm
    if (memcmp(&node_status, &participant->node_status, sizeof node_status) == 0)
        return;
    participant->node_status = node_status;
    participant_send(participant, &node_status.head, sizeof node_status);
}

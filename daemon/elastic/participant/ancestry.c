#include "daemon/elastic/participant/ancestry.h"

#include "daemon/elastic/precedence.h"

/* Whether the common model began from nothing while the member knows of a trained one. */
static bool knows_of_better_model(const struct contributor *contributor) {
    struct position seen = contributor->last_seen.position;
    struct position head = contributor->participant->head;
    return !position_is_from_checkpoint(head) && position_began_later(head, seen) &&
           position_outranks(seen, head);
}

static enum ancestry compare_with_common_model(struct contributor *contributor) {
    struct participant *participant = contributor->participant;
    if (contributor->stage != STAGE_SEEKING ||
        positions_match(contributor->position, participant->head))
        return ANCESTRY_FOLLOWS;
    if (position_outranks(contributor->position, participant->head))
        return ANCESTRY_OUTRANKS;
    if (positions_conflict(contributor->position, participant->head))
        return ANCESTRY_CONFLICTS;
    if (!knows_of_better_model(contributor))
        return ANCESTRY_FOLLOWS;
    /* The member that holds the trained model may still return. */
    return participant_has_timed_out(participant, &contributor->better_model_wait_end_ns)
               ? ANCESTRY_KNOWS_OF_LOSS
               : ANCESTRY_AWAITS_BETTER;
}

/* Each count can only be too high: the first if `old` is from this model epoch, as when a newcomer
 * has heard of it from the others, and the second if the head has many more branches. */
static uint64_t count_lost(const struct participant *participant, struct position old) {
    return MIN(position_versions_lost(old, participant->cluster_status.first),
               position_versions_lost(old, participant->head));
}

static void note_common_model(struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    const struct cluster_status *cluster_status = &participant->cluster_status;
    struct last_seen_model *seen = &contributor->last_seen;
    if (seen->model_epoch != cluster_status->model_epoch) {
        bool was_there =
            seen->incarnation == cluster_status->incarnation ||
            (!seen->model_epoch && contributor->position.stamp == cluster_status->first.stamp);
        uint64_t lost = MAX(was_there ? cluster_status->lost_versions : 0,
                            count_lost(participant, seen->position));
        if (seen->model_epoch && position_was_common(contributor->position))
            lost = MAX(lost, count_lost(participant, contributor->position));
        contributor->lost_versions += lost;
    }
    *seen = (struct last_seen_model){cluster_status->incarnation, cluster_status->model_epoch,
                                     participant->head};
    contributor->better_model_wait_end_ns = 0;
}

/* While the round coordinator names no common model, every member learns of the best one that this
 * node has known. Otherwise a newcomer could start from nothing once the others have gone. */
static void share_last_seen(struct participant *participant) {
    struct position best = participant->vacancy.newest;
    if (position_outranks(participant->head, best))
        best = participant->head;
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (contributor->stage != STAGE_GONE &&
            position_outranks(contributor->last_seen.position, best))
            best = contributor->last_seen.position;
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        if (position_outranks(best, contributor->last_seen.position))
            contributor->last_seen.position = best;
}

void ancestry_review(struct participant *participant) {
    if (!participant_is_current(participant)) {
        share_last_seen(participant);
        return;
    }
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        /* A member that was left behind may hold a model that outranks the next common one. */
        if (!contributor_gets_results(contributor))
            continue;
        /* A conflict remains when the common model passes the member's version. It ends only if the
         * member's model becomes the common one. */
        if (contributor->ancestry == ANCESTRY_CONFLICTS &&
            contributor->position.origin.began_ns != participant->head.origin.began_ns)
            continue;
        contributor->ancestry = compare_with_common_model(contributor);
        if (contributor->ancestry == ANCESTRY_FOLLOWS)
            note_common_model(contributor);
    }
}

/* A checkpoint that is loaded after a model was lost counts as a version of that model, and so
 * outranks any model that has begun from nothing since. Loading version 0 gives up the lost
 * model. */
void ancestry_restart(struct contributor *contributor) {
    struct position *own = &contributor->position;
    if (contributor->ancestry == ANCESTRY_KNOWS_OF_LOSS && own->version)
        own->origin.began_ns = contributor->last_seen.position.origin.began_ns;
    else if (contributor->ancestry == ANCESTRY_KNOWS_OF_LOSS && position_is_from_checkpoint(*own))
        contributor->last_seen = (struct last_seen_model){0};
    contributor->ancestry = ANCESTRY_FOLLOWS;
}

enum obstacle ancestry_obstacle(const struct contributor *contributor, uint64_t *version) {
    const struct participant *participant = contributor->participant;
    if (contributor->stage != STAGE_SEEKING)
        return OBSTACLE_NONE;
    const struct vacancy *vacancy = &participant->vacancy;
    if (vacancy->is_lost) {
        *version = vacancy->newest.version;
        return position_may_stand_in(contributor->position, vacancy->newest) ? OBSTACLE_NONE
                                                                             : OBSTACLE_MODEL_LOST;
    }
    if (contributor->ancestry == ANCESTRY_CONFLICTS) {
        *version = participant->head.version;
        return OBSTACLE_CONFLICT;
    }
    *version = contributor->last_seen.position.version;
    return contributor->ancestry == ANCESTRY_KNOWS_OF_LOSS ? OBSTACLE_MODEL_LOST : OBSTACLE_NONE;
}

#include "daemon/elastic/participant/slots.h"

#include <inttypes.h>

#include "daemon/elastic/participant/reserve.h"

static struct contribution *contribution_in(struct contributor *contributor, uint64_t round) {
    return &contributor->contributions[round - contributor->participant->head.round - 1];
}

static bool is_batch_short(const struct participant *participant, uint64_t index) {
    uint64_t samples = participant->cluster_status.samples[index];
    return samples + participant->offered_samples[index] < participant->tuning.batch_size;
}

/* The last round for which the member's model is new enough. */
static uint64_t last_reachable_round(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    return MIN(contributor->position.round, participant->head.round) + participant->tuning.parallel;
}

/* The first open round that wants a gradient from the member, or 0. */
static uint64_t find_wanting_round(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    for (uint64_t round = participant->closed_through + 1;
         round <= last_reachable_round(contributor); round++) {
        uint64_t index = round - participant->head.round - 1;
        if (!contribution_has_answered(&contributor->contributions[index]) ||
            is_batch_short(participant, index))
            return round;
    }
    return 0;
}

bool slots_are_wanted(const struct contributor *contributor) {
    return contributor->stage == STAGE_IN_STEP &&
           participant_is_current(contributor->participant) &&
           contributor->participant->cluster_status.is_open && find_wanting_round(contributor);
}

/* The round that takes the member's gradient or skip, or 0 if that is late. A gradient that was
 * wanted when the member began it is taken even if the batch is full by now. */
static uint64_t find_accepting_round(const struct contributor *contributor, uint64_t staleness) {
    uint64_t open = contributor->participant->closed_through + 1;
    if (contributor->stage != STAGE_IN_STEP || open > last_reachable_round(contributor) + staleness)
        return 0;
    uint64_t round = find_wanting_round(contributor);
    /* A second gradient in a round needs memory for their sum. */
    for (uint64_t other = open; !round && other <= last_reachable_round(contributor); other++)
        if (!contribution_has_gradients(
                &contributor->contributions[other - contributor->participant->head.round - 1]))
            round = other;
    return round || !participant_takes_several(contributor->participant) ? round : open;
}

static int refuse_late(struct contributor *contributor, bool was_in_step) {
    const struct participant *participant = contributor->participant;
    contributor->fates.late++;
    contribution_in(contributor, participant->closed_through + 1)->share.late++;
    return ERROR(GRADBUS_ELATE,
                 "the gradient is late and does not count: %s; it is for version %" PRIu64
                 ", and the current version is %" PRIu64,
                 was_in_step ? "its round has closed"
                             : "the rounds have gone on without this member",
                 contributor->position.version, participant->head.version);
}

int slots_submit(struct contributor *contributor, int32_t index, uint64_t batch_size) {
    struct slot *slot =
        (uint32_t)index < contributor->slot_count ? &contributor->slots[index] : NULL;
    if (!slot || (slot->state != SLOT_FREE && slot->state != SLOT_EMPTIED) || !batch_size ||
        batch_size > MAX_BATCH_SIZE)
        return ERROR(GRADBUS_EPROTOCOL, "it submitted a slot or a batch size that it cannot have");
    uint64_t round = find_accepting_round(contributor, contributor->participant->terms.staleness);
    if (!round || slot->state == SLOT_EMPTIED) {
        bool was_in_step = contributor->stage == STAGE_IN_STEP && slot->state != SLOT_EMPTIED;
        slot->state = SLOT_DIRTY;
        return refuse_late(contributor, was_in_step);
    }
    *slot = (struct slot){slot->buffer, SLOT_SUBMITTED, !contributor->participant->terms.screens,
                          round,        batch_size,     ++contributor->submissions};
    struct contribution *contribution = contribution_in(contributor, round);
    contribution->share.gradients++;
    contribution->share.samples += batch_size;
    contribution->offered_samples += batch_size;
    contributor->participant->offered_samples[contribution - contributor->contributions] +=
        batch_size;
    contributor->last_answered = round;
    return 0;
}

void slots_skip(struct contributor *contributor) {
    uint64_t round = find_accepting_round(contributor, 0);
    if (!round)
        return;
    contribution_in(contributor, round)->share.skips++;
    contributor->last_answered = round;
}

void slots_take_back(struct contributor *contributor, uint32_t busy_slots) {
    for (uint32_t index = 0; index < contributor->slot_count; index++)
        if (contributor->slots[index].state == SLOT_EMPTIED && !(busy_slots >> index & 1))
            contributor->slots[index].state = SLOT_DIRTY;
}

static struct work_source source_of(const struct participant *participant,
                                    const struct slot *slot) {
    bool is_weighted = participant->terms.divide_by == GRADBUS_DIVIDE_BY_SAMPLES;
    return (struct work_source){slot->buffer, is_weighted ? (double)slot->batch_size : 1};
}

/* Counts the member's gradients for that round that are not yet being folded, and sets *first to
 * the slot of the earliest. */
static uint32_t find_pending(const struct contributor *contributor, uint64_t round,
                             uint32_t *first) {
    uint32_t count = 0;
    for (uint32_t index = 0; index < contributor->slot_count; index++) {
        const struct slot *slot = &contributor->slots[index];
        if ((slot->state != SLOT_SUBMITTED && slot->state != SLOT_SCREENING) ||
            slot->round != round)
            continue;
        if (!count++ || slot->serial < contributor->slots[*first].serial)
            *first = index;
    }
    return count;
}

/* Returns the member's first spare sum, which stays among the spares, or NULL if it is not
 * ready. */
static struct round_buffer **find_sum(struct contributor *contributor) {
    struct participant *participant = contributor->participant;
    struct round_buffer **sum = contributor->spare_sums;
    while (!*sum && sum < contributor->spare_sums + ROUND_WINDOW - 1)
        sum++;
    return round_buffer_need(participant, sum, contributor->site,
                             gradient_bytes(&participant->terms, true))
               ? sum
               : NULL;
}

static void fold_gradient(struct contributor *contributor, struct slot *slot) {
    struct participant *participant = contributor->participant;
    struct contribution *contribution = contribution_in(contributor, slot->round);
    struct work_source sources[] = {{contribution->sum, 1, true}, source_of(participant, slot)};
    bool is_first = !contribution->sum;
    struct round_buffer **sum = is_first ? find_sum(contributor) : &contribution->sum;
    if (!sum || (*sum)->users)
        return;
    contribution->sum = *sum;
    if (is_first)
        *sum = NULL;
    slot->state = SLOT_FOLDING;
    work_start(participant,
               &(struct work){WORK_WEIGHTED_SUM, .to = contribution->sum, .is_wide = true,
                              .divisor = 1, .source_count = 2 - is_first},
               sources + is_first);
}

static void advance_submitted(struct contributor *contributor, struct slot *slot) {
    struct participant *participant = contributor->participant;
    uint32_t first = 0;
    bool must_fold = find_pending(contributor, slot->round, &first) > 1 ||
                     contribution_in(contributor, slot->round)->sum;
    bool is_suspect =
        participant->attempt.screens_each && slot->round == participant->head.round + 1;
    if (!slot->is_screened && (must_fold || is_suspect)) {
        slot->state = SLOT_SCREENING;
        work_start(participant, &(struct work){WORK_WEIGHTED_SUM, .divisor = 1, .source_count = 1},
                   &(struct work_source){slot->buffer, 1});
    } else if (must_fold && slot == &contributor->slots[first]) {
        fold_gradient(contributor, slot);
    }
}

static void end_screening(struct contributor *contributor, struct slot *slot) {
    slot->is_screened = true;
    slot->state = slot->buffer->is_flawed ? SLOT_DIRTY : SLOT_SUBMITTED;
    if (!slot->buffer->is_flawed)
        return;
    gradbus_share *share = &contribution_in(contributor, slot->round)->share;
    share->gradients--;
    share->samples -= slot->batch_size;
    share->rejected++;
    contributor->fates.rejected++;
}

/* While the member can do nothing but read a result, zeroing would only slow that down. */
static bool may_clean_later(const struct contributor *contributor) {
    const struct participant *participant = contributor->participant;
    return contributor->stage == STAGE_IN_STEP && !contributor->last_request.awaits_slot &&
           contributor->position.round < participant->head.round &&
           last_reachable_round(contributor) <= participant->closed_through;
}

/* For a slot that holds no gradient that still counts. */
static void advance_spent(struct contributor *contributor, struct slot *slot) {
    struct participant *participant = contributor->participant;
    if (!contributor->owner) {
        round_buffer_drop(participant, &slot->buffer);
        return;
    }
    if (contributor->stage < STAGE_EVICTED)
        reserve_retry_for_member(contributor, slot->buffer);
    if (contributor->stage >= STAGE_EVICTED && round_buffer_empty(participant, slot->buffer)) {
        slot->state = SLOT_EMPTIED;
        round_buffer_forget_failure(slot->buffer);
    } else if (slot->state == SLOT_DIRTY && !may_clean_later(contributor)) {
        if (slot->buffer->has_pages && contributor->wants_zeros)
            work_start(participant, &(struct work){WORK_ZERO, .to = slot->buffer}, NULL);
        slot->state = SLOT_CLEANING;
    }
    if (slot->state == SLOT_CLEANING && round_buffer_is_ready(participant, slot->buffer))
        slot->state = SLOT_FREE;
}

static void drop_spare_sums(struct contributor *contributor) {
    for (uint32_t index = 0; index < ROUND_WINDOW; index++)
        round_buffer_drop(contributor->participant, &contributor->spare_sums[index]);
}

/* One slot for each round that the member may have a gradient in, and one to write to. */
static void add_slots(struct contributor *contributor) {
    struct participant *participant = contributor->participant;
    while (contributor->slot_count <
           participant->tuning.parallel + 1 + (participant->terms.staleness > 0)) {
        struct round_buffer *buffer = round_buffer_new(participant, contributor->site,
                                                       gradient_bytes(&participant->terms, false));
        if (!buffer)
            return;
        buffer->numa_node = contributor->numa_node;
        contributor->slots[contributor->slot_count++] = (struct slot){buffer};
    }
}

bool slots_reserve(struct contributor *contributor) {
    add_slots(contributor);
    bool has_all = !contributor->participant->failure;
    for (uint32_t index = 0; index < contributor->slot_count; index++) {
        const struct slot *slot = &contributor->slots[index];
        has_all &= slot->state == SLOT_EMPTIED || round_buffer_is_allocated(slot->buffer);
    }
    return has_all;
}

bool slots_have_idle_pages(const struct contributor *contributor) {
    for (uint32_t index = 0; index < contributor->slot_count; index++) {
        const struct slot *slot = &contributor->slots[index];
        if (slot->buffer && slot->buffer->has_pages && slot->state < SLOT_SUBMITTED)
            return true;
    }
    return false;
}

static bool is_idle(const struct slot *slot) {
    return slot->buffer && !slot->buffer->users;
}

void slots_advance(struct contributor *contributor) {
    if (contributor->stage < STAGE_EVICTED && contributor->is_reserved)
        add_slots(contributor);
    struct slot *const end = contributor->slots + contributor->slot_count;
    bool has_gradients = false;
    for (struct slot *slot = contributor->slots; slot < end; slot++) {
        if (is_idle(slot) && slot->state == SLOT_SCREENING)
            end_screening(contributor, slot);
        else if (is_idle(slot) && slot->state == SLOT_FOLDING)
            slot->state = SLOT_DIRTY;
    }
    for (struct slot *slot = contributor->slots; slot < end; slot++) {
        has_gradients |= slot->state >= SLOT_SUBMITTED;
        if (is_idle(slot) && slot->state == SLOT_SUBMITTED)
            advance_submitted(contributor, slot);
        else if (is_idle(slot) && slot->state < SLOT_SUBMITTED)
            advance_spent(contributor, slot);
    }
    if (contributor->stage >= STAGE_EVICTED && !has_gradients)
        drop_spare_sums(contributor);
}

void slots_close(struct participant *participant, uint64_t index) {
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        contributor->contributions[index].was_member = contributor->stage == STAGE_IN_STEP;
}

bool slots_have_gradients(const struct participant *participant) {
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        for (uint32_t index = 0; index < ROUND_WINDOW; index++)
            if (contributor->contributions[index].share.gradients)
                return true;
    return false;
}

gradbus_share slots_share(const struct contributor *contributor) {
    gradbus_share share = contributor->contributions->share;
    share.id = contributor->identity.id;
    memcpy(share.member, contributor->identity.name, sizeof share.member);
    return share;
}

bool slots_source(const struct contributor *contributor, struct work_source *source) {
    const struct participant *participant = contributor->participant;
    struct round_buffer *sum = contributor->contributions->sum;
    uint32_t first = 0;
    uint32_t pending = find_pending(contributor, participant->head.round + 1, &first);
    const struct slot *slot = &contributor->slots[first];
    *source = pending ? source_of(participant, slot) : (struct work_source){sum, 1, true};
    if (sum)
        return !pending && !sum->writers;
    return !pending || (pending == 1 && slot->state == SLOT_SUBMITTED &&
                        (slot->is_screened || !participant->attempt.screens_each));
}

bool slots_are_screened(const struct participant *participant) {
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        uint32_t first = 0;
        if (find_pending(contributor, participant->head.round + 1, &first) &&
            !contributor->slots[first].is_screened)
            return false;
    }
    return true;
}

void slots_settle(struct contributor *contributor, enum fate fate) {
    struct fates *fates = &contributor->fates;
    struct contribution *contributions = contributor->contributions;
    uint64_t *const counters[] = {&fates->counted, &fates->voided, &fates->late, &fates->lost};
    *counters[fate] += contributions->share.gradients;
    for (uint32_t index = 0; index < contributor->slot_count; index++) {
        struct slot *slot = &contributor->slots[index];
        if (slot->state >= SLOT_SUBMITTED &&
            slot->round == contributor->participant->head.round + 1)
            slot->state = SLOT_DIRTY;
    }
    struct round_buffer **spare = contributor->spare_sums;
    while (contributions->sum && *spare)
        spare++;
    if (contributions->sum)
        *spare = contributions->sum;
    memmove(contributions, contributions + 1, (ROUND_WINDOW - 1) * sizeof *contributions);
    contributions[ROUND_WINDOW - 1] = (struct contribution){0};
}

void slots_deinit(struct contributor *contributor) {
    for (uint32_t index = 0; index < contributor->slot_count; index++)
        round_buffer_drop(contributor->participant, &contributor->slots[index].buffer);
    for (uint32_t index = 0; index < ROUND_WINDOW; index++) {
        struct contribution *contribution = &contributor->contributions[index];
        contributor->participant->offered_samples[index] -= contribution->offered_samples;
        round_buffer_drop(contributor->participant, &contribution->sum);
    }
    drop_spare_sums(contributor);
}

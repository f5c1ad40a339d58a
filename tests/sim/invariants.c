/* Checks the accumulator's guarantees against what really happened in the simulation. */
#include <inttypes.h>

#include "daemon/elastic/precedence.h"
#include "tests/sim/simulation.h"

enum { MOST_GRADIENTS = 1 << 16, MOST_MODELS = 1 << 14, MOST_VERSIONS = 1 << 13 };

static struct gradient {
    const struct trainer *owner;
    bool has_nan, was_submitted, was_accepted;
    const struct daemon *daemon;
    uint64_t disconnections, loss_causes; /* as they were when the gradient was accepted */
    struct model *counted_in;             /* the latest model that includes the gradient */
} gradients[MOST_GRADIENTS];

static struct model {
    uint64_t stamp, hash;
    const struct model *parent;
    struct model *root; /* the model that a member brought, from which this one was trained */
    uint64_t version;
    struct position position; /* not for a root */
    uint64_t adoption; /* for a root: the order in which it became the common model, from 1 */
    uint64_t began_ns; /* for a root: of that adoption */
    bool is_checkpoint, was_trained; /* only for a root */
    struct content result;
    uint64_t rewinds; /* how many there were before this model's commit */
    bool is_committed, is_short, was_applied;
} models[MOST_MODELS];

static struct version { uint64_t stamp, rewinds; } versions[MOST_VERSIONS];

static struct {
    uint32_t gradients, models;
    uint64_t model_epoch, first_version, incarnation, adoptions;
    const struct model *head;
    uint64_t version, rewinds;
    uint64_t loss_causes; /* how many new model epochs and void rounds may have lost gradients */
    /* Each trainer's last model, and how many lost versions it had been told of by then. */
    struct holding {
        const struct model *model;
        uint64_t lost_versions;
    } holdings[MOST_TRAINERS];
} seen;

void invariants_begin(void) {
    memset(&seen, 0, sizeof seen);
    memset(versions, 0, sizeof versions);
}

uint64_t model_after(uint64_t model, const struct content *result) {
    return random_mix(model, result->is_junk ? 0 : result->formula);
}

uint32_t invariants_note_new_gradient(const struct trainer *trainer, bool has_nan) {
    CHECK(seen.gradients < MOST_GRADIENTS, "too many gradients");
    gradients[seen.gradients] = (struct gradient){trainer, has_nan};
    return seen.gradients++;
}

/* Whether the round coordinator knows the node as one whose members share the model. */
static bool is_in_touch(const struct host *host) {
    const struct daemon *daemon = host->daemon;
    const struct round_coordinator *coordinator = latest_round_coordinator();
    const struct node_record *record =
        coordinator ? round_coordinator_find(coordinator, (uintptr_t)daemon, host->participant.id)
                    : NULL;
    return record && daemon_is_admitted(daemon) && !host->participant.failure &&
           record->node_status.holders && node_record_is_current(coordinator, record);
}

void invariants_note_submitted(uint32_t index, const struct host *host, bool was_accepted) {
    struct gradient *gradient = &gradients[index];
    const struct daemon *daemon = host->daemon;
    if (was_accepted)
        trace("gradient %u of %s is accepted", index,
              gradient->owner->standing.enrolment.identity.name);
    gradient->was_submitted = true;
    gradient->was_accepted = was_accepted && (is_in_touch(host) || sim.has_one_fault);
    gradient->daemon = daemon;
    gradient->disconnections = daemon->disconnections;
    gradient->loss_causes = seen.loss_causes;
}

static struct model *find_model(uint64_t stamp) {
    for (uint32_t index = seen.models; index--;)
        if (models[index].stamp == stamp)
            return &models[index];
    return NULL;
}

static struct model *add_model(uint64_t stamp, uint64_t hash) {
    CHECK(seen.models < MOST_MODELS, "too many models");
    models[seen.models] = (struct model){stamp, hash};
    return &models[seen.models++];
}

void invariants_note_new_model(const struct trainer *trainer) {
    const struct position *position = &trainer->standing.enrolment.position;
    struct model *model = add_model(position->stamp, trainer->model);
    model->is_committed = true;
    model->root = model;
    model->version = position->version;
    model->is_checkpoint = position->version || trainer->standing.knows_model_is_lost;
    seen.holdings[trainer - sim.trainers].model = model;
}

/* Whether `model` has all the training of `earlier` in it. */
static bool contains(const struct model *model, const struct model *earlier) {
    while (earlier->parent && earlier->parent->version == earlier->version)
        earlier = earlier->parent;
    for (; model && model->version >= earlier->version; model = model->parent)
        if (model == earlier)
            return true;
    return false;
}

static bool replaces_on_purpose(const struct model *model, const struct model *earlier) {
    return model->root != earlier->root && model->root->is_checkpoint &&
           model->root->version >= earlier->version;
}

/* A job never has two live models. */
void invariants_check_participant(const struct participant *participant) {
    const struct round_coordinator *coordinator = latest_round_coordinator();
    if (!coordinator || !participant_is_current(participant) ||
        participant->cluster_status.model_epoch != coordinator->model_epoch)
        return;
    FOR_EACH_CONTRIBUTOR (contributor, participant)
        CHECK(contributor->stage != STAGE_IN_STEP ||
                  contains(seen.head, find_model(contributor->position.stamp)),
              "%s trains a second model", contributor->identity.name);
}

static void check_receipt(const struct receipt *receipt, const struct content *result) {
    const double divisors[] = {(double)receipt->gradients, receipt->members, 1,
                               (double)receipt->samples};
    CHECK(!result->is_junk, "a result was made from memory that had been given up");
    CHECK(!result->has_nan || !sim.terms.screens, "a NaN has passed the screen");
    CHECK(result->count == receipt->gradients && result->divisor == divisors[sim.terms.divide_by],
          "a result has %u gradients over %g, and its receipt %" PRIu64, result->count,
          result->divisor, receipt->gradients);
    for (const gradbus_share *share = receipt->shares;
         share < receipt->shares + receipt->share_count; share++) {
        uint64_t count = 0;
        uint64_t listed = 0;
        for (uint32_t index = 0; index < result->count; index++)
            count += gradients[result->gradients[index]].owner->standing.enrolment.identity.id ==
                     share->id;
        for (uint32_t index = 0; index < receipt->share_count; index++)
            listed += receipt->shares[index].id == share->id ? receipt->shares[index].gradients : 0;
        CHECK(count == listed, "a receipt is wrong about %s", share->member);
    }
}

void invariants_check_held(const struct participant *participant) {
    const struct attempt *attempt = &participant->attempt;
    const struct content *result =
        attempt->result ? attempt->result->copies[__builtin_ctz(attempt->result->filled)]->backing
                        : NULL;
    const struct model *parent = find_model(participant->head.stamp);
    CHECK(parent && !result == (attempt->receipt->outcome != GRADBUS_VALID), "a result is missing");
    uint64_t hash = result ? model_after(parent->hash, result) : parent->hash;
    struct model *model = find_model(attempt->stamp);
    if (model) {
        CHECK(model->hash == hash && model->parent == parent, "two nodes hold different results");
        return;
    }
    model = add_model(attempt->stamp, hash);
    model->parent = parent;
    model->root = parent->root;
    model->position = attempt->receipt->position;
    model->version = parent->version + (result != NULL);
    model->is_short = attempt->receipt->outcome == GRADBUS_VOID_TOO_FEW;
    counters[COUNTER_VOID] += !result;
    counters[COUNTER_REJECTED] += attempt->receipt->rejected;
    CHECK(!result || result->count >= sim.terms.min_contributions || !(participant->expired & 1),
          "a round is valid that had too few gradients at its deadline");
    if (result) {
        model->result = *result;
        check_receipt(attempt->receipt, result);
    }
}

static void commit(struct model *model) {
    model->is_committed = true;
    model->root->was_trained = true;
    model->rewinds = seen.rewinds;
    seen.loss_causes += model->is_short;
    counters[COUNTER_ROUND]++;
    counters[COUNTER_ROUND_WITHOUT_LEASE] += sim.etcd.is_down && !election_lists(sim.etcd.elected);
    for (uint32_t index = 0; index < model->result.count; index++) {
        struct gradient *gradient = &gradients[model->result.gradients[index]];
        CHECK(gradient->was_submitted, "a gradient counts that was never submitted");
        for (const struct model *earlier = model; gradient->counted_in && earlier;
             earlier = earlier->parent)
            CHECK(earlier != gradient->counted_in, "a gradient counts twice");
        gradient->counted_in = model;
    }
}

/* Whether the round coordinator knows of that membership: because it is its own, or from returned
 * members that all remember the same one. */
static bool is_known(const struct round_coordinator *coordinator,
                     struct last_membership last_membership) {
    uint32_t returned_members = 0;
    if (last_membership.incarnation == coordinator->incarnation)
        return true;
    FOR_EACH_NODE_RECORD (record, coordinator)
        returned_members += record->node_status.returned;
    for (uint32_t index = 0; index < sim.trainer_count; index++) {
        struct last_membership other = sim.trainers[index].standing.enrolment.last_membership;
        if (sim.trainers[index].is_alive && other.members &&
            (other.incarnation != last_membership.incarnation ||
             other.members != last_membership.members))
            return false;
    }
    return returned_members && last_membership.members &&
           returned_members < last_membership.members;
}

/* Whether the model began from nothing, and is no version of the last common model. */
static bool began_from_nothing(struct position position) {
    const struct model *root = find_model(position.stamp)->root;
    return !root->is_checkpoint && root != seen.head->root;
}

/* A version may be used again only after waiting for the members that are known to have it, unless
 * etcd lists no node that is yet to be heard. */
static void check_rewind(const struct round_coordinator *coordinator) {
    seen.rewinds++;
    counters[COUNTER_REWIND]++;
    CHECK(!sim.has_one_fault, "the loss of the coordinator has cost a version");
    for (uint32_t index = 0; index < sim.trainer_count; index++) {
        const struct trainer *trainer = &sim.trainers[index];
        const struct enrolment *own = &trainer->standing.enrolment;
        bool has_failed = trainer->contributor && trainer->contributor->failure;
        bool is_given_up = coordinator->attendance == ATTENDANCE_COMPLETE &&
                           (!trainer->contributor || !daemon_is_admitted(trainer->host->daemon));
        CHECK(!trainer->is_alive || has_failed || is_given_up ||
                  own->position.version <= coordinator->head.version ||
                  !find_model(own->position.stamp)->parent ||
                  positions_conflict(own->position, coordinator->head) ||
                  began_from_nothing(own->position) ||
                  !is_known(coordinator, own->last_membership) || !trainer->progress_ns ||
                  sim.now_ns - trainer->progress_ns >= sim.terms.eviction_ns * 3 / 4,
              "the accumulator goes back to version %" PRIu64
              " without waiting for t%u at %" PRIu64,
              coordinator->head.version, index + 1, own->position.version);
    }
}

/* Within one round coordinator's life, a committed version is never undone without notice. */
static void check_succession(const struct round_coordinator *coordinator,
                             const struct model *next) {
    const struct model *last = seen.head;
    if (coordinator->incarnation != seen.incarnation || !last->version || contains(next, last))
        return;
    CHECK(next->version || next->root->is_checkpoint, "version %" PRIu64 " gives way to nothing",
          last->version);
    /* Of models trained under earlier round coordinators, this one knows only the versions. */
    CHECK(coordinator->lost_versions || replaces_on_purpose(next, last) ||
              (last->version == seen.first_version && next->version >= last->version),
          "version %" PRIu64 " is silently gone back on", last->version);
}

/* An untrained model begins anew if its members never learnt that it was the common one. */
static void note_adoption(const struct round_coordinator *coordinator, struct model *root) {
    uint64_t began_ns = coordinator->head.origin.began_ns;
    if (root->adoption && (root->was_trained || began_ns <= root->began_ns))
        return;
    root->adoption = ++seen.adoptions;
    root->began_ns = began_ns;
}

static void note_head(const struct round_coordinator *coordinator) {
    seen.version = coordinator->head.version;
    seen.model_epoch = coordinator->model_epoch;
    seen.incarnation = coordinator->incarnation;
    seen.head = find_model(coordinator->head.stamp);
}

void invariants_check_round_coordinator(const struct round_coordinator *coordinator) {
    if (!coordinator->model_epoch)
        return;
    struct model *model = find_model(coordinator->head.stamp);
    CHECK(model, "a round is committed that nobody holds");
    bool is_new_model_epoch = coordinator->model_epoch != seen.model_epoch;
    counters[COUNTER_ADOPTION] += is_new_model_epoch && !model->is_committed;
    if (is_new_model_epoch) {
        trace("a model epoch begins at version %" PRIu64, coordinator->head.version);
        seen.loss_causes += !sim.has_one_fault;
        note_adoption(coordinator, model->root);
        check_succession(coordinator, model);
        seen.first_version = model->version;
        if (coordinator->head.version < seen.version + !model->is_committed)
            check_rewind(coordinator);
    }
    if (!model->is_committed) {
        trace("round %" PRIu64 " is committed as version %" PRIu64, coordinator->head.round,
              coordinator->head.version);
        commit(model);
    }
    note_head(coordinator);
}

void invariants_note_rival_elected(const struct round_coordinator *coordinator) {
    if (!coordinator->model_epoch)
        return;
    seen.rewinds++;
    seen.loss_causes++;
    seen.first_version = coordinator->first.version;
    note_head(coordinator);
}

void invariants_note_rival(const struct round_coordinator *coordinator) {
    if (!coordinator->model_epoch)
        return;
    struct model *model = find_model(coordinator->head.stamp);
    CHECK(model, "a round is committed that nobody holds");
    note_adoption(coordinator, model->root);
    if (model->is_committed)
        return;
    trace("a rival commits version %" PRIu64, model->version);
    counters[COUNTER_RIVAL_ROUND]++;
    /* Its versions may have other results, before and after. */
    seen.rewinds++;
    commit(model);
    seen.rewinds++;
}

/* The count that a member would be told is the true one, unless the branches do not reach back. */
static void check_lost_count(const struct model *last, const struct model *next) {
    if (last->root != next->root || !last->parent || !next->parent)
        return;
    const struct model *shared = last;
    while (!contains(next, shared))
        shared = shared->parent;
    uint64_t lost = last->version - shared->version;
    uint64_t counted = position_versions_lost(last->position, next->position);
    bool is_truncated = last->position.branches[KEPT_BRANCHES - 1].stamp ||
                        next->position.branches[KEPT_BRANCHES - 1].stamp;
    counters[COUNTER_DISCARDED_BRANCH] += lost && next->version >= last->version;
    CHECK(counted == lost || (counted > lost && is_truncated),
          "%" PRIu64 " versions are counted as lost, but %" PRIu64 " are", counted, lost);
}

/* A member's own model is never undone without notice either, across any number of round
 * coordinators. */
static void check_replacement(const struct trainer *trainer, const struct model *model) {
    const char *name = trainer->standing.enrolment.identity.name;
    struct holding *holding = &seen.holdings[trainer - sim.trainers];
    const struct model *last = holding->model;
    bool was_told = trainer->standing.lost_versions > holding->lost_versions;
    holding->model = model;
    if (model->parent != last)
        check_lost_count(last, model);
    if (last->version == last->root->version || contains(model, last))
        return;
    /* If the common model was replaced while this one was being loaded, the notice is of that. */
    const struct model *common = find_model(trainer->standing.enrolment.last_seen.position.stamp);
    if (!common || contains(common, model))
        holding->lost_versions = trainer->standing.lost_versions;
    CHECK(model->root->is_checkpoint || model->root->adoption <= last->root->adoption,
          "%s has version %" PRIu64 " overwritten by a model that began from nothing", name,
          last->version);
    CHECK(was_told || replaces_on_purpose(model, last),
          "%s goes from version %" PRIu64 " to another model's %" PRIu64 ", and is not told", name,
          last->version, model->version);
}

void invariants_check_loss_notice(const struct trainer *trainer) {
    const struct model *head = seen.head;
    /* A coordinator that is cut off from its successor may have gone back on its own. */
    const struct participant *own = trainer->contributor ? trainer->contributor->participant : NULL;
    if (own && own->cluster_status.incarnation != seen.incarnation && find_model(own->head.stamp))
        head = find_model(own->head.stamp);
    bool is_any_lost = false;
    for (const struct model *model = models; model < models + seen.models; model++)
        is_any_lost |= model->version && !(contains(seen.head, model) && contains(head, model));
    CHECK(is_any_lost || seen.adoptions > 1, "%s is told of lost versions, but none has been lost",
          trainer->standing.enrolment.identity.name);
}

void invariants_check_model(const struct trainer *trainer, bool by_result) {
    const struct position *position = &trainer->standing.enrolment.position;
    if (!position->stamp)
        return;
    struct model *model = find_model(position->stamp);
    const char *name = trainer->standing.enrolment.identity.name;
    CHECK(model && model->is_committed, "%s has applied what was never committed", name);
    CHECK(model->hash == trainer->model, "%s has a wrong model at version %" PRIu64, name,
          position->version);
    check_replacement(trainer, model);
    if (!by_result || !model->result.count || model->was_applied)
        return;
    struct version *version = &versions[position->version % MOST_VERSIONS];

    CHECK(!version->stamp || version->rewinds != model->rewinds,
          "%s has applied a second result for version %" PRIu64, name, position->version);
    *version = (struct version){position->stamp, model->rewinds};
    model->was_applied = true;
}

static void check_fates(const struct trainer *trainer) {
    uint64_t counted = 0;
    for (uint32_t index = 0; index < seen.gradients; index++)
        counted += gradients[index].owner == trainer && gradients[index].counted_in;
    struct fates told = standing_fates(&trainer->standing);
    uint64_t open =
        trainer->standing.submitted - told.counted - told.late - told.rejected - told.voided;
    CHECK(told.counted <= counted && (counted <= told.counted + open || seen.rewinds),
          "%s was told that %" PRIu64 " gradients had counted, with %" PRIu64
          " in doubt, but %" PRIu64 " have",
          trainer->standing.enrolment.identity.name, told.counted, open, counted);
}

void invariants_check_end(uint32_t settled) {
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        check_fates(&sim.trainers[index]);
    for (const struct gradient *gradient = gradients; gradient < gradients + settled; gradient++)
        CHECK(gradient->counted_in || !gradient->was_accepted || gradient->has_nan ||
                  gradient->daemon->node->side ||
                  gradient->disconnections != gradient->daemon->disconnections ||
                  gradient->loss_causes != seen.loss_causes,
              "gradient %td of %s was accepted, and has been lost", gradient - gradients,
              gradient->owner->standing.enrolment.identity.name);
}

uint32_t invariants_gradient_count(void) {
    return seen.gradients;
}

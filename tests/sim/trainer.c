/* A simulated member's process. It makes the library's requests and sleeps until its doorbell
 * rings. An activity touches memory only at its end. */
#include <inttypes.h>
#include <stdio.h>

#include "collective/terms.h"
#include "daemon/elastic/participant/view.h"
#include "tests/sim/simulation.h"

#define RETRY_NS (2 * NS_PER_MS)
#define WAKE_NS (50 * NS_PER_US)

enum { NO_ANSWER = 1 };

static void take_turn(void *subject, uint64_t token);

static const char *name_of(const struct trainer *trainer) {
    return trainer->standing.enrolment.identity.name;
}

static void resume_in(struct trainer *trainer, uint64_t delay_ns) {
    trainer->is_asleep = false;
    schedule(delay_ns, take_turn, trainer, 0);
}

void trainer_wake(struct trainer *trainer) {
    trainer->is_notified = true;
    if (trainer->is_asleep)
        resume_in(trainer, delay(WAKE_NS));
}

static void detach(struct trainer *trainer) {
    if (!trainer->contributor)
        return;
    contributor_detach(trainer->contributor);
    trainer->contributor = NULL;
    host_advance(trainer->host);
}

static void lose_daemon(struct trainer *trainer) {
    bool was_deferring = standing_is_deferring(&trainer->standing);
    /* The library waits for its stream before it lets go of the memory. */
    if (trainer->deferred)
        trainer->deferred(trainer);
    if (trainer->standing.is_linked)
        standing_unlink(&trainer->standing);
    if (was_deferring)
        invariants_check_model(trainer, true);
    detach(trainer);
}

static int read_view(struct trainer *trainer) {
    struct view view;
    const struct receipt *receipt = view_show(trainer->contributor, &view);
    if (view.stage == STAGE_GONE) {
        trainer->progress_ns = 0;
        trainer->standing.view.fates = view.fates;
        if (trainer->standing.reading == READS_STATE)
            trainer->standing.may_be_spoiled = true;
        bool is_refused = sim.memory_limit && trainer->contributor->failure == GRADBUS_ENOMEM;
        lose_daemon(trainer);
        if (is_refused)
            trace("%s is refused for want of memory", name_of(trainer));
        counters[COUNTER_REFUSAL] += is_refused;
        trainer->is_alive &= !is_refused;
        return NO_ANSWER;
    }
    bool was_deferring = standing_is_deferring(&trainer->standing);
    standing_absorb(&trainer->standing, &view);
    if (receipt && !trainer->receipt)
        trainer->receipt = allocate_for_seed(sizeof *receipt);
    if (receipt)
        *trainer->receipt = *receipt;
    if (was_deferring && !standing_is_deferring(&trainer->standing))
        invariants_check_model(trainer, true);
    trainer->turns_in_step += view.stage == STAGE_IN_STEP;
    return 0;
}

static int deliver(struct trainer *trainer, const struct member_request *request) {
    enum request_effect effect = contributor_foresee_request(trainer->contributor, request);
    int status = contributor_handle_request(trainer->contributor, request);
    CHECK(status == 0 || status == GRADBUS_ELATE, "%s: %s", name_of(trainer), error_text());
    if (request->verb >= VERB_SUBMIT && request->verb <= VERB_RESTORE)
        trainer->acted_ns = sim.now_ns;
    if (request->verb >= VERB_SUBMIT && request->verb <= VERB_RELEASE &&
        daemon_is_admitted(trainer->host->daemon))
        trainer->progress_ns = sim.now_ns;
    if (effect != EFFECT_NONE)
        host_advance(trainer->host);
    return status;
}

static int send(struct trainer *trainer, struct member_request request) {
    trainer->is_notified = false;
    if (!trainer->contributor) {
        lose_daemon(trainer);
        return NO_ANSWER;
    }
    int status = deliver(trainer, &request);
    return read_view(trainer) ? NO_ANSWER : status;
}

static int request(struct trainer *trainer, enum verb verb, uint64_t value) {
    return send(trainer, standing_make_request(&trainer->standing, verb, value, false));
}

static void refresh(struct trainer *trainer) {
    struct daemon *daemon = trainer->node->daemon;
    if (trainer->standing.is_linked && trainer->is_notified)
        request(trainer, VERB_LOOK, 0);
    if (standing_must_request(&trainer->standing))
        request(trainer, VERB_LOOK, 0);
    if (trainer->standing.is_linked || trainer->standing.reading || !daemon->is_alive ||
        !trainer->is_alive)
        return;
    trainer->host = host_find(daemon);
    CHECK(contributor_new(&trainer->host->participant, &trainer->standing.enrolment, trainer,
                          &trainer->contributor) == 0,
          "%s", error_text());
    host_advance(trainer->host);
    trainer->is_notified = false;
    read_view(trainer);
}

static struct content *map(struct trainer *trainer, uint64_t id) {
    struct round_buffer *buffer =
        request(trainer, VERB_MAP, id) ? NULL : view_find_buffer(trainer->contributor, id);
    return buffer ? buffer->backing : NULL;
}

static void run_stream(void *subject, uint64_t serial) {
    struct trainer *trainer = subject;
    if (!trainer->is_alive || !trainer->deferred ||
        serial != trainer->standing.submitted + trainer->standing.deferred_member_requests)
        return;
    if (daemon_defers(trainer->node->daemon, run_stream, subject, serial))
        return;
    if (trainer->stalled_until_ns > sim.now_ns) {
        schedule(trainer->stalled_until_ns - sim.now_ns, run_stream, trainer, serial);
        return;
    }
    trainer->deferred(trainer);
    if (!trainer->contributor)
        return;
    int status = deliver(trainer, &trainer->standing.deferred);
    if (trainer->standing.deferred.verb == VERB_SUBMIT)
        invariants_note_submitted(trainer->deferred_gradient, trainer->host,
                                  status == 0 && !trainer->contributor->failure);
}

static bool defer(struct trainer *trainer, enum verb verb, uint64_t value,
                  void (*work)(struct trainer *)) {
    if (!sim.terms.is_on_gpu || !trainer->standing.is_linked || draw(4) == 0)
        return false;
    standing_make_request(&trainer->standing, verb, value, true);
    trainer->deferred = work;
    schedule(delay(trainer->pace_ns), run_stream, trainer,
             trainer->standing.submitted + trainer->standing.deferred_member_requests);
    return true;
}

/* Adds to what is in the slot, as a backward pass does. */
static void write_gradient(struct trainer *trainer) {
    struct content *slot = trainer->deferred_slot;
    bool has_nan = !sim.have_faults_stopped && draw(30) == 0;
    if (!trainer->standing.enrolment.wants_zeros)
        *slot = (struct content){.is_junk = slot->is_junk};
    trainer->deferred_gradient = invariants_note_new_gradient(trainer, has_nan);
    slot->gradients[slot->count++ % MOST_TERMS] = (uint16_t)trainer->deferred_gradient;
    slot->formula = random_mix(slot->formula, trainer->deferred_gradient);
    slot->has_nan |= has_nan;
    trainer->deferred = NULL;
}

static void submit(struct trainer *trainer) {
    struct standing *standing = &trainer->standing;
    uint64_t batch_size = 1 + draw(3);
    trainer->deferred_slot = trainer->slot;
    CHECK(standing_claim(standing, GRADBUS_EVENT_WANTS_GRADIENT),
          "an event that asks for a gradient has been lost");
    if (standing->slot != NO_SLOT && defer(trainer, VERB_SUBMIT, batch_size, write_gradient))
        return;
    write_gradient(trainer);
    if (standing->slot == NO_SLOT) {
        standing_lose_gradient(standing);
        return;
    }
    bool has_daemon = trainer->contributor != NULL;
    uint64_t late = has_daemon ? trainer->contributor->fates.late : 0;
    struct member_request request = standing_make_request(standing, VERB_SUBMIT, batch_size, false);
    if (has_daemon) {
        invariants_note_submitted(trainer->deferred_gradient, trainer->host, false);
        int status = send(trainer, request);
        invariants_note_submitted(trainer->deferred_gradient, trainer->host, status == 0);
        counters[COUNTER_LATE] += status == GRADBUS_ELATE;
        CHECK(status != GRADBUS_ELATE || standing->view.fates.late > late, "a refusal went untold");
    } else {
        send(trainer, request);
    }
}

static void apply(struct trainer *trainer) {
    if (trainer->reading)
        trainer->model = model_after(trainer->model, trainer->reading);
    trainer->deferred = NULL;
}

static void finish_reading(struct trainer *trainer, enum verb verb, uint64_t value) {
    struct standing *standing = &trainer->standing;
    request(trainer, verb, value);
    if (!standing->is_linked)
        standing_finish_alone(standing);
    standing->reading = READS_NOTHING;
    counters[COUNTER_SPOILED] += !standing->enrolment.position.stamp;
    counters[COUNTER_STATE] += verb == VERB_LOADED;
    invariants_check_model(trainer, verb == VERB_RELEASE);
}

static void begin_reading(struct trainer *trainer, bool is_result) {
    struct standing *standing = &trainer->standing;
    uint64_t id = is_result ? standing->view.result : standing->view.state;
    standing_begin_reading(standing, is_result ? trainer->receipt : NULL);
    CHECK(!is_result || standing->next.round == standing->enrolment.position.round + 1,
          "%s is offered a result out of order", name_of(trainer));
    trainer->reading = id ? map(trainer, id) : NULL;
    if (trainer->reading || !id)
        trainer->activity = is_result ? APPLYING : LOADING;
    else
        standing->reading = READS_NOTHING;
}

/* This and the next functions return whether the trainer has to wait for the doorbell. */

static bool find_slot(struct trainer *trainer) {
    struct standing *standing = &trainer->standing;
    struct member_request request = standing_make_request(standing, VERB_LOOK, 0, false);
    request.awaits_slot = true;
    if (standing_find_slot(standing) == NO_SLOT && standing->is_linked)
        send(trainer, request);
    standing->slot = standing_find_slot(standing);
    if (standing->slot == NO_SLOT)
        return true;
    trainer->slot = map(trainer, standing->view.slots[standing->slot]);
    if (trainer->slot)
        trainer->activity = COMPUTING;
    else
        standing->slot = NO_SLOT;
    return false;
}

static bool allocate_snapshot(struct trainer *trainer) {
    const struct view *view = &trainer->standing.view;
    bool is_wanted = request(trainer, VERB_ALLOCATE_SNAPSHOT, 100) == 0 &&
                     view->events & GRADBUS_EVENT_WANTS_STATE;
    if (is_wanted && !view->snapshot)
        return true;
    trainer->snapshot = is_wanted ? map(trainer, view->snapshot) : NULL;
    trainer->activity = trainer->snapshot ? PACKING : IDLE;
    return false;
}

/* The trainer exits, loads a checkpoint, or gives up its own model. */
static void handle_model_loss(struct trainer *trainer, int status) {
    trace("%s is told: %s", name_of(trainer), error_text());
    if (status == GRADBUS_ELATE)
        invariants_check_loss_notice(trainer);
    counters[status == GRADBUS_ELATE         ? COUNTER_LOST_VERSIONS
             : status == GRADBUS_EMODEL_LOST ? COUNTER_LOST_MODEL
                                             : COUNTER_CONFLICT]++;
    if (status == GRADBUS_ELATE)
        return;
    if (!sim.have_faults_stopped && draw(3) == 0)
        trainer_kill(trainer);
    else
        trainer_restore(trainer, status == GRADBUS_EMISMATCH
                                     ? 0
                                     : draw(trainer->standing.view.obstacle_version + 1));
}

static bool choose_activity(struct trainer *trainer) {
    struct standing *standing = &trainer->standing;
    int status = standing_tell_loss(standing);
    if (status < 0) {
        handle_model_loss(trainer, status);
        return false;
    }
    uint32_t events = standing_report(standing) & GRADBUS_EVENTS_TO_ACT_ON;
    if (!events)
        return true;
    uint32_t event;
    while (!((event = 1U << draw(4)) & events)) {
    }
    if (event == GRADBUS_EVENT_WANTS_STATE)
        trainer->activity = AWAITING_SNAPSHOT;
    else if (event != GRADBUS_EVENT_WANTS_GRADIENT)
        begin_reading(trainer, event == GRADBUS_EVENT_HAS_RESULT);
    else if (draw(10))
        trainer->activity = FINDING_SLOT;
    else if (standing_claim(standing, event))
        request(trainer, VERB_SKIP, 0);
    return false;
}

static bool act(struct trainer *trainer) {
    int activity = trainer->activity;
    if (activity == IDLE || activity == FINDING_SLOT || trainer->deferred ||
        standing_is_deferring(&trainer->standing))
        refresh(trainer);
    if (activity == FINDING_SLOT)
        return find_slot(trainer);
    if (standing_is_deferring(&trainer->standing))
        return true;
    if (activity == IDLE || activity == AWAITING_SNAPSHOT)
        return activity == IDLE ? choose_activity(trainer) : allocate_snapshot(trainer);
    trainer->activity = IDLE;
    if (activity == COMPUTING) {
        submit(trainer);
    } else if (activity == PACKING) {
        trainer->snapshot->formula = trainer->model;
        request(trainer, VERB_GIVE, 0);
    } else if (activity == LOADING) {
        trainer->model = trainer->reading->is_junk ? 0 : trainer->reading->formula;
        finish_reading(trainer, VERB_LOADED, trainer->standing.view.state);
    } else if (!defer(trainer, VERB_RELEASE, 0, apply)) {
        apply(trainer);
        finish_reading(trainer, VERB_RELEASE, 0);
    }
    return false;
}

static void take_turn(void *subject, UNUSED uint64_t token) {
    struct trainer *trainer = subject;
    if (!trainer->is_alive || daemon_defers(trainer->node->daemon, take_turn, subject, 0))
        return;
    if (trainer->stalled_until_ns > sim.now_ns) {
        resume_in(trainer, trainer->stalled_until_ns - sim.now_ns);
        return;
    }
    bool waits = act(trainer);
    if (!trainer->standing.is_linked)
        resume_in(trainer, delay(RETRY_NS));
    else if (waits && !trainer->is_notified)
        trainer->is_asleep = true;
    else
        resume_in(trainer, delay(trainer->activity == COMPUTING ? trainer->pace_ns
                                 : trainer->activity            ? trainer->pace_ns / 8
                                                                : WAKE_NS));
}

static void make_own_model(struct trainer *trainer, uint64_t version) {
    standing_restore(&trainer->standing, version, 1 + draw(INT64_MAX));
    trainer->model = draw(UINT64_MAX);
    invariants_note_new_model(trainer);
}

void trainer_start(struct node_state *node, uint64_t version) {
    struct trainer *trainer = &sim.trainers[sim.trainer_count++];
    struct enrolment enrolment = {
        .terms = sim.terms,
        .identity.id = sim.trainer_count,
        .tuning = {sim.terms.batch_size, sim.terms.parallel},
        .gpu = {{(uint8_t)draw(2)}},
        .wants_zeros = draw(4) != 0,
    };
    snprintf(enrolment.identity.name, sizeof enrolment.identity.name, "t%u", sim.trainer_count);
    *trainer =
        (struct trainer){.node = node, .is_alive = true, .pace_ns = (draw(4) ? 2 : 12) * NS_PER_MS};
    standing_init(&trainer->standing, &enrolment);
    make_own_model(trainer, version);
    trace("%s starts on node %td at version %" PRIu64, name_of(trainer), node - sim.nodes, version);
    resume_in(trainer, delay(RETRY_NS));
}

void trainer_kill(struct trainer *trainer) {
    trainer->is_alive = false;
    detach(trainer);
}

static bool is_between_calls(const struct trainer *trainer) {
    return trainer->activity == IDLE && !standing_is_deferring(&trainer->standing) &&
           trainer->stalled_until_ns <= sim.now_ns;
}

void trainer_restore(struct trainer *trainer, uint64_t version) {
    if (!is_between_calls(trainer))
        return;
    trace("%s restores version %" PRIu64, name_of(trainer), version);
    make_own_model(trainer, version);
    request(trainer, VERB_RESTORE, version);
    trainer_wake(trainer);
}

void trainer_tune(struct trainer *trainer, enum verb verb, uint64_t value) {
    if (!is_between_calls(trainer))
        return;
    tuning_change(&trainer->standing.enrolment.tuning, verb, value);
    request(trainer, verb, value);
    trainer_wake(trainer);
}

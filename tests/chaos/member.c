/* A member of an accumulator. Each gradient has a ticket, whose number is written into one of the
 * gradient's first elements, so a result shows which gradients went into it. */
#include <inttypes.h>
#include <string.h>

#include "tests/chaos/victim.h"

enum { SIGNATURES = 2048, COUNT = 12001, PADDING = 3000, PERIOD = 251, RETRY_US = 20000 };
enum { CHECKPOINT_ROUNDS = 50 };
#define ONE_SIGNATURE (UINT64_C(1) << 32)
#define REFUSED UINT64_C(2)

/* The model that a member brought, from which the present one was trained. */
struct origin {
    uint64_t id, version;
    uint64_t is_checkpoint; /* a whole word, so that models can be compared as bytes */
    uint64_t first_ticket;  /* a ticket of its first round; 0 until then */
};

struct model {
    uint64_t version, hash;
    struct origin origin;
    uint64_t padding[PADDING]; /* follows from the hash */
};

struct member {
    struct victim *victim;
    gradbus_accumulator *handle;
    struct model model;
    bool is_corrupt;
    /* The newest version that the member has heard of, and how many lost versions it had been told
     * of by then. */
    uint64_t newest_version, lost_versions;
    bool is_told_of_loss; /* since the member last took a state */
    double values[COUNT];
};

static gradbus_standing standing_of(const struct member *member) {
    gradbus_standing standing = {sizeof standing};
    REQUIRE(gradbus_accumulator_inspect(member->handle, &standing) == 0);
    return standing;
}

static void set_model(struct model *model, uint64_t version, uint64_t hash) {
    model->version = version;
    model->hash = hash;
    for (size_t index = 0; index < PADDING; index++)
        model->padding[index] = hash * index;
}

static void bring_model(struct member *member, uint64_t version, bool is_checkpoint) {
    uint64_t id = random_below(&member->victim->rng, UINT64_MAX) | 1;
    set_model(&member->model, version, id);
    member->model.origin = (struct origin){id, version, is_checkpoint};
    member->is_corrupt = false;
}

/* After the model is lost the member loads the checkpoint. After a conflict it gives up its own. */
static void start_again(struct member *member, int status) {
    bool is_lost = status == GRADBUS_EMODEL_LOST;
    printf("%s: %s\n", is_lost ? "lost model" : "conflict", gradbus_last_error());
    bring_model(member, is_lost ? member->victim->shared->checkpoint_version : 0, is_lost);
    member->newest_version = 0;
    victim_survives(member->victim,
                    gradbus_accumulator_set_version(member->handle, member->model.version, NULL));
}

static bool succeeds(struct member *member, int status) {
    member->is_corrupt |= status == GRADBUS_ENOMODEL;
    return status != GRADBUS_ELATE && status != GRADBUS_ENOMODEL &&
           victim_survives(member->victim, status);
}

/* A committed version is never undone without notice. */
static void watch_versions(struct member *member) {
    gradbus_standing standing = standing_of(member);
    if (!*standing.leader)
        return;
    bool is_told = standing.lost_versions > member->lost_versions;
    REQUIRE_THAT(standing.newest_version >= member->newest_version || is_told ||
                     !(standing.flags & GRADBUS_STANDING_CONNECTED),
                 "the accumulator has silently gone back from version %" PRIu64 " to %" PRIu64,
                 member->newest_version, standing.newest_version);
    /* Until the daemon has compared the models, the member's own may become the common one. */
    bool follows =
        standing.flags & GRADBUS_STANDING_CONNECTED || !member->model.origin.first_ticket;
    if (is_told || (follows && standing.newest_version > member->newest_version))
        member->newest_version = standing.newest_version;
    member->lost_versions = standing.lost_versions;
    member->is_told_of_loss |= is_told;
}

static double element(uint64_t numbers, size_t index) {
    return (double)(numbers * (1 + index % PERIOD));
}

/* A version's second result may have gradients of its first, since only one of the two goes on. */
static void record_fate(struct member *member, uint64_t number, uint64_t fate) {
    uint64_t earlier = 0;
    atomic_compare_exchange_strong(&member->victim->shared->tickets[number].fate, &earlier, fate);
    REQUIRE_THAT(earlier == 0 || earlier == fate, "gradient %" PRIu64 " %s", number,
                 earlier == REFUSED || fate == REFUSED ? "was both refused and counted"
                                                       : "was added to two different models");
}

static void contribute(struct member *member) {
    struct victim *victim = member->victim;
    void *slot;
    if (random_below(&victim->rng, 10) == 0) {
        succeeds(member, gradbus_accumulator_skip(member->handle, NULL));
        return;
    }
    if (!succeeds(member, gradbus_accumulator_slot(member->handle, &slot, NULL)))
        return;
    uint64_t number = ++victim->shared->last_ticket;
    REQUIRE(number < TICKETS);
    for (size_t index = 0; index < COUNT; index++)
        member->values[index] = index < SIGNATURES ? 0 : element(number, index);
    member->values[number % SIGNATURES] = (double)(ONE_SIGNATURE + number);
    memory_copy(slot, member->values, sizeof member->values);
    victim_sleep_randomly(victim);
    gradbus_call call = {sizeof call};
    memory_vary(&call, &victim->rng);
    victim->shared->tickets[number].is_offered = true;
    uint64_t late = standing_of(member).late;
    int status = gradbus_accumulator_submit(member->handle, 1, &call);
    if (status == GRADBUS_ELATE && standing_of(member).late > late)
        record_fate(member, number, REFUSED);
    succeeds(member, status);
}

/* Finds the tickets in a result, checks the sum, and returns how many tickets there are. */
static size_t read_tickets(const struct member *member, uint64_t numbers[static SIGNATURES]) {
    size_t count = 0;
    uint64_t total = 0;
    for (size_t index = 0; index < SIGNATURES; index++) {
        if (member->values[index] == 0)
            continue;
        uint64_t number = (uint64_t)member->values[index] - ONE_SIGNATURE;
        REQUIRE_THAT(number < TICKETS && number % SIGNATURES == index,
                     "%.0f is not the signature of one gradient", member->values[index]);
        REQUIRE_THAT(member->victim->shared->tickets[number].is_offered,
                     "gradient %" PRIu64 " counted, but was never submitted", number);
        total += numbers[count++] = number;
    }
    for (size_t index = SIGNATURES; index < COUNT; index++)
        REQUIRE_THAT(member->values[index] == element(total, index), "a wrong sum at %zu", index);
    return count;
}

/* Whether a second result is allowed depends on the faults, so chaos.py checks that. */
static void note_succession(const struct member *member, uint64_t before) {
    struct succession *known = &member->victim->shared->successions[(before >> 8) % SUCCESSIONS];
    uint64_t halves = before >> 32 << 32 | member->model.hash >> 32;
    uint64_t earlier = atomic_exchange(&known->halves, halves);
    if (earlier == halves)
        return;
    int32_t first_pid = atomic_exchange(&known->pid, getpid());
    if (earlier && earlier >> 32 == halves >> 32)
        printf("second result for version %" PRIu64 ", the first seen by %d\n",
               member->model.version, first_pid);
}

/* With two live models this would count nearly every round. chaos.py checks that the faults explain
 * the count. */
static void note_live_model(const struct member *member, uint64_t ticket) {
    struct shared_state *shared = member->victim->shared;
    uint64_t id = member->model.origin.id;
    if (ticket > shared->changed_at_ticket && atomic_exchange(&shared->live_origin, id) != id) {
        shared->changed_at_ticket = shared->last_ticket;
        shared->changes_of_model++;
    }
}

static void apply(struct member *member, const gradbus_receipt *receipt) {
    uint64_t numbers[SIGNATURES];
    size_t count = read_tickets(member, numbers);
    REQUIRE_THAT(count == receipt->gradients,
                 "%zu gradients went in, and the receipt says %" PRIu64, count, receipt->gradients);
    REQUIRE_THAT(receipt->version == member->model.version + 1,
                 "version %" PRIu64 " follows %" PRIu64, receipt->version, member->model.version);
    uint64_t before = member->model.hash;
    uint64_t hash = before;
    for (size_t index = 0; index < count; index++)
        hash = random_mix(hash, numbers[index]) | 1;
    for (size_t index = 0; index < count; index++)
        record_fate(member, numbers[index], before);
    set_model(&member->model, receipt->version, hash);
    note_succession(member, before);
    if (!member->model.origin.first_ticket)
        member->model.origin.first_ticket = numbers[0];
    note_live_model(member, numbers[0]);
    if (receipt->version % CHECKPOINT_ROUNDS == 0)
        member->victim->shared->checkpoint_version = receipt->version;
    victim_count(member->victim, receipt->members == (uint32_t)member->victim->job_ranks);
}

/* A result is only known to have been intact once it has been released. */
static void take_result(struct member *member) {
    gradbus_receipt receipt = {sizeof receipt};
    if (!succeeds(member, gradbus_accumulator_take(member->handle, &receipt, NULL)))
        return;
    REQUIRE_THAT(!member->is_corrupt, "it got a result for a corrupt model");
    victim_sleep_randomly(member->victim);
    if (receipt.gradient)
        memory_copy(member->values, receipt.gradient, sizeof member->values);
    succeeds(member, gradbus_accumulator_release(member->handle, NULL));
    if (receipt.gradient && !member->is_corrupt)
        apply(member, &receipt);
}

static void give_state(struct member *member) {
    gradbus_part part = {&member->model, sizeof member->model};
    REQUIRE_THAT(!member->is_corrupt, "it was asked for a corrupt model");
    succeeds(member, gradbus_accumulator_give_state(member->handle, &part, 1, NULL));
}

/* A trained model never gives way to one that began from nothing after it, nor to a lower version
 * unless the member has been told. */
static void check_replacement(struct member *member, uint64_t old_version, struct origin old) {
    const struct model *model = &member->model;
    watch_versions(member);
    bool is_told = member->is_told_of_loss;
    member->is_told_of_loss = false;
    if (!old.first_ticket)
        return;
    REQUIRE_THAT(is_told || model->version >= old_version,
                 "version %" PRIu64 " was silently replaced by %" PRIu64, old_version,
                 model->version);
    REQUIRE_THAT(model->origin.is_checkpoint ||
                     (model->origin.first_ticket && model->origin.first_ticket <= old.first_ticket),
                 "version %" PRIu64 " was replaced by a model that began from nothing",
                 old_version);
}

static void take_state(struct member *member) {
    static struct model whole;
    gradbus_part part = {&member->model, sizeof member->model};
    uint64_t old_version = member->model.version;
    struct origin old = member->is_corrupt ? (struct origin){0} : member->model.origin;
    if (!succeeds(member, gradbus_accumulator_take_state(member->handle, &part, 1, NULL)))
        return;
    member->is_corrupt = false;
    check_replacement(member, old_version, old);
    memcpy(&whole.origin, &member->model.origin, sizeof whole.origin);
    set_model(&whole, standing_of(member).version, member->model.hash);
    REQUIRE_THAT(memcmp(&whole, &member->model, sizeof whole) == 0,
                 "the state for version %" PRIu64 " is torn, or of version %" PRIu64, whole.version,
                 member->model.version);
}

_Noreturn void member_run(struct victim *victim) {
    static struct member member;
    member.victim = victim;
    gradbus_accumulator_options options = {
        sizeof options,
        .flags = GRADBUS_ACCUMULATOR_DEVICE,
        .device = victim->device,
        .divide_by = GRADBUS_DIVIDE_BY_NOTHING,
        .batch_size = (uint64_t)victim->job_ranks,
        .eviction_ms = 1000,
    };
    /* Most members join with no model. */
    options.version = random_below(&victim->rng, 4) ? 0 : victim->shared->checkpoint_version;
    bring_model(&member, options.version, options.version != 0);
    /* Settings differ by user, so that both the strict and the lenient ones meet the faults. */
    if (getuid() % 2) {
        options.quorum = 0.75;
        options.staleness = 1;
        options.parallel = 2;
    }
    while (!victim_survives(
        victim, gradbus_accumulator_join(NULL, COUNT, GRADBUS_F64, &options, &member.handle)))
        usleep(RETRY_US);
    for (;;) {
        uint32_t events;
        int status =
            gradbus_accumulator_wait(member.handle, GRADBUS_EVENTS_TO_ACT_ON, &events, NULL);
        watch_versions(&member);
        if (status == GRADBUS_ELATE)
            printf("lost versions: %s\n", gradbus_last_error());
        if (status == GRADBUS_EMODEL_LOST || status == GRADBUS_EMISMATCH)
            start_again(&member, status);
        else if (!succeeds(&member, status))
            usleep(RETRY_US);
        else if (events & GRADBUS_EVENT_HAS_STATE)
            take_state(&member);
        else if (events & GRADBUS_EVENT_WANTS_STATE)
            give_state(&member);
        else if (events & GRADBUS_EVENT_HAS_RESULT)
            take_result(&member);
        else
            contribute(&member);
    }
}

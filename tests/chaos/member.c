/* A member of an accumulator. Each gradient has a ticket, whose number it carries in one of the
 * first elements, so a result tells which gradients went into it. */
#include <inttypes.h>
#include <string.h>

#include "tests/chaos/victim.h"

enum { SIGNATURES = 2048, COUNT = 12001, BALLAST = 3000, PERIOD = 251, RETRY_US = 20000 };
#define ONE_SIGNATURE (UINT64_C(1) << 32)
#define REFUSED UINT64_C(2)

struct model {
    uint64_t version, hash;
    uint64_t ballast[BALLAST]; /* follows from the hash */
};

struct member {
    struct victim *victim;
    gradbus_accumulator *handle;
    struct model model;
    bool is_corrupt;
    double values[COUNT];
};

static gradbus_standing standing_of(const struct member *member) {
    gradbus_standing standing = {sizeof standing};
    REQUIRE(gradbus_accumulator_inspect(member->handle, &standing) == 0);
    return standing;
}

static bool succeeds(struct member *member, int status) {
    member->is_corrupt |= status == GRADBUS_ENOMODEL;
    return status != GRADBUS_ELATE && status != GRADBUS_ENOMODEL &&
           victim_survives(member->victim, status);
}

static double element(uint64_t numbers, size_t index) {
    return (double)(numbers * (1 + index % PERIOD));
}

static void settle(struct member *member, uint64_t number, uint64_t fate) {
    uint64_t earlier = 0;
    atomic_compare_exchange_strong(&member->victim->board->tickets[number].fate, &earlier, fate);
    REQUIRE_THAT(earlier == 0 || earlier == fate, "gradient %" PRIu64 " %s", number,
                 earlier == REFUSED || fate == REFUSED ? "was both refused and counted"
                                                       : "went into two different models");
}

static void contribute(struct member *member) {
    struct victim *victim = member->victim;
    void *slot;
    if (random_below(&victim->dice, 10) == 0) {
        succeeds(member, gradbus_accumulator_skip(member->handle, NULL));
        return;
    }
    if (!succeeds(member, gradbus_accumulator_slot(member->handle, &slot, NULL)))
        return;
    uint64_t number = ++victim->board->last_ticket;
    REQUIRE(number < TICKETS);
    for (size_t index = 0; index < COUNT; index++)
        member->values[index] = index < SIGNATURES ? 0 : element(number, index);
    member->values[number % SIGNATURES] = (double)(ONE_SIGNATURE + number);
    memory_copy(slot, member->values, sizeof member->values);
    victim_dawdle(victim);
    gradbus_call call = {sizeof call};
    memory_vary(&call, &victim->dice);
    victim->board->tickets[number].is_offered = true;
    uint64_t late = standing_of(member).late;
    int status = gradbus_accumulator_submit(member->handle, 1, &call);
    if (status == GRADBUS_ELATE && standing_of(member).late > late)
        settle(member, number, REFUSED);
    succeeds(member, status);
}

/* Returns how many there are. */
static size_t read_tickets(const struct member *member, uint64_t numbers[static SIGNATURES]) {
    size_t count = 0;
    uint64_t total = 0;
    for (size_t index = 0; index < SIGNATURES; index++) {
        if (member->values[index] == 0)
            continue;
        uint64_t number = (uint64_t)member->values[index] - ONE_SIGNATURE;
        REQUIRE_THAT(number < TICKETS && number % SIGNATURES == index,
                     "%.0f is not the signature of one gradient", member->values[index]);
        REQUIRE_THAT(member->victim->board->tickets[number].is_offered,
                     "gradient %" PRIu64 " counted, but was never submitted", number);
        total += numbers[count++] = number;
    }
    for (size_t index = SIGNATURES; index < COUNT; index++)
        REQUIRE_THAT(member->values[index] == element(total, index), "a wrong sum at %zu", index);
    return count;
}

/* Whether a second result is allowed depends on the faults, so chaos.py judges that. */
static void note_succession(const struct member *member, uint64_t before) {
    struct succession *known = &member->victim->board->successions[(before >> 8) % SUCCESSIONS];
    uint64_t halves = before >> 32 << 32 | member->model.hash >> 32;
    uint64_t earlier = atomic_exchange(&known->halves, halves);
    if (earlier == halves)
        return;
    int32_t witness = atomic_exchange(&known->pid, getpid());
    if (earlier && earlier >> 32 == halves >> 32)
        printf("second result for version %" PRIu64 ", the first seen by %d\n",
               member->model.version, witness);
}

static void set_model(struct model *model, uint64_t version, uint64_t hash) {
    model->version = version;
    model->hash = hash;
    for (size_t index = 0; index < BALLAST; index++)
        model->ballast[index] = hash * index;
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
        settle(member, numbers[index], hash);
    set_model(&member->model, receipt->version, hash);
    note_succession(member, before);
    victim_count(member->victim, receipt->members == (uint32_t)member->victim->seats);
}

/* What was read is only known to be whole once it has been released. */
static void take_result(struct member *member) {
    gradbus_receipt receipt = {sizeof receipt};
    if (!succeeds(member, gradbus_accumulator_take(member->handle, &receipt, NULL)))
        return;
    REQUIRE_THAT(!member->is_corrupt, "it got a result for a corrupt model");
    victim_dawdle(member->victim);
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

static void take_state(struct member *member) {
    static struct model whole;
    gradbus_part part = {&member->model, sizeof member->model};
    if (!succeeds(member, gradbus_accumulator_take_state(member->handle, &part, 1, NULL)))
        return;
    member->is_corrupt = false;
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
        .batch_size = (uint64_t)victim->seats,
        .eviction_ms = 1000,
    };
    /* Users differ, so that the strict and the lenient settings both meet the faults. */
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
        if (!succeeds(&member, gradbus_accumulator_wait(member.handle, GRADBUS_EVENTS_TO_ACT_ON,
                                                        &events, NULL)))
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

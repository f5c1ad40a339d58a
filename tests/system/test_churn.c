/* Real processes train while they, their daemons and the coordinator are killed and stopped.
 *
 * A trainer's gradient is a one in its own place, and results are plain sums. So a model says how
 * many of each trainer's gradients it has counted.
 */
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/system/member.h"

enum {
    TRAINERS = 48,
    AT_ONCE = 4,
    MOST_VERSIONS = 1 << 20,
    COUNT = 40000,
    STRIDE = COUNT / TRAINERS
};

static struct history {
    _Atomic uint64_t version;
    struct entry {
        _Atomic uint64_t begun, accepted; /* submissions */
        _Atomic uint64_t restarts;        /* of any daemon, while the trainer lived */
        _Atomic uint64_t version;
        double model[TRAINERS];
    } trainers[TRAINERS];
    _Atomic uint64_t digests[MOST_VERSIONS];
} * history;

static gradbus_accumulator_options options;
static bool is_cluster;

static void contribute(gradbus_accumulator *handle, int index) {
    struct entry *own = &history->trainers[index];
    float *slot;
    OK(gradbus_accumulator_slot(handle, (void **)&slot, NULL));
    slot[index * STRIDE] += 1;
    usleep((useconds_t)(index % 3 * 150));
    own->begun++;
    int status = gradbus_accumulator_submit(handle, 1, NULL);
    REQUIRE_THAT(status == 0 || status == GRADBUS_ELATE, "%s", gradbus_last_error());
    own->accepted += status == 0;
    own->begun -= status != 0 && !strstr(gradbus_last_error(), "lost with the daemon");
}

static void apply(gradbus_accumulator *handle, double *model) {
    gradbus_receipt receipt = {0};
    int status = gradbus_accumulator_take(handle, &receipt, NULL);
    if (status == GRADBUS_ELATE)
        return;
    OK(status);
    uint64_t digest = 1;
    double total = 0;
    for (int index = 0; receipt.gradient && index < TRAINERS; index++) {
        model[index] += ((const float *)receipt.gradient)[index * STRIDE];
        total += ((const float *)receipt.gradient)[index * STRIDE];
        digest = random_mix(digest, (uint64_t)model[index]) | 1;
    }
    OK(gradbus_accumulator_release(handle, NULL));
    if (!receipt.gradient)
        return;
    REQUIRE(total == (double)receipt.gradients && receipt.version < MOST_VERSIONS);
    uint64_t first = 0;
    REQUIRE_THAT(
        atomic_compare_exchange_strong(&history->digests[receipt.version], &first, digest) ||
            first == digest,
        "there are two models of version %ju", (uintmax_t)receipt.version);
    if (receipt.version > history->version)
        history->version = receipt.version;
}

/* The only daemon may die with results that it has announced and nobody has taken. Those are lost,
 * and no others: `apply` would see a second result for one that had been taken. */
static uint32_t await_events(gradbus_accumulator *handle, const struct entry *own) {
    uint32_t events;
    int status;
    while ((status = gradbus_accumulator_wait(handle, GRADBUS_EVENTS_TO_ACT_ON, &events, NULL)) ==
           GRADBUS_ELATE) {
        gradbus_standing standing = {.size = sizeof standing};
        OK(gradbus_accumulator_inspect(handle, &standing));
        uint64_t most = is_cluster ? 0 : own->restarts * MAX(options.parallel, 1);
        REQUIRE_THAT(standing.lost_versions && standing.lost_versions <= most, "%s",
                     gradbus_last_error());
    }
    OK(status);
    return events;
}

static _Noreturn void train(int index, int node) {
    struct entry *own = &history->trainers[index];
    gradbus_accumulator *handle = member_join_as(index, node, COUNT, GRADBUS_F32, options).handle;
    gradbus_part part = {own->model, sizeof own->model};
    for (gradbus_standing standing = {0};; own->version = standing.version) {
        uint32_t events = await_events(handle, own);
        int status = 0;
        if (events & HAS_STATE)
            status = gradbus_accumulator_take_state(handle, &part, 1, NULL);
        else if (events & WANTS_STATE)
            OK(gradbus_accumulator_give_state(handle, &part, 1, NULL));
        else if (events & HAS_RESULT)
            apply(handle, own->model);
        else
            contribute(handle, index);
        REQUIRE_THAT(status == 0 || status == GRADBUS_ELATE, "%s", gradbus_last_error());
        OK(gradbus_accumulator_inspect(handle, &standing));
    }
}

static struct place {
    pid_t pid;
    int trainer, node;
} places[AT_ONCE];
static int started;

static void start(struct place *place) {
    REQUIRE(started < TRAINERS);
    place->trainer = started++;
    fflush(NULL);
    place->pid = fork();
    if (place->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        train(place->trainer, place->node);
    }
}

static void end(const struct place *place) {
    int status;
    kill(place->pid, SIGKILL);
    REQUIRE_THAT(waitpid(place->pid, &status, 0) == place->pid && WIFSIGNALED(status) &&
                     WTERMSIG(status) == SIGKILL,
                 "trainer %d had ended with %#x", place->trainer, status);
}

static bool all_are_past(uint64_t version) {
    for (const struct place *place = places; place < places + AT_ONCE; place++) {
        const struct entry *entry = &history->trainers[place->trainer];
        REQUIRE_THAT(waitpid(place->pid, NULL, WNOHANG) == 0, "trainer %d has failed",
                     place->trainer);
        if (entry->version < version)
            return false;
    }
    return true;
}

static void await_rounds(void) {
    uint64_t version = history->version + 5;
    AWAIT(all_are_past(version));
}

static void restart_daemon(int node) {
    for (const struct place *place = places; place < places + AT_ONCE; place++)
        history->trainers[place->trainer].restarts++;
    daemon_select(node);
    daemon_signal(SIGKILL);
    if (is_cluster)
        nodes_start_again(node);
    else
        daemon_restart(NULL);
}

static void inject_fault(uint64_t *rng, int turn) {
    struct place *place = &places[random_below(rng, AT_ONCE)];
    usleep((useconds_t)random_below(rng, 3000));
    if (turn % 8 == 7) {
        restart_daemon(is_cluster ? turn / 8 % 3 : 0);
    } else if (turn % 4 == 2) {
        kill(place->pid, SIGSTOP);
        usleep((useconds_t)random_below(rng, 30000));
        kill(place->pid, SIGCONT);
    } else {
        end(place);
        start(place);
    }
    await_rounds();
}

static void check_counts(void) {
    const double *model = history->trainers[places->trainer].model;
    for (int index = 0; index < started; index++) {
        const struct entry *entry = &history->trainers[index];
        uint64_t counted = (uint64_t)model[index];
        bool is_alive = false;
        for (const struct place *place = places; place < places + AT_ONCE; place++)
            is_alive |= place->trainer == index;
        /* Gradients for the rounds after the last are still open. */
        uint64_t least = entry->restarts || is_alive ? 0 : entry->accepted;
        REQUIRE_THAT(counted >= least && counted <= entry->begun,
                     "%ju gradients of trainer %d count, of %ju to %ju", (uintmax_t)counted, index,
                     (uintmax_t)entry->accepted, (uintmax_t)entry->begun);
    }
}

static void churn(const char *placement, int turns, gradbus_accumulator_options given) {
    uint64_t rng = (uint64_t)turns;
    history =
        mmap(NULL, sizeof *history, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    is_cluster = strcmp(placement, "0000") != 0;
    started = 0;
    options = given;
    options.divide_by = GRADBUS_DIVIDE_BY_NOTHING;
    for (int index = 0; index < AT_ONCE; index++) {
        places[index].node = placement[index] - '0';
        start(&places[index]);
    }
    await_rounds();
    for (int turn = 0; turn < turns; turn++)
        inject_fault(&rng, turn);
    await_rounds();
    for (const struct place *place = places; place < places + AT_ONCE; place++)
        end(place);
    check_counts();
    munmap(history, sizeof *history);
}

TEST(each_gradient_counts_once_on_one_node) {
    churn("0000", 40, (gradbus_accumulator_options){0});
    churn("0000", 31,
          (gradbus_accumulator_options){
              .name = "loose", .batch_size = 6, .quorum = 0.75, .staleness = 1, .parallel = 2});
}

TEST(each_gradient_counts_once_on_three) {
    nodes_start(3, NULL);
    churn("0121", 31, (gradbus_accumulator_options){0});
    churn("2011", 25,
          (gradbus_accumulator_options){.name = "loose", .batch_size = 5, .parallel = 3});
}

int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(each_gradient_counts_once_on_one_node),
        NODES_TEST(each_gradient_counts_once_on_three),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

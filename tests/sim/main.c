/* `simulate FIRST COUNT` runs COUNT seeds from FIRST. With one seed it prints what happens. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/sim/simulation.h"

#define FAULT_PERIOD_NS (300 * NS_PER_MS)
#define RECOVERY_NS (120 * NS_PER_S)

enum { ROUNDS_AFTER_FAULTS = 12, MOST_ALIVE = 6, MANY_SEEDS = 500, SEEDS_PER_FORK = 5 };

struct simulation sim;
uint64_t counters[COUNTER_COUNT];

static void print_line(const char *format, va_list arguments) PRINTF_LIKE(1, 0);
static void print_line(const char *format, va_list arguments) {
    printf("%10.3f ms  ", (double)sim.now_ns / (double)NS_PER_MS);
    vprintf(format, arguments);
    putchar('\n');
}

void trace(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (sim.is_verbose)
        print_line(format, arguments);
    va_end(arguments);
}

static void describe(const struct host *host) {
    const struct participant *participant = &host->participant;
    printf("node %td: link %d, away %d, round %" PRIu64 ", closed %" PRIu64
           ", phase %d, number %u\n",
           host->daemon->node - sim.nodes, participant->link, participant->has_been_away,
           participant->head.round, participant->closed_through, participant->attempt.phase,
           participant->number);
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        const struct trainer *trainer = contributor->owner;
        printf("  %s: stage %d, reserved %d, ancestry %d, round %" PRIu64
               ", events %#x, activity %d, asleep %d\n",
               contributor->identity.name, contributor->stage, contributor->is_reserved,
               contributor->ancestry, contributor->position.round, contributor->shown.events,
               trainer ? (int)trainer->activity : -1, trainer && trainer->is_asleep);
    }
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(format, arguments);
    va_end(arguments);
    LIST_FOR_EACH_OF (struct host, host, &sim.hosts)
        describe(host);
    printf("seed %" PRIu64 " has failed; to see it again: simulate %" PRIu64 " 1\n", sim.seed,
           sim.seed);
    fflush(stdout);
    _Exit(EXIT_FAILURE);
}

static struct terms choose_terms(void) {
    uint64_t deadline_ns = draw(3) ? 0 : (2 + draw(20)) * NS_PER_MS;
    return (struct terms){
        .count = 1,
        .batch_size = draw(2) ? 1 : 1 + draw(12),
        .deadline_ns = deadline_ns,
        .eviction_ns = (200 + draw(100)) * NS_PER_MS,
        .quorum = draw(2) ? 1 : (double)(1 + draw(4)) / 4,
        .dtype = GRADBUS_F32,
        .divide_by = (uint32_t)draw(4),
        .min_contributions = deadline_ns ? 1 + (uint32_t)draw(2) : 1,
        .staleness = draw(2) ? 0 : (uint32_t)draw(3),
        .parallel = draw(2) ? 1 : 1 + (uint32_t)draw(3),
        .backlog = 2 + (uint32_t)draw(6),
        .first_members = 1 + (uint32_t)draw(2),
        .screens = draw(8) != 0,
        .is_on_gpu = draw(3) == 0,
    };
}

static uint32_t count_alive(void) {
    uint32_t count = 0;
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        count += sim.trainers[index].is_alive;
    return count;
}

static void restart_daemon(void *subject, UNUSED uint64_t token) {
    trace("node %td starts", (struct node_state *)subject - sim.nodes);
    daemon_start(subject);
}

static void reconnect_node(void *subject, UNUSED uint64_t token) {
    trace("node %td is back on side 0", (struct node_state *)subject - sim.nodes);
    node_move(subject, 0);
}

static void restart_etcd(UNUSED void *subject, UNUSED uint64_t token) {
    trace("etcd is back");
    sim.etcd.is_down = false;
}

static struct node_state *draw_node(void) {
    for (;;) {
        struct node_state *node = &sim.nodes[draw(sim.node_count)];
        if (!node->is_lost)
            return node;
    }
}

/* An outage is now and then longer than the eviction time. */
static uint64_t outage_ns(void) {
    return 1 + draw(draw(4) ? 40 * NS_PER_MS : 2 * sim.terms.eviction_ns);
}

static void cut_off(struct node_state *node, uint64_t side, uint64_t for_ns) {
    trace("node %td is cut off, on side %" PRIu64, node - sim.nodes, side);
    counters[COUNTER_CUT_OFF_COORDINATOR] += node->daemon == sim.etcd.elected;
    node_move(node, side);
    schedule(for_ns, reconnect_node, node, 0);
}

/* Any of the nodes, so the coordinator may be on etcd's side or on the other. */
static void partition(void) {
    uint64_t for_ns = outage_ns();
    for (struct node_state *node = sim.nodes; node < sim.nodes + sim.node_count; node++)
        if (!node->side && draw(2))
            cut_off(node, 1, for_ns);
}

static void lose_machine(struct node_state *node) {
    trace("node %td is lost for good", node - sim.nodes);
    counters[COUNTER_LOST_COORDINATOR]++;
    node->is_lost = true;
    daemon_kill(node);
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        if (sim.trainers[index].node == node)
            trainer_kill(&sim.trainers[index]);
}

static void cut_off_all_but(void *subject, uint64_t for_ns) {
    for (struct node_state *node = sim.nodes; node < sim.nodes + sim.node_count; node++)
        if (node != subject && !node->side)
            cut_off(node, 1, for_ns);
    restart_daemon(subject, 0);
}

/* The node restarts on etcd's side once the others have forgotten it, so both sides train. */
static void restart_beyond_partition(UNUSED void *subject, UNUSED uint64_t token) {
    struct node_state *node = draw_node();
    if (!node->daemon->is_alive || node->side || daemon_is_paused(node->daemon))
        return;
    trace("node %td is killed", node - sim.nodes);
    daemon_kill(node);
    schedule(2 * LEASE_NS, cut_off_all_but, node, sim.terms.eviction_ns + outage_ns() * 4);
}

static void inject_election_fault(void) {
    struct daemon *elected = sim.etcd.elected;
    uint64_t kind = draw(4);
    if (kind == 0 && !sim.etcd.is_down && elected) {
        trace("etcd is down");
        sim.etcd.is_down = true;
        schedule(outage_ns(), restart_etcd, NULL, 0);
    } else if (kind == 1 && elected && elected->is_alive && draw_node() != elected->node) {
        lose_machine(elected->node);
    } else {
        partition();
    }
}

static void inject_node_fault(struct node_state *node, uint64_t kind) {
    if (!node->daemon->is_alive || node->side)
        return;
    if (kind == 2 && draw(2)) {
        uint64_t pause_ns = outage_ns();
        trace("node %td is paused for %" PRIu64 " ms", node - sim.nodes, pause_ns / NS_PER_MS);
        counters[COUNTER_PAUSE]++;
        daemon_pause(node, pause_ns);
    } else if (kind == 0) {
        trace("node %td is killed", node - sim.nodes);
        daemon_kill(node);
        schedule(outage_ns(), restart_daemon, node, 0);
    } else if (kind == 1 && (sim.elects || node != sim.nodes)) {
        cut_off(node, 2 + (uint64_t)(node - sim.nodes), outage_ns());
    } else if (kind == 2 && draw(4) == 0 && node->daemon->host && !node->daemon->host->has_ended) {
        trace("the participant of node %td fails", node - sim.nodes);

        participant_fail(&node->daemon->host->participant, ERROR(GRADBUS_EDEVICE, "simulated"));
        host_advance(node->daemon->host);
    }
}

static void inject_trainer_fault(struct trainer *trainer, uint64_t kind) {
    const char *name = trainer->standing.enrolment.identity.name;
    if (kind <= 1) {
        trace("%s is killed", name);
        trainer_kill(trainer);
    } else if (kind <= 4) {
        uint64_t until_ns = sim.now_ns + outage_ns();
        trainer->stalled_until_ns = MAX(trainer->stalled_until_ns, until_ns);
        trace("%s stalls until %" PRIu64 " ms", name, trainer->stalled_until_ns / NS_PER_MS);
    } else if (draw(3) == 0) {
        trainer_restore(trainer, draw(2) * draw(200));
    } else if (sim.memory_limit) {
        /* New settings need memory that was not reserved. */
    } else if (draw(2)) {
        trainer_tune(trainer, VERB_PARALLEL, 1 + draw(3));
    } else {
        trainer_tune(trainer, VERB_BATCH_SIZE, 1 + draw(12));
    }
}

static bool is_paused(const struct node_state *node) {
    return daemon_is_paused(node->daemon);
}

static void inject_fault(UNUSED void *subject, uint64_t pause_ns) {
    if (sim.have_faults_stopped)
        return;
    struct node_state *node = draw_node();
    struct trainer *trainer = &sim.trainers[draw(sim.trainer_count)];
    uint64_t kind = draw(sim.elects ? 17 : 13);
    if (kind > 12) {
        inject_election_fault();
    } else if (kind == 12) {
        trace("the whole job is suspended");
        counters[COUNTER_SUSPENSION]++;
        sim.suspended_ns += NS_PER_S + draw(1000 * NS_PER_S);
    } else if (kind < 3 && !is_paused(node)) {
        inject_node_fault(node, kind);
    } else if (kind >= 3 && kind < 9 && trainer->is_alive && !is_paused(trainer->node)) {
        inject_trainer_fault(trainer, kind - 3);
    } else if (kind >= 9 && count_alive() < MOST_ALIVE && sim.trainer_count < MOST_TRAINERS - 4) {
        trainer_start(node, draw(4) ? 0 : draw(20));
    }
    schedule(draw(pause_ns), inject_fault, NULL, pause_ns);
}

/* Enough buffers for one member, and for up to two more. */
static uint32_t choose_memory_limit(void) {
    const struct terms *terms = &sim.terms;
    uint32_t of_node = terms->parallel + (sim.node_count > 1 ? 3 : 1);
    uint32_t of_member = terms->parallel * (terms->batch_size > 1 || terms->staleness ? 2 : 1) + 1 +
                         (terms->staleness > 0);
    return of_node + of_member + (uint32_t)draw(2 * of_member + 3);
}

static bool all_take_part(void) {
    for (struct trainer *trainer = sim.trainers; trainer < sim.trainers + sim.trainer_count;
         trainer++)
        if (trainer->is_alive && !trainer->turns_in_step && !trainer->node->side)
            return false;
    return true;
}

static void require_progress(void) {
    uint64_t rounds = counters[COUNTER_ROUND] + ROUNDS_AFTER_FAULTS;
    uint64_t deadline_ns = sim.now_ns + RECOVERY_NS;
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        sim.trainers[index].turns_in_step = 0;
    while (counters[COUNTER_ROUND] < rounds || !all_take_part()) {
        /* The last trainer may have been refused while another had the memory. */
        if (!count_alive())
            trainer_start(draw_node(), 0);
        CHECK(run_next(deadline_ns), "there is no progress, though the faults have stopped");
    }
}

static bool has_recovered(void) {
    for (struct node_state *node = sim.nodes; node < sim.nodes + sim.node_count; node++)
        if (!node->is_lost && (is_paused(node) || node->side || !daemon_is_admitted(node->daemon)))
            return false;
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        if (sim.trainers[index].stalled_until_ns > sim.now_ns)
            return false;
    return !sim.etcd.is_down;
}

static void run_many_faults(void) {
    for (uint64_t count = 1 + draw(5); count; count--)
        trainer_start(draw_node(), 0);
    schedule(draw(30 * NS_PER_MS), inject_fault, NULL, (5 + draw(80)) * NS_PER_MS);
    bool forks = sim.elects && sim.node_count > 1 && sim.seed % SEEDS_PER_FORK == 0;
    if (forks)
        schedule(draw(FAULT_PERIOD_NS / 2), restart_beyond_partition, NULL, 0);
    while (run_next(FAULT_PERIOD_NS + (forks ? sim.terms.eviction_ns : 0))) {
    }
    trace("the faults stop");
    sim.have_faults_stopped = true;
    while (count_alive() < 2)
        trainer_start(draw_node(), 0);
    for (uint64_t deadline_ns = sim.now_ns + RECOVERY_NS; !has_recovered();)
        CHECK(run_next(deadline_ns), "the cluster does not recover");
}

static bool is_model_held_beyond_coordinator(void) {
    LIST_FOR_EACH_OF (struct host, host, &sim.hosts)
        if (host->daemon != sim.etcd.elected && host->participant.node_status.in_step)
            return true;
    return false;
}

/* The others must go on without waiting for the eviction time, and lose no version or gradient. */
static void run_loss_of_coordinator(void) {
    sim.have_faults_stopped = true;
    sim.terms.first_members = sim.node_count;
    sim.terms.min_contributions = 1;
    for (uint32_t index = 0; index < sim.node_count; index++)
        trainer_start(&sim.nodes[index], 0);
    require_progress();
    for (uint64_t end_ns = sim.now_ns + draw(10 * NS_PER_MS); run_next(end_ns);) {
    }
    while (!is_model_held_beyond_coordinator())
        CHECK(run_next(RECOVERY_NS), "only the coordinator's node has the model");
    struct node_state *node = sim.etcd.elected->node;
    if (draw(2))
        lose_machine(node);
    else
        cut_off(node, 1, RECOVERY_NS);
    uint64_t deadline_ns = sim.now_ns + sim.terms.eviction_ns / 2;
    while (sim.etcd.elected->node == node || !latest_round_coordinator() ||
           !latest_round_coordinator()->model_epoch)
        CHECK(run_next(deadline_ns), "the others do not go on without the coordinator");
}

static void run_seed(uint64_t seed, bool is_verbose) {
    sim = (struct simulation){seed, seed, 1, .is_verbose = is_verbose};
    list_init(&sim.hosts);
    invariants_begin();
    sim.terms = choose_terms();
    sim.latency_ns = (20 + draw(400)) * NS_PER_US;
    sim.node_count = 1 + (uint32_t)draw(MOST_NODES);
    sim.elects = draw(2);
    sim.has_one_fault = sim.elects && sim.node_count > 1 && draw(4) == 0;
    if (draw(4) == 0 && !sim.has_one_fault) {
        sim.memory_limit = choose_memory_limit();
        sim.terms.first_members = sim.terms.min_contributions = 1;
        trace("memory for %u buffers", sim.memory_limit);
    }
    trace("%u nodes, quorum %g, batch %" PRIu64 ", %u in flight, deadline %" PRIu64
          " ms, eviction %" PRIu64 " ms, GPU %d, etcd %d",
          sim.node_count, sim.terms.quorum, sim.terms.batch_size, sim.terms.parallel,
          sim.terms.deadline_ns / NS_PER_MS, sim.terms.eviction_ns / NS_PER_MS, sim.terms.is_on_gpu,
          sim.elects);
    for (uint32_t index = 0; index < sim.node_count; index++)
        daemon_start(&sim.nodes[index]);
    (sim.has_one_fault ? run_loss_of_coordinator : run_many_faults)();
    require_progress();
    uint32_t settled = invariants_gradient_count();
    require_progress();
    invariants_check_end(settled);
    for (uint32_t index = 0; index < sim.trainer_count; index++)
        trainer_kill(&sim.trainers[index]);
    for (uint64_t end_ns = sim.now_ns + NS_PER_S;
         !list_is_empty(&sim.hosts) || latest_round_coordinator();)
        CHECK(run_next(end_ns), "the accumulator outlives its members");
    for (uint32_t index = 0; index < sim.node_count; index++)
        coordinator_stop(&sim.nodes[index].daemon->coordinator);
    hosts_clear();
    event_queue_clear();
}

int main(int argc, char **argv) {
    static const char *const names[COUNTER_COUNT] = {
        "rounds",
        "void rounds",
        "rejected gradients",
        "late gradients",
        "evictions",
        "states loaded",
        "snapshots transferred",
        "results adopted",
        "rewinds",
        "spoiled models",
        "folds",
        "notices of lost versions",
        "lost models",
        "conflicts",
        "refusals for memory",
        "paused daemons",
        "suspensions",
        "coordinators lost for good",
        "coordinators cut off",
        "coordinators that stopped for a possible rival",
        "successors elected",
        "rounds while etcd was down and the lease over",
        "rounds under a coordinator that did not know of its successor",
        "models replaced by a higher version that was trained apart"};
    uint64_t first = argc == 3 ? strtoull(argv[1], NULL, 10) : 0;
    uint64_t count = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    if (!count) {
        fputs("Usage: simulate FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    for (uint64_t seed = first; seed < first + count; seed++)
        run_seed(seed, count == 1);
    bool has_all_events = true;
    for (enum counter counter = 0; counter < COUNTER_COUNT; counter++) {
        printf("%10" PRIu64 " %s\n", counters[counter], names[counter]);
        has_all_events &= counters[counter] > 0;
    }
    return has_all_events || count < MANY_SEEDS ? EXIT_SUCCESS : EXIT_FAILURE;
}

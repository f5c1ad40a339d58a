/* etcd, which is on side 0 of any partition, and the daemons' visits to it. This stands in for
 * daemon/cluster/election.c and candidacy.c. */
#include <inttypes.h>

#include "tests/sim/simulation.h"

bool election_lists(const struct daemon *daemon) {
    return daemon->lease_end_ns > real_ns();
}

static bool has_listed(const struct findings *findings, const struct daemon *daemon) {
    for (size_t index = 0; index < findings->listed_count; index++)
        if (findings->listed[index] == (uintptr_t)daemon)
            return true;
    return false;
}

/* A coordinator that has lost etcd cannot stop for a successor that it has never been told of. */
static void note_unaware_coordinators(const struct daemon *successor) {
    for (struct node_state *node = sim.nodes; node < sim.nodes + sim.node_count; node++) {
        struct daemon *other = node->daemon;
        if (other != successor && other->is_alive &&
            ((other->coordinator.mandate.revision && !has_listed(&other->taken, successor)) ||
             (other->found.elected == other && !has_listed(&other->found, successor))))
            other->coordinator.has_unknown_successor = true;
    }
}

static void begin_visit(void *subject, uint64_t token);

static void end_visit(void *subject, UNUSED uint64_t token) {
    struct daemon *daemon = subject;
    if (!daemon->is_alive || daemon_defers(daemon, end_visit, subject, 0))
        return;
    struct daemon *elected = daemon->found.elected;
    if (elected == daemon) {
        daemon->taken = daemon->found;
        coordinator_confirm(&daemon->coordinator, &daemon->taken);
    } else if (elected) {
        coordinator_stop(&daemon->coordinator);
    }
    if (elected ? elected != daemon->followed : !daemon->epoch && daemon->followed != daemon)
        daemon_follow(daemon, elected);
    schedule(daemon->epoch ? HEARTBEAT_NS : 1 + draw(HEARTBEAT_NS / 4), begin_visit, daemon, 0);
}

static void reach_etcd(void *subject, uint64_t asked_ns) {
    struct daemon *daemon = subject;
    struct etcd *etcd = &sim.etcd;
    if (etcd->is_down || daemon->node->side) {
        schedule(delay(HEARTBEAT_NS), begin_visit, daemon, 0);
        return;
    }
    etcd->is_held &= etcd->elected && election_lists(etcd->elected);
    daemon->lease_end_ns = real_ns() + LEASE_NS;
    if (!etcd->is_held && (!daemon->followed || daemon->followed == daemon)) {
        note_unaware_coordinators(daemon);
        if (daemon->coordinator.has_unknown_successor && daemon->coordinator.has_rounds)
            invariants_note_rival_elected(&daemon->coordinator.rounds);
        daemon->coordinator.has_unknown_successor = false;
        counters[COUNTER_SUCCESSOR] += etcd->elected && etcd->elected != daemon;
        *etcd = (struct etcd){daemon, etcd->revision + 1, .is_held = true};
        trace("node %td is elected at revision %" PRIu64, number_of(daemon), etcd->revision);
    }
    struct findings *found = &daemon->found;
    *found = (struct findings){asked_ns, etcd->is_held ? etcd->elected : NULL, etcd->revision};
    for (struct node_state *node = sim.nodes; node < sim.nodes + sim.node_count; node++)
        if (election_lists(node->daemon))
            found->listed[found->listed_count++] = (uintptr_t)node->daemon;
    bool loses_reply = !sim.have_faults_stopped && !sim.has_one_fault && draw(50) == 0;
    schedule(delay(sim.latency_ns), loses_reply ? begin_visit : end_visit, daemon, 0);
}

static void begin_visit(void *subject, UNUSED uint64_t token) {
    struct daemon *daemon = subject;
    if (daemon->is_alive && !daemon_defers(daemon, begin_visit, subject, 0))
        schedule(delay(sim.latency_ns), reach_etcd, daemon, real_ns());
}

void election_join(struct daemon *daemon) {
    schedule(delay(sim.latency_ns), begin_visit, daemon, 0);
}

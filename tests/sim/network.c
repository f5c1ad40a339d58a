/* Daemons, and their links to a coordinator. A link keeps its order until it breaks, and each end
 * learns of a break in its own time. */
#include "tests/sim/simulation.h"

#define RECONNECT_NS (3 * NS_PER_MS)

void link_transmit(struct link *link, enum direction direction, enum packet_kind kind,
                   const struct message *message, size_t bytes) {
    struct packet *packet = allocate_for_seed(sizeof *packet + bytes);
    uint64_t earliest_ns = sim.now_ns + delay(sim.latency_ns);
    link->busy_until_ns[direction] = MAX(link->busy_until_ns[direction], earliest_ns);
    *packet = (struct packet){link, kind, direction == UP ? link->daemon->epoch : link->epoch,
                              link->busy_until_ns[direction], bytes};
    if (bytes)
        memcpy(packet->message, message, bytes);
    schedule(packet->arrival_ns - sim.now_ns, direction == UP ? reach_coordinator : reach_node,
             packet, 0);
}

static void set_epoch(struct daemon *daemon, uint64_t epoch) {
    if (daemon->epoch == epoch)
        return;
    daemon->epoch = epoch;
    trace("node %td is %s", number_of(daemon), epoch ? "admitted" : "no longer admitted");
    LIST_FOR_EACH_OF (struct host, host, &sim.hosts) {
        if (host->daemon == daemon) {
            participant_link(&host->participant, epoch != 0);
            host_advance(host);
        }
    }
    if (epoch && sim.elects)
        link_transmit(daemon->link, UP, PACKET_REPORTED, NULL, 0);
}

void reach_node(void *subject, UNUSED uint64_t token) {
    struct packet *packet = subject;
    struct daemon *daemon = packet->link->daemon;
    if (packet_is_lost(packet) || daemon_defers(daemon, reach_node, subject, 0) ||
        daemon->link != packet->link)
        return;
    if (packet->kind == PACKET_EPOCH) {
        set_epoch(daemon, packet->epoch);
        return;
    }
    LIST_FOR_EACH_OF (struct host, host, &sim.hosts) {
        if (daemon->epoch == packet->epoch && host->daemon == daemon &&
            host->participant.id == packet->message->id) {
            participant_receive(&host->participant, packet->message, packet->bytes);
            host_advance(host);
        }
    }
}

void tell_round_coordinator(struct daemon *daemon, const struct message *message, size_t bytes) {
    link_transmit(daemon->link, UP, PACKET_MESSAGE, message, bytes);
}

/* It goes on for as long as the daemon has no link. */
static void call_coordinator(void *subject, UNUSED uint64_t token) {
    struct daemon *daemon = subject;
    if (!daemon->is_alive || daemon_defers(daemon, call_coordinator, subject, 0))
        return;
    struct daemon *called = sim.elects ? daemon->followed : sim.nodes->daemon;
    if (!called || !called->is_alive || called->node->side != daemon->node->side ||
        daemon_is_paused(called) || (sim.elects && !called->coordinator.mandate.revision)) {
        schedule(delay(RECONNECT_NS), call_coordinator, daemon, 0);
        return;
    }
    daemon->link = allocate_for_seed(sizeof *daemon->link);
    *daemon->link = (struct link){.daemon = daemon, .far_end = called, .broke_ns = NEVER_NS};
    coordinator_admit(daemon->link);
}

static void hang_up(void *subject, UNUSED uint64_t token) {
    struct link *link = subject;
    struct daemon *daemon = link->daemon;
    if (!daemon->is_alive || daemon_defers(daemon, hang_up, subject, 0) || daemon->link != link)
        return;
    set_epoch(daemon, 0);
    daemon->link = NULL;
    schedule(delay(RECONNECT_NS), call_coordinator, daemon, 0);
}

/* Silence shows after the limit, less the time since the last heartbeat. */
static uint64_t notice_ns(bool is_silent) {
    if (!is_silent)
        return delay(sim.latency_ns);
    return sim.elects ? HEARTBEAT_LIMIT_NS - draw(HEARTBEAT_NS) : delay(HEARTBEAT_LIMIT_NS / 4);
}

void link_break(struct link *link, bool is_silent) {
    if (!link || link->broke_ns != NEVER_NS)
        return;
    link->broke_ns = sim.now_ns;
    link->silent_since_ns = real_ns();
    link->daemon->disconnections += !sim.has_one_fault;
    schedule(notice_ns(is_silent), coordinator_lose_link, link, 0);
    schedule(notice_ns(is_silent), hang_up, link, 0);
}

void daemon_follow(struct daemon *daemon, struct daemon *elected) {
    struct link *link = daemon->link;
    daemon->followed = elected;
    if (!link)
        return;
    link_break(link, link->far_end->node->side != daemon->node->side);
    hang_up(link, 0);
}

static void break_links_of(struct daemon *daemon, bool is_silent) {
    link_break(daemon->link, is_silent);
    LIST_FOR_EACH_OF (struct link, link, &daemon->coordinator.links)
        link_break(link, is_silent);
}

void daemon_start(struct node_state *node) {
    node->daemon = allocate_for_seed(sizeof *node->daemon);
    *node->daemon = (struct daemon){.node = node, .is_alive = true};
    coordinator_init(&node->daemon->coordinator);
    schedule(delay(RECONNECT_NS), call_coordinator, node->daemon, 0);
    if (sim.elects)
        election_join(node->daemon);
}

void daemon_kill(struct node_state *node) {
    struct daemon *daemon = node->daemon;
    daemon->is_alive = false;
    daemon->disconnections++;
    LIST_FOR_EACH_OF (struct host, host, &sim.hosts)
        if (host->daemon == daemon)
            host_end(host);
    if (daemon->link && daemon->link->broke_ns == NEVER_NS && !node->is_lost)
        daemon->death_is_seen_by = daemon->link->far_end;
    break_links_of(daemon, node->is_lost);
    coordinator_stop(&daemon->coordinator);
}

/* What the others have sent until they give up is still read when the daemon wakes. */
static void give_up_on_paused(void *subject, UNUSED uint64_t token) {
    struct daemon *daemon = subject;
    if (daemon->link && daemon->link->far_end != daemon)
        link_break(daemon->link, false);
    LIST_FOR_EACH_OF (struct link, link, &daemon->coordinator.links)
        if (link->daemon != daemon)
            link_break(link, false);
}

void daemon_pause(struct node_state *node, uint64_t pause_ns) {
    node->daemon->paused_since_ns = real_ns();
    node->daemon->paused_until_ns = sim.now_ns + pause_ns;
    if (pause_ns > HEARTBEAT_LIMIT_NS)
        schedule(notice_ns(true), give_up_on_paused, node->daemon, 0);
}

bool daemon_defers(const struct daemon *daemon, void (*run)(void *, uint64_t), void *subject,
                   uint64_t token) {
    if (daemon_is_paused(daemon))
        schedule(daemon->paused_until_ns - sim.now_ns, run, subject, token);
    return daemon_is_paused(daemon);
}

void node_move(struct node_state *node, uint64_t side) {
    node->side = side;
    for (struct node_state *other = sim.nodes; other < sim.nodes + sim.node_count; other++)
        LIST_FOR_EACH_OF (struct link, link, &other->daemon->coordinator.links)
            if (link->daemon->node->side != other->side)
                link_break(link, true);
}

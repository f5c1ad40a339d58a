/* A daemon's part as the coordinator: its ends of the links, its round coordinator, and its mandate
 * if it is elected. This stands in for daemon/cluster/coordinator.c and the registry. */
#include <inttypes.h>

#include "tests/sim/simulation.h"

static struct daemon *daemon_of(const struct coordinator *coordinator) {
    return CONTAINER_OF(coordinator, struct daemon, coordinator);
}

static struct coordinator *holder_of(struct mandate *mandate) {
    return CONTAINER_OF(mandate, struct coordinator, mandate);
}

static struct link *find_link(struct coordinator *coordinator, uint64_t node) {
    LIST_FOR_EACH_OF (struct link, link, &coordinator->links)
        if ((uintptr_t)link->daemon == node)
            return link;
    return NULL;
}

static void drop_rounds(struct coordinator *coordinator) {
    if (coordinator->has_rounds)
        round_coordinator_deinit(&coordinator->rounds);
    coordinator->has_rounds = false;
    coordinator->alarm_ns = 0;
}

static void advance_rounds(struct coordinator *coordinator);
static void review_if_due(struct coordinator *coordinator);

static void on_alarm(void *subject, uint64_t time_ns) {
    struct coordinator *coordinator = subject;
    if (time_ns == coordinator->alarm_ns &&
        !daemon_defers(daemon_of(coordinator), on_alarm, subject, time_ns))
        advance_rounds(coordinator);
}

static void advance_rounds(struct coordinator *coordinator) {
    if (!coordinator->has_rounds)
        return;
    struct round_coordinator *rounds = &coordinator->rounds;
    uint64_t now_ns = running_clock_read(&coordinator->clock, real_ns());
    uint64_t head = rounds->head.stamp;
    rounds->wall_offset_ns = real_ns() - now_ns;
    rounds->attendance = coordinator->mandate.attendance;
    round_coordinator_advance(rounds, now_ns);
    uint64_t alarm_ns = plan_alarm(&coordinator->clock, rounds->due_ns);
    if (rounds == latest_round_coordinator())
        invariants_check_round_coordinator(rounds);
    else if (coordinator->has_unknown_successor)
        invariants_note_rival(rounds);
    else
        CHECK(!rounds->model_epoch || rounds->head.stamp == head,
              "node %td commits, though another has been elected",
              number_of(daemon_of(coordinator)));
    if (!rounds->node_record_count) {
        drop_rounds(coordinator);
        return;
    }
    if (alarm_ns != NEVER_NS && alarm_ns != coordinator->alarm_ns) {
        CHECK(rounds->due_ns > now_ns, "the round coordinator is due in the past");
        schedule(alarm_ns - sim.now_ns, on_alarm, coordinator, alarm_ns);
    }
    coordinator->alarm_ns = alarm_ns;
}

static void tell_participant(struct round_coordinator *rounds, uint64_t node,
                             const struct message *message, size_t bytes) {
    struct link *link = find_link(CONTAINER_OF(rounds, struct coordinator, rounds), node);
    if (link && link->epoch)
        link_transmit(link, DOWN, PACKET_MESSAGE, message, bytes);
}

static void take_message(struct coordinator *coordinator, struct packet *packet) {
    if (!coordinator->has_rounds) {
        if (!round_coordinator_is_node_status(packet->message, packet->bytes))
            return;
        round_coordinator_init(&coordinator->rounds, draw(UINT64_MAX), tell_participant);
        coordinator->has_rounds = true;
        coordinator->clock = (struct running_clock){0};
        trace("a new round coordinator on node %td", number_of(daemon_of(coordinator)));
    }
    round_coordinator_receive(&coordinator->rounds, (uintptr_t)packet->link->daemon,
                              packet->message, packet->bytes);
    advance_rounds(coordinator);
}

void reach_coordinator(void *subject, UNUSED uint64_t token) {
    struct packet *packet = subject;
    struct link *link = packet->link;
    struct coordinator *coordinator = &link->far_end->coordinator;
    if (packet_is_lost(packet) || daemon_defers(link->far_end, reach_coordinator, subject, 0))
        return;
    review_if_due(coordinator);
    if (!link->epoch || link->epoch != packet->epoch)
        return;
    if (packet->kind == PACKET_MESSAGE) {
        take_message(coordinator, packet);
    } else {
        mandate_note_report(&coordinator->mandate, (uintptr_t)link->daemon);
        review_if_due(coordinator);
    }
}

static void announce(struct link *link) {
    bool is_serving = !sim.elects || link->far_end->coordinator.mandate.is_serving;
    link->epoch = is_serving ? ++sim.last_epoch : 0;
    link_transmit(link, DOWN, PACKET_EPOCH, NULL, 0);
}

static void on_released(struct mandate *mandate, uint64_t node) {
    struct coordinator *coordinator = holder_of(mandate);
    if (coordinator->has_rounds)
        round_coordinator_lose_node(&coordinator->rounds, node);
    advance_rounds(coordinator);
}

static void remove_link(struct link *link) {
    struct mandate *mandate = &link->far_end->coordinator.mandate;
    trace("node %td loses node %td", number_of(link->far_end), number_of(link->daemon));
    list_remove(&link->link);
    link->epoch = 0;
    if (sim.elects)
        mandate_note_departure(mandate, (uintptr_t)link->daemon, real_ns());
    else
        on_released(mandate, (uintptr_t)link->daemon);
}

void coordinator_lose_link(void *subject, UNUSED uint64_t token) {
    struct link *link = subject;
    struct coordinator *coordinator = &link->far_end->coordinator;
    if (daemon_defers(link->far_end, coordinator_lose_link, subject, 0) ||
        find_link(coordinator, (uintptr_t)link->daemon) != link)
        return;
    remove_link(link);
    review_if_due(coordinator);
}

void coordinator_admit(struct link *link) {
    struct coordinator *coordinator = &link->far_end->coordinator;
    review_if_due(coordinator);
    struct link *former = find_link(coordinator, (uintptr_t)link->daemon);
    if (former)
        remove_link(former);
    if (sim.elects)
        CHECK(mandate_note_arrival(&coordinator->mandate, (uintptr_t)link->daemon), "no memory");
    list_append(&coordinator->links, &link->link);
    announce(link);
    review_if_due(coordinator);
}

static void on_review(void *subject, uint64_t due_ns) {
    struct coordinator *coordinator = subject;
    if (due_ns == coordinator->mandate.due_ns &&
        !daemon_defers(daemon_of(coordinator), on_review, subject, due_ns))
        review_if_due(coordinator);
}

static void review(struct coordinator *coordinator) {
    struct mandate *mandate = &coordinator->mandate;
    mandate_advance(mandate, real_ns());
    if (mandate->due_ns != NEVER_NS)
        schedule(mandate->due_ns - real_ns(), on_review, coordinator, mandate->due_ns);
}

static void review_if_due(struct coordinator *coordinator) {
    if (real_ns() >= coordinator->mandate.due_ns)
        review(coordinator);
}

/* A daemon that wakes takes what was sent during its pause for new. */
static uint64_t find_earliest_heard(struct mandate *mandate) {
    const struct daemon *daemon = daemon_of(holder_of(mandate));
    uint64_t earliest_ns = NEVER_NS;
    LIST_FOR_EACH_OF (struct link, link, &holder_of(mandate)->links) {
        uint64_t heard_ns = link->broke_ns == NEVER_NS ? real_ns() : link->silent_since_ns;
        if (daemon_is_paused(link->daemon))
            heard_ns = MIN(heard_ns, link->daemon->paused_since_ns);
        if (daemon->paused_since_ns && heard_ns > daemon->paused_since_ns)
            heard_ns = MAX(heard_ns, daemon->paused_until_ns);
        if (link->daemon != daemon)
            earliest_ns = MIN(earliest_ns, heard_ns);
    }
    return earliest_ns;
}

static enum death look_up_death(struct mandate *mandate, uint64_t node) {
    const struct daemon *daemon = (void *)(uintptr_t)node; // NOLINT(performance-no-int-to-ptr)
    return daemon->death_is_seen_by == daemon_of(holder_of(mandate)) ? DEATH_CERTAIN
                                                                     : DEATH_UNKNOWN;
}

static void on_turned(struct mandate *mandate) {
    struct coordinator *coordinator = holder_of(mandate);
    trace("node %td %s coordinating", number_of(daemon_of(coordinator)),
          mandate->is_serving ? "begins" : "stops");
    counters[COUNTER_STOPPED_COORDINATOR] += !mandate->is_serving;
    drop_rounds(coordinator);
    LIST_FOR_EACH_OF (struct link, link, &coordinator->links)
        announce(link);
}

static void on_attendance_changed(struct mandate *mandate) {
    advance_rounds(holder_of(mandate));
}

void coordinator_confirm(struct coordinator *coordinator, const struct findings *findings) {
    mandate_confirm(&coordinator->mandate, findings->revision, findings->asked_ns,
                    findings->asked_ns + LEASE_NS, findings->listed, findings->listed_count);
    review(coordinator);
}

void coordinator_init(struct coordinator *coordinator) {
    static const struct mandate_port port = {find_earliest_heard, look_up_death, on_turned,
                                             on_released, on_attendance_changed};
    list_init(&coordinator->links);
    mandate_init(&coordinator->mandate, &port, HEARTBEAT_NS);
}

void coordinator_stop(struct coordinator *coordinator) {
    drop_rounds(coordinator);
    mandate_clear(&coordinator->mandate);
    coordinator->has_unknown_successor = false;
    LIST_FOR_EACH_OF (struct link, link, &coordinator->links) {
        link_break(link, false);
        list_remove(&link->link);
        link->epoch = 0;
    }
}

const struct round_coordinator *latest_round_coordinator(void) {
    const struct daemon *daemon = latest_coordinator();
    return daemon && daemon->coordinator.has_rounds ? &daemon->coordinator.rounds : NULL;
}

#include "daemon/successor.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/hash.h"
#include "daemon/server.h"
#include "daemon/span/span.h"

/* After a shrink's deadline, how long other nodes' seats get to arrive. */
#define LAST_SEATS_NS (1500 * NS_PER_MS)

struct successor {
    struct rendezvous rendezvous;
    struct group *parent;
    bool has_offered; /* this node's seats are final */
    bool is_overdue;
    struct loop_timer timer;
};

static bool is_shrink(const struct successor *successor) {
    return successor->rendezvous.type == WIRE_SHRINK;
}

static void successor_free(struct successor *successor) {
    successor->parent->successor = NULL;
    loop_timer_stop(&successor->timer);
    rendezvous_deinit(&successor->rendezvous);
    free(successor);
}

static void fail(struct successor *successor, int status) {
    rendezvous_refuse_all(&successor->rendezvous, status);
    successor_free(successor);
}

/* Makes one group of these ranks, in this order, if any of them is on this node. */
static void form(struct successor *successor, const uint32_t *ranks, uint32_t size, int32_t color) {
    const struct group *parent = successor->parent;
    struct lineup lineup = {"", size, parent->options, 0, parent->gpu_staging_bytes};
    struct text name = {0};
    text_append(&name, "%s", parent->roster.name);
    if (!is_shrink(successor))
        text_append(&name, "/%d", color);
    text_copy(lineup.name, name.chars, sizeof lineup.name);
    bool has_own = false;
    for (uint32_t rank = 0; rank < size; rank++) {
        if (parent->span)
            lineup.ranks[rank] = span_seat_of(parent->span, ranks[rank]);
        lineup.ranks[rank].parent_rank = (int32_t)ranks[rank];
        has_own |= !lineup.ranks[rank].node;
    }
    /* Nodes that have come to different members do not mistake each other's group for their own. */
    if (parent->span) {
        const uint64_t origin[] = {parent->span->id,
                                   is_shrink(successor) ? UINT64_MAX : parent->splits};
        lineup.id =
            hash_bytes(hash_bytes(HASH_SEED, origin, sizeof origin), ranks, size * sizeof *ranks);
    }
    if (has_own)
        rendezvous_form(&successor->rendezvous, &lineup, ranks);
}

static void conclude(struct successor *successor) {
    struct rendezvous *rendezvous = &successor->rendezvous;
    struct group *parent = successor->parent;
    const struct muster_seat *seats = rendezvous->muster.seats;
    uint32_t order[MAX_RANKS] = {0};
    uint32_t count = muster_order(&rendezvous->muster, order);
    /* There is one set of survivors, so that a rank which wakes later cannot start another. */
    parent->has_shrunk |= is_shrink(successor) && (count || parent->span);
    parent->splits += !is_shrink(successor);
    if (count && seats[order[0]].color < GRADBUS_NO_COLOR) {
        fail(successor,
             ERROR(GRADBUS_EINVAL, "rank %u passed colour %d; use 0 or more, or GRADBUS_NO_COLOR",
                   order[0], seats[order[0]].color));
        return;
    }
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        int32_t color = seats[order[first]].color;
        while (end < count && seats[order[end]].color == color)
            end++;
        if (color != GRADBUS_NO_COLOR)
            form(successor, order + first, end - first, color);
    }
    fail(successor, 0);
    if (parent->span)
        span_wind_down(parent->span);
}

static void offer_seats(struct successor *successor, bool is_final, uint64_t timeout_ns) {
    struct group *parent = successor->parent;
    struct muster *muster = &successor->rendezvous.muster;
    union {
        struct seats_message head;
        char room[sizeof(struct seats_message) + MAX_RANKS * sizeof(struct offered_seat)];
    } message;
    struct seats_message *offer = &message.head;
    *offer = (struct seats_message){
        {MESSAGE_SEATS}, parent->splits, timeout_ns, is_shrink(successor), is_final};
    for (uint32_t seat = 0; is_final && seat < parent->roster.size; seat++) {
        uint32_t rank = parent->members[seat].rank;
        if (muster->seats[rank].attendance == PRESENT)
            offer->seats[offer->head.count++] =
                (struct offered_seat){rank, muster->seats[rank].color, muster->seats[rank].key};
        else
            muster_excuse(muster, rank);
    }
    successor->has_offered = is_final;
    span_tell_all(parent->span, &offer->head,
                  sizeof *offer + offer->head.count * sizeof *offer->seats);
}

static void take_other_nodes(struct successor *successor) {
    struct group *parent = successor->parent;
    const struct placement *placement = &parent->span->placement;
    struct muster *muster = &successor->rendezvous.muster;
    for (uint32_t node = 0; node < placement->nodes; node++) {
        const struct span_peer *peer = &parent->span->peers[node];
        const struct seats_message *offer = span_offer(peer, is_shrink(successor), parent->splits);
        /* An offer counts even if its node has gone since, as others may not know that yet. */
        bool is_out = is_shrink(successor) && !offer && (peer->is_lost || peer->has_left);
        if (node == placement->own || (!offer && !is_out))
            continue;
        for (uint32_t seat = 0; seat < placement_count(placement, node); seat++)
            muster_excuse(muster, placement_rank(placement, node, seat));
        for (uint32_t index = 0; !is_out && index < offer->head.count; index++)
            muster_arrive(muster, offer->seats[index].rank, offer->seats[index].color,
                          offer->seats[index].key);
    }
}

static void review(struct successor *successor) {
    const struct group *parent = successor->parent;
    const struct muster *muster = &successor->rendezvous.muster;
    if (parent->span) {
        bool is_complete = true;
        for (uint32_t seat = 0; seat < parent->roster.size; seat++)
            is_complete &= muster->seats[parent->members[seat].rank].attendance != AWAITED;
        if (!successor->has_offered && (is_complete || successor->is_overdue))
            offer_seats(successor, true, 0);
        take_other_nodes(successor);
    }
    if (!muster->awaited)
        conclude(successor);
}

static void on_overdue(struct rendezvous *rendezvous, uint64_t timeout_ns) {
    struct successor *successor = CONTAINER_OF(rendezvous, struct successor, rendezvous);
    struct group *parent = successor->parent;
    if (!is_shrink(successor)) {
        struct rank_set absent = muster_awaited(&rendezvous->muster);
        struct text text = {0};
        text_append(&text, "waited %g s for ", ns_to_seconds(timeout_ns));
        rank_set_describe(&absent, &text);
        text_append(&text, " to call split%s", parent->span ? ", or for their nodes" : "");
        /* Other nodes say nothing until all their ranks have come, so nobody can be blamed. */
        group_fail(parent, GRADBUS_ETIMEOUT, text.chars, parent->span ? NULL : &absent);
    } else if (!parent->span) {
        conclude(successor);
    } else if (!successor->is_overdue) {
        successor->is_overdue = true;
        loop_timer_start(rendezvous->job->server->loop, &successor->timer, LAST_SEATS_NS);
        review(successor);
    }
}

static void on_timer(struct loop_timer *timer) {
    struct successor *successor = CONTAINER_OF(timer, struct successor, timer);
    if (successor->is_overdue)
        conclude(successor);
    else
        on_overdue(&successor->rendezvous, 0);
}

static int successor_new(struct group *parent, enum wire_type type) {
    struct successor *successor = calloc(1, sizeof *successor);
    if (!successor || rendezvous_init(&successor->rendezvous, parent->job, type, parent->size)) {
        free(successor);
        return ERROR_NO_MEMORY();
    }
    successor->rendezvous.overdue = on_overdue;
    successor->parent = parent;
    loop_timer_init(&successor->timer, on_timer);
    struct failure failure = {0};
    if (group_has_failed(parent))
        roster_read_failure(&parent->roster, &failure);
    for (const struct member *member = parent->members;
         member < parent->members + parent->roster.size; member++)
        if (!member->client || rank_set_has(&failure.blamed, member->rank) ||
            (parent->span && rank_set_has(&parent->span->blamed, member->rank)))
            muster_excuse(&successor->rendezvous.muster, member->rank);
    parent->successor = successor;
    return 0;
}

static int check(const struct member *member, enum wire_type type) {
    struct group *parent = member->group;
    group_notice_failure(parent);
    if (type == WIRE_SPLIT && group_has_failed(parent)) {
        struct failure failure;
        roster_read_failure(&parent->roster, &failure);
        return ERROR(failure.status, "%s", failure.text);
    }
    if (type == WIRE_SHRINK && !group_has_failed(parent))
        return ERROR(GRADBUS_EINVAL, "the group has not failed");
    const struct successor *successor = parent->successor;
    if (successor && successor->rendezvous.applicants[member->rank])
        return ERROR(GRADBUS_EINVAL, "this rank's last split or shrink has not ended yet");
    if (parent->has_shrunk || (successor && successor->has_offered))
        return ERROR(GRADBUS_ETIMEOUT, "the survivors have already formed their group");
    return 0;
}

int successor_apply(struct applicant *applicant, const struct member *member,
                    const struct wire_request *request) {
    struct group *parent = member->group;
    int status = check(member, request->type);
    if (status == 0 && !parent->successor)
        status = successor_new(parent, request->type);
    if (status < 0)
        return status;
    struct successor *successor = parent->successor;
    bool is_split = request->type == WIRE_SPLIT;
    rendezvous_seat(&successor->rendezvous, applicant, member->rank,
                    is_split ? request->meet.color : 0, is_split ? request->meet.key : 0);
    if (parent->span && !is_split)
        offer_seats(successor, false, request->meet.timeout_ns);
    review(successor);
    return 0;
}

void successor_parent_failed(struct group *parent, const struct failure *failure) {
    if (parent->successor)
        fail(parent->successor, ERROR(failure->status, "%s", failure->text));
}

void successor_excuse(struct group *parent, uint32_t rank) {
    struct successor *successor = parent->successor;
    if (!successor)
        return;
    rendezvous_answer(&successor->rendezvous, rank,
                      ERROR(GRADBUS_EABORTED, "this rank left the group"));
    /* The other nodes count on what they were offered. The new group then fails at once. */
    if (!successor->has_offered)
        muster_excuse(&successor->rendezvous.muster, rank);
    review(successor);
}

void successor_review(struct group *parent) {
    if (parent->successor)
        review(parent->successor);
}

void successor_prompt(struct group *parent, uint64_t timeout_ns) {
    if (parent->has_shrunk || (!parent->successor && successor_new(parent, WIRE_SHRINK) < 0))
        return;
    /* The earliest deadline on any node holds for all. */
    struct successor *successor = parent->successor;
    if (!successor->is_overdue && (list_is_empty(&successor->timer.link) ||
                                   clock_now_ns() + timeout_ns < successor->timer.deadline_ns))
        loop_timer_start(parent->job->server->loop, &successor->timer, timeout_ns);
    review(successor);
}

void successor_drop(struct group *parent) {
    if (parent->successor)
        successor_free(parent->successor);
}

const struct rendezvous *successor_rendezvous(const struct group *parent) {
    return parent->successor ? &parent->successor->rendezvous : NULL;
}

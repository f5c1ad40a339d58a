#include "daemon/elastic/round_coordinator/model_history.h"

#include "daemon/elastic/precedence.h"
#include "daemon/elastic/round_coordinator/attempt.h"
#include "daemon/elastic/round_coordinator/topology.h"

void model_history_record(struct round_coordinator *coordinator, struct position position) {
    coordinator->head = position;
    coordinator->history[position.round % ROUND_COORDINATOR_HISTORY] =
        (struct commit){position.round, position.stamp};
}

void model_history_forget(struct round_coordinator *coordinator) {
    coordinator->model_epoch = 0;
    coordinator->may_extend_branch = false;
    coordinator->first = coordinator->head = coordinator->missing = (struct position){0};
    memset(coordinator->history, 0, sizeof coordinator->history);
    memset(coordinator->clocks, 0, sizeof coordinator->clocks);
    if (attempt_is_exchanging(coordinator) || topology_is_transferring(coordinator))
        topology_dissolve(coordinator);
    attempt_abandon(coordinator);
}

/* The best model that is known to have been the common one, whether or not anybody holds it. */
static struct position find_newest(const struct round_coordinator *coordinator) {
    struct position newest = better_of(coordinator->head, coordinator->missing);
    FOR_EACH_NODE_RECORD (record, coordinator)
        newest = better_of(newest, record->node_status.seen);
    return newest;
}

static uint64_t count_lost(const struct round_coordinator *coordinator, struct position newest,
                           struct position next, bool was_common) {
    /* A rival is a model that was trained as far under an earlier round coordinator. It contains
     * none of this model epoch's rounds. */
    bool is_rival =
        was_common && next.version >= coordinator->head.version &&
        coordinator->history[next.round % ROUND_COORDINATOR_HISTORY].stamp != next.stamp;
    uint64_t of_model_epoch = is_rival ? coordinator->head.version - coordinator->first.version : 0;
    uint64_t of_head = position_versions_lost(coordinator->head, next);
    return MAX(MAX(of_model_epoch, of_head), position_versions_lost(newest, next));
}

static void begin_model_epoch(struct round_coordinator *coordinator, struct position position) {
    struct position newest = find_newest(coordinator);
    bool was_common = position_was_common(position);
    struct origin *origin = &position.origin;
    if (!was_common)
        origin->began_ns =
            MAX(coordinator->now_ns + coordinator->wall_offset_ns, newest.origin.began_ns + 1);
    if (!was_common && origin->replaces_below)
        origin->replaces_below = MAX(origin->replaces_below, newest.version + 1);
    coordinator->lost_versions = count_lost(coordinator, newest, position, was_common);
    model_history_forget(coordinator);
    coordinator->model_epoch = round_coordinator_new_id(coordinator);
    coordinator->first = position;
    model_history_record(coordinator, position);
    coordinator->started_through = coordinator->closed_through = position.round;
}

static struct position best_held(const struct node_status *node_status) {
    struct position sought = better_of(node_status->claim, node_status->checkpoint);
    return node_status->holders ? better_of(node_status->position, sought) : sought;
}

bool model_history_is_awaited_by(const struct round_coordinator *coordinator,
                                 const struct node_status *node_status) {
    return node_status->returned &&
           node_status->last_membership.incarnation != coordinator->incarnation &&
           (!coordinator->model_epoch ||
            position_outranks(best_held(node_status), coordinator->head));
}

/* A member that has yet to return may have applied a result that nobody here knows. But a node
 * that holds the model had each result before it was committed. With one of those, nodes that etcd
 * no longer lists are not waited for. That holds only until there is a common model: a node that
 * returns later drops the result that it held, and the holders may have another model. */
static bool awaits_recovery(struct round_coordinator *coordinator) {
    uint64_t returned = 0;
    bool has_holder = false;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct node_status *node_status = &record->node_status;
        has_holder |= node_status->holders > 0 && !coordinator->model_epoch;
        if (coordinator->recovery == RECOVERY_AHEAD &&
            model_history_is_awaited_by(coordinator, node_status)) {
            coordinator->recovery = RECOVERY_UNDER_WAY;
            coordinator->recovery_end_ns = coordinator->now_ns + coordinator->terms.eviction_ns;
        }
        if (node_status->last_membership.incarnation != coordinator->incarnation) {
            coordinator->recovery_size =
                MAX(coordinator->recovery_size, node_status->last_membership.members);
            returned += node_status->returned;
        }
    }
    if (coordinator->recovery == RECOVERY_UNDER_WAY &&
        (returned >= coordinator->recovery_size ||
         (has_holder && coordinator->attendance == ATTENDANCE_COMPLETE) ||
         round_coordinator_has_reached(coordinator, coordinator->recovery_end_ns)))
        coordinator->recovery = RECOVERY_OVER;
    return coordinator->recovery == RECOVERY_UNDER_WAY ||
           coordinator->attendance == ATTENDANCE_GATHERING;
}

/* Returns the result of the latest attempt, unless a node in that attempt lacks it. The previous
 * round coordinator may have committed that result. */
static struct position find_held(const struct round_coordinator *coordinator,
                                 struct position head) {
    uint64_t ballot = 0;
    struct position held = {0};
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct node_status *node_status = &record->node_status;
        if (node_status->position.stamp != head.stamp || node_status->ballot < ballot)
            continue;
        if (node_status->ballot > ballot || !node_status->held.stamp)
            held = node_status->held;
        ballot = node_status->ballot;
    }
    return held;
}

/* Goes on from where the nodes were under the previous round coordinator, unless a member's own
 * model is further ahead and can fill the vacancy. */
static void resume_from_nodes(struct round_coordinator *coordinator, struct position claim) {
    struct position newest = {0};
    FOR_EACH_NODE_RECORD (record, coordinator)
        if (record->node_status.holders)
            newest = better_of(newest, record->node_status.position);
    if (!newest.stamp)
        return;
    struct position held = find_held(coordinator, newest);
    if (position_outranks(claim, newest) && claim.stamp != held.stamp &&
        position_may_stand_in(claim, find_newest(coordinator)))
        return;
    begin_model_epoch(coordinator, held.stamp ? held : newest);
    if (held.stamp)
        coordinator->history[newest.round % ROUND_COORDINATOR_HISTORY] =
            (struct commit){newest.round, newest.stamp};
}

static bool has_no_holder(const struct round_coordinator *coordinator) {
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct node_status *node_status = &record->node_status;
        if (!node_record_is_current(coordinator, record) || node_status->holders ||
            node_status->snapshot.id)
            return false;
    }
    return !topology_is_transferring(coordinator);
}

void model_history_note_lost_node(struct round_coordinator *coordinator,
                                  const struct node_status *node_status) {
    struct position held = better_of(best_held(node_status), node_status->adrift);
    /* The last commit may have reached the node since it sent this status. */
    if (node_status->holders && node_status->model_epoch == coordinator->model_epoch)
        held = better_of(held, coordinator->head);
    if (position_was_common(held) && !position_outranks(coordinator->head, held))
        coordinator->missing = better_of(coordinator->missing, held);
    if (held.version) {
        coordinator->missing_version = MAX(coordinator->missing_version, held.version);
        coordinator->missing_until_ns = 0;
    }
}

static void expire_missing_version(struct round_coordinator *coordinator) {
    if (coordinator->missing_version && !coordinator->missing_until_ns)
        coordinator->missing_until_ns = coordinator->now_ns + coordinator->terms.eviction_ns;
    if (round_coordinator_has_reached(coordinator, coordinator->missing_until_ns))
        coordinator->missing_version = 0;
}

/* Going back to an older model would give versions a second result, so it is the last resort. */
static bool expects_better_model(const struct round_coordinator *coordinator, struct position claim,
                                 struct position newest) {
    FOR_EACH_NODE_RECORD (record, coordinator)
        if (position_outranks(record->node_status.adrift, claim) &&
            position_may_stand_in(record->node_status.adrift, newest))
            return true;
    return claim.version < coordinator->missing_version;
}

/* Nobody holds the common model, or there is none yet. */
static void fill_vacancy(struct round_coordinator *coordinator, struct position claim,
                         struct position checkpoint) {
    /* Remember the newest model, since the members that know of it may leave. */
    struct position newest = coordinator->missing = find_newest(coordinator);
    struct position best =
        position_may_stand_in(claim, newest) ? better_of(claim, checkpoint) : checkpoint;
    /* A member has the head's model, and is only waiting for its memory. */
    if (coordinator->model_epoch && positions_match(best, coordinator->head))
        return;
    if (expects_better_model(coordinator, best, newest))
        return;
    if (best.stamp)
        begin_model_epoch(coordinator, best);
    else
        coordinator->is_model_lost = true;
}

bool model_history_advance(struct round_coordinator *coordinator) {
    expire_missing_version(coordinator);
    coordinator->is_model_lost = false;
    if (awaits_recovery(coordinator))
        return false;

    struct position claim = {0};
    struct position checkpoint = {0};
    FOR_EACH_NODE_RECORD (record, coordinator) {
        claim = better_of(claim, record->node_status.claim);
        checkpoint = better_of(checkpoint, record->node_status.checkpoint);
    }
    struct position best = better_of(claim, checkpoint);
    if (!coordinator->model_epoch)
        resume_from_nodes(coordinator, best);
    if (coordinator->model_epoch && position_outranks(best, coordinator->head))
        begin_model_epoch(coordinator, best);
    else if (coordinator->model_epoch && position_outranks(claim, coordinator->head))
        begin_model_epoch(coordinator, claim);
    else if (!coordinator->model_epoch || has_no_holder(coordinator))
        fill_vacancy(coordinator, claim, checkpoint);
    return coordinator->model_epoch != 0;
}

/* The leader stays, unless another candidate has a higher fitness. */
static void elect_leader(struct round_coordinator *coordinator,
                         struct cluster_status *cluster_status) {
    const struct node_status *best = NULL;
    uint64_t best_fitness = 0;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct node_status *node_status = &record->node_status;
        uint64_t fitness = 2 * node_status->fitness + (node_status->head.id == coordinator->leader);
        if (node_status->candidate.id && fitness > best_fitness) {
            best = node_status;
            best_fitness = fitness;
        }
    }
    if (best) {
        coordinator->leader = best->head.id;
        cluster_status->leader = best->candidate;
    }
}

static void describe_vacancy(const struct round_coordinator *coordinator, struct vacancy *vacancy) {
    const struct node_status *best = NULL;
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct node_status *node_status = &record->node_status;
        if (node_status->holder.id &&
            (!best || position_is_better(node_status->adrift, best->adrift)))
            best = node_status;
    }
    vacancy->is_lost = coordinator->is_model_lost;
    vacancy->newest = find_newest(coordinator);
    if (best)
        memcpy(vacancy->holder, best->holder.name, sizeof vacancy->holder);
}

bool model_history_can_spare_candidate(const struct round_coordinator *coordinator,
                                       const struct node_record *record) {
    if (record->node_status.fitness != FITNESS_OVERDUE)
        return false;
    FOR_EACH_NODE_RECORD (other, coordinator)
        if (other != record && other->node_status.head.id == coordinator->leader)
            return other->node_status.fitness != FITNESS_NONE &&
                   node_record_is_current(coordinator, other);
    return false;
}

void model_history_describe(struct round_coordinator *coordinator,
                            struct cluster_status *cluster_status) {
    elect_leader(coordinator, cluster_status);
    if (!cluster_status->leader.id)
        describe_vacancy(coordinator, &cluster_status->vacancy);
    FOR_EACH_NODE_RECORD (record, coordinator) {
        if (topology_wants_snapshot(coordinator, record)) {
            cluster_status->wants_state = true;
            cluster_status->floor = MAX(cluster_status->floor, record->node_status.floor);
        }
    }
    FOR_EACH_NODE_RECORD (record, coordinator) {
        const struct snapshot *snapshot = &record->node_status.snapshot;
        bool is_stale = cluster_status->floor > snapshot->position.round;
        if (snapshot->id && snapshot->id != record->spent_snapshot &&
            (is_stale || !cluster_status->wants_state)) {
            record->spent_snapshot = snapshot->id;
            coordinator->stale_snapshots += is_stale;
        }
    }
    cluster_status->stale_snapshots = coordinator->stale_snapshots;
}

void model_history_describe_attempt(const struct round_coordinator *coordinator,
                                    const struct node_status *node_status,
                                    struct cluster_status *cluster_status) {
    uint64_t round = node_status->position.round + 1;
    const struct commit *commit = &coordinator->history[round % ROUND_COORDINATOR_HISTORY];
    if (!node_status->stamp || node_status->stamp == coordinator->head.stamp ||
        commit->round != round)
        return;
    cluster_status->ruled_stamp = node_status->stamp;
    if (commit->stamp == node_status->stamp)
        cluster_status->outcome = ATTEMPT_OUTCOME_COMMITTED;
    else if (coordinator->history[(round - 1) % ROUND_COORDINATOR_HISTORY].stamp ==
             node_status->position.stamp)
        cluster_status->outcome = ATTEMPT_OUTCOME_ABANDONED;
}

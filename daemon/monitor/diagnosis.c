#include "daemon/monitor/diagnosis.h"

#include "base/cleanup.h"
#include "collective/match.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/successor.h"
#include "daemon/elastic/instance.h"
#include "daemon/internode/internode.h"
#include "daemon/internode/proxy_channel.h"
#include "daemon/monitor/stall.h"
#include "daemon/monitor/stall_report.h"

enum { MOST_STALLS = 64 };

/* A group's stall reports, by node. */
struct group_reports {
    struct group *group;
    const struct stall_report *own;
    uint32_t nodes;
    uint64_t now_ns;
};

/* NULL for a node that has not answered lately. */
static const struct stall_report *stall_report_of(const struct group_reports *reports,
                                                  uint32_t node) {
    const struct internode *internode = internode_of(reports->group);
    if (!internode || node == internode->placement.own)
        return reports->own;
    const struct internode_peer *peer = &internode->peers[node];
    return remote_query_has_answer(&peer->stall_request, reports->now_ns) ? peer->stall_report
                                                                          : NULL;
}

static const char *node_name(const struct group *group, uint32_t node) {
    return group->placement ? internode_of(group)->peers[node].node.name
                            : core_node_name(group->job->core);
}

/* The oldest operation that has waited so long on any node. One that this node has seen end does
 * not count. */
static const struct stall_report_channel *find_waiting(const struct group_reports *reports,
                                                       uint32_t index, uint64_t least_ns) {
    const struct stall_report_channel *found = NULL;
    for (uint32_t node = 0; node < reports->nodes; node++) {
        const struct stall_report *stall_report = stall_report_of(reports, node);
        const struct stall_report_channel *other =
            stall_report ? &stall_report->channels[index] : NULL;
        if (!other || other->waited_ns < least_ns ||
            sequence_before(other->sequence, reports->own->channels[index].sequence))
            continue;
        if (!found || sequence_before(other->sequence, found->sequence) ||
            (other->sequence == found->sequence && other->waited_ns > found->waited_ns))
            found = other;
    }
    return found;
}

/* Counts the ranks that are late in that way. With a `stall`, they are added to it as culprits. */
static uint32_t blame(const struct group_reports *reports, uint32_t index, uint64_t sequence,
                      enum tardiness wanted, struct stall *stall) {
    struct group *group = reports->group;
    uint32_t count = 0;
    for (uint32_t node = 0; node < reports->nodes; node++) {
        const struct stall_report *stall_report = stall_report_of(reports, node);
        if (!stall_report || sequence_before(sequence, stall_report->channels[index].sequence))
            continue;
        uint32_t local_ranks =
            group->placement ? placement_count(group->placement, node) : group->size;
        for (uint32_t local_rank = 0; local_rank < local_ranks; local_rank++) {
            const struct stall_report_rank *state = &stall_report->local_ranks[local_rank];
            if ((state->absent >> index & 1) * TARDY_ABSENT +
                    (state->slow >> index & 1) * TARDY_SLOW !=
                wanted)
                continue;
            uint32_t rank =
                group->placement ? placement_rank(group->placement, node, local_rank) : local_rank;
            count++;
            if (stall)
                stall_blame(stall,
                            (struct culprit){&state->process, node_name(group, node),
                                             group_page_title(&group->group_page, rank),
                                             .client = stall_report == reports->own
                                                           ? group->members[local_rank].client
                                                           : NULL,
                                             .group = group, .group_rank = rank});
        }
    }
    return count;
}

static void explain(const struct group_reports *reports, uint32_t index,
                    const struct stall_report_channel *waiting, struct stall *stall) {
    stall->awaited_action = "call it";
    if (blame(reports, index, waiting->sequence, TARDY_ABSENT, stall))
        return;
    stall->awaited_action =
        waiting->is_on_gpu ? "get there on its CUDA stream" : "finish a part of it";
    if (blame(reports, index, waiting->sequence, TARDY_SLOW, stall))
        return;
    for (uint32_t node = 0; node < reports->nodes; node++) {
        if (!stall_report_of(reports, node)) {
            text_append(&stall->cause, "node %s, which does not answer",
                        node_name(reports->group, node));
            return;
        }
    }
    text_append(&stall->cause, "%s",
                blame(reports, index, waiting->sequence, TARDY_HELD, NULL)
                    ? "an operation on another channel, whose bytes it needs"
                : reports->nodes > 1 ? "the network between the nodes' daemons"
                : waiting->is_on_gpu ? "the job's GPU worker to run it"
                                     : "the daemon to finish it");
}

static json_t *diagnose_channel(const struct group_reports *reports, uint32_t index,
                                uint64_t least_ns, bool *is_awaiting) {
    const struct group_page *group_page = &reports->group->group_page;
    const struct stall_report_channel *waiting = find_waiting(reports, index, least_ns);
    if (!waiting)
        return NULL;
    struct stall stall = {kind_name(waiting->kind),
                          group_page->name,
                          group_page->pair.is_one ? index / 2 : index,
                          sequence_number(waiting->sequence),
                          .site = waiting->site,
                          .waited_ns = waiting->waited_ns,
                          .is_past = group_has_failed(reports->group)};
    match_name_operation(&(struct channel_map){.group_page = group_page, .index = index},
                         waiting->sequence, waiting->kind, &stall.subject);
    explain(reports, index, waiting, &stall);
    return stall.culprit_count || !stall.is_past ? stall_finish(&stall, is_awaiting) : NULL;
}

static struct group_reports reports_for(struct group *group, const struct stall_report *own) {
    return (struct group_reports){group, own, group->placement ? group->placement->nodes : 1,
                                  clock_now_ns()};
}

json_t *diagnose_failure(struct group *group) {
    CLEANUP_FREE struct stall_report *glance = stall_report_take(group);
    if (!stall_report_longest_wait_ns(glance))
        return NULL;
    group_look_at_ranks(group);
    CLEANUP_FREE struct stall_report *own = stall_report_take(group);
    const struct group_reports reports = reports_for(group, own);
    json_t *stall = NULL;
    for (uint32_t index = 0; own && !stall && index < MAX_CHANNELS; index++)
        stall = diagnose_channel(&reports, index, 1, &(bool){false});
    return stall;
}

static bool is_quiet(const struct group *group) {
    const struct timebase timebase = timebase_now();
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        struct channel *channel = group->channels[index];
        const struct timing *last =
            channel
                ? channel_timing(channel, proxy_channel_ended_until(proxy_channel_of(channel)) - 1)
                : NULL;
        uint64_t ended_ns =
            last ? timebase_ns(&timebase,
                               atomic_load_explicit(&last->ended_ticks, memory_order_relaxed))
                 : 0;
        if (ended_ns + STALL_NS > timebase.now_ns)
            return false;
    }
    return true;
}

static void diagnose_operations(struct group *group, struct diagnosis *diagnosis) {
    group_look_at_ranks(group);
    CLEANUP_FREE struct stall_report *own = stall_report_take(group);
    if (!own)
        return;
    /* In a group that is quiet here, the other nodes may be waiting for this one. */
    if (group->placement && (stall_report_longest_wait_ns(own) >= STALL_NS || is_quiet(group)))
        diagnosis->is_awaiting |= stall_reports_request(internode_of(group), own);
    const struct group_reports reports = reports_for(group, own);
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        json_t *stall = diagnose_channel(&reports, index, STALL_NS, &diagnosis->is_awaiting);
        if (stall)
            json_array_append_new(diagnosis->stalls, stall);
    }
}

/* How long ago that was, or 0 if it is too recent to count as a stall. */
static uint64_t stalled_since(uint64_t began_ns) {
    uint64_t waited_ns = began_ns ? clock_now_ns() - began_ns : 0;
    return waited_ns >= STALL_NS ? waited_ns : 0;
}

static uint64_t rendezvous_stall_ns(const struct rendezvous *rendezvous) {
    return rendezvous && rendezvous_is_attended(rendezvous) ? stalled_since(rendezvous->began_ns)
                                                            : 0;
}

static void diagnose_split(struct group *group, struct diagnosis *diagnosis) {
    const struct rendezvous *rendezvous = successor_rendezvous(group);
    struct stall stall = {.group = group->group_page.name,
                          .waited_ns = rendezvous_stall_ns(rendezvous),
                          .awaited_action = "call it"};
    if (!stall.waited_ns)
        return;
    stall.site = rendezvous_waiters(rendezvous).at->site;
    stall.operation = rendezvous->type == WIRE_SHRINK ? "shrink" : "split";
    text_append(&stall.subject, "the %s of group \"%s\"", stall.operation, stall.group);
    group_look_at_ranks(group);
    struct rank_set awaited = rendezvous_awaited(rendezvous);
    for (const struct member *member = group->members;
         member < group->members + group->group_page.size; member++)
        if (rank_set_has(&awaited, member->rank))
            stall_blame(&stall, (struct culprit){&member->process, core_node_name(group->job->core),
                                                 member->rank, .client = member->client});
    text_append(&stall.cause, "another node's ");
    rank_set_describe(&awaited, &stall.cause);
    json_array_append_new(diagnosis->stalls, stall_finish(&stall, &diagnosis->is_awaiting));
}

static void diagnose_join(struct join *join, struct diagnosis *diagnosis) {
    struct stall stall = {"join", join->name, .waited_ns = rendezvous_stall_ns(&join->rendezvous),
                          .awaited_action = "start and join"};
    if (!stall.waited_ns)
        return;
    stall.site = rendezvous_waiters(&join->rendezvous).at->site;
    text_append(&stall.subject, "the join of group \"%s\"", join->name);
    struct rank_set absent;
    if (join_find_absent(join, &absent, &diagnosis->is_awaiting)) {
        for (uint32_t rank = 0; rank < join->rendezvous.size; rank++)
            if (rank_set_has(&absent, rank))
                stall_blame(&stall, (struct culprit){.rank = rank});
    }
    const char *trouble = core_cluster_trouble(join->rendezvous.job->core);
    rank_set_describe(&absent, &stall.cause);
    text_append(&stall.cause, ", which may be on other nodes: %s",
                trouble ? trouble : "the coordinator does not say");
    json_array_append_new(diagnosis->stalls, stall_finish(&stall, &diagnosis->is_awaiting));
}

static void diagnose_round(const struct instance *instance, struct diagnosis *diagnosis) {
    const struct participant *participant = &instance->participant;
    struct stall stall = {"round", participant->key.name, .number = participant->head.round + 1,
                          .waited_ns = stalled_since(instance->round_began_ns),
                          .awaited_action = "contribute or skip"};
    if (!stall.waited_ns)
        return;
    text_append(&stall.subject, "round %llu of accumulator \"%s\"",
                (unsigned long long)stall.number, stall.group);
    const char *trouble = core_cluster_trouble(instance->job->core);
    bool is_open = participant->closed_through <= participant->head.round;
    FOR_EACH_CONTRIBUTOR (contributor, participant) {
        const struct member_connection *connection = contributor->owner;
        bool has_answered = contribution_has_answered(contributor->contributions);
        if (connection && has_answered && !*stall.site.chars)
            stall.site = call_site_defuse(&connection->answer_site);
        if (!trouble && is_open && connection && contributor->stage == STAGE_IN_STEP &&
            !has_answered)
            stall_blame(&stall, (struct culprit){client_look(connection->client),
                                                 core_node_name(instance->job->core),
                                                 .member = contributor->identity.name,
                                                 .client = connection->client});
    }
    text_append(&stall.cause, "%s%s", trouble ? "the cluster: " : "",
                trouble                                ? trouble
                : !is_open                             ? "its sum"
                : participant->cluster_status.is_alone ? "more samples or members"
                                                       : "more samples, or members on other nodes");
    json_array_append_new(diagnosis->stalls, stall_finish(&stall, &diagnosis->is_awaiting));
}

static bool has_room(const struct diagnosis *diagnosis) {
    return json_array_size(diagnosis->stalls) < MOST_STALLS;
}

void diagnose_job(const struct monitor *monitor, struct job *job, struct diagnosis *diagnosis) {
    LIST_FOR_EACH_OF (struct join, join, &job->joins)
        if (has_room(diagnosis))
            diagnose_join(join, diagnosis);
    LIST_FOR_EACH_OF (struct group, group, &job->groups) {
        if (has_room(diagnosis))
            diagnose_split(group, diagnosis);
        if (has_room(diagnosis) && !group_has_failed(group))
            diagnose_operations(group, diagnosis);
    }
    LIST_FOR_EACH_OF (struct instance, instance, &monitor->accumulators->instances)
        if (instance->job == job && has_room(diagnosis))
            diagnose_round(instance, diagnosis);
}

static void raise_to(uint64_t *longest_ns, uint64_t ns) {
    *longest_ns = MAX(*longest_ns, ns);
}

uint64_t diagnose_longest_stall_ns(const struct monitor *monitor, struct job *job) {
    uint64_t longest_ns = 0;
    LIST_FOR_EACH_OF (struct join, join, &job->joins)
        raise_to(&longest_ns, rendezvous_stall_ns(&join->rendezvous));
    LIST_FOR_EACH_OF (struct group, group, &job->groups) {
        CLEANUP_FREE struct stall_report *own =
            group_has_failed(group) ? NULL : stall_report_take(group);
        raise_to(&longest_ns, stall_report_longest_wait_ns(own));
        raise_to(&longest_ns, rendezvous_stall_ns(successor_rendezvous(group)));
    }
    LIST_FOR_EACH_OF (struct instance, instance, &monitor->accumulators->instances)
        raise_to(&longest_ns, instance->job == job ? stalled_since(instance->round_began_ns) : 0);
    return longest_ns >= STALL_NS ? longest_ns : 0;
}

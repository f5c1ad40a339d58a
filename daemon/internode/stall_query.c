#include "daemon/internode/stall_query.h"

#include <stdlib.h>

#include "base/clock.h"
#include "collective/match.h"
#include "collective/stall.h"
#include "daemon/core/channel.h"
#include "daemon/internode/proxy_channel.h"
#include "daemon/internode/remote_whereabouts.h"

/* A node may first wait for its late ranks to say where they are. */
#define ANSWER_NS (1400 * NS_PER_MS)

struct stall_query {
    struct internode *internode;
    struct overdue overdue;
    struct stall_query_message findings;
    struct rank_set answered; /* nodes */
    struct loop_timer deadline;
};

void stall_query_drop(struct internode *internode) {
    if (!internode->query)
        return;
    loop_timer_stop(&internode->query->deadline);
    free(internode->query);
    internode->query = NULL;
}

/* Other nodes can finish an operation whose data never reaches this one. Its ranks are then late
 * for the next through no fault of theirs, so they answer only for the oldest unfinished. */
static enum tardiness assess_local_rank(const struct channel *channel, uint32_t local_rank,
                                        uint64_t sequence) {
    if (!channel)
        return TARDY_ABSENT;
    uint64_t oldest = proxy_channel_finished_until(proxy_channel_of(channel));
    return proxy_channel_assess(channel, local_rank,
                                sequence_before(oldest, sequence) ? oldest : sequence);
}

/* Returns the late ranks that an error may name. */
static struct inquired assess(const struct group *group, struct stall_query_message *findings) {
    struct inquired late[TARDY_HELD + 1] = {0};
    const struct channel *channel = group->channels[findings->channel % MAX_CHANNELS];
    for (uint32_t local_rank = 0; local_rank < group->group_page.size; local_rank++) {
        enum tardiness tardiness = assess_local_rank(channel, local_rank, findings->sequence);
        if (tardiness & TARDY_ABSENT)
            rank_set_add(&findings->absent, group->members[local_rank].rank);
        if (tardiness & TARDY_SLOW)
            rank_set_add(&findings->slow, group->members[local_rank].rank);
        if (late[tardiness].count < MOST_LOCATED)
            inquired_add(&late[tardiness], local_rank);
        if (tardiness == TARDY_NOT && channel)
            waiters_add(&findings->waiters,
                        call_site_of(&channel->map, local_rank, findings->sequence),
                        group_page_title(&group->group_page, group->members[local_rank].rank));
    }
    return late[late[TARDY_ABSENT].count ? TARDY_ABSENT : TARDY_SLOW];
}

static void name_culprit(const struct stall_query *query, struct rank_set *blamed,
                         struct text *text) {
    const struct internode *internode = query->internode;
    struct rank_set by_tardiness[TARDY_HELD + 1] = {0};
    for (uint32_t rank = 0; rank < internode->placement.ranks; rank++)
        rank_set_add(
            &by_tardiness[(rank_set_has(&query->findings.absent, rank) ? TARDY_ABSENT : 0) |
                          (rank_set_has(&query->findings.slow, rank) ? TARDY_SLOW : 0)],
            rank);
    bool is_absent = rank_set_count(&by_tardiness[TARDY_ABSENT]) > 0;
    *blamed = by_tardiness[is_absent ? TARDY_ABSENT : TARDY_SLOW];
    if (rank_set_count(blamed)) {
        group_page_describe(&internode->world, blamed, text);
        text_append(text, " to %s", is_absent ? "call it" : "finish a part of it");
        return;
    }
    for (uint32_t node = 0; node < internode->placement.nodes; node++) {
        if (!rank_set_has(&query->answered, node)) {
            text_append(text, "node %s, which does not answer", internode->peers[node].node.name);
            return;
        }
    }
    if (rank_set_count(&by_tardiness[TARDY_HELD]))
        stall_explain_held(&internode->world, &by_tardiness[TARDY_HELD], text);
    else
        text_append(text, "the network between the nodes' daemons");
}

static void locate(struct group *group, const struct rank_set *blamed, const char *operation,
                   struct text *text) {
    for (uint32_t rank = 0, count = 0; rank < group->size && count < MOST_LOCATED; rank++) {
        if (!rank_set_has(blamed, rank))
            continue;
        struct whereabouts whereabouts;
        if (whereabouts_of_rank(group, rank, &whereabouts))
            whereabouts_explain(&whereabouts, group_page_title(&group->group_page, rank), operation,
                                text);
        count++;
    }
}

static void conclude(struct stall_query *query) {
    struct group *group = query->internode->group;
    const struct overdue overdue = query->overdue;
    struct rank_set blamed;
    struct text text = {0};
    match_name_operation(
        &(struct channel_map){.group_page = &group->group_page, .index = overdue.channel},
        overdue.sequence, overdue.kind, &text);
    const struct text operation = text;
    text_append(&text, " has waited %.3g s for ", ns_to_seconds(overdue.waited_ns));
    name_culprit(query, &blamed, &text);
    waiters_describe(&query->findings.waiters, &text);
    locate(group, &blamed, operation.chars, &text);
    stall_query_drop(query->internode);
    if (!overdue.has_timed_out) {
        group_warn(group, text.chars);
        return;
    }
    group_fail(group, GRADBUS_ETIMEOUT, text.chars, &blamed);
}

static void on_deadline(struct loop_timer *timer) {
    conclude(CONTAINER_OF(timer, struct stall_query, deadline));
}

static void take_answer(struct stall_query *query, uint32_t node,
                        const struct stall_query_message *message) {
    if (!query || query->findings.serial != message->serial)
        return;
    rank_set_merge(&query->findings.absent, &message->absent);
    rank_set_merge(&query->findings.slow, &message->slow);
    waiters_merge(&query->findings.waiters, &message->waiters);
    rank_set_add(&query->answered, node);
    if (rank_set_count(&query->answered) == query->internode->placement.nodes)
        conclude(query);
}

struct answer {
    uint32_t asker; /* a node, which may be this one */
    struct stall_query_message message;
};

static void give_answer(struct group *group, const struct inquired *late, void *context) {
    struct answer *answer = context;
    struct internode *internode = internode_of(group);
    if (list_is_empty(&internode->link))
        return;
    if (answer->asker == internode->placement.own) {
        take_answer(internode->query, answer->asker, &answer->message);
        return;
    }
    remote_whereabouts_send(&internode->peers[answer->asker], late);
    internode_tell(&internode->peers[answer->asker], &answer->message.head, sizeof answer->message);
}

static void begin_answer(struct internode *internode, uint32_t asker,
                         const struct stall_query_message *question) {
    struct answer answer = {
        asker, {{MESSAGE_STALL_ANSWER}, question->sequence, question->channel, question->serial}};
    const struct inquired late = assess(internode->group, &answer.message);
    inquiry_begin(internode->group, &late, give_answer, &answer, sizeof answer);
}

void stall_query_begin(struct internode *internode, const struct overdue *overdue) {
    static uint32_t last_serial;
    const struct stall_query *current = internode->query;
    if (group_has_failed(internode->group) ||
        (current && (current->overdue.has_timed_out || !overdue->has_timed_out)))
        return;
    stall_query_drop(internode);
    struct stall_query *query = malloc(sizeof *query);
    if (!query)
        return;
    *query = (struct stall_query){
        internode,
        *overdue,
        {{MESSAGE_STALL_QUERY}, overdue->sequence, overdue->channel, ++last_serial}};
    internode->query = query;
    internode_tell_all(internode, &query->findings.head, sizeof query->findings);
    loop_timer_init(&query->deadline, on_deadline);
    loop_timer_start(internode->group->job->core->loop, &query->deadline, ANSWER_NS);
    begin_answer(internode, internode->placement.own, &query->findings);
}

void stall_query_take_message(struct internode *internode, uint32_t node,
                              struct stall_query_message *message) {
    if (message->head.type == MESSAGE_STALL_QUERY)
        begin_answer(internode, node, message);
    else
        take_answer(internode->query, node, message);
}

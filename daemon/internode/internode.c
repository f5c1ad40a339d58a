#include "daemon/internode/internode.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "daemon/gpu/attachment.h"
#include "daemon/internode/group_proxy.h"
#include "daemon/internode/lease.h"
#include "daemon/internode/proxy_channel.h"
#include "daemon/internode/stall_query.h"

#define DRAIN_POLL_NS NS_PER_MS
/* How long the ranks' GPUs get to finish what has succeeded on a node that has failed. They never
 * do if a rank there has died with data that NCCL had yet to send. */
#define GPU_DRAIN_NS (3 * NS_PER_S)

static struct core *core_of(const struct internode *internode) {
    return internode->group->job->core;
}

static struct internode *subscriber_of(struct group_subscription *subscription) {
    return CONTAINER_OF(subscription, struct internode, subscription);
}

static void review_vote(const struct internode *internode) {
    if (internode->voter)
        internode->voter->review(internode->voter);
}

#define FOR_EACH_PEER(peer, internode)                                         \
    for (struct internode_peer *peer = (internode)->peers; /* NOLINT */        \
         (peer) < (internode)->peers + (internode)->placement.nodes; (peer)++) \
        if ((peer) != &(internode)->peers[(internode)->placement.own])

void internode_tell(struct internode_peer *peer, struct message *message, size_t bytes) {
    message->id = peer->internode->group->id;
    if (!peer->is_lost)
        cluster_tell_peer(&peer->hold, message, bytes);
}

void internode_tell_all(struct internode *internode, struct message *message, size_t bytes) {
    FOR_EACH_PEER (peer, internode)
        internode_tell(peer, message, bytes);
}

static void release_peers(struct internode *internode) {
    FOR_EACH_PEER (peer, internode)
        cluster_release(&peer->hold);
    loop_timer_stop(&internode->formation);
    loop_timer_stop(&internode->drain);
    loop_timer_stop(&internode->renewal);
    stall_query_drop(internode);
}

static void close_internode(struct internode *internode) {
    release_peers(internode);
    list_remove(&internode->link);
    core_note_activity(core_of(internode));
    group_unref(internode->group);
}

/* Once the group has failed: stops the proxy when no other node needs it, and closes when the proxy
 * has ended and this node's ranks have gone. */
static void internode_wind_down(struct internode *internode) {
    if (!group_has_failed(internode->group) || list_is_empty(&internode->link))
        return;
    bool have_all_failed = true, have_all_stopped = true;
    FOR_EACH_PEER (peer, internode) {
        have_all_failed &= peer->has_stopped;
        have_all_stopped &= peer->has_stopped || peer->is_lost || !peer->has_opened;
    }
    if (have_all_failed)
        atomic_store_explicit(&internode->group->group_page.shared->has_failed_everywhere, 1,
                              memory_order_release);
    if (internode->proxy && have_all_stopped)
        group_proxy_stop(internode->proxy);
    if (!internode->proxy && internode->has_quit)
        close_internode(internode);
}

static void tell_failure(struct internode *internode, const struct failure *failure) {
    struct failed_message message = {{MESSAGE_FAILED}, .failure = *failure};
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        const struct channel *channel = internode->group->channels[index];
        message.finished_until[index] =
            channel ? proxy_channel_finished_until(proxy_channel_of(channel)) : FIRST_SEQUENCE;
        message.last_passed[index] = proxy_channel_last_passed(channel);
    }
    message.finished_until[PROGRESS_OF_SPLITS] = internode->group->splits;
    size_t length = strlen(failure->text);
    /* The node that waited is seldom where the fault lies. */
    const char *relation = failure->status == GRADBUS_ETIMEOUT ? "as seen from" : "on";
    if (!internode->has_remote_cause && !strstr(failure->text, "node "))
        snprintf(message.failure.text + length, sizeof failure->text - length, " (%s node %s)",
                 relation, internode->peers[internode->placement.own].node.name);
    if (failure->status == GRADBUS_EDAEMON_LOST)
        message.failure.status = GRADBUS_EPEER_LOST;
    internode_tell_all(internode, &message.head, sizeof message);
}

/* For a node whose ranks have all died or left: those that no successor can have counted on. */
static struct rank_set gone_ranks(const struct internode *internode) {
    const struct placement *placement = &internode->placement;
    struct rank_set gone = {0};
    for (uint32_t rank = 0; rank < placement->ranks; rank++)
        if (placement->node_of[rank] == placement->own &&
            !(internode->voter && rank_set_has(internode->voter->counted, rank)))
            rank_set_add(&gone, rank);
    return gone;
}

static void on_abandoned(struct group_subscription *subscription, int status) {
    struct internode *internode = subscriber_of(subscription);
    struct failure failure = {status};
    text_copy(failure.text, error_text(), sizeof failure.text);
    ERROR_KEEP();
    tell_failure(internode, &failure);
    struct left_message message = {{MESSAGE_LEFT}, gone_ranks(internode)};
    internode_tell_all(internode, &message.head, sizeof message);
}

static void on_failed(struct group_subscription *subscription, const struct failure *failure) {
    struct internode *internode = subscriber_of(subscription);
    internode->is_draining = false;
    loop_timer_stop(&internode->drain);
    tell_failure(internode, failure);
    if (internode->proxy)
        group_proxy_wake(internode->proxy);
    review_vote(internode);
    internode_wind_down(internode);
}

void internode_notice_departure(struct internode *internode) {
    for (uint32_t local_rank = 0; local_rank < internode->group->group_page.size; local_rank++)
        if (internode->group->members[local_rank].client)
            return;
    /* Survivors that it has accepted must become a group, if only to tell the others of its end. */
    bool is_voting = internode->voter && internode->voter->is_voting(internode->voter);
    if (internode->has_quit || (internode->has_left && is_voting))
        return;
    internode->has_left = true;
    internode->has_quit = !is_voting;
    struct left_message message = {{MESSAGE_LEFT}, gone_ranks(internode), is_voting};
    internode_tell_all(internode, &message.head, sizeof message);
    internode_wind_down(internode);
}

static bool has_caught_up(const struct internode *internode) {
    const uint64_t *until = internode->cause.finished_until;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++) {
        const struct channel *channel = internode->group->channels[index];
        if (sequence_before(channel ? proxy_channel_ended_until(proxy_channel_of(channel))
                                    : FIRST_SEQUENCE,
                            until[index]))
            return false;
        if (proxy_channel_last_passed(channel) < internode->cause.last_passed[index] &&
            clock_now_ns() - internode->drain_began_ns < GPU_DRAIN_NS)
            return false;
    }
    return !sequence_before(internode->group->splits, until[PROGRESS_OF_SPLITS]);
}

static void drain(struct loop_timer *timer) {
    struct internode *internode = CONTAINER_OF(timer, struct internode, drain);
    const struct failure *failure = &internode->cause.failure;
    /* What a dead GPU worker had sent may have died with it. */
    if (failure->status != GRADBUS_EDEVICE && !has_caught_up(internode)) {
        loop_timer_start(core_of(internode)->loop, timer, DRAIN_POLL_NS);
        return;
    }
    internode->has_remote_cause = !group_page_has_failed(&internode->group->group_page);
    group_fail(internode->group, failure->status, failure->text, &failure->blamed);
}

static void lose(struct internode_peer *peer, const char *fate) {
    struct internode *internode = peer->internode;
    const struct placement *placement = &internode->placement;
    uint32_t node = (uint32_t)(peer - internode->peers);
    struct rank_set ranks = {0};
    for (uint32_t local_rank = 0; local_rank < placement_count(placement, node); local_rank++)
        rank_set_add(&ranks, group_page_title(&internode->world,
                                              placement_rank(placement, node, local_rank)));
    struct text text = {0};
    text_append(&text, "node %s, with ", peer->node.name);
    rank_set_describe(&ranks, &text);
    text_append(&text, ", %s", fate);
    if (!group_has_failed(internode->group))
        job_log(internode->group->job, LOG_WARNING, "group \"%s\" failed: %s",
                internode->group->group_page.name, text.chars);
    group_fail(internode->group, GRADBUS_EPEER_LOST, text.chars, NULL);
}

static void on_lost(struct peer_hold *hold, const char *fate) {
    struct internode_peer *peer = CONTAINER_OF(hold, struct internode_peer, hold);
    peer->is_lost = true;
    lose(peer, fate);
    review_vote(peer->internode);
    internode_wind_down(peer->internode);
}

static void on_formation_overdue(struct loop_timer *timer) {
    struct internode *internode = CONTAINER_OF(timer, struct internode, formation);
    FOR_EACH_PEER (peer, internode)
        if (!peer->has_opened && !peer->is_lost)
            on_lost(&peer->hold, "has not formed the group");
}

void internode_on_proxy_failed(struct internode *internode, int status, uint32_t node,
                               const char *text) {
    if (node < internode->placement.nodes &&
        (status == GRADBUS_EPEER_LOST || status == GRADBUS_EPROTOCOL)) {
        struct text fate = {0};
        text_append(&fate,
                    status == GRADBUS_EPROTOCOL ? "was given up: %s"
                                                : "died or cannot be reached: %s",
                    text);
        lose(&internode->peers[node], fate.chars);
    } else {
        group_fail(internode->group, status, text, NULL);
    }
}

void internode_on_proxy_ended(struct internode *internode) {
    group_proxy_free(&internode->proxy);
    attachment_close_gpu_mailboxes(internode->group);
    internode_wind_down(internode);
}

void internode_take_failure(struct internode_peer *peer, struct failed_message *message) {
    struct internode *internode = peer->internode;
    peer->has_stopped = true;
    message->failure.text[sizeof message->failure.text - 1] = '\0';
    message->failure.status = MIN(message->failure.status, -1);
    rank_set_merge(&internode->blamed, &message->failure.blamed);
    if (group_has_failed(internode->group)) {
        internode_wind_down(internode);
        return;
    }
    if (!internode->is_draining) {
        internode->cause = *message;
        internode->drain_began_ns = clock_now_ns();
    }
    internode->is_draining = true;
    /* What one node has given up on cannot finish. */
    for (uint32_t index = 0; index < PROGRESS_COUNT; index++)
        if (sequence_before(message->finished_until[index], internode->cause.finished_until[index]))
            internode->cause.finished_until[index] = message->finished_until[index];
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        internode->cause.last_passed[index] =
            MIN(internode->cause.last_passed[index], message->last_passed[index]);
    drain(&internode->drain);
}

bool internode_take_offer(struct internode_peer *peer, const struct split_offer *message,
                          size_t bytes) {
    const struct internode *internode = peer->internode;
    for (uint32_t index = 0; index < message->head.count; index++)
        if (message->local_ranks[index].rank >= internode->placement.ranks ||
            internode->placement.node_of[message->local_ranks[index].rank] !=
                peer - internode->peers)
            return false;
    struct split_offer **offer = &peer->offers[message->number % 2];
    free(*offer);
    *offer = malloc(bytes);
    if (*offer)
        memcpy(*offer, message, bytes);
    else
        group_fail(internode->group, GRADBUS_ENOMEM, "the daemon is out of memory", NULL);
    return true;
}

void internode_take_leaving(struct internode_peer *peer, const struct left_message *message) {
    peer->has_left = true;
    peer->has_quit = !message->is_voting;
    rank_set_merge(&peer->internode->gone, &message->gone);
}

struct internode_peer *internode_find_peer(struct internode *internode, uint64_t id) {
    struct internode_peer *found = NULL;
    FOR_EACH_PEER (peer, internode)
        if (peer->node.id == id && !peer->is_lost)
            found = peer;
    return found;
}

void internode_take_address(struct internode_peer *peer, const struct message *message) {
    const struct internode *internode = peer->internode;
    if (internode->proxy && !peer->has_opened)
        group_proxy_connect(internode->proxy, (uint32_t)(peer - internode->peers), message + 1,
                            message->count);
    peer->has_opened = true;
}

const struct split_offer *internode_offer(const struct internode_peer *peer, uint64_t number) {
    const struct split_offer *offer = peer->offers[number % 2];
    return offer && offer->number == number ? offer : NULL;
}

struct rank_table_entry internode_rank_entry(const struct internode *internode, uint32_t rank) {
    uint32_t node = internode->placement.node_of[rank];
    return (struct rank_table_entry){
        node == internode->placement.own ? NULL : &internode->peers[node].node,
        .pid = internode->world.shared->local_ranks[rank].pid};
}

static void place(struct placement *placement, const struct rank_table *rank_table,
                  const struct node *nodes[static MAX_RANKS]) {
    *placement = (struct placement){.ranks = rank_table->size};
    for (uint32_t rank = 0, count = 0; rank < rank_table->size; rank++) {
        uint32_t node = 0;
        while (node < count && nodes[node] != rank_table->ranks[rank].node)
            node++;
        count = MAX(count, node + 1);
        nodes[node] = rank_table->ranks[rank].node;
        placement->node_of[rank] = (uint16_t)node;
        placement->own = nodes[node] ? placement->own : node;
    }
    placement_complete(placement);
}

static bool shares_process(const struct rank_table *rank_table) {
    const struct rank_table_entry *ranks = rank_table->ranks;
    for (uint32_t rank = 0; rank < rank_table->size; rank++)
        for (uint32_t other = 0; other < rank; other++)
            if (ranks[rank].pid && ranks[rank].pid == ranks[other].pid &&
                ranks[rank].node == ranks[other].node)
                return true;
    return false;
}

/* Nodes can reach a loopback address only if they are all on one machine. */
static bool is_private(const struct internode *internode) {
    bool is_one_machine = false, are_all_private = true;
    for (uint32_t node = 0; node < internode->placement.nodes; node++) {
        is_one_machine |= address_is_loopback(&internode->peers[node].node.address);
        are_all_private &= address_is_private(&internode->peers[node].node.address);
    }
    return is_one_machine || are_all_private;
}

static void on_started(struct group_subscription *subscription) {
    struct internode *internode = subscriber_of(subscription);
    struct core *core = core_of(internode);
    struct internodes *internodes = internode->internodes;
    group_ref(internode->group);
    list_append(&internodes->all, &internode->link);
    core_note_activity(core);
    /* Twice, since the other node may first have to hear from the coordinator. */
    loop_timer_start(core->loop, &internode->formation, 2 * core->options->heartbeat_limit_ns);
    group_proxy_start(internode->proxy);
    internodes->started(internodes, internode);
}

static void on_freeing(struct group_subscription *subscription) {
    struct internode *internode = subscriber_of(subscription);
    list_remove(&subscription->link);
    release_peers(internode);
    group_proxy_free(&internode->proxy);
    for (uint32_t node = 0; node < internode->placement.nodes; node++) {
        free(internode->peers[node].offers[0]);
        free(internode->peers[node].offers[1]);
        free(internode->peers[node].stall_report);
        for (size_t index = 0; index < MOST_INQUIRED; index++)
            free(internode->peers[node].whereabouts[index].message);
    }
    free(internode->world.shared);
    free(internode->world.node_names);
    free(internode);
}

static void on_members_changed(struct group_subscription *subscription) {
    internode_notice_departure(subscriber_of(subscription));
}

static void on_gpu_requested(struct group_subscription *subscription) {
    lease_start(subscriber_of(subscription));
}

static void on_wait_reported(struct group_subscription *subscription,
                             const struct wait_report *report) {
    struct wait_report_message message = {{MESSAGE_WAIT_REPORT}, *report};
    internode_tell_all(subscriber_of(subscription), &message.head, sizeof message);
}

static const struct group_events events = {
    .started = on_started,
    .abandoned = on_abandoned,
    .members_changed = on_members_changed,
    .gpu_requested = on_gpu_requested,
    .wait_reported = on_wait_reported,
    .failed = on_failed,
    .freeing = on_freeing,
};

struct internode *internode_of(const struct group *group) {
    return group->placement ? subscriber_of(group_find_subscription(group, &events)) : NULL;
}

/* A group whose proxy has ended has failed, and its ranks only need to find that out. */
int internode_add_channel(struct channel *channel) {
    struct group_proxy *proxy = internode_of(channel->group)->proxy;
    int status = proxy_channel_new(channel);
    return status == 0 && proxy ? group_proxy_add_channel(proxy, channel) : status;
}

int internode_new(struct internodes *internodes, struct group *group,
                  const struct rank_table *rank_table) {
    struct cluster *cluster = group->job->core->cluster;
    struct placement placement;
    const struct node *nodes[MAX_RANKS] = {0};
    place(&placement, rank_table, nodes);
    struct internode *internode =
        calloc(1, sizeof *internode + placement.nodes * sizeof *internode->peers);
    if (!internode)
        return ERROR_NO_MEMORY();
    group_subscribe(group, &internode->subscription, &events);
    group->placement = &internode->placement;
    group->shares_process = shares_process(rank_table);
    internode->group = group;
    internode->internodes = internodes;
    list_init(&internode->link);
    internode->placement = placement;
    loop_timer_init(&internode->formation, on_formation_overdue);
    loop_timer_init(&internode->drain, drain);
    lease_init(internode);
    for (uint32_t node = 0; node < placement.nodes; node++)
        internode->peers[node] = (struct internode_peer){
            internode, nodes[node] ? *nodes[node] : *cluster_self(cluster), .hold.lost = on_lost};
    group->avoids_nccl = !core_of(internode)->options->cluster.is_trusted && !is_private(internode);
    /* First, so that they can be told of any later failure. */
    FOR_EACH_PEER (peer, internode) {
        int status = cluster_hold(cluster, &peer->node, &peer->hold);
        if (status < 0)
            return status;
    }
    internode->world = (struct group_page){
        calloc(1, group_page_bytes(rank_table->size)), rank_table->size,
        .node_names = calloc(rank_table->size, sizeof(char *)), .pair = rank_table->pair};
    if (!internode->world.shared || !internode->world.node_names)
        return ERROR_NO_MEMORY();
    for (uint32_t rank = 0; rank < rank_table->size; rank++) {
        internode->world.shared->local_ranks[rank].pid = rank_table->ranks[rank].pid;
        internode->world.node_names[rank] = internode->peers[placement.node_of[rank]].node.name;
    }
    return group_proxy_new(internode, &internode->proxy);
}

void internode_stop_all(struct internodes *internodes) {
    while (!list_is_empty(&internodes->all)) {
        struct internode *internode = CONTAINER_OF(internodes->all.next, struct internode, link);
        group_proxy_free(&internode->proxy);
        close_internode(internode);
    }
}

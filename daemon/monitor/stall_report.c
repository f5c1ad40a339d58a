#include "daemon/monitor/stall_report.h"

#include "base/cleanup.h"
#include "daemon/internode/remote_whereabouts.h"
#include "daemon/monitor/recorder.h"

static size_t stall_report_bytes(uint32_t local_ranks) {
    return sizeof(struct stall_report) + local_ranks * sizeof(struct stall_report_rank);
}

/* A rank cannot publish its call while another still needs all the entries. */
static bool note_if_blocked(const struct recorder *recorder, uint32_t local_rank,
                            struct stall_report_channel *waiting) {
    const struct ring *ring = &recorder->channel->map.page->rings[local_rank];
    if (atomic_load_explicit(&ring->blocked, memory_order_acquire) !=
        sequence_number(waiting->sequence))
        return false;
    uint64_t since_ns = timebase_ns(
        recorder->timebase, atomic_load_explicit(&ring->blocked_ticks, memory_order_relaxed));
    waiting->waited_ns = MAX(waiting->waited_ns, recorder->timebase->now_ns - since_ns + 1);
    waiting->kind = atomic_load_explicit(&ring->blocked_kind, memory_order_relaxed);
    waiting->site = call_site_text(&recorder->channel->map, local_rank,
                                   atomic_load_explicit(&ring->blocked_site, memory_order_relaxed));
    return true;
}

static void examine(struct recorder *recorder, void *context) {
    struct stall_report *stall_report = context;
    uint32_t index = recorder->channel->map.index;
    uint64_t sequence = recorder->retired;
    struct recorded_operation recorded;
    /* One that is queued behind others waits only from the end of the last of them. */
    uint64_t since_ns =
        recorder_read(recorder, sequence - 1, &recorded, NULL) ? recorded.ended_ns : 0;
    bool is_called;
    while ((is_called = recorder_read(recorder, sequence, &recorded, NULL)) && recorded.ended_ns &&
           sequence - recorder->retired < RING_ENTRIES) {
        since_ns = recorded.ended_ns;
        sequence++;
    }
    stall_report->channels[index] = (struct stall_report_channel){
        sequence, is_called ? recorder->timebase->now_ns - MAX(since_ns, recorded.first_ns) + 1 : 0,
        recorded.call.kind, (recorded.call.flags & DESCRIPTOR_STREAM) != 0};
    struct rank_set absent = {0};
    struct rank_set slow = {0};
    recorder_blame(recorder, &absent, &slow);
    for (uint32_t local_rank = 0; local_rank < stall_report->head.count; local_rank++) {
        bool is_blocked =
            !is_called && note_if_blocked(recorder, local_rank, &stall_report->channels[index]);
        struct site_text *site = &stall_report->channels[index].site;
        if (!*site->chars)
            *site = call_site_of(&recorder->channel->map, local_rank, sequence);
        bool is_absent = rank_set_has(&absent, local_rank) && !is_blocked;
        stall_report->local_ranks[local_rank].absent ^= (uint32_t)!is_absent << index;
        stall_report->local_ranks[local_rank].slow |= (uint32_t)rank_set_has(&slow, local_rank)
                                                      << index;
    }
}

struct stall_report *stall_report_take(struct group *group) {
    uint32_t local_ranks = group->group_page.size;
    struct stall_report *stall_report = calloc(1, stall_report_bytes(local_ranks));
    if (!stall_report)
        return NULL;
    stall_report->head = (struct message){MESSAGE_STALL_REPORT, local_ranks};
    for (uint32_t local_rank = 0; local_rank < local_ranks; local_rank++)
        stall_report->local_ranks[local_rank] = (struct stall_report_rank){
            .absent = UINT32_MAX, .process = group->members[local_rank].process};
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        stall_report->channels[index].sequence = FIRST_SEQUENCE;
    const struct timebase timebase = timebase_now();
    recorder_visit(group, &timebase, examine, stall_report);
    return stall_report;
}

uint64_t stall_report_longest_wait_ns(const struct stall_report *stall_report) {
    uint64_t longest_ns = 0;
    for (uint32_t index = 0; stall_report && index < MAX_CHANNELS; index++)
        longest_ns = MAX(longest_ns, stall_report->channels[index].waited_ns);
    return longest_ns;
}

static uint32_t find_stalled(const struct stall_report *stall_report) {
    uint32_t channels = 0;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        channels |= (uint32_t)(stall_report->channels[index].waited_ns >= STALL_NS) << index;
    return channels;
}

bool stall_reports_request(struct internode *internode, const struct stall_report *own) {
    uint64_t now_ns = clock_now_ns();
    struct message request = {MESSAGE_STALL_REQUEST, find_stalled(own)};
    FOR_EACH_OTHER_NODE (node, &internode->placement)
        if (remote_query_has_answer(&internode->peers[node].stall_request, now_ns))
            request.count |= find_stalled(internode->peers[node].stall_report);
    bool is_worth_awaiting = false;
    FOR_EACH_OTHER_NODE (node, &internode->placement) {
        struct internode_peer *peer = &internode->peers[node];
        /* An answer from before the stall says nothing of where the ranks are. */
        bool is_new = request.count & ~peer->asked_channels;
        if (is_new)
            remote_query_ask(&peer->stall_request, now_ns);
        if (is_new || remote_query_is_due(&peer->stall_request, now_ns)) {
            peer->asked_channels = request.count;
            internode_tell(peer, &request, sizeof request);
        }
        is_worth_awaiting |= remote_query_is_worth_awaiting(&peer->stall_request, now_ns);
    }
    return is_worth_awaiting;
}

/* Those that have not called come first. */
static struct inquired find_late(struct group *group, uint32_t channels) {
    struct inquired late = {0};
    CLEANUP_FREE struct stall_report *own = channels ? stall_report_take(group) : NULL;
    for (int wants_absent = 1; own && wants_absent >= 0; wants_absent--) {
        for (uint32_t local_rank = 0; local_rank < own->head.count; local_rank++) {
            const struct stall_report_rank *rank = &own->local_ranks[local_rank];
            if (((rank->absent | rank->slow) & channels) &&
                ((rank->absent & channels) != 0) == wants_absent)
                inquired_add(&late, local_rank);
        }
    }
    return late;
}

static void answer(struct group *group, const struct inquired *late, void *node) {
    struct internode *internode = internode_of(group);
    if (list_is_empty(&internode->link))
        return;
    struct internode_peer *peer = &internode->peers[*(uint32_t *)node];
    remote_whereabouts_send(peer, late);
    group_look_at_ranks(group);
    CLEANUP_FREE struct stall_report *own = stall_report_take(group);
    if (own)
        internode_tell(peer, &own->head, stall_report_bytes(own->head.count));
}

void stall_reports_take_message(struct internode *internode, uint32_t node, struct message *message,
                                size_t bytes) {
    struct internode_peer *peer = &internode->peers[node];
    if (message->type == MESSAGE_STALL_REQUEST) {
        const struct inquired late = find_late(internode->group, message->count);
        inquiry_begin(internode->group, &late, answer, &node, sizeof node);
    } else if (bytes == stall_report_bytes(placement_count(&internode->placement, node)) &&
               (peer->stall_report || (peer->stall_report = malloc(bytes)))) {
        memcpy(peer->stall_report, message, bytes);
        remote_query_hear(&peer->stall_request);
    }
}

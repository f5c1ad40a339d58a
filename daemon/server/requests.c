#include "daemon/server/requests.h"

#include "base/cleanup.h"
#include "daemon/bootstrap/join.h"
#include "daemon/bootstrap/pair.h"
#include "daemon/bootstrap/successor.h"
#include "daemon/core/buffer.h"
#include "daemon/core/channel.h"
#include "daemon/core/inquiry.h"
#include "daemon/core/pairs.h"
#include "daemon/core/wait_reports.h"
#include "daemon/elastic/member_requests.h"
#include "daemon/gpu/attachment.h"
#include "daemon/gpu/pool.h"
#include "daemon/internode/stall_query.h"
#include "daemon/server/server.h"

static int allocate(struct client *client, const struct wire_request *request) {
    if (client->allocating)
        return ERROR(GRADBUS_EPROTOCOL, "it asked for a buffer before it had the last");
    struct wire_reply reply = {.status = request->type == WIRE_ALLOC
                                             ? buffer_allocate(client, request)
                                             : pool_allocate(client, request)};
    return reply.status < 0 ? client_reply(client, &reply, NULL) : 0;
}

static int share_arena(struct client *client, uint32_t index) {
    const struct heap *heap = &client->job->heap;
    struct wire_reply reply = {0};
    if (index >= heap->arena_count) {
        reply.status = ERROR(GRADBUS_EPROTOCOL, "the job has no arena %u", index);
        return client_reply(client, &reply, NULL);
    }
    reply.bytes = heap->arenas[index].segment.bytes;
    return client_reply(client, &reply,
                        &(struct wire_fds){.fds = {heap->arenas[index].segment.fd}, .count = 1});
}

static int share_gpu_block(struct client *client, uint32_t number) {
    struct wire_reply reply = {0};
    struct wire_fds fds = {0};
    reply.status = pool_share_block(client->job, number, &reply.gpu_buffer.share, &fds);
    return client_reply(client, &reply, &fds);
}

static int attach_channel(struct member *member, uint32_t index) {
    if (member->client->is_attaching)
        return ERROR(GRADBUS_EPROTOCOL, "it asked for a channel before it had the last");
    struct wire_reply reply = {.status = attachment_request(member, index)};
    return reply.status < 0 ? client_reply(member->client, &reply, NULL) : 0;
}

static int share_pair(struct member *member, uint32_t peer) {
    if (peer >= member->group->size || member->group->group_page.pair.is_one)
        return ERROR(GRADBUS_EPROTOCOL, "it asked for a pair with rank %u", peer);
    const struct member *own;
    int status = pair_open(member, peer, &own);
    if (status < 0)
        return client_reply(member->client, &(struct wire_reply){.status = status}, NULL);
    struct wire_reply reply = member_reply(own);
    return client_reply(member->client, &reply,
                        &(struct wire_fds){.fds = {own->group->memory.segment.fd}, .count = 1});
}

static int apply_for_group(struct client *client, struct member *parent,
                           struct wire_request *request) {
    request->meet.name[sizeof request->meet.name - 1] = '\0';
    CLEANUP_CLOSE int reply_socket = -1;
    struct applicant *applicant;
    struct wire_reply reply = {.status = applicant_new(client, request, &applicant, &reply_socket)};
    if (reply.status == 0) {
        reply.group.member = applicant->member_id;
        reply.status =
            parent ? successor_apply(applicant, parent, request) : join_apply(applicant, request);
        if (reply.status < 0)
            applicant_free(applicant);
    }
    return client_reply(client, &reply, &(struct wire_fds){.fds = {reply_socket}, .count = 1});
}

/* With a member's id, the client has lost the socket on which the group was to arrive, and the
 * group may exist by now. */
static void withdraw(struct client *client, const struct wire_request *request) {
    const char *fate = request->member ? "has run out of file descriptors" : "was interrupted";
    struct member *member = member_find(client, request->member);
    if (member)
        member_depart(member, fate);
    else
        joins_withdraw_client(client, request->text, fate);
}

static int handle_for_member(struct client *client, struct wire_request *request) {
    struct member *member = member_find(client, request->member);
    if (!member)
        return ERROR(GRADBUS_EPROTOCOL, "it named a group that it is not in");
    switch (request->type) {
    case WIRE_CHANNEL:
    case WIRE_GPU_CHANNEL:
        if (request->channel >= MAX_CHANNELS)
            return ERROR(GRADBUS_EPROTOCOL, "it asked for channel %u", request->channel);
        return (request->type == WIRE_CHANNEL ? channel_share : attach_channel)(member,
                                                                                request->channel);
    case WIRE_LEAVE:
        member_depart(member, FATE_LEFT);
        return 0;
    case WIRE_FAILED:
        group_notice_failure(member->group);
        return 0;
    case WIRE_STALLED:
        request->text[sizeof request->text - 1] = '\0';
        group_warn(member->group, request->text);
        return 0;
    case WIRE_PAIR:
        return share_pair(member, request->peer);
    case WIRE_ABORTED:
        request->text[sizeof request->text - 1] = '\0';
        pairs_abort(member, request->text);
        return 0;
    case WIRE_OVERDUE:
        if (member->group->placement)
            stall_query_begin(internode_of(member->group), &request->overdue);
        return 0;
    case WIRE_LOCATE:
        return inquiry_locate(member, &request->locate);
    case WIRE_WAIT_REPORT:
        request->wait_report.rank = member->rank;
        wait_reports_take(member->group, &request->wait_report, true);
        return 0;
    default: /* a split or a shrink */
        return apply_for_group(client, member, request);
    }
}

int requests_handle(struct client *client, struct wire_request *request, size_t bytes) {
    if (bytes != sizeof *request)
        return ERROR(GRADBUS_EPROTOCOL, "it sent a message of %zu bytes", bytes);
    switch (request->type) {
    case WIRE_ALLOC:
    case WIRE_GPU_ALLOC:
        return allocate(client, request);
    case WIRE_FREE:
    case WIRE_GPU_FREE:
        if (!(request->type == WIRE_FREE ? buffer_free : pool_free)(client, request->free.place,
                                                                    request->free.quarantined))
            return ERROR(GRADBUS_EPROTOCOL, "it freed a buffer that it does not own");
        return 0;
    case WIRE_ARENA:
        return share_arena(client, request->arena);
    case WIRE_GPU_BLOCK:
        return share_gpu_block(client, request->arena);
    case WIRE_RESPOND:
        return stack_query_open(client);
    case WIRE_ENROL:
        return member_requests_enrol(&server_of(client->core)->registry, client,
                                     &request->enrolment);
    case WIRE_MEMBER_REQUEST:
        return member_requests_handle(client, &request->request, &request->site);
    case WIRE_JOIN:
        return apply_for_group(client, NULL, request);
    case WIRE_WITHDRAW:
        request->text[sizeof request->text - 1] = '\0';
        withdraw(client, request);
        return 0;
    default:
        if (request->type < WIRE_ALLOC || request->type >= WIRE_TYPE_END)
            return ERROR(GRADBUS_EPROTOCOL, "it sent a message of type %u", request->type);
        return handle_for_member(client, request);
    }
}

#include "daemon/internode/remote_whereabouts.h"

#include <stdlib.h>

#define FIXED_BYTES offsetof(struct whereabouts_message, whereabouts.stack)

void remote_whereabouts_send(struct internode_peer *peer, const struct inquired *inquired) {
    for (uint32_t index = 0; index < inquired->count; index++) {
        const struct member *member =
            &peer->internode->group->members[inquired->local_ranks[index]];
        if (!member->client)
            continue;
        struct whereabouts_message message = {{MESSAGE_WHEREABOUTS}, member->rank};
        whereabouts_take(member->client, &message.whereabouts);
        message.head.count = (uint32_t)strlen(message.whereabouts.stack);
        internode_tell(peer, &message.head, FIXED_BYTES + message.head.count);
    }
}

/* The place of that rank, or else the one that has been unused longest. */
static struct heard_whereabouts *place_for(struct internode_peer *peer, uint32_t rank) {
    struct heard_whereabouts *oldest = peer->whereabouts;
    for (struct heard_whereabouts *heard = oldest; heard < peer->whereabouts + MOST_INQUIRED;
         heard++) {
        if (heard->message && heard->message->rank == rank)
            return heard;
        oldest = heard->heard_ns < oldest->heard_ns ? heard : oldest;
    }
    return oldest;
}

void remote_whereabouts_take_message(struct internode_peer *peer, const struct message *message,
                                     size_t bytes) {
    if (!message_fits(message, bytes, FIXED_BYTES, 1) || message->count >= WIRE_STACK_BYTES)
        return;
    struct whereabouts_message *copy = calloc(1, sizeof *copy);
    if (!copy)
        return;
    memcpy(copy, message, bytes);
    copy->whereabouts.line[WHEREABOUTS_TEXT_BYTES - 1] = '\0';
    copy->whereabouts.last_call[WHEREABOUTS_TEXT_BYTES - 1] = '\0';
    copy->whereabouts.inside[WHEREABOUTS_TEXT_BYTES - 1] = '\0';
    struct heard_whereabouts *heard = place_for(peer, copy->rank);
    free(heard->message);
    *heard = (struct heard_whereabouts){clock_now_ns(), copy};
}

bool whereabouts_of_rank(struct group *group, uint32_t rank, struct whereabouts *whereabouts) {
    struct client *client = group_client_of(group, rank);
    if (client)
        whereabouts_take(client, whereabouts);
    if (client || !group->placement)
        return client != NULL;
    const struct heard_whereabouts *heard =
        place_for(&internode_of(group)->peers[group->placement->node_of[rank]], rank);
    if (!heard->message || heard->message->rank != rank ||
        clock_now_ns() >= heard->heard_ns + ANSWER_LIFE_NS)
        return false;
    *whereabouts = heard->message->whereabouts;
    return true;
}

/* Send and receive. Each is an operation of a pair: a group of the two ranks. */
#include "libclient/api/collectives.h"
#include "libclient/api/group.h"
#include "libclient/api/options.h"

static int ask_for_pair(gradbus_group *group, uint32_t peer, gradbus_group **pair) {
    gradbus_client *client = group->client;
    struct wire_request request = {.type = WIRE_PAIR, .member = group->member, .text = ""};
    request.peer = peer;
    struct wire_reply reply;
    CLEANUP_FDS struct wire_fds fds = {.fds = {-1}};
    if (!group->pairs)
        group->pairs = calloc(group->size, sizeof *group->pairs);
    int status = group->pairs ? connection_ask(&client->connection, &request, group->timeout_ns,
                                               &reply, &fds)
                              : ERROR_NO_MEMORY();
    if (status == 0)
        status = group_enter(client, &reply, fds.fds[0], group->timeout_ns, pair);
    if (status != 0)
        return status;
    (*pair)->group_page.pair = pair_of(group->rank, peer);
    (*pair)->parent = group;
    group_ref(group);
    /* It is left along with its parent. */
    pthread_mutex_lock(&client->groups_lock);
    list_remove(&(*pair)->link);
    pthread_mutex_unlock(&client->groups_lock);
    atomic_store_explicit(&group->pairs[peer], *pair, memory_order_release);
    return 0;
}

static int find_pair(gradbus_group *group, uint32_t peer, gradbus_group **pair) {
    *pair = group_open_pair(group, peer);
    if (*pair)
        return 0;
    pthread_mutex_lock(&group->opening_lock);
    *pair = group_open_pair(group, peer);
    int status = *pair ? 0 : ask_for_pair(group, peer, pair);
    pthread_mutex_unlock(&group->opening_lock);
    if (status < 0)
        error_format("transfer with rank %u on group \"%s\": %s", peer, group->group_page.name,
                     error_text());
    /* The peer may be waiting for this transfer. */
    bool fails_group = status < 0 && status != GRADBUS_EPEER_LOST && status != GRADBUS_EUNSUPPORTED;
    return fails_group ? group_fail_here(group, status) : status;
}

static int check(const gradbus_group *group, int peer, const gradbus_call *call) {
    int status = group_check_usable(group);
    if (status < 0)
        return status;
    if ((uint32_t)peer >= group->size)
        return ERROR(GRADBUS_EINVAL, "peer %d is out of range for a group of %u", peer,
                     group->size);
    if ((uint32_t)peer == group->rank && !call->batch)
        return ERROR(GRADBUS_EINVAL, "a rank can send to itself only in a batch");
    if (call->channel >= TRANSFER_CHANNELS)
        return ERROR(GRADBUS_EINVAL, "channel %u is out of range; transfers have channels 0 to %d",
                     call->channel, TRANSFER_CHANNELS - 1);
    if (call->flags == GRADBUS_CALL_CHANNEL_STREAM)
        return ERROR(GRADBUS_EINVAL, "a transfer on the channel's stream needs "
                                     "GRADBUS_CALL_STREAM too, to say what it comes after");
    return 0;
}

static int transfer(gradbus_group *group, struct arguments arguments, enum side side, int peer,
                    const gradbus_call *given) {
    gradbus_call call;
    gradbus_group *pair = NULL;
    int status = options_read_collective(given, &call);
    if (call.request)
        *call.request = NULL;
    if (status == 0)
        status = check(group, peer, &call);
    if (status == 0)
        status = find_pair(group, (uint32_t)peer, &pair);
    if (status != 0)
        return status;
    /* With itself, that makes a send's root 0 and a receive's 1. */
    arguments.root = (side == SEND) == (group->rank > (uint32_t)peer);
    call.size = sizeof call;
    call.channel = 2 * call.channel + (pair->size == 2 ? (uint32_t)arguments.root : 0);
    return collective_call(pair, &arguments, &call);
}

int gradbus_send(gradbus_group *group, const void *send, size_t count, gradbus_dtype dtype,
                 int peer, const gradbus_call *call) {
    return transfer(
        group,
        (struct arguments){KIND_TRANSFER, send, NULL, count, dtype, .site = SITE_OF_CALLER()}, SEND,
        peer, call);
}

int gradbus_recv(gradbus_group *group, void *recv, size_t count, gradbus_dtype dtype, int peer,
                 const gradbus_call *call) {
    return transfer(
        group,
        (struct arguments){KIND_TRANSFER, NULL, recv, count, dtype, .site = SITE_OF_CALLER()}, RECV,
        peer, call);
}

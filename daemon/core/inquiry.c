#include "daemon/core/inquiry.h"

#include <stdlib.h>

#include "collective/match.h"
#include "daemon/core/channel.h"
#include "daemon/core/whereabouts.h"
#include "shm/doorbell.h"

#define POLL_NS (10 * NS_PER_MS)

enum { MOST_POLLS = 45, MOST_INQUIRIES = 2 * MAX_RANKS };

struct inquiry {
    struct group_subscription subscription;
    struct group *group;
    struct inquired inquired;
    inquiry_ending *end;
    struct loop_timer timer;
    uint32_t polls;
    uint64_t context[];
};

static bool ask(const struct group *group, const struct inquired *inquired) {
    bool is_awaited = false;
    for (uint32_t index = 0; index < inquired->count; index++) {
        struct client *client = group->members[inquired->local_ranks[index]].client;
        is_awaited |= client && stack_query_ask(client);
    }
    return is_awaited;
}

static void inquiry_free(struct group_subscription *subscription) {
    struct inquiry *inquiry = CONTAINER_OF(subscription, struct inquiry, subscription);
    inquiry->group->inquiries--;
    list_remove(&subscription->link);
    loop_timer_stop(&inquiry->timer);
    free(inquiry);
}

static const struct group_events events = {.freeing = inquiry_free};

static void on_poll(struct loop_timer *timer) {
    struct inquiry *inquiry = CONTAINER_OF(timer, struct inquiry, timer);
    if (++inquiry->polls < MOST_POLLS && ask(inquiry->group, &inquiry->inquired)) {
        loop_timer_start(inquiry->group->job->core->loop, timer, POLL_NS);
        return;
    }
    inquiry->end(inquiry->group, &inquiry->inquired, inquiry->context);
    inquiry_free(&inquiry->subscription);
}

void inquiry_begin(struct group *group, const struct inquired *inquired, inquiry_ending *end,
                   void *context, size_t context_bytes) {
    struct inquiry *inquiry = ask(group, inquired) && group->inquiries < MOST_INQUIRIES
                                  ? malloc(sizeof *inquiry + context_bytes)
                                  : NULL;
    if (!inquiry) {
        end(group, inquired, context);
        return;
    }
    *inquiry = (struct inquiry){.group = group, *inquired, end};
    memcpy(inquiry->context, context, context_bytes);
    group->inquiries++;
    group_subscribe(group, &inquiry->subscription, &events);
    loop_timer_init(&inquiry->timer, on_poll);
    loop_timer_start(group->job->core->loop, &inquiry->timer, POLL_NS);
}

void inquired_explain(const struct group *group, const struct inquired *inquired,
                      const char *operation, struct text *text) {
    for (uint32_t index = 0; index < inquired->count; index++) {
        const struct member *member = &group->members[inquired->local_ranks[index]];
        struct whereabouts whereabouts;
        if (!member->client)
            continue;
        whereabouts_take(member->client, &whereabouts);
        whereabouts_explain(&whereabouts, group_page_title(&group->group_page, member->rank),
                            operation, text);
    }
}

struct asker {
    uint32_t local_rank, channel, serial;
};

static void answer(struct group *group, const struct inquired *inquired, void *context) {
    const struct asker *asker = context;
    const struct channel_map *map = &group->channels[asker->channel]->map;
    uint64_t sequence = ring_retired(map, asker->local_rank);
    struct descriptor call;
    ring_entry_copy(ring_entry(map, asker->local_rank, sequence), &call);
    struct text operation = {0};
    match_name_operation(map, sequence, call.kind, &operation);
    struct text text = {0};
    inquired_explain(group, inquired, operation.chars, &text);
    struct ring *ring = &map->page->rings[asker->local_rank];
    text_copy(channel_area(map, asker->local_rank)->location, text.chars, ERROR_TEXT_BYTES);
    atomic_store_explicit(&ring->located, asker->serial, memory_order_release);
    doorbell_wake_ranks(map);
}

int inquiry_locate(struct member *member, const struct locate *locate) {
    struct group *group = member->group;
    struct inquired inquired = {0};
    for (uint32_t index = 0; index < MIN(locate->count, MOST_LOCATED); index++)
        if (locate->local_ranks[index] < group->group_page.size)
            inquired_add(&inquired, locate->local_ranks[index]);
    if (locate->channel >= MAX_CHANNELS || !group->channels[locate->channel] ||
        inquired.count != locate->count)
        return ERROR(GRADBUS_EPROTOCOL, "it asked about a channel or rank that is not there");
    struct asker asker = {member_local_rank(member), locate->channel, locate->serial};
    inquiry_begin(group, &inquired, answer, &asker, sizeof asker);
    return 0;
}

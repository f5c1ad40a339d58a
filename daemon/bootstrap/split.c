#include "daemon/bootstrap/split.h"

#include <stdlib.h>

#include "base/clock.h"
#include "daemon/core/inquiry.h"
#include "daemon/internode/internode.h"

struct split {
    struct rendezvous rendezvous;
    struct group *parent;
    struct group_subscription subscription;
    bool has_offered;            /* it has sent the colours and keys of this node's ranks */
    uint64_t expired_ns;         /* the timeout that has run out, or 0 */
    struct offered_rank ranks[]; /* by rank, until it concludes */
};

static void split_free(struct split *split) {
    list_remove(&split->subscription.link);
    free(split);
}

/* Those who still wait get the status, and no group. */
static void end(struct split *split, int status) {
    rendezvous_refuse_all(&split->rendezvous, status);
    split_free(split);
}

static void on_parent_failed(struct group_subscription *subscription,
                             const struct failure *failure) {
    end(CONTAINER_OF(subscription, struct split, subscription),
        ERROR(failure->status, "%s", failure->text));
}

static void on_parent_freeing(struct group_subscription *subscription) {
    split_free(CONTAINER_OF(subscription, struct split, subscription));
}

static const struct group_events events = {.failed = on_parent_failed,
                                           .freeing = on_parent_freeing};

/* NULL unless one is under way. */
static struct split *split_of(const struct group *parent) {
    struct group_subscription *subscription = group_find_subscription(parent, &events);
    return subscription ? CONTAINER_OF(subscription, struct split, subscription) : NULL;
}

static int compare(const void *left, const void *right) {
    const struct offered_rank *a = left, *b = right;
    if (a->color != b->color)
        return a->color < b->color ? -1 : 1;
    if (a->key != b->key)
        return a->key < b->key ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

void split_sort(struct offered_rank *ranks, uint32_t count) {
    qsort(ranks, count, sizeof *ranks, compare);
}

static void conclude(struct split *split) {
    struct group *parent = split->parent;
    struct offered_rank *next = split->ranks;
    split_sort(next, parent->size);
    parent->splits++;
    if (next->color < GRADBUS_NO_COLOR) {
        end(split,
            ERROR(GRADBUS_EINVAL, "rank %u passed colour %d; use 0 or more, or GRADBUS_NO_COLOR",
                  next->rank, next->color));
        return;
    }
    while (next < split->ranks + parent->size) {
        int32_t color = next->color;
        uint32_t ranks[MAX_RANKS];
        uint32_t count = 0;
        for (; next < split->ranks + parent->size && next->color == color; next++)
            ranks[count++] = next->rank;
        struct text name = {0};
        text_append(&name, "%s/%d", parent->group_page.name, color);
        if (color != GRADBUS_NO_COLOR)
            rendezvous_form_from(&split->rendezvous, parent, name.chars, ranks, count);
    }
    end(split, 0);
}

static void send_offer(struct split *split) {
    struct group *parent = split->parent;
    union {
        struct split_offer head;
        char bytes[sizeof(struct split_offer) + MAX_RANKS * sizeof(struct offered_rank)];
    } message;
    struct split_offer *offer = &message.head;
    *offer = (struct split_offer){{MESSAGE_SPLIT_OFFER, parent->group_page.size}, parent->splits};
    for (uint32_t local_rank = 0; local_rank < parent->group_page.size; local_rank++) {
        uint32_t rank = parent->members[local_rank].rank;
        if (!rank_set_has(&split->rendezvous.accounted_for, rank))
            return;
        offer->local_ranks[local_rank] = split->ranks[rank];
    }
    split->has_offered = true;
    internode_tell_all(internode_of(parent), &offer->head,
                       sizeof *offer + offer->head.count * sizeof *offer->local_ranks);
}

static void take_offers(struct split *split) {
    const struct internode *internode = internode_of(split->parent);
    for (uint32_t node = 0; node < internode->placement.nodes; node++) {
        const struct split_offer *offer =
            internode_offer(&internode->peers[node], split->parent->splits);
        for (uint32_t index = 0; offer && index < offer->head.count; index++) {
            uint32_t rank = offer->local_ranks[index].rank;
            split->ranks[rank] = offer->local_ranks[index];
            rank_set_add(&split->rendezvous.accounted_for, rank);
        }
    }
}

void split_review(struct group *parent) {
    struct split *split = split_of(parent);
    if (!split)
        return;
    if (parent->placement && !split->has_offered)
        send_offer(split);
    if (parent->placement)
        take_offers(split);
    if (rank_set_count(&split->rendezvous.accounted_for) == parent->size)
        conclude(split);
}

static struct inquired find_late(const struct split *split) {
    const struct group *parent = split->parent;
    struct inquired late = {0};
    for (uint32_t local_rank = 0; local_rank < parent->group_page.size; local_rank++)
        if (late.count < MOST_LOCATED &&
            !rank_set_has(&split->rendezvous.accounted_for, parent->members[local_rank].rank))
            inquired_add(&late, local_rank);
    return late;
}

/* The ranks may have come while they were asked where they are. */
static void time_out(struct group *parent, UNUSED const struct inquired *asked, void *splits) {
    const struct split *split = split_of(parent);
    if (!split || parent->splits != *(uint64_t *)splits)
        return;
    struct rank_set absent = rendezvous_awaited(&split->rendezvous);
    const struct waiters waiters = rendezvous_waiters(&split->rendezvous);
    const struct inquired late = find_late(split);
    struct text text = {0};
    text_append(&text, "waited %g s for ", ns_to_seconds(split->expired_ns));
    rank_set_describe(&absent, &text);
    text_append(&text, " to call split%s", parent->placement ? ", or for their nodes" : "");
    waiters_describe(&waiters, &text);
    inquired_explain(parent, &late, "split", &text);
    /* Other nodes say nothing until all their ranks have come, so nobody can be blamed. */
    group_fail(parent, GRADBUS_ETIMEOUT, text.chars, parent->placement ? NULL : &absent);
}

static void on_overdue(struct rendezvous *rendezvous, uint64_t timeout_ns) {
    struct split *split = CONTAINER_OF(rendezvous, struct split, rendezvous);
    if (split->expired_ns)
        return;
    split->expired_ns = MAX(timeout_ns, 1);
    const struct inquired late = find_late(split);
    uint64_t splits = split->parent->splits;
    inquiry_begin(split->parent, &late, time_out, &splits, sizeof splits);
}

static struct split *split_new(struct group *parent) {
    struct split *split = calloc(1, sizeof *split + parent->size * sizeof *split->ranks);
    if (!split)
        return NULL;
    rendezvous_init(&split->rendezvous, parent->job, WIRE_SPLIT, parent->size);
    split->rendezvous.overdue = on_overdue;
    split->parent = parent;
    /* Its ranks hear of a failure before the other nodes do. */
    group_subscribe_first(parent, &split->subscription, &events);
    return split;
}

int split_apply(struct applicant *applicant, const struct member *member,
                const struct wire_request *request) {
    struct group *parent = member->group;
    if (group_has_failed(parent)) {
        struct failure failure;
        group_page_read_failure(&parent->group_page, &failure);
        return ERROR(failure.status, "%s", failure.text);
    }
    struct split *split = split_of(parent) ? split_of(parent) : split_new(parent);
    if (!split)
        return ERROR_NO_MEMORY();
    rendezvous_place(&split->rendezvous, applicant, member->rank);
    split->ranks[member->rank] =
        (struct offered_rank){member->rank, request->meet.color, request->meet.key};
    split_review(parent);
    return 0;
}

const struct rendezvous *split_rendezvous(const struct group *parent) {
    const struct split *split = split_of(parent);
    return split ? &split->rendezvous : NULL;
}

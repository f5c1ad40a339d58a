#include "daemon/internode/lease.h"

#include "base/clock.h"

/* A small share of the lease. */
#define RENEWAL_NS (200 * NS_PER_MS)

static void pass_on_request(struct loop_timer *timer) {
    struct internode *internode = CONTAINER_OF(timer, struct internode, renewal);
    const struct group_page *page = &internode->group->group_page;
    if (group_page_has_failed(page))
        return;
    uint32_t request = atomic_load_explicit(&page->shared->lease_requested, memory_order_acquire);
    if (request != internode->lease_requested) {
        internode->lease_requested = request;
        internode_tell_all(internode, &(struct message){MESSAGE_LEASE_REQUEST, request},
                           sizeof(struct message));
    }
    lease_start(internode);
}

void lease_init(struct internode *internode) {
    loop_timer_init(&internode->renewal, pass_on_request);
}

void lease_start(struct internode *internode) {
    if (list_is_empty(&internode->renewal.link))
        loop_timer_start(internode->group->job->core->loop, &internode->renewal, RENEWAL_NS);
}

static void take_grant(struct internode_peer *peer, uint32_t request) {
    const struct internode *internode = peer->internode;
    peer->lease_granted = request;
    for (uint32_t node = 0; node < internode->placement.nodes; node++)
        if (node != internode->placement.own &&
            (int32_t)(internode->peers[node].lease_granted - request) < 0)
            request = internode->peers[node].lease_granted;
    atomic_store_explicit(&internode->group->group_page.shared->lease_granted, request,
                          memory_order_release);
}

static bool may_give(struct group_page_layout *page) {
    return atomic_fetch_add_explicit(&page->leases_given, 1, memory_order_acq_rel) < LEASES_CLOSED;
}

void lease_take_message(struct internode_peer *peer, const struct message *message) {
    if (message->type == MESSAGE_LEASE_GRANT)
        take_grant(peer, message->count);
    else if (may_give(peer->internode->group->group_page.shared))
        internode_tell(peer, &(struct message){MESSAGE_LEASE_GRANT, message->count},
                       sizeof *message);
}

#include "daemon/cluster/membership.h"

#include <inttypes.h>
#include <netdb.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "daemon/cluster/resolver.h"

#define FIRST_PAUSE_NS (10 * NS_PER_MS)
#define LONGEST_PAUSE_NS (500 * NS_PER_MS)
#define PREDECESSOR_NS (2 * NS_PER_S)

static void call_next(struct membership *membership);

static void note_trouble(struct membership *membership, int priority, const char *reason) {
    membership->trouble = (struct text){0};
    text_append(&membership->trouble, "cannot reach the coordinator at %s: %s",
                host_port_text(&membership->target).chars, reason);
    log_limited(&membership->log_limiter, priority, "%s", membership->trouble.chars);
}

/* The pauses are scattered, so that a restarted coordinator does not meet all nodes at once. */
static void retry_later(struct membership *membership) {
    uint64_t pause_ns = membership->pause_ns;
    uint64_t interval_ns = membership->terms->self.heartbeat_limit_ns / HEARTBEATS_PER_LIMIT;
    membership->pause_ns = MIN(2 * pause_ns, MIN(LONGEST_PAUSE_NS, interval_ns));
    loop_timer_start(membership->terms->loop, &membership->retry,
                     pause_ns - randombytes_uniform((uint32_t)(pause_ns / 2)));
}

static void end_admission(struct membership *membership) {
    if (!membership->epoch)
        return;
    membership->epoch = 0;
    membership->pause_ns = FIRST_PAUSE_NS;
    if (membership->election)
        election_hurry(membership->election);
    membership->terms->events->cut_off(membership->terms->events);
}

static void note_name_taken(struct membership *membership, bool is_taken) {
    if (membership->election && is_taken != membership->is_name_taken)
        election_hurry(membership->election);
    membership->is_name_taken = is_taken;
    membership->was_refused_name |= is_taken;
}

static void give_up_link(struct membership *membership, int priority, const char *reason) {
    /* An elected coordinator takes an orderly close for a sign of this daemon's death. */
    (membership->election ? link_reset : link_free)(&membership->link);
    if (membership->epoch)
        membership->tried = membership->candidates.count;
    note_trouble(membership, priority, reason);
    end_admission(membership);
    call_next(membership);
}

/* Other machines know a name that means loopback here by some other address of this one. */
static struct net_address widen(const struct host_port *place, struct net_address address) {
    return host_port_hides_behind(place, &address) ? (struct net_address){.port = address.port}
                                                   : address;
}

/* Returns where it listens for peers, given its own end of the link to the coordinator. */
static const struct net_address *find_own_address(struct membership *membership,
                                                  struct net_address local) {
    const struct net_address *claimed = acceptor_address(membership->acceptor, LISTENER_CLAIMED);
    const struct net_address *own = acceptor_address(membership->acceptor, LISTENER_OWN);
    if (claimed || *membership->options->listen.host || membership->election)
        return claimed ? claimed : own;
    local.port = 0;
    local = widen(&membership->target, local);
    if (own && (address_has_ip_of(own, &local) || address_is_wildcard(own)))
        return own;
    int result = acceptor_open(membership->acceptor, LISTENER_OWN, &local);
    if (result == 0)
        return acceptor_address(membership->acceptor, LISTENER_OWN);
    error_format_system(-result, "cannot listen on %s", address_ip_text(&local).chars);
    return NULL;
}

static void on_opened(struct link *link) {
    struct membership *membership = link->owner;
    struct net_address local = address_of_socket(link->socket.fd);
    if (!local.port) {
        give_up_link(membership, LOG_WARNING, strerror(ENOBUFS));
        return;
    }
    if (membership->election && link->other_id != membership->elected.id) {
        give_up_link(membership, LOG_NOTICE, "another daemon listens there");
        return;
    }
    const struct net_address *own = find_own_address(membership, local);
    if (!own) {
        give_up_link(membership, LOG_WARNING, error_text());
        return;
    }
    struct join_frame join = {membership->self,
                              membership->options->takes_any_name ? JOIN_UNDER_ANY_NAME : 0};
    join.node.address = *own;
    join.flags |= membership->options->is_trusted ? JOIN_TRUSTS_NETWORK : 0;
    join.flags |= membership->was_refused_name ? JOIN_WAS_REFUSED_NAME : 0;
    if (address_is_wildcard(own)) {
        if (address_is_ipv4(own) && !address_is_ipv4(&local)) {
            give_up_link(membership, LOG_WARNING,
                         "it answers over IPv6, and this daemon listens on IPv4 alone; use [::]");
            return;
        }
        address_take_ip(&join.node.address, &local);
        join.flags |= JOIN_ON_EVERY_ADDRESS;
    }
    link_send(link, FRAME_JOIN, membership->elected.revision, &join, sizeof join);
}

static void take_admission(struct membership *membership, const struct frame *frame) {
    const struct node *granted = (const struct node *)(frame + 1);
    membership->self.address = granted->address;
    if (membership->epoch) {
        log_line(LOG_INFO, "other machines reach this node at %s",
                 address_text(&granted->address).chars);
        return;
    }
    text_copy(membership->self.name, granted->name, NODE_NAME_BYTES);
    membership->was_refused_name = false;
    membership->epoch = frame->epoch;
    membership->coordinator_id = membership->link->other_id;
    membership->coordinator_address = membership->candidates.each[membership->tried - 1];
    membership->log_limiter = (struct log_limiter){0};
    log_line(LOG_INFO, "node %s at %s admitted to the cluster%s (epoch %" PRIx32 ".%" PRIu32 ")",
             membership->self.name, address_text(&granted->address).chars,
             membership->coordinator_id == membership->self.id ? " as its coordinator" : "",
             (uint32_t)(frame->epoch >> 32), (uint32_t)frame->epoch);
    membership->terms->events->admitted(membership->terms->events);
    if (membership->election)
        link_send(membership->link, FRAME_REPORTED, membership->epoch, NULL, 0);
}

static void on_received(struct link *link, struct frame *frame) {
    struct membership *membership = link->owner;
    struct cluster_events *events = membership->terms->events;
    note_name_taken(membership, frame->kind == FRAME_REFUSE && frame->epoch == REFUSAL_NAME_TAKEN);
    if (frame->kind == FRAME_MESSAGE) {
        if (membership->epoch && frame->epoch == membership->epoch)
            events->from_coordinator(events, frame + 1, frame->bytes);
    } else if (frame->kind == FRAME_ADMIT && frame->bytes == sizeof(struct node) && frame->epoch) {
        take_admission(membership, frame);
    } else if (frame->kind == FRAME_WAIT) {
        note_trouble(membership, LOG_WARNING,
                     "it waits for etcd, since a node that is out of reach may have been elected");
        end_admission(membership);
    } else if (frame->kind == FRAME_REFUSE) {
        struct text reason = {0};
        text_append(&reason, "it refused this node: %.*s", (int)frame->bytes, (char *)(frame + 1));
        give_up_link(membership, LOG_NOTICE, reason.chars);
    } else {
        give_up_link(membership, LOG_WARNING, "it broke the cluster protocol");
    }
}

static void on_ended(struct link *link, enum link_end end, const char *fate) {
    struct text reason = {0};
    text_append(&reason, "it %s", end == LINK_ABSENT ? "is not listening" : fate);
    give_up_link(link->owner, end == LINK_REJECTED ? LOG_WARNING : LOG_NOTICE, reason.chars);
}

static const struct link_events link_events = {on_opened, on_received, on_ended};

static void call_next(struct membership *membership) {
    uint64_t patience_ns = MIN(HANDSHAKE_NS, membership->terms->self.heartbeat_limit_ns);
    if (membership->tried < membership->candidates.count)
        membership->link =
            link_call(membership->terms, &membership->candidates.each[membership->tried++],
                      patience_ns, &link_events, membership);
    if (!membership->link)
        retry_later(membership);
}

/* Only at the first address that is this machine's, or two daemons could each get one. Returns a
 * negative errno. */
static int listen_at_first(struct membership *membership, enum listener_kind kind,
                           const struct host_port *place, const struct addresses *found) {
    int result = -EADDRNOTAVAIL;
    for (uint32_t index = 0; index < found->count; index++) {
        struct net_address address = widen(place, found->each[index]);
        result = acceptor_open(membership->acceptor, kind, &address);
        if (result != -EADDRNOTAVAIL && result != -EAFNOSUPPORT)
            break;
    }
    return result;
}

static void on_resolved(struct loop_watch *watch) {
    struct membership *membership = CONTAINER_OF(watch, struct membership, lookup);
    const struct addresses *found = &membership->candidates;
    membership->candidates = resolver_read(watch->fd);
    loop_close(membership->terms->loop, watch);
    if (found->error)
        note_trouble(membership, LOG_WARNING, gai_strerror(found->error));
    /* On every attempt, since the address may be held by an earlier job's daemon on its way out. */
    if (membership->options->claims_coordinator &&
        !acceptor_address(membership->acceptor, LISTENER_CLAIMED))
        listen_at_first(membership, LISTENER_CLAIMED, &membership->target, found);
    membership->tried = 0;
    call_next(membership);
}

static void attempt(struct loop_timer *timer) {
    struct membership *membership = CONTAINER_OF(timer, struct membership, retry);
    if (membership->election) {
        membership->tried = 0;
        call_next(membership);
        return;
    }
    membership->lookup.fd = resolver_ask(&membership->target);
    if (membership->lookup.fd < 0 || loop_watch(membership->terms->loop, &membership->lookup) < 0) {
        loop_close(membership->terms->loop, &membership->lookup);
        note_trouble(membership, LOG_WARNING, error_text());
        retry_later(membership);
    }
}

/* The loop is not running yet, so waiting here holds nothing up. */
static int listen_as_told(struct membership *membership, const struct host_port *place) {
    struct addresses found;
    host_port_resolve(place, &found);
    if (found.error)
        return ERROR(GRADBUS_EINVAL, "cannot listen on %s: %s", host_port_text(place).chars,
                     gai_strerror(found.error));
    /* The kernel closes a killed predecessor's io_uring, and so its port, only after its exit. */
    uint64_t deadline_ns = clock_now_ns() + PREDECESSOR_NS;
    int result;
    while ((result = listen_at_first(membership, LISTENER_OWN, place, &found)) == -EADDRINUSE &&
           clock_now_ns() < deadline_ns)
        usleep(FIRST_PAUSE_NS / NS_PER_US);
    if (result < 0)
        return ERROR_SYSTEM(-result, "cannot listen on %s", host_port_text(place).chars);
    const struct net_address *own = acceptor_address(membership->acceptor, LISTENER_OWN);
    if (*membership->target.host || *membership->options->etcd.urls)
        return 0;
    const char *loopback = address_is_ipv4(&found.each[0]) ? "127.0.0.1" : "::1";
    text_copy(membership->target.host,
              address_is_wildcard(own) ? loopback : address_ip_text(own).chars, HOST_BYTES);
    membership->target.port = own->port;
    return 0;
}

static void begin_calling(struct membership *membership) {
    membership->trouble = (struct text){0};
    text_append(&membership->trouble, "cannot reach the coordinator at %s: it has not answered yet",
                host_port_text(&membership->target).chars);
    membership->pause_ns = FIRST_PAUSE_NS;
    loop_timer_start(membership->terms->loop, &membership->retry, 0);
}

int membership_start(struct membership *membership, const struct cluster_options *options,
                     struct acceptor *acceptor) {
    *membership = (struct membership){
        .options = options,
        .terms = acceptor->terms,
        .acceptor = acceptor,
        .self.id = acceptor->terms->self.id,
        .target = options->coordinator,
        .lookup = {.fd = -1, .ready = on_resolved},
    };
    text_copy(membership->self.name, options->node, NODE_NAME_BYTES);
    loop_timer_init(&membership->retry, attempt);
    int status = *options->listen.host ? listen_as_told(membership, &options->listen) : 0;
    if (status < 0)
        return status;
    if (*options->etcd.urls) {
        membership_forget_coordinator(membership);
        return 0;
    }
    begin_calling(membership);
    return 0;
}

void membership_stop(struct membership *membership) {
    loop_timer_stop(&membership->retry);
    loop_close(membership->terms->loop, &membership->lookup);
    link_free(&membership->link);
}

void membership_follow(struct membership *membership, const struct elected *elected) {
    bool is_another = elected->id != membership->elected.id;
    if (is_another || elected->revision != membership->elected.revision)
        log_line(LOG_INFO, "node %s is the coordinator, elected at revision %" PRIu64,
                 elected->name, elected->revision);
    membership->elected = *elected;
    if (!is_another)
        return;
    note_name_taken(membership, false);
    membership->candidates = elected->addresses;
    const struct net_address *first = elected->addresses.each;
    text_copy(membership->target.host, address_ip_text(first).chars, HOST_BYTES);
    membership->target.port = first->port;
    link_reset(&membership->link);
    begin_calling(membership);
    end_admission(membership);
}

void membership_forget_coordinator(struct membership *membership) {
    loop_timer_stop(&membership->retry);
    link_reset(&membership->link);
    note_name_taken(membership, false);
    membership->elected = (struct elected){0};
    membership->target = (struct host_port){0};
    membership->trouble = (struct text){0};
    text_append(&membership->trouble, "cannot find the coordinator: etcd names none yet");
}

void membership_tell(struct membership *membership, const void *message, size_t bytes) {
    if (membership->epoch)
        link_send(membership->link, FRAME_MESSAGE, membership->epoch, message, bytes);
}

struct net_address membership_route(const struct membership *membership, const struct node *node) {
    const struct net_address *coordinator = &membership->coordinator_address;
    if (node->id == membership->coordinator_id)
        return *coordinator;
    /* Only a node on the coordinator's machine can have come through loopback. */
    struct net_address address = node->address;
    if (membership->coordinator_id && address_is_loopback(&address) &&
        !address_is_loopback(coordinator) && !address_is_loopback(&membership->self.address))
        address_take_ip(&address, coordinator);
    return address;
}

#include "daemon/cluster/election.h"

#include <sodium.h>
#include <string.h>
#include <sys/socket.h>

#include "base/cleanup.h"
#include "base/log.h"
#include "base/thread.h"
#include "daemon/cluster/mandate.h"

/* Between the visits of a daemon that has no coordinator. */
#define SEARCH_PAUSE_NS (250 * NS_PER_MS)
#define LEAST_TIMEOUT_NS NS_PER_S
#define MOST_TIMEOUT_NS (5 * NS_PER_S)

struct election {
    struct acceptor *acceptor;
    struct election_events *events;
    uint64_t interval_ns;
    struct loop_timer timer;
    bool is_visiting, is_hurried;
    struct text trouble;
    struct log_limiter log_limiter;

    /* A byte on this pair of sockets starts a visit, and one in return ends it. */
    struct loop_watch loop_end;
    int thread_end;
    pthread_t thread;
    bool has_thread;
    atomic_bool is_cancelled;

    /* The thread's during a visit, and otherwise the loop's. */
    struct etcd *etcd;
    struct candidacy candidacy;
    struct addresses addresses; /* at which it stands; none if it does not */
    int status;
    struct error_copy error;
};

static void *run_visits(void *argument) {
    struct election *election = argument;
    bool is_reachable = true;
    for (char byte; read(election->thread_end, &byte, 1) == 1;) {
        const struct addresses *addresses = &election->addresses;
        int status = candidacy_visit(&election->candidacy, addresses->count ? addresses : NULL);
        if (!atomic_load_explicit(&election->is_cancelled, memory_order_relaxed))
            is_reachable = status == 0 || status == GRADBUS_EDENIED;
        election->status = status;
        election->error = error_save();
        send(election->thread_end, &byte, 1, MSG_NOSIGNAL);
    }
    atomic_store_explicit(&election->is_cancelled, false, memory_order_relaxed);
    if (is_reachable)
        candidacy_withdraw(&election->candidacy);
    return NULL;
}

/* This machine's address on the way to etcd. Loopback says nothing, and gives the wildcard. */
static struct net_address find_outward_ip(const struct election *election) {
    struct host_port place = {.port = 1};
    struct net_address address;
    text_copy(place.host, etcd_local_ip(election->etcd), sizeof place.host);
    if (!address_parse(host_port_text(&place).chars, &address) || address_is_loopback(&address))
        return (struct net_address){0};
    address.port = 0;
    return address;
}

static void list_own_addresses(const struct election *election, struct addresses *addresses) {
    const struct net_address *own = acceptor_address(election->acceptor, LISTENER_OWN);
    struct net_address outward = find_outward_ip(election);
    *addresses = (struct addresses){0};
    if (!own)
        return;
    *addresses = (struct addresses){.count = 1, .each = {*own}};
    if (!address_is_wildcard(own))
        return;
    if (address_is_wildcard(&outward) || (address_is_ipv4(own) && !address_is_ipv4(&outward)))
        address_list_machine(own, addresses);
    else
        address_take_ip(addresses->each, &outward);
}

static void begin_visit(struct loop_timer *timer) {
    struct election *election = CONTAINER_OF(timer, struct election, timer);
    election->candidacy.is_name_taken = election->events->is_name_taken(election->events);
    election->addresses.count = 0;
    if (election->events->may_stand(election->events))
        list_own_addresses(election, &election->addresses);
    election->is_hurried = false;
    election->is_visiting = send(election->loop_end.fd, "", 1, MSG_NOSIGNAL) == 1;
    if (!election->is_visiting)
        loop_timer_start(election->acceptor->terms->loop, timer, SEARCH_PAUSE_NS);
}

static int start_listening(struct election *election) {
    if (acceptor_address(election->acceptor, LISTENER_OWN))
        return 0;
    struct net_address address = find_outward_ip(election);
    int result = acceptor_open(election->acceptor, LISTENER_OWN, &address);
    if (result < 0)
        return ERROR_SYSTEM(-result, "cannot listen on %s", address_ip_text(&address).chars);
    election->is_hurried = true;
    return 0;
}

static void note_outcome(struct election *election, int status) {
    if (status == 0 && election->trouble.length) {
        log_line(LOG_NOTICE, "etcd is in use again");
        election->log_limiter = (struct log_limiter){0};
    }
    election->trouble = (struct text){0};
    if (status == 0)
        return;
    text_append(&election->trouble, "%s", error_text());
    log_limited(&election->log_limiter, LOG_WARNING, "%s", election->trouble.chars);
}

/* Scattered, so that the nodes do not all ask at once. */
static uint64_t choose_pause(const struct election *election) {
    if (election->events->is_admitted(election->events) && !election->trouble.length)
        return election->interval_ns;
    uint64_t pause_ns = MIN(election->interval_ns, SEARCH_PAUSE_NS);
    return pause_ns - randombytes_uniform((uint32_t)(pause_ns / 2));
}

static void end_visit(struct loop_watch *watch) {
    struct election *election = CONTAINER_OF(watch, struct election, loop_end);
    if (recv(watch->fd, &(char){0}, 1, MSG_DONTWAIT) != 1)
        return;
    const struct findings *findings = &election->candidacy.findings;
    error_restore(&election->error);
    int status = election->status < 0 ? election->status : start_listening(election);
    note_outcome(election, status);
    if (status == 0)
        election->events->visited(election->events, findings);
    election->is_visiting = false;
    loop_timer_start(election->acceptor->terms->loop, &election->timer,
                     election->is_hurried ? 0 : choose_pause(election));
}

static int start(struct election *election, const struct cluster_options *options) {
    const struct link_terms *terms = election->acceptor->terms;
    uint64_t timeout_ns =
        MIN(MAX(3 * election->interval_ns / 2, LEAST_TIMEOUT_NS), MOST_TIMEOUT_NS);
    int status = etcd_new(&options->etcd, timeout_ns, &election->is_cancelled, &election->etcd);
    if (status < 0)
        return status;
    candidacy_init(&election->candidacy, election->etcd, options, terms->self.id,
                   MANDATE_INTERVALS * election->interval_ns);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return ERROR_SYSTEM(errno, "cannot create a socket pair");
    election->loop_end.fd = ends[0];
    election->thread_end = ends[1];
    status = loop_watch(terms->loop, &election->loop_end);
    if (status == 0)
        status = thread_start(&election->thread, "gradbus-etcd", run_visits, election);
    election->has_thread = status == 0;
    loop_timer_start(terms->loop, &election->timer, 0);
    return status;
}

int election_new(const struct cluster_options *options, struct acceptor *acceptor,
                 struct election_events *events, struct election **created) {
    struct election *election = malloc(sizeof *election);
    if (!election)
        return ERROR_NO_MEMORY();
    *election = (struct election){
        .acceptor = acceptor,
        .events = events,
        .interval_ns = acceptor->terms->self.heartbeat_limit_ns / HEARTBEATS_PER_LIMIT,
        .loop_end = {.fd = -1, .ready = end_visit},
        .thread_end = -1,
    };
    loop_timer_init(&election->timer, begin_visit);
    int status = start(election, options);
    if (status < 0)
        election_free(election);
    else
        *created = election;
    return status;
}

void election_free(struct election *election) {
    if (!election)
        return;
    loop_timer_stop(&election->timer);
    if (election->has_thread) {
        atomic_store_explicit(&election->is_cancelled, true, memory_order_relaxed);
        shutdown(election->loop_end.fd, SHUT_WR);
        pthread_join(election->thread, NULL);
    }
    loop_close(election->acceptor->terms->loop, &election->loop_end);
    fd_close(&election->thread_end);
    candidacy_deinit(&election->candidacy);
    etcd_free(election->etcd);
    free(election);
}

void election_hurry(struct election *election) {
    election->is_hurried = true;
    if (!election->is_visiting)
        loop_timer_start(election->acceptor->terms->loop, &election->timer, 0);
}

const char *election_trouble(const struct election *election) {
    return election->trouble.length ? election->trouble.chars : NULL;
}

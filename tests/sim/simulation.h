/* A simulated cluster with one accumulator. Only the state machines are real: the round
 * coordinator, an elected coordinator's mandate, the participants and each member's state in the
 * library. Time, the network, etcd, memory and arithmetic are simulated, and follow from a seed. */
#pragma once

#include "base/running_clock.h"
#include "daemon/cluster/mandate.h"
#include "daemon/elastic/participant/participant.h"
#include "daemon/elastic/round_coordinator/round_coordinator.h"
#include "libclient/elastic/standing.h"
#include "tests/support/reference.h"

enum { MOST_NODES = 4, MOST_TRAINERS = 24, MOST_TERMS = 96 };

#define HEARTBEAT_NS (4 * NS_PER_MS)
#define HEARTBEAT_LIMIT_NS (5 * HEARTBEAT_NS)
#define LEASE_NS (MANDATE_INTERVALS * HEARTBEAT_NS)

/* What a buffer holds, in place of numbers. */
struct content {
    uint32_t count;
    uint16_t gradients[MOST_TERMS]; /* the gradients that have been added up */
    uint64_t formula;               /* a hash of the arithmetic, or a packed model */
    double divisor;
    bool has_nan, is_junk;
};

/* From a daemon to a coordinator, which may be the same daemon. */
struct link {
    struct list link; /* among the coordinator's, until that learns of a break */
    struct daemon *daemon, *far_end;
    uint64_t epoch;            /* as the coordinator knows it; 0 while the node is not admitted */
    uint64_t busy_until_ns[2]; /* by direction, so that packets keep their order */
    uint64_t broke_ns;         /* or NEVER_NS */
    uint64_t silent_since_ns;  /* the same moment, by real_ns */
};

enum direction { UP, DOWN };
enum packet_kind { PACKET_MESSAGE, PACKET_EPOCH, PACKET_REPORTED };

struct packet {
    struct link *link;
    enum packet_kind kind;
    uint64_t epoch, arrival_ns;
    size_t bytes;
    struct message message[];
};

struct coordinator {
    struct list links;
    struct mandate mandate;
    bool has_rounds, has_unknown_successor;
    struct round_coordinator rounds;
    struct running_clock clock;
    uint64_t alarm_ns;
};

/* What a visit to etcd has found. */
struct findings {
    uint64_t asked_ns;
    struct daemon *elected; /* or NULL */
    uint64_t revision;
    uint64_t listed[MOST_NODES];
    size_t listed_count;
};

/* One run of a daemon. Its address is its id. */
struct daemon {
    struct node_state *node;
    bool is_alive;
    struct link *link;       /* to its coordinator, until it learns of a break; or NULL */
    uint64_t epoch;          /* as it knows it; 0 while it is not admitted */
    uint64_t disconnections; /* how often the daemon has been cut off */
    uint64_t paused_since_ns /* by real_ns */, paused_until_ns;
    uint32_t memory[MAX_SITES]; /* by site, the number of buffers that have pages */
    struct host *host;          /* the one that takes new members, or NULL */
    struct coordinator coordinator;

    struct daemon *followed, *death_is_seen_by;
    uint64_t lease_end_ns;
    struct findings found; /* by the last visit, which may not have returned */
    struct findings taken; /* the last in which it was the coordinator */
};

struct node_state {
    struct daemon *daemon; /* the latest run */
    uint64_t side;         /* of a partition; only nodes on one side reach each other */
    bool is_lost;          /* for good, and without a sign */
};

struct etcd {
    struct daemon *elected; /* the latest */
    uint64_t revision;
    bool is_held; /* its record has not been found to have expired */
    bool is_down;
};

/* A participant, and what stands in for its memory and transport. */
struct host {
    struct participant participant;
    struct daemon *daemon;
    struct list link;
    bool has_ended;
    struct running_clock clock;
    uint64_t alarm_ns;
    uint64_t topology, connected; /* `connected` has a bit for each node's number */
    struct list jobs;             /* under way */
    uint32_t buffers;
};

struct trainer {
    struct standing standing;
    struct node_state *node;
    struct contributor *contributor; /* NULL while the trainer has no daemon */
    struct host *host;
    bool is_alive, is_asleep, is_notified;
    uint64_t stalled_until_ns, progress_ns, pace_ns;
    uint64_t acted_ns; /* when the trainer last did something that restarts the eviction time */
    enum { IDLE, FINDING_SLOT, COMPUTING, APPLYING, AWAITING_SNAPSHOT, PACKING, LOADING } activity;
    struct content *slot, *reading, *snapshot;
    struct receipt *receipt; /* without its shares */
    uint64_t model;          /* a hash of the model's history */
    uint64_t turns_in_step;
    void (*deferred)(struct trainer *trainer); /* what its stream has yet to do */
    uint32_t deferred_gradient;
    struct content *deferred_slot;
};

struct simulation {
    uint64_t seed, rng;
    uint64_t now_ns, suspended_ns; /* how long the job has run, and been suspended */
    uint32_t memory_limit;         /* in buffers, for each site of each node; 0 for none */
    bool is_verbose, have_faults_stopped;
    struct terms terms;
    uint64_t latency_ns;
    uint32_t node_count, trainer_count;
    struct node_state nodes[MOST_NODES];
    struct trainer trainers[MOST_TRAINERS];
    struct list hosts;
    uint64_t last_epoch;
    bool elects;        /* otherwise node 0 is the coordinator */
    bool has_one_fault; /* the loss of the coordinator, which may cost the others nothing */
    struct etcd etcd;
};

extern struct simulation sim;

_Noreturn void fail(const char *format, ...) PRINTF_LIKE(1, 2);
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
void trace(const char *format, ...) PRINTF_LIKE(1, 2);

static inline uint64_t draw(uint64_t bound) {
    return random_below(&sim.rng, bound);
}

/* What the processes' monotonic clocks show. */
static inline uint64_t real_ns(void) {
    return sim.now_ns + sim.suspended_ns;
}

/* The simulated time at which the daemon's loop would wake for `due_ns`. */
static inline uint64_t plan_alarm(struct running_clock *clock, uint64_t due_ns) {
    uint64_t alarm_ns = running_clock_plan_sleep(clock, due_ns);
    return alarm_ns == NEVER_NS ? NEVER_NS : alarm_ns - sim.suspended_ns;
}

/* A random delay: mostly up to `usual_ns`, and now and then many times that. */
static inline uint64_t delay(uint64_t usual_ns) {
    return 1 + draw(draw(16) ? usual_ns : 12 * usual_ns);
}

static inline ptrdiff_t number_of(const struct daemon *daemon) {
    return daemon->node - sim.nodes;
}

static inline struct daemon *latest_coordinator(void) {
    return sim.elects ? sim.etcd.elected : sim.nodes->daemon;
}

static inline bool daemon_is_paused(const struct daemon *daemon) {
    return daemon->paused_until_ns > sim.now_ns;
}

/* Whether it has a sound link to the latest coordinator, and both ends know it as admitted. */
static inline bool daemon_is_admitted(const struct daemon *daemon) {
    const struct link *link = daemon->link;
    return daemon->epoch && link->epoch == daemon->epoch && link->broke_ns == NEVER_NS &&
           link->far_end == latest_coordinator();
}

static inline bool packet_is_lost(const struct packet *packet) {
    return packet->link->broke_ns <= packet->arrival_ns;
}

/* event_queue.c */

/* Zeroed memory that lasts until the seed's end. */
void *allocate_for_seed(size_t bytes);
void schedule(uint64_t delay_ns, void (*run)(void *subject, uint64_t token), void *subject,
              uint64_t token);
/* Runs the next event. Returns false if none is due by `until_ns`. */
bool run_next(uint64_t until_ns);
void event_queue_clear(void);

/* network.c */

void daemon_start(struct node_state *node);
void daemon_kill(struct node_state *node);
void daemon_pause(struct node_state *node, uint64_t pause_ns);
/* If the daemon is paused, schedules `run` for when it wakes, and returns true. */
bool daemon_defers(const struct daemon *daemon, void (*run)(void *subject, uint64_t token),
                   void *subject, uint64_t token);
/* Leaves its coordinator for that one, or for none. */
void daemon_follow(struct daemon *daemon, struct daemon *elected);
void node_move(struct node_state *node, uint64_t side);
void link_transmit(struct link *link, enum direction direction, enum packet_kind kind,
                   const struct message *message, size_t bytes);
void link_break(struct link *link, bool is_silent);
void reach_node(void *packet, uint64_t token);
void tell_round_coordinator(struct daemon *daemon, const struct message *message, size_t bytes);

/* coordinator.c */

void coordinator_init(struct coordinator *coordinator);
/* It has died, or another has been elected. */
void coordinator_stop(struct coordinator *coordinator);
void coordinator_confirm(struct coordinator *coordinator, const struct findings *findings);
void coordinator_admit(struct link *link);
void coordinator_lose_link(void *link, uint64_t token);
void reach_coordinator(void *packet, uint64_t token);
/* That of the latest coordinator; NULL while it has none. */
const struct round_coordinator *latest_round_coordinator(void);

/* election.c */

void election_join(struct daemon *daemon);
bool election_lists(const struct daemon *daemon);

/* host.c */

struct host *host_find(struct daemon *daemon);
void host_advance(struct host *host);
/* Ends the participant in whatever state it is, as its daemon's death does. */
void host_end(struct host *host);
void hosts_clear(void);

/* trainer.c */

void trainer_start(struct node_state *node, uint64_t version);
void trainer_kill(struct trainer *trainer);
void trainer_wake(struct trainer *trainer);
void trainer_restore(struct trainer *trainer, uint64_t version);
void trainer_tune(struct trainer *trainer, enum verb verb, uint64_t value);

/* invariants.c */

void invariants_begin(void);
uint32_t invariants_note_new_gradient(const struct trainer *trainer, bool has_nan);
void invariants_note_submitted(uint32_t gradient, const struct host *host, bool was_accepted);
/* The trainer has a model of its own, which no round has made. */
void invariants_note_new_model(const struct trainer *trainer);
void invariants_check_participant(const struct participant *participant);
void invariants_check_held(const struct participant *participant);
void invariants_check_round_coordinator(const struct round_coordinator *coordinator);
/* The same for one that goes on because it does not know of its successor. */
void invariants_note_rival(const struct round_coordinator *coordinator);
void invariants_note_rival_elected(const struct round_coordinator *coordinator);
/* The trainer has reached a new position, by applying a result or otherwise. */
void invariants_check_model(const struct trainer *trainer, bool by_result);
/* The trainer has been given GRADBUS_ELATE for lost versions. */
void invariants_check_loss_notice(const struct trainer *trainer);
uint32_t invariants_gradient_count(void);
/* The first `settled` gradients have had time to count. */
void invariants_check_end(uint32_t settled);
uint64_t model_after(uint64_t model, const struct content *result);

/* Totals over all seeds, which show that the faults reach the cases that they are meant to test. */
enum counter {
    COUNTER_ROUND,
    COUNTER_VOID,
    COUNTER_REJECTED,
    COUNTER_LATE,
    COUNTER_EVICTION,
    COUNTER_STATE,
    COUNTER_SNAPSHOT_TRANSFER,
    COUNTER_ADOPTION,
    COUNTER_REWIND,
    COUNTER_SPOILED,
    COUNTER_FOLD,
    COUNTER_LOST_VERSIONS,
    COUNTER_LOST_MODEL,
    COUNTER_CONFLICT,
    COUNTER_REFUSAL,
    COUNTER_PAUSE,
    COUNTER_SUSPENSION,
    COUNTER_LOST_COORDINATOR,
    COUNTER_CUT_OFF_COORDINATOR,
    COUNTER_STOPPED_COORDINATOR,
    COUNTER_SUCCESSOR,
    COUNTER_ROUND_WITHOUT_LEASE,
    COUNTER_RIVAL_ROUND,
    COUNTER_DISCARDED_BRANCH,
    COUNTER_COUNT
};
extern uint64_t counters[COUNTER_COUNT];

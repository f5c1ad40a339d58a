/* One node's state for an accumulator: its local members, their gradients and the results.
 *
 * A participant does no I/O. Its owner passes events in, then calls participant_advance, and calls
 * that again at `due_ns`. */
#pragma once

#include "daemon/elastic/participant/contributor.h"

/* What the owner does for the participant. None of these may call back into the participant. */
struct participant_port {
    void (*tell)(struct participant *participant, const struct message *message, size_t bytes);
    void (*ring)(struct contributor *contributor);
    void (*revoke)(const struct contributor *contributor);  /* see DOORBELL_REVOCATION */
    void (*evicted)(const struct contributor *contributor); /* for the log */
    /* Starts the work in the background. The owner calls work_finish when it is done. */
    void (*start)(struct work *work);
    /* Frees the buffer's pages. Returns false if that kind of memory cannot be freed while members
     * may map it. */
    bool (*empty)(struct participant *participant, struct round_buffer *buffer);
    void (*destroy)(struct participant *participant, struct round_buffer *buffer);
    /* Closes the transport and ends its work. Unless `topology` is 0, opens a new transport and
     * passes its address to participant_open_transport. */
    void (*form)(struct participant *participant, uint64_t topology, uint32_t number);
    void (*connect)(struct participant *participant, uint32_t number, const void *address,
                    size_t bytes);
};

/* A committed round that some member has yet to read. */
struct result {
    struct list link;
    struct receipt *receipt;
    struct replica_set *replicas; /* NULL if the round is void */
};

/* This node's part in the round coordinator's attempt to compute the next result. */
struct attempt {
    enum {
        PHASE_NONE,
        PHASE_GATHERING,
        PHASE_SUMMING,
        PHASE_SUMMED,
        PHASE_ORDERED,
        PHASE_EXCHANGING,
        PHASE_HELD,
        PHASE_BROKEN,
    } phase;
    uint64_t ballot, stamp;
    bool is_alone;      /* no other node takes part, so the sum is written to the result */
    bool follows_order; /* an earlier attempt at this round got as far as the exchange */
    bool screens_each;  /* the sum was not finite, so each gradient is checked */
    uint32_t site;
    struct replica_set *result;
    struct exchange_nodes nodes;
    struct receipt *receipt; /* once the exchange has been ordered */
};

/* A model's state in one buffer, and the position at which it was taken. */
struct packed_state {
    struct round_buffer *buffer;
    struct position position;
};

struct participant {
    const struct participant_port *port;
    uint64_t id;
    struct join_key key;
    struct terms terms;
    struct tuning tuning;
    bool may_span_nodes; /* set by the owner */
    uint64_t now_ns, due_ns;
    int failure; /* once set, the participant only reports it to its members */
    struct error_copy reason;

    enum { LINK_DOWN, LINK_CALLING, LINK_UP, LINK_OVER } link; /* to the round coordinator */
    bool is_admitted;
    bool has_been_away; /* the participant may have missed a commit */
    uint64_t abandon_ns;
    struct node_status node_status;       /* the last one sent */
    struct cluster_status cluster_status; /* the last one that had a model epoch */
    struct vacancy vacancy;               /* from the last cluster status of any kind */
    uint64_t topology, broken_topology;
    int transport_failure; /* the latest failure, if its cause was on this node */
    struct error_copy transport_reason;
    uint32_t number;

    struct list contributors; /* in the order in which their gradients are summed */
    uint32_t contributor_count;
    uint64_t last_serial, failed_members;
    struct contributor *candidate;
    struct gpu_id gpus[MAX_SITES];
    uint32_t site_count;

    struct position head;
    uint64_t started_through, closed_through;
    uint64_t offered_samples[ROUND_WINDOW]; /* the sums of the members' */
    uint32_t expired; /* a bit for each round in the window that its deadline closed */
    uint64_t starts, closings;
    struct attempt attempt;
    struct replica_set sum;
    struct round_buffer *scratch;
    struct list results, replica_sets, spare_replica_sets;
    bool may_trim; /* a reader has gone, so spare results may be freed */

    struct packed_state snapshot;
    /* There was no memory for a snapshot, and the round coordinator has yet to pass that on. */
    bool has_reported_shortage;
    struct {
        struct packed_state packed_state;
        uint64_t serial;
        uint32_t from;
        uint64_t model_epoch;
        bool has_begun;
    } arrival;
    uint64_t last_arrival;

    uint64_t last_buffer;
    uint64_t frees, emptied_gpu_buffers; /* running counts */
    uint32_t work_count;
};

#define FOR_EACH_CONTRIBUTOR(name, participant) \
    LIST_FOR_EACH_OF (struct contributor, name, &(participant)->contributors)

/* `id` is random. */
void participant_init(struct participant *participant, const struct participant_port *port,
                      uint64_t id, const struct join_key *key, const struct terms *terms);
/* No work may be under way. */
void participant_deinit(struct participant *participant);

/* Says whether the round coordinator can be reached. Each call with `is_up` set makes the
 * participant introduce itself again. */
void participant_link(struct participant *participant, bool is_up);
void participant_receive(struct participant *participant, struct message *message, size_t bytes);
void participant_open_transport(struct participant *participant, uint64_t topology,
                                const void *address, size_t bytes);
/* This thread's last error says why. */
void participant_lose_transport(struct participant *participant, uint64_t topology, int status);
/* Fails every member with this thread's last error. Does nothing for a status of 0. */
void participant_fail(struct participant *participant, int status);
void participant_advance(struct participant *participant, uint64_t now_ns);

/* Whether the participant takes new members. */
static inline bool participant_is_open(const struct participant *participant) {
    return participant->link != LINK_OVER && !participant->failure;
}

/* Whether it is time for participant_deinit. */
bool participant_is_over(const struct participant *participant);

/* The rest is for the participant's own files. */

/* Returns zeroed memory, or NULL if the participant has failed or now fails for lack of memory. */
void *participant_allocate(struct participant *participant, size_t bytes);
/* A timer of the eviction time, which starts if *end_ns is 0. Returns whether it has expired. If
 * not, `due_ns` is set so that the participant advances when it does. */
bool participant_has_timed_out(struct participant *participant, uint64_t *end_ns);
void participant_send(struct participant *participant, struct message *message, size_t bytes);

/* Whether the last cluster status still holds. */
static inline bool participant_is_current(const struct participant *participant) {
    return participant->link == LINK_UP && !participant->has_been_away;
}

/* Whether a round may take several gradients of one member: while the batch is short, or if one
 * comes late. */
static inline bool participant_takes_several(const struct participant *participant) {
    return participant->tuning.batch_size > 1 || participant->terms.staleness;
}

/* How many results are kept for a member that does not read them. */
static inline uint64_t participant_backlog(const struct participant *participant) {
    return MAX(participant->terms.backlog, participant->tuning.parallel + 1);
}

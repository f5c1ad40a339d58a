/* The participant's record of one local member. The record outlives the member's process until the
 * rounds that hold its gradients have ended. */
#pragma once

#include "daemon/elastic/participant/round_buffer.h"

enum { MAX_CONTRIBUTORS = 128 };

/* A buffer into which the member writes one gradient. */
struct slot {
    struct round_buffer *buffer;
    enum {
        SLOT_DIRTY,
        SLOT_CLEANING,
        SLOT_FREE,
        SLOT_EMPTIED, /* by an eviction; the member may still write to the slot */
        SLOT_SUBMITTED,
        SLOT_SCREENING,
        SLOT_FOLDING,
    } state;
    bool is_screened;
    uint64_t round, batch_size, serial;
};

/* A member's part in one round. If the member submits several gradients, they are folded (added in
 * order) into `sum`. */
struct contribution {
    gradbus_share share;      /* without the name and id */
    uint64_t offered_samples; /* including those of rejected gradients */
    bool was_member;          /* when the round closed */
    struct round_buffer *sum;
};

/* How a member's model relates to the common one. */
enum ancestry {
    ANCESTRY_FOLLOWS,       /* the member has the common model, or may be given it */
    ANCESTRY_OUTRANKS,      /* the member's model is about to become the common one */
    ANCESTRY_CONFLICTS,     /* the member's model must not be overwritten */
    ANCESTRY_AWAITS_BETTER, /* the member knows of a better model, which may return */
    ANCESTRY_KNOWS_OF_LOSS, /* the better model did not return in time */
};

struct contributor {
    struct participant *participant;
    struct list link;
    void *owner; /* set by the port; NULL once the connection has ended */
    struct identity identity;
    uint32_t site;
    int32_t numa_node;
    bool wants_zeros;
    bool is_reserved; /* see reserve.h */
    uint64_t serial;  /* in the order of joining */
    int failure;
    struct error_copy reason;

    enum stage stage;
    struct position position;
    struct last_membership last_membership;
    struct last_seen_model last_seen;
    enum ancestry ancestry;
    uint64_t better_model_wait_end_ns, lost_versions;
    uint64_t cursor;        /* results after this round are kept for the member */
    uint64_t last_answered; /* the last round that the member submitted to or skipped */
    /* If the member has failed to catch up before, the others wait for it at this round. */
    uint64_t ceiling;
    /* Starts again whenever the member gets in step. */
    enum { CEILING_NONE, CEILING_SET, CEILING_SPENT } ceiling_state;
    /* When the others stop waiting; 0 until they begin. */
    uint64_t ceiling_end_ns;
    uint64_t snapshot_deadline_ns; /* 0 while the member is not asked for its state */
    bool withholds_state;          /* so another member becomes the leader */
    uint64_t evict_at_ns;          /* 0 while nobody waits for the member */
    bool is_overdue;               /* for eviction */

    /* The result that the member was last shown, and may still be reading. */
    struct {
        struct position position; /* its stamp is 0 if there is no such result */
        struct replica_set *replicas;
    } pin;
    bool may_lose_pin; /* at any time, because the member was still catching up */
    struct round_buffer *state, *snapshot;
    struct position state_position;

    struct slot slots[MAX_SLOTS];
    uint32_t slot_count;
    uint64_t submissions;
    struct contribution contributions[ROUND_WINDOW];
    struct round_buffer *spare_sums[ROUND_WINDOW];
    struct fates fates;

    struct member_request last_request;
    uint64_t deferred_member_requests;
    struct view shown;
    bool is_notified;
};

int contributor_new(struct participant *participant, const struct enrolment *enrolment, void *owner,
                    struct contributor **contributor);
/* Call this when the member's connection has ended. */
void contributor_detach(struct contributor *contributor);
void contributor_free(struct contributor *contributor);

/* Returns the request's outcome, or GRADBUS_EPROTOCOL if the library never makes such a request. */
int contributor_handle_request(struct contributor *contributor,
                               const struct member_request *request);

/* What participant_advance would have to do after a request: nothing; what can wait until it is
 * called for other members' requests too, though the answer must wait with it; or anything. */
enum request_effect { EFFECT_NONE, EFFECT_ROUTINE, EFFECT_ANY };
enum request_effect contributor_foresee_request(const struct contributor *contributor,
                                                const struct member_request *request);

/* Returns 0, or the failure that ended the membership, and sets this thread's last error. */
int contributor_failure(const struct contributor *contributor);

/* The rest is for the participant's own files. */

void contributor_fail(struct contributor *contributor, int status);
/* The member gets no more results, but keeps the one that it may be reading. */
void contributor_leave_behind(struct contributor *contributor);
void contributors_advance(struct participant *participant);

static inline bool contributor_reads_results(const struct contributor *contributor) {
    return contributor->stage == STAGE_CATCHING_UP || contributor->stage == STAGE_IN_STEP;
}

static inline bool contributor_holds_model(const struct contributor *contributor) {
    return contributor->stage == STAGE_OFFERED || contributor_reads_results(contributor);
}

/* Whether the member needs a copy of the leader's state. */
static inline bool contributor_wants_model(const struct contributor *contributor) {
    return contributor->stage == STAGE_SEEKING && contributor->is_reserved &&
           contributor->ancestry == ANCESTRY_FOLLOWS;
}

/* Whether new results are kept until the member has read them. */
static inline bool contributor_gets_results(const struct contributor *contributor) {
    return contributor->stage <= STAGE_IN_STEP;
}

static inline bool contribution_has_gradients(const struct contribution *contribution) {
    return contribution->share.gradients || contribution->share.rejected;
}

static inline bool contribution_has_answered(const struct contribution *contribution) {
    return contribution_has_gradients(contribution) || contribution->share.skips;
}

/* Whether the round's receipt lists the member. */
static inline bool contribution_is_listed(const struct contribution *contribution) {
    return contribution->was_member || contribution_has_answered(contribution) ||
           contribution->share.late;
}

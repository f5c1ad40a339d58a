/* What a member of an accumulator and its daemon tell each other.
 *
 * The member makes requests, and each answer is its whole view. The daemon rings the member's
 * doorbell when the view has changed. Daemons pass these structs among themselves too.
 */
#pragma once

#include <gradbus.h>
#include <stdbool.h>

#include "base/gpu.h"
#include "proto/name.h"

enum {
    MAX_PARALLEL = 16,
    MAX_SLOTS = MAX_PARALLEL + 2,
    MAX_BACKLOG = 1024,
    MAX_MEMBERS = 1024,
    KEPT_BRANCHES = 8,
    NO_SLOT = -1,
};

/* What the daemon writes to the doorbell. It sends the second before it takes back memory that the
 * member may be reading, so a member that outlives the daemon knows whether what it read was whole.
 */
enum { DOORBELL_RING, DOORBELL_REVOCATION };

#define MAX_BATCH_SIZE UINT32_MAX
#define MAX_VERSION (UINT64_C(1) << 62) /* that a member may claim */

/* The model that a member brought, and that later versions were trained from. */
struct origin {
    uint64_t began_ns; /* on the wall clock, when it became the common one; 0 until then */
    uint64_t version;
    /* Earlier models below this version were replaced knowingly. 0 if the member brought no
     * checkpoint, and so began from nothing. */
    uint64_t replaces_below;
};

/* A sequence of results in which no round has two. So of two models on one branch, the later
 * contains the earlier. */
struct branch {
    uint64_t stamp;        /* of its first result; 0 for no branch */
    uint64_t base_version; /* to which that result was applied */
};

/* A model. Those with the same stamp have the same bits, and 0 stands for none. */
struct position {
    uint64_t round, version, stamp;
    struct origin origin;
    struct branch branches[KEPT_BRANCHES]; /* that led to it from the origin, the latest first */
};

/* A model that a member brings. Version 0 is no checkpoint, unless it is meant as one. */
static inline struct position position_brought(uint64_t version, uint64_t stamp,
                                               bool is_on_purpose) {
    return (struct position){
        version, version, stamp, {0, version, version || is_on_purpose ? version + 1 : 0}};
}

static inline bool positions_match(struct position a, struct position b) {
    return a.stamp == b.stamp && a.round == b.round && a.version == b.version;
}

/* The settings on which members must agree, with the defaults filled in. */
struct terms {
    uint64_t count, layout, batch_size, deadline_ns, eviction_ns;
    double quorum;
    uint32_t dtype, divide_by, min_contributions, staleness, parallel, backlog, first_members;
    uint16_t screens, is_on_gpu;
};

/* The settings that may change. Of each, the one that has been changed more often wins. */
struct tuning {
    uint64_t batch_size, parallel;
    uint64_t batch_size_changes, parallel_changes;
};

struct identity {
    uint64_t id;
    char name[GRADBUS_MEMBER_NAME_BYTES];
};

/* How many members there were under one incarnation of the round coordinator. Its successor waits
 * for as many. */
struct last_membership {
    uint64_t incarnation, members;
};

/* The common model as a member last knew it, which tells a new round coordinator what there was. */
struct last_seen_model {
    uint64_t incarnation, model_epoch;
    struct position position;
};

struct fates {
    uint64_t counted, late, rejected, voided, lost;
};

struct enrolment {
    char name[NAME_BYTES];
    struct terms terms;
    struct identity identity;
    struct position position;
    struct tuning tuning;
    struct last_membership last_membership;
    struct last_seen_model last_seen;
    struct gpu_id gpu;
    int32_t numa_node;
    uint32_t wants_zeros;
};

enum verb {
    VERB_LOOK,
    VERB_SUBMIT, /* the member's slot, with a batch size */
    VERB_SKIP,
    VERB_RELEASE,           /* the result with that stamp */
    VERB_ALLOCATE_SNAPSHOT, /* the view is to have a snapshot of so many bytes */
    VERB_GIVE,              /* the snapshot has been filled */
    VERB_LOADED,            /* from the buffer with that id */
    VERB_RESTORE,           /* the member has a model of that version, with a new stamp */
    VERB_BATCH_SIZE,
    VERB_PARALLEL,
    VERB_MAP, /* the buffer with that id */
};

/* The call that such a request stands for, or NULL if the library makes it on its own account. */
static inline const char *verb_call_name(uint32_t verb) {
    static const char *const names[VERB_MAP] = {
        [VERB_SUBMIT] = "submit",
        [VERB_SKIP] = "skip",
        [VERB_RELEASE] = "release",
        [VERB_GIVE] = "give_state",
        [VERB_LOADED] = "take_state",
        [VERB_RESTORE] = "set_version",
        [VERB_BATCH_SIZE] = "set_batch_size",
        [VERB_PARALLEL] = "set_parallel",
    };
    return verb < VERB_MAP ? names[verb] : NULL;
}

struct member_request {
    uint32_t verb;
    int32_t slot;        /* that the member is writing to */
    uint32_t busy_slots; /* the set that it or its stream may yet write to or submit */
    uint64_t value, stamp;
    uint8_t is_reading;    /* a result or a state */
    uint8_t is_deferred;   /* a stream sends it, and it gets no reply */
    uint8_t is_on_purpose; /* a restored version 0 is to replace a model that was lost */
    uint8_t awaits_slot, watches_rounds;
};

enum stage {
    STAGE_SEEKING,     /* it needs the common model */
    STAGE_OFFERED,     /* the model is there for it to load */
    STAGE_CATCHING_UP, /* it is reading the results since that model */
    STAGE_IN_STEP,
    STAGE_ADRIFT,  /* it has fallen behind, and seeks the model once it is heard from */
    STAGE_EVICTED, /* the same, and it has no memory */
    STAGE_GONE,
};

/* Why a member that seeks the common model cannot have it. */
enum obstacle {
    OBSTACLE_NONE,
    OBSTACLE_MODEL_LOST, /* nobody holds it, and the member has no checkpoint */
    OBSTACLE_CONFLICT,   /* the member's own was trained apart from it */
};

/* Buffers of memory go by their ids, from 1. */
struct view {
    uint32_t stage, events;
    uint32_t members, free_slots;
    bool is_reserved, is_paused, is_leader, awaits_recovery, awaits_first_members;
    uint32_t obstacle;
    uint64_t obstacle_version;
    uint64_t lost_versions;       /* so far */
    uint64_t first_version;       /* from which training last went on */
    uint64_t emptied_gpu_buffers; /* so far, which the member is to unmap */
    struct position position;
    uint64_t newest_version;
    uint64_t starts, closings, deferred_member_requests; /* so far */
    struct tuning tuning;
    struct last_membership last_membership;
    struct last_seen_model last_seen;
    struct fates fates;
    char leader[GRADBUS_MEMBER_NAME_BYTES];
    char holder[GRADBUS_MEMBER_NAME_BYTES]; /* of the newest model, while there is no leader */
    uint64_t slots[MAX_SLOTS], result, snapshot, state;
    struct position state_position;
};

struct receipt {
    struct position position;
    uint64_t gradients, skips, samples, rejected;
    uint32_t members, outcome, share_count, unused;
    gradbus_share shares[];
};

static inline size_t receipt_bytes(size_t share_count) {
    return sizeof(struct receipt) + share_count * sizeof(gradbus_share);
}

/* Which of two models is to be the common one, and what is lost with the other.
 *
 * As a rule the higher version wins. But a member that starts while the job's model is out of
 * reach, as after a daemon's restart, begins a second model. If that catches up with the first the
 * two are in conflict: version numbers then say nothing, and neither may overwrite the other.
 *
 * One model can also be trained on in two places, as on both sides of a partition. The higher
 * version wins then too, and the branches tell how many of the other's versions it lacks.
 */
#pragma once

#include "base/macros.h"
#include "proto/accumulator.h"

/* Whether it has been the common model. Until then it is only what a member has brought. */
static inline bool position_was_common(struct position model) {
    return model.origin.began_ns != 0;
}

/* Whether it goes back to a checkpoint, and not to a member that brought no model. */
static inline bool position_is_from_checkpoint(struct position model) {
    return model.origin.replaces_below != 0;
}

/* Nothing is lost with such a model. */
static inline bool position_is_untrained(struct position model) {
    return !model.stamp || (!model.version && !position_is_from_checkpoint(model));
}

static inline bool position_began_later(struct position a, struct position b) {
    return a.origin.began_ns > b.origin.began_ns;
}

static inline bool positions_conflict(struct position a, struct position b) {
    struct position later = position_began_later(a, b) ? a : b;
    struct position earlier = position_began_later(a, b) ? b : a;
    return position_was_common(earlier) && position_began_later(later, earlier) &&
           !position_is_untrained(earlier) && later.version >= earlier.version &&
           later.origin.replaces_below <= earlier.version;
}

/* In a conflict the earlier model wins: it was the common one when the other began. */
static inline bool position_outranks(struct position a, struct position b) {
    if (!a.stamp || !b.stamp)
        return a.stamp != 0;
    return positions_conflict(a, b) ? position_began_later(b, a) : a.version > b.version;
}

/* For choosing among several. Void rounds break a tie. */
static inline bool position_is_better(struct position a, struct position b) {
    return position_outranks(a, b) || (a.stamp && !position_outranks(b, a) && a.round > b.round);
}

static inline struct position better_of(struct position a, struct position b) {
    return position_is_better(b, a) ? b : a;
}

/* Whether training may go on from `model` once nobody holds `lost`: it is a checkpoint, or an
 * earlier version. */
static inline bool position_may_stand_in(struct position model, struct position lost) {
    return model.stamp && (!lost.version || position_is_from_checkpoint(model) ||
                           (model.version && model.origin.began_ns == lost.origin.began_ns));
}

/* The model's last version on the branch with that index. */
static inline uint64_t position_branch_end(const struct position *model, size_t index) {
    return index ? model->branches[index - 1].base_version : model->version;
}

/* The last version that two models of one origin are known to share. If they have parted more
 * branches ago than are kept, that is only the origin's, so that no loss goes untold. */
static inline uint64_t positions_shared_version(struct position a, struct position b) {
    for (size_t in_a = 0; in_a < KEPT_BRANCHES && a.branches[in_a].stamp; in_a++)
        for (size_t in_b = 0; in_b < KEPT_BRANCHES; in_b++)
            if (a.branches[in_a].stamp == b.branches[in_b].stamp)
                return MIN(position_branch_end(&a, in_a), position_branch_end(&b, in_b));
    /* They differ if one is a checkpoint that stands in for the other. */
    return MAX(a.origin.version, b.origin.version);
}

/* How many versions of `old` are lost if training goes on from `next`. */
static inline uint64_t position_versions_lost(struct position old, struct position next) {
    uint64_t shared = old.origin.began_ns == next.origin.began_ns
                          ? positions_shared_version(old, next)
                          : (position_began_later(old, next) ? old : next).origin.version;
    uint64_t kept = MIN(shared, next.version);
    return old.stamp ? old.version - MIN(kept, old.version) : 0;
}

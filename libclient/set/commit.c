/* Makes a set usable: compares every rank's declarations with rank 0's, and agrees on channels.
 *
 * A rank that fails goes on to the end of the exchange, so that all return the same error.
 */
#include <inttypes.h>

#include "libclient/gpu/gpu.h"
#include "libclient/set/layout.h"
#include "libclient/set/step.h"

/* So that a commit and another call at the same place are a mismatch. */
#define COMMIT_TAG UINT64_C(0x7365742d31)

struct summary {
    uint64_t count, bucket_bytes;
    double scale;
    uint32_t strategy, channels, is_on_gpu, unused;
};

/* Each field is the least of all ranks'. */
struct agreement {
    uint32_t failed_rank;
    uint32_t is_free[MAX_CHANNELS];
};

struct rank_error {
    int32_t status;
    char text[ERROR_TEXT_BYTES];
};

static int share(const gradbus_set *set, void *data, size_t bytes, uint32_t root,
                 const gradbus_call *call) {
    return collective_call(set->group,
                           &(struct arguments){KIND_BROADCAST, data, data, bytes, GRADBUS_U8,
                                               .root = (int)root, .tag = COMMIT_TAG},
                           call);
}

static struct summary summary_of(const gradbus_set *set) {
    const gradbus_set_options *options = &set->options;
    return (struct summary){set->catalogue.count,        options->bucket_bytes, options->scale,
                            (uint32_t)options->strategy, options->channels,     set_is_on_gpu(set)};
}

static void describe_options(const struct summary *summary, struct text *text) {
    text_append(text, "%s memory, the strategy %s, a scale of ",
                summary->is_on_gpu ? "GPU" : "host", summary->strategy ? "reduce" : "allreduce");
    if (summary->scale != 0)
        text_append(text, "%.17g", summary->scale);
    else
        text_append(text, "1/ranks");
    text_append(text, ", buckets of %" PRIu64 " bytes and %u channels", summary->bucket_bytes,
                summary->channels);
}

static int compare_options(const gradbus_set *set, const struct summary *first) {
    struct summary own = summary_of(set);
    struct text texts[2] = {0};
    describe_options(first, &texts[0]);
    describe_options(&own, &texts[1]);
    if (strcmp(texts[0].chars, texts[1].chars) == 0)
        return 0;
    return ERROR(GRADBUS_EMISMATCH, "the set has %s on rank 0, but %s on rank %u", texts[0].chars,
                 texts[1].chars, set->group->rank);
}

static int compare_tensor(const gradbus_set *set, const struct declaration *first) {
    static const char *const roles[ROLE_COUNT] = {"a parameter", "a gradient", "state", "local"};
    uint32_t rank = set->group->rank;
    const struct tensor *own = catalogue_look_up(&set->catalogue, first->name);
    if (own && declaration_has_form_of(&own->declared, first))
        return own->declared.role == first->role
                   ? 0
                   : ERROR(GRADBUS_EMISMATCH, "\"%s\" is %s on rank 0, but %s on rank %u",
                           first->name, roles[first->role], roles[own->declared.role], rank);
    return ERROR(GRADBUS_EMISMATCH, "\"%s\" is %s on rank 0, but %s on rank %u", first->name,
                 declaration_form(first).chars,
                 own ? declaration_form(&own->declared).chars : "not declared", rank);
}

static bool is_among(const char *name, const struct declaration *declarations, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (strcmp(declarations[index].name, name) == 0)
            return true;
    return false;
}

static int compare_tensors(const gradbus_set *set, const struct declaration *first, size_t count) {
    uint32_t rank = set->group->rank;
    for (size_t index = 0; index < count; index++) {
        int status = compare_tensor(set, &first[index]);
        if (status < 0)
            return status;
    }
    for (size_t index = 0; index < set->catalogue.count; index++) {
        const struct declaration *own = &set->catalogue.tensors[index]->declared;
        if (index < count && strcmp(own->name, first[index].name) == 0)
            continue;
        if (is_among(own->name, first, count))
            return ERROR(GRADBUS_EMISMATCH,
                         "declaration %zu is \"%s\" on rank 0, but \"%s\" on rank %u; declare them "
                         "in the same order",
                         index + 1, first[index].name, own->name, rank);
        return ERROR(GRADBUS_EMISMATCH, "\"%s\" is not declared on rank 0, but %s on rank %u",
                     own->name, declaration_form(own).chars, rank);
    }
    return 0;
}

/* *verdict is this rank's own, with its reason in the last error. */
static int compare(const gradbus_set *set, const gradbus_call *call, int *verdict) {
    struct summary summary = summary_of(set);
    int status = share(set, &summary, sizeof summary, 0, call);
    if (status < 0)
        return status;
    struct declaration *first = calloc(summary.count + 1, sizeof *first);
    if (!first)
        return set_fail(set, ERROR_NO_MEMORY());
    for (size_t index = 0; set->group->rank == 0 && index < summary.count; index++)
        first[index] = set->catalogue.tensors[index]->declared;
    status = share(set, first, summary.count * sizeof *first, 0, call);
    if (status == 0)
        *verdict = compare_options(set, &summary);
    if (status == 0 && *verdict == 0)
        *verdict = compare_tensors(set, first, summary.count);
    free(first);
    return status;
}

/* Whether the caller has never used it, and no other set has it now. */
static bool is_free(const gradbus_group *group, uint32_t index) {
    bool is_lent = atomic_load_explicit(&group->lent_channels, memory_order_relaxed) >> index & 1;
    bool is_claimed =
        atomic_load_explicit(&group->claimed_channels, memory_order_relaxed) >> index & 1;
    return !is_claimed && (is_lent || !group_open_channel(group, index));
}

static int agree(const gradbus_set *set, int verdict, const gradbus_call *call,
                 struct agreement *agreement) {
    gradbus_group *group = set->group;
    struct rank_error rank_error = {verdict};
    text_copy(rank_error.text, verdict < 0 ? error_text() : "", sizeof rank_error.text);
    agreement->failed_rank = verdict < 0 ? group->rank : UINT32_MAX;
    for (uint32_t index = 0; index < MAX_CHANNELS; index++)
        agreement->is_free[index] = is_free(group, index);
    int status =
        gradbus_allreduce(group, agreement, agreement, sizeof *agreement / sizeof(uint32_t),
                          GRADBUS_U32, GRADBUS_MIN, call);
    if (status < 0 || agreement->failed_rank == UINT32_MAX)
        return status;
    status = share(set, &rank_error, sizeof rank_error, agreement->failed_rank, call);
    if (status < 0)
        return status;
    return rank_error.status == GRADBUS_EMISMATCH
               ? ERROR(rank_error.status, "%s", rank_error.text)
               : ERROR(rank_error.status, "rank %u: %s", agreement->failed_rank, rank_error.text);
}

/* From the top, since callers count from the bottom. The first is for the polls, if there are any.
 */
static int claim_channels(gradbus_set *set, const struct agreement *agreement, uint32_t *chosen,
                          uint32_t *count) {
    gradbus_group *group = set->group;
    uint32_t polls = set->remaining_count > 1;
    uint32_t mask = 0;
    for (uint32_t index = MAX_CHANNELS;
         index-- && *count < polls + MIN(set->options.channels, set->bucket_count);) {
        if (agreement->is_free[index]) {
            chosen[(*count)++] = index;
            mask |= 1U << index;
        }
    }
    if (*count <= polls)
        return ERROR(GRADBUS_ELIMIT,
                     "the set needs %u channels that are not in use, and the group has %u; free "
                     "another set, or use another group",
                     polls + 1, *count);
    uint32_t taken = atomic_fetch_or_explicit(&group->claimed_channels, mask, memory_order_relaxed);
    set->channels = mask & ~taken;
    if (taken & mask)
        return set_fail(set, ERROR(GRADBUS_EINVAL, "two sets were committed at the same time"));
    atomic_fetch_or_explicit(&group->lent_channels, mask, memory_order_relaxed);
    return 0;
}

/* A channel's first use of a GPU may wait for the GPU, which it must not do during a step. */
static int open_channels(gradbus_set *set, const struct agreement *agreement, uint64_t timeout_ns) {
    uint32_t chosen[MOST_SET_CHANNELS + 1];
    struct channel *channels[MOST_SET_CHANNELS + 1];
    uint32_t count = 0;
    int status = claim_channels(set, agreement, chosen, &count);
    for (uint32_t index = 0; index < count && status == 0; index++)
        status = group_channel(set->group, chosen[index], timeout_ns, &channels[index]);
    uint32_t polls = set->remaining_count > 1;
    if (status != 0 || count <= polls)
        return status;
    set->control = polls ? channels[0] : NULL;
    /* Buckets with gradients are assigned to channels separately, so that they are spread
     * evenly. */
    uint32_t assigned[2] = {0};
    for (struct bucket *bucket = set->buckets; bucket < set->buckets + set->bucket_count;
         bucket++) {
        bucket->channel =
            channels[polls + assigned[bucket->parts[GRADIENT] != NULL]++ % (count - polls)];
        status = bucket->marker ? gpu_stream_marker_precede(bucket->marker, bucket->channel) : 0;
        if (status < 0)
            return set_fail(set, status);
    }
    return 0;
}

static int commit(gradbus_set *set, const gradbus_call *call) {
    if (set->is_committed)
        return ERROR(GRADBUS_EINVAL, "the set has been committed already");
    int verdict = 0;
    struct agreement agreement;
    int status = compare(set, call, &verdict);
    if (status == 0 && verdict == 0)
        verdict = layout_build(set);
    if (status == 0)
        status = agree(set, verdict, call, &agreement);
    if (status == 0) {
        step_begin_next(set);
        status = open_channels(set, &agreement, group_timeout_ns(set->group, call));
    }
    set->is_committed = status == 0;
    if (status < 0)
        set_release_buckets(set);
    return status;
}

int gradbus_set_commit(gradbus_set *set, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = set_begin(set, given, &call);
    call.flags = 0;
    return status < 0 ? status : set_end(set, "set_commit", commit(set, &call));
}

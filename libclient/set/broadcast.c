/* Spreads a set's values: from one root at the start, or from each owner after an update. */
#include "libclient/gpu/gpu.h"
#include "libclient/set/launch.h"

static int check(const gradbus_set *set, int root, const gradbus_call *call) {
    int status = set_check_open(set, call);
    if (status < 0)
        return status;
    if (root != GRADBUS_OWNERS && (uint32_t)root >= set->group->size)
        return ERROR(GRADBUS_EINVAL, "root %d is out of range for a group of %u", root,
                     set->group->size);
    if (set->is_stepping)
        return ERROR(GRADBUS_EINVAL, "a step is under way; call gradbus_set_finish first");
    return 0;
}

static bool takes_part(const gradbus_set *set, const struct bucket *bucket, int root) {
    if (root != GRADBUS_OWNERS)
        return bucket_role(bucket) == GRADBUS_ROLE_PARAMETER ||
               bucket_role(bucket) == GRADBUS_ROLE_STATE;
    return set->options.strategy == GRADBUS_STRATEGY_REDUCE &&
           bucket_role(bucket) == GRADBUS_ROLE_PARAMETER;
}

static int broadcast(gradbus_set *set, int root, const gradbus_call *call) {
    int status = check(set, root, call);
    if (status < 0)
        return status;
    for (struct bucket *bucket = set->buckets;
         bucket < set->buckets + set->bucket_count && status == 0; bucket++) {
        if (!takes_part(set, bucket, root))
            continue;
        status = bucket->marker ? gpu_stream_marker_add(bucket->marker, call->stream, true) : 0;
        if (status == 0)
            status = launch_broadcast(
                set, bucket, root == GRADBUS_OWNERS ? bucket->first->owner : (uint32_t)root,
                call->timeout_ms);
    }
    return launch_conclude(set, status, call);
}

int gradbus_set_broadcast(gradbus_set *set, int root, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = set_begin(set, given, &call);
    return status < 0 ? status : set_end(set, "set_broadcast", broadcast(set, root, &call));
}

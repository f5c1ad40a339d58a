#include "libclient/set/step.h"

#include "libclient/core/hazards.h"
#include "libclient/gpu/gpu.h"
#include "libclient/set/launch.h"
#include "libclient/set/poll.h"

void step_begin_next(gradbus_set *set) {
    set->step++;
    set->is_stepping = false;
    set->stream = NULL;
    set->marked_count = set->remaining_count = set->filled_count = 0;
    for (uint32_t index = 0; index < set->bucket_count; index++) {
        struct bucket *bucket = &set->buckets[index];
        if (bucket->parts[GRADIENT]) {
            bucket->unmarked = bucket->tensor_count;
            set->remaining[set->remaining_count++] = index;
        }
    }
}

static int find_gradient(const gradbus_set *set, const char *name, struct tensor **tensor) {
    int status = catalogue_find(&set->catalogue, name, tensor);
    if (status == 0 && !(*tensor)->parts[GRADIENT])
        return ERROR(GRADBUS_EINVAL, "\"%s\" has no gradient", name);
    return status;
}

/* Zeroing is a write like any other. The set's own channels are in order with it already. */
static int await_other_users(gradbus_set *set, const struct tensor *tensor,
                             const gradbus_call *call) {
    if (!hazards_are_possible(set->group, ~set->channels))
        return 0;
    struct footprint footprint = {.written = {(uintptr_t)tensor->parts[GRADIENT], tensor->bytes}};
    pthread_mutex_unlock(&set->lock);
    int status =
        hazards_await(set->group, ~set->channels, &footprint, group_timeout_ns(set->group, call));
    pthread_mutex_lock(&set->lock);
    return status < 0 ? status : set_check_working(set);
}

static int zero(const struct tensor *tensor, void *stream) {
    if (tensor->bucket->marker)
        return gpu_stream_marker_zero(tensor->bucket->marker, tensor->parts[GRADIENT],
                                      tensor->bytes, stream);
    memset(tensor->parts[GRADIENT], 0, tensor->bytes);
    return 0;
}

static int put(gradbus_set *set, struct mark *mark, bool is_unused, bool is_leaving, void *stream) {
    struct bucket *bucket = mark->bucket;
    int status = is_unused ? zero(mark->tensor, stream) : 0;
    if (status == 0 && bucket->marker)
        status = gpu_stream_marker_add(bucket->marker, stream, bucket->unmarked == 1);
    if (status < 0)
        return status;
    mark->step = set->step;
    set->is_stepping = true;
    set->marked_count++;
    set->stream = stream;
    return --bucket->unmarked ? 0 : poll_note_filled(set, is_leaving);
}

/* Steps tend to repeat their order, and a comparison costs far less than a look-up. */
static int find_mark(const gradbus_set *set, const char *name, struct mark **mark) {
    *mark = set->order[set->marked_count];
    if (*mark && name && strcmp((*mark)->name, name) == 0)
        return 0;
    struct tensor *tensor;
    int status = find_gradient(set, name, &tensor);
    if (status == 0)
        *mark = set->order[set->marked_count] = tensor->mark;
    return status;
}

static int mark_by_name(gradbus_set *set, const char *name, bool is_unused,
                        const gradbus_call *given) {
    gradbus_call call;
    struct mark *mark;
    int status = set_begin(set, given, &call);
    if (status < 0)
        return status;
    status = set_check_working(set);
    if (status == 0)
        status = find_mark(set, name, &mark);
    if (status == 0 && is_unused)
        status = await_other_users(set, mark->tensor, &call);
    if (status == 0 && mark->step == set->step)
        status = ERROR(
            GRADBUS_EINVAL,
            "\"%s\" has been marked already in this step; gradbus_set_finish ends a step", name);
    if (status == 0)
        status = put(set, mark, is_unused, true, call.stream);
    return set_end(set, is_unused ? "set_skip" : "set_ready", status);
}

FLATTEN int gradbus_set_ready(gradbus_set *set, const char *name, const gradbus_call *call) {
    SITE_SCOPE();
    return mark_by_name(set, name, false, call);
}

int gradbus_set_skip(gradbus_set *set, const char *name, const gradbus_call *call) {
    SITE_SCOPE();
    return mark_by_name(set, name, true, call);
}

int step_check_awaitable(const gradbus_set *set, const struct tensor *tensor) {
    if (!tensor->bucket->unmarked)
        return 0;
    if (!step_has_marked(set, tensor))
        return ERROR(GRADBUS_EINVAL, "\"%s\" has not been marked in this step",
                     tensor->declared.name);
    const struct tensor *other = tensor->bucket->first;
    while (step_has_marked(set, other))
        other = other->next_in_bucket;
    return ERROR(GRADBUS_EINVAL,
                 "\"%s\" shares a bucket with \"%s\", which this rank has not marked; call "
                 "gradbus_set_ready or gradbus_set_skip for that first",
                 tensor->declared.name, other->declared.name);
}

int step_await_launch(gradbus_set *set, const struct tensor *tensor, uint64_t timeout_ns) {
    int status = step_check_awaitable(set, tensor);
    return status == 0 ? poll_await(set, tensor->bucket, timeout_ns) : status;
}

static int wait_for_filled(gradbus_set *set, const gradbus_call *call) {
    int status = 0;
    for (const struct bucket *bucket = set->buckets;
         bucket < set->buckets + set->bucket_count && status == 0; bucket++)
        if (bucket->parts[GRADIENT] && !bucket->unmarked)
            status = poll_await(set, bucket, group_timeout_ns(set->group, call));
    return launch_conclude(set, status, call);
}

static int wait_for_tensor(gradbus_set *set, const char *name, const gradbus_call *call) {
    struct tensor *tensor;
    int status = set_check_open(set, call);
    if (status < 0 || !name)
        return status < 0 ? status : wait_for_filled(set, call);
    status = find_gradient(set, name, &tensor);
    if (status == 0)
        status = step_await_launch(set, tensor, group_timeout_ns(set->group, call));
    return status < 0 ? status : launch_await(set, tensor->bucket, call);
}

int gradbus_set_wait(gradbus_set *set, const char *name, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = set_begin(set, given, &call);
    return status < 0 ? status : set_end(set, "set_wait", wait_for_tensor(set, name, &call));
}

/* A caller that blocks may have left the last update, which reads the gradients, on its stream. */
static int skip_the_rest(gradbus_set *set, const gradbus_call *call) {
    void *stream = call->flags ? call->stream : set->stream;
    /* While the caller waits for other users, the buckets that it has filled must go on. */
    bool may_wait = hazards_are_possible(set->group, ~set->channels);
    int status = 0;
    for (struct bucket *bucket = set->buckets; bucket < set->buckets + set->bucket_count;
         bucket++) {
        for (struct tensor *tensor = bucket->first; status == 0 && bucket->unmarked;
             tensor = tensor->next_in_bucket) {
            if (!step_has_marked(set, tensor))
                status = await_other_users(set, tensor, call);
            if (status == 0 && !step_has_marked(set, tensor))
                status = put(set, tensor->mark, true, may_wait, stream);
        }
    }
    return status;
}

static int finish(gradbus_set *set, const gradbus_call *call) {
    int status = set_check_open(set, call);
    if (status == 0 && set->is_finishing)
        status = ERROR(GRADBUS_EINVAL, "another thread is finishing this step");
    if (status < 0)
        return status;
    set->is_finishing = true;
    status = skip_the_rest(set, call);
    if (status == 0)
        status = poll_await(set, NULL, group_timeout_ns(set->group, call));
    status = launch_conclude(set, status, call);
    if (status == 0)
        step_begin_next(set);
    set->is_finishing = false;
    return status;
}

int gradbus_set_finish(gradbus_set *set, const gradbus_call *given) {
    SITE_SCOPE();
    gradbus_call call;
    int status = set_begin(set, given, &call);
    return status < 0 ? status : set_end(set, "set_finish", finish(set, &call));
}

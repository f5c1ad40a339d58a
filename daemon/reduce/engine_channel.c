#include "daemon/reduce/engine_channel.h"

#include <stdlib.h>

#include "collective/match.h"
#include "shm/doorbell.h"

static void on_corruption(struct loop_call *call) {
    struct engine_channel *own = CONTAINER_OF(call, struct engine_channel, corruption);
    struct group *group = own->channel->group;
    group_fail(group, GRADBUS_EPROTOCOL, own->corruption_text, NULL);
    group_unref(group);
}

static void free_runner(struct channel_runner *runner) {
    struct engine_channel *own = CONTAINER_OF(runner, struct engine_channel, runner);
    for (uint32_t engine = 0; engine < own->cursor_count; engine++)
        operation_deinit(&own->cursors[engine].operation);
    loop_unwatch(own->channel->group->job->core->loop, &own->doorbell);
    list_remove(&own->subscription.link);
    free(own);
}

struct engine_channel *engine_channel_new(struct channel *channel, uint32_t cursor_count) {
    struct engine_channel *own = calloc(1, sizeof *own + cursor_count * sizeof *own->cursors);
    if (!own)
        return NULL;
    own->runner.free = free_runner;
    own->channel = channel;
    own->corruption.run = on_corruption;
    own->cursor_count = cursor_count;
    for (uint32_t engine = 0; engine < cursor_count; engine++)
        own->cursors[engine].channel = channel;
    channel->runner = &own->runner;
    return own;
}

static enum step move_to(struct engine_cursor *cursor, uint64_t sequence) {
    operation_begin(&cursor->operation, sequence);
    cursor->is_bound = false;
    return STEP_MOVED;
}

static bool is_retired_anywhere(const struct operation *operation) {
    for (uint32_t rank = 0; rank < operation->ranks; rank++)
        if (sequence_before(operation->sequence, ring_retired(operation->map, rank)))
            return true;
    return false;
}

static void report_corruption(struct channel *channel, const struct operation *operation) {
    struct engine_channel *own = engine_channel_of(channel);
    if (atomic_flag_test_and_set_explicit(&own->is_corrupt, memory_order_relaxed))
        return;
    struct text text = {0};
    match_name_operation(&channel->map, operation->sequence, operation->descriptors->kind, &text);
    text_append(&text, " is corrupt: %s", error_text());
    text_copy(own->corruption_text, text.chars, sizeof own->corruption_text);
    group_ref(channel->group);
    loop_post(channel->group->job->core->loop, &own->corruption);
}

static enum step begin(struct engine_cursor *cursor) {
    struct channel *channel = cursor->channel;
    struct operation *operation = &cursor->operation;
    if (!doorbell_is_delegated(&channel->map, operation->sequence) || !operation_gather(operation))
        return STEP_IDLE;
    /* Ranks do not wait for an engine. If they have moved on, the copies may be torn. */
    if (sequence_before(operation->sequence, ring_retired(&channel->map, 0)) ||
        !match_agrees(operation->descriptors, operation->ranks) || operation_is_eager(operation) ||
        (operation->descriptors->tag & TAG_GPU))
        return move_to(cursor, operation->sequence + 1);
    if (operation_bind(operation, heap_resolve, &channel->group->job->heap) < 0) {
        /* A rank may free its buffers as soon as it has seen the operation end. */
        if (is_retired_anywhere(operation))
            return move_to(cursor, operation->sequence + 1);
        report_corruption(channel, operation);
        return STEP_IDLE;
    }
    cursor->is_bound = true;
    return plan_is_large(&operation->plan) ? STEP_BEGAN_LARGE : STEP_MOVED;
}

enum step engine_channel_step(struct engine_cursor *cursor) {
    struct operation *operation = &cursor->operation;
    if (group_has_failed(cursor->channel->group) ||
        group_page_has_failed(cursor->channel->map.group_page))
        return STEP_IDLE;
    if (doorbell_is_attended(&cursor->channel->map))
        return STEP_NOT_NEEDED;
    if (cursor->is_bound) {
        if (operation_work(operation))
            return STEP_MOVED;
        if (operation_has_done(operation, operation->plan.rounds)) {
            timing_note(&channel_timing(cursor->channel, operation->sequence)->ended_ticks);
            return move_to(cursor, operation->sequence + 1);
        }
    }
    uint64_t retired = ring_retired(operation->map, 0);
    if (sequence_before(operation->sequence, retired))
        return move_to(cursor, retired);
    return cursor->is_bound ? STEP_IDLE : begin(cursor);
}

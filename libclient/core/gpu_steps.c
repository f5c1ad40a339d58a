#include "libclient/core/gpu_steps.h"

#include "collective/match.h"
#include "libclient/core/replays.h"

/* With nobody to return the mismatch to, a later call would carry on with a wrong result. */
COLD static void fail_for_mismatch(struct channel *channel, const struct collective *collective) {
    struct text text = {0};
    match_name_operation(&channel->map, collective->sequence, collective->descriptor.kind, &text);
    text_append(&text, ": ");
    channel_explain_mismatch(channel, &text);
    group_fail(channel->group, GRADBUS_EMISMATCH, text.chars, NULL);
}

NOINLINE bool follow_gpu(struct channel *channel, const struct collective *collective,
                         bool agrees) {
    const struct group_page *group_page = channel->map.group_page;
    bool has_failed = group_page_gpu_has_failed(group_page);
    bool is_done = agrees && streams_is_committed(&channel->streams, &channel->operation,
                                                  channel->group->size);
    channel->gpu_phase = GPU_AWAITS_WORKER;
    if (!agrees && !has_failed && collective->mode == COLLECTIVE_STREAMED) {
        fail_for_mismatch(channel, collective);
        return false;
    }
    if (agrees && !is_done && !has_failed)
        return false;
    if (collective_has_stream(collective)) {
        channel->gpu_phase = is_done ? GPU_COPIES_OUT : GPU_UNWINDS;
        bool releases = is_done || !channel_must_hold_stream(channel, collective);
        if (releases)
            stream_release(&collective->stream);
        if (releases && !stream_has_passed(&collective->stream))
            return false;
        /* Even a mismatch keeps the later calls behind its stream's earlier work. */
        if (!has_failed && !stream_has_arrived(&collective->stream))
            return false;
    }
    if (is_done)
        return channel_retire(channel, 0, NULL);
    if (!has_failed)
        return channel_retire_mismatch(channel);
    ERROR_KEEP();
    int status = group_page_gpu_failure(group_page);
    return channel_retire(channel, status, error_text());
}

/* Equal calls of different graphs never pass the gate. */
static void check_replays(struct channel *channel) {
    const struct operation *operation = &channel->operation;
    struct text text = {0};
    match_name_operation(&channel->map, operation->sequence, operation->descriptors->kind, &text);
    text_append(&text, ": ");
    if (match_explain_replays(operation->descriptors, channel->map.group_page, &text))
        group_fail(channel->group, GRADBUS_EMISMATCH, text.chars, NULL);
}

/* Nobody passes the gate, so it can be cancelled without failing the group, unless a kernel of
 * NCCL's is queued behind it. */
COLD static bool unwind_gate(struct channel *channel, const struct collective *collective) {
    if (collective->stream.is_deferred)
        return channel_retire_mismatch(channel);
    if (collective->mode == COLLECTIVE_STREAMED ||
        collective->descriptor.engine == GPU_ENGINE_NCCL) {
        fail_for_mismatch(channel, collective);
        return false;
    }
    channel->gpu_phase = GPU_UNWINDS;
    stream_cancel(&collective->stream);
    return stream_has_passed(&collective->stream) && channel_retire_mismatch(channel);
}

static enum verdict find_verdict(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    if (channel->group->spans_nodes)
        return ring_entry_verdict(operation_entry(operation, operation->worker));
    if (!operation_gather(operation))
        return VERDICT_NONE;
    operation->descriptors[operation->worker] = collective->descriptor;
    if (!match_agrees(operation->descriptors, operation->ranks))
        return VERDICT_MISMATCH;
    if (channel->is_for_replays && !channel->gpu_phase)
        check_replays(channel);
    return VERDICT_AGREED;
}

NOINLINE bool follow_gate(struct channel *channel, const struct collective *collective) {
    struct operation *operation = &channel->operation;
    const struct stream_part *part = &collective->stream;
    uint64_t number = sequence_number(operation->sequence);
    bool is_published = channel->unpublished != &collective->link;
    if (channel->is_for_replays)
        replays_check_overlap(channel);
    bool has_failed = group_page_has_failed(channel->map.group_page);
    if (stream_has_passed(part) &&
        atomic_load_explicit(&part->slot->passed, memory_order_acquire) == number) {
        /* For a replay, this frees the slot. */
        if (is_published || has_failed)
            stream_cancel(part);
        channel->gpu_phase = is_published ? GPU_IN_GATE : GPU_NOT_INVOLVED;
        if (!is_published && has_failed)
            channel_finish(channel, 0, NULL);
        return is_published ? channel_retire(channel, 0, NULL) : has_failed;
    }
    enum verdict verdict = is_published ? find_verdict(channel, collective) : VERDICT_NONE;
    if (verdict == VERDICT_MISMATCH)
        return unwind_gate(channel, collective);
    if (verdict == VERDICT_AGREED)
        channel->gpu_phase = GPU_IN_GATE;
    if (verdict == VERDICT_AGREED && part->is_deferred && !stream_is_agreed(part)) {
        signal_raise(&part->slot->agreed, part->note.base + 1);
        return true;
    }
    /* What a rank saw succeed before the failure, as before it left, is about to succeed here. */
    if (has_failed && streams_any_has_succeeded(&channel->streams, operation->ranks, number))
        channel->gpu_phase = GPU_COPIES_OUT;
    return false;
}

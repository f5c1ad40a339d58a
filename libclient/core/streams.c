#include "libclient/core/streams.h"

#include "base/cleanup.h"

void streams_adopt(struct streams *streams, uint32_t rank, const struct signal_note *note,
                   unsigned flags, uint64_t rounds, struct stream_part *part) {
    *part = (struct stream_part){
        .note = *note,
        .slot =
            signals_slot(atomic_load_explicit(&streams->signals, memory_order_relaxed), rank, note),
        .last_ready = signal_tick(note, flags, rounds),
        .last_done = signal_tick(note, flags, rounds - 1),
        .is_staged = flags & DESCRIPTOR_STAGED,
    };
    atomic_fetch_add_explicit(&streams->in_flight, 1, memory_order_relaxed);
}

void streams_begin(struct streams *streams, uint32_t rank, const struct signal_note *note,
                   unsigned flags, uint64_t rounds, bool is_held, struct stream_part *part) {
    streams_adopt(streams, rank, note, flags, rounds, part);
    atomic_store_explicit(&part->slot->cancelled, note->base, memory_order_relaxed);
    atomic_store_explicit(&part->slot->agreed, note->base, memory_order_relaxed);
    /* A stream may not have looked at the slot's last `done` yet. The new base is past it. */
    atomic_store_explicit(&part->slot->ready, note->base, memory_order_relaxed);
    atomic_store_explicit(&part->slot->done, note->base - is_held, memory_order_release);
}

void streams_deinit(struct streams *streams) {
    segment_deinit(&streams->segment);
    fd_close(&streams->doorbell);
}

bool streams_any_has_succeeded(const struct streams *streams, uint32_t ranks, uint64_t number) {
    const struct signal_page *page = atomic_load_explicit(&streams->signals, memory_order_relaxed);
    for (uint32_t rank = 0; rank < ranks; rank++)
        for (uint32_t slot = 0; slot < SIGNAL_SLOTS; slot++)
            if (atomic_load_explicit(&page->slots[rank][slot].passed, memory_order_relaxed) ==
                number)
                return true;
    return false;
}

bool streams_is_committed(const struct streams *streams, const struct operation *operation,
                          uint32_t ranks) {
    /* A rank without signals takes part only in operations with no data, which have one round. */
    const struct descriptor *call = &operation->descriptors[operation->worker];
    bool is_bounded = call->count && (ranks > operation->ranks ||
                                      (operation_flags(operation) & DESCRIPTOR_STAGED));
    struct cut cut;
    cut_for_gpu(&cut, call, ranks, is_bounded, is_bounded ? streams->slot_bytes : 0);
    return operation_rounds_committed(operation) >= cut.rounds;
}

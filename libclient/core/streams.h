/* The CPU's side of a rank's operations on CUDA streams: how they end, and the release of streams
 * that would otherwise wait for ever. None of it calls CUDA. */
#pragma once

#include "collective/cut.h"
#include "collective/operation.h"
#include "shm/segment.h"
#include "shm/signals.h"

struct streams {
    /* Set once, before the first operation; the pointer releases the rest. */
    struct signal_page *_Atomic signals;
    struct segment segment;
    int doorbell;
    uint64_t slot_bytes; /* of staging */

    _Atomic uint32_t in_flight; /* a decrease releases the slot */
};

/* Of a collective that has DESCRIPTOR_STREAM. */
struct stream_part {
    struct signal_note note;
    struct signal_slot *slot;
    uint32_t last_ready, last_done; /* the words' final values */
    bool is_staged;
    bool is_holdable; /* the program may queue work behind it; see hold.h */
    bool is_deferred; /* nothing is on the stream until the ranks have agreed */
};

/* Takes the note's slot, which is free. If it `is_held`, `done` starts one tick before the base. */
void streams_begin(struct streams *streams, uint32_t rank, const struct signal_note *note,
                   unsigned flags, uint64_t rounds, bool is_held, struct stream_part *part);
/* The same for an operation that has begun, whose words are the GPU's to write. */
void streams_adopt(struct streams *streams, uint32_t rank, const struct signal_note *note,
                   unsigned flags, uint64_t rounds, struct stream_part *part);
void streams_deinit(struct streams *streams);

/* Whether the worker has finished an operation whose descriptors agree. `ranks` counts all nodes.
 */
bool streams_is_committed(const struct streams *streams, const struct operation *operation,
                          uint32_t ranks);

/* Whether any rank's gate has succeeded in the operation of that number. */
bool streams_any_has_succeeded(const struct streams *streams, uint32_t ranks, uint64_t number);

/* Makes a gate stop waiting for the other ranks. Its stream still waits for the release. */
static inline void stream_cancel(const struct stream_part *part) {
    signal_raise(&part->slot->cancelled, part->last_done);
}

static inline bool stream_is_agreed(const struct stream_part *part) {
    return signal_has_reached(&part->slot->agreed, part->note.base + 1);
}

/* Lets a stream that has waited for another channel begin to stage. */
static inline void stream_admit(const struct stream_part *part) {
    signal_raise(&part->slot->done, part->note.base);
}

/* Any error must have been recorded first: the stream's owner looks for it next. */
static inline void stream_release(const struct stream_part *part) {
    stream_cancel(part);
    signal_raise(&part->slot->done, part->last_done);
}

static inline bool stream_has_arrived(const struct stream_part *part) {
    return signal_has_reached(&part->slot->ready, part->note.base + 1);
}

/* Whether the stream has written its last word, and so has copied all that it will. */
static inline bool stream_has_passed(const struct stream_part *part) {
    return signal_has_reached(&part->slot->ready, part->last_ready);
}

static inline bool stream_is_copying(const struct stream_part *part) {
    return part->is_staged && !part->is_deferred && !stream_has_passed(part);
}

#define STILL_COPYING_ADVICE \
    "; copies are still queued, so synchronise the device before reusing the memory"

/* The layout of a channel's segment: a header, and then for the ranks on this node their rings'
 * counters, their rings' entries, and their areas. Every rank reads all counters and entries, which
 * lie together so that its page tables stay small however many ranks there are.
 *
 * Operation s of the channel is entry s modulo RING_ENTRIES of every ring. Only its rank writes a
 * ring, except for the lane words, which any worker may claim. An entry is reused once every rank
 * has retired its operation; until then it is also the record of what happened and when.
 */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "base/site_text.h"
#include "shm/group_page.h"

enum {
    MAX_CHANNELS = 32,
    RING_ENTRIES = 64,
    INLINE_BYTES = 336,
    EAGER_BYTES = 4 << 10,
    STAGING_SLOTS = 2,
    STAGING_SLOT_BYTES = 256 << 10,
    /* Between nodes more rounds are in flight, so each rank has more staging after the rings. */
    NETWORK_SLOTS = 4,
    NETWORK_SLOT_BYTES = 512 << 10,
};

/* A call site's number is the offset of its text in the rank's table. */
enum { SITE_UNKNOWN = 1, SITE_TABLE_BYTES = 16 << 10 };

/* What a rank keeps of an operation, for the monitor. */
struct past_call {
    _Atomic uint64_t submitted_ticks, finished_ticks, count;
    _Atomic uint64_t summary; /* see past_calls.h */
};

enum { PAST_CALLS = 2048 + RING_ENTRIES };

/* Every counter starts just below its wrap, so that each run crosses it early. Every entry has
 * been stamped before the sequence reaches the zero that fresh memory holds. */
#define FIRST_SEQUENCE (UINT64_C(0) - UINT64_C(2) * RING_ENTRIES)
#define FIRST_SIGNAL (UINT32_C(0) - 8)

static inline bool sequence_before(uint64_t a, uint64_t b) {
    return (int64_t)(a - b) < 0;
}

/* Operations as people count them, from 1. */
static inline uint64_t sequence_number(uint64_t sequence) {
    return sequence - FIRST_SEQUENCE + 1;
}

/* Raises a word that holds a sequence number, and orders nothing. */
static inline void sequence_raise(_Atomic uint64_t *word, uint64_t sequence) {
    uint64_t seen = atomic_load_explicit(word, memory_order_relaxed);
    while (sequence_before(seen, sequence) &&
           !atomic_compare_exchange_weak_explicit(word, &seen, sequence, memory_order_relaxed,
                                                  memory_order_relaxed)) {
    }
}

/* Beside the public operators: a sum of floats times a factor, whose magnitude is in the tag; and a
 * sum of weighted inputs, where each rank's tag holds its own weight. */
enum { OP_SCALED_SUM = 0x80, OP_NEGATED_SCALED_SUM, OP_WEIGHTED_SUM };

/* In a tag: the places are in GPU memory. */
#define TAG_GPU (UINT64_C(1) << 63)

enum descriptor_flag {
    DESCRIPTOR_SEND_STAGED = 1 << 0, /* ordinary memory, which the rank copies through staging */
    DESCRIPTOR_RECV_STAGED = 1 << 1,
    DESCRIPTOR_OWNS_LANE = 1 << 2,   /* only this rank runs its lane, straight from its memory */
    DESCRIPTOR_EAGER = 1 << 3,       /* the whole input came along */
    DESCRIPTOR_REFUSED = 1 << 4,     /* the call was invalid; `count` holds an enum refusal */
    DESCRIPTOR_STREAM = 1 << 5,      /* the rank takes part through a CUDA stream: see signals.h */
    DESCRIPTOR_CALLER_AWAY = 1 << 6, /* between nodes: the rank may want its CPU for other work */
    DESCRIPTOR_WEIGHT_TOP = 1 << 7,  /* the bit of a weight that would be TAG_GPU */
    DESCRIPTOR_STAGED = DESCRIPTOR_SEND_STAGED | DESCRIPTOR_RECV_STAGED,
};

/* Except to run, a call is only matched. Its data is not touched. */
enum call_purpose { PURPOSE_RUN, PURPOSE_SET_UP, PURPOSE_CAPTURE };

#define REPLAY_MARK UINT64_MAX

struct descriptor {
    uint64_t count;
    uint64_t tag;        /* must agree; below TAG_GPU, a hash of tensors' names, a factor, or 0 */
    uint64_t send, recv; /* places; for a replay, the position of its capture and REPLAY_MARK */
    uint16_t root;
    uint8_t kind, dtype, op, flags;
    uint8_t engine; /* an enum gpu_engine; for a call with no data to move, the one that it wants */
    uint8_t purpose; /* an enum call_purpose */
};

/* Whether it runs on the ranks' own streams: see kernels/cuda/gate.cuh. */
static inline bool descriptor_is_gated(const struct descriptor *descriptor) {
    return descriptor->engine != GPU_ENGINE_WORKER && descriptor->purpose == PURPOSE_RUN;
}

enum { DESCRIPTOR_WORDS = sizeof(struct descriptor) / sizeof(uint64_t) };

/* In a group that spans nodes, only the daemon sees every rank's descriptor. It writes its verdict
 * to each local entry, and for a mismatch the explanation to the payload. */
enum verdict { VERDICT_NONE, VERDICT_AGREED, VERDICT_MISMATCH };

struct ring_entry {
    /* Written before the stamp and read by every rank: one cache line for a small operation. */
    _Atomic uint64_t stamp; /* the sequence number */
    _Atomic uint64_t descriptor[DESCRIPTOR_WORDS];
    char payload[INLINE_BYTES];

    /* Changed while the operation runs. */
    _Alignas(128) _Atomic uint64_t lane; /* see collective/lane.h */
    _Atomic uint64_t staged_rounds;
    _Atomic uint32_t direct;                          /* see collective/direct.h */
    _Atomic uint64_t submitted_ticks, finished_ticks; /* the latter is 0 if it had no tasks */
    _Atomic uint32_t verdict, site;
    _Atomic uint64_t packed_rounds; /* see collective/assist.h */
};

struct ring {
    _Alignas(128) _Atomic uint64_t retired; /* the first operation that the rank still needs */
    _Atomic uint64_t attended; /* it runs tasks until the operation of this number has ended */
    /* The number of an operation that it has called, and keeps out of the ring until one on another
     * channel has ended; and a word that changes as that channel gets on. */
    _Atomic uint64_t held, held_progress;
    _Atomic uint64_t bytes; /* `count` elements for each of its operations that has succeeded */
    /* For the monitor: the number of an operation for which it finds no free entry, and since when.
     */
    _Atomic uint64_t blocked, blocked_ticks;
    _Atomic uint32_t blocked_kind, blocked_site;
    _Atomic uint64_t awaited; /* the number of the last operation in which a caller has slept */
    /* The daemon's: it releases the answer to the WIRE_LOCATE of this serial. */
    _Atomic uint32_t located;
};

struct rank_area {
    char location[ERROR_TEXT_BYTES];                 /* see `located` */
    _Alignas(128) struct past_call past[PAST_CALLS]; /* by number */
    char sites[SITE_TABLE_BYTES];
    _Alignas(4096) char eager[2][EAGER_BYTES];
    char staging[STAGING_SLOTS][STAGING_SLOT_BYTES];
};

/* How to reach the daemon's thread for a channel: see doorbell.h. */
enum engine_state { ENGINE_AWAKE, ENGINE_ON_DOORBELL, ENGINE_ON_FUTEX };

struct channel_page {
    _Atomic uint32_t signal;          /* a futex: see doorbell.h */
    _Atomic uint32_t engine_asleep;   /* an enum engine_state, and a futex */
    _Atomic uint64_t delegated_until; /* the daemon is needed for operations before this */
    struct ring rings[];
};

_Static_assert(sizeof(struct descriptor) == 40 && sizeof(struct ring_entry) == 512 &&
                   sizeof(struct ring) == 128 && sizeof(struct rank_area) == 618496 &&
                   sizeof(struct channel_page) == 128 && STAGING_SLOTS == 2 && INLINE_BYTES == 336,
               "a new layout needs a new WIRE_VERSION");

/* A process's own view of a channel. */
struct channel_map {
    struct channel_page *page;
    const struct group_page *group_page;
    uint32_t index;
    int doorbell; /* -1 in the daemon, which never needs to call itself */
};

static inline size_t channel_entries_offset(uint32_t ranks) {
    return round_up(sizeof(struct channel_page) + ranks * sizeof(struct ring), 4096);
}

static inline size_t channel_area_offset(uint32_t ranks, uint32_t rank) {
    return channel_entries_offset(ranks) + ranks * sizeof(struct ring_entry[RING_ENTRIES]) +
           rank * sizeof(struct rank_area);
}

static inline size_t channel_bytes(uint32_t ranks) {
    return channel_area_offset(ranks, ranks);
}

static inline struct rank_area *channel_area(const struct channel_map *map, uint32_t rank) {
    return (void *)((char *)map->page + channel_area_offset(map->group_page->size, rank));
}

/* The ranks' staging is followed by an outbox of the same size. */
static inline size_t channel_network_bytes(uint32_t local_ranks) {
    return channel_bytes(local_ranks) +
           ((size_t)local_ranks + 1) * NETWORK_SLOTS * NETWORK_SLOT_BYTES;
}

static inline char *channel_network_staging(const struct channel_map *map, uint32_t local_rank) {
    return (char *)map->page + channel_bytes(map->group_page->size) +
           (size_t)local_rank * NETWORK_SLOTS * NETWORK_SLOT_BYTES;
}

static inline char *channel_network_outbox(const struct channel_map *map) {
    return channel_network_staging(map, map->group_page->size);
}

static inline void channel_page_init(struct channel_page *page, uint32_t ranks) {
    atomic_init(&page->signal, FIRST_SIGNAL);
    atomic_init(&page->engine_asleep, ENGINE_ON_DOORBELL);
    atomic_init(&page->delegated_until, FIRST_SEQUENCE);
    for (uint32_t rank = 0; rank < ranks; rank++)
        atomic_init(&page->rings[rank].retired, FIRST_SEQUENCE);
}

enum { MOST_RANKS_APART = 16 };

_Static_assert(sizeof(struct channel_page) + MOST_RANKS_APART * sizeof(struct ring) <= 4096,
               "the entries of all small groups have one offset");

/* In a small group a rank's entries have pages of their own, so that no core prefetches a line that
 * another is about to write. In a large one, an operation's entries are side by side. */
static inline struct ring_entry *ring_entry(const struct channel_map *map, uint32_t rank,
                                            uint64_t sequence) {
    uint32_t ranks = map->group_page->size;
    size_t slot = sequence % RING_ENTRIES;
    if (ranks <= MOST_RANKS_APART)
        return (struct ring_entry *)((char *)map->page + channel_entries_offset(MOST_RANKS_APART)) +
               (size_t)rank * RING_ENTRIES + slot;
    return (struct ring_entry *)((char *)map->page + channel_entries_offset(ranks)) + slot * ranks +
           rank;
}

/* Acquires the descriptor and the rank's input. */
static inline bool ring_entry_holds(const struct ring_entry *entry, uint64_t sequence) {
    return atomic_load_explicit(&entry->stamp, memory_order_acquire) == sequence;
}

/* Each word is released, so that a late reader of a reused entry also sees why it was reused. */
static inline void ring_entry_publish(struct ring_entry *entry, uint64_t sequence,
                                      const struct descriptor *descriptor) {
    uint64_t words[DESCRIPTOR_WORDS];
    memcpy(words, descriptor, sizeof words);
#pragma GCC unroll 8
    for (size_t word = 0; word < DESCRIPTOR_WORDS; word++)
        atomic_store_explicit(&entry->descriptor[word], words[word], memory_order_release);
    atomic_store_explicit(&entry->stamp, sequence, memory_order_release);
}

static inline enum verdict ring_entry_verdict(const struct ring_entry *entry) {
    return (enum verdict)atomic_load_explicit(&entry->verdict, memory_order_acquire);
}

/* Everything that is decided about an operation is decided from such a copy. */
static inline void ring_entry_copy(const struct ring_entry *entry, struct descriptor *descriptor) {
#pragma GCC unroll 8
    for (size_t word = 0; word < DESCRIPTOR_WORDS; word++) {
        uint64_t value = atomic_load_explicit(&entry->descriptor[word], memory_order_acquire);
        memcpy((char *)descriptor + word * sizeof value, &value, sizeof value);
    }
}

static inline uint64_t ring_retired(const struct channel_map *map, uint32_t rank) {
    return atomic_load_explicit(&map->page->rings[rank].retired, memory_order_acquire);
}

static inline bool ring_is_held(const struct channel_map *map, uint32_t rank, uint64_t sequence) {
    return atomic_load_explicit(&map->page->rings[rank].held, memory_order_relaxed) ==
           sequence_number(sequence);
}

/* Whether the rank still needs the entry that the operation would replace, so that no rank on its
 * node can publish it. */
static inline bool ring_keeps_out(const struct channel_map *map, uint32_t rank, uint64_t sequence) {
    return !sequence_before(sequence, ring_retired(map, rank) + RING_ENTRIES);
}

/* Entries from this operation on have not been reused. */
static inline uint64_t ring_first_needed(const struct channel_map *map) {
    uint64_t first = ring_retired(map, 0);
    for (uint32_t rank = 1; rank < map->group_page->size; rank++) {
        uint64_t retired = ring_retired(map, rank);
        first = sequence_before(retired, first) ? retired : first;
    }
    return first;
}

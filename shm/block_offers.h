/* How ranks that run collectives on their own streams come to read each other's daemon buffers.
 *
 * A call cannot wait for the others to map its buffer. So its rank offers the buffer's block here,
 * and stages the data. The others map what is offered at their next calls, and say where. Once all
 * have, the owner passes those addresses through the gate. Each rank writes only its own table.
 *
 * The tables follow the signal slots, in a group that lies on one node.
 */
#pragma once

#include "shm/place.h"
#include "shm/signals.h"

enum { MOST_OFFERING_RANKS = 16, MOST_OFFERS = 256 };

struct offer_mapping {
    _Atomic uint64_t offer; /* releases the address */
    _Atomic uint64_t address;
};

struct offer_table {
    _Atomic uint64_t changes;                     /* it rises after an offer has come or gone */
    _Atomic uint64_t offers[MOST_OFFERS];         /* 0 for none */
    struct offer_mapping mappings[][MOST_OFFERS]; /* by the offering rank */
};

/* Blocks' numbers are used again, so an offer also has the serial of its owner's mapping. */
static inline uint64_t offer_make(uint64_t serial, uint32_t block) {
    return serial * MAX_GPU_BLOCKS + block;
}

static inline uint32_t offer_block(uint64_t offer) {
    return offer % MAX_GPU_BLOCKS;
}

static inline size_t offer_table_bytes(uint32_t ranks) {
    return sizeof(struct offer_table) + ranks * sizeof(struct offer_mapping[MOST_OFFERS]);
}

static inline size_t offer_tables_bytes(uint32_t ranks) {
    return ranks > MOST_OFFERING_RANKS ? 0 : ranks * offer_table_bytes(ranks);
}

static inline struct offer_table *offer_table_of(struct signal_page *page, uint32_t ranks,
                                                 uint32_t rank) {
    return (void *)((char *)page + signals_bytes(ranks) + rank * offer_table_bytes(ranks));
}

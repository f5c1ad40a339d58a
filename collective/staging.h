/* A rank's pipeline for ordinary memory, which no other process can see.
 *
 * The rank copies each round's input into a slot of its staging, the lanes leave their results in
 * the same slot, and the rank copies those out. A slot is filled again once it has been drained.
 */
#pragma once

#include "collective/operation.h"

struct staging {
    uint64_t filled, drained; /* rounds */
    /* Only between nodes: see assist.h. */
    uint64_t packed;
    enum { OFFER_OPEN, OFFER_TAKEN, OFFER_DECLINED } offer;
};

/* Fills up to `rounds` rounds before the rank publishes its descriptor, which saves the others a
 * wait. The rank's own descriptor and buffers are in the operation already. */
void staging_prefill(struct staging *staging, struct operation *operation, uint64_t rounds);

/* The operation has been bound, with the worker's own buffers in it. Each call moves one round,
 * and returns false if it cannot now. */
bool staging_fill(struct staging *staging, struct operation *operation);
bool staging_drain(struct staging *staging, struct operation *operation);

/* Turns a lane and a round into addresses, and hands them to the kernel. */
#pragma once

#include "collective/operation.h"

/* Where a rank's cell is staged in that round. Its input is later overwritten by its output. */
static inline char *tasks_staging(const struct operation *operation, uint32_t rank, uint32_t cell,
                                  uint64_t round) {
    return channel_area(operation->map, rank)->staging[round % STAGING_SLOTS] +
           cell * operation->plan.piece_bytes;
}

/* A rank that runs its own lane does not stage the cells that the lane handles. */
static inline bool tasks_bypass_staging(const struct plan *plan, unsigned flags, uint32_t rank,
                                        uint32_t cell, uint64_t round) {
    return (flags & DESCRIPTOR_OWNS_LANE) && plan_lane_of(plan, rank, cell, round) == rank;
}

/* The caller holds the lane. */
void tasks_run(struct operation *operation, uint32_t lane, uint64_t round);

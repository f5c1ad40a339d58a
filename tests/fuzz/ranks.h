/* What a client does to its group's shared memory. */
#pragma once

#include "tests/fuzz/step.h"

/* Where a SCRIBBLE goes. */
enum region {
    REGION_PAGE,
    REGION_RING,
    REGION_CALL, /* of the last operation that the rank has published */
    REGION_LANE,
    REGION_NEXT_CALL,
    REGION_GROUP_PAGE,
    REGION_LOCAL_RANK,
    REGION_GPU_MAILBOX,
    REGION_PAST_CALL,
    REGION_COUNT
};

void rank_act(uint32_t client, const struct script_step *step);

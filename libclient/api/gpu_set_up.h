/* The steps that all ranks take together to start a GPU engine, with host collectives on the
 * channel. A rank whose step fails goes on to the next exchange, so all get the same error and stay
 * in step. */
#pragma once

#include "libclient/core/channel.h"
#include "libclient/gpu/gpu.h"

struct set_up {
    struct channel *channel;
    const struct gpu *gpu;
    gradbus_call call; /* for the exchanges */
    struct rank_facts {
        struct gpu_facts gpu;
        uint32_t assists;
    } * facts; /* by rank; NULL until they are gathered */
};

struct set_up set_up_for(const struct collective *collective, const struct gpu *gpu);
void set_up_deinit(struct set_up *set_up);
#define CLEANUP_SET_UP __attribute__((cleanup(set_up_deinit)))

int set_up_gather_facts(struct set_up *set_up);
/* Needs the facts. `channel` is the one that is being set up, or its channel for replays. It gives
 * GRADBUS_EUNSUPPORTED if a rank lacks what the engine needs. */
int set_up_engine(const struct set_up *set_up, struct channel *channel, enum gpu_engine engine);

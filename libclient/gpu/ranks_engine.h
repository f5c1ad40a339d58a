/* Plans a collective for the kernels that run on the rank's own stream, and launches them. */
#pragma once

#include "libclient/gpu/gate.h"

/* Fills in all but the call's position. The collective still holds its buffers. */
void ranks_engine_plan(const struct gate *gate, struct peer_blocks *peer_blocks,
                       const struct collective *collective, struct gate_parameters *parameters);
/* `position` tells the call from all others of its channel. The GPU's context is current. */
int ranks_engine_launch(const struct gate *gate, struct gate_parameters *parameters,
                        uint64_t position, CUstream stream);

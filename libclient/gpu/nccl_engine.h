/* Runs a collective with NCCL on the rank's own stream, between the two kernels of
 * kernels/cuda/nccl_gate.cuh. The GPU's context is current. */
#pragma once

#include "libclient/gpu/gate.h"

/* Does all that can fail without harm to the channel, and fills in all but the call's position. */
int nccl_engine_plan(struct gate *gate, const struct collective *collective,
                     struct gate_parameters *parameters, struct nccl_call *call);
/* `position` tells the call from all others of its channel. If NCCL fails, so does the group, and
 * the stream is held as after any failure. Only a call that is captured then gives an error. */
int nccl_engine_launch(const struct gate *gate, struct gate_parameters *parameters,
                       const struct nccl_call *call, uint64_t position, CUstream stream);

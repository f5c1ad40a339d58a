/* Chooses a channel's GPU engine, and sets it up together with the other ranks. */
#pragma once

#include "libclient/gpu/gpu.h"

/* For a described call that has taken no place yet. They fail as gpu_submit does, except that a
 * failure with no refusal leaves the buffers held. */

/* Sets the engine in the descriptor. The first call with data on a channel may wait for all ranks.
 */
int gpu_engine_assign(struct collective *collective, struct gpu_location *location);
/* Puts the call into the graph that its stream is capturing, once all ranks have made it. */
int gpu_engine_capture(struct collective *collective, const gradbus_call *call,
                       struct gpu_location *location);

/* Collectives in a CUDA graph that is being captured. */
#pragma once

#include "libclient/gpu/port.h"

/* For a stream that is being captured: makes it wait for the channel's calls in that capture. Sets
 * *has_calls to whether there are any. */
int capture_await_calls(const struct port *port, CUstream stream, bool *has_calls);

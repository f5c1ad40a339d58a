/* The checks on a caller's stream. */
#pragma once

#include "libclient/gpu/port.h"

/* The stream must be on the GPU, whose context is current, and not in a capture. */
int ordering_check_stream(CUstream stream, const struct gpu *gpu);

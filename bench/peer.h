/* What timing.c needs from the library that it is linked with. A failure ends the process. */
#pragma once

#include <stddef.h>

void peer_start(int *rank, int *ranks);
float *peer_allocate(size_t bytes);
void peer_sum_in_place(float *data, size_t count);
void peer_barrier(void);
void peer_stop(void);

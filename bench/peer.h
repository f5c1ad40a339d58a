/* What timing.c needs from the library that it is linked with. A failure ends the process. */
#pragma once

#include <stddef.h>

enum operation { ALLREDUCE, BROADCAST, ALLGATHER, REDUCE_SCATTER, OPERATIONS };

void peer_start(int *rank, int *ranks);
/* Every rank makes the same allocations. */
float *peer_allocate(size_t bytes);
/* `count` is all of `data`. Only a reduce-scatter is out of place, since MPI would move its result
 * within `data`. Rank 0 broadcasts. */
void peer_run(enum operation operation, float *data, size_t count, float *scattered);
void peer_barrier(void);
void peer_stop(void);

/* What timing.c needs from the library that it is linked with. A failure ends the process. */
#pragma once

#include <stddef.h>

enum operation {
    ALLREDUCE,
    BROADCAST,
    REDUCE,
    ALLGATHER,
    REDUCE_SCATTER,
    ALLTOALL,
    GATHER,
    SCATTER,
    OPERATIONS
};

void peer_start(int *rank, int *ranks);
/* Every rank makes the same allocations. */
float *peer_allocate(size_t bytes);
/* `count` is all of `data`, and rank 0 is the root. A reduce-scatter, an alltoall and a scatter go
 * out of place, to `scattered`, since in place MPI would move or copy more. */
void peer_run(enum operation operation, float *data, size_t count, float *scattered);
void peer_barrier(void);
void peer_stop(void);

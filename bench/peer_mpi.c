#include <mpi.h>
#include <stdlib.h>

#include "peer.h"

void peer_start(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
}

float *peer_allocate(size_t bytes) {
    return aligned_alloc(4096, bytes);
}

void peer_sum_in_place(float *data, size_t count) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE is such a cast
    MPI_Allreduce(MPI_IN_PLACE, data, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void peer_barrier(void) {
    MPI_Barrier(MPI_COMM_WORLD);
}

void peer_stop(void) {
    MPI_Finalize();
}

#include <mpi.h>
#include <stdlib.h>

#include "peer.h"

static int self, size;

void peer_start(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    *ranks = size;
    MPI_Comm_rank(MPI_COMM_WORLD, &self);
    *rank = self;
}

float *peer_allocate(size_t bytes) {
    return aligned_alloc(4096, bytes);
}

void peer_run(enum operation operation, float *data, size_t count, float *scattered) {
    void *in_place = MPI_IN_PLACE; // NOLINT(performance-no-int-to-ptr)
    int cell = (int)count / size;
    if (operation == ALLREDUCE)
        MPI_Allreduce(in_place, data, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else if (operation == BROADCAST)
        MPI_Bcast(data, (int)count, MPI_FLOAT, 0, MPI_COMM_WORLD);
    else if (operation == ALLGATHER)
        MPI_Allgather(in_place, 0, MPI_FLOAT, data, cell, MPI_FLOAT, MPI_COMM_WORLD);
    else if (operation == REDUCE)
        MPI_Reduce(self ? data : in_place, data, (int)count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
    else if (operation == ALLTOALL)
        MPI_Alltoall(data, cell, MPI_FLOAT, scattered, cell, MPI_FLOAT, MPI_COMM_WORLD);
    else if (operation == GATHER)
        MPI_Gather(self ? data + (size_t)cell * (size_t)self : in_place, cell, MPI_FLOAT, data,
                   cell, MPI_FLOAT, 0, MPI_COMM_WORLD);
    else if (operation == SCATTER)
        MPI_Scatter(data, cell, MPI_FLOAT, scattered, cell, MPI_FLOAT, 0, MPI_COMM_WORLD);
    else
        MPI_Reduce_scatter_block(data, scattered, cell, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void peer_barrier(void) {
    MPI_Barrier(MPI_COMM_WORLD);
}

void peer_stop(void) {
    MPI_Finalize();
}

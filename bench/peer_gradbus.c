#include <gradbus.h>
#include <stdio.h>
#include <stdlib.h>

#include "peer.h"

static gradbus_client *client;
static gradbus_group *group;

static void require(int status) {
    if (status < 0) {
        fprintf(stderr, "%s\n", gradbus_last_error());
        exit(EXIT_FAILURE);
    }
}

void peer_start(int *rank, int *ranks) {
    require(gradbus_connect(NULL, &client));
    require(gradbus_join(client, NULL, &group));
    *rank = gradbus_rank(group);
    *ranks = gradbus_size(group);
}

float *peer_allocate(size_t bytes) {
    void *buffer = NULL;
    if (getenv("BENCH_ORDINARY_MEMORY"))
        return aligned_alloc(4096, bytes);
    require(gradbus_alloc(client, bytes, GRADBUS_HOST, &buffer));
    return buffer;
}

void peer_run(enum operation operation, float *data, size_t count, float *scattered) {
    if (operation == ALLREDUCE) {
        require(gradbus_allreduce(group, data, data, count, GRADBUS_F32, GRADBUS_SUM, NULL));
        return;
    }
    size_t cell = count / (size_t)gradbus_size(group);
    float *own = data + cell * (size_t)gradbus_rank(group);
    if (operation == BROADCAST)
        require(gradbus_broadcast(group, data, data, count, GRADBUS_F32, 0, NULL));
    else if (operation == ALLGATHER)
        require(gradbus_allgather(group, own, data, cell, GRADBUS_F32, NULL));
    else if (operation == REDUCE)
        require(gradbus_reduce(group, data, data, count, GRADBUS_F32, GRADBUS_SUM, 0, NULL));
    else if (operation == ALLTOALL)
        require(gradbus_alltoall(group, data, scattered, cell, GRADBUS_F32, NULL));
    else if (operation == GATHER)
        require(gradbus_gather(group, own, data, cell, GRADBUS_F32, 0, NULL));
    else if (operation == SCATTER)
        require(gradbus_scatter(group, data, scattered, cell, GRADBUS_F32, 0, NULL));
    else
        require(
            gradbus_reduce_scatter(group, data, scattered, cell, GRADBUS_F32, GRADBUS_SUM, NULL));
}

void peer_barrier(void) {
    require(gradbus_barrier(group, NULL));
}

void peer_stop(void) {
    gradbus_disconnect(client);
}

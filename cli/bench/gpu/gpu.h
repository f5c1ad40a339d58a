/* The benchmark's interface to CUDA. A failure ends the process. */
#pragma once

#include "cli/bench/bench.h"

struct gpu_runner;

/* All ranks call these in the same order. `bytes` is the size of each of a rank's two buffers. */
struct gpu_runner *gpu_runner_new(const struct bench *bench, gradbus_client *client,
                                  gradbus_group *group, size_t bytes,
                                  struct gpus_in_use *gpus_in_use);
/* Starts the engine or plain NCCL. Only this returns its failure. */
int gpu_runner_start(struct gpu_runner *runner, struct gpus_in_use *gpus_in_use);
/* Fills in this rank's times and wrong elements. */
void gpu_runner_measure(struct gpu_runner *runner, struct row *row);
void gpu_runner_free(struct gpu_runner *runner);

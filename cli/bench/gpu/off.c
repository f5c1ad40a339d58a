/* Stubs for a build without the CUDA toolkit. */
#include "cli/bench/fatal.h"
#include "cli/bench/gpu/gpu.h"

struct gpu_runner *gpu_runner_new(UNUSED const struct bench *bench, UNUSED gradbus_client *client,
                                  UNUSED gradbus_group *group, UNUSED size_t bytes,
                                  UNUSED struct gpus_in_use *gpus_in_use) {
    exit_with_message(
        "GPU support is off in this build; --device needs one made with the CUDA toolkit");
}

int gpu_runner_start(UNUSED struct gpu_runner *runner, UNUSED struct gpus_in_use *gpus_in_use) {
    return GRADBUS_EUNSUPPORTED;
}

void gpu_runner_measure(UNUSED struct gpu_runner *runner, UNUSED struct row *row) {}

void gpu_runner_free(UNUSED struct gpu_runner *runner) {}

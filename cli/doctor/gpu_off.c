/* The GPU checks of a build without the CUDA toolkit. */
#include <unistd.h>

#include "cli/doctor/checks.h"

void check_gpus(UNUSED const json_t *report, UNUSED bool is_in_cluster) {
    bool has_gpu = access("/dev/nvidiactl", F_OK) == 0;
    print_finding(has_gpu ? HEALTH_WARN : HEALTH_SKIP, "driver",
                  "GPU support is off in this build");
    print_remedy("build gradbus again where the CUDA toolkit is installed");
    print_finding(HEALTH_SKIP, "peer access", "it needs GPU support");
    print_finding(HEALTH_SKIP, "MPS", "it needs GPU support");
    print_finding(HEALTH_SKIP, "NCCL", "it needs GPU support");
    print_finding(HEALTH_SKIP, "GPU engine", "it needs GPU support");
}

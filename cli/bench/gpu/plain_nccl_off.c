/* For a build that has the CUDA toolkit and lacks NCCL's header. */
#include "cli/bench/gpu/plain_nccl.h"

int plain_nccl_new(UNUSED gradbus_group *group, UNUSED enum kind kind, UNUSED int *version,
                   UNUSED struct plain_nccl **created) {
    return ERROR(
        GRADBUS_EUNSUPPORTED,
        "NCCL support is off in this build; --nccl needs one made where nccl.h is installed");
}

void plain_nccl_call(UNUSED const struct plain_nccl *nccl, UNUSED const struct trial *trial,
                     UNUSED CUstream stream) {}

void plain_nccl_check(UNUSED const struct plain_nccl *nccl) {}

void plain_nccl_free(UNUSED struct plain_nccl *nccl) {}

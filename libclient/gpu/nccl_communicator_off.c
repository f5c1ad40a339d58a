/* Implements nccl_communicator.h in a build without nccl.h. */
#include "libclient/gpu/nccl_communicator.h"

static int refuse(void) {
    return ERROR(GRADBUS_EUNSUPPORTED, "this library was built without nccl.h");
}

int nccl_communicator_new(UNUSED const struct channel *channel, UNUSED const struct gpu *gpu,
                          UNUSED char *id, UNUSED struct nccl_communicator **communicator) {
    return refuse();
}

void nccl_communicator_free(UNUSED struct nccl_communicator *communicator) {}

int nccl_communicator_connect(UNUSED struct nccl_communicator *communicator, UNUSED const char *id,
                              UNUSED uint64_t timeout_ns) {
    return refuse();
}

int nccl_communicator_await_stream(UNUSED struct nccl_communicator *communicator,
                                   UNUSED CUstream stream, UNUSED uint64_t timeout_ns) {
    return refuse();
}

int nccl_communicator_launch(UNUSED struct nccl_communicator *communicator,
                             UNUSED const struct nccl_call *call, UNUSED CUstream stream,
                             UNUSED uint64_t timeout_ns) {
    return refuse();
}

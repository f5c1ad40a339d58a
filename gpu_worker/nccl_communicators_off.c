/* The set of communicators of a build without nccl.h. Loading fails, so nothing else is reached. */
#include "gpu_worker/nccl_communicators.h"

int nccl_communicators_load(void) {
    return ERROR(GRADBUS_EUNSUPPORTED, "GPUs on several nodes need a daemon built with nccl.h");
}

int nccl_communicators_make_ids(UNUSED struct notice *notice, UNUSED uint32_t rails) {
    return nccl_communicators_load();
}

int nccl_communicators_build(UNUSED struct nccl_communicators *communicators,
                             UNUSED const struct notice *ids, UNUSED uint32_t nodes,
                             UNUSED uint32_t own) {
    return nccl_communicators_load();
}

void nccl_communicators_abort(UNUSED struct nccl_communicators *communicators) {}

void nccl_communicators_begin(UNUSED struct nccl_communicators *communicators) {}

int nccl_communicators_end(UNUSED struct nccl_communicators *communicators) {
    return nccl_communicators_load();
}

void nccl_communicators_send(UNUSED struct nccl_communicators *communicators, UNUSED uint32_t rail,
                             UNUSED uint32_t node, UNUSED const char *data, UNUSED uint64_t bytes) {
}

void nccl_communicators_receive(UNUSED struct nccl_communicators *communicators,
                                UNUSED uint32_t rail, UNUSED uint32_t node, UNUSED char *data,
                                UNUSED uint64_t bytes) {}

void nccl_communicators_allreduce(UNUSED struct nccl_communicators *communicators,
                                  UNUSED uint32_t rail, UNUSED char *data, UNUSED uint64_t count,
                                  UNUSED uint32_t dtype, UNUSED uint32_t op) {}

int nccl_communicators_poll(UNUSED struct nccl_communicators *communicators) {
    return nccl_communicators_load();
}

#include "base/nccl_pair.h"

#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/nccl_functions.h"

int nccl_pair_check_environment(void) {
    static const char *const names[] = {"NCCL_COMM_BLOCKING", "NCCL_COMM_SPLIT_SHARE_RESOURCES"};
    for (size_t index = 0; index < ARRAY_LENGTH(names); index++)
        if (environment_text(names[index]))
            return ERROR(GRADBUS_EUNSUPPORTED,
                         "%s overrides a setting that gradbus needs: remove it from the "
                         "environment and from nccl.conf",
                         names[index]);
    return 0;
}

int nccl_pair_connect(struct nccl_pair *pair, const void *id, uint32_t ranks, uint32_t rank) {
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.splitShare = 1;
    *pair = (struct nccl_pair){.rank = rank};
    return NCCL(ncclCommInitRankConfig, &pair->parent, (int)ranks, unique, (int)rank, &config);
}

int nccl_pair_split(struct nccl_pair *pair) {
    /* By now NCCL has copied nccl.conf into the environment. */
    int status = nccl_pair_check_environment();
    if (status < 0)
        return status;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    pair->is_split = true;
    return NCCL(ncclCommSplit, pair->parent, 0, (int)pair->rank, &pair->child, &config);
}

int nccl_pair_poll(struct nccl_pair *pair) {
    ncclResult_t state = ncclSuccess;
    int status = NCCL(ncclCommGetAsyncError, pair->is_ready ? pair->child : pair->parent, &state);
    if (status < 0 || state != ncclSuccess)
        return status < 0 ? status : nccl_check(state, "NCCL");
    if (pair->is_ready)
        return 1;
    /* This joins the step's thread. Before NCCL 2.26, the parent's abort could otherwise take a
     * later launch for that step, and crash. */
    status = NCCL(ncclCommCount, pair->parent, &(int){0});
    pair->is_ready = status == 0 && pair->is_split;
    return status < 0 ? status : 1;
}

void nccl_pair_abort_parent(struct nccl_pair *pair) {
    if (pair->parent)
        nccl.ncclCommAbort(pair->parent);
    pair->parent = NULL;
}

void nccl_pair_abort_child(struct nccl_pair *pair) {
    if (pair->child)
        nccl.ncclCommAbort(pair->child);
    pair->child = NULL;
}

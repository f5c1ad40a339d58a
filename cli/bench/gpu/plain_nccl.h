/* The same trials through NCCL, opened at run time, for comparison. */
#pragma once

#include "base/driver.h"
#include "cli/bench/trial.h"

struct plain_nccl;

/* Every rank of the group calls this, with its GPU's context current. It gives
 * GRADBUS_EUNSUPPORTED if there is no NCCL for that kind. Any other failure ends the process. */
int plain_nccl_new(gradbus_group *group, enum kind kind, int *version, struct plain_nccl **created);
void plain_nccl_call(const struct plain_nccl *nccl, const struct trial *trial, CUstream stream);
/* Looks for the failure of an earlier call. */
void plain_nccl_check(const struct plain_nccl *nccl);
void plain_nccl_free(struct plain_nccl *nccl);

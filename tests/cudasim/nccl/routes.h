/* NCCL connects ranks when they first need it, inside the launch. That is simulated for blocking
 * communicators that come from a split. */
#pragma once

#include "tests/cudasim/nccl/operation.h"

/* Waits until the operations' peers have asked for the same routes, or a parent is aborted. May let
 * go of the lock. */
ncclResult_t routes_connect(struct list *operations);

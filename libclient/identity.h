/* Who this process is, from gradbus's own variables or else its launcher's. */
#pragma once

#include "shm/wire.h"

/* NULL for a variable that is unset or empty. */
const char *identity_variable(const char *name);

/* With no launcher at all, the job is this process alone. */
int identity_job(char job[static NAME_BYTES]);
/* With no launcher at all, the process is rank 0 of 1. */
int identity_rank(int32_t *rank, int32_t *size);

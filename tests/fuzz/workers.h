/* In place of a job's GPU worker: a fiber that reports success and touches no memory. */
#pragma once

#include <stddef.h>

void workers_reset(void);
void workers_kill(size_t index);

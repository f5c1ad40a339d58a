/* Takes stacks with py-spy, where that is on the PATH and may trace the process. Unlike a rank
 * itself, it can read one that is stopped. */
#pragma once

#include <stdint.h>

#include "cli/monitor/fields.h"

/* For each process on this machine that a stall waits for, within that time in all. */
void py_spy_add_stacks(json_t *report, uint64_t timeout_ns);

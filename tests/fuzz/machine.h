/* A small machine that is the same everywhere: its memory, users and random numbers. */
#pragma once

#include <stdint.h>

enum { DAEMON_UID = 1000 };

void machine_reset(void);
uint64_t machine_random(void);

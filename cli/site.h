/* Where a launch's ranks meet: the job's name, its daemon, and the variables that tell them. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "shm/wire.h"

struct site {
    char job[NAME_BYTES];
    pid_t daemon; /* a private daemon that is this process's child, or 0 */
};

/* Sets the variables that all ranks share in this process's own environment. */
int site_open(struct site *site, uint32_t ranks, uint32_t max_restarts);
/* Waits briefly for a private daemon to exit. */
void site_close(struct site *site);
/* In the child, before it executes the command. */
void site_name_rank(uint32_t rank, uint32_t restarts);

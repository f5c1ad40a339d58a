/* How a launch's ranks find each other: the job's name, its daemon, and the environment variables
 * that name them. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "base/rank_set.h"
#include "cli/supervisor.h"
#include "proto/endpoint.h"
#include "proto/wire.h"

struct rendezvous {
    char job[NAME_BYTES];
    uint32_t ranks, node_count, max_restarts;
    bool has_local_nodes;
    bool has_mps;
    bool needs_daemon;
    int port_reservation;     /* with local nodes, a socket that holds the coordinator's port */
    pid_t daemons[MAX_RANKS]; /* by node: a private daemon that is this process's child, or 0 */
};

/* Fails if there are more local nodes than ranks. */
int rendezvous_check_nodes(const struct launch *launch);
/* Names the job and looks for its daemon, which may take long. Starts nothing. */
int rendezvous_plan(struct rendezvous *rendezvous, const struct launch *launch);
/* Starts any private daemons, and sets the variables that all ranks share in this process's own
 * environment. */
int rendezvous_open(struct rendezvous *rendezvous);
/* Releases the private daemons, and waits briefly for them to exit. */
void rendezvous_close(struct rendezvous *rendezvous);
/* Call this in the rank's process, before it executes the command. */
void rendezvous_set_rank_variables(const struct rendezvous *rendezvous, uint32_t rank,
                                   uint32_t restarts);

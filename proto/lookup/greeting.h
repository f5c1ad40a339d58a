/* The first exchange on a socket to a daemon, which checks that both have one wire version. */
#pragma once

#include "proto/daemon_info.h"

/* An empty `job` only asks the daemon about itself. `address` is for messages. *pid and *info are
 * the daemon's, and are set only on success. So is *exit_pipe, if that is asked for: a descriptor
 * that hangs up when the daemon exits, or -1. */
int greeting_exchange(int socket, const char *address, const char *job, uint64_t timeout_ns,
                      pid_t *pid, struct daemon_info *info, int *exit_pipe);

/* Starts a daemon for one job, on a socket that the caller already listens on. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

enum {
    LAUNCH_LISTENER_FD = 3,
    /* Tells the daemon to exit once it has no clients. Others may have joined its job by name. */
    LAUNCH_RELEASE_SIGNAL = SIGUSR1,
};

/* An embedded daemon detaches and keeps nothing of the caller's; the child in *pid then exits at
 * once. Any other stays the caller's child and shares its standard error. */
int launch_daemon(int listener, bool embedded, pid_t *pid);

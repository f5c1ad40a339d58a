/* Starts a daemon for one job, on a socket that the caller already listens on. */
#pragma once

#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/types.h>

enum {
    LAUNCH_LISTENER_FD = 3,
    /* Tells the daemon to exit once it has no clients. Others may have joined its job by name. */
    LAUNCH_RELEASE_SIGNAL = SIGUSR1,
};

/* Under the libraries' folder: the NCCL shim by NCCL's name, and the hook for Python. */
#define LAUNCH_PRELOAD_FOLDER "gradbus/preload"

/* The cluster that a job asks for. */
struct launch_cluster {
    char coordinator[300]; /* as in cluster_request.h; empty for none */
    char key[116];         /* empty if the daemon is to take the cluster from the environment */
    bool has_key;          /* here or there */
};

/* Without a coordinator and a key, it is the environment's. */
int launch_cluster_init(struct launch_cluster *cluster, const char *coordinator, const char *key);

/* Gives the program that would be started, and whether it is there. */
bool launch_locate_daemon(char path[static PATH_MAX]);

/* `cluster` may be NULL. An embedded daemon detaches and keeps nothing of the caller's; the child
 * in *pid then exits at once. Any other stays the caller's child and shares its standard error. */
int launch_daemon(int listener, bool embedded, const struct launch_cluster *cluster, pid_t *pid);

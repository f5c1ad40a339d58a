/* Another process, as /proc shows it. */
#pragma once

#include <sys/types.h>

/* These travel between daemons. */
enum process_state { PROCESS_UNKNOWN, PROCESS_RUNNING, PROCESS_STOPPED, PROCESS_GONE };

struct process {
    pid_t pid; /* 0 if it is in a PID namespace that this process cannot see into */
    enum process_state state;
    char name[16];
};

/* Reads its state and name anew. One that sleeps counts as running. */
void process_look(struct process *process);
const char *process_state_name(unsigned state);

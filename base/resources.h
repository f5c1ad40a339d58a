/* What the machine, and the cgroups above this process (version 1 or 2), allow it to use. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct memory_room {
    uint64_t limit_bytes;
    uint64_t available_bytes; /* counts page cache, which the kernel can drop */
    int shortage; /* if not 0, the errno for which a file could not be read, and a limit missed */
};

struct memory_room resources_machine_memory(void);
/* Both sizes are UINT64_MAX where no cgroup sets a limit. */
struct memory_room resources_cgroup_memory(void);
/* The lower of the two limits. */
uint64_t resources_memory_limit(void);
/* The CPU quota in whole CPUs, rounded up, or UINT32_MAX where there is none. */
uint32_t resources_cpu_quota(void);
/* The CPUs that this process can keep busy, given its affinity and its quota. */
uint32_t resources_usable_cpus(void);

/* The count of processes that the kernel has killed for lack of memory: in a process's cgroup, or
 * failing that on the whole machine. */
struct oom_counter {
    char path[320];
    uint64_t seen; /* when it was found */
};

void resources_find_oom_counter(pid_t pid, struct oom_counter *counter);
uint64_t resources_oom_kills(const struct oom_counter *counter);

/* The threads that it has now, or 0 where the kernel will not say. */
uint64_t resources_threads(void);

/* Whether reading the byte would not fault. True where the kernel will not say. */
bool resources_is_readable(const void *address);

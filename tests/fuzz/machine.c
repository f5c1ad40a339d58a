#include "tests/fuzz/machine.h"

#include <errno.h>
#include <numaif.h>
#include <pwd.h>
#include <sched.h>
#include <sodium.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/process.h"
#include "base/resources.h"
#include "tests/fuzz/fake.h"
#include "tests/fuzz/rng.h"

static struct rng rng;

void machine_reset(void) {
    rng = (struct rng){0};
}

uint64_t machine_random(void) {
    return rng_next(&rng);
}

FAKE(void, randombytes_buf)(void *const to, const size_t bytes) {
    for (size_t at = 0; at < bytes; at++)
        ((uint8_t *)to)[at] = (uint8_t)machine_random();
}

FAKE(uint32_t, randombytes_uniform)(const uint32_t bound) {
    return bound / 2;
}

FAKE(ssize_t, getrandom)(void *to, size_t bytes, UNUSED unsigned flags) {
    fake_randombytes_buf(to, bytes);
    return (ssize_t)bytes;
}

/* The log. */
__typeof__(dprintf) fake_dprintf;
PRINTF_LIKE(2, 3) int fake_dprintf(int fd, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = getenv("FUZZ_LOG") ? vdprintf(fd, format, arguments) : 0;
    va_end(arguments);
    return length;
}

FAKE(uid_t, geteuid)(void) {
    return DAEMON_UID;
}

FAKE(pid_t, getpid)(void) {
    return 0;
}

FAKE(struct passwd *, getpwnam)(const char *name) {
    static struct passwd user = {.pw_uid = DAEMON_UID + 1};
    return strcmp(name, "ada") == 0 ? &user : NULL;
}

/* So that engines leave their affinity alone. */
FAKE(int, sched_getcpu)(void) {
    return -1;
}

FAKE(long, set_mempolicy)
(UNUSED int mode, const unsigned long *nodes, UNUSED unsigned long count) {
    errno = EINVAL;
    return !nodes || *nodes == 1 ? 0 : -1;
}

FAKE(int, shm_open)(UNUSED const char *name, UNUSED int flags, UNUSED mode_t mode) {
    return memfd_create("posix", MFD_CLOEXEC);
}

FAKE(int, shm_unlink)(UNUSED const char *name) {
    return 0;
}

WRAP(void, process_look)(struct process *process) {
    *process = (struct process){process->pid,
                                process->pid % 3 ? PROCESS_COMPUTING : PROCESS_STOPPED, "trainer"};
}

WRAP(struct memory_room, resources_machine_memory)(void) {
    return (struct memory_room){16 * GIB, 8 * GIB};
}

WRAP(struct memory_room, resources_cgroup_memory)(void) {
    return (struct memory_room){UINT64_MAX, UINT64_MAX};
}

WRAP(uint64_t, resources_memory_limit)(void) {
    return 16 * GIB;
}

WRAP(uint32_t, resources_cpu_quota)(void) {
    return UINT32_MAX;
}

WRAP(uint32_t, resources_usable_cpus)(void) {
    return 2;
}

WRAP(void, resources_find_oom_counter)(UNUSED pid_t pid, struct oom_counter *counter) {
    *counter = (struct oom_counter){0};
}

WRAP(int, process_wait_status)(pid_t pid, UNUSED int pidfd) {
    return pid % 3 - 1;
}

#include "base/resources.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>

#include "base/cleanup.h"
#include "base/macros.h"

static _Thread_local int shortage;

/* Most of the files that are tried do not exist, and that alone means no limit. */
static FILE *open_file(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        shortage = errno;
    return file;
}

/* Reads the number in `column` of the first line that starts with `key`. "max" is no number. */
static bool read_number(const char *directory, const char *name, const char *key, int column,
                        uint64_t *value) {
    char line[PATH_MAX + 64];
    snprintf(line, sizeof line, "%s/%s", directory, name);
    CLEANUP_FCLOSE FILE *file = open_file(line);
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *cursor = line + strlen(key);
        long long number = -1;
        for (int at = 0; at <= column; at++) {
            char *start = cursor;
            number = strtoll(start, &cursor, 10);
            if (cursor == start)
                return false;
        }
        *value = (uint64_t)number;
        return number >= 0;
    }
    return false;
}

static bool lists_controller(char *controllers, const char *wanted) {
    for (const char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, wanted) == 0)
            return true;
    return false;
}

typedef void cgroup_visitor(const char *directory, void *context);

/* Visits a process's cgroup, or for 0 this one's, and its ancestors. In a container the path may
 * not exist, and the mount's root is then the container's own cgroup. */
static void visit_cgroups(pid_t pid, const char *controller, cgroup_visitor *visit, void *context) {
    char line[PATH_MAX - 64];
    snprintf(line, sizeof line, "/proc/%d/cgroup", pid);
    CLEANUP_FCLOSE FILE *file = open_file(pid ? line : "/proc/self/cgroup");
    while (file && fgets(line, sizeof line, file)) {
        char *path = line;
        line[strcspn(line, "\n")] = '\0';
        strsep(&path, ":");
        char *controllers = strsep(&path, ":");
        bool unified = path && !*controllers;
        if (!path || !(unified || lists_controller(controllers, controller)))
            continue;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            char directory[PATH_MAX];
            snprintf(directory, sizeof directory, "/sys/fs/cgroup/%s%s", unified ? "" : controller,
                     path);
            visit(directory, context);
        }
    }
}

struct memory_room resources_machine_memory(void) {
    struct memory_room room = {(uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize(), 0};
    uint64_t kib;
    shortage = 0;
    bool known = read_number("/proc", "meminfo", "MemAvailable:", 0, &kib);
    room.available_bytes = known ? kib * KIB : room.limit_bytes;
    room.shortage = shortage;
    return room;
}

static void lower_memory(const char *directory, void *context) {
    static const struct {
        const char *limit, *usage, *cache[2];
    } versions[] = {
        {"memory.max", "memory.current", {"active_file ", "inactive_file "}},
        {"memory.limit_in_bytes",
         "memory.usage_in_bytes",
         {"total_active_file ", "total_inactive_file "}},
    };
    /* Version 1 spells "no limit" as a number near 2^63. */
    const uint64_t unlimited = UINT64_C(1) << 62;
    struct memory_room *room = context;
    for (size_t version = 0; version < ARRAY_LENGTH(versions); version++) {
        uint64_t limit;
        uint64_t used;
        if (!read_number(directory, versions[version].limit, "", 0, &limit) || limit >= unlimited ||
            !read_number(directory, versions[version].usage, "", 0, &used))
            continue;
        for (size_t kind = 0; kind < 2; kind++) {
            uint64_t cache;
            if (read_number(directory, "memory.stat", versions[version].cache[kind], 0, &cache))
                used -= MIN(used, cache);
        }
        room->limit_bytes = MIN(room->limit_bytes, limit);
        room->available_bytes = MIN(room->available_bytes, limit - MIN(limit, used));
    }
}

struct memory_room resources_cgroup_memory(void) {
    struct memory_room room = {UINT64_MAX, UINT64_MAX};
    shortage = 0;
    visit_cgroups(0, "memory", lower_memory, &room);
    room.shortage = shortage;
    return room;
}

uint64_t resources_memory_limit(void) {
    uint64_t machine = resources_machine_memory().limit_bytes;
    uint64_t cgroup = resources_cgroup_memory().limit_bytes;
    return MIN(machine, cgroup);
}

static void lower_cpus(const char *directory, void *context) {
    uint32_t *cpus = context;
    uint64_t quota;
    uint64_t period = 0;
    if (read_number(directory, "cpu.max", "", 0, &quota))
        read_number(directory, "cpu.max", "", 1, &period);
    else if (read_number(directory, "cpu.cfs_quota_us", "", 0, &quota))
        read_number(directory, "cpu.cfs_period_us", "", 0, &period);
    if (period)
        *cpus = (uint32_t)MIN(*cpus, MAX(divide_up(quota, period), 1));
}

uint32_t resources_cpu_quota(void) {
    uint32_t cpus = UINT32_MAX;
    visit_cgroups(0, "cpu", lower_cpus, &cpus);
    return cpus;
}

uint32_t resources_usable_cpus(void) {
    cpu_set_t allowed;
    bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    uint32_t cpus = (uint32_t)(known ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN));
    uint32_t quota = resources_cpu_quota();
    return MIN(cpus, quota);
}

static bool try_oom_counter(struct oom_counter *counter, const char *directory, const char *name) {
    bool fits = snprintf(counter->path, sizeof counter->path, "%s/%s", directory, name) <
                (int)sizeof counter->path;
    if (!fits || !read_number(directory, name, "oom_kill ", 0, &counter->seen))
        *counter = (struct oom_counter){0};
    return *counter->path;
}

static void take_first_oom_counter(const char *directory, void *context) {
    struct oom_counter *counter = context;
    if (!*counter->path && !try_oom_counter(counter, directory, "memory.events"))
        try_oom_counter(counter, directory, "memory.oom_control");
}

void resources_find_oom_counter(pid_t pid, struct oom_counter *counter) {
    *counter = (struct oom_counter){0};
    if (pid > 0)
        visit_cgroups(pid, "memory", take_first_oom_counter, counter);
    if (!*counter->path)
        try_oom_counter(counter, "/proc", "vmstat");
}

uint64_t resources_oom_kills(const struct oom_counter *counter) {
    uint64_t kills;
    return *counter->path && read_number("", counter->path, "oom_kill ", 0, &kills) ? kills : 0;
}

uint64_t resources_threads(void) {
    uint64_t threads;
    return read_number("/proc/self", "status", "Threads:", 0, &threads) ? threads : 0;
}

bool resources_is_readable(const void *address) {
    char byte;
    struct iovec to = {&byte, 1};
    struct iovec from = {(void *)address, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

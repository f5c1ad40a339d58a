/* Checks of the daemons, and of what the kernel allows them and this process. */
#include <sched.h>
#include <string.h>
#include <sys/resource.h>

#include "base/cleanup.h"
#include "base/resources.h"
#include "base/version.h"
#include "cli/doctor/checks.h"
#include "cli/monitor/format.h"
#include "proto/endpoint.h"
#include "proto/launch.h"
#include "proto/lookup/installation.h"
#include "shm/segment.h"
#include "shm/wait_ring.h"

enum { ENOUGH_DESCRIPTORS = 4096 };

#define ENOUGH_LOCKED_BYTES GIB

void check_daemons(const json_t *report) {
    FOR_EACH_AT (daemon, report, "daemons") {
        if (has_field(daemon, "error")) {
            print_finding(HEALTH_FAIL, "daemon", "at %s: %s", text_at(daemon, "socket"),
                          text_at(daemon, "error"));
            print_remedy(
                "see 'systemctl status gradbus' and 'journalctl -u gradbus'; restart it, or "
                "unset GRADBUS_SOCKET");
            continue;
        }
        bool is_same = strcmp(text_at(daemon, "release"), VERSION_TEXT) == 0;
        print_finding(is_same ? HEALTH_OK : HEALTH_WARN, "daemon",
                      "gradbusd %s (pid %lld) answers at %s", text_at(daemon, "release"),
                      integer_at(daemon, "pid"), text_at(daemon, "socket"));
        print_remedy("this command is " VERSION_TEXT
                     "; if a job needs what only one of them has, upgrade the other");
    }
    if (count_at(report, "daemons"))
        return;
    char users[ADDRESS_BYTES];
    bool is_users = endpoint_of_user_service(users) && installation_exists(users);
    if (is_users || installation_exists(SYSTEM_SOCKET)) {
        print_finding(HEALTH_FAIL, "daemon", "the service at %s is down, so jobs wait for it",
                      is_users ? users : SYSTEM_SOCKET);
        print_remedy(
            "see 'systemctl%s status gradbus gradbus.socket', and start them; or disable them, "
            "and remove that socket",
            is_users ? " --user" : "");
        return;
    }
    char path[PATH_MAX];
    if (launch_locate_daemon(path)) {
        print_finding(HEALTH_OK, "daemon", "none is running, so each job will start %s for itself",
                      path);
        return;
    }
    print_finding(HEALTH_FAIL, "daemon", "none is running, and there is no %s to start", path);
    print_remedy("install gradbus again, or name the program in GRADBUS_DAEMON");
}

void check_io_uring(const json_t *report) {
    int failure = -wait_ring_probe();
    FOR_EACH_DAEMON (daemon, report) {
        bool has_loop = strcmp(text_at(daemon, "loop"), "io_uring") == 0;
        bool has_waits = strcmp(text_at(daemon, "waits"), "io_uring") == 0;
        print_finding(has_loop && has_waits && !failure ? HEALTH_OK : HEALTH_WARN, "io_uring",
                      "the daemon (pid %lld) runs on %s; its engines sleep %s, and ranks that are "
                      "started here %s",
                      integer_at(daemon, "pid"), text_at(daemon, "loop"),
                      has_waits ? "in io_uring" : "behind its loop",
                      has_waits && !failure ? "in io_uring" : "on plain futexes");
    }
    if (!has_finding_on("io_uring"))
        print_finding(failure ? HEALTH_WARN : HEALTH_OK, "io_uring", "ranks would sleep %s%s",
                      failure ? "on plain futexes: " : "in io_uring",
                      failure ? strerror(failure) : "");
    print_remedy(
        "all works without it, but engines wake later, and a daemon's death takes up to 50 "
        "ms to notice; it needs Linux 6.7, a seccomp profile that allows it, and "
        "kernel.io_uring_disabled=0");
}

void check_huge_pages(void) {
    struct segment segment = SEGMENT_NONE;
    bool has_them =
        segment_create(&segment, "gradbus-doctor", HUGE_PAGE_BYTES, GRADBUS_BACKING_MEMFD) == 0 &&
        segment_prefer_huge_pages(&segment, 0, HUGE_PAGE_BYTES);
    segment_deinit(&segment);
    print_finding(has_them ? HEALTH_OK : HEALTH_WARN, "huge pages", "shared memory %s",
                  has_them ? "gets them" : "gets none, so large operations are slower");
    print_remedy("they need Linux 6.1, free memory, and a "
                 "/sys/kernel/mm/transparent_hugepage/shmem_enabled other than deny");
}

static void check_process_limits(const char *whose, double descriptors, double locked_bytes) {
    if (descriptors < ENOUGH_DESCRIPTORS) {
        print_finding(HEALTH_WARN, "limits", "%s may open only %.0f descriptors", whose,
                      descriptors);
        print_remedy("raise ulimit -n, or LimitNOFILE= in the unit, to %d or more",
                     ENOUGH_DESCRIPTORS);
    }
    if (locked_bytes < (double)ENOUGH_LOCKED_BYTES && access("/dev/infiniband", F_OK) == 0) {
        print_finding(HEALTH_WARN, "limits", "%s may lock only %s, and RDMA needs more", whose,
                      text_of_size((uint64_t)locked_bytes).chars);
        print_remedy("set ulimit -l unlimited, or LimitMEMLOCK=infinity in the unit");
    }
}

static void check_use(const json_t *owner, const char *whose, const char *key,
                      const char *setting) {
    const json_t *use = json_object_get(owner, key);
    if (!number_at(use, "limit") || number_at(use, "used") < 0.9 * number_at(use, "limit"))
        return;
    print_finding(HEALTH_WARN, "limits", "%s has %s at %s", whose, key,
                  format_use(owner, key).chars);
    print_remedy("end a job, or raise %s in the daemon's configuration and reload it", setting);
}

static double limit_at(const json_t *daemon, const char *key) {
    const json_t *limits = json_object_get(daemon, "limits");
    return has_field(limits, key) ? number_at(limits, key) : (double)UINT64_MAX;
}

void check_limits(const json_t *report) {
    static const char *const keys[] = {"host_memory", "gpu_memory", "connections", "groups",
                                       "descriptors"};
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    struct rlimit locked = files;
    getrlimit(RLIMIT_NOFILE, &files);
    getrlimit(RLIMIT_MEMLOCK, &locked);
    if (!count_at(report, "daemons"))
        check_process_limits("a job's own daemon", (double)files.rlim_max, (double)locked.rlim_cur);
    FOR_EACH_DAEMON (daemon, report) {
        check_process_limits("the daemon", limit_at(daemon, "descriptors"),
                             limit_at(daemon, "locked_bytes"));
        check_use(daemon, "the daemon", "host_memory", "memory-limit");
        FOR_EACH_AT (user, daemon, "users")
            for (size_t index = 0; index < ARRAY_LENGTH(keys); index++)
                check_use(user, text_at(user, "user"), keys[index], "the quota");
    }
    if (!has_finding_on("limits"))
        print_finding(HEALTH_OK, "limits", "descriptors, locked memory and quotas leave room");
}

static void check_quota_of(const char *whose, double quota, long cpus) {
    if (quota >= (double)cpus)
        return;
    print_finding(HEALTH_WARN, "CPU quota",
                  "%s may use only %.0f of %ld CPUs, and is throttled beyond that", whose, quota,
                  cpus);
    print_remedy(
        "give it whole CPUs (cpuset, AllowedCPUs=) in place of a quota (--cpus, CPUQuota=)");
}

void check_cpu_quota(const json_t *report) {
    cpu_set_t allowed;
    long cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                    : sysconf(_SC_NPROCESSORS_ONLN);
    check_quota_of("this process", resources_cpu_quota(), cpus);
    FOR_EACH_DAEMON (daemon, report)
        check_quota_of("the daemon", limit_at(daemon, "cpu_quota"), cpus);
    if (!has_finding_on("CPU quota"))
        print_finding(HEALTH_OK, "CPU quota", "none is below the %ld CPUs at hand", cpus);
}

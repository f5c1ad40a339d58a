#include "proto/lookup/identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/environment.h"
#include "base/hash.h"
#include "base/parse.h"
#include "base/rank_set.h"
#include "proto/cluster_request.h"

enum { MOST_MARKS = 5 };

struct launcher {
    const char *name, *rank, *size;
    /* Variables that are the same on all ranks and together tell one launch from any other. */
    const char *marks[MOST_MARKS];
    const char *local_size;
    /* A further mark, which each machine of a launch counts for itself. */
    const char *local_mark;
};

/* Innermost first, since launchers nest. torchrun's run id may be "none", but no two launches share
 * a master's port. */
static const struct launcher launchers[] = {
    {"gradbus", "GRADBUS_RANK", "GRADBUS_WORLD_SIZE", {NULL}},
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
     "LOCAL_WORLD_SIZE",
     "TORCHELASTIC_RESTART_COUNT"},
    {"openmpi",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri"},
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"pmi", "PMI_RANK", "PMI_SIZE", {"PMI_JOBID", "PMI_KVSNAME"}, "MPI_LOCALNRANKS"},
    {"slurm",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"}},
    {"slurm",
     "SLURM_PROCID",
     "SLURM_NTASKS",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"}},
};

static const struct launcher *find_launcher(size_t first) {
    for (size_t index = first; index < ARRAY_LENGTH(launchers); index++)
        if (environment_text(launchers[index].rank) && environment_text(launchers[index].size))
            return &launchers[index];
    return NULL;
}

/* Jobs are known by name throughout a cluster, whose machines repeat each other's pids and ports.
 * The boot id is the same in all of a machine's containers, unlike the host name. */
static uint64_t hash_machine(uint64_t hash) {
    char machine[256] = "";
    CLEANUP_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, machine, sizeof machine - 1) <= 0)
        gethostname(machine, sizeof machine - 1);
    return hash_text(hash, machine);
}

enum extent { EXTENT_UNKNOWN, EXTENT_ONE_MACHINE, EXTENT_MANY_MACHINES };

static bool is_loopback(const char *host) {
    return strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "::1") == 0 ||
           strcmp(host, "0.0.0.0") == 0 || strncmp(host, "localhost", strlen("localhost")) == 0;
}

static enum extent extent_of(const struct launcher *launcher) {
    const char *local_size = launcher->local_size ? environment_text(launcher->local_size) : NULL;
    const char *size = environment_text(launcher->size);
    if (local_size && size)
        return strcmp(local_size, size) == 0 ? EXTENT_ONE_MACHINE : EXTENT_MANY_MACHINES;
    const char *master = environment_text("MASTER_ADDR");
    bool is_torchrun = strcmp(launcher->name, "torchrun") == 0;
    return is_torchrun && master && is_loopback(master) ? EXTENT_ONE_MACHINE : EXTENT_UNKNOWN;
}

/* A pid, with its namespace, since containers that share a daemon all count from 1. */
static void name_after_process(char job[static NAME_BYTES], const char *kind, pid_t pid) {
    struct stat namespace = {0};
    stat("/proc/self/ns/pid", &namespace);
    snprintf(job, NAME_BYTES, "%s-%d-%jx-%016" PRIx64, kind, pid, (uintmax_t) namespace.st_ino,
             hash_machine(HASH_SEED));
}

/* MPICH's launcher names no job, but gives each rank a socket to the same process. */
static pid_t find_pmi_server(void) {
    const char *text = environment_text("PMI_FD");
    int64_t fd;
    struct ucred peer = {0};
    socklen_t bytes = sizeof peer;
    if (text && parse_integer("PMI_FD", text, 0, INT32_MAX, &fd) == 0)
        getsockopt((int)fd, SOL_SOCKET, SO_PEERCRED, &peer, &bytes);
    return peer.pid ? peer.pid : getppid();
}

static bool name_after_marks(char job[static NAME_BYTES], const struct launcher *launcher) {
    uint64_t hash = HASH_SEED;
    bool is_marked = false;
    for (const char *const *mark = launcher->marks; *mark; mark++) {
        const char *value = environment_text(*mark);
        hash = hash_text(hash, value ? value : "");
        is_marked |= value != NULL;
    }
    enum extent extent = extent_of(launcher);
    const char *local = launcher->local_mark ? environment_text(launcher->local_mark) : NULL;
    if (local && extent != EXTENT_MANY_MACHINES) {
        hash = hash_text(hash, local);
        is_marked = true;
    }
    if (extent == EXTENT_ONE_MACHINE)
        hash = hash_machine(hash);
    snprintf(job, NAME_BYTES, "%s-%016" PRIx64, launcher->name, hash);
    return is_marked;
}

/* On several machines, MPICH's ranks have only their cluster in common. */
static void name_unmarked_pmi(char job[static NAME_BYTES], const struct launcher *launcher) {
    char coordinator[ERROR_TEXT_BYTES] = "";
    cluster_request_read_environment(coordinator, sizeof coordinator);
    if (*coordinator && extent_of(launcher) != EXTENT_ONE_MACHINE)
        snprintf(job, NAME_BYTES, "pmi-%016" PRIx64, hash_text(HASH_SEED, coordinator));
    else
        name_after_process(job, "pmi", find_pmi_server());
}

int identity_job(char job[static NAME_BYTES]) {
    const char *named = environment_text("GRADBUS_JOB");
    if (named && snprintf(job, NAME_BYTES, "%s", named) >= NAME_BYTES)
        return ERROR(GRADBUS_EINVAL, "GRADBUS_JOB is longer than %d bytes", NAME_BYTES - 1);
    const struct launcher *launcher = find_launcher(1);
    if (named || (launcher && name_after_marks(job, launcher)))
        return 0;
    if (launcher && environment_text("PMI_RANK")) {
        name_unmarked_pmi(job, launcher);
        return 0;
    }
    int32_t rank;
    int32_t size;
    int status = identity_rank(&rank, &size);
    if (status == 0 && size > 1)
        return ERROR(
            GRADBUS_EINVAL,
            "this is rank %d of %d, but nothing names its job; give all its ranks the same "
            "GRADBUS_JOB, or start them with gradbus run",
            rank, size);
    name_after_process(job, "process", getpid());
    return status;
}

bool identity_is_on_one_machine(void) {
    const struct launcher *launcher = find_launcher(1);
    return launcher && extent_of(launcher) == EXTENT_ONE_MACHINE;
}

bool identity_is_confined(const char *job) {
    char own[NAME_BYTES];
    ERROR_KEEP();
    return !environment_text("GRADBUS_JOB") && identity_job(own) == 0 && strcmp(own, job) == 0 &&
           (!find_launcher(1) || identity_is_on_one_machine());
}

int identity_rank(int32_t *rank, int32_t *size) {
    if (!environment_text("GRADBUS_RANK") != !environment_text("GRADBUS_WORLD_SIZE"))
        return ERROR(GRADBUS_EINVAL, "set both GRADBUS_RANK and GRADBUS_WORLD_SIZE, or neither");
    const struct launcher *launcher = find_launcher(0);
    int64_t found_rank = 0;
    int64_t found_size = 1;
    int status = 0;
    if (launcher)
        status = parse_integer(launcher->size, environment_text(launcher->size), 1, MAX_RANKS,
                               &found_size);
    if (launcher && status == 0)
        status = parse_integer(launcher->rank, environment_text(launcher->rank), 0, found_size - 1,
                               &found_rank);
    *rank = (int32_t)found_rank;
    *size = (int32_t)found_size;
    return status;
}

/* Checks of the GPUs, as this process sees them. */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/driver.h"
#include "base/environment.h"
#include "base/nccl_library.h"
#include "cli/doctor/checks.h"
#include "cli/doctor/gpu_engine.h"

/* Returns how many GPUs can be used. */
static int check_driver(CUdevice devices[static MAX_GPUS]) {
    int count = 0;
    int version = 0;
    char name[128] = "";
    int status = driver_start();
    if (status == 0)
        status = DRIVER(cuDeviceGetCount, &count);
    count = MIN(count, MAX_GPUS);
    for (int ordinal = 0; status == 0 && ordinal < count; ordinal++)
        status = DRIVER(cuDeviceGet, &devices[ordinal], ordinal);
    if (status == 0)
        status = count ? DRIVER(cuDeviceGetName, name, sizeof name, devices[0])
                       : ERROR(GRADBUS_EDEVICE, "it sees no GPU");
    if (status == 0)
        status = DRIVER(cuDriverGetVersion, &version);
    if (status == 0) {
        print_finding(HEALTH_OK, "driver", "CUDA %d.%d, with %d of %s", version / 1000,
                      version % 1000 / 10, count, name);
        return count;
    }
    bool is_expected = driver.cuInit || access("/dev/nvidiactl", F_OK) == 0;
    print_finding(is_expected ? HEALTH_FAIL : HEALTH_SKIP, "driver", "%s", error_text());
    print_remedy("install a driver for CUDA %d.0 or later, and check nvidia-smi and "
                 "CUDA_VISIBLE_DEVICES",
                 CUDA_VERSION / 1000);
    return 0;
}

static bool check_peer_access(const CUdevice *devices, int count) {
    for (int from = 0; from < count; from++) {
        for (int to = 0; to < count; to++) {
            int can = from == to;
            if (can ||
                (DRIVER(cuDeviceCanAccessPeer, &can, devices[from], devices[to]) == 0 && can))
                continue;
            print_finding(HEALTH_WARN, "peer access",
                          "GPU %d cannot reach GPU %d's memory, so their data is copied", from, to);
            print_remedy(
                "see 'nvidia-smi topo -p2p r'; turn PCIe ACS off, or keep a job to GPUs that "
                "reach each other");
            return false;
        }
    }
    print_finding(count > 1 ? HEALTH_OK : HEALTH_SKIP, "peer access", "%s",
                  count > 1 ? "every GPU reaches every other" : "it needs two GPUs");
    return true;
}

/* Returns whether it is running. */
static bool check_mps(CUdevice device, bool has_service) {
    const char *folder = environment_text("CUDA_MPS_PIPE_DIRECTORY");
    char control[PATH_MAX];
    snprintf(control, sizeof control, "%s/control", folder ? folder : "/tmp/nvidia-mps");
    int mode = CU_COMPUTEMODE_DEFAULT;
    driver.cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
    if (access(control, F_OK) < 0) {
        bool is_needed = mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
        print_finding(is_needed ? HEALTH_FAIL : HEALTH_WARN, "MPS", "it is not running, so %s",
                      is_needed ? "the worker cannot share a GPU in exclusive-process mode"
                                : "calls wait for the trainers' time slices");
        print_remedy("use 'gradbus run --mps', or run 'nvidia-cuda-mps-control -d' before the job "
                     "and its daemon start");
        return false;
    }
    if (has_service) {
        print_finding(
            HEALTH_WARN, "MPS",
            "it serves one user at a time by default, and the daemon's workers are another "
            "user's");
        print_remedy("start MPS with -multiuser-server, or give the job its own daemon with "
                     "GRADBUS_EMBEDDED=1");
        return true;
    }
    print_finding(HEALTH_OK, "MPS", "its control socket is %s", control);
    return true;
}

static bool is_on_own_path(const char *library) {
    const char *path = environment_text("LD_LIBRARY_PATH");
    const char *slash = strrchr(library, '/');
    return strstr(library, "/nvidia/nccl/lib/") ||
           (path && slash && memmem(path, strlen(path), library, (size_t)(slash - library)));
}

/* Returns whether the nccl engine can use it. */
static bool check_nccl(bool is_in_cluster, bool has_service) {
    struct nccl_library nccl;
    bool loads = nccl_library_open(&nccl) == 0;
    if (!loads)
        print_finding(is_in_cluster ? HEALTH_FAIL : HEALTH_WARN, "NCCL",
                      "GPU jobs cannot span nodes, since %s", error_text());
    else if (has_service && is_on_own_path(nccl.path))
        print_finding(HEALTH_WARN, "NCCL",
                      "%s was found through your environment, which the service does not have",
                      nccl.path);
    else
        print_finding(HEALTH_OK, "NCCL", "%d.%d.%d, at %s", nccl.version / 10000,
                      nccl.version / 100 % 100, nccl.version % 100, nccl.path);
    print_remedy("put NCCL 2.22 or later on the daemon's library path");
    return loads && nccl.version >= LEAST_NCCL_ENGINE_VERSION;
}

void check_gpus(const json_t *report, bool is_in_cluster) {
    bool has_service = false;
    FOR_EACH_DAEMON (daemon, report)
        has_service |= !has_field(daemon, "is_private") && integer_at(daemon, "uid") != geteuid();
    CUdevice devices[MAX_GPUS] = {0};
    int count = check_driver(devices);
    struct node_facts facts = {.has_peer_access = check_peer_access(devices, count)};
    if (count) {
        facts.has_mps = check_mps(devices[0], has_service);
        facts.has_nccl = check_nccl(is_in_cluster, has_service);
        check_gpu_engine(facts, is_in_cluster);
    } else {
        print_finding(HEALTH_SKIP, "MPS", "it needs a GPU");
        print_finding(HEALTH_SKIP, "NCCL", "it needs a GPU");
        print_finding(HEALTH_SKIP, "GPU engine", "it needs a GPU");
    }
}

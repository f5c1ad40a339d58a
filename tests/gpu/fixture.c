#include "tests/gpu/fixture.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "base/error.h"
#include "base/nccl_library.h"

enum { MOST_VARIABLES = 16, EXIT_SKIPPED = 77 };

static struct machine {
    CUresult started;
    int gpus;
    char name[128];
} * machine;

static char folder[64];
static const char *variables[MOST_VARIABLES];
static size_t variable_count;

static void probe(void) {
    CUdevice device;
    machine->started = cuInit(0);
    if (machine->started == CUDA_SUCCESS && cuDeviceGet(&device, 0) == CUDA_SUCCESS) {
        CU(cuDeviceGetCount(&machine->gpus));
        CU(cuDeviceGetName(machine->name, sizeof machine->name, device));
    }
}

void fixture_begin(int argc, char **argv) {
    setenv("CUDASIM_MULTIPROCESSORS", "132", 0); /* so that kernels get all their blocks */
    machine =
        mmap(NULL, sizeof *machine, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t pid = fork();
    if (pid == 0) {
        probe();
        _exit(0);
    }
    waitpid(pid, NULL, 0);
    if (!machine->gpus) {
        printf("skipped: the driver finds no GPU (cuInit gave %d)\n", (int)machine->started);
        exit(EXIT_SKIPPED);
    }
    printf("GPUs: %d, the first being %s\n", machine->gpus, machine->name);
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    struct nccl_library nccl;
    if (fixture_uses_nccl_engine() &&
        (nccl_library_open(&nccl) < 0 ||
         nccl_library_require(&nccl, LEAST_NCCL_ENGINE_VERSION, "the nccl engine") < 0)) {
        printf("skipped: %s\n", error_text());
        exit(EXIT_SKIPPED);
    }
}

bool fixture_is_simulated(void) {
    return strstr(machine->name, "simulated") != NULL;
}

void fixture_need_simulator(const char *why) {
    if (fixture_is_simulated())
        return;
    SKIP("only the simulator can %s", why);
}

void fixture_need_gpus(int count) {
    if (machine->gpus >= count)
        return;
    SKIP("this needs %d GPUs, and the machine has %d", count, machine->gpus);
}

void fixture_need_nccl(void) {
    if (nccl_library_open(&(struct nccl_library){0}) == 0)
        return;
    SKIP("%s", error_text());
}

static bool uses_worker(void) {
    const char *engine = getenv("GRADBUS_GPU_ENGINE");
    return !engine || strcmp(engine, "worker") == 0;
}

bool fixture_uses_nccl_engine(void) {
    const char *engine = getenv("GRADBUS_GPU_ENGINE");
    return engine && strcmp(engine, "nccl") == 0;
}

void fixture_need_recoverable_mismatch(void) {
    if (fixture_uses_nccl_engine())
        SKIP("under the nccl engine, a mismatch of calls that do not block fails the group");
}

void fixture_need_worker(const char *why) {
    if (uses_worker())
        return;
    SKIP("only the worker engine %s", why);
}

int fixture_call_number(int nth) {
    enum { RANKS_SET_UP_CALLS = 6, NCCL_SET_UP_CALLS = 5 };
    if (fixture_uses_nccl_engine())
        return nth + NCCL_SET_UP_CALLS;
    return nth + (uses_worker() ? 0 : RANKS_SET_UP_CALLS);
}

void fixture_setenv(const char *name, const char *value) {
    setenv(name, value, 1);
    for (size_t index = 0; index < variable_count; index++)
        if (strcmp(variables[index], name) == 0)
            return;
    REQUIRE(variable_count < MOST_VARIABLES);
    variables[variable_count++] = name;
}

const char *fixture_path(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

size_t fixture_count_calls(const char *function) {
    FILE *calls = fopen(fixture_path("calls"), "r");
    size_t count = 0;
    char line[64];
    while (calls && fgets(line, sizeof line, calls))
        count += strncmp(line, function, strlen(function)) == 0;
    if (calls)
        fclose(calls);
    return count;
}

static const char *staging_flag(void) {
    static char staging[40];
    snprintf(staging, sizeof staging, "--gpu-staging=%zu", FIXTURE_STAGING_BYTES);
    return staging;
}

static void start_daemon(const char *flag) {
    daemon_start(staging_flag(), flag);
}

void fixture_restart_daemon(const char *flag) {
    daemon_stop();
    start_daemon(flag);
}

void fixture_restart_daemon_with(const char *name, const char *value) {
    setenv(name, value, 1);
    fixture_restart_daemon(NULL);
    unsetenv(name);
}

static void begin_test(void) {
    strcpy(folder, "/tmp/gradbus-gpu-XXXXXX"); // NOLINT(clang-analyzer-security.insecureAPI.strcpy)
    REQUIRE(mkdtemp(folder));
    fixture_setenv("CUDASIM_VIOLATIONS", fixture_path("violations"));
    fixture_setenv("NCCL_SOCKET_IFNAME", "lo");
    fixture_setenv("NCCL_IB_DISABLE", "1");
}

static void end_test(void) {
    char violations[1024] = "";
    int fd = open(fixture_path("violations"), O_RDONLY);
    REQUIRE_THAT(read(fd, violations, sizeof violations - 1) <= 0, "%s", violations);
    close(fd);
    glob_t found = {0};
    glob(fixture_path("*"), 0, NULL, &found);
    for (size_t index = 0; index < found.gl_pathc; index++)
        unlink(found.gl_pathv[index]);
    globfree(&found);
    rmdir(folder);
    while (variable_count)
        unsetenv(variables[--variable_count]);
}

int fixture_set_up(UNUSED void **state) {
    harness_prepare();
    begin_test();
    start_daemon(NULL);
    return 0;
}

int fixture_tear_down(UNUSED void **state) {
    daemon_stop();
    end_test();
    return 0;
}

int fixture_set_up_nodes(void **state) {
    nodes_set_up(state);
    begin_test();
    return 0;
}

int fixture_tear_down_nodes(void **state) {
    nodes_tear_down(state);
    end_test();
    return 0;
}

void fixture_start_nodes(int count) {
    nodes_start(count, staging_flag());
}

void expect_cuda(CUresult result, const char *file, int line) {
    REQUIRE_THAT(result == CUDA_SUCCESS, "%s:%d: CUDA error %d", file, line, (int)result);
}

CUstream stream_new(void) {
    CUstream stream;
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

/* NCCL lets ranks share a GPU only if it takes them for different hosts. */
static void prepare_for_nccl(const struct rank *self, int ordinal) {
    char host[16];
    snprintf(host, sizeof host, "%d", getpid());
    if (self->size > machine->gpus || ordinal != self->index)
        setenv("NCCL_HOSTID", host, 0);
    setenv("NCCLSIM_GATED", "1", 0);
}

struct rank_gpu rank_gpu_take_on(const struct rank *self, int ordinal) {
    if (fixture_uses_nccl_engine())
        prepare_for_nccl(self, ordinal);
    struct rank_gpu rank_gpu = {self, ordinal};
    CUdevice device;
    CU(cuInit(0));
    CU(cuDeviceGet(&device, ordinal));
    CU(cuDevicePrimaryCtxRetain(&rank_gpu.context, device));
    CU(cuCtxSetCurrent(rank_gpu.context));
    rank_gpu.stream = stream_new();
    rank_gpu.on_stream =
        (gradbus_call){sizeof(gradbus_call), GRADBUS_CALL_STREAM, .stream = rank_gpu.stream};
    return rank_gpu;
}

struct rank_gpu rank_gpu_take(const struct rank *self) {
    int count;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&count));
    return rank_gpu_take_on(self, self->index % count);
}

void *pinned_new(size_t bytes) {
    void *memory;
    CU(cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    memset(memory, 0, bytes);
    return memory;
}

char *device_new(const struct rank_gpu *rank_gpu, size_t bytes, bool is_ordinary) {
    union {
        CUdeviceptr address;
        void *pointer;
    } memory;
    if (!is_ordinary) {
        OK(gradbus_alloc(rank_gpu->self->client, bytes, rank_gpu->ordinal, &memory.pointer));
        return memory.pointer;
    }
    CU(cuMemAlloc(&memory.address, bytes));
    CU(cuMemsetD8Async(memory.address, 0, bytes, rank_gpu->stream));
    CU(cuStreamSynchronize(rank_gpu->stream));
    return memory.pointer;
}

void copy_async(void *to, const void *from, size_t bytes, CUstream stream) {
    CU(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream));
}

struct vector vector_new(const struct rank_gpu *rank_gpu, size_t count, bool is_ordinary) {
    size_t bytes = count * sizeof(float);
    struct vector vector = {(float *)device_new(rank_gpu, bytes, is_ordinary), pinned_new(bytes),
                            pinned_new(bytes), count};
    for (size_t index = 0; index < count; index++)
        vector.input[index] = (float)((size_t)rank_gpu->self->index + index % 251);
    return vector;
}

void vector_upload(const struct vector *vector, CUstream stream) {
    copy_async(vector->device, vector->input, vector->count * sizeof(float), stream);
}

int vector_sum(gradbus_group *group, const struct vector *vector, const gradbus_call *call) {
    return gradbus_allreduce(group, vector->device, vector->device, vector->count, GRADBUS_F32,
                             GRADBUS_SUM, call);
}

void vector_download(const struct vector *vector, CUstream stream) {
    copy_async(vector->output, vector->device, vector->count * sizeof(float), stream);
}

void vector_check(const struct vector *vector, CUstream stream, int ranks) {
    CU(cuStreamSynchronize(stream));
    size_t size = (size_t)ranks;
    for (size_t index = 0; index < vector->count; index++) {
        size_t expected = size * (size - 1) / 2 + size * (index % 251);
        REQUIRE_THAT(vector->output[index] == (float)expected, "element %zu is wrong: %g, not %zu",
                     index, (double)vector->output[index], expected);
    }
    memset(vector->output, 0, vector->count * sizeof(float));
}

int vector_round_trip(const struct rank_gpu *rank_gpu, gradbus_group *group,
                      const struct vector *vector) {
    vector_upload(vector, rank_gpu->stream);
    int status = vector_sum(group, vector, &rank_gpu->on_stream);
    vector_download(vector, rank_gpu->stream);
    if (status == 0)
        status =
            gradbus_sync_channel(group, &(gradbus_call){.channel = rank_gpu->on_stream.channel});
    CU(cuStreamSynchronize(rank_gpu->stream));
    if (status == 0)
        vector_check(vector, rank_gpu->stream, gradbus_size(group));
    return status;
}

void vector_sum_and_leave(const struct rank_gpu *rank_gpu, const struct vector *vector,
                          int groups) {
    for (int count = 0; count < groups; count++) {
        gradbus_group *group;
        OK(gradbus_split(rank_gpu->self->group, 0, 0, &group, NULL));
        OK(vector_round_trip(rank_gpu, group, vector));
        gradbus_leave(group);
    }
}

/* The word holds how often the gate has been opened. */
struct gate gate_new(void) {
    struct gate gate = {pinned_new(sizeof *gate.word)};
    CU(cuMemHostGetDevicePointer(&gate.address, (void *)gate.word, 0));
    return gate;
}

void gate_close(const struct gate *gate, CUstream stream) {
    CU(cuStreamWaitValue32(stream, gate->address, *gate->word + 1, CU_STREAM_WAIT_VALUE_GEQ));
}

void gate_open(const struct gate *gate) {
    ++*gate->word;
}

/* What the GPU tests share. They run on the simulator and on real GPUs alike.
 *
 * The test's own process never starts the driver, since it forks the ranks.
 */
#pragma once

#include <cuda.h>

#include "tests/system/nodes.h"

/* The daemon's staging memory is this small so that modest sizes take several rounds. */
#define FIXTURE_STAGING_BYTES (256 * KIB)

#define GPU_TEST(name) cmocka_unit_test_setup_teardown(name, fixture_set_up, fixture_tear_down)
int fixture_set_up(void **state);
/* Also requires that the simulator has seen no violation in any process. */
int fixture_tear_down(void **state);

/* The same for a test that starts a cluster. Its daemons share this machine's GPUs. */
#define GPU_NODES_TEST(name) \
    cmocka_unit_test_setup_teardown(name, fixture_set_up_nodes, fixture_tear_down_nodes)
int fixture_set_up_nodes(void **state);
int fixture_tear_down_nodes(void **state);
void fixture_start_nodes(int count);

/* Exits with 77 if there is no GPU. An argument selects tests by a pattern. */
void fixture_begin(int argc, char **argv);
bool fixture_is_simulated(void);
/* Each skips the test, saying why, unless it can run. */
void fixture_need_simulator(const char *why);
void fixture_need_gpus(int count);
void fixture_need_nccl(void);
void fixture_need_worker(const char *why);
void fixture_need_recoverable_mismatch(void);
bool fixture_uses_nccl_engine(void);
/* The number that errors give to a channel's nth call, since an engine's set-up takes some. */
int fixture_call_number(int nth);

/* Sets a variable for the daemon and the ranks that start between now and the test's end. */
void fixture_setenv(const char *name, const char *value);
/* `flag` may be NULL. */
void fixture_restart_daemon(const char *flag);
/* The same, with a variable that only the daemon and its workers get. */
void fixture_restart_daemon_with(const char *name, const char *value);
/* A path in the test's own folder, which starts empty. */
const char *fixture_path(const char *name);
/* Of functions whose names start so, in the path "calls", once CUDASIM_CALLS has named that. */
size_t fixture_count_calls(const char *function);

void expect_cuda(CUresult result, const char *file, int line);
#define CU(call) expect_cuda(call, __FILE__, __LINE__)

/* A rank's GPU, whose context is current, and a stream there. */
struct rank_gpu {
    const struct rank *self;
    int ordinal;
    CUcontext context;
    CUstream stream;
    gradbus_call on_stream;
};

/* Assigns ranks to the GPUs in turn. */
struct rank_gpu rank_gpu_take(const struct rank *self);
struct rank_gpu rank_gpu_take_on(const struct rank *self, int ordinal);
CUstream stream_new(void);
void *pinned_new(size_t bytes);
char *device_new(const struct rank_gpu *rank_gpu, size_t bytes, bool is_ordinary);
void copy_async(void *to, const void *from, size_t bytes, CUstream stream);

/* Floats on the GPU, with pinned copies of what goes in and of what came out. */
struct vector {
    float *device, *input, *output;
    size_t count;
};

/* Element i of the input is rank + i % 251. The device's copy is zeroed. */
struct vector vector_new(const struct rank_gpu *rank_gpu, size_t count, bool is_ordinary);
void vector_upload(const struct vector *vector, CUstream stream);
int vector_sum(gradbus_group *group, const struct vector *vector, const gradbus_call *call);
void vector_download(const struct vector *vector, CUstream stream);
/* Waits for the stream, and requires the sum of that many ranks' inputs in the output. */
void vector_check(const struct vector *vector, CUstream stream, int ranks);
/* Uploads, sums, downloads and checks, on the rank's stream. Checks only if the call and the
 * channel report success. */
int vector_round_trip(const struct rank_gpu *rank_gpu, gradbus_group *group,
                      const struct vector *vector);
/* A round trip in each of `groups` new groups, which the rank leaves as soon as it has its
 * result. */
void vector_sum_and_leave(const struct rank_gpu *rank_gpu, const struct vector *vector, int groups);

/* A closed gate blocks a stream. The driver's set-up calls may wait for that stream, so make them
 * first. */
struct gate {
    _Atomic uint32_t *word;
    CUdeviceptr address;
};

struct gate gate_new(void);
void gate_close(const struct gate *gate, CUstream stream);
void gate_open(const struct gate *gate);

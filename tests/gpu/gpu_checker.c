#include "tests/gpu/gpu_checker.h"

enum ordering { ON_STREAM, WITH_REQUEST, ON_CHANNEL, ON_CHANNEL_AFTER_STREAM, BLOCKING, ORDERINGS };

static char *device_copy_of(const struct gpu_checker *gpu, char *host) {
    uintptr_t offset = (uintptr_t)host - (uintptr_t)gpu->checker.daemon_memory;
    return offset < 2 * gpu->checker.half_bytes
               ? gpu->daemon_copy + offset
               : gpu->ordinary_copy + (host - gpu->checker.ordinary_memory);
}

static void copy_areas(const struct gpu_checker *gpu, const struct attempt *attempt, bool uploads,
                       CUstream stream) {
    for (size_t area = 0; area < 2; area++) {
        char *host = attempt->areas[area] - GUARD_BYTES;
        char *on_gpu = device_copy_of(gpu, host);
        copy_async(uploads ? on_gpu : host, uploads ? host : on_gpu,
                   attempt->area_bytes + 2 * (size_t)GUARD_BYTES, stream);
    }
}

/* The copies both ways are asynchronous, so only the streams' order makes the result right. */
static void perform(const struct checker *checker, const struct attempt *attempt, uint64_t *rng) {
    const struct gpu_checker *gpu = CONTAINER_OF(checker, struct gpu_checker, checker);
    enum ordering ordering = (enum ordering)random_below(rng, ORDERINGS);
    CUstream stream = ordering == BLOCKING ? CU_STREAM_LEGACY : gpu->rank_gpu.stream;
    struct attempt on_gpu = *attempt;
    on_gpu.send = device_copy_of(gpu, attempt->send);
    on_gpu.recv = device_copy_of(gpu, attempt->recv);
    gradbus_request *request = NULL;
    gradbus_call on_stream = gpu->rank_gpu.on_stream;
    on_stream.channel = attempt->test_case->channel;
    gradbus_call call = on_stream;
    call.request = ordering == WITH_REQUEST ? &request : NULL;
    if (ordering >= ON_CHANNEL)
        call.flags = ordering == BLOCKING     ? 0
                     : ordering == ON_CHANNEL ? GRADBUS_CALL_CHANNEL_STREAM
                                              : GRADBUS_CALL_CHANNEL_STREAM | GRADBUS_CALL_STREAM;

    copy_areas(gpu, attempt, true, stream);
    if (ordering == ON_CHANNEL)
        OK(gradbus_sync_compute(checker->group, &on_stream));
    OK(attempt_submit(checker->group, &on_gpu, &call));
    if (call.flags & GRADBUS_CALL_CHANNEL_STREAM)
        OK(gradbus_sync_channel(checker->group, &on_stream));
    copy_areas(gpu, attempt, false, stream);
    CU(cuStreamSynchronize(stream));
    if (request)
        OK(gradbus_wait(request));
}

struct gpu_checker gpu_checker_open(const struct rank *self, size_t bytes) {
    struct gpu_checker gpu = {.rank_gpu = rank_gpu_take(self)};
    size_t half_bytes = round_up(bytes, 16) + 4 * (size_t)GUARD_BYTES;
    gpu.checker = (struct checker){self->group, perform, pinned_new(2 * half_bytes),
                                   pinned_new(2 * half_bytes), half_bytes};
    gpu.checker.rounds_like_nccl = fixture_uses_nccl_engine();
    gpu.daemon_copy = device_new(&gpu.rank_gpu, 2 * half_bytes, false);
    gpu.ordinary_copy = device_new(&gpu.rank_gpu, 2 * half_bytes, true);
    return gpu;
}

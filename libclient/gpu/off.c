/* Implements gpu.h in a build without the CUDA toolkit. */
#include "libclient/gpu/gpu.h"

static int refuse(void) {
    return ERROR(GRADBUS_EUNSUPPORTED, "GPU support is off in this library");
}

bool gpu_load_driver(void) {
    return false;
}

bool gpu_owns(UNUSED const void *address) {
    return false;
}

int gpu_alloc(UNUSED gradbus_client *client, UNUSED size_t bytes, UNUSED int ordinal,
              UNUSED struct buffer **buffer) {
    return refuse();
}

bool gpu_await_work(UNUSED const struct gpu *gpu) {
    return true;
}

void gpu_free_unused(UNUSED gradbus_client *client) {}

void gpu_abandon_buffers(UNUSED gradbus_client *client) {}

int gpu_check_side(UNUSED struct collective *collective, UNUSED enum side side,
                   UNUSED struct gpu_location *location) {
    return refuse();
}

int gpu_submit(UNUSED struct collective *collective, UNUSED const gradbus_call *call,
               UNUSED struct gpu_location *location) {
    return refuse();
}

int gpu_find_stream(UNUSED const gradbus_call *call, UNUSED struct gpu_location *location) {
    return refuse();
}

void gpu_describe(UNUSED const struct gpu *gpu, UNUSED struct gpu_facts *facts) {}

int gpu_gate_open(UNUSED struct channel *channel, UNUSED const struct gpu *gpu,
                  UNUSED uint32_t *block) {
    return refuse();
}

int gpu_gate_connect(UNUSED struct channel *channel, UNUSED const uint32_t *blocks,
                     UNUSED uint32_t most_lanes) {
    return refuse();
}

int gpu_gate_check(UNUSED struct channel *channel, UNUSED uint32_t *wrong_rank) {
    return refuse();
}

int gpu_nccl_open(UNUSED struct channel *channel, UNUSED const struct gpu *gpu, UNUSED char *id) {
    return refuse();
}

int gpu_nccl_connect(UNUSED struct channel *channel, UNUSED const char *id,
                     UNUSED uint64_t timeout_ns, UNUSED bool *is_right) {
    return refuse();
}

void gpu_gate_abandon(UNUSED struct channel *channel) {}

int gpu_capture(UNUSED const struct collective *collective, UNUSED uint64_t position,
                UNUSED void *stream) {
    return refuse();
}

int gpu_swap_capture_mode(int mode) {
    return mode;
}

int gpu_sync_compute(UNUSED struct channel *channel, UNUSED void *stream) {
    return refuse();
}

int gpu_sync_channel(UNUSED struct channel *channel, UNUSED void *stream) {
    return refuse();
}

int gpu_await_latest(UNUSED struct channel *channel, UNUSED void *stream) {
    return refuse();
}

void gpu_close_port(UNUSED struct channel *channel) {}

int gpu_stream_marker_new(UNUSED int ordinal, UNUSED struct stream_marker **marker) {
    return refuse();
}

void gpu_stream_marker_free(UNUSED struct stream_marker *marker) {}

int gpu_stream_marker_add(UNUSED struct stream_marker *marker, UNUSED void *stream,
                          UNUSED bool is_last) {
    return refuse();
}

int gpu_stream_marker_precede(UNUSED struct stream_marker *marker, UNUSED struct channel *channel) {
    return refuse();
}

void gpu_stream_marker_follow(UNUSED struct stream_marker *marker, UNUSED struct channel *channel) {
}

int gpu_stream_marker_await(UNUSED const struct stream_marker *marker, UNUSED void *stream) {
    return refuse();
}

int gpu_stream_marker_zero(UNUSED const struct stream_marker *marker, UNUSED void *address,
                           UNUSED size_t bytes, UNUSED void *stream) {
    return refuse();
}

int gpu_identify(UNUSED int ordinal, UNUSED struct gpu_id *id) {
    return refuse();
}

int gpu_import_new(UNUSED int ordinal, UNUSED const struct gpu_share *share, UNUSED int fd,
                   UNUSED bool is_writable, UNUSED struct gpu_block **import,
                   UNUSED char **address) {
    return refuse();
}

void gpu_import_free(UNUSED struct gpu_block *import) {}

int gpu_follow(UNUSED int ordinal, UNUSED void *stream, UNUSED bool waits) {
    return refuse();
}

int gpu_dispatch_new(UNUSED int ordinal, UNUSED void *stream, UNUSED int socket,
                     UNUSED const struct wire_request *request,
                     UNUSED struct gpu_dispatch **dispatch) {
    return refuse();
}

int gpu_dispatch_check(UNUSED const struct gpu_dispatch *dispatch) {
    return 0;
}

void gpu_dispatch_free(UNUSED struct gpu_dispatch **dispatch) {}

int gpu_copy(UNUSED void *to, UNUSED const void *from, UNUSED size_t bytes,
             UNUSED const void *on_gpu, UNUSED void *stream) {
    return refuse();
}

#include "libclient/gpu/capture.h"

#include "libclient/core/progress.h"
#include "libclient/gpu/nccl_engine.h"
#include "libclient/gpu/ranks_engine.h"

static int identify_capture(CUstream stream, cuuint64_t *id) {
    CUstreamCaptureStatus state;
#if CUDA_VERSION >= 13000
    return DRIVER(cuStreamGetCaptureInfo, stream, &state, id, NULL, NULL, NULL, NULL);
#else
    return DRIVER(cuStreamGetCaptureInfo, stream, &state, id, NULL, NULL, NULL);
#endif
}

int capture_await_calls(const struct port *port, CUstream stream, bool *has_calls) {
    cuuint64_t id = 0;
    int status = port && port->last_captured ? identify_capture(stream, &id) : 0;
    *has_calls = status == 0 && port && port->last_captured && id == port->capture_id;
    return *has_calls ? DRIVER(cuStreamWaitEvent, stream, port->last_captured, 0) : status;
}

static int note_call(struct port *port, CUstream stream) {
    int status = port->last_captured
                     ? 0
                     : DRIVER(cuEventCreate, &port->last_captured, CU_EVENT_DISABLE_TIMING);
    if (status == 0)
        status = identify_capture(stream, &port->capture_id);
    return status < 0 ? status : DRIVER(cuEventRecord, port->last_captured, stream);
}

int gpu_capture(const struct collective *collective, uint64_t position, void *stream) {
    const struct channel *channel = collective->channel;
    struct channel *replay_channel = channel->replay_channel;
    struct gate *gate = replay_channel->port->gate;
    struct gate_parameters parameters;
    struct nccl_call nccl_call;
    struct replay_site site = {collective->descriptor, collective->timeout_ns, collective->site};
    site.call.flags = (site.call.flags & DESCRIPTOR_WEIGHT_TOP) | DESCRIPTOR_STREAM;
    site.call.send = position;
    site.call.recv = REPLAY_MARK;
    bool has_calls;
    GPU_ENTER(status, gate->gpu);
    if (status == 0 && gate->communicator)
        status = nccl_engine_plan(gate, collective, &parameters, &nccl_call);
    else if (status == 0)
        ranks_engine_plan(gate, channel->port->gate->peer_blocks, collective, &parameters);
    parameters.holds_stream = nccl_call.is_captured = true;
    if (status == 0)
        status = progress_add_replay_site(replay_channel, &site, &parameters.site);
    /* Branches of the graph must not run the channel's calls side by side. */
    if (status == 0)
        status = capture_await_calls(channel->port, stream, &has_calls);
    if (status == 0)
        status = gate->communicator
                     ? nccl_engine_launch(gate, &parameters, &nccl_call, position, stream)
                     : ranks_engine_launch(gate, &parameters, position, stream);
    return status < 0 ? status : note_call(channel->port, stream);
}

int gpu_swap_capture_mode(int mode) {
    CUstreamCaptureMode swapped =
        mode < 0 ? CU_STREAM_CAPTURE_MODE_RELAXED : (CUstreamCaptureMode)mode;
    driver.cuThreadExchangeStreamCaptureMode(&swapped);
    return (int)swapped;
}

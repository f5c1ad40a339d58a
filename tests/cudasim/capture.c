#include "tests/cudasim/capture.h"

#include <stdlib.h>

#include "tests/cudasim/call.h"

enum { MOST_CAPTURES = 16 };

static struct capture captures[MOST_CAPTURES]; /* an id of 0 is a free one */
static _Thread_local CUstreamCaptureMode thread_mode;

static struct capture *find_capture(uint64_t id) {
    for (struct capture *capture = captures; capture < captures + MOST_CAPTURES; capture++)
        if (capture->id == id)
            return capture;
    return NULL;
}

static void join(struct capture *capture, struct stream *stream) {
    CHECK(stream->kind != STREAM_LEGACY, "the legacy stream cannot capture");
    CHECK(capture->graph->lane_count < MOST_LANES,
          "so many streams in a capture are not simulated");
    stream->capture = capture;
    stream->lane = capture->graph->lane_count++;
    capture->streams[stream->lane] = stream;
}

static void add_node(struct stream *stream, struct work *work, size_t after) {
    struct graph *graph = stream->capture->graph;
    graph->nodes = reallocarray(graph->nodes, graph->node_count + 1, sizeof *graph->nodes);
    CHECK(graph->nodes, "the simulator is out of host memory");
    work->function = current_function;
    graph->nodes[graph->node_count++] = (struct node){work, stream->lane, after};
}

void capture_add(struct stream *stream, struct work *work) {
    add_node(stream, work, 0);
}

struct capture_mark capture_mark(struct stream *stream) {
    capture_add(stream, record_new(sizeof(struct work)));
    return (struct capture_mark){stream->capture->id, stream->capture->graph->node_count - 1};
}

void capture_await(struct stream *stream, struct capture_mark mark) {
    struct capture *capture = mark.capture_id ? find_capture(mark.capture_id) : NULL;
    CHECK(capture && (!stream->capture || stream->capture == capture),
          "the event and the stream are not of one capture");
    if (!stream->capture)
        join(capture, stream);
    add_node(stream, record_new(sizeof(struct work)), mark.node + 1);
}

void capture_check_unsafe_call(void) {
    for (const struct capture *capture = captures; capture < captures + MOST_CAPTURES; capture++)
        CHECK(!capture->id || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                  thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                  !(pthread_equal(capture->thread, pthread_self()) ||
                    (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                     thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)),
              "a thread is capturing, in a mode that forbids the call");
}

void capture_check_none(const struct context *context) {
    for (const struct capture *capture = captures; capture < captures + MOST_CAPTURES; capture++)
        CHECK(!capture->id || capture->streams[0]->handle.context != context,
              "a stream of the context is capturing");
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER();
    CUstreamCaptureMode earlier = thread_mode;
    thread_mode = *mode;
    *mode = earlier;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream value, CUstreamCaptureMode mode) {
    ENTER();
    struct stream *stream = stream_outside_capture(value);
    struct capture *capture = find_capture(0);
    CHECK(capture, "so many captures at once are not simulated");
    *capture = (struct capture){serial_next(), record_new(sizeof(struct graph)), .mode = mode,
                                .thread = pthread_self()};
    join(capture, stream);
    return CUDA_SUCCESS;
}

/* Walks back from the first lane's end. A node that runs nothing need not be waited for. */
static bool is_joined(const struct graph *graph) {
    size_t needed_until[MOST_LANES] = {graph->node_count};
    for (size_t index = graph->node_count; index--;) {
        const struct node *node = &graph->nodes[index];
        bool is_needed = index < needed_until[node->lane];
        if (!is_needed && node->work->run)
            return false;
        if (is_needed && node->after) {
            size_t *until = &needed_until[graph->nodes[node->after - 1].lane];
            *until = MAX(*until, node->after);
        }
    }
    return true;
}

CUresult cuStreamEndCapture(CUstream value, CUgraph *graph) {
    ENTER();
    const struct stream *stream = stream_for_work(value);
    struct capture *capture = stream->capture;
    CHECK(capture && stream->lane == 0, "the stream has not begun a capture");
    CHECK(is_joined(capture->graph), "a stream of the capture has not been joined");
    for (uint32_t lane = 0; lane < capture->graph->lane_count; lane++)
        capture->streams[lane]->capture = NULL;
    *graph = handle_open(&capture->graph->handle, HANDLE_GRAPH, NULL);
    capture->id = 0;
    return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 13000
CUresult cuStreamGetCaptureInfo(CUstream value, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **nodes,
                                UNUSED const CUgraphEdgeData **edges, size_t *count) {
#else
CUresult cuStreamGetCaptureInfo(CUstream value, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **nodes, size_t *count) {
#endif
    ENTER();
    CHECK(!graph && !nodes && !count, "only the status and the id are simulated");
    const struct capture *capture = stream_for_work(value)->capture;
    *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (capture && id)
        *id = capture->id;
    return CUDA_SUCCESS;
}

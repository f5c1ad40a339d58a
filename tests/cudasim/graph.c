/* Replaying graphs. Each lane gets a stream of its own, so branches really run side by side. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "tests/cudasim/call.h"
#include "tests/cudasim/capture.h"

struct executable {
    struct graph graph;
    struct stream *branches[MOST_LANES];
    struct moment last; /* its launches never overlap */
};

static struct work *copy_work(struct work *work) {
    size_t bytes = malloc_usable_size(work);
    return memcpy(record_new(bytes), work, bytes);
}

static struct graph *graph_get(const void *value, enum handle_kind kind) {
    return CONTAINER_OF(handle_get(value, kind), struct graph, handle);
}

static void destroy(struct graph *graph) {
    handle_close(&graph->handle);
    for (size_t index = 0; index < graph->node_count; index++)
        free(graph->nodes[index].work);
    free(graph->nodes);
    free(graph);
}

CUresult cuGraphDestroy(CUgraph graph) {
    ENTER();
    destroy(graph_get(graph, HANDLE_GRAPH));
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    ENTER();
    destroy(graph_get(executable, HANDLE_EXECUTABLE));
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *value, CUgraph graph_value,
                                     unsigned long long flags) {
    ENTER();
    CHECK(flags == 0, "flags must be 0");
    struct context *context = context_current();
    const struct graph *graph = graph_get(graph_value, HANDLE_GRAPH);
    struct executable *executable = record_new(sizeof *executable);
    struct graph *copy = &executable->graph;
    *copy = *graph;
    copy->nodes = record_new((graph->node_count + 1) * sizeof *graph->nodes);
    for (size_t index = 0; index < graph->node_count; index++) {
        copy->nodes[index] = graph->nodes[index];
        copy->nodes[index].work = copy_work(graph->nodes[index].work);
    }
    for (uint32_t lane = 1; lane < graph->lane_count; lane++)
        executable->branches[lane] = stream_create(context, STREAM_NON_BLOCKING);
    *value = handle_open(&copy->handle, HANDLE_EXECUTABLE, context);
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec value, CUstream stream_value) {
    ENTER();
    struct stream *stream = stream_outside_capture(stream_value);
    const struct graph *graph = graph_get(value, HANDLE_EXECUTABLE);
    struct executable *executable = CONTAINER_OF(graph, struct executable, graph);
    struct moment *ends = record_new((graph->node_count + 1) * sizeof *ends);
    stream_push_after(stream, executable->last, record_new(sizeof(struct work)));
    for (size_t index = 0; index < graph->node_count; index++) {
        const struct node *node = &graph->nodes[index];
        ends[index + 1] = stream_push_after(node->lane ? executable->branches[node->lane] : stream,
                                            ends[node->after], copy_work(node->work));
    }
    executable->last = stream->last;
    free(ends);
    return sticky_error;
}

/* A group chooses by where its ranks are, which only it knows. So for the automatic choice this
 * lists the cases of libclient/api/gpu_engine.c that can arise on this node. */
#include "cli/doctor/gpu_engine.h"

#include "base/environment.h"
#include "base/error.h"
#include "base/parse.h"
#include "cli/doctor/checks.h"
#include "shm/gpu_engine.h"

static const char topic[] = "GPU engine";

static void print_choice(enum gpu_engine engine, enum gpu_engine_reason reason) {
    print_finding(HEALTH_OK, topic, "\"%s\", because %s", gpu_engine_name(engine),
                  gpu_engine_reason_text(reason));
}

static void print_case(enum gpu_engine engine, enum gpu_engine_reason reason) {
    print_finding(HEALTH_OK, topic, "\"%s\" if %s", gpu_engine_name(engine),
                  gpu_engine_reason_text(reason));
}

static void print_automatic_choice(struct node_facts node, bool is_in_cluster) {
    int assists = 1;
    environment_switch("GRADBUS_ASSIST", &assists);
    if (!assists) {
        print_choice(GPU_ENGINE_WORKER, ENGINE_REASON_NO_ASSIST);
        return;
    }
    enum gpu_engine fallback = node.has_nccl ? GPU_ENGINE_NCCL : GPU_ENGINE_WORKER;
    print_case(GPU_ENGINE_RANKS, ENGINE_REASON_OWN_GPUS);
    if (!node.has_peer_access)
        print_case(fallback, ENGINE_REASON_NO_PEER_ACCESS);
    if (is_in_cluster)
        print_case(node.has_mps ? GPU_ENGINE_WORKER : fallback, ENGINE_REASON_NODES);
    if (node.has_mps)
        print_case(GPU_ENGINE_RANKS, ENGINE_REASON_MPS);
    else
        print_case(GPU_ENGINE_WORKER, ENGINE_REASON_SHARED_GPU);
}

static void check_wish(enum gpu_engine wish, struct node_facts node, bool is_in_cluster) {
    if (wish == GPU_ENGINE_NCCL && !node.has_nccl)
        print_finding(HEALTH_FAIL, topic,
                      "\"nccl\" cannot work, because no NCCL of 2.28 or later loads");
    else if (wish == GPU_ENGINE_RANKS && (is_in_cluster || !node.has_peer_access))
        print_finding(HEALTH_WARN, topic, "\"ranks\" cannot work if %s",
                      gpu_engine_reason_text(is_in_cluster ? ENGINE_REASON_NODES
                                                           : ENGINE_REASON_NO_PEER_ACCESS));
    else
        print_choice(wish, ENGINE_REASON_ASKED);
}

void check_gpu_engine(struct node_facts node, bool is_in_cluster) {
    const char *text = environment_text("GRADBUS_GPU_ENGINE");
    int wish =
        text ? parse_choice("GRADBUS_GPU_ENGINE", text, gpu_engine_names, GPU_ENGINE_COUNT) : 0;
    if (!text)
        print_choice(GPU_ENGINE_WORKER, ENGINE_REASON_DEFAULT);
    else if (wish < 0)
        print_finding(HEALTH_FAIL, topic, "%s", error_text());
    else if (wish == GPU_ENGINE_ANY)
        print_automatic_choice(node, is_in_cluster);
    else
        check_wish((enum gpu_engine)wish, node, is_in_cluster);
    print_remedy("unset GRADBUS_GPU_ENGINE, or set it to any");
}

#include "shm/gpu_engine.h"

const char *const gpu_engine_names[GPU_ENGINE_COUNT] = {"worker", "ranks", "nccl", "any"};

const char *gpu_engine_name(unsigned engine) {
    return engine < GPU_ENGINE_COUNT ? gpu_engine_names[engine] : "unknown";
}

const char *gpu_engine_reason_text(unsigned reason) {
    static const char *const texts[ENGINE_REASON_COUNT] = {
        [ENGINE_REASON_DEFAULT] = "no other engine has been tested on hardware",
        [ENGINE_REASON_ASKED] = "GRADBUS_GPU_ENGINE asks for it",
        [ENGINE_REASON_OWN_GPUS] = "each rank has its own GPU, with peer access",
        [ENGINE_REASON_MPS] = "the ranks share GPUs under MPS",
        [ENGINE_REASON_SHARED_GPU] = "ranks share a GPU without MPS",
        [ENGINE_REASON_NO_ASSIST] = "a rank has GRADBUS_ASSIST=0",
        [ENGINE_REASON_ONE_PROCESS] = "one process has several ranks",
        [ENGINE_REASON_NODES] = "the group spans nodes",
        [ENGINE_REASON_MANY_RANKS] = "a node has more than 16 ranks",
        [ENGINE_REASON_NO_PEER_ACCESS] = "the ranks cannot map each other's GPU memory",
        [ENGINE_REASON_NODES_WITH_MPS] = "the group spans nodes, and runs under MPS",
        [ENGINE_REASON_REPRODUCIBLE] = "the group is reproducible, and NCCL's sums are not",
        [ENGINE_REASON_NO_NCCL] = "only NCCL would fit, and a rank cannot load 2.28 or later",
        [ENGINE_REASON_NCCL_SHARES_GPU] = "ranks share a GPU, which NCCL refuses",
        [ENGINE_REASON_PUBLIC_NETWORK] =
            "a node has a public address, and NCCL's data is not sealed (see --trusted-network)",
    };
    return reason < ENGINE_REASON_COUNT ? texts[reason] : "unknown";
}

/* Who runs a group's operations on GPU memory, and why. */
#pragma once

enum gpu_engine {
    GPU_ENGINE_WORKER, /* the job's GPU worker process */
    GPU_ENGINE_RANKS,  /* our kernels, on each rank's own stream */
    GPU_ENGINE_NCCL,   /* NCCL inside each rank, behind the gate */
    GPU_ENGINE_ANY,    /* only as a wish: the best that fits, even if it is unproven */
    GPU_ENGINE_COUNT
};

enum gpu_engine_reason {
    ENGINE_REASON_DEFAULT,
    ENGINE_REASON_ASKED,
    ENGINE_REASON_OWN_GPUS,
    ENGINE_REASON_MPS,
    ENGINE_REASON_SHARED_GPU,
    ENGINE_REASON_NO_ASSIST,
    ENGINE_REASON_ONE_PROCESS,
    ENGINE_REASON_NODES,
    ENGINE_REASON_MANY_RANKS,
    ENGINE_REASON_NO_PEER_ACCESS,
    ENGINE_REASON_NODES_WITH_MPS,
    ENGINE_REASON_REPRODUCIBLE,
    ENGINE_REASON_NO_NCCL,
    ENGINE_REASON_NCCL_SHARES_GPU,
    ENGINE_REASON_PUBLIC_NETWORK,
    ENGINE_REASON_COUNT
};

extern const char *const gpu_engine_names[GPU_ENGINE_COUNT];

/* Both take values from shared memory, which may be out of range. */
const char *gpu_engine_name(unsigned engine);
/* It completes "because ...". */
const char *gpu_engine_reason_text(unsigned reason);

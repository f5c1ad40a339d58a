/* Says which GPU engine jobs get here, and why. */
#pragma once

#include <stdbool.h>

struct node_facts {
    bool has_peer_access; /* between all of its GPUs */
    bool has_mps, has_nccl;
};

void check_gpu_engine(struct node_facts node, bool is_in_cluster);

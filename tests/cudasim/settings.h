/* What the environment asks for. README.md describes each variable. */
#pragma once

#include <cuda.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>

enum { MOST_GPUS = 16, MOST_QUEUES = 64, NAME_BYTES = 64 };

enum peers { PEERS_ALL, PEERS_NONE, PEERS_ONE_WAY, PEERS_FAULTY };

struct settings {
    int visible_count;
    int physical[MOST_GPUS]; /* by ordinal */
    enum peers peers;
    bool has_vmm, has_mps;
    uint64_t memory_bytes, seed, delay_us, queue_depth;
    uint64_t queues; /* 0 for one to each stream */

    char failing[NAME_BYTES], skipped[NAME_BYTES];
    uint64_t failing_call;
    CUresult failure;
    char stall_path[PATH_MAX], calls_path[PATH_MAX];
};

/* Constant from the first cuInit that succeeds. */
extern struct settings settings;

void settings_read(void);
uint64_t setting_number(const char *name, uint64_t fallback, uint64_t most);

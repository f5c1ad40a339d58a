/* What every NCCL function does first, and how it fails. The driver's lock guards this library. */
#pragma once

#include <nccl.h>

#include "tests/cudasim/extension.h"

#define SIM cudasim_extension

#undef CHECK
#define CHECK(condition, ...) ((condition) ? (void)0 : SIM.violation(__VA_ARGS__))

struct entry {
    bool proceeds;
    ncclResult_t result; /* the injected one */
};

struct entry entry_begin(const char *function);
void entry_end(const struct entry *entry);

/* Declares `entry`, and holds the lock until the function returns. */
#define ENTRY() __attribute__((cleanup(entry_end))) const struct entry entry = entry_begin(__func__)
#define ENTRY_OR_RETURN() \
    ENTRY();              \
    if (!entry.proceeds)  \
    return entry.result

/* Keeps the reason for ncclGetLastError, and gives the result back. */
ncclResult_t fail_because(ncclResult_t result, const char *reason);
ncclResult_t fail_for_driver(void);

/* Naps a little longer each time. *duration_us starts as 0. */
void nap_longer(uint64_t *duration_us);
bool is_asked_for(const char *variable);
uint64_t scramble(uint64_t value);

#include "tests/cudasim/nccl/entry.h"

#include <stdlib.h>
#include <string.h>

#include "base/environment.h"

enum { SHORTEST_NAP_US = 10, LONGEST_NAP_US = 1000 };

static const char *last_error = "";

struct entry entry_begin(const char *function) {
    struct call call = SIM.begin(function);
    if (call.result == CUDA_SUCCESS)
        return (struct entry){call.proceeds};
    bool is_nccl_number = (unsigned)call.result < ncclNumResults;
    ncclResult_t result = is_nccl_number ? (ncclResult_t)call.result : ncclSystemError;
    return (struct entry){false, fail_because(result, "CUDASIM_FAIL asked for this failure")};
}

void entry_end(UNUSED const struct entry *entry) {
    SIM.unlock();
}

ncclResult_t fail_because(ncclResult_t result, const char *reason) {
    last_error = reason;
    return result;
}

ncclResult_t fail_for_driver(void) {
    return fail_because(ncclUnhandledCudaError, "the CUDA driver is not started, or has failed");
}

void nap_longer(uint64_t *duration_us) {
    *duration_us = MIN(MAX(*duration_us + *duration_us / 2, SHORTEST_NAP_US), LONGEST_NAP_US);
    SIM.nap(*duration_us);
}

bool is_asked_for(const char *variable) {
    const char *text = environment_text(variable);
    return text && strcmp(text, "0") != 0;
}

uint64_t scramble(uint64_t value) {
    for (int round = 0; round < 2; round++)
        value = ((value ^ value >> 31) + 1) * UINT64_C(0x9e3779b97f4a7c15);
    return value ^ value >> 32;
}

ncclResult_t ncclGetVersion(int *version) {
    ENTRY_OR_RETURN();
    const char *wish = environment_text("NCCLSIM_VERSION");
    *version = wish ? (int)strtol(wish, NULL, 10) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    static const char *const names[ncclNumResults] = {
        [ncclSuccess] = "ncclSuccess",
        [ncclUnhandledCudaError] = "ncclUnhandledCudaError",
        [ncclSystemError] = "ncclSystemError",
        [ncclInternalError] = "ncclInternalError",
        [ncclInvalidArgument] = "ncclInvalidArgument",
        [ncclInvalidUsage] = "ncclInvalidUsage",
        [ncclRemoteError] = "ncclRemoteError",
        [ncclInProgress] = "ncclInProgress",
    };
    ENTRY();
    return (unsigned)result < ncclNumResults && names[result] ? names[result] : "an unknown result";
}

const char *ncclGetLastError(UNUSED ncclComm_t comm) {
    ENTRY();
    return last_error;
}

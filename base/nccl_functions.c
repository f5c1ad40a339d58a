#include "base/nccl_functions.h"

#include <pthread.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/symbol.h"

struct nccl_functions nccl;

int nccl_functions_load(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool is_loaded;
    pthread_mutex_lock(&lock);
    int status = is_loaded ? 0 : nccl_library_open(&nccl.library);
    if (status == 0 && !is_loaded) {
        const char *missing = NULL;
#define FIND(name) \
    nccl.name = (__typeof__(nccl.name))symbol_find(nccl.library.handle, #name, &missing);
        NCCL_FUNCTIONS(FIND)
        is_loaded = !missing;
        if (missing)
            status = ERROR(GRADBUS_EUNSUPPORTED, "%s lacks %s", nccl.library.path, missing);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

int nccl_check(ncclResult_t result, const char *what) {
    if (result == ncclSuccess || result == ncclInProgress)
        return 0;
    return ERROR(GRADBUS_EDEVICE, "%s failed: %s: %.200s (NCCL_DEBUG=WARN tells more)", what,
                 nccl.ncclGetErrorString(result), nccl.ncclGetLastError(NULL));
}

int nccl_end_group(int status) {
    ncclResult_t ended = nccl.ncclGroupEnd();
    return status < 0 ? status : nccl_check(ended, "ncclGroupEnd");
}

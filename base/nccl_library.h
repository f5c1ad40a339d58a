/* Finds and opens the real NCCL, which is never gradbus's shim, even if that is preloaded.
 *
 * The first of these is taken: one that the process has loaded; one on LD_LIBRARY_PATH; pip's, in
 * the packages of this process, beside gradbus's wheel, or in a Python on PATH; the system's.
 */
#pragma once

/* The first that aborts several communicators as one group. One at a time may hang. */
enum { LEAST_NCCL_VERSION = 22200 };
/* In earlier ones, a launch that fails to connect aborts the running kernels. The engine's gate
 * would take their junk for a result. */
enum { LEAST_NCCL_ENGINE_VERSION = 22800 };

struct nccl_library {
    void *handle; /* for dlsym; its names do not enter the process's scope */
    const char *path;
    int version; /* as ncclGetVersion gives it */
};

/* Gives GRADBUS_EUNSUPPORTED if there is none, or if it is too old. It stays loaded. The search
 * reads the file system, so keep the result. */
int nccl_library_open(struct nccl_library *nccl);
/* Gives GRADBUS_EUNSUPPORTED if it is older than `least`, which `user` needs. */
int nccl_library_require(const struct nccl_library *nccl, int least, const char *user);

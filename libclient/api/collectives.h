/* The collective calls, for the library's own use. */
#pragma once

#include "libclient/core/footprints.h"
#include "libclient/core/sites.h"

struct arguments {
    enum kind kind;
    const void *send;
    void *recv;
    size_t count;
    gradbus_dtype dtype;
    gradbus_op op;
    int root;
    bool is_from_set; /* and so may use a lent channel */
    bool is_detached; /* it returns at once, and progress_sync gives its failure */
    uint64_t tag;     /* on which the ranks must agree; below TAG_GPU */
    double factor;    /* if not 0, it scales a sum, and there is no tag */
    uint32_t site;    /* if 0, that of the thread's SITE_SCOPE */
};

int collective_call(gradbus_group *group, const struct arguments *arguments,
                    const gradbus_call *call);
/* Takes the place of a call that cannot be made, for the reason in the last error. */
int collective_refuse(gradbus_group *group, enum kind kind, enum refusal refusal,
                      const gradbus_call *call, int status);
/* What the call would read and write: nothing, if its count, type or root is invalid. */
struct footprint collective_footprint(const gradbus_group *group,
                                      const struct arguments *arguments);
/* Records the call in its batch. A transfer's group is its pair. */
COLD int batch_add(gradbus_group *group, const struct arguments *arguments,
                   const gradbus_call *call);

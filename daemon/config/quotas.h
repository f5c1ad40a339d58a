/* How much each user may have. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/text.h"

enum resource {
    RESOURCE_MEMORY,
    RESOURCE_GPU_MEMORY,
    RESOURCE_CONNECTIONS,
    RESOURCE_GROUPS,
    RESOURCE_DESCRIPTORS,
    RESOURCE_COUNT
};

extern const struct resource_kind {
    const char *key;   /* in the configuration */
    const char *field; /* in JSON and metrics */
    const char *noun;
    bool is_bytes;
} resource_kinds[RESOURCE_COUNT];

#define NO_LIMIT UINT64_MAX

struct quota {
    uid_t uid;
    bool is_set[RESOURCE_COUNT];
    uint64_t limits[RESOURCE_COUNT];
};

/* Zeroed, it limits nothing. */
struct quotas {
    struct quota everyone;
    struct quota *exceptions;
    size_t exception_count;
};

void quotas_deinit(struct quotas *quotas);
/* Finds or adds that user's. NULL if memory is short. */
struct quota *quotas_exception(struct quotas *quotas, uid_t uid);
uint64_t quotas_limit(const struct quotas *quotas, uid_t uid, enum resource resource);

int quota_parse(struct quota *quota, enum resource resource, const char *text);
/* "1.5 GiB", "12" or "unlimited". */
struct size_text quota_text(enum resource resource, uint64_t amount);

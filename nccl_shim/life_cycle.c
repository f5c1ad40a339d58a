/* NCCL's calls that make, query and end communicators. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/hash.h"
#include "nccl_shim/device.h"
#include "nccl_shim/grouping.h"

#define ERROR_NULL_RESULT() ERROR(GRADBUS_EINVAL, "there is nowhere to store the result")

static void forget_caller(UNUSED const int *scope) {
    gradbus_call_from(NULL);
}

/* Until the function returns, joins and splits count as made by its caller. */
#define AS_CALLER()                                                      \
    __attribute__((cleanup(forget_caller))) UNUSED const int scope_ = 0; \
    gradbus_call_from(__builtin_return_address(0))

static int make_id(bool is_local, struct nccl_id *id) {
    struct bootstrap *bootstrap;
    int status = id ? bootstrap_choose(communicators_find_bootstrap(), is_local, &bootstrap)
                    : ERROR_NULL_RESULT();
    return status < 0 ? status : bootstrap_write_id(bootstrap, id);
}

NCCL_API(nccl_result, ncclGetUniqueId, struct nccl_id *id) {
    return result_of(make_id(false, id));
}

/* For gradbus run --preload. */
static void announce(int rank) {
    static atomic_bool has_announced;
    const char *process = environment_text("GRADBUS_RANK");
    if (environment_text("GRADBUS_PRELOAD") && rank == 0 &&
        (!process || strcmp(process, "0") == 0) && !atomic_exchange(&has_announced, true))
        fputs("gradbus: took over NCCL\n", stderr);
}

/* After a communicator's forming has been started, with that status. */
static int conclude(struct communicator **communicator, int status, bool waits) {
    if (status == 0 && grouping_batch())
        return grouping_include(*communicator);
    if (status == 0 && waits && (status = communicator_enter(*communicator)) == 0)
        communicator_release(*communicator);
    if (status < 0 && *communicator && communicator_hold(*communicator) == 0)
        communicator_end(*communicator);
    *communicator = status < 0 ? NULL : *communicator;
    return status;
}

static int start(struct communicator **made, int size, const struct nccl_id *id, int rank,
                 int device) {
    struct bootstrap *bootstrap;
    uint64_t number;
    int status = bootstrap_read_id(id, rank, size, &bootstrap, &number);
    if (status == 0)
        status = communicator_new(bootstrap, number, MAX(device, 0), made);
    if (status == 0)
        status = communicator_join(*made, rank, size);
    if (status == 0)
        announce(rank);
    return status;
}

static nccl_result init(struct communicator **made, int size, const struct nccl_id *id, int rank,
                        const struct nccl_config *config) {
    if (!made)
        return grouping_result(ERROR_NULL_RESULT());
    *made = NULL;
    if (!id || (config && config->magic != NCCL_CONFIG_MAGIC))
        return grouping_result(ERROR(GRADBUS_EINVAL, "there is no unique id, or the configuration "
                                                     "is not from NCCL_CONFIG_INITIALIZER"));
    bool waits = !config || config->blocking != 0;
    int status = conclude(made, start(made, size, id, rank, device_current()), waits);
    return status == 0 && !waits && !grouping_batch() ? NCCL_IN_PROGRESS : grouping_result(status);
}

NCCL_API(nccl_result, ncclCommInitRank, struct communicator **made, int size, struct nccl_id id,
         int rank) {
    AS_CALLER();
    return init(made, size, &id, rank, NULL);
}

NCCL_API(nccl_result, ncclCommInitRankConfig, struct communicator **made, int size,
         struct nccl_id id, int rank, const struct nccl_config *config) {
    AS_CALLER();
    return init(made, size, &id, rank, config);
}

/* All ranks pass the same ids, and one is enough. */
NCCL_API(nccl_result, ncclCommInitRankScalable, struct communicator **made, int size, int rank,
         int id_count, const struct nccl_id *ids, const struct nccl_config *config) {
    AS_CALLER();
    for (int index = 1; ids && index < id_count; index++)
        if (memcmp(&ids[index], ids, sizeof *ids) != 0)
            bootstrap_drop_id(&ids[index]);
    return init(made, size, id_count > 0 ? ids : NULL, rank, config);
}

NCCL_API(nccl_result, ncclCommInitAll, struct communicator **made, int count, const int *devices) {
    AS_CALLER();
    struct nccl_id id;
    if (!made || count < 0)
        return result_of(ERROR(GRADBUS_EINVAL, "there is no room for %d communicators", count));
    int status = make_id(true, &id);
    for (int rank = 0; rank < count; rank++) {
        made[rank] = NULL;
        if (status == 0)
            status = start(&made[rank], count, &id, rank, devices ? devices[rank] : rank);
    }
    for (int rank = 0; rank < count; rank++)
        status = conclude(&made[rank], status, true);
    return grouping_result(status);
}

static int start_split(struct communicator *parent, gradbus_group *group, int color, int key,
                       struct communicator **made) {
    const uint64_t origin[] = {parent->splits++, (uint64_t)color};
    int status = communicator_new(
        parent->bootstrap, hash_bytes(parent->number, origin, sizeof origin), parent->device, made);
    if (status < 0)
        return status;
    pthread_mutex_lock(&(*made)->lock);
    status = relay(gradbus_split(group, color, key, &(*made)->group,
                                 &(gradbus_call){.request = &(*made)->forming}));
    pthread_mutex_unlock(&(*made)->lock);
    return status;
}

/* A revoked communicator's group has failed, so its ranks join a new one for the split. */
static int split_revoked(struct communicator *parent, int color, int key,
                         struct communicator **made) {
    struct communicator *temporary = NULL;
    int status = communicator_new(parent->bootstrap, ~parent->number, parent->device, &temporary);
    if (status == 0)
        status =
            communicator_join(temporary, gradbus_rank(parent->group), gradbus_size(parent->group));
    if (status == 0)
        status = communicator_enter(temporary);
    if (status != 0)
        return status;
    status = start_split(parent, temporary->group, color, key, made);
    if (status == 0)
        status = communicator_settle(*made, true);
    communicator_end(temporary);
    return status;
}

NCCL_API(nccl_result, ncclCommSplit, struct communicator *parent, int color, int key,
         struct communicator **made, UNUSED const struct nccl_config *config) {
    AS_CALLER();
    int status = made ? communicator_enter(parent) : ERROR_NULL_RESULT();
    if (status < 0)
        return grouping_result(status);
    *made = NULL;
    status = parent->is_revoked ? split_revoked(parent, color, key, made)
                                : start_split(parent, parent->group, color, key, made);
    status = conclude(made, status, true);
    communicator_release(parent);
    *made = color == NCCL_NO_COLOR ? NULL : *made;
    return grouping_result(status);
}

/* The ranks that go on join afresh, since those that are left out may be alive and do not call. */
static int start_shrink(const struct communicator *parent, const int *excluded, int count,
                        struct communicator **made) {
    int own = gradbus_rank(parent->group);
    int rank = 0;
    int size = 0;
    uint64_t number = parent->number;
    for (int index = 0; index < count; index++)
        if (excluded[index] == own ||
            (unsigned)excluded[index] >= (unsigned)gradbus_size(parent->group))
            return ERROR(GRADBUS_EINVAL, "rank %d cannot leave out rank %d", own, excluded[index]);
    for (int other = 0; other < gradbus_size(parent->group); other++) {
        bool stays = true;
        for (int index = 0; index < count; index++)
            stays &= excluded[index] != other;
        number = hash_bytes(number, &stays, sizeof stays);
        rank += stays && other < own;
        size += stays;
    }
    int status = communicator_new(parent->bootstrap, number, parent->device, made);
    return status < 0 ? status : communicator_join(*made, rank, size);
}

NCCL_API(nccl_result, ncclCommShrink, struct communicator *parent, const int *excluded, int count,
         struct communicator **made, UNUSED const struct nccl_config *config, int flags) {
    AS_CALLER();
    if (!made || !excluded || count < 1)
        return grouping_result(made ? ERROR(GRADBUS_EINVAL, "no rank is to be left out")
                                    : ERROR_NULL_RESULT());
    *made = NULL;
    int status = communicator_enter(parent);
    if (status < 0)
        return grouping_result(status);
    if (flags & NCCL_SHRINK_ABORT)
        gradbus_abort(parent->group, "it is shrinking the communicator");
    status = conclude(made, start_shrink(parent, excluded, count, made), true);
    communicator_release(parent);
    return grouping_result(status);
}

NCCL_API(nccl_result, ncclCommRevoke, struct communicator *communicator, int flags) {
    if (!communicator)
        return NCCL_SUCCESS;
    int status = flags ? ERROR(GRADBUS_EINVAL, "ncclCommRevoke has no flag %#x", flags)
                       : communicator_enter(communicator);
    if (status < 0)
        return result_of(status);
    communicator->is_revoked = true;
    gradbus_abort(communicator->group, "it revoked the communicator");
    communicator_outcome(communicator, true);
    communicator_release(communicator);
    return NCCL_SUCCESS;
}

NCCL_API(nccl_result, ncclCommFinalize, struct communicator *communicator) {
    if (!communicator)
        return NCCL_SUCCESS;
    int status = communicator_enter(communicator);
    if (status < 0)
        return result_of(status);
    status = communicator->is_revoked
                 ? ERROR(GRADBUS_EINVAL, "the communicator has been revoked; destroy it")
                 : communicator_finish(communicator);
    communicator_release(communicator);
    return result_of(status);
}

static int end(struct communicator *communicator, bool waits) {
    if (!communicator)
        return 0;
    int status = communicator_hold(communicator);
    if (status < 0)
        return status;
    /* Ending it releases the streams, so a program that never asked must hear of a failure now. */
    if (waits && communicator_settle(communicator, false) == 0 && !communicator->failure &&
        (status = communicator_finish(communicator)) < 0)
        fprintf(stderr, "gradbus: %s\n", error_text());
    if (!waits && grouping_batch())
        grouping_abort(communicator);
    else
        communicator_end(communicator);
    return status;
}

NCCL_API(nccl_result, ncclCommDestroy, struct communicator *communicator) {
    return result_of(end(communicator, true));
}

NCCL_API(nccl_result, ncclCommAbort, struct communicator *communicator) {
    return result_of(end(communicator, false));
}

NCCL_API(nccl_result, ncclCommGetAsyncError, struct communicator *communicator,
         nccl_result *result) {
    int status = result ? communicator_hold(communicator) : ERROR_NULL_RESULT();
    if (status < 0)
        return result_of(status);
    status = communicator_settle(communicator, false);
    if (status == 0)
        status = communicator_poll(communicator);
    *result = status > 0 ? NCCL_IN_PROGRESS : result_of(status);
    communicator_release(communicator);
    return NCCL_SUCCESS;
}

/* `ask` is NULL for the device. */
static nccl_result query(struct communicator *communicator, int (*ask)(const gradbus_group *),
                         int *answer) {
    int status = answer ? communicator_enter(communicator) : ERROR_NULL_RESULT();
    if (status == 0) {
        *answer = ask ? ask(communicator->group) : communicator->device;
        communicator_release(communicator);
    }
    return result_of(status);
}

NCCL_API(nccl_result, ncclCommCount, struct communicator *communicator, int *count) {
    return query(communicator, gradbus_size, count);
}

NCCL_API(nccl_result, ncclCommUserRank, struct communicator *communicator, int *rank) {
    return query(communicator, gradbus_rank, rank);
}

NCCL_API(nccl_result, ncclCommCuDevice, struct communicator *communicator, int *device) {
    return query(communicator, NULL, device);
}

#include "tests/cudasim/nccl/group.h"

#include <stdlib.h>

#include "tests/cudasim/nccl/agreement.h"
#include "tests/cudasim/nccl/routes.h"

/* With the limit on a rank's lead, this keeps every record that is compared inside its log. */
enum { MOST_OPERATIONS = LOG_RECORDS / 4 };

struct group {
    unsigned depth, polls_left, operation_count;
    ncclResult_t error;
    struct ncclComm *first, *declared;
    struct list operations;
};

static _Thread_local struct group *open_group;

/* The header declares these without a prototype. */
ncclResult_t ncclGroupStart(void); // NOLINT(readability-redundant-declaration)
ncclResult_t ncclGroupEnd(void);   // NOLINT(readability-redundant-declaration)

bool group_is_open(void) {
    return open_group;
}

ncclResult_t group_spoil(ncclResult_t result) {
    if (open_group && !open_group->error)
        open_group->error = result;
    return result;
}

static struct group *enter(void) {
    if (!open_group) {
        open_group = SIM.record_new(sizeof *open_group);
        list_init(&open_group->operations);
    }
    open_group->depth++;
    return open_group;
}

/* Drops the operations of one communicator, or with null of all. */
static void drop(struct group *group, const struct ncclComm *comm) {
    LIST_FOR_EACH (link, &group->operations) {
        if (!comm || OPERATION_AT(link)->comm == comm) {
            list_remove(link);
            free(OPERATION_AT(link));
        }
    }
}

static ncclResult_t initialise(const struct group *group) {
    for (struct ncclComm *comm = group->declared; comm; comm = comm->next_declared) {
        communicator_require_open(comm);
        comm->error = group->error;
        if (!comm->error)
            communicator_join(comm);
    }
    ncclResult_t result = ncclSuccess;
    for (struct ncclComm *comm = group->declared; comm; comm = comm->next_declared) {
        ncclResult_t own = communicator_settle(comm);
        if (own != ncclSuccess && (result == ncclSuccess || result == ncclInProgress))
            result = own;
    }
    return result;
}

static ncclResult_t launch(struct group *group) {
    ncclResult_t result = SIM.is_usable() ? routes_connect(&group->operations) : fail_for_driver();
    LIST_FOR_EACH (link, &group->operations) {
        struct ncclComm *comm = OPERATION_AT(link)->comm;
        comm->deferred = NULL;
        comm->error = comm->error ? comm->error : result;
    }
    if (result == ncclSuccess) {
        if (!is_asked_for("NCCLSIM_GATED"))
            agreement_check(&group->operations);
        operations_enqueue(&group->operations);
    }
    drop(group, NULL);
    free(group);
    return result;
}

static ncclResult_t close_group(struct group *group) {
    if (group->error || list_is_empty(&group->operations)) {
        ncclResult_t result = group->declared ? initialise(group) : group->error;
        drop(group, NULL);
        free(group);
        return result;
    }
    LIST_FOR_EACH (link, &group->operations)
        communicator_require_ready(OPERATION_AT(link)->comm);
    group->polls_left = communicator_draw_delay(group->first);
    if (group->polls_left == 0)
        return launch(group);
    LIST_FOR_EACH (link, &group->operations) {
        OPERATION_AT(link)->comm->state = STATE_LAUNCHING;
        OPERATION_AT(link)->comm->deferred = group;
    }
    return ncclInProgress;
}

static ncclResult_t leave(void) {
    struct group *group = open_group;
    if (--group->depth > 0)
        return ncclSuccess;
    open_group = NULL;
    return close_group(group);
}

static void admit(struct group *group, struct ncclComm *comm, bool is_initialisation) {
    CHECK(is_initialisation ? list_is_empty(&group->operations) : !group->declared,
          "initialisation and communication share a group");
    if (!group->first)
        group->first = comm;
    CHECK(group->first->is_blocking == comm->is_blocking,
          "blocking and non-blocking communicators share a group");
}

ncclResult_t group_add_communicator(struct ncclComm *comm) {
    struct group *group = enter();
    admit(group, comm, true);
    comm->next_declared = group->declared;
    group->declared = comm;
    ncclResult_t result = leave();
    return group_is_open() && communicator_draw_delay(comm) ? ncclInProgress : result;
}

static bool overlap(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    uintptr_t gap = (uintptr_t)b - (uintptr_t)a;
    return a && b && a_bytes > 0 && b_bytes > 0 && (gap < a_bytes || -gap < b_bytes);
}

static bool overwrites(const struct operation *writer, const struct operation *other) {
    bool is_copy_in_place = writer->kind == KIND_RECEIVE && other->kind == KIND_SEND &&
                            writer->comm == other->comm && writer->peer == writer->comm->rank &&
                            other->peer == writer->peer && writer->output == other->input;
    return overlap(writer->output, writer->output_bytes, other->output, other->output_bytes) ||
           (overlap(writer->output, writer->output_bytes, other->input, other->bytes) &&
            !is_copy_in_place);
}

static bool is_in_place(const struct operation *operation) {
    size_t rank = (size_t)operation->comm->rank;
    if (operation->form == FORM_ALLGATHER)
        return operation->input == operation->output + rank * operation->bytes;
    if (operation->form == FORM_REDUCE_SCATTER)
        return operation->output == operation->input + rank * operation->output_bytes;
    return operation->input == operation->output;
}

ncclResult_t group_add_operation(const struct operation *model) {
    struct group *group = enter();
    admit(group, model->comm, false);
    CHECK(!model->comm->child, "communication on a communicator that was split is not simulated");
    CHECK(++group->operation_count <= MOST_OPERATIONS,
          "more than %d operations in a group are not simulated", MOST_OPERATIONS);
    CHECK(is_in_place(model) ||
              !overlap(model->input, model->bytes, model->output, model->output_bytes),
          "the buffers overlap, and are not the same");
    LIST_FOR_EACH (link, &group->operations)
        CHECK(!overwrites(model, OPERATION_AT(link)) && !overwrites(OPERATION_AT(link), model),
              "an output overlaps a buffer of another operation in the group");
    struct operation *operation = SIM.record_new(sizeof *operation);
    *operation = *model;
    list_append(&group->operations, &operation->link);
    return leave();
}

void group_poll(struct ncclComm *comm) {
    if (comm->deferred && !comm->error && --comm->deferred->polls_left == 0)
        launch(comm->deferred);
}

void group_withdraw(struct ncclComm *comm) {
    struct group *group = comm->deferred;
    if (!group)
        return;
    comm->deferred = NULL;
    drop(group, comm);
    if (list_is_empty(&group->operations))
        free(group);
}

ncclResult_t ncclGroupStart(void) {
    ENTRY_OR_RETURN();
    enter();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    ENTRY();
    if (!entry.proceeds && entry.result == ncclSuccess)
        return ncclSuccess;
    CHECK(open_group, "no group is open");
    group_spoil(entry.result);
    ncclResult_t result = leave();
    return entry.proceeds ? result : entry.result;
}

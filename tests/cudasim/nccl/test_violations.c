/* Each misuse of NCCL, beside its legal variant. */
#include <pthread.h>
#include <stdlib.h>

#include "tests/cudasim/nccl/fixture.h"

/* Between these, rank 1 acts before rank 0, so that it is rank 0 that completes a misuse. */
static void await_turn(int rank) {
    if (rank == 0)
        partner_read(partners[1].socket, (char[1]){0}, 1);
}

static void end_turn(int rank) {
    if (rank == 1)
        partner_write(partners[0].socket, "", 1);
}

static void duplicate_gpu(bool is_illegal) {
    ncclUniqueId ids[2];
    int rank = spread(2, ids);
    unsetenv("NCCL_HOSTID");
    use(is_illegal ? 0 : rank);
    await_turn(rank);
    ncclComm_t comm = join(ids[0], 2, rank, false);
    end_turn(rank);
    DONE(settle(comm));
    gather(2, rank);
}

static void duplicate_host_id(bool is_illegal) {
    ncclUniqueId ids[2];
    int rank = spread(2, ids);
    if (is_illegal)
        setenv("NCCL_HOSTID", "same", 1);
    await_turn(rank);
    ncclComm_t comm = join(ids[0], 2, rank, false);
    end_turn(rank);
    DONE(settle(comm));
    gather(2, rank);
}

static void join_twice(bool is_grouped, int second_size, int second_rank) {
    start();
    ncclUniqueId id = id_new();
    if (is_grouped)
        DONE(ncclGroupStart());
    ncclComm_t first = join(id, 2, 0, false);
    use(1);
    join(id, second_size, second_rank, false);
    if (is_grouped)
        ncclGroupEnd();
    DONE(settle(first));
}

static void duplicate_rank(bool is_illegal) {
    join_twice(true, 2, !is_illegal);
}

static void different_sizes(bool is_illegal) {
    join_twice(true, 2 + is_illegal, 1);
}

static void ranks_initialised_without_a_group(bool is_illegal) {
    join_twice(!is_illegal, 2, 1);
}

static void invented_id(bool is_illegal) {
    start();
    join(is_illegal ? (ncclUniqueId){0} : id_new(), 1, 0, true);
}

static void call_while_initialising(bool is_illegal) {
    start();
    DONE(sum_bytes(is_illegal ? join(id_new(), 2, 0, false) : alone(true), 1));
}

static void call_while_launching(bool is_illegal) {
    start();
    ncclComm_t comm = alone(false);
    while (sum_bytes(comm, 1) != ncclInProgress)
        continue;
    if (!is_illegal)
        DONE(settle(comm));
    sum_bytes(comm, 1);
    DONE(settle(comm));
}

static void call_after(ncclResult_t (*end)(ncclComm_t comm), bool is_illegal) {
    start();
    ncclComm_t comm = alone(true);
    DONE(end(is_illegal ? comm : alone(true)));
    DONE(sum_bytes(comm, 1));
}

static void call_after_abort(bool is_illegal) {
    call_after(ncclCommAbort, is_illegal);
}

static void call_after_finalize(bool is_illegal) {
    call_after(ncclCommFinalize, is_illegal);
}

static void call_after_destroy(bool is_illegal) {
    call_after(ncclCommDestroy, is_illegal);
}

static void initialisation_beside_communication(bool is_illegal) {
    start();
    ncclComm_t comm = alone(true);
    DONE(ncclGroupStart());
    DONE(sum_bytes(comm, 1));
    if (is_illegal)
        join(id_new(), 1, 0, true);
    DONE(ncclGroupEnd());
}

static void group_never_started(bool is_illegal) {
    start();
    if (!is_illegal)
        DONE(ncclGroupStart());
    DONE(ncclGroupEnd());
}

static void gpus_driven_without_a_group(bool is_illegal) {
    start();
    ncclComm_t comms[2];
    join_both(comms);
    if (!is_illegal)
        DONE(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        use(rank);
        DONE(sum_bytes(comms[rank], 1));
    }
    DONE(ncclGroupEnd());
}

static void stream_of_another_gpu(bool is_illegal) {
    start();
    ncclComm_t comm = alone(true);
    void *buffer = buffer_new(1);
    use(is_illegal);
    DONE(ncclAllReduce(buffer, buffer, 1, ncclUint8, ncclSum, comm, stream_new(0)));
}

static void buffer_of_another_gpu(bool is_illegal) {
    start();
    ncclComm_t comm = alone(true);
    OK(cuCtxEnablePeerAccess(contexts[1], 0));
    use(is_illegal);
    DONE(sum_bytes(comm, 1));
}

static void sum_words(size_t input_offset, size_t output_offset) {
    start();
    char *buffer = buffer_new(64);
    DONE(ncclAllReduce(buffer + input_offset, buffer + output_offset, 4, ncclInt32, ncclSum,
                       alone(true), NULL));
}

static void input_out_of_bounds(bool is_illegal) {
    sum_words(is_illegal ? 52 : 48, 0);
}

static void output_out_of_bounds(bool is_illegal) {
    sum_words(0, is_illegal ? 52 : 48);
}

static void buffer_misaligned(bool is_illegal) {
    sum_words(0, is_illegal ? 18 : 20);
}

static void buffers_overlap(bool is_illegal) {
    sum_words(0, is_illegal ? 12 : 16);
}

static void operations_overlap(bool is_illegal) {
    start();
    ncclComm_t comm = alone(true);
    char *buffer = buffer_new(64);
    DONE(ncclGroupStart());
    DONE(ncclSend(buffer, 8, ncclUint8, 0, comm, NULL));
    DONE(ncclRecv(buffer + 8 - is_illegal, 8, ncclUint8, 0, comm, NULL));
    DONE(ncclGroupEnd());
}

struct request {
    enum { REDUCE, SEND, RECEIVE } kind;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
};

static void meet(struct request of_rank_0, struct request of_rank_1) {
    ncclUniqueId ids[2];
    int rank = spread(2, ids);
    ncclComm_t comm = join(ids[0], 2, rank, true);
    struct request own = rank ? of_rank_1 : of_rank_0;
    void *buffer = buffer_new(64);
    await_turn(rank);
    if (own.kind == REDUCE)
        DONE(ncclAllReduce(buffer, buffer, own.count, own.type, own.op, comm, NULL));
    else if (own.kind == SEND)
        DONE(ncclSend(buffer, own.count, own.type, !rank, comm, NULL));
    else
        DONE(ncclRecv(buffer, own.count, own.type, !rank, comm, NULL));
    end_turn(rank);
    gather(2, rank);
}

static void different_kinds(bool is_illegal) {
    meet((struct request){is_illegal ? REDUCE : RECEIVE, 1}, (struct request){SEND, 1});
}

static void both_send_first(bool is_illegal) {
    meet((struct request){SEND, 1}, (struct request){is_illegal ? SEND : RECEIVE, 1});
}

static void different_counts(bool is_illegal) {
    meet((struct request){REDUCE, 1}, (struct request){REDUCE, 1U + is_illegal});
}

static void different_counts_between_two(bool is_illegal) {
    meet((struct request){SEND, 0}, (struct request){RECEIVE, is_illegal});
}

static void different_types(bool is_illegal) {
    meet((struct request){REDUCE, 1},
         (struct request){REDUCE, 1, is_illegal ? ncclUint8 : ncclInt8});
}

static void different_operators(bool is_illegal) {
    meet((struct request){REDUCE, 1},
         (struct request){REDUCE, 1, .op = is_illegal ? ncclMax : ncclSum});
}

static void launch_on_two(bool is_reversed, bool is_grouped) {
    ncclUniqueId ids[2];
    int rank = spread(2, ids);
    ncclComm_t comms[2];
    for (int i = 0; i < 2; i++)
        comms[i] = join(ids[i], 2, rank, true);
    await_turn(rank);
    if (is_grouped)
        DONE(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        DONE(sum_bytes(comms[i ^ (rank && is_reversed)], 1));
    if (is_grouped)
        DONE(ncclGroupEnd());
    end_turn(rank);
    gather(2, rank);
}

static void different_orders(bool is_illegal) {
    launch_on_two(is_illegal, false);
}

static void different_orders_outside_a_group(bool is_illegal) {
    launch_on_two(true, !is_illegal);
}

static void *launch_until_aborted(void *comm) {
    use(0);
    YIELDS(ncclInternalError, sum_bytes(comm, 1));
    return NULL;
}

/* Rank 1 never launches, so rank 0's launch waits for it. */
static void abort_beside_a_launch(bool is_illegal) {
    unlink("calls");
    setenv("CUDASIM_CALLS", "calls", 1);
    ncclUniqueId ids[2];
    int rank = spread(2, ids);
    ncclComm_t parent;
    ncclComm_t child = join_and_split(ids[0], 2, rank, &parent);
    if (rank == 0) {
        pthread_t thread;
        REQUIRE(pthread_create(&thread, NULL, launch_until_aborted, child) == 0);
        while (!file_holds("calls", "ncclAllReduce"))
            usleep(1000);
        if (!is_illegal) {
            DONE(ncclCommAbort(parent));
            pthread_join(thread, NULL);
        }
        DONE(ncclCommAbort(child));
    }
    gather(2, rank);
}

static const struct misuse misuses[] = {
    MISUSE(duplicate_gpu, "both on physical GPU 0"),
    MISUSE(duplicate_host_id, "both on physical GPU 0"),
    MISUSE(duplicate_rank, "rank 0 of this id is taken"),
    MISUSE(different_sizes, "disagree on their number"),
    MISUSE(ranks_initialised_without_a_group, "several ranks without a group"),
    MISUSE(invented_id, "not from ncclGetUniqueId"),
    MISUSE(call_while_initialising, "it is initialising"),
    MISUSE(call_while_launching, "its last group is in progress"),
    MISUSE(call_after_abort, "ncclAllReduce: the communicator is aborted"),
    MISUSE(abort_beside_a_launch, "another thread is inside a call"),
    MISUSE(call_after_finalize, "is finalised"),
    MISUSE(call_after_destroy, "is destroyed"),
    MISUSE(initialisation_beside_communication, "and communication share a group"),
    MISUSE(group_never_started, "no group is open"),
    MISUSE(gpus_driven_without_a_group, "several GPUs without a group"),
    MISUSE(stream_of_another_gpu, "the stream is on GPU 1"),
    MISUSE(buffer_of_another_gpu, "is on GPU 1, and the communicator on GPU 0"),
    MISUSE(input_out_of_bounds, "read of 16 bytes"),
    MISUSE(output_out_of_bounds, "write of 16 bytes"),
    MISUSE(buffer_misaligned, "misaligned"),
    MISUSE(buffers_overlap, "the buffers overlap"),
    MISUSE(operations_overlap, "another operation in the group"),
    MISUSE(different_kinds, "rank 0 calls a collective, and rank 1 ncclSend"),
    MISUSE(both_send_first, "rank 0 calls ncclSend, and rank 1 ncclSend"),
    MISUSE(different_counts, "disagree on the count"),
    MISUSE(different_counts_between_two, "disagree on the count"),
    MISUSE(different_types, "disagree on the type"),
    MISUSE(different_operators, "disagree on the operator"),
    MISUSE(different_orders, "in different orders"),
    MISUSE(different_orders_outside_a_group, "in different orders"),
};

int main(void) {
    return scenarios_run(misuses, ARRAY_LENGTH(misuses), behaviours, behaviour_count);
}

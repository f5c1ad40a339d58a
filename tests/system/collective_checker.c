#include "tests/system/collective_checker.h"

#include <inttypes.h>

enum { GUARD = 0xa5, SLACK_BYTES = 4 * GUARD_BYTES };

static checker_perform_fn perform_on_host;

struct checker checker_open(gradbus_client *client, gradbus_group *group, size_t bytes) {
    struct checker checker = {
        .group = group, .perform = perform_on_host, .half_bytes = round_up(bytes, 8) + SLACK_BYTES};
    checker.ordinary_memory = malloc(2 * checker.half_bytes);
    OK(gradbus_alloc(client, 2 * checker.half_bytes, GRADBUS_HOST,
                     (void **)&checker.daemon_memory));
    return checker;
}

void checker_close(gradbus_client *client, struct checker *checker) {
    free(checker->ordinary_memory);
    OK(gradbus_free(client, checker->daemon_memory));
}

struct test_case test_case_draw(uint64_t seed, size_t bytes) {
    struct test_case test_case = {.seed = seed, .mix = MIXED};
    test_case.kind = (enum collective_kind)random_below(&seed, COLLECTIVE_KINDS);
    test_case.dtype = (gradbus_dtype)random_below(&seed, REFERENCE_DTYPES);
    test_case.op = (gradbus_op)random_below(&seed, REFERENCE_OPS);
    test_case.count = random_below(&seed, bytes / reference_size(test_case.dtype) + 1);
    test_case.count >>= random_below(&seed, 8);
    test_case.is_weighted = random_below(&seed, 2);
    return test_case;
}

static bool has_weights(const struct test_case *test_case) {
    return test_case->is_weighted && test_case->kind < BROADCAST && test_case->op == GRADBUS_SUM;
}

static uint64_t weight_of(const struct test_case *test_case, size_t rank) {
    return reference_input(test_case->dtype, ~test_case->seed, (uint32_t)rank, 0);
}

int attempt_submit(gradbus_group *group, const struct attempt *attempt, const gradbus_call *call) {
    const struct test_case *c = attempt->test_case;
    uint64_t weight = weight_of(c, attempt->rank);
    gradbus_call weighted = call ? *call : (gradbus_call){0};
    weighted.size = sizeof weighted;
    weighted.weight = &weight;
    call = has_weights(c) ? &weighted : call;
    const void *send = attempt->send_count ? attempt->send : NULL;
    void *recv = attempt->recv_count ? attempt->recv : NULL;
    int root = (int)attempt->root;
    switch (c->kind) {
    case ALLREDUCE:
        return gradbus_allreduce(group, send, recv, c->count, c->dtype, c->op, call);
    case REDUCE:
        return gradbus_reduce(group, send, recv, c->count, c->dtype, c->op, root, call);
    case REDUCE_SCATTER:
        return gradbus_reduce_scatter(group, send, recv, c->count, c->dtype, c->op, call);
    case BROADCAST:
        return gradbus_broadcast(group, send, recv, c->count, c->dtype, root, call);
    case ALLGATHER:
        return gradbus_allgather(group, send, recv, c->count, c->dtype, call);
    case ALLTOALL:
        return gradbus_alltoall(group, send, recv, c->count, c->dtype, call);
    case GATHER:
        return gradbus_gather(group, send, recv, c->count, c->dtype, root, call);
    default:
        return gradbus_scatter(group, send, recv, c->count, c->dtype, root, call);
    }
}

static uint64_t input(const struct attempt *attempt, size_t rank, size_t index) {
    return reference_input(attempt->test_case->dtype, attempt->test_case->seed, (uint32_t)rank,
                           index);
}

static uint64_t expected(const struct attempt *attempt, size_t index) {
    const struct test_case *c = attempt->test_case;
    size_t own_cell = attempt->rank * c->count;
    if (c->kind == BROADCAST || c->kind == SCATTER)
        return input(attempt, attempt->root, index + (c->kind == SCATTER ? own_cell : 0));
    if (c->kind > BROADCAST)
        return input(attempt, index / c->count,
                     index % c->count + (c->kind == ALLTOALL ? own_cell : 0));
    static const uint32_t one_node[MOST_RANKS];
    uint64_t inputs[MOST_RANKS];
    uint64_t weights[MOST_RANKS];
    for (size_t rank = 0; rank < attempt->ranks; rank++) {
        inputs[rank] = input(attempt, rank, index + (c->kind == REDUCE_SCATTER ? own_cell : 0));
        weights[rank] = has_weights(c) ? weight_of(c, rank) : 0;
    }
    const struct checker *checker = attempt->checker;
    return reference_reduce_across(c->dtype, c->op, inputs, has_weights(c) ? weights : NULL,
                                   checker->nodes ? checker->nodes : one_node,
                                   (uint32_t)attempt->ranks, checker->is_wide);
}

static bool is_guard(const char *start) {
    for (size_t at = 0; at < GUARD_BYTES; at++)
        if ((unsigned char)start[at] != GUARD)
            return false;
    return true;
}

static void verify(const struct attempt *attempt) {
    const struct test_case *c = attempt->test_case;
    size_t size = reference_size(c->dtype);
    for (size_t index = 0; index < attempt->recv_count; index++)
        REQUIRE_THAT(element_read(c->dtype, attempt->recv, index) == expected(attempt, index),
                     "kind %d, type %d, op %d, count %zu, seed %" PRIu64
                     ": element %zu is wrong on rank %zu of %zu",
                     c->kind, c->dtype, c->op, c->count, c->seed, index, attempt->rank,
                     attempt->ranks);
    for (size_t index = 0; index < attempt->send_count; index++)
        if ((uintptr_t)attempt->send + index * size - (uintptr_t)attempt->recv >=
            attempt->recv_count * size)
            REQUIRE(element_read(c->dtype, attempt->send, index) ==
                    input(attempt, attempt->rank, index));
}

static char *place(const struct checker *checker, const struct test_case *test_case, size_t half,
                   size_t bytes, uint64_t *rng) {
    bool is_ordinary =
        test_case->mix == MIXED ? random_below(rng, 2) : test_case->mix == ALL_ORDINARY;
    char *start = (is_ordinary ? checker->ordinary_memory : checker->daemon_memory) +
                  half * checker->half_bytes + GUARD_BYTES +
                  random_below(rng, 9) * reference_size(test_case->dtype);
    REQUIRE(bytes + SLACK_BYTES <= checker->half_bytes);
    memset(start - GUARD_BYTES, GUARD, bytes + 2 * (size_t)GUARD_BYTES);
    return start;
}

static void perform_on_host(const struct checker *checker, const struct attempt *attempt,
                            uint64_t *rng) {
    enum { BLOCKS, WAITS, POLLS } call_style = BLOCKS;
    if (attempt->test_case->mix == MIXED)
        call_style = random_below(rng, 2) ? BLOCKS : random_below(rng, 2) ? WAITS : POLLS;
    else if (attempt->test_case->mix == ALL_NON_BLOCKING)
        call_style = POLLS;
    gradbus_request *request = NULL;
    gradbus_call call = {sizeof call, .channel = attempt->test_case->channel,
                         .request = call_style == BLOCKS ? NULL : &request};
    OK(attempt_submit(checker->group, attempt, &call));
    if (call_style == WAITS)
        OK(gradbus_wait(request));
    for (int done = call_style != POLLS; !done; usleep(20))
        OK(gradbus_test(request, &done));
}

static bool depends_on_order(const struct test_case *test_case) {
    return test_case->kind < BROADCAST && test_case->dtype <= GRADBUS_F64 &&
           test_case->op != GRADBUS_MIN && test_case->op != GRADBUS_MAX && !has_weights(test_case);
}

void checker_run(const struct checker *checker, const struct test_case *test_case) {
    struct test_case exact = *test_case;
    exact.dtype = test_case->dtype == GRADBUS_F64 ? GRADBUS_I64 : GRADBUS_I8;
    if (checker->rounds_like_nccl && depends_on_order(test_case))
        test_case = &exact;
    enum collective_kind kind = test_case->kind;
    size_t rank = (size_t)gradbus_rank(checker->group);
    size_t ranks = (size_t)gradbus_size(checker->group);
    size_t cell_bytes = test_case->count * reference_size(test_case->dtype);
    size_t send_cells = kind == REDUCE_SCATTER || kind == ALLTOALL || kind == SCATTER ? ranks : 1;
    size_t recv_cells = kind == ALLGATHER || kind == ALLTOALL || kind == GATHER ? ranks : 1;
    size_t bytes = MAX(send_cells, recv_cells) * cell_bytes;
    uint64_t rng = random_mix(test_case->seed, rank);
    bool is_in_place = test_case->mix == MIXED ? random_below(&rng, 2) : test_case->is_in_place;

    char *areas[2] = {place(checker, test_case, 0, bytes, &rng),
                      place(checker, test_case, 1, bytes, &rng)};
    struct attempt attempt = {
        test_case,         rank, ranks, test_case->seed % ranks, {areas[0], areas[1]}, bytes,
        .checker = checker};
    attempt.send = areas[0] + (send_cells < recv_cells ? rank * cell_bytes : 0);
    attempt.recv = areas[!is_in_place] + (recv_cells < send_cells ? rank * cell_bytes : 0);
    if (rank == attempt.root || (kind != BROADCAST && kind != SCATTER))
        attempt.send_count = send_cells * test_case->count;
    if (rank == attempt.root || (kind != REDUCE && kind != GATHER))
        attempt.recv_count = recv_cells * test_case->count;
    for (size_t index = 0; index < attempt.send_count; index++)
        element_write(test_case->dtype, attempt.send, index, input(&attempt, rank, index));

    checker->perform(checker, &attempt, &rng);
    verify(&attempt);
    for (size_t area = 0; area < 2; area++)
        REQUIRE(is_guard(areas[area] - GUARD_BYTES) && is_guard(areas[area] + bytes));
}

void checker_run_every_kind(const struct checker *checker, size_t most_bytes) {
    struct test_case c = {0};
    for (c.kind = 0; c.kind < COLLECTIVE_KINDS; c.kind++) {
        for (c.dtype = 0; c.dtype <= GRADBUS_F8E5M2; c.dtype++) {
            /* Where the operator plays no part, its turns still vary the rest. */
            for (c.op = 0; c.op <= GRADBUS_AVG; c.op++) {
                uint64_t rng = ++c.seed;
                c.mix = (enum mix)random_below(&rng, MIXES);
                c.is_in_place = random_below(&rng, 2);
                c.is_weighted = random_below(&rng, 2);
                size_t bytes = most_bytes >> random_below(&rng, 8);
                c.count = random_below(&rng, bytes / reference_size(c.dtype) + 2);
                checker_run(checker, &c);
            }
        }
    }
}

void checker_run_integer_means(const struct checker *checker, size_t bytes) {
    struct test_case c = {.op = GRADBUS_AVG, .mix = MIXED, .seed = bytes};
    for (c.kind = 0; c.kind < BROADCAST; c.kind++) {
        for (c.dtype = GRADBUS_I8; c.dtype <= GRADBUS_U64; c.dtype++, c.seed++) {
            c.count = bytes / reference_size(c.dtype);
            checker_run(checker, &c);
        }
    }
}

/* Ranks that read each other's ordinary memory, and a kernel that refuses them. */
#include <errno.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "tests/system/collective_checker.h"

enum { RANKS = 3, BLOCK_BYTES = (5 << 20) + 24, ODD_RANK = 1 };
enum { READS, REFUSED_BY_KERNEL, HAS_REUSED };

/* What becomes of one read of ODD_RANK's. */
static enum mishap { NO_MISHAP, DENIED, CUT_SHORT, WRONG_PROCESS, STOPPED, KILLED } mishap;
static int reads_before_mishap, own_reads;
static bool is_odd;

/* The library calls this in place of the C library's. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) ssize_t
process_vm_readv(pid_t pid, const struct iovec *local, unsigned long local_count,
                 const struct iovec *remote, unsigned long remote_count, unsigned long flags) {
    enum mishap now = own_reads++ == reads_before_mishap && is_odd ? mishap : NO_MISHAP;
    if (now == STOPPED || now == KILLED)
        raise(SIGSTOP);
    if (now == DENIED)
        return errno = EPERM, -1;
    ssize_t bytes = syscall(SYS_process_vm_readv, now == WRONG_PROCESS ? getpid() : pid, local,
                            local_count, remote, remote_count, flags);
    shared->counters[REFUSED_BY_KERNEL] += bytes < 0 && (errno == EPERM || errno == ENOSYS);
    shared->counters[READS] += bytes > 0;
    if (now != CUT_SHORT || bytes < 0)
        return bytes;
    memset((char *)local[1].iov_base + 4096, 0, local[1].iov_len - 4096);
    return 4096;
}

static void run_case(const struct checker *checker, enum collective_kind kind, bool is_in_place) {
    static uint64_t seed;
    checker_run(checker, &(struct test_case){kind, GRADBUS_I64, GRADBUS_SUM, BLOCK_BYTES / 8,
                                             is_in_place, ALL_ORDINARY, .seed = ++seed});
}

static void copy_in_each_way(struct rank *self) {
    is_odd = self->index == ODD_RANK;
    struct checker checker = checker_open(self->client, self->group, (size_t)RANKS * BLOCK_BYTES);
    run_case(&checker, ALLGATHER, true);
    int reads_of_first = own_reads;
    run_case(&checker, ALLGATHER, false);
    run_case(&checker, ALLTOALL, false);
    if (!shared->counters[REFUSED_BY_KERNEL])
        REQUIRE(own_reads == (mishap ? 1 : 3) * reads_of_first);
    checker_close(self->client, &checker);
}

static void need_reads(void) {
    if (shared->counters[REFUSED_BY_KERNEL]) {
        puts("skipped: the kernel does not let the ranks read each other's memory");
        skip();
    }
}

TEST(large_blocks_are_read_straight_from_the_peers) {
    mishap = NO_MISHAP;
    team_run(RANKS, copy_in_each_way);
    need_reads();
    assert_int_equal(shared->counters[READS], 3 * RANKS * (RANKS - 1) * 2);
}

TEST(after_a_read_that_fails_the_call_and_later_ones_are_staged) {
    for (mishap = DENIED; mishap <= WRONG_PROCESS; mishap++) {
        reads_before_mishap = (int)mishap - DENIED;
        team_run(RANKS, copy_in_each_way);
    }
}

static void lose_a_reader(struct rank *self) {
    is_odd = self->index == ODD_RANK;
    char *blocks = calloc(RANKS, BLOCK_BYTES);
    OK(gradbus_barrier(self->group, NULL));
    gradbus_call call = {.timeout_ms = mishap == STOPPED ? 3000 : 0};
    int status = gradbus_allgather(self->group, blocks + (size_t)self->index * BLOCK_BYTES, blocks,
                                   BLOCK_BYTES, GRADBUS_U8, &call);
    FAILS(status, mishap == STOPPED ? GRADBUS_ETIMEOUT : GRADBUS_EPEER_LOST, "rank %d (pid %d)",
          ODD_RANK, shared->pids[ODD_RANK]);
    memset(blocks, 7, (size_t)RANKS * BLOCK_BYTES);
    shared->counters[HAS_REUSED]++;
    AWAIT(shared->counters[HAS_REUSED] == RANKS);
    for (size_t index = 0; index < (size_t)RANKS * BLOCK_BYTES; index++)
        REQUIRE(blocks[index] == 7);
    free(blocks);
}

TEST(a_reader_that_stops_or_dies_is_named_and_takes_no_reused_input_for_a_result) {
    reads_before_mishap = 0;
    for (mishap = STOPPED; mishap <= KILLED; mishap++) {
        team_start(RANKS, lose_a_reader);
        team_await_stop(ODD_RANK);
        if (mishap == KILLED)
            team_signal(ODD_RANK, SIGKILL);
        AWAIT(shared->counters[HAS_REUSED] == RANKS - 1);
        if (mishap == KILLED)
            shared->counters[HAS_REUSED]++;
        else
            team_signal(ODD_RANK, SIGCONT);
        team_finish();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(large_blocks_are_read_straight_from_the_peers),
        SYSTEM_TEST(after_a_read_that_fails_the_call_and_later_ones_are_staged),
        SYSTEM_TEST(a_reader_that_stops_or_dies_is_named_and_takes_no_reused_input_for_a_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

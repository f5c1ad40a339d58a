/* GPU memory across nodes, through NCCL. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <glob.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "base/cleanup.h"
#include "base/error.h"
#include "base/nccl_library.h"
#include "tests/gpu/gpu_checker.h"

enum { FLOATS = 5000, RUNNING = 0, DONE = 1 };
#define SEVERAL_ROUNDS_FLOATS (FIXTURE_STAGING_BYTES * 2 / sizeof(float))
#define PUBLIC_ADDRESS "198.51.100.1"

static uint64_t group_flags;

static struct gpu_checker open_checker(struct rank *self, size_t bytes) {
    gradbus_join_options options = join_options(NULL, self->index, self->size);
    options.flags |= group_flags;
    OK(gradbus_join(self->client, &options, &self->group));
    struct gpu_checker gpu = gpu_checker_open(self, bytes);
    gpu.checker.nodes = nodes_in_order();
    gpu.checker.is_wide = group_flags & GRADBUS_JOIN_F32_PARTIALS;
    return gpu;
}

/* NCCL's own sums and products of floats have no order that the reference could follow. */
static void run_case(const struct gpu_checker *gpu, struct test_case test_case) {
    bool compares = test_case.op == GRADBUS_MIN || test_case.op == GRADBUS_MAX;
    if (test_case.kind == ALLREDUCE &&
        (test_case.dtype <= GRADBUS_F64 || test_case.dtype >= GRADBUS_F8E4M3) && !compares &&
        !(group_flags & GRADBUS_JOIN_REPRODUCIBLE))
        test_case.dtype = test_case.dtype == GRADBUS_F64 ? GRADBUS_I64 : GRADBUS_I8;
    checker_run(&gpu->checker, &test_case);
}

static void run_drawn_cases(struct rank *self) {
    enum { CELL_BYTES = 90000 };
    struct gpu_checker gpu = open_checker(self, (size_t)self->size * CELL_BYTES);
    struct checker host = checker_open(self->client, self->group, (size_t)self->size * CELL_BYTES);
    host.nodes = gpu.checker.nodes;
    host.is_wide = gpu.checker.is_wide;
    for (uint64_t seed = 0; seed < 80; seed++) {
        struct test_case test_case = test_case_draw(seed, CELL_BYTES);
        test_case.channel = (uint32_t)seed % 2;
        /* Half are reductions of 16-bit floats, which have the most ways to go wrong. */
        if (seed % 2)
            test_case = (struct test_case){(enum collective_kind)(seed % 3),
                                           (gradbus_dtype)(seed / 2 % 2),
                                           test_case.op,
                                           CELL_BYTES / 2 >> seed % 7,
                                           .mix = MIXED,
                                           .seed = seed};
        if (seed % 10 == 0)
            checker_run(&host, &test_case);
        run_case(&gpu, test_case);
    }
    OK(gradbus_sync_channel(self->group, NULL));
    checker_close(self->client, &host);
}

static void cross_large_sizes(struct rank *self) {
    const size_t bytes = FIXTURE_STAGING_BYTES * 2 + 40000;
    struct gpu_checker gpu = open_checker(self, bytes);
    for (uint64_t seed = 0; seed < 2 * (uint64_t)COLLECTIVE_KINDS; seed++) {
        enum collective_kind kind = (enum collective_kind)(seed / 2);
        bool is_sliced = kind == ALLREDUCE || kind == REDUCE || kind == BROADCAST;
        run_case(&gpu, (struct test_case){kind, GRADBUS_F64, GRADBUS_AVG,
                                          bytes / 8 / (is_sliced ? 1 : (size_t)self->size) - seed,
                                          .mix = seed % 2 ? MIXED : ALL_DAEMON, .seed = seed});
    }
    OK(gradbus_sync_channel(self->group, NULL));
}

static void run_team(const char *placement, uint64_t flags, rank_body *body) {
    group_flags = flags;
    team_start_unjoined(nodes_place(placement), body);
    team_finish();
}

TEST(two_nodes_match_the_reference) {
    fixture_start_nodes(2);
    run_team("01", 0, run_drawn_cases);
    run_team("0011", GRADBUS_JOIN_REPRODUCIBLE, run_drawn_cases);
    run_team("0011", 0, cross_large_sizes);
}

/* Ranks take GPUs in turn, so that nodes have one GPU, two each, or unequally many. */
TEST(three_nodes_match_the_reference_with_any_gpus) {

    fixture_setenv("CUDASIM_PEERS", "oneway");
    fixture_start_nodes(3);
    run_team("001122", GRADBUS_JOIN_REPRODUCIBLE | GRADBUS_JOIN_F32_PARTIALS, run_drawn_cases);
    run_team("20011", GRADBUS_JOIN_REPRODUCIBLE, cross_large_sizes);
    run_team("011022", 0, cross_large_sizes);
    run_team("0121", GRADBUS_JOIN_F32_PARTIALS, run_drawn_cases);
}

static int home_network = -1;

/* The test and its children move to a network of their own, whose loopback has a public address. */
static void enter_public_network(void) {
    home_network = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWNET) < 0) {
        fd_close(&home_network);
        print_message("skipped: this user may not create a network namespace\n");
        skip();
    }
    CLEANUP_CLOSE int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq alias = {.ifr_name = "lo:1"};
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = inet_addr(PUBLIC_ADDRESS)};
    memcpy(&alias.ifr_addr, &address, sizeof address);
    REQUIRE(ioctl(fd, SIOCSIFFLAGS, &up) == 0 && ioctl(fd, SIOCSIFADDR, &alias) == 0);
    nodes_listen_at(PUBLIC_ADDRESS);
}

static int leave_public_network(UNUSED void **state) {
    int status = home_network < 0 ? 0 : setns(home_network, CLONE_NEWNET);
    fd_close(&home_network);
    return status;
}

static void sum_expecting(struct rank *self, int status, const char *text) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, false);
    FAILS(vector_sum(self->group, &vector, NULL), status, "%s", text);
    /* Lest its leaving be what the other hears of. */
    shared->counters[DONE]++;
    AWAIT(shared->counters[DONE] == self->size);
}

static void ask_for_nccl_in_vain(struct rank *self) {
    sum_expecting(self, GRADBUS_EUNSUPPORTED, "because a node has a public address");
}

static void reach_nccl(struct rank *self) {
    sum_expecting(self, GRADBUS_EDEVICE, "ncclGetUniqueId");
}

/* Each message takes several parcels. */
static void cross_in_parcels(struct rank *self) {
    enum { BYTES = 3 << 20 };
    struct gpu_checker gpu = open_checker(self, BYTES);
    checker_run(&gpu.checker, &(struct test_case){ALLREDUCE, GRADBUS_F64, GRADBUS_SUM, BYTES / 8});
    checker_run(&gpu.checker, &(struct test_case){REDUCE, GRADBUS_F64, GRADBUS_SUM, BYTES / 8 - 1});
    OK(gradbus_sync_channel(self->group, NULL));
}

/* NCCL fails as soon as it is used. */
TEST(between_public_addresses_data_goes_through_the_host_unless_the_network_is_trusted) {
    fixture_need_simulator("make NCCL fail");
    enter_public_network();
    fixture_setenv("CUDASIM_FAIL", "ncclGetUniqueId");
    nodes_start(3, "--gpu-staging=4M");
    run_team("0121", 0, run_drawn_cases);
    run_team("012", 0, cross_in_parcels);
    fixture_setenv("GRADBUS_GPU_ENGINE", "nccl");
    team_run(nodes_place("01"), ask_for_nccl_in_vain);
    fixture_setenv("GRADBUS_GPU_ENGINE", "worker");
    nodes_start(2, "--trusted-network");
    team_run(nodes_place("01"), reach_nccl);
}

static void average_integers(struct rank *self) {
    enum { CELL_BYTES = 45000 };
    struct gpu_checker gpu = open_checker(self, (size_t)self->size * CELL_BYTES);
    checker_run_integer_means(&gpu.checker, CELL_BYTES);
    OK(gradbus_sync_channel(self->group, NULL));
}

TEST(integer_averages_are_exact_with_nccls_sum_and_without) {
    fixture_setenv("CUDASIM_PEERS", "oneway");
    fixture_start_nodes(3);
    run_team("0010", 0, average_integers);
    run_team("00112", GRADBUS_JOIN_REPRODUCIBLE, average_integers);
}

/* One call on each channel, until the daemon refuses. A round of this one takes 2 MiB of scratch.
 */
static void exhaust_the_quota(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, false);
    gradbus_call call = {0};
    int status;
    while ((status = vector_sum(self->group, &vector, &call)) == 0 && call.channel < 4)
        call.channel++;
    FAILS(status, GRADBUS_ENOMEM, "quota of GPU memory is 36 MiB");
    SAYS("scratch");
    REQUIRE(call.channel == 2);
}

TEST(scratch_counts_against_the_quota_of_gpu_memory) {
    char flag[256];
    snprintf(flag, sizeof flag, "--config=%s", fixture_path("quota"));
    FILE *file = fopen(fixture_path("quota"), "w");
    REQUIRE(file && fputs("[users]\ngpu-memory = 36M\n", file) >= 0 && fclose(file) == 0);
    nodes_start(2, flag);
    team_run(nodes_place("01"), exhaust_the_quota);
}

static void average_through_nccl(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, SEVERAL_ROUNDS_FLOATS, self->index % 2);
    float *copies = calloc((size_t)self->size, sizeof(float[FLOATS]));
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    for (size_t index = 0; index < vector.count; index++)
        vector.input[index] = 1.0F / (float)(1 + (size_t)self->index + index);
    vector_upload(&vector, rank_gpu.stream);
    OK(gradbus_allreduce(self->group, vector.device, vector.device, vector.count, GRADBUS_F32,
                         GRADBUS_AVG, &rank_gpu.on_stream));
    OK(gradbus_barrier(self->group, &rank_gpu.on_stream));
    vector_download(&vector, rank_gpu.stream);
    CU(cuStreamSynchronize(rank_gpu.stream));
    OK(gradbus_sync_channel(self->group, NULL));
    for (size_t index = 0; index < vector.count; index++) {
        double sum = 0;
        for (size_t rank = 0; rank < (size_t)self->size; rank++)
            sum += 1.0 / (double)(1 + rank + index);
        double ratio = vector.output[index] * (double)self->size / sum;
        REQUIRE_THAT(ratio > 0.999999 && ratio < 1.000001, "element %zu is wrong", index);
    }
    OK(gradbus_allgather(self->group, vector.output, copies, FLOATS, GRADBUS_F32, NULL));
    for (size_t index = 0; index < (size_t)self->size * FLOATS; index++)
        REQUIRE(copies[index] == vector.output[index % FLOATS]);
    free(copies);
}

TEST(nccls_own_sum_is_divided_by_the_ranks_and_is_the_same_everywhere) {
    fixture_start_nodes(2);
    team_run(nodes_place("001"), average_through_nccl);
}

/* Two groups of two channels each, which every rank calls in an order of its own. */
static void call_in_any_order(struct rank *self) {
    enum { LINES = 4 };
    struct rank_gpu rank_gpu = rank_gpu_take_on(self, 0);
    gradbus_group *groups[] = {self->group, NULL};
    struct vector vectors[LINES];
    OK(gradbus_split(self->group, 0, -self->index, &groups[1], NULL));
    for (size_t line = 0; line < LINES; line++) {
        vectors[line] = vector_new(&rank_gpu, FLOATS + line, false);
        OK(vector_sum(groups[line / 2], &vectors[line], &(gradbus_call){.channel = line % 2}));
    }
    for (uint64_t turn = 0; turn < 15; turn++) {
        gradbus_request *requests[LINES];
        size_t first = random_mix(turn, (uint64_t)self->index) % LINES;
        for (size_t line = 0; line < LINES; line++)
            vector_upload(&vectors[line], NULL);
        for (size_t count = 0; count < LINES; count++) {
            size_t line = (first + count) % LINES;
            OK(vector_sum(groups[line / 2], &vectors[line],
                          &(gradbus_call){.channel = line % 2, .request = &requests[line]}));
        }
        for (size_t line = 0; line < LINES; line++) {
            OK(gradbus_wait(requests[line]));
            vector_download(&vectors[line], rank_gpu.stream);
            vector_check(&vectors[line], rank_gpu.stream, self->size);
        }
    }
}

TEST(groups_and_channels_launch_in_one_order_on_every_node) {

    fixture_start_nodes(3);
    team_run(nodes_place("012"), call_in_any_order);
}

static void sum_once(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FIXTURE_STAGING_BYTES / 4 / sizeof(float), false);
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
}

static int count_nccl_sums(const char *placement) {
    team_run(nodes_place(placement), sum_once);
    FILE *calls = fopen(fixture_path("calls"), "r");
    int count = 0;
    for (char name[64]; fscanf(calls, "%63s", name) == 1;)
        count += strcmp(name, "ncclAllReduce") == 0;
    fclose(calls);
    REQUIRE(truncate(fixture_path("calls"), 0) == 0);
    return count;
}

TEST(each_gpu_carries_a_slice_where_the_nodes_have_equally_many) {
    fixture_need_simulator("list NCCL's calls");
    fixture_setenv("CUDASIM_CALLS", fixture_path("calls"));
    fixture_start_nodes(2);
    assert_int_equal(count_nccl_sums("0011"), 4);
    assert_int_equal(count_nccl_sums("001"), 2);
}

static void change_gpus(struct rank *self) {
    for (int turn = 0; turn < 4; turn++) {
        struct rank_gpu rank_gpu = rank_gpu_take_on(self, (turn + self->index * (turn / 2)) % 2);
        struct vector vector = vector_new(&rank_gpu, SEVERAL_ROUNDS_FLOATS, false);
        rank_gpu.on_stream.channel = (uint32_t)turn % 2;
        OK(vector_round_trip(&rank_gpu, self->group, &vector));
    }
}

TEST(communicators_are_rebuilt_when_the_gpus_change) {
    fixture_need_gpus(2);
    fixture_start_nodes(2);
    team_run(nodes_place("0011"), change_gpus);
}

static void disagree(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, FLOATS, false);
    float *floats = self->index ? vector.input : vector.device;
    FAILS(gradbus_allreduce(self->group, floats, floats, 8, GRADBUS_F32, GRADBUS_SUM, NULL),
          GRADBUS_EMISMATCH, "on node n1) passed host memory");
    OK(vector_round_trip(&rank_gpu, self->group, &vector));
    vector.count -= (size_t)self->index;
    FAILS(vector_round_trip(&rank_gpu, self->group, &vector), GRADBUS_EMISMATCH, "4999 elements");
}

TEST(a_disagreement_between_nodes_never_reaches_nccl) {
    fixture_start_nodes(2);
    team_run(nodes_place("01"), disagree);
}

static void leave_at_once(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, SEVERAL_ROUNDS_FLOATS, self->index % 2);
    /* Real NCCL takes seconds for each group. */
    vector_sum_and_leave(&rank_gpu, &vector, fixture_is_simulated() ? 8 : 2);
}

TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there) {

    fixture_setenv("CUDASIM_DELAY_US", "3000");
    fixture_start_nodes(3);
    team_run(nodes_place("012"), leave_at_once);
}

static int expected_status;
static const char *expected_text;
static int killed_rank;

static void survive(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    struct vector vector = vector_new(&rank_gpu, SEVERAL_ROUNDS_FLOATS, self->index % 2);
    int status = 0;
    for (int turn = 0; status == 0; turn++) {
        status = vector_round_trip(&rank_gpu, self->group, &vector);
        shared->counters[RUNNING] += turn == 1;
    }
    if (self->index == killed_rank)
        return;
    FAILS(status, expected_status, "%s", expected_text);
    gradbus_group *group;
    OK(gradbus_shrink(self->group, &group, NULL));
    gradbus_leave(self->group);
    REQUIRE(gradbus_size(group) == self->size - (killed_rank >= 0));
    vector = vector_new(&rank_gpu, FLOATS, false);
    OK(vector_round_trip(&rank_gpu, group, &vector));
}

static void start_survivors(int status, const char *text, int killed) {
    expected_status = status;
    expected_text = text;
    killed_rank = killed;
    team_start(nodes_place("012"), survive);
}

/* Kills a rank, a daemon and a GPU worker in turn. */
static void survive_each_death(int first_turn) {
    for (int turn = first_turn; turn < first_turn + 3; turn++) {
        fixture_setenv("NCCLSIM_REPORT_DEATH", turn % 2 ? "1" : "0");
        fixture_start_nodes(3);
        if (turn % 3 == 2)
            start_survivors(GRADBUS_EDEVICE, "GPU worker", -1);
        else
            start_survivors(GRADBUS_EPEER_LOST, turn % 3 ? "node n2" : "rank 2 (pid", 2);
        AWAIT(shared->counters[RUNNING] == 3);
        pid_t worker;
        daemon_select(2);
        REQUIRE(daemon_workers(&worker) == 1);
        usleep((useconds_t)turn * 900);
        if (turn % 3 == 0)
            team_signal(2, SIGKILL);
        else if (turn % 3 == 1)
            nodes_signal(2, SIGKILL);
        else
            kill(worker, SIGKILL);
        team_finish();
    }
}

TEST(survivors_abort_nccl_and_build_new_communicators) {
    survive_each_death(0);
}

TEST(survivors_recover_whether_or_not_nccl_reports_a_death) {
    fixture_need_simulator("choose whether NCCL reports a death");
    survive_each_death(3);
}

TEST(an_error_from_nccl_fails_the_group_and_the_next_one_works) {
    static const char *const faults[] = {"ncclGetUniqueId", "ncclCommInitRankConfig",
                                         "ncclCommSplit",   "ncclGroupEnd:3",
                                         "ncclAllReduce:2", "ncclCommGetAsyncError:9"};
    fixture_need_simulator("make NCCL fail");
    for (size_t index = 0; index < ARRAY_LENGTH(faults); index++) {
        fixture_start_nodes(3);
        setenv("CUDASIM_FAIL", faults[index], 1);
        nodes_start_again(0);
        unsetenv("CUDASIM_FAIL");
        start_survivors(GRADBUS_EDEVICE, "failed: ", -1);
        team_finish();
    }
}

static bool is_tcp_socket(const char *path) {
    struct stat info;
    if (stat(path, &info) < 0 || !S_ISSOCK(info.st_mode))
        return false;
    char inode[32];
    snprintf(inode, sizeof inode, " %ju ", (uintmax_t)info.st_ino);
    CLEANUP_FCLOSE FILE *table = fopen("/proc/net/tcp", "re");
    REQUIRE(table);
    for (char line[256]; fgets(line, sizeof line, table);)
        if (strstr(line, inode))
            return true;
    return false;
}

static void start_a_worker_beside_a_transport(struct rank *self) {
    struct rank_gpu rank_gpu = rank_gpu_take(self);
    OK(gradbus_barrier(self->group, NULL));
    device_new(&rank_gpu, sizeof(float), false);
    pid_t worker;
    REQUIRE(daemon_workers(&worker) == 1);
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/fd/*", worker);
    glob_t found;
    REQUIRE(glob(pattern, 0, NULL, &found) == 0);
    for (size_t index = 0; index < found.gl_pathc; index++)
        REQUIRE(!is_tcp_socket(found.gl_pathv[index]));
    globfree(&found);
    OK(gradbus_barrier(self->group, NULL));
}

TEST(a_worker_inherits_none_of_the_transports_sockets) {
    fixture_start_nodes(2);
    team_start(nodes_place("01"), start_a_worker_beside_a_transport);
    team_finish();
}

int main(int argc, char **argv) {
    fixture_begin(argc, argv);
    if (nccl_library_open(&(struct nccl_library){0}) < 0) {
        printf("skipped: %s\n", error_text());
        return 77;
    }
    const struct CMUnitTest tests[] = {
        GPU_NODES_TEST(two_nodes_match_the_reference),
        GPU_NODES_TEST(three_nodes_match_the_reference_with_any_gpus),
        GPU_NODES_TEST(integer_averages_are_exact_with_nccls_sum_and_without),
        GPU_NODES_TEST(scratch_counts_against_the_quota_of_gpu_memory),
        GPU_NODES_TEST(nccls_own_sum_is_divided_by_the_ranks_and_is_the_same_everywhere),
        GPU_NODES_TEST(groups_and_channels_launch_in_one_order_on_every_node),
        GPU_NODES_TEST(each_gpu_carries_a_slice_where_the_nodes_have_equally_many),
        GPU_NODES_TEST(communicators_are_rebuilt_when_the_gpus_change),
        GPU_NODES_TEST(a_disagreement_between_nodes_never_reaches_nccl),
        GPU_NODES_TEST(a_rank_may_leave_as_soon_as_its_own_result_is_there),
        GPU_NODES_TEST(survivors_abort_nccl_and_build_new_communicators),
        GPU_NODES_TEST(survivors_recover_whether_or_not_nccl_reports_a_death),
        GPU_NODES_TEST(an_error_from_nccl_fails_the_group_and_the_next_one_works),
        GPU_NODES_TEST(a_worker_inherits_none_of_the_transports_sockets),
        /* Last, since the network is left only at the end. */
        GPU_NODES_TEST(
            between_public_addresses_data_goes_through_the_host_unless_the_network_is_trusted),
    };
    return cmocka_run_group_tests(tests, NULL, leave_public_network);
}

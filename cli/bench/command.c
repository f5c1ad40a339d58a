/* The command line of `gradbus bench`. The short flags are those of nccl-tests. */
#include <ctype.h>
#include <getopt.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/gpu.h"
#include "base/parse.h"
#include "cli/bench/bench.h"
#include "cli/bench/fatal.h"
#include "cli/bench/report.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/rendezvous.h"
#include "shm/place.h"

static const char usage[] =
    "Usage: gradbus bench [OPERATION] [OPTION]...\n"
    "Time a collective and check its results. OPERATION is allreduce (default), reduce,\n"
    "broadcast, allgather, reduce_scatter, alltoall, gather, scatter or barrier.\n"
    "\n"
    "  --ranks COUNT             processes to start (default: 2)\n"
    "  --local-nodes COUNT       spread them over this many daemons on this machine\n"
    "  -b, --minbytes SIZE       first size (default: 8)\n"
    "  -e, --maxbytes SIZE       last size (default: 128M)\n"
    "  -f, --stepfactor FACTOR   multiply the size by this (default: 2)\n"
    "  -i, --stepbytes SIZE      or add this to it\n"
    "  -d, --datatype TYPE       f16, bf16, f32 (default), f64, i8, u8, i32, u32, i64, u64,\n"
    "                            NCCL's name for one of them, or all\n"
    "  -o, --op OPERATOR         sum (default), prod, min, max, avg or all\n"
    "  -r, --root RANK           (default: 0)\n"
    "  -n, --iters COUNT         timed calls for each size (default: more for smaller sizes)\n"
    "  -w, --warmup_iters COUNT  calls before those (default: a quarter as many)\n"
    "  -c, --check 0|1           check the results (default: 1)\n"
    "  --memory KIND             daemon (default) or ordinary\n"
    "  --device [ORDINAL|all]    use GPU memory and a stream: on that GPU, or with all (default)\n"
    "                            rank r on GPU r modulo their number\n"
    "  --busy                    with --device, run other kernels meanwhile, as a trainer would\n"
    "  --nccl                    with --device, measure plain NCCL instead\n"
    "  --graph                   with --device, time the calls replayed in a CUDA graph\n"
    "  --engines                 with --device, measure every GPU engine beside plain NCCL\n"
    "  --no-pin                  do not pin each rank to a CPU\n"
    "  --as-rank                 be one rank of a job that another launcher has started\n"
    "  --json                    print JSON\n";

struct request {
    struct bench bench;
    struct launch launch;
    char **argv;
    bool is_rank, has_min, has_max, has_memory, wants_help;
};

static int parse_set(const char *what, const char *text, const char *const *names, int count,
                     uint32_t *set) {
    bool is_all = strcmp(text, "all") == 0;
    int index = is_all ? 0 : parse_choice(what, text, names, count);
    if (index >= 0)
        *set = is_all ? (1U << count) - 1 : 1U << index;
    return MIN(index, 0);
}

static int parse_ops(void *context, const char *text) {
    struct request *request = context;
    return parse_set("-o", text, op_names, OP_COUNT, &request->bench.ops);
}

static int parse_dtypes(void *context, const char *text) {
    struct request *request = context;
    static const char *const nccl_names[BENCH_DTYPES] = {"half",  "bfloat16", "float", "double",
                                                         "int8",  "uint8",    "int32", "uint32",
                                                         "int64", "uint64"};
    if (parse_set("-d", text, nccl_names, BENCH_DTYPES, &request->bench.dtypes) == 0)
        return 0;
    return parse_set("-d", text, dtype_names, BENCH_DTYPES, &request->bench.dtypes);
}

static void drop_separators(char *to, size_t capacity, const char *from) {
    for (; *from && capacity > 1; from++) {
        if (*from != '_' && *from != '-') {
            *to++ = *from;
            capacity--;
        }
    }
    *to = '\0';
}

/* all_reduce, reduce-scatter and the like are taken too. */
static int parse_kind(const char *text, enum kind *kind) {
    const char *names[KIND_COLLECTIVES];
    char given[32];
    drop_separators(given, sizeof given, text);
    for (*kind = 0; *kind < KIND_COLLECTIVES; ++*kind) {
        char known[32];
        names[*kind] = shapes[*kind].name;
        drop_separators(known, sizeof known, names[*kind]);
        if (strcasecmp(given, known) == 0)
            return 0;
    }
    int index = parse_choice("the operation", text, names, KIND_COLLECTIVES);
    *kind = (enum kind)MAX(index, 0);
    return MIN(index, 0);
}

/* getopt takes an optional value only after "=". The next word is one too, unless it is a flag or
 * the operation. */
static int parse_device(void *context, const char *text) {
    struct request *request = context;
    const char *next = request->argv[optind];
    enum kind kind;
    if (!text && next && (next[0] != '-' || isdigit((unsigned char)next[1])) &&
        parse_kind(next, &kind) < 0)
        text = request->argv[optind++];
    request->bench.device = EVERY_GPU;
    if (text && strcmp(text, "all") != 0 &&
        parse_integer("--device", text, 0, MAX_GPUS - 1, &request->bench.device) < 0)
        return ERROR(GRADBUS_EINVAL, "--device is \"%s\"; it must be all, or a GPU from 0 to %d",
                     text, MAX_GPUS - 1);
    return 0;
}

static int parse_step_factor(void *context, const char *text) {
    struct request *request = context;
    request->bench.step_bytes = 0;
    return parse_integer("-f", text, 2, 1 << 20, &request->bench.step_factor);
}

static int parse_step_bytes(void *context, const char *text) {
    struct request *request = context;
    int status = parse_size("-i", text, &request->bench.step_bytes);
    if (status == 0 && !request->bench.step_bytes)
        return ERROR(GRADBUS_EINVAL, "-i must be more than 0");
    return status;
}

static int parse_memory(void *context, const char *text) {
    static const char *const memories[] = {"daemon", "ordinary"};
    struct request *request = context;
    int index = parse_choice("--memory", text, memories, ARRAY_LENGTH(memories));
    request->bench.uses_ordinary_memory = index == 1;
    return MIN(index, 0);
}

static int check_gpu_flags(struct request *request) {
    struct bench *bench = &request->bench;
    const char *gpu_flag = bench->uses_nccl          ? "--nccl"
                           : bench->keeps_gpu_busy   ? "--busy"
                           : bench->uses_graph       ? "--graph"
                           : bench->compares_engines ? "--engines"
                                                     : NULL;
    if (bench->device == NO_GPU && gpu_flag)
        return ERROR(GRADBUS_EINVAL, "%s needs --device", gpu_flag);
    if (bench->compares_engines && bench->uses_nccl)
        return ERROR(GRADBUS_EINVAL, "--engines measures plain NCCL too, so leave --nccl out");
    if (bench->compares_engines && bench->kind == KIND_BARRIER)
        return ERROR(GRADBUS_EINVAL, "--engines needs an operation with data");
    if (!bench->uses_nccl)
        return 0;
    if (bench->kind == KIND_BARRIER)
        return ERROR(GRADBUS_EINVAL, "NCCL has no barrier");
    if (request->has_memory && !bench->uses_ordinary_memory)
        return ERROR(GRADBUS_EINVAL, "--nccl uses ordinary memory, not the daemon's");
    bench->uses_ordinary_memory = true;
    return 0;
}

static int complete_request(struct request *request) {
    struct bench *bench = &request->bench;
    struct launch *launch = &request->launch;
    if (!request->has_max)
        bench->max_bytes = MAX(bench->max_bytes, bench->min_bytes);
    if (!request->has_min)
        bench->min_bytes = MIN(bench->min_bytes, bench->max_bytes);
    if (bench->min_bytes > bench->max_bytes)
        return ERROR(GRADBUS_EINVAL, "-b must not be more than -e");
    if (bench->max_bytes > MAX_BUFFER_BYTES)
        return ERROR(GRADBUS_EINVAL, "a buffer holds at most %s",
                     text_of_size(MAX_BUFFER_BYTES).chars);
    request->is_rank |= !launch->ranks && !launch->local_nodes && getenv("GRADBUS_RANK");
    launch->ranks = launch->ranks ? launch->ranks : MAX(launch->local_nodes, 2);
    if (!request->is_rank && bench->root >= launch->ranks)
        return ERROR(GRADBUS_EINVAL, "root %d is out of range for %d ranks", (int)bench->root,
                     (int)launch->ranks);
    int status = rendezvous_check_nodes(launch);
    return status < 0 ? status : check_gpu_flags(request);
}

static int parse(struct request *request, int argc, char **argv) {
    struct bench *bench = &request->bench;
    const struct flag flags[] = {
        {"ranks", .integer = &request->launch.ranks, 1, MAX_RANKS},
        {"local-nodes", .integer = &request->launch.local_nodes, 1, MAX_RANKS},
        {"minbytes", 'b', &request->has_min, .bytes = &bench->min_bytes},
        {"maxbytes", 'e', &request->has_max, .bytes = &bench->max_bytes},
        {"stepfactor", 'f', .parse = parse_step_factor},
        {"stepbytes", 'i', .parse = parse_step_bytes},
        {"datatype", 'd', .parse = parse_dtypes},
        {"op", 'o', .parse = parse_ops},
        {"root", 'r', .integer = &bench->root, 0, MAX_RANKS - 1},
        {"iters", 'n', .integer = &bench->iterations, 1, INT32_MAX},
        {"warmup_iters", 'w', .integer = &bench->warmup, 0, INT32_MAX},
        {"check", 'c', .integer = &bench->checks, 0, INT32_MAX},
        {"memory", .is_given = &request->has_memory, .parse = parse_memory},
        {"device", .parse = parse_device, .is_value_optional = true},
        {"busy", .is_given = &bench->keeps_gpu_busy},
        {"nccl", .is_given = &bench->uses_nccl},
        {"graph", .is_given = &bench->uses_graph},
        {"engines", .is_given = &bench->compares_engines},
        {"no-pin", .is_given = &bench->skips_pinning},
        {"as-rank", .is_given = &request->is_rank},
        {"json", .is_given = &bench->prints_json},
        {"help", 'h', &request->wants_help},
        {0},
    };
    int status = flags_parse(argc, argv, usage, flags, OPERANDS_ANYWHERE, request);
    if (status == 0 && optind < argc)
        status = parse_kind(argv[optind++], &bench->kind);
    if (status == 0 && optind < argc)
        status = ERROR(GRADBUS_EINVAL, "unexpected argument \"%s\"", argv[optind]);
    return status < 0 ? status : complete_request(request);
}

static int launch_ranks(struct launch *launch, int argc, char **argv) {
    char self[PATH_MAX];
    CLEANUP_FREE char **command =
        realpath("/proc/self/exe", self) ? calloc((size_t)argc + 3, sizeof *command) : NULL;
    if (!command)
        return ERROR(GRADBUS_ESYSTEM, "%s", strerror(errno));
    command[0] = self;
    command[1] = argv[0];
    command[2] = "--as-rank";
    memcpy(command + 3, argv + 1, (size_t)(argc - 1) * sizeof *command);
    launch->command = command;
    return supervisor_run(launch);
}

static int be_rank(const struct bench *bench) {
    if (bench->compares_engines)
        return bench_compare_engines(bench);
    struct report report = {0};
    exit_on_error(bench_measure(bench, NULL, &report));
    if (report.bench)
        report_end(&report);
    return report.wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}

int command_bench(int argc, char **argv) {
    struct request request = {
        .bench = {.kind = KIND_ALLREDUCE,
                  .min_bytes = 8,
                  .max_bytes = 128 * MIB,
                  .step_factor = 2,
                  .dtypes = 1U << GRADBUS_F32,
                  .ops = 1U << GRADBUS_SUM,
                  .iterations = -1,
                  .warmup = -1,
                  .device = NO_GPU,
                  .checks = true},
        .launch = {.name = "gradbus bench", .grace_ns = DEFAULT_GRACE_NS},
        .argv = argv,
    };
    if (parse(&request, argc, argv) < 0)
        return EXIT_USAGE;
    if (request.wants_help) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    return request.is_rank ? be_rank(&request.bench) : launch_ranks(&request.launch, argc, argv);
}

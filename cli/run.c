/* The command line of `gradbus run`. */
#include <unistd.h>

#include "base/parse.h"
#include "base/rank_set.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/mps.h"
#include "cli/preload.h"
#include "cli/rendezvous.h"
#include "cli/supervisor.h"

enum { DEFAULT_MAX_RESTARTS = 10 };

static const char usage[] =
    "Usage: gradbus run -n RANKS [OPTION]... [--] COMMAND [ARGUMENT]...\n"
    "Start the ranks of a job, and a daemon for it if none is running.\n"
    "\n"
    "  -n, --ranks RANKS     how many processes to start\n"
    "  --local-nodes COUNT   spread them over this many daemons, to rehearse a cluster\n"
    "  --mps                 give the job an NVIDIA MPS server and a daemon of its own\n"
    "  --preload             take over NCCL, and PyTorch's \"gloo\", in an unmodified program\n"
    "  --restart             start a rank again when it fails\n"
    "  --max-restarts COUNT  with --restart, how often for each rank (default: 10)\n"
    "  --grace TIME          how long the others may run after a rank has failed (default: 5s)\n"
    "  --keep-going          let the others run for as long as they like\n"
    "  --tag-output          start each line of output with its rank\n";

static int parse_grace(void *launch, const char *value) {
    return parse_duration("--grace", value, MOST_BARE_PAUSE_S,
                          &((struct launch *)launch)->grace_ns);
}

int command_run(int argc, char **argv) {
    struct launch launch = {.name = "gradbus run", .grace_ns = DEFAULT_GRACE_NS};
    int64_t max_restarts = DEFAULT_MAX_RESTARTS;
    bool restarts = false;
    bool preloads = false;
    const struct flag flags[] = {
        {"ranks", 'n', .integer = &launch.ranks, 1, MAX_RANKS},
        {"local-nodes", .integer = &launch.local_nodes, 1, MAX_RANKS},
        {"mps", .is_given = &launch.has_mps},
        {"preload", .is_given = &preloads},
        {"restart", .is_given = &restarts},
        {"max-restarts", .integer = &max_restarts, 0, INT32_MAX},
        {"grace", .parse = parse_grace},
        {"keep-going", .is_given = &launch.keeps_going},
        {"tag-output", .is_given = &launch.tags_output},
        {0},
    };
    if (flags_parse(argc, argv, usage, flags, OPERANDS_AFTER_FLAGS, &launch) < 0)
        return EXIT_USAGE;
    if (!launch.ranks)
        return ERROR(EXIT_USAGE, "-n RANKS is required");
    if (optind == argc)
        return ERROR(EXIT_USAGE, "there is no command to run");
    if (rendezvous_check_nodes(&launch) < 0)
        return EXIT_USAGE;
    launch.max_restarts = restarts ? (uint32_t)max_restarts : 0;
    launch.command = argv + optind;
    /* First, so that MPS's own processes do not get the shim. */
    struct mps mps = {0};
    int status = launch.has_mps ? mps_start(&mps) : 0;
    if (status == 0 && preloads)
        status = preload_set_environment();
    if (status == 0)
        status = supervisor_run(&launch);
    mps_stop(&mps, status != 0);
    return status;
}

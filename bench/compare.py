#!/usr/bin/env python3
"""Time a collective in gradbus, Open MPI, MPICH, Gloo and a bare loop, side by side.

On Debian, `apt-get install libopenmpi-dev libmpich-dev python3-torch` brings the peers.
Newer ones can be named by their prefix. A peer that is not found is left out.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from contest import (
    HERE,
    MPI_ENVIRONMENT,
    Times,
    build,
    build_gradbus,
    build_mpi,
    check_options,
    has_torch,
    new_parser,
    print_row,
    print_times,
    take_turns,
)
from plot import draw

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
# Those that cut the buffer into a block for each rank come last.
OPERATIONS = ["allreduce", "broadcast", "reduce"]
OPERATIONS += ["allgather", "reduce_scatter", "alltoall", "gather", "scatter"]
# Open MPI's fastest components for one node are not all on by default, so each gets a turn.
OPEN_MPI_SETTINGS = {
    "Open MPI": [],
    "Open MPI, UCX": ["pml=ucx", "pml_ucx_tls=any", "pml_ucx_devices=any"],
    "Open MPI, XHC": ["pml=ob1", "coll_xhc_priority=100"],
}
ENVIRONMENT = MPI_ENVIRONMENT | {
    "UCX_TLS": "sm,self",
    "GLOO_SOCKET_IFNAME": "lo",
}

Commands = dict[str, list[str]]


def gradbus_commands(prefix: Path, launch: list[str], scratch: Path) -> Commands:
    command = [*launch, build_gradbus(prefix, scratch)]
    return {
        "gradbus": command,
        "gradbus, ordinary pointers": ["env", "BENCH_ORDINARY_MEMORY=1", *command],
        "gradbus, GRADBUS_ASSIST=0": ["env", "GRADBUS_ASSIST=0", *command],
    }


def mpi_commands(options: argparse.Namespace, scratch: Path) -> Commands:
    commands = {}
    ranks = ["-n", str(options.ranks)]
    if found := build_mpi("openmpi", options.openmpi, scratch):
        launch = [found[0], "--oversubscribe", "--bind-to", "none", *ranks, found[1]]
        for name, settings in OPEN_MPI_SETTINGS.items():
            commands[name] = ["env", *(f"OMPI_MCA_{each}" for each in settings), *launch]
    if options.ranks > len(os.sched_getaffinity(0)):
        print("mpich is left out, since it spins when ranks share a CPU", file=sys.stderr)
    elif found := build_mpi("mpich", options.mpich, scratch):
        commands["MPICH"] = [found[0], "-hosts", "127.0.0.1", *ranks, found[1]]
    return commands


def allreduce_commands(options: argparse.Namespace, launch: list[str], scratch: Path) -> Commands:
    """The contenders that have no other operation."""
    bare = build("cc", "bare", scratch / "bare")
    commands = {"bare loop": ["env", f"BENCH_RANKS={options.ranks}", bare]}
    if has_torch(options.python):
        commands["Gloo"] = [*launch, options.python, str(HERE / "gloo.py")]
    return commands


def print_table(times: Times, sizes: list[int]) -> None:
    print_times(times, sizes)
    mpis = [values for name, values in times.items() if "MPI" in name]
    for name, values in times.items():
        if mpis and name.startswith("gradbus"):
            ratios = [min(mpi[size] for mpi in mpis) / values[size] for size in sizes]
            print_row(f"best MPI / {name}", [f"{ratio:.2f}" for ratio in ratios])
    if bare := times.get("bare loop"):
        ratios = [times["gradbus"][size] / bare[size] for size in sizes]
        print_row("gradbus / bare loop", [f"{ratio:.2f}" for ratio in ratios])


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--mpich", type=Path, help="MPICH's prefix")
    add("--operation", choices=OPERATIONS, default="allreduce")
    add("--plot", type=Path, help="also draw a picture there, which needs Matplotlib")
    add("--ranks", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("sizes", type=int, nargs="*", default=SIZES, help="in bytes")
    options = parser.parse_args()
    check_options(parser, options)
    if options.operation in OPERATIONS[3:] and any(s % (4 * options.ranks) for s in options.sizes):
        parser.error("each size must hold a whole number of floats for each rank")
    return options


def main() -> None:
    options = parse_options()
    os.environ.update(ENVIRONMENT, BENCH_OPERATION=options.operation)
    launch = [f"{options.prefix}/bin/gradbus", "run", "-n", str(options.ranks), "--"]
    with tempfile.TemporaryDirectory() as scratch:
        commands = gradbus_commands(options.prefix, launch, Path(scratch))
        commands |= mpi_commands(options, Path(scratch))
        if options.operation == "allreduce":
            commands |= allreduce_commands(options, launch, Path(scratch))
        overhead = (256 << 10) if options.ranks > len(os.sched_getaffinity(0)) else (8 << 10)
        calls = {size: 2 + (32 << 20) // (size + overhead) for size in options.sizes}
        contenders = {name: [command] for name, command in commands.items()}
        times = take_turns(contenders, calls, options.ranks, options.rounds)
    if options.json:
        print(json.dumps(times, indent=2))
    else:
        print_table(times, options.sizes)
    if options.plot:
        draw(times, f"{options.operation} of f32, {options.ranks} ranks", options.plot)


if __name__ == "__main__":
    main()

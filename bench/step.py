#!/usr/bin/env python3
"""Time a gradient set's step beside a plain allreduce, its overlap, and the tracking of hazards.

The overlap is between two network namespaces, which need iproute2, and root or user namespaces.
"""

import argparse
import os
import re
import statistics
import subprocess
from pathlib import Path

from cluster import GRADBUS_NETWORKS, GRADBUS_PORT, parse_rate, socket_of, start_daemons
from contest import HERE, Launch, gradbus_flags, print_heading, print_row, run_together
from network import SCRATCH, Network, isolate

RANKS = 2
Figures = dict[str, float]


def run(launch: Launch, rounds: int) -> list[Figures]:
    printed = [run_together(launch) for _ in range(rounds)]
    return [
        {name: float(us) for name, us in re.findall(r"result (\w+) ([\d.]+)", text)}
        for text in printed
    ]


def median(rounds: list[Figures], name: str) -> float:
    return statistics.median(each[name] for each in rounds)


def identity(rank: int, job: str) -> list[str]:
    return ["env", f"GRADBUS_JOB={job}", f"GRADBUS_RANK={rank}", f"GRADBUS_WORLD_SIZE={RANKS}"]


def on_one_node(*command: str) -> Launch:
    """Each rank is pinned to a CPU."""
    cpus = sorted(os.sched_getaffinity(0))
    pinned = [["taskset", "-c", str(cpus[rank % len(cpus)]), *command] for rank in range(RANKS)]
    own = "GRADBUS_EMBEDDED=1"
    return [[*identity(rank, command[1]), own, *pinned[rank]] for rank in range(RANKS)]


def print_tensors(program: str, count: int) -> None:
    rounds = run(on_one_node(program, "tensors"), count)
    ratio = statistics.median(each["step"] / each["allreduce"] for each in rounds)
    print_heading("microseconds", ["allreduce", "step", "ratio"])
    times = [f"{median(rounds, name):.0f}" for name in ("allreduce", "step")]
    print_row("1,000 tensors of 4 KiB", [*times, f"{ratio:.2f}"])


def print_overlap(program: str, network: Network, count: int) -> None:
    print_heading("milliseconds", ["allreduce", "backward", "step", "hidden"])
    for manner, label in (("work", "computes"), ("sleep", "sleeps")):
        launch = [
            network.on(node, *identity(rank, manner), f"GRADBUS_SOCKET={socket_of(node)}")
            for rank, node in enumerate(network.nodes)
        ]
        rounds = run([[*command, program, "overlap", manner] for command in launch], count)
        hidden = statistics.median(
            1 - (each["step"] - each["backward"]) / each["allreduce"] for each in rounds
        )
        times = [f"{median(rounds, name) / 1e3:.0f}" for name in ("allreduce", "backward", "step")]
        print_row(f"a backward pass that {label}", [*times, f"{hidden:.0%}"])


def print_hazards(program: str, count: int) -> None:
    rounds = run(on_one_node(program, "hazards"), count)
    labels = {"alone": "blocking, with one channel open", "beside": "blocking, with five"}
    labels |= {name: f"one of {int(name):,} outstanding" for name in rounds[0] if name.isdigit()}
    print_heading("a call", ["microseconds"])
    for name, label in labels.items():
        print_row(label, [f"{median(rounds, name):.3g}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefix", type=Path, default=HERE.parent / "build", help="gradbus's prefix or build tree")
    add("--rounds", type=int, default=3)
    add("--rate", type=parse_rate, default="1gbit", help="of the link between the nodes")
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    if options.rounds < 1 or not (prefix / "bin/gradbus").exists():
        parser.error(f"it takes at least one round, and a bin/gradbus in {prefix}")
    isolate()
    network = Network(RANKS, options.rate)  # first, since its links take a moment to come up
    program = str(SCRATCH / "step")
    build = ["cc", "-O3", "-march=native", "-o", program, str(HERE / "step.c")]
    subprocess.run([*build, *gradbus_flags(prefix)], check=True)
    print_tensors(program, options.rounds)
    print()
    print_hazards(program, options.rounds)
    print()
    start_daemons(network, prefix, GRADBUS_PORT, GRADBUS_NETWORKS["trusted"])
    print_overlap(program, network, options.rounds)


if __name__ == "__main__":
    main()

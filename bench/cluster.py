#!/usr/bin/env python3
"""Time an in-place f32 allreduce across nodes in gradbus, Open MPI and Gloo, over the same links.

The nodes are network namespaces on this machine, joined by veth. It needs iproute2, and root or
user namespaces. compare.py says where the peers come from; one that is not found is left out.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from contest import (
    HERE,
    MPI_ENVIRONMENT,
    PASSES,
    Launch,
    Times,
    build_gradbus,
    build_mpi,
    check_options,
    has_torch,
    measure,
    name_size,
    new_parser,
    print_heading,
    print_row,
    print_times,
    run_together,
    take_turns,
)
from network import HEADER_BYTES, LINK, MOST_NODES, SCRATCH, Network, isolate

SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
SHAPED_SIZES = [8, 64 << 10, 1 << 20, 64 << 20]
MOST_COUNTED_BYTES = 16 << 20
GRADBUS_PORT = 7000
GLOO_PORT = 7200
START_S = 30
# Shared memory within a node and TCP between nodes.
OPEN_MPI_COMMON = ["pml=ob1", "btl=self,sm,tcp", f"btl_tcp_if_include={LINK}"]
# No one setting is the fastest at every size, so each gets a turn.
OPEN_MPI_SETTINGS = {
    "Open MPI, han": ["coll_han_priority=100"],
    "Open MPI, han, 1 MiB segments": [
        "coll_han_priority=100",
        "coll_han_allreduce_segsize=1048576",
    ],
    "Open MPI, han, simple": ["coll_han_priority=100", "coll_han_use_simple_allreduce=1"],
    "Open MPI, flat": ["coll=^han"],
    "Open MPI, ring": [
        "coll=^han",
        "coll_tuned_use_dynamic_rules=1",
        "coll_tuned_allreduce_algorithm=4",
    ],
}
# Each has a cluster of its own, with these flags.
GRADBUS_NETWORKS = {"trusted": ["--trusted-network"], "sealed": []}
GRADBUS_MEMORY = {"": [], ", ordinary pointers": ["BENCH_ORDINARY_MEMORY=1"]}

Contenders = dict[str, Launch]


def placement(network: Network, options: argparse.Namespace) -> list[str]:
    """Each rank's node."""
    return [node for node in network.nodes for _ in range(options.ranks)]


def chosen(settings: dict[str, list[str]], options: argparse.Namespace) -> dict[str, list[str]]:
    return {name: each for name, each in settings.items() if options.only.search(name)}


def socket_of(node: str, port: int = GRADBUS_PORT) -> Path:
    return SCRATCH / f"{node}-{port}.socket"


def start_daemons(network: Network, prefix: Path, port: int, flags: list[str]) -> None:
    """They end with this program's namespaces."""
    key, log = SCRATCH / f"key-{port}", SCRATCH / "daemons.log"
    run_together([[f"{prefix}/bin/gradbus", "keygen", str(key)]])
    coordinator = f"{network.addresses['node0']}:{port}"
    for node, address in network.addresses.items():
        socket = socket_of(node, port)
        command = [f"{prefix}/bin/gradbusd", "--socket", str(socket), "--node", node]
        command += ["--listen", f"{address}:{port}", "--coordinator", coordinator]
        command += ["--key-file", str(key), *flags]
        with log.open("a") as output:
            daemon = subprocess.Popen(network.on(node, *command), stdout=output, stderr=output)
        deadline = time.monotonic() + START_S
        while not socket.exists():
            if daemon.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"gradbusd did not start on {node}:\n{log.read_text()}")
            time.sleep(0.01)


def gradbus_contenders(network: Network, options: argparse.Namespace) -> Contenders:
    program = build_gradbus(options.prefix, SCRATCH)
    nodes = placement(network, options)
    threads = [f"--network-threads={options.threads}"] if options.threads else []

    def command(rank: int, port: int, job: int, settings: list[str]) -> list[str]:
        place = [f"GRADBUS_SOCKET={socket_of(nodes[rank], port)}", f"GRADBUS_JOB=bench{job}"]
        place += [f"GRADBUS_RANK={rank}", f"GRADBUS_WORLD_SIZE={len(nodes)}"]
        return network.on(nodes[rank], "env", *place, *settings, program)

    contenders = {}
    for port, (kind, flags) in enumerate(GRADBUS_NETWORKS.items(), GRADBUS_PORT):
        named = {f"gradbus, {kind}{memory}": each for memory, each in GRADBUS_MEMORY.items()}
        if variants := chosen(named, options):
            start_daemons(network, options.prefix, port, flags + threads)
        for job, (name, settings) in enumerate(variants.items()):
            contenders[name] = [command(rank, port, job, settings) for rank in range(len(nodes))]
    return contenders


def mpi_contenders(network: Network, options: argparse.Namespace) -> Contenders:
    variants = chosen(OPEN_MPI_SETTINGS, options)
    if not variants or not (found := build_mpi("openmpi", options.openmpi, SCRATCH)):
        return {}
    ranks = len(placement(network, options))
    # Open MPI believes that each node has all of this machine's CPUs.
    crowded = ranks > len(os.sched_getaffinity(0))
    common = [*OPEN_MPI_COMMON, f"mpi_yield_when_idle={int(crowded)}"]
    hosts = ",".join(f"{node}:{options.ranks}" for node in network.nodes)
    launch = [found[0], "--mca", "plm_rsh_agent", str(network.agent), "--host", hosts]
    launch += ["--bind-to", "none", "-n", str(ranks)]

    def command(settings: list[str]) -> list[str]:
        flags = [word for each in common + settings for word in ("--mca", *each.split("="))]
        return network.on("node0", *launch, *flags, found[1])

    return {name: [command(settings)] for name, settings in variants.items()}


def gloo_contenders(network: Network, options: argparse.Namespace) -> Contenders:
    if not options.only.search("Gloo") or not has_torch(options.python):
        return {}
    nodes = placement(network, options)
    common = [f"MASTER_ADDR={network.addresses['node0']}", f"MASTER_PORT={GLOO_PORT}"]
    common += [f"WORLD_SIZE={len(nodes)}", f"GLOO_SOCKET_IFNAME={LINK}"]
    program = [options.python, str(HERE / "gloo.py")]
    return {
        "Gloo": [
            network.on(node, "env", f"RANK={rank}", *common, *program)
            for rank, node in enumerate(nodes)
        ]
    }


def stream_rates(network: Network) -> list[int]:
    """Bits per second in each direction of one TCP connection, both flowing at once."""
    program, address = [sys.executable, str(HERE / "stream.py")], network.addresses["node0"]
    ends = {"node0": "listen", "node1": "connect"}
    printed = run_together(
        [network.on(node, *program, role, address) for node, role in ends.items()]
    )
    return [int(rate) for rate in re.findall(r"received (\d+)", printed)]


def least_bytes(size: int, nodes: int) -> float:
    """What some node must send, whatever the algorithm."""
    return 2 * (nodes - 1) / nodes * size


def count_traffic(network: Network, launch: Launch, size: int, ranks: int) -> float:
    """The busiest node's payload in a run of its own, as a multiple of the least."""
    before = {node: network.payload_sent(node) for node in network.nodes}
    measure(launch, {size: 1}, ranks)
    most = max(network.payload_sent(node) - before[node] for node in network.nodes)
    return most / (PASSES * least_bytes(size, len(network.nodes)))


def print_ratios(times: Times, sizes: list[int]) -> None:
    for peer, label in (("Open MPI", "best MPI"), ("Gloo", "Gloo")):
        theirs = [values for name, values in times.items() if name.startswith(peer)]
        for name, values in times.items():
            if theirs and name.startswith("gradbus"):
                ratios = [min(each[size] for each in theirs) / values[size] for size in sizes]
                print_row(f"{label} / {name}", [f"{ratio:.2f}" for ratio in ratios])
    for memory in GRADBUS_MEMORY:
        sealed, trusted = (times.get(f"gradbus, {kind}{memory}") for kind in ("sealed", "trusted"))
        if sealed and trusted:
            ratios = [sealed[size] / trusted[size] for size in sizes]
            print_row(f"sealed / trusted{memory}", [f"{ratio:.2f}" for ratio in ratios])


def print_shares(times: Times, options: argparse.Namespace) -> None:
    # Anything smaller fits largely in the token bucket, and so passes faster than the line.
    if not (sizes := [size for size in options.sizes if size >= options.rate / 500]):
        return
    print()
    print_heading("share of line rate", [name_size(size) for size in sizes])
    for name, values in times.items():
        rates = [8e6 * least_bytes(size, options.nodes) / values[size] for size in sizes]
        print_row(name, [f"{rate / options.rate:.1%}" for rate in rates])
    print(
        f"\nThat is 2(K-1)/K of the buffer over the time, against {options.rate / 1e9:g} Gbit/s"
        " each way.\nHeaders count against the line, so with 1500-byte packets TCP can reach 95.6%."
    )


def print_traffic(traffic: dict[str, float], size: int) -> None:
    print()
    print_heading("sent by the busiest node / 2(K-1)/K", [name_size(size)])
    for name, multiple in traffic.items():
        print_row(name, [f"{multiple:.4f}"])
    print(
        f"\nThat is the link's byte counter less {HEADER_BYTES} bytes of headers for each packet"
        " that it counted.\nStart-up, barriers, retransmissions and the library's own headers"
        " remain in it."
    )


def parse_rate(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*)([mg])bit", text.lower())
    if not found:
        raise argparse.ArgumentTypeError("a rate is like 100mbit or 1gbit")
    return int(found[1]) * {"m": 10**6, "g": 10**9}[found[2]]


def parse_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--nodes", type=int, default=2)
    add("--ranks", type=int, default=2, help="on each node")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, help="the daemons' --network-threads")
    add("--rate", type=parse_rate, help="shape each link, as in 1gbit")
    add("--only", type=parse_pattern, default="", help="a pattern for the contenders' names")
    add("sizes", type=int, nargs="*", help="in bytes")
    options = parser.parse_args()
    options.sizes = options.sizes or (SHAPED_SIZES if options.rate else SIZES)
    check_options(parser, options)
    if not 2 <= options.nodes <= MOST_NODES:
        parser.error(f"there must be 2 to {MOST_NODES} nodes")
    return options


def main() -> None:
    options = parse_options()
    isolate()
    os.environ.update(MPI_ENVIRONMENT)
    network = Network(options.nodes, options.rate)
    contenders = (
        gradbus_contenders(network, options)
        | mpi_contenders(network, options)
        | gloo_contenders(network, options)
    )
    if not contenders:
        sys.exit("there is no contender to run")
    ranks = options.nodes * options.ranks
    stream = stream_rates(network)
    counted = min(options.sizes[-1], MOST_COUNTED_BYTES)
    traffic = {
        name: count_traffic(network, run, counted, ranks) for name, run in contenders.items()
    }
    calls = {size: 1 + (24 << 20) // (size + (256 << 10)) for size in options.sizes}
    times = take_turns(contenders, calls, ranks, options.rounds)
    if options.json:
        results = {"microseconds": times, "traffic": traffic, "stream_bits_per_s": stream}
        print(json.dumps(results, indent=2))
        return
    rates = " and ".join(f"{rate / 1e9:.3f}" for rate in stream)
    print(f"{options.nodes} nodes x {options.ranks} ranks.", end=" ")
    print(f"A plain TCP stream carries {rates} Gbit/s, both ways at once.\n")
    print_times(times, options.sizes)
    print_ratios(times, options.sizes)
    if options.rate:
        print_shares(times, options)
    print_traffic(traffic, counted)


if __name__ == "__main__":
    main()

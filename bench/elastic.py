#!/usr/bin/env python3
"""Time an accumulator: a round beside an allreduce, kills, a straggler, and the daemon's costs."""

import argparse
import contextlib
import math
import os
import random
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from contest import HERE, gradbus_flags, name_size, print_heading, print_row, run_together

MIB = 1 << 20
STEP_US = 5000
PARTS = ["latency", "kills", "nodes", "straggler", "memory", "growth"]
Process = subprocess.Popen[str]


@dataclass
class Result:
    time_us: float
    members: int
    version: int


@dataclass
class Rig:
    """Daemons and members, which end with the `with` block."""

    prefix: Path
    folder: Path
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def start(self, *command: object, watched: bool, **variables: str) -> Process:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdout=subprocess.PIPE if watched else subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | variables,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def daemon(self, node: int, *flags: str) -> Process:
        path = self.folder / f"node{node}"
        path.unlink(missing_ok=True)
        daemon = self.start(self.prefix / "bin/gradbusd", "--socket", path, *flags, watched=False)
        while not path.exists():
            if daemon.poll() is not None:
                raise SystemExit(f"{daemon.args!r} failed")
            time.sleep(0.005)
        return daemon

    def member(
        self, size: int, step_us: int, *, quorum: float = 1, node: int = 0, watched: bool = False
    ) -> Process:
        names = {"GRADBUS_JOB": "bench", "GRADBUS_SOCKET": str(self.folder / f"node{node}")}
        program = self.folder / "elastic"
        return self.start(program, "train", size, step_us, quorum, watched=watched, **names)


def results(member: Process) -> Iterator[Result]:
    assert member.stdout
    for line in member.stdout:
        time_us, members, version = line.split()
        yield Result(float(time_us), int(members), int(version))
    raise SystemExit("a member has ended")


def await_members(stream: Iterator[Result], count: int) -> Result:
    return next(result for result in stream if result.members == count)


def take(stream: Iterator[Result], count: int) -> list[Result]:
    return [next(stream) for _ in range(count)]


def gaps_ms(seen: list[Result]) -> list[float]:
    return [(b.time_us - a.time_us) / 1e3 for a, b in pairwise(seen)]


def delay_of_kill(stream: Iterator[Result], victim: Process, members: int) -> float:
    """The longest wait for a result from the kill until it is known, less the usual wait."""
    await_members(stream, members)
    seen = take(stream, 8)
    usual_ms = statistics.median(gaps_ms(seen))
    time.sleep(random.uniform(0, usual_ms / 1e3))
    victim.kill()
    killed_us = time.monotonic_ns() / 1e3
    while seen[-1].time_us < killed_us or seen[-1].members == members:
        seen.append(next(stream))
    victim.wait()
    first = max(index for index, result in enumerate(seen) if result.time_us < killed_us)
    return max(gaps_ms(seen[first:])) - usual_ms


def print_delays(label: str, delays: list[float]) -> None:
    delays.sort()
    ranked = [statistics.median(delays), delays[math.ceil(0.99 * len(delays)) - 1], delays[-1]]
    print_row(label, [str(len(delays)), *(f"{ms:.1f}" for ms in ranked)])


def latency(rig: Rig) -> None:
    print_heading("microseconds, with 4 members", ["allreduce", "round", "ratio"])
    for size, zeroes in ((16 * MIB, 1), (16 * MIB, 0), (MIB, 1), (4096, 1)):
        run = ["env", "GRADBUS_EMBEDDED=1", str(rig.prefix / "bin/gradbus"), "run", "-n", "4"]
        printed = run_together(
            [[*run, str(rig.folder / "elastic"), "race", str(size), str(zeroes)]]
        )
        pairs = [(float(a), float(b)) for a, b in re.findall(r"result (\S+) (\S+)", printed)]
        round_us, allreduce_us = (statistics.median(times) for times in zip(*pairs, strict=True))
        cells = [f"{allreduce_us:.0f}", f"{round_us:.0f}", f"{round_us / allreduce_us:.2f}"]
        print_row(name_size(size) + ("" if zeroes else ", with no zeroing"), cells)


def kills(rig: Rig) -> None:
    print_heading("milliseconds later than usual", ["kills", "median", "99%", "most"])
    for size in (MIB, 16 * MIB):
        with rig.stack:
            rig.daemon(0)
            stream = results(rig.member(size, STEP_US, watched=True))
            rig.member(size, STEP_US)
            rig.member(size, STEP_US)
            delays = [delay_of_kill(stream, rig.member(size, STEP_US), 4) for _ in range(200)]
            print_delays(f"a member of 4, {name_size(size)}", delays)


def nodes(rig: Rig) -> None:
    print_heading("milliseconds later than usual", ["kills", "median", "99%", "most"])
    key = rig.folder / "key"
    subprocess.run([rig.prefix / "bin/gradbus", "keygen", key], check=True, capture_output=True)
    for size in (MIB, 16 * MIB):
        with rig.stack, socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{reservation.getsockname()[1]}"
            common = [f"--key-file={key}", f"--coordinator={address}"]
            rig.daemon(0, "--node=0", f"--listen={address}", *common)
            rig.daemon(1, "--node=1", *common)
            stream = results(rig.member(size, STEP_US, watched=True))
            rig.member(size, STEP_US, node=1)
            delays = []
            for turn in range(30):
                victim = rig.daemon(2, f"--node=2-{turn}", *common)
                if turn == 0:
                    rig.member(size, STEP_US, node=2)
                delays.append(delay_of_kill(stream, victim, 3))
            print_delays(f"a daemon of 3, {name_size(size)}", delays)


def rounds_a_second(rig: Rig, size: int, has_straggler: bool) -> float:
    with rig.stack:
        rig.daemon(0)
        stream = results(rig.member(size, STEP_US, quorum=0.75, watched=True))
        for _ in range(2):
            rig.member(size, STEP_US, quorum=0.75)
        usual_us = 1e3 * statistics.median(gaps_ms([await_members(stream, 3), *take(stream, 50)]))
        if has_straggler:
            rig.member(size, int(10 * usual_us), quorum=0.75)
            await_members(stream, 4)
        take(stream, 50)
        seen = take(stream, 200)
        return 1e3 / statistics.mean(gaps_ms(seen))


def straggler(rig: Rig) -> None:
    print_heading("rounds a second", ["3 alone", "and a slow", "ratio"])
    for size in (MIB, 16 * MIB):
        pairs = [[rounds_a_second(rig, size, slow) for slow in (False, True)] for _ in range(5)]
        alone, mixed = (statistics.median(rates) for rates in zip(*pairs, strict=True))
        ratio = statistics.median(slow / fast for fast, slow in pairs)
        print_row(name_size(size), [f"{alone:.1f}", f"{mixed:.1f}", f"{ratio:.0%}"])


def memory_of(daemon: Process) -> list[str]:
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    descriptors = Path(f"/proc/{daemon.pid}/fd").iterdir()
    shared = sum(fd.stat().st_blocks * 512 for fd in descriptors if "memfd" in str(fd.readlink()))
    private = 1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0])
    return [f"{size / MIB:.2f}" for size in (shared, private)]


def memory(rig: Rig) -> None:
    print_heading("the daemon's MiB, with 4 members of 1 MiB", ["shared", "private"])
    with rig.stack:
        daemon = rig.daemon(0)
        stream = results(rig.member(MIB, 0, watched=True))
        for _ in range(3):
            rig.member(MIB, 0)
        await_members(stream, 4)
        for rounds, more in ((100, 100), (10000, 9900)):
            take(stream, more)
            print_row(f"after {rounds:,} rounds", memory_of(daemon))


def cpu_us_a_round(rig: Rig, members: int, step_us: int) -> float:
    """Of all the daemon's threads."""
    with rig.stack:
        threads = Path(f"/proc/{rig.daemon(0).pid}/task")

        def used_ns() -> int:
            return sum(int(path.read_text().split()[0]) for path in threads.glob("*/schedstat"))

        stream = results(rig.member(4096, step_us, watched=True))
        for _ in range(members - 1):
            rig.member(4096, step_us)
        await_members(stream, members)
        first, began_ns = take(stream, 20)[-1], used_ns()
        last = take(stream, 100)[-1]
        return (used_ns() - began_ns) / 1e3 / (last.version - first.version)


def growth(rig: Rig) -> None:
    print_heading("the daemon's CPU for a round of 4 KiB, microseconds", ["12", "120", "ratio"])
    for step_us in (0, STEP_US):
        pairs = [[cpu_us_a_round(rig, count, step_us) for count in (12, 120)] for _ in range(3)]
        few, many = (statistics.median(times) for times in zip(*pairs, strict=True))
        cells = [f"{few:.0f}", f"{many:.0f}", f"{many / few:.1f}"]
        print_row(f"members that take {step_us // 1000} ms", cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefix", type=Path, default=HERE.parent / "build", help="gradbus's prefix or build tree")
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    if set(options.parts) - set(PARTS) or not (prefix / "bin/gradbus").exists():
        parser.error(f"it takes only those parts, and needs a bin/gradbus in {prefix}")
    with tempfile.TemporaryDirectory(prefix="gradbus-") as folder:
        build = ["cc", "-O3", "-march=native", "-o", f"{folder}/elastic", str(HERE / "elastic.c")]
        subprocess.run([*build, *gradbus_flags(prefix)], check=True)
        for name, part in zip(
            PARTS, (latency, kills, nodes, straggler, memory, growth), strict=True
        ):
            if name in (options.parts or PARTS):
                part(Rig(prefix, Path(folder)))
                print(flush=True)


if __name__ == "__main__":
    main()

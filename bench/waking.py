#!/usr/bin/env python3
"""How soon a sleeping engine or rank wakes, with io_uring and without, in turns."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from contest import HERE, gradbus_flags, print_heading, print_row

LOOPS = {"with io_uring": "--loop=auto", "without": "--loop=epoll"}
CALLS, DEATHS = 1000, 6
Process = subprocess.Popen[str]


@contextlib.contextmanager
def job(prefix: Path, folder: Path, loop: str, calls: int) -> Iterator[list[Process]]:
    """A daemon, and two ranks that leave it a sum of 64 KiB once a millisecond."""
    socket = f"@gradbus-waking-{os.getpid()}-{time.monotonic_ns()}"
    settings = {"GRADBUS_SOCKET": socket, "GRADBUS_JOB": "waking", "GRADBUS_ASSIST": "0"}
    with contextlib.ExitStack() as stack:

        def start(*command: object, **variables: str) -> Process:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        daemon = start(prefix / "bin/gradbusd", "--socket", socket, loop)
        await_line(daemon, "listening")
        command = (folder / "sharing", 64 << 10, 1000, calls)
        ranks = [start(*command, RANK=rank, WORLD_SIZE="2", **settings) for rank in "01"]
        await_line(ranks[0], "ready")
        yield [daemon, *ranks]


def await_line(process: Process, text: str) -> None:
    if not process.stdout or not any(text in line for line in process.stdout):
        raise SystemExit(f"{process.args!r} did not say {text!r}")


def time_calls(prefix: Path, folder: Path, loop: str) -> list[float]:
    with job(prefix, folder, loop, CALLS) as (_, first, _):
        return [int(line) / 1e3 for line in first.stdout or ()]


def time_death(prefix: Path, folder: Path, loop: str) -> float:
    """From SIGKILL until the error of a rank that waits for a stopped one has been read here."""
    with job(prefix, folder, loop, 0) as (daemon, first, second):
        second.send_signal(signal.SIGSTOP)
        time.sleep(random.uniform(0.1, 0.15))
        began = time.perf_counter()
        daemon.kill()
        await_line(first, "died")
        return 1e3 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, default=HERE.parent / "build")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    calls: dict[str, list[float]] = {name: [] for name in LOOPS}
    deaths: dict[str, list[float]] = {name: [] for name in LOOPS}
    with tempfile.TemporaryDirectory(prefix="gradbus-") as scratch:
        folder = Path(scratch)
        build = ["cc", "-O2", "-o", f"{folder}/sharing", str(HERE / "sharing.c")]
        subprocess.run([*build, *gradbus_flags(prefix)], check=True)
        for _ in range(options.rounds):
            for name, loop in LOOPS.items():
                calls[name] += time_calls(prefix, folder, loop)
                deaths[name] += [time_death(prefix, folder, loop) for _ in range(DEATHS)]
    print_heading("", list(LOOPS))
    for label, times, summary in (
        ("a call once a millisecond, median µs", calls, statistics.median),
        ("the daemon's death to the error, median ms", deaths, statistics.median),
        ("the same, most", deaths, max),
    ):
        print_row(label, [f"{summary(times[name]):.1f}" for name in LOOPS])


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""What a job loses to another job on the same daemon, and to being watched."""

import argparse
import contextlib
import json
import os
import pty
import re
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from contest import HERE, gradbus_flags

KIB, MIB = 1 << 10, 1 << 20
CALLS = 5000
# Each is timed for about two seconds, so that every run meets the monitor.
WATCHED = {"8 B": (8, 3_000_000), "64 KiB": (64 * KIB, 100_000), "16 MiB": (16 * MIB, 300)}


@dataclass
class Rig:
    gradbus: Path
    program: Path
    environment: dict[str, str]
    metrics: str
    daemon_pid: int

    def job(
        self, size: int, pause_us: int, count: int, assists: bool = False
    ) -> subprocess.Popen[str]:
        command = [self.gradbus, "run", "-n", 2, self.program, size, pause_us, count]
        environment = self.environment | {"GRADBUS_ASSIST": str(int(assists))}
        job = subprocess.Popen(
            list(map(str, command)),
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        if not job.stdout or job.stdout.readline() != "ready\n":
            raise RuntimeError("a job has failed")
        return job


def fairness(rig: Rig, rounds: int) -> None:
    print(
        "| a 64 KiB allreduce, microseconds | median | 99% | 99.9% |\n| --- | ---: | ---: | ---: |"
    )
    for pause_us, pace in ((1000, "every millisecond"), (0, "back to back")):
        for has_neighbour in (False, True):
            times: list[float] = []
            for _ in range(rounds):
                neighbour = rig.job(256 * MIB, 0, 0) if has_neighbour else None
                times += [
                    int(line) / 1000
                    for line in rig.job(64 * KIB, pause_us, CALLS).communicate()[0].split()
                ]
                if neighbour:
                    if neighbour.poll() is not None:
                        raise RuntimeError("the stream has failed")
                    neighbour.terminate()
                    neighbour.communicate()
            cuts = statistics.quantiles(times, n=1000)
            title = f"{pace}, {'beside the stream' if has_neighbour else 'alone'}"
            print(f"| {title} | {cuts[499]:.0f} | {cuts[989]:.0f} | {cuts[998]:.0f} |", flush=True)


@contextlib.contextmanager
def watching(rig: Rig) -> Iterator[int]:
    """Top in a terminal, whose pid it gives, and a scrape every second."""
    outside, inside = pty.openpty()
    environment = rig.environment | {"TERM": "xterm", "LINES": "24", "COLUMNS": "80"}
    top = subprocess.Popen([rig.gradbus, "top"], stdin=inside, stdout=inside, env=environment)
    os.close(inside)
    has_ended = threading.Event()
    web = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape() -> None:
        while not has_ended.wait(1):
            web.open(rig.metrics).read()
            os.read(outside, 1 << 16)

    scraper = threading.Thread(target=scrape)
    scraper.start()
    try:
        yield top.pid
    finally:
        has_ended.set()
        scraper.join()
        top.terminate()
        top.wait()
        os.close(outside)


def time_call(rig: Rig, size: int, calls: int) -> float:
    command = [rig.gradbus, "bench", "--json", "-b", size, "-e", size, "-n", calls, "-w", 20]
    output = subprocess.check_output(list(map(str, command)), env=rig.environment)
    (result,) = json.loads(output)["results"]
    return statistics.mean(float(result[key]["time_us"]) for key in ("in_place", "out_of_place"))


def monitor(rig: Rig, rounds: int) -> None:
    print("| `gradbus bench` | unwatched, microseconds | watched over unwatched | its quartiles |")
    print("| --- | ---: | ---: | ---: |")
    for title, (size, calls) in WATCHED.items():
        plain, ratios = [], []
        for turn in range(5 * rounds):
            times = {}
            for is_watched in (turn % 2 == 0, turn % 2 == 1):
                with watching(rig) if is_watched else contextlib.nullcontext():
                    times[is_watched] = time_call(rig, size, calls)
            plain.append(times[False])
            ratios.append(times[True] / times[False])
        low, middle, high = statistics.quantiles(ratios)
        spread = f"{low:.2f} to {high:.2f}"
        print(
            f"| {title} | {statistics.median(plain):.4g} | {middle:.3f} | {spread} |",
            flush=True,
        )


def control_seconds(*pids: int) -> float:
    """The CPU time of all their threads but the engines."""
    tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(
        int((task / "schedstat").read_text().split()[0]) / 1e9
        for task in tasks
        if "engine" not in (task / "comm").read_text()
    )


def effort(rig: Rig, rounds: int) -> None:
    """The job fills its record every second, and needs nothing else of the daemon."""
    job = rig.job(64 * KIB, 300, 0, assists=True)
    with watching(rig) as top:
        time.sleep(2)
        before = control_seconds(top, rig.daemon_pid)
        time.sleep(5 * rounds)
        share = (control_seconds(top, rig.daemon_pid) - before) / (5 * rounds)
    job.terminate()
    job.communicate()
    print(f"Watching takes {share:.2%} of a CPU, in top and the daemon together.")


def main() -> None:
    parts = {"fairness": fairness, "monitor": monitor, "effort": effort}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefix", type=Path, default=HERE.parent / "build", help="gradbus's prefix or build tree")
    add("--rounds", type=int, default=3)
    add("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    if (
        set(options.parts) - set(parts)
        or options.rounds < 1
        or not (prefix / "bin/gradbus").exists()
    ):
        parser.error(f"it takes only those parts, and needs a bin/gradbus in {prefix}")
    with tempfile.TemporaryDirectory(prefix="gradbus-") as name:
        program, socket = Path(name) / "sharing", f"{name}/socket"
        subprocess.run(
            ["cc", "-O2", "-o", program, HERE / "sharing.c", *gradbus_flags(prefix)], check=True
        )
        command = [prefix / "bin/gradbusd", "--socket", socket, "--metrics=127.0.0.1:0"]
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as daemon:
            try:
                address = re.search(
                    r"http://\S+", daemon.stderr.readline() if daemon.stderr else ""
                )
                if not address:
                    raise RuntimeError("the daemon has failed")
                rig = Rig(
                    prefix / "bin/gradbus",
                    program,
                    os.environ | {"GRADBUS_SOCKET": socket},
                    address[0],
                    daemon.pid,
                )
                for part in options.parts or parts:
                    parts[part](rig, options.rounds)
                    print(flush=True)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()

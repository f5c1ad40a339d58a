#!/usr/bin/env python3
"""Measure how CPU time and memory grow with ten times the ranks, buffers, groups and so on."""

import argparse
import os
import re
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from contest import HERE, gradbus_flags
from footprint import shared_bytes

# The larger of the two counts: near the limit, where there is one.
COUNTS = {
    "ranks": 1000,
    "pairs": 2000,
    "buffers": 200_000,
    "groups": 4000,
    "jobs": 2000,
    "operations": 200_000,
    "tensors": 200_000,
}
UNLIMITED = "[users]\nconnections = unlimited\ngroups = unlimited\ndescriptors = unlimited\n"


class Cost(NamedTuple):
    ranks_s: float
    daemon_s: float
    mib: float


def private_bytes(pid: int) -> int:
    """Its anonymous memory and page tables, and its children's."""
    status = Path(f"/proc/{pid}/status").read_text()
    kib = sum(int(number) for number in re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", status))
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return 1024 * kib + sum(private_bytes(int(child)) for child in children)


def await_cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.wait():
        raise SystemExit(f"{process.args!r} failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(gradbusd: Path, scratch: Path, kind: str, count: int) -> Cost:
    """A daemon serves only this run, so that all its CPU time counts."""
    flags = ["--socket", os.environ["GRADBUS_SOCKET"], "--config", str(scratch / "conf")]
    with subprocess.Popen([gradbusd, *flags], stderr=subprocess.PIPE) as daemon:
        try:
            if not daemon.stderr or not any(b"listening" in line for line in daemon.stderr):
                raise SystemExit("the daemon did not start")
            command = [str(scratch / "scaling"), kind, str(count)]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
                if not job.stdin or not job.stdout or not job.stdout.readline():
                    raise SystemExit("the job failed")
                used = shared_bytes(daemon.pid) + private_bytes(daemon.pid) + private_bytes(job.pid)
                job.stdin.close()
                ranks_s = await_cpu_seconds(job)
        finally:
            daemon.terminate()
        return Cost(ranks_s, await_cpu_seconds(daemon), used / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=Path, default=HERE.parent / "build")
    parser.add_argument("--kinds", nargs="+", choices=COUNTS, default=COUNTS)
    parser.add_argument("--rounds", type=int, default=3, help="of which the least counts")
    options = parser.parse_args()
    prefix = options.prefix.resolve()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.environ["GRADBUS_SOCKET"] = f"@gradbus-scaling-{os.getpid()}"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "conf").write_text(UNLIMITED)
        sources = ["-O2", "-o", str(scratch / "scaling"), str(HERE / "scaling.c")]
        subprocess.run(["cc", *sources, *gradbus_flags(prefix)], check=True)
        print(f"{'':18}{'ranks CPU s':>14}{'daemon CPU s':>14}{'memory MiB':>14}")
        for kind in options.kinds:
            costs = []
            for count in (COUNTS[kind] // 10, COUNTS[kind]):
                runs = [
                    measure(prefix / "bin/gradbusd", scratch, kind, count)
                    for _ in range(options.rounds)
                ]
                costs.append(Cost(*map(min, zip(*runs, strict=True))))
                print(f"{count:7} {kind:10}" + "".join(f"{part:14.3f}" for part in costs[-1]))
            ratios = "".join(f"{large / small:13.1f}x" for small, large in zip(*costs, strict=True))
            print(f"{'':18}{ratios}", flush=True)


if __name__ == "__main__":
    main()

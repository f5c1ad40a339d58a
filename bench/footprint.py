#!/usr/bin/env python3
"""Measure the daemon's memory and CPU at rest, and the shared memory that each rank costs."""

import argparse
import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

IDLE_SECONDS = 5


def sum_over_threads(pid: int, field: str) -> int:
    statuses = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(number) for number in re.findall(rf"{field}:\s+(\d+)", statuses))


def report_rest(pid: int, when: str) -> None:
    time.sleep(1)
    before = sum_over_threads(pid, "ctxt_switches")
    time.sleep(IDLE_SECONDS)
    wakeups = sum_over_threads(pid, "ctxt_switches") - before
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    mib = pages * os.sysconf("SC_PAGESIZE") / 2**20
    print(f"idle daemon {when}: {mib:.1f} MiB resident, {wakeups} wake-ups in {IDLE_SECONDS} s")


def shared_bytes(pid: int) -> int:
    total = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:gradbus" in str(link.readlink()):
                total += link.stat().st_blocks * 512
    return total


def report_job(gradbus: Path, pid: int, ranks: int, size: str) -> None:
    """With ordinary pointers, all of the daemon's shared memory is overhead."""
    command = [
        str(gradbus),
        "bench",
        f"--ranks={ranks}",
        "--memory=ordinary",
        "-b",
        size,
        "-e",
        size,
    ]
    most = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            most = max(most, shared_bytes(pid))
            time.sleep(0.005)
    if job.returncode:
        raise SystemExit("the job failed")
    print(f"{ranks} ranks, {size} messages: {most / ranks / 2**20:.2f} MiB of shared memory a rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--prefix", type=Path, default=Path(__file__).resolve().parents[1] / "build"
    )
    programs = parser.parse_args().prefix / "bin"
    address = os.environ["GRADBUS_SOCKET"] = f"@gradbus-footprint-{os.getpid()}"
    with subprocess.Popen([programs / "gradbusd", "--socket", address]) as daemon:
        try:
            report_rest(daemon.pid, "at start")
            for ranks, size in ((2, "4K"), (2, "256M"), (256, "1M")):
                report_job(programs / "gradbus", daemon.pid, ranks, size)
            os.environ["GRADBUS_ASSIST"] = "0"
            report_job(programs / "gradbus", daemon.pid, 8, "16M")
            report_rest(daemon.pid, "after these jobs")
        finally:
            daemon.terminate()


if __name__ == "__main__":
    main()

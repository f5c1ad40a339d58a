"""What the comparisons share: building the contenders, timing them in turns, and the table."""

import argparse
import os
import re
import select
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MPI_ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_CC": "cc",
    "MPICH_CC": "cc",
}
# timing.c and gloo.py make this many passes over each size, the warm-up included.
PASSES = 4
TIMEOUT_S = 600

# The commands that together make one run.
Launch = list[list[str]]
Times = dict[str, dict[int, float]]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--prefix", type=Path, default=HERE.parent / "build", help="gradbus's prefix or build tree")
    add("--openmpi", type=Path, help="Open MPI's prefix")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--json", action="store_true")
    return parser


def check_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    options.prefix = options.prefix.resolve()
    options.sizes = sorted(set(options.sizes))
    if not (options.prefix / "bin/gradbus").exists():
        parser.error(f"there is no bin/gradbus in {options.prefix}")
    if min(options.ranks, options.rounds, *options.sizes) < 1 or any(s % 4 for s in options.sizes):
        parser.error("counts must be positive, and sizes multiples of 4")


def build(compiler: str, peer: str, program: Path, *flags: str) -> str:
    sources = [str(HERE / "timing.c"), str(HERE / f"peer_{peer}.c")]
    options = ["-O3", "-march=native", "-D_GNU_SOURCE", "-o", str(program)]
    subprocess.run([compiler, *options, *sources, *flags], check=True)
    return str(program)


def gradbus_flags(prefix: Path) -> list[str]:
    includes = [f"-I{prefix}/include", f"-I{HERE.parent}/include"]
    return [*includes, f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgradbus"]


def build_gradbus(prefix: Path, scratch: Path) -> str:
    return build("cc", "gradbus", scratch / "gradbus", *gradbus_flags(prefix))


def build_mpi(flavour: str, prefix: Path | None, scratch: Path) -> tuple[str, str] | None:
    """Returns the launcher and the program."""
    compiler, launcher = (
        shutil.which(f"{prefix}/bin/{tool}" if prefix else f"{tool}.{flavour}")
        for tool in ("mpicc", "mpiexec")
    )
    if not compiler or not launcher:
        print(f"{flavour} was not found; see --{flavour}", file=sys.stderr)
        return None
    flags = [f"-Wl,-rpath,{prefix}/lib"] if prefix else []
    return launcher, build(compiler, "mpi", scratch / flavour, *flags)


def has_torch(python: str) -> bool:
    if subprocess.run([python, "-c", "import torch"], capture_output=True, check=False).returncode:
        print("PyTorch was not found; see --python", file=sys.stderr)
        return False
    return True


def all_succeed(processes: list[subprocess.Popen[bytes]]) -> bool:
    """Returns at the first failure, after which the others might wait for ever."""
    deadline = time.monotonic() + TIMEOUT_S
    running = {os.pidfd_open(process.pid): process for process in processes}
    try:
        while running:
            ended = select.select(list(running), [], [], max(0, deadline - time.monotonic()))[0]
            if not ended or running[ended[0]].wait():
                return False
            del running[ended[0]]
            os.close(ended[0])
        return True
    finally:
        for descriptor, process in running.items():
            os.close(descriptor)
            process.kill()
            process.wait()


def run_together(launch: Launch) -> str:
    """What the commands print. A failure ends the program."""
    with tempfile.TemporaryFile("a+") as output:
        succeeded = all_succeed(
            [
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                for command in launch
            ]
        )
        output.seek(0)
        printed = output.read()
    if not succeeded:
        sys.exit(f"{shlex.join(launch[0])} failed:\n{printed}")
    return printed


def measure(launch: Launch, calls: dict[int, int], ranks: int) -> dict[int, float]:
    """The slowest rank's microseconds for each size, given the calls in a pass of each."""
    arguments = [f"{size}:{count}" for size, count in calls.items()]
    printed = run_together([[*command, *arguments] for command in launch])
    results = re.findall(r"result (\d+) ([\d.]+)", printed)
    if len(results) != ranks * len(calls):
        sys.exit(f"{shlex.join(launch[0])} left results out:\n{printed}")
    return {size: max(float(us) for text, us in results if int(text) == size) for size in calls}


def take_turns(
    contenders: dict[str, Launch], calls: dict[int, int], ranks: int, rounds: int
) -> Times:
    """Medians over the rounds. Turns spread a noisy machine's moods over all contenders."""
    results = [
        {name: measure(launch, calls, ranks) for name, launch in contenders.items()}
        for _ in range(rounds)
    ]
    return {
        name: {size: statistics.median(each[name][size] for each in results) for size in calls}
        for name in contenders
    }


def name_size(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def print_row(label: str, cells: list[str]) -> None:
    print(f"| {label:<40} | " + " | ".join(f"{cell:>8}" for cell in cells) + " |")


def print_heading(label: str, cells: list[str]) -> None:
    print_row(label, cells)
    print_row("---", ["---:"] * len(cells))


def print_times(times: Times, sizes: list[int]) -> None:
    print_heading("microseconds", [name_size(size) for size in sizes])
    for name, values in times.items():
        print_row(name, [f"{us:.0f}" if us >= 100 else f"{us:.3g}" for us in values.values()])

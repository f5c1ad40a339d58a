#!/usr/bin/env python3
"""Time an in-place f32 allreduce in gradbus, Open MPI, MPICH and Gloo, side by side.

On Debian, `apt-get install libopenmpi-dev libmpich-dev python3-torch` brings the peers.
Newer ones can be named by their prefix. A peer that is not found is left out.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIZES = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
# Open MPI's fastest components for one node are not all on by default, so each gets a turn.
OPEN_MPI_SETTINGS = {
    "Open MPI": [],
    "Open MPI, UCX": ["pml=ucx", "pml_ucx_tls=any", "pml_ucx_devices=any"],
    "Open MPI, XHC": ["pml=ob1", "coll_xhc_priority=100"],
}
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_CC": "cc",
    "MPICH_CC": "cc",
    "UCX_TLS": "sm,self",
    "GLOO_SOCKET_IFNAME": "lo",
}

Commands = dict[str, list[str]]
Times = dict[str, dict[int, float]]


def build(compiler: str, peer: str, program: Path, *flags: str) -> str:
    sources = [str(HERE / "timing.c"), str(HERE / f"peer_{peer}.c")]
    options = ["-O3", "-march=native", "-D_GNU_SOURCE", "-o", str(program)]
    subprocess.run([compiler, *options, *sources, *flags], check=True)
    return str(program)


def gradbus_commands(prefix: Path, launch: list[str], scratch: Path) -> Commands:
    includes = [f"-I{prefix}/include", f"-I{HERE.parent}/include"]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgradbus"]
    command = [*launch, build("cc", "gradbus", scratch / "gradbus", *includes, *libraries)]
    return {
        "gradbus": command,
        "gradbus, ordinary pointers": ["env", "BENCH_ORDINARY_MEMORY=1", *command],
        "gradbus, GRADBUS_ASSIST=0": ["env", "GRADBUS_ASSIST=0", *command],
    }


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


def gloo_commands(python: str, launch: list[str]) -> Commands:
    if subprocess.run([python, "-c", "import torch"], capture_output=True, check=False).returncode:
        print("PyTorch was not found; see --python", file=sys.stderr)
        return {}
    return {"Gloo": [*launch, python, str(HERE / "gloo.py")]}


def measure(command: list[str], sizes: list[int], ranks: int) -> dict[int, float]:
    """The slowest rank's microseconds for each size."""
    overhead = (256 << 10) if ranks > len(os.sched_getaffinity(0)) else (8 << 10)
    arguments = [f"{size}:{2 + (32 << 20) // (size + overhead)}" for size in sizes]
    done = subprocess.run(
        [*command, *arguments], capture_output=True, text=True, timeout=600, check=False
    )
    results = re.findall(r"result (\d+) ([\d.]+)", done.stdout)
    if done.returncode or len(results) != ranks * len(sizes):
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return {size: max(float(us) for text, us in results if int(text) == size) for size in sizes}


def name_size(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def print_table(times: Times, sizes: list[int]) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"| {label:<40} | " + " | ".join(f"{cell:>8}" for cell in cells) + " |")

    row("microseconds", [name_size(size) for size in sizes])
    row("---", ["---:"] * len(sizes))
    for name, values in times.items():
        row(name, [f"{us:.0f}" if us >= 100 else f"{us:.3g}" for us in values.values()])
    mpis = [values for name, values in times.items() if "MPI" in name]
    for name, values in times.items():
        if mpis and name.startswith("gradbus"):
            ratios = [min(mpi[size] for mpi in mpis) / values[size] for size in sizes]
            row(f"best MPI / {name}", [f"{ratio:.2f}" for ratio in ratios])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefix", type=Path, default=HERE.parent / "build", help="gradbus's prefix or build tree")
    add("--openmpi", type=Path, help="Open MPI's prefix")
    add("--mpich", type=Path, help="MPICH's prefix")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--ranks", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--json", action="store_true")
    add("sizes", type=int, nargs="*", default=SIZES, help="in bytes")
    options = parser.parse_args()
    options.prefix = options.prefix.resolve()
    options.sizes = sorted(set(options.sizes))
    if not (options.prefix / "bin/gradbus").exists():
        parser.error(f"there is no bin/gradbus in {options.prefix}")
    if min(options.ranks, options.rounds, *options.sizes) < 1 or any(s % 4 for s in options.sizes):
        parser.error("counts must be positive, and sizes multiples of 4")
    return options


def main() -> None:
    options = parse_options()
    os.environ.update(ENVIRONMENT)
    launch = [f"{options.prefix}/bin/gradbus", "run", "-n", str(options.ranks), "--"]
    with tempfile.TemporaryDirectory() as scratch:
        commands = (
            gradbus_commands(options.prefix, launch, Path(scratch))
            | mpi_commands(options, Path(scratch))
            | gloo_commands(options.python, launch)
        )
        # Taking turns spreads a noisy machine's moods over all of them.
        rounds = [
            {name: measure(run, options.sizes, options.ranks) for name, run in commands.items()}
            for _ in range(options.rounds)
        ]
    times = {
        name: {
            size: statistics.median(each[name][size] for each in rounds) for size in options.sizes
        }
        for name in commands
    }
    if options.json:
        print(json.dumps(times, indent=2))
    else:
        print_table(times, options.sizes)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times the PyTorch backend beside Gloo, and beside a backend that does nothing, in one run.

gradbus run -n 2 -- python bench/pytorch.py [--rounds 7] [allreduce] [inference] [ddp]

`inference` times all_reduce_ beside DeepSpeed's operator, which needs DeepSpeed and a C++ compiler.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from contest import name_size, print_heading, print_row
from torch import nn

from gradbus.torch import all_reduce_

CALLS = {8: 200, 4 << 10: 200, 64 << 10: 100, 1 << 20: 50, 16 << 20: 10, 128 << 20: 3}
STEPS = {2048: 15, 256: 150}
BATCH = 32
ALIGNED_START_BYTES = 1 << 20

Pass = Callable[[], float]
Reduce = Callable[[torch.Tensor], object]


class Nothing(dist.ProcessGroup):
    """It leaves every tensor as it is."""

    def _done(self, tensors: list[torch.Tensor], _options: object = None) -> dist.Work:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)

    allreduce = broadcast = _done

    def getBackendName(self) -> str:
        return "nothing"


def time_allreduce(group: dist.ProcessGroup, reduce: Reduce, size: int) -> float:
    """The data is written afresh before each call, as a backward pass would."""
    rank, ranks = group.rank(), group.size()
    pattern = (torch.arange(size // 4, dtype=torch.int32) % 1024).float()
    data, total = torch.empty_like(pattern), 0.0
    for left in reversed(range(CALLS[size])):
        torch.add(pattern, left + rank, out=data)
        if size >= ALIGNED_START_BYTES or left == CALLS[size] - 1:
            dist.barrier(group)
        began = time.perf_counter()
        reduce(data)
        total += time.perf_counter() - began
    if not torch.equal(data, ranks * pattern + ranks * (ranks - 1) // 2):
        sys.exit(f"a wrong sum at {size} bytes")
    return total / CALLS[size]


def prepare_ddp(group: dist.ProcessGroup, width: int) -> Pass:
    layers = [nn.Linear(*sizes) for sizes in pairwise((784, width, width, 10))]
    network = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    model = nn.parallel.DistributedDataParallel(network, process_group=group, init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    images, labels = torch.randn(BATCH, 784), torch.randint(10, (BATCH,))

    def time_steps() -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(STEPS[width]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        return (time.perf_counter() - began) / STEPS[width]

    return time_steps


def take_turns(passes: dict[str, Pass], rounds: int) -> dict[str, float]:
    """The slowest rank's seconds, as the median over the rounds that follow a warm-up."""
    times = torch.tensor([[one() for one in passes.values()] for _ in range(1 + rounds)])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(passes, map(statistics.median, times[1:].T.tolist()), strict=True))


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """As in gloo.py, only this thread is."""
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[dist.get_rank() % len(cpus)]})
    yield
    os.sched_setaffinity(0, cpus)


def compare_calls(
    title: str, calls: dict[str, tuple[dist.ProcessGroup, Reduce]], sizes: list[int], rounds: int
) -> None:
    """Of two contenders, with ours first."""
    with pinned():
        columns = [
            take_turns(
                {name: partial(time_allreduce, *call, size) for name, call in calls.items()}, rounds
            )
            for size in sizes
        ]
    if dist.get_rank() == 0:
        own, peer = calls
        print_heading(f"{title}, microseconds", [name_size(size) for size in sizes])
        for name in calls:
            print_row(name, [f"{1e6 * column[name]:.1f}" for column in columns])
        print_row(f"{peer} over {own}", [f"{c[peer] / c[own]:.2f}" for c in columns])
        print()


def compare_allreduce(groups: dict[str, dist.ProcessGroup], rounds: int) -> None:
    calls: dict[str, tuple[dist.ProcessGroup, Reduce]] = {
        name: (groups[name], partial(dist.all_reduce, group=groups[name]))
        for name in ("gradbus", "Gloo")
    }
    compare_calls("all_reduce", calls, list(CALLS), rounds)


def compare_inference(_groups: dict[str, dist.ProcessGroup], rounds: int) -> None:
    if not importlib.util.find_spec("deepspeed"):
        print("DeepSpeed was not found", file=sys.stderr)
        return
    # It names its shared memory after these, and leaves that behind.
    name = f"gradbus-bench-{os.getppid()}"
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()), MASTER_ADDR=name)
    builder = importlib.import_module("deepspeed.ops.op_builder.cpu").ShareMemCommBuilder()
    builder.load(verbose=False).initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    for path in Path("/dev/shm").glob(f"deepspeed_*_{name}_*"):
        path.unlink(missing_ok=True)
    calls: dict[str, tuple[dist.ProcessGroup, Reduce]] = {
        "gradbus": (dist.group.WORLD, all_reduce_),
        "DeepSpeed": (dist.group.WORLD, torch.ops.deepspeed.inference_all_reduce_),
    }
    compare_calls("all_reduce_", calls, list(CALLS)[1:-1], rounds)


def compare_ddp(groups: dict[str, dist.ProcessGroup], rounds: int) -> None:
    columns = [
        take_turns({name: prepare_ddp(group, width) for name, group in groups.items()}, rounds)
        for width in STEPS
    ]
    if dist.get_rank() == 0:
        print_heading("a DDP step, milliseconds", [f"width {width}" for width in STEPS])
        for name in groups:
            print_row(name, [f"{1e3 * column[name]:.2f}" for column in columns])
        shares = [(c["gradbus"] - c["nothing"]) / (c["Gloo"] - c["nothing"]) for c in columns]
        print_row("time above nothing, as a share of Gloo's", [f"{share:.0%}" for share in shares])
        print_row("Gloo over gradbus", [f"{c['Gloo'] / c['gradbus']:.2f}" for c in columns])


def main() -> None:
    parts = {"allreduce": compare_allreduce, "inference": compare_inference, "ddp": compare_ddp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_args()
    if options.rounds < 1 or set(options.parts) - set(parts):
        parser.error("there is no such part, or no round")
    torch.set_num_threads(1)
    dist.init_process_group("gradbus")
    dist.Backend.register_backend("nothing", lambda _, *place: Nothing(*place[:2]), devices="cpu")
    groups = {name: dist.new_group(backend=name.lower()) for name in ("gradbus", "Gloo", "nothing")}
    for name in options.parts or parts:
        parts[name](groups, options.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""timing.c's measurement on PyTorch's Gloo backend, with the same arguments and output."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

ALIGNED_START_BYTES = 1 << 20
PERIOD = 1024
# Gloo takes hundreds of microseconds at the least, so fewer calls are as good.
MOST_CALLS = 100


def time_pass(size: int, calls: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size // 4, dtype=torch.int32) % PERIOD).float()
    data = torch.empty_like(pattern)
    total = 0.0
    dist.barrier()
    for left in reversed(range(calls)):
        torch.add(pattern, left % 100 + rank, out=data)
        if size >= ALIGNED_START_BYTES:
            dist.barrier()
        began = time.perf_counter()
        dist.all_reduce(data)
        total += time.perf_counter() - began
    if not torch.equal(data, ranks * pattern + ranks * (ranks - 1) // 2):
        sys.exit(f"a wrong sum at {size} bytes")
    return total / calls


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # Only this thread is pinned. Gloo's own have started already, and may use any CPU.
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[dist.get_rank() % len(cpus)]})
    for argument in sys.argv[1:]:
        size, calls = map(int, argument.split(":"))
        passes = [time_pass(size, min(calls, MOST_CALLS)) for _ in range(4)]
        print(f"result {size} {1e6 * statistics.median(passes[1:]):.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

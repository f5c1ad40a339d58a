#!/usr/bin/env python3
"""What finding its call site adds to a call from Python. Run it as one rank, with PyTorch."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import gradbus
from gradbus import _native
from gradbus._library import address_of, library

CALLS, ROUNDS = 2000, 101


def time_call_us(call: Callable[[], object], finds_sites: bool) -> float:
    functions = address_of(library.gradbus_locate_with), address_of(library.gradbus_site)
    _native.install_sites(*functions, finds_sites)
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - began) / CALLS * 1e6


def main() -> None:
    dist.init_process_group("gradbus")
    tensor = torch.zeros(2)
    with gradbus.Client() as client, client.join("sites") as group:
        calls: dict[str, Callable[[], object]] = {
            "Group.allreduce": lambda: group.allreduce(tensor),
            "dist.all_reduce": lambda: dist.all_reduce(tensor),
        }
        for name, call in calls.items():
            times = [(time_call_us(call, False), time_call_us(call, True)) for _ in range(ROUNDS)]
            without = statistics.median(off for off, _ in times)
            more = statistics.median(on - off for off, on in times)
            print(f"{name}: {without:.2f} us without sites, and {more:.2f} us more with them")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

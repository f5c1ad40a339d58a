#!/usr/bin/env python3
"""Times a DDP step of a GPT-2-sized model, and the same step with no communication.

GRADBUS_GPU_ENGINE=ranks gradbus run --mps -n 2 -- python bench/ddp_step.py
"""

import argparse
import copy
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch  # noqa: F401

# The defaults of the options. The first four are GPT-2's.
SIZES = {"layers": 12, "width": 768, "vocabulary": 50257, "context": 1024}
SIZES |= {"batch": 8, "steps": 5, "rounds": 3}
HEAD_WIDTH = 64


class Predictor(nn.Module):
    """It has GPT-2's layers, and random weights."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        width = options.width
        self.tokens = nn.Embedding(options.vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(options.context, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // HEAD_WIDTH, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(options.layers)
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(len(self.positions), text.device)
        state = self.tokens(text[:, :-1]) + self.positions
        for layer in self.layers:
            state = layer(state, mask, is_causal=True)
        scores = nn.functional.linear(self.norm(state), self.tokens.weight)
        return nn.functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())


class Trainer:
    def __init__(self, network: nn.Module, text: torch.Tensor) -> None:
        self.model = DistributedDataParallel(network, gradient_as_bucket_view=True)
        self.optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
        self.text = text

    def await_device(self) -> None:
        if self.text.is_cuda:
            torch.cuda.synchronize()

    def time_step(self, steps: int) -> float:
        self.await_device()
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            self.optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=self.text.is_cuda):
                loss = self.model(self.text)
            loss.backward()
            self.optimizer.step()
        self.await_device()
        return (time.perf_counter() - began) / steps

    def agrees_with_the_others(self) -> bool:
        """The ranks' texts differ, so only averaged gradients keep their models equal."""
        sums = torch.stack([p.detach().double().sum() for p in self.model.parameters()]).cpu()
        first = sums.clone()
        dist.broadcast(first, 0)
        return bool(torch.equal(sums, first))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, default in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(getattr(options, name) for name in SIZES) < 1 or options.width % HEAD_WIDTH:
        parser.error(f"counts must be positive, and the width a multiple of {HEAD_WIDTH}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch can use no GPU")
    return options


def main() -> None:
    options = parse_options()
    dist.init_process_group("gradbus")
    place = "CPUs"
    if options.device == "cuda":
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        engine = os.environ.get("GRADBUS_GPU_ENGINE", "default")
        place = f'{torch.cuda.get_device_name()}, engine "{engine}"'
    torch.manual_seed(dist.get_rank())
    with torch.device(options.device):
        network = Predictor(options)
        text = torch.randint(options.vocabulary, (options.batch, options.context + 1))
    alone, together = Trainer(copy.deepcopy(network), text), Trainer(network, text)
    alone.model.register_comm_hook(None, noop_hook)
    # They take turns. The first round is a warm-up, in which DDP also rebuilds its buckets.
    rounds = range(1 + options.rounds)
    times = torch.tensor([[t.time_step(options.steps) for t in (together, alone)] for _ in rounds])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if not together.agrees_with_the_others():
        sys.exit(f"rank {dist.get_rank()}'s model differs from rank 0's, or is not a number")
    if dist.get_rank() == 0:
        step, baseline = map(statistics.median, times[1:].T.tolist())
        parameters = sum(p.numel() for p in network.parameters())
        print(f"DDP, {parameters:,} parameters, {dist.get_world_size()} ranks on {place}")
        print(f"a step: {1e3 * step:.2f} ms")
        print(f"with no communication: {1e3 * baseline:.2f} ms")
        print(f"ratio: {step / baseline:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times gradbus.torch.Elastic beside torchft and DDP: a step, kills, accuracy, and a slow link.

It needs torchft (0.2 wants opentelemetry-sdk 1.39), and runs in namespaces of its own. All trainers
are forked from this process, so no replacement spends time on imports.
"""

import argparse
import contextlib
import itertools
import logging
import math
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import network
from contest import HERE, print_heading, print_row

if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "RUST_LOG": "error"}
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    network.isolate()

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchft.checkpointing.http_transport import HTTPTransport
from torchft.coordination import LighthouseServer

from gradbus._library import PROGRAM_FOLDER
from gradbus.torch import Elastic

sys.path.append(str(HERE.parent / "examples/torch"))
import fashion

BATCH, TRAINERS = 32, 3
STEPS = {2048: 15, 256: 150}
FOREVER = 10**9
fork = multiprocessing.get_context("fork")
jobs, ports = itertools.count(), itertools.count(20000)
Steps = Iterator[int]


def mlp(width: int) -> tuple[nn.Module, Any]:
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise((784, width, width, 10))]
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])
    return model, torch.optim.SGD(model.parameters(), lr=1e-4)


def made_up_loader() -> Any:
    """Ready batches, the same for all, so that loading costs next to nothing."""
    rng = torch.Generator().manual_seed(0)
    batch = torch.randn(BATCH, 784, generator=rng), torch.randint(10, (BATCH,), generator=rng)
    return DataLoader([batch] * 60000, batch_size=None)


def take_step(net: nn.Module, optimizer: Any, batch: Any) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(batch[0]), batch[1]).backward()
    optimizer.step()


def elastic_steps(width: int, trainers: int) -> Steps:
    model, optimizer = mlp(width)
    net = Elastic(model, optimizer, first_members=trainers)
    for batch in net.batches(made_up_loader(), steps=FOREVER):
        take_step(net, optimizer, batch)
        yield net.step


def ddp_steps(width: int, group: Any) -> Steps:
    model, optimizer = mlp(width)
    net = nn.parallel.DistributedDataParallel(model, process_group=group)
    for step, batch in enumerate(made_up_loader()):
        take_step(net, optimizer, batch)
        yield step


class TorchftDDP(torchft.DistributedDataParallel):
    """In torchft 0.2 the plain hook fails an assertion once a peer has died."""

    @staticmethod
    def _comm_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        state.allreduce(bucket.buffer()).wait()
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future


def torchft_steps(width: int, lighthouse: int) -> Steps:
    model, optimizer = mlp(width)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state: Any) -> None:
        model.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    patience = timedelta(seconds=2)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(patience),
        load_state_dict=load,
        state_dict=lambda: (model.state_dict(), optimizer.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{lighthouse}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=50),
        checkpoint_transport=HTTPTransport(patience, 0),
    )
    net = TorchftDDP(manager, model)
    wrapped = torchft.Optimizer(manager, optimizer)
    for batch in made_up_loader():
        take_step(net, wrapped, batch)
        yield manager.current_step()


@contextlib.contextmanager
def job() -> Iterator[Callable[..., Any]]:
    """Gives a function that starts a process, which ends with the block."""
    os.environ["GRADBUS_JOB"] = f"job{next(jobs)}"
    processes = []

    def start(function: Callable[..., object], *arguments: object) -> Any:
        processes.append(fork.Process(target=function, args=arguments))
        processes[-1].start()
        return processes[-1]

    try:
        yield start
    finally:
        for process in processes:
            process.kill()
            process.join()


def serve_lighthouse(port: int, least: int) -> None:
    """With its defaults torchft would notice a death only after 5 s."""
    _server = LighthouseServer(f"127.0.0.1:{port}", least, 100, 10, heartbeat_timeout_ms=200)
    time.sleep(FOREVER)


def start_daemon(socket: str, *flags: str, before: tuple[str, ...] = ()) -> None:
    path = network.SCRATCH / socket
    command = [*before, str(PROGRAM_FOLDER / "gradbusd"), "--socket", str(path), *flags]
    daemon = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while not path.exists():
        if daemon.poll() is not None:
            sys.exit("the daemon does not start")
        time.sleep(0.01)
    os.environ["GRADBUS_SOCKET"] = str(path)


def time_steps(rank: int, width: int, port: int, lighthouse: int, rounds: int, out: Any) -> None:
    dist.init_process_group("gradbus", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    contenders = {
        "Elastic": elastic_steps(width, 2),
        "DDP on gradbus": ddp_steps(width, None),
        "DDP on Gloo": ddp_steps(width, dist.new_group(backend="gloo")),
        "torchft": torchft_steps(width, lighthouse),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, steps) in itertools.product(range(1 + rounds), contenders.items()):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(STEPS[width]):
            next(steps)
        dist.barrier()
        times[name].append((time.perf_counter() - began) / STEPS[width])
    if rank == 0:
        out.put({name: statistics.median(found[1:]) for name, found in times.items()})
    time.sleep(FOREVER)


def compare_steps(options: argparse.Namespace) -> None:
    columns = []
    for width in STEPS:
        with job() as start:
            port, lighthouse, out = next(ports), next(ports), fork.SimpleQueue()
            start(serve_lighthouse, lighthouse, 2)
            for rank in range(2):
                start(time_steps, rank, width, port, lighthouse, options.rounds, out)
            columns.append(out.get())
    print_heading("a step of 2 trainers, milliseconds", [f"width {width}" for width in STEPS])
    for name in columns[0]:
        print_row(name, [f"{1e3 * column[name]:.2f}" for column in columns])
    ratios = [f"{column['Elastic'] / column['DDP on gradbus']:.2f}" for column in columns]
    print_row("Elastic over DDP on gradbus", ratios)


class Trainers:
    """Each notes when it ends a step, and which."""

    def __init__(self, start: Callable[..., Any], steps: Callable[[], Steps]) -> None:
        self._start, self._steps = start, steps
        self.reached = fork.RawArray("q", TRAINERS)
        self.times = fork.RawArray("d", 1 << 20)
        self._processes = [start(self._train, seat) for seat in range(TRAINERS)]
        self.await_step(20, min)

    def _train(self, seat: int) -> None:
        for step in self._steps():
            self.times[step] = self.times[step] or time.monotonic()
            self.reached[seat] = step

    def await_step(self, step: int, of: Callable[[Any], int] = max) -> None:
        while of(self.reached) < step:
            time.sleep(0.005)

    def kill(self, seat: int) -> None:
        self._processes[seat].kill()

    def replace(self, seat: int) -> None:
        self._processes[seat].join()
        self._processes[seat] = self._start(self._train, seat)

    def gaps(self, first: int, last: int) -> list[float]:
        times = filter(None, self.times[first : last + 1])
        return [later - earlier for earlier, later in itertools.pairwise(times)]


def count_steps(name: str, width: int, seconds: float) -> int:
    with job() as start:
        steps = partial(elastic_steps, width, TRAINERS)
        if name == "torchft":
            start(serve_lighthouse, port := next(ports), 2)
            steps = partial(torchft_steps, width, port)
        trainers = Trainers(start, steps)
        first, began = max(trainers.reached), time.monotonic()
        for kill in range(6):
            time.sleep(max(began + (kill + 0.5) * seconds / 6 - time.monotonic(), 0))
            trainers.kill(kill % TRAINERS)
            trainers.replace(kill % TRAINERS)
        time.sleep(max(began + seconds - time.monotonic(), 0))
        return int(max(trainers.reached) - first)


def compare_kills(options: argparse.Namespace) -> None:
    names = ("Elastic", "torchft")
    columns = [{n: count_steps(n, width, options.seconds) for n in names} for width in STEPS]
    print_heading(f"steps in {options.seconds} s with 6 kills", [f"width {w}" for w in STEPS])
    for name in names:
        print_row(name, [str(column[name]) for column in columns])
    print_row("Elastic over torchft", [f"{c['Elastic'] / c['torchft']:.2f}" for c in columns])


def time_delays(options: argparse.Namespace) -> None:
    """A delay is the longest of the steps after the event, less the usual step."""
    print_heading("milliseconds beyond a usual step", ["usual step", "median", "99%"])
    for width in STEPS:
        usual: list[float] = []
        longest: dict[str, list[float]] = {"kill": [], "join": []}
        with job() as start:
            trainers = Trainers(start, partial(elastic_steps, width, TRAINERS))
            for kill in range(options.kills):
                trainers.await_step((calm := max(trainers.reached)) + 2)
                usual += trainers.gaps(calm, calm + 2)
                time.sleep(random.uniform(0, usual[-1]))
                killed = max(trainers.reached)
                trainers.kill(kill % TRAINERS)
                trainers.await_step(killed + 3)
                longest["kill"].append(max(trainers.gaps(killed, killed + 3)))
                trainers.replace(kill % TRAINERS)
                trainers.await_step(killed + 4, min)
                while max(trainers.reached) > min(trainers.reached):
                    time.sleep(0.005)
                trainers.await_step(joined := max(trainers.reached) + 2)
                longest["join"].append(max(trainers.gaps(killed + 3, joined)))
        step = statistics.median(usual)
        for event, gaps in longest.items():
            worst = sorted(gaps)[math.ceil(0.99 * len(gaps)) - 1]
            figures = step, statistics.median(gaps) - step, worst - step
            print_row(f"a {event}, width {width}", [f"{1e3 * x:.1f}" for x in figures])


def fashion_loader(images: torch.Tensor, labels: torch.Tensor) -> Any:
    return DataLoader(TensorDataset(images, labels), BATCH, shuffle=True)


def compare_accuracy(options: argparse.Namespace) -> None:
    train, test = (fashion.load(options.data, part) for part in ("train", "t10k"))

    def steps(out: Any) -> Steps:
        torch.manual_seed(0)
        model = fashion.network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
        net = Elastic(model, optimizer, scheduler, first_members=TRAINERS)
        for images, labels in net.batches(fashion_loader(*train), epochs=4):
            take_step(net, optimizer, (images / 255, labels))
            scheduler.step()
            yield net.step
        if net.is_leader:
            out.put((net.step, (model(test[0] / 255).argmax(1) == test[1]).float().mean().item()))
        time.sleep(FOREVER)

    between_kills = 4 * len(train[1]) // (BATCH * TRAINERS) // 23
    print_heading("4 epochs of Fashion-MNIST", ["steps", "accuracy"])
    for kills in (0, 20):
        with job() as start:
            trainers = Trainers(start, partial(steps, out := fork.SimpleQueue()))
            for kill in range(kills):
                trainers.await_step(between_kills * (kill + 1), min)
                trainers.kill(kill % TRAINERS)
                trainers.replace(kill % TRAINERS)
            step, accuracy = out.get()
        print_row(f"{kills} kills", [str(step), f"{accuracy:.2%}"])


def train_over_link(node: str, every: int, seconds: float, train: Any, out: Any) -> None:
    """Keeps the common model now and then, and finds the losses only afterwards."""
    os.environ["GRADBUS_SOCKET"] = str(network.SCRATCH / node)
    torch.manual_seed(0)
    model, kept = fashion.network(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    outer = torch.optim.SGD(model.parameters(), 0.7, 0.9, nesterov=True) if every > 1 else None
    net = Elastic(model, optimizer, sync_every=every, outer_optimizer=outer, first_members=2)
    began, step = None, 0
    for images, labels in net.batches(fashion_loader(*train), steps=FOREVER):
        began = began or time.monotonic()
        if net.step > step and net.step * every % 20 in (0, 10 * (every > 1)):
            vector = nn.utils.parameters_to_vector(model.parameters()).detach()
            kept.append((time.monotonic() - began, vector))
        if time.monotonic() > began + seconds:
            break
        step = net.step
        take_step(net, optimizer, (images / 255, labels))
    net.close()
    curve = []
    for elapsed, vector in kept if node == "node0" else ():
        nn.utils.vector_to_parameters(vector, model.parameters())
        loss = nn.functional.cross_entropy(model(train[0][:5000] / 255), train[1][:5000])
        curve.append((elapsed, loss.item()))
    if curve:
        out.put(curve)


def compare_local_steps(options: argparse.Namespace) -> None:
    link, key = network.Network(2, 100_000_000), network.SCRATCH / "key"
    # The kernel may take a second to call a new link running, and UCX passes over any other.
    time.sleep(1.5)
    network.run(f"{PROGRAM_FOLDER / 'gradbus'} keygen {key}")
    for node, flag in zip(link.nodes, ("--listen", "--coordinator"), strict=True):
        start_daemon(node, f"{flag}=node0:7000", f"--key-file={key}", before=(*link.on(node),))
    train, curves = fashion.load(options.data, "train"), {}
    for every, seconds in ((1, options.seconds), (50, options.seconds / 3)):
        with job() as start:
            out = fork.SimpleQueue()
            for node in link.nodes:
                start(train_over_link, node, every, seconds, train, out)
            curves[every] = out.get()
    goal = min(loss for _, loss in curves[1])
    times = [next((t for t, loss in curve if loss <= goal), math.inf) for curve in curves.values()]
    print_heading("over 100 Mbit/s", ["H = 1", "H = 50", "ratio"])
    print_row(
        f"seconds to a loss of {goal:.3f}", [f"{x:.2f}" for x in (*times, times[1] / times[0])]
    )


def main() -> None:
    parts = {
        "step": compare_steps,
        "kills": compare_kills,
        "delays": time_delays,
        "accuracy": compare_accuracy,
        "link": compare_local_steps,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_args()
    if min(options.rounds, options.seconds, options.kills) < 1 or set(options.parts) - set(parts):
        parser.error("there is no such part, or a number is below 1")
    logging.disable(logging.CRITICAL)
    network.run("ip link set dev lo up")
    # torchft names its checkpoint server after the host.
    (hosts := network.SCRATCH / "own-hosts").write_text(f"127.0.0.1 localhost {os.uname()[1]}\n")
    network.run(f"mount --bind {hosts} /etc/hosts")
    start_daemon("socket")
    for name in filter(lambda name: name in (options.parts or parts), parts):
        parts[name](options)
        print(f"(load average {os.getloadavg()[0]:.1f})\n", flush=True)


if __name__ == "__main__":
    main()

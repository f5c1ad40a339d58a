"""Training that goes on while its processes are killed and replaced.

gradbus run -n 3 --restart -- python elastic.py --kill-at 100
"""

import argparse
import os
import signal
from pathlib import Path

import fashion
import torch
from torch.utils.data import DataLoader, TensorDataset

import gradbus.torch

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--kill-at", type=int, help="the step at which rank 0 is killed, once")
parser.add_argument("--data", type=Path, default=fashion.FOLDER)
arguments = parser.parse_args()
rank = int(os.environ.get("RANK", 0))
is_doomed = rank == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"

loader = DataLoader(TensorDataset(*fashion.load(arguments.data, "train")), 64, shuffle=True)
model = fashion.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
net = gradbus.torch.Elastic(model, optimizer, scheduler)

for images, labels in net.batches(loader, epochs=arguments.epochs):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(images / 255), labels).backward()
    optimizer.step()
    scheduler.step()
    if net.is_leader and net.step % 100 == 0:
        print(f"step {net.step}: {net.members} members\n", end="")
    if is_doomed and net.step == arguments.kill_at:
        print(f"step {net.step}: rank 0 is killed\n", end="", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

print(f"rank {rank}: {fashion.report(model, fashion.load(arguments.data, 't10k'))}\n", end="")

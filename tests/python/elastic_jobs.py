"""Forked members of gradbus.torch.Elastic, and a single process to check them against."""

import itertools
import os
import signal
import subprocess
import sys
import traceback

import torch
from scenario import flag, wait_for
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradbus._library import PROGRAM_FOLDER
from gradbus.torch import Elastic

SAMPLES, BATCH = 45, 4
_rng = torch.Generator().manual_seed(0)
INPUTS, TARGETS = torch.randn(SAMPLES, 5, generator=_rng), torch.randn(SAMPLES, 1, generator=_rng)
KILLED = -signal.SIGKILL
_numbers = itertools.count()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Job:
    """It has a daemon of its own. A member is a function, which gets its number."""

    def __init__(self):
        self._name = f"job{os.getpid()}-{next(_numbers)}"
        self._pids = []
        self.start_daemon()

    def start_daemon(self):
        command = [PROGRAM_FOLDER / "gradbusd", "--socket", self.file("socket"), "--engines=1"]
        self.daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert any("listening" in line for line in self.daemon.stderr)

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        for pid in filter(None, self._pids):
            os.kill(pid, signal.SIGKILL)
        self.daemon.kill()
        self.daemon.wait()

    def file(self, name):
        return flag(f"{self._name}-{name}")

    def tell(self, name):
        self.file(name).touch()

    def hear(self, name):
        wait_for(self.file(name).exists)

    def start(self, function, count=1, is_named=True):
        for _ in range(count):
            number = len(self._pids)
            if pid := os.fork():
                self._pids.append(pid)
                continue
            status = 0
            try:
                os.setsid()
                os.environ["GRADBUS_SOCKET"] = str(self.file("socket"))
                if is_named:
                    os.environ["GRADBUS_JOB"] = self._name
                    os.environ |= {"RANK": str(number % count), "WORLD_SIZE": str(count)}
                torch.manual_seed(number)
                torch.save(function(number), self.file(f"result{number}"))
            except SystemExit as ending:
                status = ending.code
            except BaseException:
                traceback.print_exc()
                status = 1
            sys.stderr.flush()
            os._exit(status)

    def end(self, number, status=0):
        _, found = os.waitpid(self._pids[number], 0)
        self._pids[number] = None
        assert os.waitstatus_to_exitcode(found) == status, (number, found)
        return None if status else torch.load(self.file(f"result{number}"))

    def results(self):
        return [self.end(number) for number, pid in enumerate(self._pids) if pid]


def run_job(function, count):
    """One member is a plain process, which has none of a launcher's variables."""
    with Job() as job:
        job.start(function, count, is_named=count > 1)
        return job.results()


class Network(nn.Module):
    """The gradient of `shares` is each sample's weight in the step."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 1))
        self.shares = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, samples):
        errors = self.layers(INPUTS[samples]) - TARGETS[samples]
        return errors.square().mean() + self.shares[samples].mean()


class History(list):
    """The epoch and the samples of each step, as its gradient shows them."""

    def note(self, epoch, shares):
        samples = shares.nonzero().flatten().tolist()
        is_even = torch.allclose(shares[samples], torch.tensor(1 / max(len(samples), 1)))
        self.append((epoch, samples, is_even))

    def state_dict(self):
        return {"steps": list(self)}

    def load_state_dict(self, state):
        self[:] = state["steps"]


def loader(**options):
    return DataLoader(TensorDataset(torch.arange(SAMPLES)), **{"batch_size": BATCH} | options)


def optimizer_and_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


class Trainer:
    def __init__(self, prepare=lambda model: None, **options):
        self.model, self.history = Network(), History()
        # Members begin with different models, of which any may become the common one.
        self.first = History([[whole(tensor) for tensor in self.model.parameters()]])
        prepare(self.model)
        self.optimizer, self.scheduler = optimizer_and_scheduler(self.model)
        objects = self.optimizer, self.scheduler, self.history, self.first
        self.net = Elastic(self.model, *objects, **options)
        self.counted = 0

    def train(self, data, before=None, after=None, accumulated=1, call=None, **goal):
        net = self.net
        for index, (samples,) in enumerate(net.batches(data, **goal), 1):
            loss, step = (net if call is None else call)(samples) / accumulated, net.step
            if before:
                before(net)
            if index % accumulated:
                with net.no_sync():
                    loss.backward()
                continue
            loss.backward()
            shares = whole(self.model.shares.grad)
            self.history.note(net.epoch, shares)
            self.counted += net.step > step and not net.is_spare and bool(shares[samples].all())
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            if after:
                after(net)
        return self.outcome()

    def outcome(self):
        return {
            "model": [whole(tensor) for tensor in self.model.parameters()],
            "history": list(self.history),
            "first": self.first[0],
            "place": (self.net.step, self.net.epoch),
            "leads": self.net.is_leader,
            "counted": self.counted,
        }


def assert_same_bits(models):
    for model in models[1:]:
        assert all(map(torch.equal, model, models[0]))


def check(outcomes, epochs, leaders=1, is_stale=False):
    """One model, each sample once an epoch with an even weight, and one process's weights."""
    assert_same_bits([outcome["model"] for outcome in outcomes])
    history = outcomes[0]["history"]
    assert all(o["history"] == history and o["place"] == (len(history), epochs) for o in outcomes)
    assert sum(outcome["leads"] for outcome in outcomes) == leaders
    assert all(is_even and samples for _, samples, is_even in history), history
    found = sorted((epoch, sample) for epoch, samples, _ in history for sample in samples)
    assert found == list(itertools.product(range(epochs), range(SAMPLES))), history
    if not is_stale:
        _compare_with_one_process(outcomes[0])
    return [samples for _, samples, _ in history]


def _compare_with_one_process(outcome):
    model = Network()
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(outcome["first"]), model.parameters()
    )
    optimizer, scheduler = optimizer_and_scheduler(model)
    for _, samples, _ in outcome["history"]:
        optimizer.zero_grad()
        model(samples).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(outcome["model"], list(model.parameters()), rtol=0, atol=2e-5)

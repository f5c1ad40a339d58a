"""A loader's batches by their number in the epoch, which is the same on every member."""

import contextlib
import copy
import functools
import itertools
import os
import random
import signal
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils import _pytree, data

from gradbus.errors import InvalidError
from gradbus.torch.elastic._ledger import Ledger

# Of a stream's batches that have yet to count. For an earlier one it is read again.
_KEPT_BATCHES = 64


def samples_in(batch: Any) -> int:
    shapes: Iterator[Any] = (getattr(leaf, "shape", ()) for leaf in _pytree.tree_leaves(batch))
    return max(int(next((shape[0] for shape in shapes if len(shape)), 1)), 1)


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _start_worker(own_start: Callable[[int], None] | None, number: int) -> None:
    # A pre-emption signals the workers too, and PyTorch would then raise in the middle of a step.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if own_start:
        own_start(number)


def _loader_like(loader: Any, **settings: Any) -> Any:
    names = "num_workers collate_fn pin_memory timeout multiprocessing_context prefetch_factor"
    start = functools.partial(_start_worker, loader.worker_init_fn)
    same = {name: getattr(loader, name) for name in names.split()}
    return data.DataLoader(loader.dataset, worker_init_fn=start, **same, **settings)


class Source:
    """This one has no end and no data, for a loop that brings its own."""

    description: str | None = None
    # Both are of the selected epoch. A stream's length is known only once it has been read.
    length: int | None = None
    checksum: int | None = None

    def select(self, ledger: Ledger) -> None:
        """Moves to the ledger's epoch."""

    def has(self, number: int) -> bool:
        return True

    def fetch(self, numbers: Iterator[int]) -> tuple[Any, int]:
        """The first one's batch and samples. The rest are likely to be asked for next."""
        return None, 1

    def pick_spare(self, ledger: Ledger) -> int:
        """A batch that has not counted, for a member that has none of its own."""
        return ledger.first_left()


def _contents(dataset: Any) -> object:
    """What tells data sets of one size apart, where that needs none of the user's code."""
    if isinstance(dataset, data.Subset):
        return [int(index) for index in dataset.indices[:64]], _contents(dataset.dataset)
    if isinstance(dataset, data.TensorDataset):
        rows = (tensor[:: max(len(tensor) // 8, 1)] for tensor in dataset.tensors)
        return [
            f"{x:.3g}" for row in rows for x in row.flatten()[:: row.numel() // 64 + 1].tolist()
        ]
    return None


@contextlib.contextmanager
def _seeded(seed: int, samplers: list[Any]) -> Iterator[None]:
    """Whichever generator a sampler draws from, it gives the same order everywhere."""
    own = (getattr(sampler, "generator", None) for sampler in samplers)
    generators = [torch.default_generator, *(g for g in own if isinstance(g, torch.Generator))]
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed)
        yield


class _Feed:
    """A sampler that gives what it was last told to."""

    indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class Indexed(Source):
    """A DataLoader over a data set with indices. A member loads only its own batches."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._is_batched = loader, loader.batch_sampler is not None
        self._sampler = loader.batch_sampler if self._is_batched else loader.sampler
        self._samplers = [self._sampler, getattr(self._sampler, "sampler", None)]
        if any(isinstance(sampler, data.DistributedSampler) for sampler in self._samplers):
            raise InvalidError(
                "the loader has a DistributedSampler, but batches() deals the batches out itself; "
                "give every member a plain DataLoader over the whole data set"
            )
        size = len(loader.dataset) if isinstance(loader.dataset, Sized) else "some"
        self.description = f"{size} samples in batches of {loader.batch_size or 'any size'}"
        if contents := _contents(loader.dataset):
            self.description += f" (contents {checksum(contents):08x})"
        self._seed: int | None = None
        self._order: list[Any] = []
        self._feed = _Feed()
        self._workers: Any = None
        self._planned: Iterator[int] = iter(())
        self._batches: Iterator[Any] = iter(())

    def select(self, ledger: Ledger) -> None:
        seed = checksum((ledger.seed, ledger.epoch))
        if seed == self._seed:
            return
        for sampler in self._samplers:
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(ledger.epoch)
        with _seeded(seed, self._samplers):
            self._order = list(self._sampler)
        self._seed, self.length = seed, len(self._order)
        self.checksum = checksum((self.description, self.length, self._order[:1], self._order[-1:]))
        self._planned = self._batches = iter(())
        if not self._loader.persistent_workers:
            self._workers = None

    def has(self, number: int) -> bool:
        return number < len(self._order)

    def _plan(self, numbers: Iterator[int]) -> None:
        self._planned, fed = itertools.tee(itertools.takewhile(len(self._order).__gt__, numbers))
        self._feed.indices = map(self._order.__getitem__, fed)
        if self._workers is None:
            feed = {"batch_sampler": self._feed}
            self._workers = _loader_like(
                self._loader,
                generator=self._loader.generator,
                persistent_workers=self._loader.num_workers > 0,
                **(feed if self._is_batched else {"sampler": self._feed, "batch_size": None}),
            )
        # PyTorch asks for the iterator twice as it starts workers, but draws from it only then.
        self._batches = iter(self._workers)
        next(self._planned)

    def fetch(self, numbers: Iterator[int]) -> tuple[Any, int]:
        number = next(numbers)
        if next(self._planned, None) != number:
            self._plan(itertools.chain([number], numbers))
        batch = next(self._batches)
        return batch, len(self._order[number]) if self._is_batched else samples_in(batch)

    def pick_spare(self, ledger: Ledger) -> int:
        # It stays the same from step to step, so the workers load it ahead. The last may be short.
        late = len(self._order) - 2
        return late if late >= ledger.first_untouched() else ledger.first_left()


class Streamed(Source):
    """An IterableDataset, or any other iterable. A member reads it all, and keeps its own."""

    def __init__(self, loader: Iterable[Any]) -> None:
        if isinstance(loader, Iterator):
            raise InvalidError(
                "an iterator can be read only once, and a batch may have to be dealt again; give "
                "batches() a DataLoader"
            )
        self._loader: Any = loader
        size = getattr(loader, "batch_size", None)
        self.description = f"a stream in batches of {size or 'any size'}"
        self.checksum = checksum(self.description)
        self._seed: int | None = None
        self._batches: Iterator[Any] | None = None
        self._read = 0
        self._kept: dict[int, Any] = {}

    def select(self, ledger: Ledger) -> None:
        seed = checksum((ledger.seed, ledger.epoch))
        if seed != self._seed:
            self._seed, self.length, self._batches, self._read, self._kept = seed, None, None, 0, {}
            if hasattr(dataset := getattr(self._loader, "dataset", self._loader), "set_epoch"):
                dataset.set_epoch(ledger.epoch)
        first = ledger.first_left()
        self._kept = {number: batch for number, batch in self._kept.items() if number >= first}

    def _open(self) -> Iterator[Any]:
        loader: Iterable[Any] = self._loader
        if isinstance(loader, data.DataLoader):
            generator = torch.Generator().manual_seed(self._seed)
            loader = _loader_like(
                loader,
                batch_size=loader.batch_size,
                drop_last=loader.drop_last,
                generator=generator,
            )
        return iter(loader)

    def _read_through(self, number: int) -> None:
        if self._batches is None:
            self._batches, self._read = self._open(), 0
        for batch in itertools.islice(self._batches, number + 1 - self._read):
            self._kept[self._read] = batch
            self._read += 1
            if len(self._kept) > _KEPT_BATCHES:
                del self._kept[next(iter(self._kept))]
        if self._read <= number:
            self.length = self._read

    def has(self, number: int) -> bool:
        if self.length is None and number >= self._read:
            self._read_through(number)
        return self.length is None or number < self.length

    def fetch(self, numbers: Iterator[int]) -> tuple[Any, int]:
        number = next(numbers)
        if number not in self._kept:
            if number < self._read:
                self._batches, self._kept = None, {}
            self._read_through(number)
        if number not in self._kept:
            raise InvalidError(
                f"the stream ended before batch {number} when it was read again; it must give the "
                "same batches each time in an epoch"
            )
        # The loop may change it in place, and it may be dealt again.
        return copy.deepcopy(self._kept[number]), samples_in(self._kept[number])


def source_of(loader: Iterable[Any]) -> Source:
    dataset = getattr(loader, "dataset", None)
    is_indexed = isinstance(loader, data.DataLoader) and not isinstance(
        dataset, data.IterableDataset
    )
    return Indexed(loader) if is_indexed else Streamed(loader)

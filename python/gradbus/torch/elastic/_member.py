"""A member of an accumulator that sums plain vectors. Being left behind raises nothing."""

import re
import time
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from gradbus import _library
from gradbus._library import Call, check, encode, library, milliseconds, whole
from gradbus._lifetime import Owner
from gradbus._receipt import Receipt, read_receipt
from gradbus.accumulator import _check_or_warn, _succeeded
from gradbus.arrays import Array, dtype_of
from gradbus.errors import InvalidError, MismatchError, TimedOutError
from gradbus.torch.elastic import _packing

WANTS_GRADIENT, HAS_RESULT, WANTS_STATE, HAS_STATE = 1, 2, 4, 8
_ON_DEVICE, _NO_SCREENING, _NO_ZEROING = 1, 2, 4
_CONNECTED, _LEADER = 1, 2
# A wait is cut into these, so that signals get through.
_SLICE_MS = 50

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """As Accumulator's. The defaults of first_members and screening depend on the job."""

    name: str = "model"
    quorum: float = 1.0
    deadline: float | None = None
    divide_by: str = "samples"
    member: str | None = None
    first_members: int | None = None
    min_contributions: int | None = None
    staleness: int = 0
    backlog: int | None = None
    eviction: float | None = None
    screening: bool | None = None
    job: str | None = None
    socket: str | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class Standing:
    id: int
    name: str
    members: int
    is_connected: bool
    is_leader: bool


@dataclass(frozen=True)
class Result:
    receipt: Receipt
    # Of the receipt's shares.
    ids: list[int]
    # None if the round is void. It lasts until the release.
    total: torch.Tensor | None


def _terms(options: Options, device: int, layout: str) -> _library.AccumulatorOptions:
    if not options.quorum > 0:
        raise InvalidError(f"the quorum is {options.quorum}; it must be more than 0")
    return _library.AccumulatorOptions(
        flags=_ON_DEVICE * (device >= 0) | _NO_SCREENING * (not options.screening) | _NO_ZEROING,
        name=encode(options.name),
        member=encode(options.member),
        device=max(device, 0),
        divide_by=2,
        layout=encode(layout),
        quorum=options.quorum,
        deadline_ms=milliseconds(options.deadline),
        eviction_ms=milliseconds(options.eviction),
        min_contributions=whole("min_contributions", options.min_contributions or 0),
        staleness=whole("the staleness", options.staleness),
        backlog=whole("the backlog", options.backlog or 0),
    )


class Member:
    """One process. Replica, in _replica.py, does the same for several."""

    rank, ranks = 0, 1

    def __init__(
        self, options: Options, like: torch.Tensor, count: int, layout: str, launched: int
    ) -> None:
        self._count, self._dtype, self._device = count, dtype_of(like.dtype), like.get_device()
        terms = _terms(options, self._device, layout)
        first = launched if options.first_members is None else options.first_members
        terms.first_members = whole("first_members", first, 1)
        try:
            address = self._join(options, terms)
        except MismatchError as error:
            # A launch of another size may join a job that is under way.
            found = re.search(r"first_members is \d+, and the others' is (\d+)", str(error))
            if not found or options.first_members is not None:
                raise
            terms.first_members = int(found[1])
            address = self._join(options, terms)
        self._owner: Owner | None = Owner(address, library.gradbus_accumulator_leave)
        self._slice = Call(timeout_ms=_SLICE_MS)

    def _join(self, options: Options, terms: _library.AccumulatorOptions) -> int:
        connect = _library.ConnectOptions(
            job=encode(options.job),
            socket=encode(options.socket),
            timeout_ms=milliseconds(options.timeout),
        )
        made, join = c_void_p(), library.gradbus_accumulator_join
        check(join(byref(connect), self._count, self._dtype.number, byref(terms), byref(made)))
        return made.value or 0

    @property
    def _address(self) -> int:
        if not self._owner:
            raise InvalidError("this Elastic has been closed, and has left its job")
        return self._owner.address

    def _vector_at(self, address: int) -> torch.Tensor:
        array = Array._over(self._owner, address, (self._count,), self._dtype, self._device)
        return torch.from_dlpack(array)

    def _finish_copies(self) -> None:
        """The caller needs the outcome at once, so nothing is left to a stream."""
        if self._device >= 0:
            torch.cuda.current_stream(self._device).synchronize()

    def share(self, value: T) -> list[T]:
        """Each of the member's processes' value."""
        return [value]

    def standing(self) -> Standing:
        raw = _library.Standing()
        check(library.gradbus_accumulator_inspect(self._address, byref(raw)))
        name = raw.member.decode(errors="replace")
        flags = bool(raw.flags & _CONNECTED), bool(raw.flags & _LEADER)
        return Standing(raw.id, name, raw.members, *flags)

    def wait(self, awaited: int) -> tuple[int, float]:
        """For a short while, or with 0 not at all. Gives the events that hold, and the time."""
        events, status = c_uint32(), TimedOutError.status
        if awaited:
            wait = library.gradbus_accumulator_wait
            status = wait(self._address, awaited, byref(events), byref(self._slice))
        if status == TimedOutError.status:
            # This raises once the member has been unable to train for the connection's timeout.
            status = library.gradbus_accumulator_poll(self._address, byref(events))
        _check_or_warn(status)
        return events.value, time.monotonic()

    def slot(self) -> torch.Tensor:
        slot = c_void_p()
        while not _succeeded(library.gradbus_accumulator_slot(self._address, byref(slot), None)):
            pass
        return self._vector_at(slot.value or 0)

    def submit(self, samples: int) -> None:
        self._finish_copies()
        samples = whole("the number of samples in a step", samples, 1, bits=32)
        _succeeded(library.gradbus_accumulator_submit(self._address, samples, None))

    def skip(self) -> None:
        _succeeded(library.gradbus_accumulator_skip(self._address, None))

    def take(self) -> Result | None:
        raw = _library.Receipt()
        if not _succeeded(library.gradbus_accumulator_take(self._address, byref(raw), None)):
            return None
        ids = [share.id for share in raw.shares[: raw.share_count]]
        return Result(
            read_receipt(raw), ids, self._vector_at(raw.gradient) if raw.gradient else None
        )

    def release(self) -> bool:
        """False if the member was evicted meanwhile, and what it read may have been overwritten."""
        self._finish_copies()
        return _succeeded(library.gradbus_accumulator_release(self._address, None))

    def give_state(self, state: Any) -> None:
        tensors = _packing.split(state)
        parts = _packing.parts_of(tensors)
        self._finish_copies()
        _succeeded(library.gradbus_accumulator_give_state(self._address, parts, len(parts), None))

    def take_state(self) -> Any:
        """None if it has been withdrawn."""
        parts = _packing.parts_to_fill()
        status = library.gradbus_accumulator_take_state(self._address, parts, len(parts), None)
        return _packing.join(parts, self._device) if _succeeded(status) else None

    def set_version(self, version: int) -> None:
        check(library.gradbus_accumulator_set_version(self._address, version, None))

    def close(self) -> None:
        self._owner = None

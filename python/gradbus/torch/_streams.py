"""Operations on CUDA tensors, which are ordered by streams and keep no thread waiting.

A call returns before its outcome is known. If it fails, the library holds its stream, and so every
stream that waits for it, until the failure has been returned to the program. Asking the library
releases them, so whoever asks here raises what it learns.

While a stream is being captured, its calls only go into the graph. Their events can be waited for
until the capture ends, and never queried. A replay's failure is reported like any other.
"""

import time
from collections.abc import Sequence
from ctypes import addressof, byref, c_void_p
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbus._capture import is_capturing
from gradbus._library import Call, call_on, check, library, milliseconds
from gradbus.arrays import RefusalError
from gradbus.errors import AbortedError, Error, InvalidError, TimedOutError, UnsupportedError
from gradbus.group import Group
from gradbus.torch import _cuda, _held_streams
from gradbus.torch._collectives import GPU_CHANNEL, describe_uncapturable
from gradbus.torch._dynamo import never_compiled
from gradbus.torch._tensors import (
    NUMBERS,
    check_usable,
    flat,
    for_copying,
    store,
    unseen_by_autograd,
)
from gradbus.torch._work import Job, Work

_POLL_S = 0.0002


class Transfer(NamedTuple):
    tensor: Tensor
    peer: int
    is_send: bool


def forbid_capture(device: torch.device | None, what: str) -> None:
    if _cuda.is_capturing(device):
        raise UnsupportedError(describe_uncapturable(what))


@never_compiled
class StreamWork(Work):
    """Until `enqueued` is called, it stands for a transfer in a batch that has yet to end."""

    def __init__(self, streams: "Streams", device: torch.device, results: list[Tensor]) -> None:
        super().__init__(results)
        self._streams, self._device = streams, device
        self._stream: _cuda.Stream = None
        self._event: _cuda.Event = None
        self._future: Any = None
        self._is_in_graph = False

    def enqueued(self, stream: _cuda.Stream) -> "StreamWork":
        self._stream, self._event = stream, stream.record_event()
        self._is_in_graph = is_capturing(stream.cuda_stream)
        return self

    def has_ended(self) -> bool:
        return self._event is not None and (self._is_in_graph or _cuda.has_passed(self._event))

    def _check(self) -> None:
        if self._event is None:
            raise InvalidError("a transfer in a batch cannot be waited for before the batch ends")
        self._streams.check()

    def _forbid_asking_a_graph(self) -> None:
        if self._is_in_graph:
            raise UnsupportedError(
                "a call in a CUDA graph ends anew in each replay, so it cannot be asked whether it "
                "has ended; use wait() with no timeout"
            )

    def is_completed(self) -> bool:
        self._check()
        self._forbid_asking_a_graph()
        return self.has_ended()

    def exception(self) -> BaseException | None:
        try:
            self._check()
        except Error as error:
            return error
        return None if self._is_in_graph else super().exception()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with NCCL, only a timeout makes the calling thread wait."""
        self._check()
        if timeout:
            self._forbid_asking_a_graph()
            if not self._streams.await_event(self._event, timeout.total_seconds()):
                raise TimedOutError(f"the operation has not ended in {timeout}, and goes on")
        current = _cuda.current_stream(self._device)
        if self._is_in_graph:
            if is_capturing(self._stream.cuda_stream):
                current.wait_event(self._event)
        elif is_capturing(current.cuda_stream):
            # A graph cannot depend on work outside it.
            self._streams.await_event(self._event)
        else:
            current.wait_event(self._event)
        return True

    def get_future(self) -> Any:
        self._check()
        if self._future is None:
            with _cuda.use_stream(self._stream):
                self._future = _cuda.completed_future(self._device, self._results)
        return self._future


class Streams:
    """One group's streams: one for its collectives, and one for each direction to each peer."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._streams: dict[object, _cuda.Stream] = {}
        self._failure: Error | None = None  # once the program has been told
        self._devices_with_graphs: set[torch.device] = set()
        self.device: torch.device | None = None  # the latest; it need not be the current one

    def _check_status(self, status: int) -> None:
        try:
            check(status)
        except Error as error:
            self._failure = error
            _held_streams.release_all()
            raise

    def release_if_failed(self) -> None:
        try:
            self._group.check()
        except Error as error:
            self._failure = self._failure or error

    def check(self) -> None:
        """Raises the first failure of the group's operations on streams."""
        if self._failure:
            raise self._failure
        if not self._group._handle.is_closed:
            with self._group._handle as group:
                self._check_status(library.gradbus_channel_status(group, GPU_CHANNEL))

    def await_event(self, event: _cuda.Event, seconds: float = float("inf")) -> bool:
        """It polls, since a thread that is blocked in CUDA could not ask for a failure."""
        deadline = time.monotonic() + seconds
        while not _cuda.has_passed(event):
            for streams in list(_held_streams.in_use):
                if streams is self or not streams._failure:
                    streams.check()
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_S)
        return True

    def await_all(self, device: torch.device | int | None) -> None:
        """Waits for the current stream of that device, and for the group's own streams."""
        for stream in (_cuda.current_stream(device), *self._streams.values()):
            self.await_event(stream.record_event())
        self.check()

    def _enqueue(
        self, job: Job, device: torch.device, tensors: Sequence[Tensor], purpose: object
    ) -> _cuda.Stream:
        """On the group's stream for that purpose, or with None on the current one."""
        _held_streams.in_use.add(self)
        self.device = device
        self.check()
        stream = current = _cuda.current_stream(device)
        if is_captured := is_capturing(current.cuda_stream):
            self._devices_with_graphs.add(device)
        if purpose is not None:
            if (device, purpose) not in self._streams:
                self._streams[device, purpose] = _cuda.new_stream(device)
            earlier, stream = stream.record_event(), self._streams[device, purpose]
            stream.wait_event(earlier)
            for tensor in tensors:
                _cuda.record_stream(tensor, stream)
        try:
            with _cuda.use_stream(stream):
                job()
        except Exception as error:
            _held_streams.release_for(error)
            # There is no Work to wait for, and a capture cannot end with a branch left open.
            if is_captured and purpose is not None:
                current.wait_event(stream.record_event())
            raise
        return stream

    def submit(
        self,
        job: Job,
        device: torch.device,
        results: list[Tensor],
        inputs: Sequence[Tensor],
        is_async: bool,
    ) -> StreamWork:
        tensors = [*results, *inputs]
        # The allocator can be told only of dense tensors on the GPU. Any others are refused, or
        # are sparse, and then the host waits for their sizes anyway.
        is_dense = all(t.layout is torch.strided and _cuda.device_of(t) for t in tensors)
        purpose = "collectives" if is_async and is_dense else None
        stream = self._enqueue(job, device, tensors, purpose)
        return StreamWork(self, device, results).enqueued(stream)

    def _run_batch(self, transfers: Sequence[Transfer], stream: int, timeout_ms: int) -> None:
        buffers = [flat(transfer.tensor, is_read=transfer.is_send) for transfer in transfers]
        batch = c_void_p()
        check(library.gradbus_batch_new(byref(batch)))
        call = call_on(stream, channel=GPU_CHANNEL, timeout_ms=timeout_ms, batch=batch)
        try:
            with self._group._handle as group:
                for transfer, values in zip(transfers, map(for_copying, buffers), strict=True):
                    function = library.gradbus_send if transfer.is_send else library.gradbus_recv
                    data = (values.data_ptr(), len(values), NUMBERS[values.dtype])
                    check(function(group, *data, transfer.peer, addressof(call)))
                check(library.gradbus_batch_run(batch))
        finally:
            library.gradbus_batch_free(batch)
        for transfer, buffer in zip(transfers, buffers, strict=True):
            if not transfer.is_send:
                store(transfer.tensor, buffer)

    def transfer(self, transfers: Sequence[Transfer], timeout_ms: int) -> _cuda.Stream:
        """They are on one device. The library starts several in an order that cannot deadlock."""
        tensors = [transfer.tensor for transfer in transfers]
        devices = {_cuda.device_of(tensor) for tensor in tensors}
        device = devices.pop()
        try:
            for tensor in tensors:
                check_usable([tensor])
            if devices or device is None:
                raise RefusalError("the transfers of a batch are on several GPUs")
        except RefusalError as refusal:
            # The peers' streams are about to wait for these.
            self._group.abort(str(refusal))
            raise
        forbid_capture(device, "a transfer")

        def job() -> None:
            with unseen_by_autograd():
                self._run_batch(transfers, _cuda.current_stream(device).cuda_stream, timeout_ms)

        purpose = transfers[0][1:] if len(transfers) == 1 else "collectives"
        return self._enqueue(job, device, tensors, purpose)

    def abandon(self) -> bool:
        """For a group that has been aborted. Returns whether it has used a GPU."""
        self._failure = self._failure or AbortedError("the process group was aborted")
        was_in_use = self in _held_streams.in_use
        _held_streams.in_use.discard(self)
        return was_in_use

    def _await_replays(self, seconds: float | None) -> None:
        """The library knows only of those that have begun, and leaving would cut the rest short."""
        for device in self._devices_with_graphs:
            self.await_event(_cuda.current_stream(device).record_event(), seconds or float("inf"))
            if seconds is None:
                _cuda.synchronize(device)

    def finish(self, seconds: float | None) -> None:
        """Before the group is left, which waits for the GPU and so for every group's streams.
        Raises a failure that the program has not been told of."""
        if self not in _held_streams.in_use:
            return
        try:
            if not self._failure:
                self._await_replays(seconds)
        finally:
            _held_streams.in_use.discard(self)
        if not self._failure:
            call = Call(channel=GPU_CHANNEL, timeout_ms=milliseconds(seconds))
            with self._group._handle as group:
                self._check_status(library.gradbus_sync_channel(group, addressof(call)))
        for other in list(_held_streams.in_use):
            if not other._failure:
                other.check()

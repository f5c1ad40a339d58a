"""PyTorch's send and receive, whose tags and wildcard the library's ordered transfers lack.

This is for host memory, since a CUDA stream could not read a tag. Each message follows an envelope.
While any receive could match a peer, a thread reads that peer's envelopes; a message that nobody
has asked for yet is kept aside.

A receive stores into its tensor only after the earlier sends of that memory. Any other use of a
tensor whose receive has not been waited for would be a race, and is refused.
"""

import contextlib
import threading
import weakref
import zlib
from collections import defaultdict
from ctypes import byref, c_int64
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbus import _native
from gradbus._extent import NOWHERE, Extent, extent_of
from gradbus._library import Call, library
from gradbus.arrays import RefusalError
from gradbus.errors import Error, InvalidError, MismatchError, TimedOutError
from gradbus.group import Group
from gradbus.torch import _held_streams
from gradbus.torch._dynamo import never_compiled
from gradbus.torch._tensors import (
    NUMBERS,
    TORCH_TYPES,
    check_usable,
    flat,
    for_copying,
    store,
    unseen_by_autograd,
)
from gradbus.torch._work import THREAD_NAME, HostWork, WorkQueue

_FOR_EVER_MS = 2**62
_I64 = NUMBERS[torch.int64]
_UNUSABLE = -1


class Envelope(NamedTuple):
    tag: int
    length: int
    number: int  # the library's type, or _UNUSABLE for a message that could not be sent
    signature: int  # PyTorch's type


def _signature(tensor: Tensor) -> int:
    return zlib.crc32(str(tensor.dtype).encode())


@never_compiled
class Reception(HostWork):
    def __init__(
        self, transfers: "HostTransfers", tensor: Tensor | None, source: int | None, tag: int
    ) -> None:
        super().__init__([] if tensor is None else [tensor])
        self.tensor, self.source, self.tag = tensor, source, tag
        self._transfers = transfers
        self.site = _native.site_here()
        # Until the program has seen it end.
        self.extent = NOWHERE if tensor is None else extent_of(tensor)
        self.earlier_sends: list[HostWork] = []

    def is_completed(self) -> bool:
        has_ended = self.has_ended()
        if has_ended:
            self.extent = NOWHERE
        return has_ended

    def get_future(self) -> Any:
        self.extent = NOWHERE
        return super().get_future()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and not self.wait_for(self._transfers.timeout):
            self._transfers.time_out(self)
        try:
            return super().wait(timeout)
        finally:
            self.is_completed()

    def source_rank(self) -> int:
        self.wait()
        return -1 if self.source is None else self.source

    _source_rank = source_rank


class HostTransfers:
    def __init__(self, group: Group, timeout: float) -> None:
        self.timeout = timeout
        self._group = group
        self._queues: defaultdict[int, WorkQueue] = defaultdict(WorkQueue)
        self._changed = threading.Condition()
        self._readers: dict[int, threading.Thread] = {}
        self._awaited: list[Reception] = []
        self._kept: list[tuple[int, Envelope, Tensor]] = []
        self._failures: dict[int | None, Exception] = {}
        self._is_closed = False
        self._sends: list[tuple[Extent, HostWork]] = []
        self._receptions: list[weakref.ref[Reception]] = []

    def check_peer(self, peer: int) -> None:
        if not 0 <= peer < self._group.size:
            raise InvalidError(f"peer {peer} is out of range for a group of {self._group.size}")

    def _transfer(self, function: object, peer: int, values: Tensor, number: int) -> None:
        call = Call(timeout_ms=int(self.timeout * 1000))
        self._group._call(function, values.data_ptr(), len(values), number, peer, byref(call))

    def _check_free(self, tensor: Tensor) -> Extent:
        check_usable([tensor])
        extent = extent_of(tensor)
        with self._changed:
            unseen = [r for ref in self._receptions if (r := ref()) and r.extent is not NOWHERE]
            self._receptions = [weakref.ref(reception) for reception in unseen]
        if any(extent.surely_overlaps(reception.extent) for reception in unseen):
            raise RefusalError(
                "the tensor shares memory with a receive that has not been waited for; wait for "
                "that first or, to swap a tensor in place, put the send before the receive"
            )
        return extent

    def _send(self, tensor: Tensor, peer: int, tag: int, refusal: RefusalError | None) -> None:
        values, envelope = torch.empty(0, device="cpu"), Envelope(tag, 0, _UNUSABLE, 0)
        if not refusal:
            with unseen_by_autograd():
                values = for_copying(flat(tensor))
            envelope = Envelope(tag, len(values), NUMBERS[values.dtype], _signature(tensor))
        if peer == self._group.rank:
            self._arrive(peer, envelope, values.clone())
        else:
            header = torch.tensor(envelope, dtype=torch.int64, device="cpu")
            self._transfer(library.gradbus_send, peer, header, _I64)
            if not refusal:
                self._transfer(library.gradbus_send, peer, values, envelope.number)
        if refusal:
            raise refusal

    def send(self, tensor: Tensor, peer: int, tag: int) -> HostWork:
        self.check_peer(peer)
        extent, refusal = NOWHERE, None
        try:
            extent = self._check_free(tensor)
        except RefusalError as error:
            refusal = error
        with self._changed:
            queue = self._queues[peer]
        work = queue.submit(partial(self._send, tensor, peer, tag, refusal), [tensor])
        with self._changed:
            self._sends.append((extent, work))
        work.when_ended(self._forget_ended_sends)
        return work

    def _forget_ended_sends(self) -> None:
        with self._changed:
            self._sends = [send for send in self._sends if not send[1].has_ended()]

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> HostWork:
        if source is not None:
            self.check_peer(source)
        try:
            extent = self._check_free(tensor)
        except RefusalError:
            # It still takes its message, so that the sender hears of it.
            self._post(Reception(self, None, source, tag))
            raise
        reception = Reception(self, tensor, source, tag)
        with self._changed:
            self._receptions.append(weakref.ref(reception))
            reception.earlier_sends = [work for of, work in self._sends if of.may_overlap(extent)]
        return self._post(reception)

    def _post(self, reception: Reception) -> HostWork:
        with self._changed:
            if self._is_closed:
                raise InvalidError("the process group has been destroyed")
            for index, (peer, envelope, _) in enumerate(self._kept):
                if reception.source in (peer, None) and reception.tag == envelope.tag:
                    message = self._kept.pop(index)
                    break
            else:
                self._awaited.append(reception)
                self._start_readers(reception)
                message = None
        if message:
            self._deliver(reception, *message)
        self._fail_unmatchable()
        return reception

    def _start_readers(self, reception: Reception) -> None:
        peers = range(self._group.size) if reception.source is None else [reception.source]
        for peer in set(peers) - {self._group.rank, *self._readers}:
            self._readers[peer] = threading.Thread(
                target=self._read, args=(peer,), name=THREAD_NAME, daemon=True
            )
            self._readers[peer].start()
        self._changed.notify_all()

    def _claim(self, peer: int, envelope: Envelope) -> Reception | None:
        """The lock is held."""
        for reception in self._awaited:
            if reception.source in (peer, None) and reception.tag == envelope.tag:
                self._awaited.remove(reception)
                return reception
        return None

    def _arrive(self, peer: int, envelope: Envelope, values: Tensor) -> None:
        with self._changed:
            reception = self._claim(peer, envelope)
            if not reception:
                self._kept.append((peer, envelope, values))
                return
        self._deliver(reception, peer, envelope, values)

    def _deliver(self, reception: Reception, peer: int, envelope: Envelope, values: Tensor) -> None:
        if reception.earlier_sends:
            again = partial(self._deliver, reception, peer, envelope, values)
            reception.earlier_sends.pop().when_ended(again)
            return
        reception.source, tensor = peer, reception.tensor
        if envelope.number == _UNUSABLE:
            reception.end(
                MismatchError(f"rank {peer} passed a sparse, unsupported or busy tensor to send")
            )
        elif tensor is None or (values.nbytes, envelope.signature) != (
            tensor.nbytes,
            _signature(tensor),
        ):
            sent = f"{len(values)} elements of {values.dtype}"
            reception.end(MismatchError(f"rank {peer} sent {sent}, which do not fit the tensor"))
        else:
            with unseen_by_autograd():
                if tensor.numel():
                    store(tensor, values.view(tensor.dtype))
            reception.end()

    def _read_into(self, reception: Reception, peer: int, envelope: Envelope) -> None:
        """With the tensor's own size and type, so that a difference fails on both ranks."""
        tensor, values = reception.tensor, torch.empty(0, device="cpu")
        if tensor is not None:
            with unseen_by_autograd():
                buffer = torch.empty_like(tensor) if reception.earlier_sends else tensor
                values = for_copying(flat(buffer, is_read=False))
        number = _UNUSABLE if tensor is None else NUMBERS[values.dtype]
        self._transfer(library.gradbus_recv, peer, values, number)
        self._deliver(reception, peer, envelope, values)

    def _read_one(self, peer: int) -> None:
        header = (c_int64 * len(Envelope._fields))()
        # Through a request, since the group may be left while this waits.
        arguments, call = (header, len(header), _I64, peer), Call(timeout_ms=_FOR_EVER_MS)
        self._group._run(library.gradbus_recv, arguments, call, waits=False, held=header).wait()
        envelope = Envelope(*header)
        with self._changed:
            reception = None if envelope.number == _UNUSABLE else self._claim(peer, envelope)
        if reception:
            try:
                self._read_into(reception, peer, envelope)
            except Exception as error:
                reception.end(error)
            return
        values = torch.empty(envelope.length, dtype=TORCH_TYPES.get(envelope.number), device="cpu")
        if envelope.number != _UNUSABLE:
            self._transfer(library.gradbus_recv, peer, values, envelope.number)
        self._arrive(peer, envelope, values)

    def _read(self, peer: int) -> None:
        def is_needed() -> bool:
            return self._is_closed or any(r.source in (peer, None) for r in self._awaited)

        _held_streams.keep_in_this_thread()
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(is_needed)
                    if self._is_closed:
                        return
                    _native.lend_site(
                        next(r.site for r in self._awaited if r.source in (peer, None))
                    )
                self._read_one(peer)
        except Exception as error:
            with self._changed:
                self._failures[peer] = error
            self._fail_unmatchable()

    def _fail_unmatchable(self) -> None:
        """A receive from any rank goes on for as long as one is left."""
        with self._changed:
            failures = self._failures.copy()
            if self._failures and len(self._failures) == self._group.size - 1:
                failures[None] = list(self._failures.values())[-1]
            unmatchable = [reception for reception in self._awaited if reception.source in failures]
            self._awaited = [r for r in self._awaited if r.source not in failures]
        for reception in unmatchable:
            reception.end(failures[reception.source])

    def time_out(self, reception: Reception) -> None:
        with self._changed:
            if reception not in self._awaited:
                return
            self._awaited.remove(reception)
        source = "any rank" if reception.source is None else f"rank {reception.source}"
        text = f"recv has waited {self.timeout:g} s for {source} to send with tag {reception.tag}"
        reception.end(TimedOutError(text))
        with contextlib.suppress(Error):
            self._group.abort(text)

    def stop_sending(self, seconds: float | None) -> None:
        for queue in list(self._queues.values()):
            queue.stop(seconds)

    def close(self) -> None:
        """Once the group has been closed."""
        with self._changed:
            self._is_closed = True
            awaited, self._awaited = self._awaited, []
            self._changed.notify_all()
        for reception in awaited:
            reception.end(InvalidError("the process group has been destroyed"))
        for reader in self._readers.values():
            if reader is not threading.current_thread():
                reader.join()

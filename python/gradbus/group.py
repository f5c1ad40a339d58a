"""A fixed set of ranks, and its collectives."""

import contextlib
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, byref, c_void_p, pointer
from typing import Any, Literal, TypedDict, Unpack

from gradbus._capture import capturing_stream_of_torch, is_capturing
from gradbus._conversion import Conversion
from gradbus._extent import Extent
from gradbus._library import (
    CALL_MINORITY,
    HOST,
    REFUSE_OP,
    REFUSE_SHAPE,
    Call,
    call_on,
    check,
    encode,
    library,
    milliseconds,
    whole,
)
from gradbus._lifetime import Closable, Handle, Owner, at_exit
from gradbus.arrays import RefusalError, View, view_of
from gradbus.errors import Error, InvalidError
from gradbus.request import Request

Op = Literal["sum", "prod", "min", "max", "avg"]
_OPS = ("sum", "prod", "min", "max", "avg")
_ENDED = Request()
_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


class Options(TypedDict, total=False):
    """What every collective and transfer takes."""

    wait: bool  # False: return at once
    channel: int
    timeout: float  # seconds
    stream: int  # CUDA's; default: torch's current one, or else the default stream
    weight: object  # for a sum: an array of one element, which multiplies this rank's input


def op_of(name: str) -> int:
    if name not in _OPS:
        raise RefusalError(f"the operator {name!r} is not one of {', '.join(_OPS)}", REFUSE_OP)
    return _OPS.index(name)


def _rank(what: str, rank: int) -> int:
    if not 0 <= operator.index(rank) < 1 << 31:
        raise RefusalError(f"{what} {rank} is out of range")
    return operator.index(rank)


def _stream_of(view: View | None) -> int | None:
    if not view or view.stream is not None or view.device == HOST:
        return view.stream if view else None
    # On the default stream the call would run at once, and no replay would repeat it.
    return capturing_stream_of_torch(view.device)


def _describe(options: Options, view: View | None) -> Call:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise RefusalError(f"there is no option {min(unknown)!r}")
    weight = view_of(options["weight"], writes=False) if "weight" in options else None
    if weight and (not view or (weight.length, weight.dtype, weight.device) != (1, view.dtype, -1)):
        raise RefusalError("a weight is one element of the array's type, on the host")
    call = call_on(
        options["stream"] if "stream" in options else _stream_of(view),
        channel=whole("the channel", options.get("channel", 0)),
        timeout_ms=milliseconds(options.get("timeout")),
        weight=weight.address if weight else None,
    )
    call.weight_view = weight  # keeps what it points into
    return call


def _close_all() -> None:
    for group in list(_groups):
        group.close()


def _leave(pending: deque[Request], address: int) -> None:
    library.gradbus_leave(address)
    while pending:
        pending.popleft()._has_ended()


class Group(Closable):
    """From Client.join. An array is changed in place unless `out` is given."""

    def __init__(self, client: Owner, siblings: "weakref.WeakSet[Group]", address: int) -> None:
        self.rank: int = library.gradbus_rank(address)
        self.size: int = library.gradbus_size(address)
        self._client, self._siblings = client, siblings
        # Their arrays must outlive them, even if the caller drops both.
        pending = self._pending = deque[Request]()
        self._handle = Handle("group", address, lambda own: _leave(pending, own), client)
        self._writing_back: list[Request] = []
        siblings.add(self)
        _groups.add(self)
        at_exit(_close_all)

    def _call(self, function: Any, *arguments: object) -> int:
        with self._handle as group:
            return check(function(group, *arguments))

    def _run(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        call: Call,
        waits: bool,
        held: object = None,
        finish: Callable[[], None] | None = None,
    ) -> Request:
        # A call that is being captured only goes into the graph, so there is nothing to wait for.
        if is_capturing(call.stream) if call.flags else waits:
            self._call(function, *arguments, addressof(call))
            if finish:
                finish()
            return _ENDED
        request = Request(held, finish, self._client)
        call.request = pointer(request._request)
        self._pending.append(request)
        with request._lock:
            self._call(function, *arguments, addressof(call))
        with contextlib.suppress(IndexError):
            for _ in range(2):
                if not (oldest := self._pending.popleft())._reap():
                    self._pending.append(oldest)
        if waits:
            request.wait()
        return request._lend() if call.flags else request

    def _await_conflicts(self, extent: Extent, requests: Iterable[Request]) -> None:
        for request in list(requests):
            if any(extent.conflicts_with(other) for other in request._extents):
                # Its error stays for its owner.
                with contextlib.suppress(Error):
                    request.wait()

    def _new_conversion(self, op: str | None = None) -> Conversion:
        return Conversion(op, lambda extent: self._await_conflicts(extent, self._pending))

    def _run_converted(
        self,
        function: Any,
        arguments: tuple[Any, ...],
        call: Call,
        options: Options,
        conversion: Conversion,
    ) -> Request:
        extents = [view.extent(is_written) for view, is_written in conversion.views]
        self._writing_back = [request for request in self._writing_back if request._finish]
        for extent in extents:
            self._await_conflicts(extent, self._writing_back)
        held = (conversion.views, call.weight_view)
        finish = conversion.write_back if conversion.extents else None
        request = self._run(function, arguments, call, options.get("wait", True), held, finish)
        if request is not _ENDED:
            request._extents = extents + conversion.extents
            self._writing_back += [request] * bool(finish)
        return request

    def _refuse(self, reason: int, channel: int = 0) -> None:
        with contextlib.suppress(Error), self._handle as group:
            library.gradbus_refuse(group, reason, byref(Call(channel=channel)))

    @contextlib.contextmanager
    def _or_refuse(self, options: Options) -> Iterator[None]:
        """A call with a bad argument still takes its place, so that the other ranks hear of it."""
        try:
            yield
        except Exception as error:
            self._refuse(getattr(error, "reason", 0), options.get("channel", 0))
            raise

    def _collective(
        self,
        function: Any,
        sides: tuple[object, object],
        cells: tuple[int, int],
        options: Options,
        *,
        op: str | None = None,
        root: int | None = None,
    ) -> Request:
        """`cells` is how many counts each side holds, or 0 if this rank has no such side."""
        with self._or_refuse(options):
            conversion = self._new_conversion(op)
            send = recv = None
            if cells[1]:
                recv = conversion.view(sides[1], writes=True)
            if cells[0]:
                is_in_place = recv and sides[0] is sides[1]
                send = recv if is_in_place else conversion.view(sides[0], writes=False)
            used = [(view, n) for view, n in ((send, cells[0]), (recv, cells[1])) if view]
            first, count = used[0][0], used[0][0].length // used[0][1]
            if any((view.length, view.dtype) != (count * n, first.dtype) for view, n in used):
                sizes = " and ".join(f"{view.length} of {view.dtype.name}" for view, _ in used)
                ratio = " to ".join(str(n) for _, n in used)
                text = f"arrays with {sizes} do not fit: they are of one type, in parts of {ratio}"
                raise RefusalError(text, REFUSE_SHAPE)
            call = _describe(options, first)
            extra = [] if conversion.op is None else [op_of(conversion.op)]
            extra += [] if root is None else [_rank("root", root)]
        arguments = (send and send.address, recv and recv.address, count, first.dtype.number)
        return self._run_converted(function, (*arguments, *extra), call, options, conversion)

    def allreduce(
        self, array: object, op: Op = "sum", *, out: object = None, **options: Unpack[Options]
    ) -> Request:
        sides = (array, array if out is None else out)
        return self._collective(library.gradbus_allreduce, sides, (1, 1), options, op=op)

    def reduce(
        self,
        array: object,
        op: Op = "sum",
        root: int = 0,
        *,
        out: object = None,
        **options: Unpack[Options],
    ) -> Request:
        sides, cells = (array, array if out is None else out), (1, root == self.rank)
        return self._collective(library.gradbus_reduce, sides, cells, options, op=op, root=root)

    def broadcast(self, array: object, root: int = 0, **options: Unpack[Options]) -> Request:
        function, cells = library.gradbus_broadcast, (root == self.rank, 1)
        return self._collective(function, (array, array), cells, options, root=root)

    def allgather(self, array: object, out: object, **options: Unpack[Options]) -> Request:
        return self._collective(library.gradbus_allgather, (array, out), (1, self.size), options)

    def reduce_scatter(
        self, array: object, out: object, op: Op = "sum", **options: Unpack[Options]
    ) -> Request:
        function, cells = library.gradbus_reduce_scatter, (self.size, 1)
        return self._collective(function, (array, out), cells, options, op=op)

    def alltoall(self, array: object, *, out: object = None, **options: Unpack[Options]) -> Request:
        sides, cells = (array, array if out is None else out), (self.size, self.size)
        return self._collective(library.gradbus_alltoall, sides, cells, options)

    def gather(
        self, array: object, out: object, root: int = 0, **options: Unpack[Options]
    ) -> Request:
        """Only the root needs `out`."""
        function, cells = library.gradbus_gather, (1, self.size * (root == self.rank))
        return self._collective(function, (array, out), cells, options, root=root)

    def scatter(
        self, array: object, out: object, root: int = 0, **options: Unpack[Options]
    ) -> Request:
        """Only the root needs `array`."""
        function, cells = library.gradbus_scatter, (self.size * (root == self.rank), 1)
        return self._collective(function, (array, out), cells, options, root=root)

    def barrier(self, **options: Unpack[Options]) -> Request:
        with self._or_refuse(options):
            call = _describe(options, None)
        return self._run(library.gradbus_barrier, (), call, options.get("wait", True))

    def _transfer(self, function: Any, array: object, peer: int, options: Options) -> Request:
        peer = _rank("peer", peer)
        try:
            conversion = self._new_conversion()
            view = conversion.view(array, writes=function is library.gradbus_recv)
            call = _describe(options, view)
        except Exception:
            # The library refuses an unknown type too, and tells the peer.
            with contextlib.suppress(Error), self._handle as group:
                function(group, None, 0, -1, peer, byref(Call(channel=options.get("channel", 0))))
            raise
        arguments = (view.address, view.length, view.dtype.number, peer)
        return self._run_converted(function, arguments, call, options, conversion)

    def send(self, array: object, peer: int, **options: Unpack[Options]) -> Request:
        return self._transfer(library.gradbus_send, array, peer, options)

    def recv(self, array: object, peer: int, **options: Unpack[Options]) -> Request:
        return self._transfer(library.gradbus_recv, array, peer, options)

    def _derive(
        self, function: Any, *arguments: int, timeout: float | None, flags: int = 0
    ) -> "Group | None":
        made, call = c_void_p(), Call(flags=flags, timeout_ms=milliseconds(timeout))
        self._call(function, *arguments, byref(made), byref(call))
        return Group(self._client, self._siblings, made.value) if made.value else None

    def split(
        self, color: int | None, key: int = 0, *, timeout: float | None = None
    ) -> "Group | None":
        """Ranks of one colour form a group, ordered by key. A colour of None gets None."""
        color = -1 if color is None else whole("the colour", color, -(1 << 31))
        key = whole("the key", key, -(1 << 31))
        return self._derive(library.gradbus_split, color, key, timeout=timeout)

    def shrink(self, *, timeout: float | None = None, minority: bool = False) -> "Group":
        """The survivors of a failure form a group, in their old order.

        They must be most of the ranks that are not known to be gone, or MinorityError is raised.
        With `minority`, fewer go on too, although another group may then do the same.
        """
        flags = CALL_MINORITY if minority else 0
        survivors = self._derive(library.gradbus_shrink, timeout=timeout, flags=flags)
        if not survivors:
            raise InvalidError("this rank is not among the survivors")
        return survivors

    def parent_rank(self, rank: int) -> int:
        return self._call(library.gradbus_parent_rank, _rank("rank", rank))

    def check(self) -> None:
        """Raises the group's failure, if it has failed."""
        self._call(library.gradbus_group_status)

    def abort(self, reason: str | None = None) -> None:
        """Fails the group on every rank. Other threads may be inside calls on it."""
        self._call(library.gradbus_abort, encode(reason))

    def close(self) -> None:
        """Leaves. If other threads are inside calls on it, it is aborted first."""
        self._handle.close(lambda group: library.gradbus_abort(group, b"it was closed"))

"""The methods that PyTorch calls, each of which becomes a job for a thread or a CUDA stream."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from gradbus import _native
from gradbus._library import address_of, check, library
from gradbus._lifetime import at_exit
from gradbus.arrays import RefusalError
from gradbus.errors import Error, InvalidError, UnsupportedError
from gradbus.torch import _cuda, _held_streams
from gradbus.torch._bootstrap import join
from gradbus.torch._buckets import LEAST_BYTES, Buckets
from gradbus.torch._collectives import Collectives, describe_uncapturable
from gradbus.torch._dynamo import never_compiled
from gradbus.torch._flight_recorder import GroupRecord, forms_of
from gradbus.torch._host_transfers import HostTransfers
from gradbus.torch._memory import Pools
from gradbus.torch._streams import Streams, StreamWork, Transfer, forbid_capture
from gradbus.torch._tensors import (
    NUMBERS,
    OPS_BY_HASH,
    PLAIN,
    flat,
    only,
    store,
    tensors_in,
    unseen_by_autograd,
)
from gradbus.torch._version import VERSION
from gradbus.torch._work import THREAD_NAME, CombinedWork, HostWork, Job, Work, WorkQueue

# At exit, how long operations that nobody has waited for get to end.
_EXIT_GRACE_S = 3
_SHORTEST_WAIT_S = 0.001
_LARGE_BYTES, _SLOW_BYTES_PER_S = 2 << 20, 1e9
_NO_TIME, _MILLISECOND = timedelta(0), timedelta(milliseconds=1)
_ALLREDUCE = address_of(library.gradbus_allreduce)
ENDED = HostWork([])
ENDED.end()
_live: list["Backend"] = []
os.register_at_fork(after_in_child=_live.clear)

AnyWork = TypeVar("AnyWork", bound=Work)


# Its `work` is a weak reference to the operation that the thread has started last.
started = threading.local()


def _end_all() -> None:
    deadline = time.monotonic() + _EXIT_GRACE_S
    failure = None
    for backend in reversed(_live.copy()):
        try:
            backend._end(max(deadline - time.monotonic(), _SHORTEST_WAIT_S))
        except Error as error:
            failure = failure or error
    if failure:
        raise failure


def _collective(operation: Callable[..., None], *option_names: str) -> Callable[..., Work]:
    """The backend's method of the same name as that method of Collectives.

    PyTorch passes the results, the inputs if they are apart, any sizes, and last the options.
    `operation` gets the same, but in place of the options their values of these names.
    """

    def method(self: "Backend", *operands: Any, opts: Any = None) -> Work:
        if opts is None:
            operands, opts = operands[:-1], operands[-1]
        results = tensors_in(operands[0])
        inputs = tensors_in(operands[1]) if len(operands) > 1 else []
        for name in option_names:
            operands += (getattr(opts, name),)
        return self._submit(operation, operands, opts, results, inputs)

    return method


_Base: Any = c10d.Backend if VERSION >= (2, 14) else object


@never_compiled
class Backend(_Base):
    # PyTorch recurses without end on any of these that a subclass leaves out.
    supports_abort_hooks = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False
    options: Any = None

    def __init__(
        self, store: Any, name: str, rank: int, members: list[int], timeout: timedelta
    ) -> None:
        """`members` has the group's ranks in the world."""
        size = len(members)
        super().__init__(*(() if _Base is object else (rank, size)))
        self._group, self._is_crowded = join(store, name, rank, size, timeout.total_seconds())
        self.options = c10d.Backend.Options("gradbus", timeout)
        self.streams = Streams(self._group)
        self._pools = Pools(self._group._client)
        self._buckets = Buckets(self._group._client)
        self.record = GroupRecord(name, members, timeout)
        self._queue = WorkQueue()
        self._host_transfers = HostTransfers(self._group, timeout.total_seconds())
        self._timeout_ms = 0
        self._forms: object = None
        # Between start_coalescing and end_coalescing.
        self._coalesced: list[Work] | None = None
        self._batch: list[tuple[Transfer, StreamWork]] = []
        _live.append(self)
        at_exit(_end_all)

    @property
    def supports_coalescing(self) -> bool:
        """With it, batch_isend_irecv gives one Work, as on NCCL, and without it one for each."""
        return _cuda.is_initialized()

    def _note(self, work: AnyWork) -> AnyWork:
        started.work = weakref.ref(work)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _start(
        self,
        name: str,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        start: Callable[[], Work],
        transfer: str | None = None,
    ) -> Work:
        """Shows the call to the profiler, and to the flight recorder, which has its own form for a
        `transfer`."""
        record = self.record
        record.collectives += not transfer
        record.transfers += bool(transfer)
        sequence = (record.collectives, record.transfers) if transfer else record.collectives
        forms = forms_of(inputs), forms_of(results)
        number = _native.add_call(record, transfer or name, sequence, *forms)
        with _RecordFunctionFast(f"gradbus:{name}", list(inputs)):
            work = start()
        _native.set_call_state(number, weakref.ref(work))
        return self._note(work)

    def _submit(
        self,
        operation: Callable[..., None],
        arguments: tuple[Any, ...],
        opts: Any,
        results: list[Tensor],
        inputs: list[Tensor],
        named_gpu: int | None = None,
    ) -> Work:
        timeout_ms = max(opts.timeout // _MILLISECOND, 0) or self._timeout_ms
        device = next(filter(None, map(_cuda.device_of, (*results, *inputs))), None)
        # No replay would repeat it. An all_reduce is let through, since its short way cannot afford
        # to ask.
        is_left_out_of_graph = (
            not device
            and operation is not Collectives.allreduce
            and _cuda.is_capturing(self.streams.device if named_gpu is None else named_gpu)
        )

        def job() -> None:
            collectives = Collectives(self._group, timeout_ms, device)
            try:
                if is_left_out_of_graph:
                    what = "a call on CPU tensors or objects" if results else "a barrier"
                    raise RefusalError(describe_uncapturable(what))
                with unseen_by_autograd():
                    operation(collectives, *arguments)
            except RefusalError as refusal:
                collectives.refuse(refusal.reason)
                raise
            except Error as error:
                self._buckets.move_out(results, error)
                _held_streams.release_for(error)
                raise
            except Exception as error:
                # The ranks may be out of step, as after running out of memory half-way.
                self._group.abort(str(error))
                _held_streams.release_all()
                raise

        def start() -> Work:
            if device:
                # This may be a thread of autograd's, with no frame of the program's.
                before = _native.lend_site(_native.site_here())
                try:
                    return self.streams.submit(job, device, results, inputs, opts.asyncOp)
                finally:
                    _native.lend_site(before)
            return self._run_on_host(job, results, opts.asyncOp and not is_left_out_of_graph)

        return self._start(operation.__name__, inputs or results, results, start)

    def _run_on_host(self, job: Job, results: list[Tensor], is_async: bool) -> HostWork:
        if not (is_async or self._queue.unfinished):
            job()
            return ENDED
        work = self._queue.submit(job, results)
        if not is_async:
            work.wait()
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        """The usual call would be over before the general way had begun, so it has a short one.
        If it blocks it gives None, as NCCL's does: a Work would cost a quarter of its time."""
        op, tensor = opts.reduceOp, tensors[0]
        torch_type = tensor.dtype
        dtype, kind = NUMBERS.get(torch_type), OPS_BY_HASH.get(hash(op))
        # The dispatcher passes on only dense tensors, and sparse ones, which are not contiguous.
        if (
            dtype is None
            or kind is None
            or len(tensors) > 1
            or type(tensor) not in PLAIN
            or _cuda.device_of(tensor)
            or not tensor.is_contiguous()
            or self._timeout_ms
            or opts.timeout > _NO_TIME
            or profiler._is_profiler_enabled
        ):
            return self._submit(Collectives.allreduce, (tensors, op), opts, tensors, [])
        record = self.record
        record.collectives += 1
        # The entry outlives the cache, so it shares its objects with the last one's where it can.
        if (forms := (tensor.shape, torch_type)) != self._forms:
            self._forms = forms
        number = _native.add_call(record, "allreduce", record.collectives, self._forms, self._forms)
        if not (opts.asyncOp or self._queue.unfinished):
            self._allreduce(tensor, dtype, kind)
            _native.set_call_state(number, True)
            return None
        if tensor.nbytes >= LEAST_BYTES:
            self._buckets.move_in(tensor)
        job = partial(self._allreduce, tensor, dtype, kind)
        work = self._note(self._run_on_host(job, tensors, opts.asyncOp))
        _native.set_call_state(number, weakref.ref(work))
        # With no CPU to spare nothing overlaps, and the ranks' threads would only take turns at
        # being descheduled while the others wait for them. So the caller stands aside for a while.
        if self._is_crowded and tensor.nbytes >= _LARGE_BYTES:
            work.wait_for(tensor.nbytes / _SLOW_BYTES_PER_S)
        return work

    def _allreduce(self, tensor: Tensor, dtype: int, kind: int) -> None:
        handle, data, count = self._group._handle, tensor.data_ptr(), tensor.numel()
        status = _native.allreduce(
            _ALLREDUCE, handle.users, handle.open_address, data, count, dtype, kind
        )
        if handle.is_closed:
            handle.free_if_unused()
            if status == InvalidError.status:
                raise InvalidError("the process group has been destroyed")
        if status:
            try:
                check(status)
            except Error as error:
                self._buckets.move_out([tensor], error)
                _held_streams.release_for(error)
                raise

    allreduce_sparse = allreduce
    allreduce_coalesced = _collective(Collectives.allreduce_coalesced, "reduceOp")
    reduce = _collective(Collectives.reduce, "reduceOp", "rootRank")
    broadcast = _collective(Collectives.broadcast, "rootRank")
    allgather = _collective(Collectives.allgather)
    allgather_coalesced = _collective(Collectives.allgather_coalesced)
    all_gather_single = _collective(Collectives.all_gather_single)
    all_gather_single_coalesced = _collective(Collectives.all_gather_single_coalesced)
    reduce_scatter = _collective(Collectives.reduce_scatter, "reduceOp")
    reduce_scatter_single = _collective(Collectives.reduce_scatter_single, "reduceOp")
    reduce_scatter_single_coalesced = _collective(
        Collectives.reduce_scatter_single_coalesced, "reduceOp"
    )
    gather = _collective(Collectives.gather, "rootRank")
    gather_single = _collective(Collectives.gather_single, "rootRank")
    scatter = _collective(Collectives.scatter, "rootRank")
    alltoall = _collective(Collectives.alltoall)
    all_to_all_single = _collective(Collectives.all_to_all_single)

    def barrier(self, opts: Any) -> Work:
        # As with NCCL, what this process's GPU was doing comes before it.
        awaits_gpu = _cuda.is_initialized() and (self.streams.device or not opts.asyncOp)
        named_gpu = opts.device_ids[0] if opts.device_ids else None
        gpu = self.streams.device if named_gpu is None else named_gpu
        if awaits_gpu and not _cuda.is_capturing(gpu):
            self.streams.await_all(gpu)
        return self._submit(Collectives.barrier, (), opts, [], [], named_gpu)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Every timeout here names all the ranks that are late."""
        # To the other calls, a timeout of 0 means the group's.
        if opts.timeout == _NO_TIME:
            opts.timeout = _MILLISECOND
        self.barrier(opts).wait()

    def _start_transfer(self, transfer: Transfer, tag: int) -> Work:
        """A stream cannot look at a message before it receives it. So on a GPU, transfers are
        matched in order, as NCCL's are, and those with a tag go through the host."""
        tensor, peer, is_send = transfer
        device = _cuda.device_of(tensor)
        if device and not tag:
            self._host_transfers.check_peer(peer)
            work = StreamWork(self.streams, device, [tensor])
            if self._coalesced is None:
                return work.enqueued(self.streams.transfer([transfer], self._timeout_ms))
            self._batch.append((transfer, work))
            return work
        if not is_send:
            return self._receive_on_host(tensor, peer, tag)
        forbid_capture(device, "a transfer")
        if device and tensor.layout is torch.strided:
            with unseen_by_autograd():
                tensor = flat(tensor).to("cpu", copy=True)
        return self._host_transfers.send(tensor, peer, tag)

    def _receive_on_host(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        forbid_capture(_cuda.device_of(tensor), "a transfer")
        if not _cuda.device_of(tensor):
            return self._host_transfers.receive(tensor, peer, tag)
        if not tag:
            raise UnsupportedError(
                "to receive a CUDA tensor from any rank, give it and its send a tag other than 0"
            )
        buffer = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")

        def upload() -> None:
            with unseen_by_autograd():
                store(tensor, buffer)

        return CombinedWork([self._host_transfers.receive(buffer, peer, tag)], [tensor], upload)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        start = partial(self._start_transfer, Transfer(only(tensors), peer, True), tag)
        return self._start("send", tensors, tensors, start, f"send {self.rank()}->{peer}")

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        start = partial(self._start_transfer, Transfer(only(tensors), peer, False), tag)
        return self._start("recv", tensors, tensors, start, f"recv {self.rank()}<-{peer}")

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        start = partial(self._receive_on_host, only(tensors), None, tag)
        return self._start("recv_anysource", tensors, tensors, start, f"recv {self.rank()}<-?")

    def start_coalescing(self) -> None:
        self._coalesced, self._batch = [], []

    def end_coalescing(self) -> Work:
        works, batch = self._coalesced or [], self._batch
        self._coalesced, self._batch = None, []
        if batch:
            stream = self.streams.transfer([transfer for transfer, _ in batch], self._timeout_ms)
            for _, work in batch:
                work.enqueued(stream)
        return self._note(CombinedWork(works, []))

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """Only C++ passes an index, and before 2.16 it could not go on to call allocate_tensor."""
        can_call = VERSION >= (2, 16) or not isinstance(device, int)
        return can_call and _cuda.gpu_of(device) is not None

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """For DDP's buckets and FSDP's buffers."""
        if not (gpu := _cuda.gpu_of(device)):
            raise UnsupportedError(f"gradbus allocates only CUDA tensors, and none on {device}")
        return self._pools.empty(size, dtype, gpu)

    @property
    def mem_allocator(self) -> _cuda.Allocator:
        """For a torch.cuda.MemPool of the program's own."""
        return self._pools.allocator()

    def register_mem_pool(self, pool: _cuda.Pool, symm: bool = False) -> None:
        """Programs for NCCL call these two. Daemon memory is known to the library as it is."""

    def deregister_mem_pool(self, pool: _cuda.Pool) -> None:
        pass

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend":
        """For a group that is shared with NCCL, which a device mesh splits along with it."""
        # None, which is the answer for such a rank, would crash PyTorch.
        if self.rank() not in ranks:
            raise UnsupportedError("gradbus splits only into groups that leave no rank out")
        store = c10d.PrefixStore("gradbus/", store)
        members = [self.record.global_ranks[rank] for rank in ranks]
        return Backend(store, opts.group_name, ranks.index(self.rank()), members, opts._timeout)

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.size

    def getBackendName(self) -> str:
        return "gradbus"

    name = getBackendName

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it between the ranks."""
        return self.record.collectives

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_ms = timeout // _MILLISECOND
        self._host_transfers.timeout = timeout.total_seconds()

    def _end(self, seconds: float | None) -> None:
        try:
            self._queue.stop(seconds)
            self._host_transfers.stop_sending(seconds)
            self.streams.finish(seconds)
        finally:
            # This ends whatever is still waiting, so that no thread outlives the interpreter.
            self._group.close()
            if self in _live:
                _live.remove(self)
            self._queue.stop(None)
            self._host_transfers.stop_sending(None)
            self._host_transfers.close()
            self._pools.close()

    def shutdown(self) -> None:
        self._end(None)

    def abort(self) -> None:
        if self in _live:
            self._group.abort("the process group was aborted")
        if self.streams.abandon():
            # Leaving waits for the GPU, where a group that is aborted next may be waiting still.
            threading.Thread(target=self._end, args=(0,), name=THREAD_NAME, daemon=True).start()
        else:
            self._end(0)

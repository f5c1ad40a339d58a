"""The methods that PyTorch calls, each of which becomes a job that runs now or in its turn."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from gradbus import _native
from gradbus._library import address_of, check, library
from gradbus._lifetime import at_exit
from gradbus.arrays import RefusalError
from gradbus.errors import Error, UnsupportedError
from gradbus.torch._collectives import Collectives
from gradbus.torch._meeting import meet
from gradbus.torch._post import Post
from gradbus.torch._tensors import OPS_BY_HASH, only, plain_type, require, unseen_by_autograd
from gradbus.torch._work import Job, Lane, Work, is_own_thread

# At exit, how long operations that nobody has waited for get to end.
_EXIT_GRACE_S = 3
_LARGE_BYTES, _SLOW_BYTES_PER_S = 2 << 20, 1e9
_NO_TIME, _MILLISECOND = timedelta(0), timedelta(milliseconds=1)
_ALLREDUCE = address_of(library.gradbus_allreduce)
_ENDED = Work([])
_ENDED.end()
_live: list["Backend"] = []
_latest_on_gpu: list["weakref.ref[Work]"] = []
os.register_at_fork(after_in_child=_live.clear)


def _end_all() -> None:
    deadline = time.monotonic() + _EXIT_GRACE_S
    for backend in reversed(_live.copy()):
        backend._end(max(deadline - time.monotonic(), 0))


def _in_turn(job: Job, work: Work) -> Job:
    """Streams share hardware queues, so all groups use the GPUs in the program's order."""
    before, _latest_on_gpu[:] = _latest_on_gpu.copy(), [weakref.ref(work)]

    def run() -> None:
        for reference in before:
            if earlier := reference():
                earlier.wait_for(-1)
        job()

    return run


def _pairs(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    require(
        len(outputs) == len(inputs), f"there are {len(inputs)} inputs and {len(outputs)} outputs"
    )
    return list(zip(outputs, inputs, strict=True))


def _all(lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


class Backend(c10d.Backend):
    # PyTorch recurses without end on any of these that a subclass leaves out.
    supports_abort_hooks = supports_coalescing = supports_reconfigure = False
    supports_shrinking = supports_splitting = supports_time_estimate = supports_window = False
    options = None

    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._group, self._is_crowded = meet(store, name, rank, size, timeout.total_seconds())
        self.options = c10d.Backend.Options("gradbus", timeout)
        self.gpu: torch.device | None = None  # the latest; it need not be the current one
        self._lane = Lane()
        self._post = Post(self._group, timeout.total_seconds())
        self._timeout_ms = self._collectives = 0
        self._collections: list[list[Work]] = []
        _live.append(self)
        at_exit(_end_all)

    def _note(self, work: Work) -> Work:
        for works in self._collections:
            works.append(work)
        return work

    def _submit(
        self,
        opts: Any,
        results: list[Tensor],
        inputs: Sequence[Tensor],
        operation: Callable[[Collectives], object],
    ) -> Work:
        self._collectives += 1
        timeout_ms = max(opts.timeout // _MILLISECOND, 0) or self._timeout_ms
        gpu = next((tensor.device for tensor in (*results, *inputs) if tensor.is_cuda), None)
        self.gpu = gpu or self.gpu

        def job() -> None:
            try:
                with unseen_by_autograd():
                    operation(Collectives(self._group, timeout_ms))
            except RefusalError as refusal:
                self._group._refuse(refusal.reason)
                raise
            except Error:
                raise
            except Exception as error:
                # The ranks may be out of step, as after running out of memory half-way.
                self._group.abort(str(error))
                raise

        return self._carry_out(opts, job, results, gpu)

    def _carry_out(
        self, opts: Any, job: Job, results: list[Tensor], gpu: torch.device | None
    ) -> Work:
        if not (opts.asyncOp or gpu or self._lane.unfinished):
            job()
            return _ENDED
        work = Work(results)
        # A future's callback has its turn already, and the latest work may be queued behind it.
        if gpu and not is_own_thread():
            job = _in_turn(job, work)
        self._note(self._lane.submit(job, work, gpu))
        if not opts.asyncOp:
            work.wait()
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        op = opts.reduceOp
        # The usual call would be over before the general way had begun.
        kind = OPS_BY_HASH.get(hash(op))
        dtype = plain_type(tensors[0]) if len(tensors) == 1 else None
        if kind is None or dtype is None or self._timeout_ms or opts.timeout > _NO_TIME:
            return self._submit(opts, tensors, (), lambda c: c.allreduce([only(tensors)], op))
        self._collectives += 1
        data, count = tensors[0].data_ptr(), tensors[0].numel()
        if not (opts.asyncOp or self._lane.unfinished):
            self._allreduce(data, count, dtype, kind)
            return _ENDED
        job = partial(self._allreduce, data, count, dtype, kind)
        work = self._carry_out(opts, job, tensors, None)
        # With no CPU to spare nothing overlaps, and the ranks' threads would only take turns at
        # being descheduled while the others wait for them. So the caller stands aside for a while.
        if self._is_crowded and tensors[0].nbytes >= _LARGE_BYTES:
            work.wait_for(tensors[0].nbytes / _SLOW_BYTES_PER_S)
        return work

    def _allreduce(self, data: int, count: int, dtype: int, kind: int) -> None:
        with self._group._handle as group:
            status = _native.allreduce(_ALLREDUCE, group, data, count, dtype, kind)
        if status:
            check(status)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Work:
        op = opts.reduceOp
        return self._submit(opts, tensors, (), lambda c: c.allreduce(tensors, op))

    allreduce_sparse = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        op, root = opts.reduceOp, opts.rootRank
        return self._submit(opts, tensors, (), lambda c: c.reduce(only(tensors), op, root))

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        root = opts.rootRank
        return self._submit(opts, tensors, (), lambda c: c.broadcast(only(tensors), root))

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        return self._submit(
            opts, _all(outputs), tensors, lambda c: c.allgather(only(outputs), only(tensors))
        )

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any
    ) -> Work:
        def operation(collectives: Collectives) -> None:
            lengths = {len(of_rank) for of_rank in outputs}
            require(lengths == {len(tensors)}, f"each rank's list must have {len(tensors)} tensors")
            for index, tensor in enumerate(tensors):
                collectives.allgather([of_rank[index] for of_rank in outputs], tensor)

        return self._submit(opts, _all(outputs), tensors, operation)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        def operation(collectives: Collectives) -> None:
            for output, tensor in _pairs(outputs, tensors):
                collectives.allgather_single(output, tensor)

        return self._submit(opts, outputs, tensors, operation)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        op = opts.reduceOp
        return self._submit(
            opts, outputs, (), lambda c: c.reduce_scatter(only(outputs), only(tensors), op)
        )

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any
    ) -> Work:
        op = opts.reduceOp

        def operation(collectives: Collectives) -> None:
            for output, tensor in _pairs(outputs, tensors):
                collectives.reduce_scatter_single(output, tensor, op)

        return self._submit(opts, outputs, tensors, operation)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        results, root = _all(outputs), opts.rootRank
        return self._submit(
            opts, results, tensors, lambda c: c.gather(results, only(tensors), root)
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        root = opts.rootRank
        return self._submit(
            opts, [output], [tensor], lambda c: c.gather_single(output, tensor, root)
        )

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        root = opts.rootRank
        return self._submit(
            opts, outputs, (), lambda c: c.scatter(only(outputs), _all(tensors), root)
        )

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Work:
        return self._submit(opts, outputs, tensors, lambda c: c.alltoall(outputs, tensors))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_sizes: list[int], sizes: list[int], opts: Any
    ) -> Work:
        output_sizes, sizes = list(map(int, output_sizes)), list(map(int, sizes))
        return self._submit(
            opts,
            [output],
            [tensor],
            lambda c: c.alltoall_single(output, tensor, output_sizes, sizes),
        )

    def barrier(self, opts: Any) -> Work:
        # As with NCCL, what this process's GPU was doing comes before it.
        if torch.cuda.is_initialized() and not opts.asyncOp:
            gpu = opts.device_ids[0] if opts.device_ids else self.gpu
            torch.cuda.current_stream(gpu).synchronize()
        return self._submit(opts, [], (), Collectives.barrier)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Every timeout here names all the ranks that are late."""
        self.barrier(opts).wait()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._note(self._post.send(only(tensors), peer, tag))

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._note(self._post.receive(only(tensors), peer, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._note(self._post.receive(only(tensors), None, tag))

    def start_coalescing(self) -> None:
        self._collections.append([])

    def end_coalescing(self) -> Work:
        return Work.of_all(self._collections.pop())

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Work]]:
        """The work that is started meanwhile, which loses methods on its way through C++."""
        self._collections.append([])
        try:
            yield self._collections[-1]
        finally:
            self._collections.pop()

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend":
        """For a group that is shared with NCCL, which a device mesh splits along with it."""
        # None, which is the answer for such a rank, would crash PyTorch.
        if self.rank() not in ranks:
            raise UnsupportedError("gradbus splits only into groups that leave no rank out")
        store = c10d.PrefixStore("gradbus/", store)
        return Backend(store, opts.group_name, ranks.index(self.rank()), len(ranks), opts._timeout)

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it between the ranks."""
        return self._collectives

    def getBackendName(self) -> str:
        return "gradbus"

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_ms = timeout // _MILLISECOND
        self._post.timeout = timeout.total_seconds()

    def _end(self, seconds: float | None) -> None:
        try:
            self._lane.stop(seconds)
            self._post.stop_sending(seconds)
        finally:
            # This ends whatever is still waiting, so that no thread outlives the interpreter.
            self._group.close()
            if self in _live:
                _live.remove(self)
        self._lane.stop(None)
        self._post.stop_sending(None)
        self._post.close()

    def shutdown(self) -> None:
        self._end(None)

    def abort(self) -> None:
        if self in _live:
            self._group.abort("the process group was aborted")
        self._end(0)

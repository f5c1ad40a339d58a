"""PyTorch's collectives as calls of the library, which block or go on the current CUDA stream.

The public methods have the backend's names, and take its tensors and lists. Each checks its
arguments before its first call, so that a refusal takes that call's place.
"""

import functools
import zlib
from collections.abc import Sequence
from ctypes import addressof
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from gradbus._library import CALL_STREAM, REFUSE_OP, REFUSE_SPARSE, Call, check, library
from gradbus.arrays import RefusalError
from gradbus.errors import MismatchError
from gradbus.group import Group
from gradbus.torch import _cuda
from gradbus.torch._tensors import (
    BITWISE,
    NUMBERS,
    check_usable,
    flat,
    for_copying,
    for_reducing,
    from_reduced,
    only,
    require,
    store,
    store_sparse,
    tensors_in,
)

# A thread of the backend's calls on the first, and the program's own threads on the others. The
# last has the sizes that a collective on a GPU needs, so that they do not wait for the GPU.
HOST_CHANNEL, GPU_CHANNEL, _GPU_SIZES_CHANNEL = range(3)


def describe_uncapturable(what: str) -> str:
    return f"a CUDA graph is being captured, and cannot hold {what}; make it outside the capture"


def _pad(tensors: Sequence[Tensor], width: int) -> Tensor:
    rows = tensors[0].new_empty(len(tensors), width)
    for row, tensor in zip(rows, tensors, strict=True):
        row[: tensor.numel()].view(tensor.shape).copy_(tensor)
        if tensor.numel() < width:
            row[tensor.numel() :].view(torch.uint8).zero_()
    return rows.view(-1)


def _unpad(tensors: Sequence[Tensor], rows: Tensor) -> None:
    for row, tensor in zip(
        rows.view(len(tensors), len(rows) // len(tensors)), tensors, strict=True
    ):
        store(tensor, row[: tensor.numel()])


def _pairs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    text = f"there are {len(inputs)} inputs and {len(outputs)} outputs"
    require(len(outputs) == len(inputs), text)
    return list(zip(outputs, inputs, strict=True))


def _is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes)


class Collectives:
    """One operation's view of a group."""

    def __init__(self, group: Group, timeout_ms: int, gpu: torch.device | None) -> None:
        self._group, self._timeout_ms, self._gpu = group, timeout_ms, gpu
        self._rank, self._size = group.rank, group.size
        self._exchanges_sizes_next = False

    def refuse(self, reason: int) -> None:
        """On the channel where the other ranks wait."""
        channel = _GPU_SIZES_CHANNEL if self._exchanges_sizes_next else GPU_CHANNEL
        self._group._refuse(reason, channel if self._gpu else HOST_CHANNEL)

    def _forbid_capture(self, what: str) -> None:
        if self._gpu and _cuda.is_capturing(self._gpu):
            raise RefusalError(describe_uncapturable(what))

    def _for_reducing(self, values: Tensor, op: Any) -> tuple[Tensor, int, Tensor | None]:
        if op.op == ReduceOp.PREMUL_SUM:
            factor = op.__getstate__()[1]
            if isinstance(factor, Tensor) and _cuda.device_of(factor):
                self._forbid_capture("a sum whose factor is on the GPU, since the host reads that")
        return for_reducing(values, op)

    def _call(
        self,
        function: Any,
        send: Tensor,
        recv: Tensor,
        count: int,
        *extra: int,
        weight: Tensor | None = None,
    ) -> None:
        arguments = (send.data_ptr(), recv.data_ptr(), count, NUMBERS[send.dtype], *extra)
        call = Call(
            timeout_ms=self._timeout_ms, weight=None if weight is None else weight.data_ptr()
        )
        if self._gpu:
            call.flags, call.channel = CALL_STREAM, GPU_CHANNEL
            call.stream = _cuda.current_stream(self._gpu).cuda_stream
        with self._group._handle as group:
            check(function(group, *arguments, addressof(call)))

    def _move(self, function: Any, send: Tensor, recv: Tensor, cells: int, *root: int) -> None:
        """`cells` is how many times the count `send` holds."""
        send, recv = for_copying(send), for_copying(recv)
        self._call(function, self._apart(send, recv), recv, len(send) // cells, *root)

    def _apart(self, send: Tensor, recv: Tensor) -> Tensor:
        """PyTorch lets the two overlap in any way, and the library only in place."""
        small, large = sorted((send, recv), key=len)
        offset = self._rank * small.nbytes * (len(small) < len(large))
        is_in_place = small.data_ptr() == large.data_ptr() + offset
        return send.clone() if _overlap(send, recv) and not is_in_place else send

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self._size:
            raise RefusalError(f"root {root} is out of range for a group of {self._size}")

    def _check_list(self, tensors: Sequence[Tensor], *others: Tensor) -> None:
        require(
            len(tensors) == self._size, f"a list has {len(tensors)} tensors, for {self._size} ranks"
        )
        check_usable([*tensors, *others])

    def _gather_sizes(self, sizes: list[int]) -> Tensor:
        self._exchanges_sizes_next = False
        own = torch.tensor(sizes, dtype=torch.int64, device="cpu")
        table = own.new_empty(self._size * len(sizes))
        channel = _GPU_SIZES_CHANNEL if self._gpu else HOST_CHANNEL
        call = Call(channel=channel, timeout_ms=self._timeout_ms)
        data = (own.data_ptr(), table.data_ptr(), len(own), NUMBERS[own.dtype])
        self._group._call(library.gradbus_allgather, *data, addressof(call))
        return table.view(self._size, -1)

    def _width(self, tensors: Sequence[Tensor], own: Tensor) -> int:
        """Of a row that takes any of them. Padding would hide it if the ranks' lists differed."""
        sizes: list[int] = [tensor.numel() for tensor in tensors]
        self._exchanges_sizes_next = len(set(sizes)) > 1
        self._check_list(tensors, own)
        text = f"this rank's tensor has {own.numel()} elements, and the list has sizes {sizes}"
        require(own.numel() == sizes[self._rank], text)
        if self._exchanges_sizes_next:
            for rank, theirs in enumerate(self._gather_sizes(sizes).tolist()):
                if theirs != sizes:
                    raise MismatchError(
                        f"rank {rank} has a list of sizes {theirs}, this rank {sizes}"
                    )
        return max(sizes)

    def _fold_bits(self, values: Tensor, op: Any) -> Tensor:
        if _is_inexact(values):
            raise RefusalError(f"{op.op.name} is unsupported for {values.dtype}", REFUSE_OP)
        rows = values.new_empty(self._size * len(values))
        self._move(library.gradbus_allgather, values, rows, 1)
        return functools.reduce(BITWISE[op.op], rows.view(self._size, len(values)))

    def _reduce(self, values: Tensor, op: Any, root: int | None) -> Tensor:
        if op.op in BITWISE:
            return self._fold_bits(values, op)
        numbers, kind, weight = self._for_reducing(values, op)
        function = library.gradbus_allreduce if root is None else library.gradbus_reduce
        extra = (kind,) if root is None else (kind, root)
        self._call(function, numbers, numbers, len(numbers), *extra, weight=weight)
        return from_reduced(numbers, values.dtype)

    def _join_all(self, values: Tensor, lengths: list[int]) -> Tensor:
        """Each rank has that many slices along the first dimension. Gives them in rank order."""
        shape = values.shape[1:]
        rows = values.new_empty(self._size, max(lengths), *shape)
        own = _pad([values], max(lengths) * shape.numel())
        self._move(library.gradbus_allgather, own, rows.view(-1), 1)
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> None:
        """Every rank adds up all ranks' entries in the same order, and so gets the same bits."""
        self._exchanges_sizes_next = True
        if op.op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise RefusalError(f"{op.op.name} is unsupported for a sparse tensor", REFUSE_SPARSE)
        self._forbid_capture("a sparse sum, whose size the host reads")
        own = tensor.coalesce()
        form = f"{list(own.shape)} of {own.dtype}, with {own.sparse_dim()} sparse dimensions"
        lengths, forms = self._gather_sizes([own._nnz(), zlib.crc32(form.encode())]).T.tolist()
        for rank in range(self._size):
            if forms[rank] != forms[self._rank]:
                raise MismatchError(f"this rank's sparse tensor is {form}; rank {rank}'s differs")
        indices = self._join_all(own.indices().T, lengths).T
        values = self._join_all(own.values(), lengths)

        def add_up(terms: Tensor) -> Tensor:
            # torch.sparse_coo_tensor warns about its checks in some versions, whatever it is told.
            return torch.ops.aten._sparse_coo_tensor_unsafe(
                indices, terms, own.shape, dtype=terms.dtype, layout=own.layout, device=own.device
            ).coalesce()

        total = add_up(values)
        if op.op == ReduceOp.AVG and _is_inexact(own):
            total.values().div_(self._size)
        elif op.op == ReduceOp.AVG:
            # The sum may have wrapped, so quotients and remainders are added up apart.
            rest = add_up(values.long() % self._size).values()
            floor = add_up(values.long() // self._size).values() + rest // self._size
            total.values().copy_(floor + ((floor < 0) & (rest % self._size != 0)))
        store_sparse(tensor, total)

    def allreduce(self, tensors: list[Tensor], op: Any) -> None:
        self.allreduce_coalesced([only(tensors)], op)

    def allreduce_coalesced(self, tensors: list[Tensor], op: Any) -> None:
        require(len(tensors) > 0, "there is no tensor")
        if len(tensors) == 1 and tensors[0].is_sparse:
            self._allreduce_sparse(tensors[0], op)
            return
        check_usable(tensors)
        values = flat(tensors[0]) if len(tensors) == 1 else torch.cat([flat(t) for t in tensors])
        pieces = self._reduce(values, op, None).split([tensor.numel() for tensor in tensors])
        for tensor, piece in zip(tensors, pieces, strict=True):
            store(tensor, piece)

    def reduce(self, tensors: list[Tensor], op: Any, root: int) -> None:
        check_usable([tensor := only(tensors)])
        self._check_root(root)
        values = self._reduce(flat(tensor), op, root)
        if root == self._rank:
            store(tensor, values)

    def broadcast(self, tensors: list[Tensor], root: int) -> None:
        check_usable([tensor := only(tensors)])
        self._check_root(root)
        values = flat(tensor, is_read=root == self._rank)
        self._move(library.gradbus_broadcast, values, values, 1, root)
        if root != self._rank:
            store(tensor, values)

    def _check_whole(self, whole: Tensor, part: Tensor) -> None:
        check_usable([whole, part])
        text = f"{whole.numel()} elements are not {self._size} ranks' {part.numel()}"
        require(whole.numel() == self._size * part.numel(), text)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> None:
        self._check_whole(output, tensor)
        values = flat(output, is_read=False)
        self._move(library.gradbus_allgather, flat(tensor), values, 1)
        store(output, values)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor]) -> None:
        for output, tensor in _pairs(outputs, tensors):
            self.all_gather_single(output, tensor)

    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor]) -> None:
        outputs, tensor = only(lists), only(tensors)
        width = self._width(outputs, tensor)
        rows = tensor.new_empty(self._size * width)
        own = flat(tensor) if tensor.numel() == width else _pad([tensor], width)
        self._move(library.gradbus_allgather, own, rows, 1)
        _unpad(outputs, rows)

    def allgather_coalesced(self, lists: list[list[Tensor]], tensors: list[Tensor]) -> None:
        lengths = {len(of_rank) for of_rank in lists}
        require(lengths == {len(tensors)}, f"each rank's list must have {len(tensors)} tensors")
        for index, tensor in enumerate(tensors):
            self.allgather([[of_rank[index] for of_rank in lists]], [tensor])

    def _reduce_scatter(self, values: Tensor, output: Tensor, op: Any) -> Tensor:
        """The result is in `output`, if that has its size and the library has the type."""
        if op.op in BITWISE:
            return self._fold_bits(values, op).view(self._size, len(values) // self._size)[
                self._rank
            ]
        numbers, kind, weight = self._for_reducing(values, op)
        count = len(numbers) // self._size
        fits = (numbers.dtype, count) == (output.dtype, output.numel())
        result = flat(output, is_read=False) if fits else numbers.new_empty(count)
        send = self._apart(numbers, result)
        self._call(library.gradbus_reduce_scatter, send, result, count, kind, weight=weight)
        return from_reduced(result, values.dtype)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Any) -> None:
        self._check_whole(tensor, output)
        store(output, self._reduce_scatter(flat(tensor), output, op))

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], op: Any
    ) -> None:
        for output, tensor in _pairs(outputs, tensors):
            self.reduce_scatter_single(output, tensor, op)

    def reduce_scatter(self, outputs: list[Tensor], lists: list[list[Tensor]], op: Any) -> None:
        output, tensors = only(outputs), only(lists)
        rows = _pad(tensors, self._width(tensors, output))
        store(output, self._reduce_scatter(rows, output, op)[: output.numel()])

    def _check_roots_list(self, tensors: Sequence[Tensor], own: Tensor, root: int) -> None:
        self._check_root(root)
        check_usable([own])
        if root == self._rank:
            self._check_list(tensors, own)
            sizes = {tensor.numel() for tensor in tensors}
            require(sizes == {own.numel()}, f"the list's sizes are {sizes}, and not {own.numel()}")

    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], root: int) -> None:
        outputs, tensor = tensors_in(lists), only(tensors)
        self._check_roots_list(outputs, tensor, root)
        rows = tensor.new_empty(self._size * tensor.numel() * (root == self._rank))
        self._move(library.gradbus_gather, flat(tensor), rows, 1, root)
        if root == self._rank:
            _unpad(outputs, rows)

    def gather_single(self, output: Tensor, tensor: Tensor, root: int) -> None:
        self._check_root(root)
        if root != self._rank:
            self.gather([], [tensor], root)
            return
        self._check_whole(output, tensor)
        values = flat(output, is_read=False)
        self._move(library.gradbus_gather, flat(tensor), values, 1, root)
        store(output, values)

    def scatter(self, outputs: list[Tensor], lists: list[list[Tensor]], root: int) -> None:
        output, tensors = only(outputs), tensors_in(lists)
        self._check_roots_list(tensors, output, root)
        values = flat(output, is_read=False)
        is_root = root == self._rank
        send, cells = (_pad(tensors, len(values)), self._size) if is_root else (values, 1)
        self._move(library.gradbus_scatter, send, values, cells, root)
        store(output, values)

    def alltoall(self, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        self._exchanges_sizes_next = True
        self._check_list(outputs)
        self._check_list(tensors, outputs[0])
        table = self._gather_sizes([tensor.numel() for tensor in (*tensors, *outputs)])
        sent, expected = table[:, : self._size], table[:, self._size :].T
        for sender, receiver in (sent != expected).nonzero().tolist():
            raise MismatchError(
                f"all_to_all: rank {sender} sends {sent[sender, receiver]} elements to rank "
                f"{receiver}, which expects {expected[sender, receiver]}"
            )
        rows = _pad(tensors, int(sent.max()))
        self._move(library.gradbus_alltoall, rows, rows, self._size)
        _unpad(outputs, rows)

    def _split(
        self, values: Tensor, shape: Sequence[int], sizes: Sequence[int]
    ) -> Sequence[Tensor]:
        rows = shape[0] if shape else 1
        sizes = sizes or [rows // self._size] * self._size
        text = f"the splits {list(sizes)} do not share {rows} rows among {self._size} ranks"
        require(len(sizes) == self._size and sum(sizes) == rows and min(sizes) >= 0, text)
        return list(values.split([size * (len(values) // max(rows, 1)) for size in sizes]))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_sizes: Sequence[int], sizes: Sequence[int]
    ) -> None:
        self._exchanges_sizes_next = bool(output_sizes or sizes)
        check_usable([output, tensor])
        values, own = flat(output, is_read=False), flat(tensor)
        pieces = (
            self._split(values, output.shape, output_sizes),
            self._split(own, tensor.shape, sizes),
        )
        if output_sizes or sizes:
            self.alltoall(*pieces)
        else:
            require(
                len(values) == len(own), f"{len(own)} elements go in, and {len(values)} come out"
            )
            self._move(library.gradbus_alltoall, own, values, self._size)
        store(output, values)

    def barrier(self) -> None:
        call = Call(timeout_ms=self._timeout_ms)
        self._group._call(library.gradbus_barrier, addressof(call))

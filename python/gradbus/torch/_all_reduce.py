"""all_reduce_, which avoids PyTorch's dispatcher, and its operator for graphs."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._higher_order_ops import effects
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp, distributed_c10d

from gradbus.errors import InvalidError
from gradbus.group import Op
from gradbus.torch import _cuda
from gradbus.torch._backend import Backend
from gradbus.torch._dynamo import never_compiled
from gradbus.torch._tensors import NUMBERS, OPS, PLAIN

_REDUCE_OPS = {
    "sum": ReduceOp.SUM,
    "prod": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "avg": ReduceOp.AVG,
}
_KINDS = {name: OPS[op] for name, op in _REDUCE_OPS.items()}
_STRIDED, _count_modes = torch.strided, torch._C._len_torch_dispatch_stack
# By the id of a live process group; None if gradbus does not serve its CPU tensors.
_backends: dict[int, Backend | None] = {}


def _find_backend(group: Any) -> Backend | None:
    """There may be no group yet, or this rank may not be in it."""
    if not isinstance(group, dist.ProcessGroup):
        return None
    cpu = torch.device("cpu")
    found = group._get_backend(cpu) if cpu in group._device_types else None
    backend = _backends[id(group)] = found if isinstance(found, Backend) else None
    weakref.finalize(group, _backends.pop, id(group))
    return backend


@never_compiled
def _reduce_now(tensor: Tensor, op: str, group: Any) -> None:
    if group is None:
        group = distributed_c10d._world.default_pg
    try:
        backend = _backends[id(group)]
    except KeyError:
        backend = _find_backend(group)
    dtype = NUMBERS.get(tensor.dtype)
    if (
        backend is None
        or dtype is None
        or type(tensor) not in PLAIN
        or not tensor.is_cpu
        or _cuda.device_of(tensor)
        or tensor.layout is not _STRIDED
        or not tensor.is_contiguous()
        or tensor.is_neg()
        or backend._queue.unfinished
        or backend._timeout_ms
        or profiler._is_profiler_enabled
    ):
        dist.all_reduce(tensor, _REDUCE_OPS[op], group)
    else:
        backend.record.collectives += 1
        backend._allreduce(tensor, dtype, _KINDS[op])


@never_compiled
def _run_operator(tensor: Tensor, op: str, group_name: str) -> Tensor:
    group = distributed_c10d._resolve_process_group(group_name) if group_name else None
    result = tensor.clone(memory_format=torch.contiguous_format)
    _reduce_now(result, op, group)
    return result


# The effect keeps the calls in a graph, and in order, even on a rank that does not use a result.
# Only an operator that changes no argument can have one.
_library = torch.library.Library("gradbus", "DEF")
_library.define("all_reduce(Tensor tensor, str op, str group_name) -> Tensor")
_library.impl("all_reduce", _run_operator, "CompositeExplicitAutograd")
_library.impl("all_reduce", lambda tensor, *_: tensor.new_empty(tensor.shape), "Meta")
effects._register_effectful_op(torch.ops.gradbus.all_reduce.default, effects._EffectType.ORDERED)


def all_reduce_(tensor: Tensor, op: Op = "sum", group: Any = None) -> Tensor:
    """As a blocking torch.distributed.all_reduce, in less time for a small CPU tensor."""
    if op not in _KINDS:
        raise InvalidError(f"the operator {op!r} is not one of {', '.join(_KINDS)}")
    if is_dynamo_compiling() or _count_modes():
        values, name = tensor.detach(), "" if group is None else group.group_name
        result = torch.ops.gradbus.all_reduce.default(values, op, name)
        # There is nothing to wait for, but an older compiler keeps only this, whatever the effect.
        values.copy_(torch.ops._c10d_functional.wait_tensor(result))
    else:
        _reduce_now(tensor, op, group)
    return tensor

"""A process group that leads straight to the backend, and the making of both."""

import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from gradbus.torch._backend import Backend


def _own_lists(argument: Any) -> Any:
    """The caller may refill its lists while the operation waits for its turn."""
    return (
        [_own_lists(item) for item in argument] if isinstance(argument, list | tuple) else argument
    )


class ProcessGroup(dist.ProcessGroup):
    """Going round the dispatcher saves most of a small call's time, and keeps Work's methods."""

    def __init__(self, store: Any, backend: Backend) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        kind = dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(kind)
        for device in dist.Backend.backend_capability["gradbus"]:
            self._register_backend(torch.device(device), kind, backend)

    def getBackendName(self) -> str:
        return "gradbus"


def _add_shortcut(name: str, last: type) -> None:
    """PyTorch turns the other forms of these methods into the one that the backend has."""
    direct = getattr(Backend, name)
    count = direct.__code__.co_argcount - 1

    def method(self: ProcessGroup, *arguments: Any, **named: Any) -> Any:
        if named and named.keys() == {"opts"}:
            arguments = (*arguments, named.pop("opts"))
        if len(arguments) != count or type(arguments[-1]) is not last or named:
            with self._backend.collecting() as works:
                wrapped = getattr(dist.ProcessGroup, name)(self, *arguments, **named)
            return works[0] if len(works) == 1 else wrapped
        if name != "allreduce":
            arguments = _own_lists(arguments)
        if not profiler._is_profiler_enabled:
            return direct(self._backend, *arguments)
        with profiler.record_function(f"gradbus:{name}"):
            return direct(self._backend, *arguments)

    setattr(ProcessGroup, name, method)


for _last, _names in (
    (c10d.AllreduceOptions, "allreduce"),
    (c10d.AllreduceCoalescedOptions, "allreduce_coalesced"),
    (c10d.ReduceOptions, "reduce"),
    (c10d.BroadcastOptions, "broadcast"),
    (
        c10d.AllgatherOptions,
        "allgather allgather_coalesced all_gather_single all_gather_single_coalesced",
    ),
    (
        c10d.ReduceScatterOptions,
        "reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced",
    ),
    (c10d.GatherOptions, "gather gather_single"),
    (c10d.ScatterOptions, "scatter"),
    (c10d.AllToAllOptions, "alltoall all_to_all_single"),
    (c10d.BarrierOptions, "barrier"),
    (int, "send recv recv_anysource"),
):
    for _name in _names.split():
        _add_shortcut(_name, _last)


def _shares_its_group(caller: FrameType) -> bool:
    """As with "cpu:gradbus,cuda:nccl". PyTorch does not tell a backend, but its caller knows."""
    config = caller.f_locals.get("backend_config")
    return len(set(getattr(config, "device_backend_map", {}).values())) > 1


def create(
    options: Any, _backend_options: object, caller: FrameType | None = None
) -> Backend | ProcessGroup:
    rank, size = options.group_rank, options.group_size
    backend = Backend(options.store, options.group_id, rank, size, options.timeout)
    backend.gpu = options.process_group.bound_device_id
    if _shares_its_group(caller or sys._getframe(1)):
        return backend
    # Not bound to its device_id, which PyTorch takes as a promise that split_group works.
    return ProcessGroup(options.process_group.get_group_store(), backend)

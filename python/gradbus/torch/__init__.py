"""Importing this registers the "gradbus" backend of torch.distributed."""

import importlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from gradbus.torch._version import VERSION  # First, since it refuses a PyTorch that is too old.

# isort: split
from gradbus.torch import _flight_recorder
from gradbus.torch._all_reduce import all_reduce_ as all_reduce_
from gradbus.torch._backend import Backend

if TYPE_CHECKING:
    from gradbus.torch.elastic import Elastic as Elastic
else:

    def __getattr__(name: str) -> Any:
        """Elastic loads PyTorch's compiler, which the backend does without."""
        if name != "Elastic":
            raise AttributeError(f"module 'gradbus.torch' has no attribute {name!r}")
        return importlib.import_module("gradbus.torch.elastic").Elastic


def _create(options: Any, _backend_options: object) -> Any:
    """The modules that change PyTorch's own classes are imported only once a group needs them."""
    members = options.global_ranks_in_group or list(range(options.group_size))
    backend = Backend(options.store, options.group_id, options.group_rank, members, options.timeout)
    if VERSION < (2, 16):
        importlib.import_module("gradbus.torch._group_methods")
    if VERSION >= (2, 14):
        backend.streams.device = options.process_group.bound_device_id
        return backend
    importlib.import_module("gradbus.torch._kernels")
    from gradbus.torch._placeholder import new_placeholder

    return new_placeholder(backend)


def register() -> None:
    """PyTorch also finds this by itself, as an entry point of the installed package."""
    devices = ["cpu", "cuda"] if torch.cuda._is_compiled() else ["cpu"]
    dist.Backend.register_backend("gradbus", _create, extended_api=True, devices=devices)


_flight_recorder.install()
register()

"""CUDA tensors in daemon memory, which collectives use with no staging.

They come from a pool of PyTorch's caching allocator, whose segments are daemon buffers. So they are
reused, recorded on streams and freed like any other tensor, and outlive their group.
"""

import functools
import math
import threading
import warnings

import torch
from torch import Tensor

from gradbus import _native
from gradbus._library import address_of, library
from gradbus._lifetime import Owner
from gradbus.torch import _cuda

_FUNCTIONS = address_of(library.gradbus_alloc), address_of(library.gradbus_free)
# Only one thread may use a pool, and an older PyTorch cannot end one while another is in use.
_lock = threading.RLock()
# PyTorch keeps freed segments for as long as it likes, and then needs their clients.
_clients: set[Owner] = set()


@functools.cache
def _allocator_of(allocate: int, free: int) -> _cuda.Allocator:
    """An older PyTorch's pools do not keep their allocator alive."""
    return _cuda.new_allocator(allocate, free)


class Pools:
    """One group's, with one for each GPU."""

    def __init__(self, client: Owner) -> None:
        self._client = client
        self._pools: dict[torch.device, _cuda.Pool] = {}
        # FSDP asks in every step, and a failure is slow.
        self._refused_bytes = math.inf

    def allocator(self) -> _cuda.Allocator:
        """There is one in a process. It takes from the job of the group that has asked last."""
        with _lock:
            _clients.add(self._client)
            return _allocator_of(*_native.choose_allocator(*_FUNCTIONS, self._client.address))

    def _from_pool(self, size: int, dtype: torch.dtype, gpu: torch.device) -> Tensor:
        allocator = self.allocator()
        if gpu not in self._pools:
            self._pools[gpu] = _cuda.new_pool(allocator, gpu)
        return _cuda.empty(size, dtype, gpu, self._pools[gpu])

    def _note_refusal(self, error: RuntimeError, size_bytes: int) -> None:
        """PyTorch takes any failure of the library's for a full GPU. Its own errors, as with
        expandable segments, hold for every size."""
        is_librarys = isinstance(error, torch.OutOfMemoryError)
        self._refused_bytes = size_bytes if is_librarys else 0
        why = library.gradbus_last_error().decode(errors="replace") if is_librarys else ""
        text = f"gradbus stages a tensor of {size_bytes} bytes, and others like it: {why or error}"
        warnings.warn(text, RuntimeWarning, stacklevel=4)

    def empty(self, size: int, dtype: torch.dtype, gpu: torch.device) -> Tensor:
        """In ordinary memory if there is no other. What a graph allocates must come from its own
        pool, which keeps the memory for the replays after the tensor has been freed."""
        size_bytes = size * dtype.itemsize
        with _lock:
            if 0 < size_bytes < self._refused_bytes and not _cuda.is_capturing(gpu):
                try:
                    return self._from_pool(size, dtype, gpu)
                except RuntimeError as error:
                    self._note_refusal(error, size_bytes)
        return _cuda.empty(size, dtype, gpu, None)

    def close(self) -> None:
        """Gives back what is free. The rest follows when PyTorch next empties its cache."""
        with _lock:
            self._refused_bytes = 0
            self._pools.clear()

"""Moves DDP's buckets on the CPU into daemon memory, where they are reduced with no staging.

DDP allocates them itself, so a bucket's storage has its memory swapped when DDP first reduces it.
Every view follows. That needs PyTorch 2.12, and otherwise buckets are staged.

Daemon memory is shared, and a forked child must see a copy, as it does of any other tensor. So each
fork is preceded by one, which the child maps in the bucket's place.
"""

import math
import mmap
import os
import sys
import threading
import weakref
from ctypes import CDLL, c_int, c_long, c_size_t, c_void_p, memmove
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from gradbus._lifetime import Owner
from gradbus.client import zeros_of
from gradbus.errors import Error, InvalidError, MismatchError
from gradbus.torch._tensors import PLAIN

# A smaller one is staged in the time that asking would take.
LEAST_BYTES = 64 << 10 if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else math.inf
_PACKAGE = str(Path(__file__).parent)
_MAP_FAILED, _MREMAP_TO_FIXED_PLACE = c_void_p(-1).value, 3

_libc = CDLL(None)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_long
_libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
_libc.mmap.restype = _libc.mremap.restype = c_void_p
_libc.munmap.argtypes = c_void_p, c_size_t
_libc.mprotect.argtypes = c_void_p, c_size_t, c_int
_libc.memcmp.argtypes = c_void_p, c_void_p, c_size_t


class _Pages(Owner):
    """A private copy of a bucket."""

    def __init__(self, address: int, size: int) -> None:
        super().__init__(address, lambda own: _libc.munmap(own, size))


class _Bucket:
    """It lasts as long as the daemon memory does."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        # Kept until the next reduction, so that all the workers of a DataLoader share one.
        self.copy: _Pages | None = None

    def copy_for_child(self) -> None:
        if self.copy and not _libc.memcmp(self.copy.address, self.address, self.size):
            return
        self.copy = None
        flags, protection = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, self.size, protection, flags, -1, 0)
        if address != _MAP_FAILED:
            self.copy = _Pages(address, self.size)
            memmove(address, self.address, self.size)

    def use_copy(self) -> None:
        """In the child. With no memory for a copy, it at least cannot change the parent's."""
        size, flags = self.size, _MREMAP_TO_FIXED_PLACE
        if (
            self.copy
            and _libc.mremap(self.copy.address, size, size, flags, self.address) == self.address
        ):
            self.copy._free.detach()
        else:
            _libc.mprotect(self.address, size, mmap.PROT_READ)


_buckets: weakref.WeakValueDictionary[int, _Bucket] = weakref.WeakValueDictionary()
# Held from before a fork until after it.
_lock = threading.RLock()
_forked: list[_Bucket] = []


def _before_fork() -> None:
    _lock.acquire()
    _forked[:] = _buckets.values()
    for bucket in _forked:
        bucket.copy_for_child()


def _after_fork() -> None:
    _forked.clear()
    _lock.release()


def _after_fork_in_child() -> None:
    for bucket in _forked:
        bucket.use_copy()
    _buckets.clear()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)


def _is_from_ddp(tensor: Tensor) -> bool:
    """DDP's reducer is a C++ hook on a parameter's node. What a Python hook reduces is the
    program's own, and what a C++ hook converts to another type lasts for one step."""
    parameter = getattr(torch._C._current_autograd_node(), "variable", None)
    if parameter is None or parameter.dtype != tensor.dtype:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_engine_run_backward"


def _swap(storage: torch.UntypedStorage, memory: torch.UntypedStorage) -> None:
    memmove(memory.data_ptr(), storage.data_ptr(), storage.nbytes())
    storage._swap_data_ptr_(memory)


class Buckets:
    """One group's."""

    def __init__(self, client: Owner) -> None:
        self._client = client
        self._refused_bytes = math.inf

    def move_in(self, tensor: Tensor) -> None:
        """For a contiguous tensor that is about to be reduced, which may be a bucket."""
        if bucket := _buckets.get(tensor.data_ptr()):
            with _lock:
                bucket.copy = None
            return
        size = tensor.nbytes
        if size >= self._refused_bytes or not _is_from_ddp(tensor):
            return
        # What NumPy or another process has a view of must stay where it is.
        storage = tensor.untyped_storage()
        if storage.nbytes() != size or not storage.resizable() or storage.is_shared():
            return
        whole_pages = size + -size % mmap.PAGESIZE
        try:
            array = zeros_of(self._client, whole_pages + mmap.PAGESIZE, "u8", None)
        except Error:
            self._refused_bytes = size
            return
        offset = -array.address % mmap.PAGESIZE
        memory = torch.frombuffer(array, dtype=torch.uint8, count=size, offset=offset)
        with _lock:
            bucket = vars(array)["bucket"] = _Bucket(array.address + offset, whole_pages)
            _buckets[bucket.address] = bucket
            _swap(storage, memory.untyped_storage())

    def move_out(self, tensors: list[Tensor], error: Error) -> None:
        """For the results of a call that has failed, to which a stopped rank may yet write."""
        if not _buckets or isinstance(error, (InvalidError, MismatchError)):
            return
        self._refused_bytes = 0
        for tensor in tensors:
            is_plain = type(tensor) in PLAIN and tensor.layout is torch.strided
            if is_plain and (storage := tensor.untyped_storage()).data_ptr() in _buckets:
                # NumPy may have a view of it, or another thread be writing there.
                former = torch.UntypedStorage(storage.nbytes(), device="cpu")
                _swap(storage, former)
                vars(storage)["_gradbus_former_memory"] = former

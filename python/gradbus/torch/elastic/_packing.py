"""A state as parts for the library: a description, and large tensors where they lie."""

import ctypes
import io
import pickle
import weakref
from typing import Any

import torch
from torch.utils import _pytree

from gradbus import _library
from gradbus.errors import InvalidError

# A newcomer cannot know how many tensors its optimizer will get, so the number of parts is fixed.
_PARTS = 4096
_LEAST_PART_BYTES = 1024
_ANY_SIZE = 2**64 - 1
_libc = ctypes.CDLL(None)


def to_bytes(value: Any) -> torch.Tensor:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InvalidError(f"a state_dict() cannot be sent to a newcomer: {error}") from error
    if unsafe:
        raise InvalidError(
            f"a state_dict() holds {', '.join(unsafe)}, which only code could load; use tensors, "
            "numbers, text and containers of them, or torch.serialization.add_safe_globals"
        )
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def from_bytes(data: torch.Tensor, device: int) -> Any:
    """What was on the sender's GPU goes to `device`, this member's, if that is not negative."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device < 0 else storage.cuda(device)

    file = io.BytesIO(ctypes.string_at(data.data_ptr(), data.nbytes))
    return torch.load(file, map_location=place, weights_only=True)


def split(state: Any) -> list[torch.Tensor]:
    leaves, structure = _pytree.tree_flatten(state)
    tensors: list[torch.Tensor] = []
    places = []
    for index, leaf in enumerate(leaves):
        is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
        if is_plain and leaf.nbytes >= _LEAST_PART_BYTES and len(tensors) < _PARTS - 1:
            tensors.append(leaf.contiguous())
            places.append((index, leaf.dtype, list(leaf.shape), leaf.is_cuda))
            leaves[index] = None
    return [to_bytes((_pytree.tree_unflatten(leaves, structure), places)), *tensors]


def parts_of(tensors: list[torch.Tensor]) -> Any:
    return (_library.Part * _PARTS)(*(_library.Part(t.data_ptr(), t.nbytes) for t in tensors))


def parts_to_fill() -> Any:
    return (_library.Part * _PARTS)(*[_library.Part(None, _ANY_SIZE)] * _PARTS)


def _adopt(part: _library.Part) -> torch.Tensor:
    memory = (ctypes.c_char * part.bytes).from_address(part.data)
    weakref.finalize(memory, _libc.free, ctypes.c_void_p(part.data)).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)


def join(parts: Any, device: int) -> Any:
    """The state takes over the parts' memory."""
    description, *tensors = [_adopt(part) for part in parts if part.bytes]
    for part in parts:
        if not part.bytes:
            _libc.free(ctypes.c_void_p(part.data))
    state, places = from_bytes(description, device)
    leaves, structure = _pytree.tree_flatten(state)
    for (index, dtype, shape, was_on_gpu), tensor in zip(places, tensors, strict=True):
        leaf = tensor.view(dtype).view(shape)
        leaves[index] = leaf.cuda(device) if was_on_gpu and device >= 0 else leaf
    return _pytree.tree_unflatten(leaves, structure)

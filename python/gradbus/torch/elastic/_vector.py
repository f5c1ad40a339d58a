"""What a member puts in a round, and how the sum is read.

The vector has the weighted gradients, then bytes that only the leader fills, then flags, and then
a claim for each seat. The sum is not divided, so what only one member wrote arrives exactly. A flag
of the sum is set if any member's was. A number that all must agree on is two flags for each bit.
"""

import ctypes
import functools
from dataclasses import dataclass
from itertools import accumulate

import torch

from gradbus._digest import DIGEST_FLAGS

_SEATS = 1024
_BITS = 40
_NUMBERS = 3


@functools.lru_cache(maxsize=16)
def flags_of(number: int | None) -> bytes:
    if number is None:
        return bytes(2 * _BITS)
    return bytes(flag for bit in range(_BITS) for flag in (number >> bit & 1, ~number >> bit & 1))


@functools.lru_cache(maxsize=16)
def _number_of(flags: bytes) -> int | None:
    """None if nobody gave one, and -1 if the members differ."""
    number = sum(flag << bit for bit, flag in enumerate(flags[::2]))
    return number if flags == flags_of(number) else -1 if any(flags) else None


@dataclass(frozen=True)
class Header:
    deal: int | None
    data: int | None
    length: int | None
    # For each trained parameter.
    used: bytes


@dataclass(frozen=True)
class Claim:
    batches: int
    has_gradient: bool


class Vector:
    def __init__(self, tensors: list[torch.Tensor], leader_bytes: int) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        self._sizes = [tensor.numel() for tensor in tensors]
        self._flag_count = _NUMBERS * 2 * _BITS + len(tensors)
        sizes = sum(self._sizes), leader_bytes // 2, self._flag_count, DIGEST_FLAGS, _SEATS
        self._leader, self._flags, self._digests, self._claims, self.count = accumulate(sizes)
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.like = tensors[0].new_empty(0, dtype=torch.float64 if is_double else torch.float32)

    def gradients(self, vector: torch.Tensor) -> list[torch.Tensor]:
        parts = vector[: self._leader].split(self._sizes)
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def write_gradients(
        self, vector: torch.Tensor, gradients: list[torch.Tensor | None], weight: float
    ) -> None:
        for part, gradient in zip(self.gradients(vector), gradients, strict=True):
            if gradient is None:
                part.zero_()
            elif gradient.dtype == part.dtype and gradient.layout == torch.strided:
                torch.mul(gradient, weight, out=part)
            else:
                part.copy_(gradient.to_dense()).mul_(weight)

    def write_leaders_bytes(self, vector: torch.Tensor, data: torch.Tensor | None) -> None:
        """As small integers, which no sum rounds and no screening rejects."""
        if self._flags > self._leader:
            part = vector[self._leader : self._flags]
            part.zero_() if data is None else part.copy_(data.view(torch.int16))

    def read_leaders_bytes(self, vector: torch.Tensor) -> torch.Tensor:
        return vector[self._leader : self._flags].to(torch.int16).view(torch.uint8)

    def write_header(
        self,
        vector: torch.Tensor,
        header: Header,
        digests: torch.Tensor,
        seat: int | None,
        claim: Claim,
    ) -> None:
        numbers = header.deal, header.data, header.length
        flags = bytearray().join([*map(flags_of, numbers), header.used])
        vector[self._flags : self._digests].copy_(torch.frombuffer(flags, dtype=torch.uint8))
        vector[self._digests : self._claims].copy_(digests)
        vector[self._claims : self.count].zero_()
        if seat is not None:
            vector[self._claims + seat] = 2 * claim.batches + claim.has_gradient

    def read_header(self, vector: torch.Tensor, seats: int) -> tuple[Header, bytes, list[Claim]]:
        """With the digests' flags. It takes any contents, since an eviction may overwrite them."""
        tail = vector[self._flags : self._claims + seats].cpu()
        is_set = tail.bool()
        flags = ctypes.string_at(is_set.data_ptr(), self._claims - self._flags)
        size = 2 * _BITS
        deal, data, length = (_number_of(flags[n * size : (n + 1) * size]) for n in range(_NUMBERS))
        cells = tail[self._claims - self._flags :].long().tolist()
        header = Header(deal, data, length, flags[_NUMBERS * size : self._flag_count])
        return header, flags[self._flag_count :], [Claim(c // 2, bool(c % 2)) for c in cells]

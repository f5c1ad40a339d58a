"""A connection to the node's daemon."""

import math
import weakref
from collections.abc import Iterable
from ctypes import byref, c_void_p
from functools import partial

from gradbus._library import (
    HOST,
    ConnectOptions,
    JoinOptions,
    check,
    encode,
    library,
    milliseconds,
    whole,
)
from gradbus._lifetime import Closable, Owner
from gradbus.arrays import Array, dtype_of
from gradbus.errors import InvalidError
from gradbus.group import Group


def shape_of(shape: int | Iterable[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Iterable) else [shape]
    return tuple(whole("a dimension", size, bits=63) for size in sizes)


def zeros_of(client: Owner, shape: int | Iterable[int], dtype: object, device: int | None) -> Array:
    kind, sizes = dtype_of(dtype), shape_of(shape)
    size = whole("the array's size", max(math.prod(sizes) * kind.size, 1), bits=63)
    place = HOST if device is None else whole("the device", device)
    buffer = c_void_p()
    check(library.gradbus_alloc(client.address, size, place, byref(buffer)))
    owner = Owner(buffer.value or 0, partial(library.gradbus_free, client.address), client)
    return Array._over(owner, owner.address, sizes, kind, place)


class Client(Closable):
    """Each argument's default comes from the environment. Times are in seconds."""

    def __init__(
        self,
        *,
        socket: str | None = None,
        job: str | None = None,
        timeout: float | None = None,
        assist: bool = True,
        embedded: bool = False,
        coordinator: str | None = None,
        key: str | None = None,
        timeout_name: str | None = None,
    ) -> None:
        options = ConnectOptions(
            flags=(not assist) | embedded << 1,
            socket=encode(socket),
            job=encode(job),
            timeout_ms=milliseconds(timeout),
            coordinator=encode(coordinator),
            key=encode(key),
            timeout_name=encode(timeout_name),
        )
        client = c_void_p()
        check(library.gradbus_connect(byref(options), byref(client)))
        self._owner: Owner | None = Owner(client.value or 0, library.gradbus_disconnect)
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()

    def _open(self) -> Owner:
        if not self._owner:
            raise InvalidError("the client has been closed")
        return self._owner

    def zeros(
        self, shape: int | Iterable[int], dtype: object = "f32", device: int | None = None
    ) -> Array:
        """Memory that collectives use with no copy, on the host or on that CUDA ordinal."""
        return zeros_of(self._open(), shape, dtype, device)

    def reclaim(self, array: Array) -> None:
        """Ends a quarantine, if no late rank can write to the array any more."""
        check(library.gradbus_reclaim(self._open().address, array.address))

    def join(
        self,
        name: str = "world",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        reproducible: bool = False,
        f32_partials: bool = False,
    ) -> Group:
        options = JoinOptions(
            flags=(rank is not None) | reproducible << 1 | f32_partials << 2,
            name=encode(name),
            rank=whole("the rank", rank or 0),
            world_size=0 if world_size is None else whole("the world size", world_size, 1),
            timeout_ms=milliseconds(timeout),
        )
        client, group = self._open(), c_void_p()
        try:
            check(library.gradbus_join(client.address, byref(options), byref(group)))
        except BaseException:
            # Ctrl-C may have come just as the group was formed.
            library.gradbus_leave(group)
            raise
        return Group(client, self._groups, group.value or 0)

    def close(self) -> None:
        """Leaves its groups. The connection lasts for as long as any of its arrays does."""
        for group in list(self._groups):
            group.close()
        self._owner = None

"""libgradbus through ctypes, which releases the GIL for each call. It follows gradbus.h."""

import ctypes
import math
import operator
import signal
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

from gradbus import _frames, _native, errors
from gradbus._missing import missing_libraries

HOST = -1
CALL_STREAM, CALL_MINORITY = 1, 4
SUM, PROD, MIN, MAX, AVG = range(5)
REFUSE_ARGUMENTS, REFUSE_TYPE, REFUSE_OP, REFUSE_SPARSE, REFUSE_SHAPE = range(5)

# A wheel has the installed tree inside the package. CMake puts the package inside the tree.
_PACKAGE = Path(__file__).parent
LIBRARY_FOLDER = _PACKAGE / "lib" if (_PACKAGE / "lib").is_dir() else _PACKAGE.parents[2]
PROGRAM_FOLDER = LIBRARY_FOLDER.parent / "bin"
library = ctypes.CDLL(str(LIBRARY_FOLDER / "libgradbus.so.0"))


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class _Sized(ctypes.Structure):
    _fields_ = _fields((c_size_t, "size"))

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


_NAME = c_char * 64


class ConnectOptions(_Sized):
    _fields_ = _fields(
        (c_uint64, "flags"),
        (c_char_p, "socket job"),
        (c_uint64, "timeout_ms"),
        (c_char_p, "coordinator key timeout_name"),
    )


class Call(_Sized):
    _fields_ = _fields(
        (c_uint32, "flags channel"),
        (c_void_p, "stream"),
        (c_uint64, "timeout_ms"),
        (POINTER(c_void_p), "request"),
        (c_void_p, "weight batch"),
    )


class JoinOptions(_Sized):
    _fields_ = _fields(
        (c_uint64, "flags"),
        (c_char_p, "name"),
        (c_int, "rank world_size"),
        (c_uint64, "timeout_ms"),
    )


class SetOptions(_Sized):
    _fields_ = _fields(
        (c_uint32, "flags"),
        (c_int, "device strategy"),
        (c_uint32, "channels"),
        (c_uint64, "bucket_bytes"),
        (c_double, "scale"),
    )


class Tensor(_Sized):
    _fields_ = _fields(
        (c_void_p, "value gradient"),
        (c_size_t, "count"),
        (c_size_t * 8, "shape"),
        (c_uint32, "dimensions"),
        (c_int, "dtype owner bucket"),
    )


class Fetch(ctypes.Structure):
    _fields_ = _fields((c_char_p, "name"), (c_void_p, "copy"), (c_size_t, "bytes"))


class AccumulatorOptions(_Sized):
    _fields_ = _fields(
        (c_uint64, "flags"),
        (c_char_p, "name member"),
        (c_uint64, "version timeout_ms"),
        (c_int, "device divide_by"),
        (c_char_p, "layout"),
        (c_uint64, "batch_size"),
        (c_double, "quorum"),
        (c_uint64, "deadline_ms eviction_ms"),
        (c_uint32, "min_contributions staleness parallel backlog"),
        (c_uint64, "first_members"),
    )


class Share(ctypes.Structure):
    _fields_ = _fields(
        (_NAME, "member"),
        (c_uint64, "id gradients samples skips rejected late"),
        (c_uint64 * 2, "reserved"),
    )


class Receipt(_Sized):
    _fields_ = _fields(
        (c_void_p, "gradient"),
        (c_uint64, "version round gradients skips samples"),
        (c_int, "outcome"),
        (c_uint32, "members"),
        (POINTER(Share), "shares"),
        (c_size_t, "share_count"),
    )


class Standing(_Sized):
    _fields_ = _fields(
        (c_uint32, "flags members"),
        (c_uint64, "version newest_version submitted counted late rejected voided lost id"),
        (_NAME, "member leader"),
    )


class Part(ctypes.Structure):
    _fields_ = _fields((c_void_p, "data"), (c_size_t, "bytes"))


# By their arguments: a pointer, an int, or a size.
_KINDS = {"p": c_void_p, "i": c_int, "z": c_size_t}
_SIGNATURES = {
    "p": "disconnect leave rank size group_status wait set_free batch_new batch_run batch_free "
    "accumulator_leave accumulator_fd",
    "pp": "connect free reclaim test watch abort barrier set_commit set_finish "
    "accumulator_poll accumulator_inspect accumulator_skip accumulator_release sync_channel",
    "ppp": "join shrink set_new set_find set_ready set_skip set_wait accumulator_slot "
    "accumulator_take",
    "pppp": "join_start set_allgather",
    "pi": "parent_rank channel_status accumulator_set_parallel",
    "pip": "refuse set_broadcast",
    "pipp": "accumulator_wait",
    "piipp": "split",
    "pz": "accumulator_set_batch_size",
    "pzp": "accumulator_submit accumulator_set_version",
    "pzip": "alloc",
    "pzipp": "accumulator_join",
    "ppzp": "accumulator_give_state accumulator_take_state",
    "ppzip": "set_fetch",
    "ppziip": "send recv",
    "pppip": "set_reduce_scatter",
    "ppipzi": "set_declare",
    "pppzip": "allgather alltoall",
    "pppziip": "allreduce broadcast reduce_scatter gather scatter",
    "pppziiip": "reduce",
}
for _letters, _names in _SIGNATURES.items():
    for _name in _names.split():
        getattr(library, f"gradbus_{_name}").argtypes = [_KINDS[letter] for letter in _letters]
library.gradbus_last_error.restype = library.gradbus_version.restype = c_char_p


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


_native.watch_signals(
    address_of(library.gradbus_interrupt_if),
    signal.getsignal(signal.SIGINT) is signal.default_int_handler,
)
_native.install_sites(
    address_of(library.gradbus_locate_with), address_of(library.gradbus_site), _frames.prepare()
)


def check(status: int) -> int:
    if status < 0:
        text = library.gradbus_last_error().decode(errors="replace")
        if text.startswith("the job's own daemon does not start"):
            text = missing_libraries(PROGRAM_FOLDER / "gradbusd") or text
        raise errors.BY_STATUS.get(status, errors.Error)(text)
    return status


def call_on(stream: int | None, **fields: Any) -> Call:
    """For that CUDA stream, or with None for the host."""
    return Call(flags=0 if stream is None else CALL_STREAM, stream=stream, **fields)


def encode(text: str | None) -> bytes | None:
    if text is not None and "\0" in text:
        raise errors.InvalidError(f"{text!r} holds a null character")
    return None if text is None else text.encode(errors="surrogateescape")


def whole(what: str, value: int, least: int = 0, bits: int = 31) -> int:
    """ctypes would let a number that does not fit wrap around."""
    value = operator.index(value)
    if not least <= value < 1 << bits:
        raise errors.InvalidError(f"{what} is {value}; it must be from {least} to 2**{bits} - 1")
    return value


def milliseconds(seconds: float | None) -> int:
    """0 stands for the default."""
    if seconds is None:
        return 0
    if not seconds > 0:
        raise errors.InvalidError(f"a time of {seconds} s is not more than 0")
    return math.ceil(min(seconds * 1000, 2**62))


def choose(what: str, name: str, names: tuple[str, ...]) -> int:
    if name not in names:
        raise errors.InvalidError(f"{what} is {name!r}; it must be one of {', '.join(names)}")
    return names.index(name)

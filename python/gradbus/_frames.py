"""Finds where this interpreter keeps its frames' parts, so that C can read them without the GIL.

The offsets are found by looking for known objects, and are used only if a stack that C reads with
them is the one that Python gives. Otherwise calls have no sites.
"""

import array
import importlib.util
import itertools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from gradbus import _native

# As `enum owner` has them.
_PACKAGE, _FRAMEWORK = 1, 2
_WORD = 8


class Layout(NamedTuple):
    thread_frame: int
    indirect_frame: int
    frame_code: int
    frame_previous: int
    frame_instruction: int
    code_instructions: int
    code_filename: int
    code_name: int
    code_lines: int
    code_first_line: int
    bytes_data: int
    string_state: int
    ascii_data: int
    unicode_data: int


def _words(address: int) -> list[int]:
    return memoryview(_native.peek(address)).cast("Q").tolist()


def _offset_of(target: int, address: int) -> int:
    """The lowest bits of a pointer may be a tag."""
    return _WORD * [word & -_WORD for word in _words(address)].index(target)


def _inner_frame(frame: FrameType) -> int:
    """A frame object has its header, `f_back`, and then the interpreter's own frame."""
    return _words(id(frame))[3]


def _find_in_thread(own: int, words: list[int]) -> tuple[int, int]:
    """Before 3.13 a thread points at a structure on the C stack, which points at the frame. In 3.11
    that starts with padding, which may hold an old frame's address, so it is not searched."""
    if sys.version_info >= (3, 13):
        return _WORD * words.index(own), -1
    here, inner = _inner_frame(sys._getframe()), int(sys.version_info < (3, 12))
    for index, word in enumerate(words[:16]):
        if memoryview(_native.peek(word)).cast("Q").tolist()[inner : inner + 1] == [here]:
            return _WORD * index, _WORD * inner
    raise ValueError("the thread has no frame")


def _measure() -> Layout:
    frame, caller = sys._getframe(), sys._getframe(1)
    own, outer, code = _inner_frame(frame), _inner_frame(caller), caller.f_code
    of_thread = memoryview(_native.peek(_native.thread_state())).cast("Q").tolist()
    of_caller = _words(outer)
    instructions = CodeType.__basicsize__
    text, wide = "".join(["some ", "text"]), "".join(["some ", "t\u00e9xt"])
    return Layout(
        *_find_in_thread(own, of_thread),
        frame_code=_offset_of(id(code), outer),
        frame_previous=_offset_of(outer, own),
        frame_instruction=_WORD * of_caller.index(id(code) + instructions + caller.f_lasti),
        code_instructions=instructions,
        code_filename=_offset_of(id(code.co_filename), id(code)),
        code_name=_offset_of(id(code.co_name), id(code)),
        code_lines=_offset_of(id(code.co_linetable), id(code)),
        code_first_line=4
        * memoryview(_native.peek(id(code))).cast("i").tolist().index(code.co_firstlineno, 6),
        bytes_data=bytes.__basicsize__ - 1,
        string_state=4 * _WORD,
        ascii_data=_native.peek(id(text)).index(text.encode()),
        unicode_data=_native.peek(id(wide)).index(wide.encode("latin-1")),
    )


def _folders() -> list[tuple[bytes, int]]:
    """The first that a path starts with counts."""
    frameworks = [str(Path(__file__).parent)]
    if torch := sys.modules.get("torch"):
        frameworks += getattr(torch, "__path__", [])
    elif spec := importlib.util.find_spec("torch"):
        frameworks += spec.submodule_search_locations or []
    packages = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("scripts")]
    packages += [
        entry for entry in sys.path if str(entry).endswith(("site-packages", "dist-packages"))
    ]
    owners = dict.fromkeys(frameworks, _FRAMEWORK) | dict.fromkeys(packages, _PACKAGE)
    owners[str(Path(os.__file__).parent)] = _FRAMEWORK
    generated = [b"<frozen ", b"<shim>", b"<eval_with_key>"]
    # Where PyTorch's compiler writes its modules. By default the user's name follows.
    temporary = os.environ.get("TMPDIR") or "/tmp"
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    generated.append(
        os.fsencode(f"{Path(cache).absolute()}/" if cache else Path(temporary, "torchinductor_"))
    )
    return [(name, _FRAMEWORK) for name in generated] + [
        (os.fsencode(folder) + b"/", owner) for folder, owner in owners.items()
    ]


def _places(frame: FrameType | None) -> Iterator[tuple[str, str, int]]:
    while frame:
        if frame.f_lineno:
            yield frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno
        frame = frame.f_back


def _reads_truly() -> bool:
    read, places = _native.read_own_stack().split(b"\n")[1:], list(_places(sys._getframe()))
    lines = [b"%d" % line for (_, _, line), _ in itertools.groupby(places)]
    found = [text.rpartition(b" in ")[0].rpartition(b":")[2] for text in read if b" in " in text]
    return len(found) > 1 and found == lines[: len(found)] and read[0].endswith(b" in _reads_truly")


def prepare() -> bool:
    """Returns whether frames can be read."""
    try:
        _native.set_frame_layout(array.array("i", _measure()).tobytes(), CodeType, _folders())
    except (ValueError, OSError):
        return False
    return _reads_truly()

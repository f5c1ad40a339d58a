"""What the package asks of the CUDA driver about the capture of graphs."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

_RELAXED_MODE = 2


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def is_capturing(stream: int | None) -> bool:
    """The default stream never is. What is wrong with a stream is left for the library to find."""
    if not stream or not (driver := _driver()):
        return False
    state = c_int()
    return driver.cuStreamIsCapturing(c_void_p(stream), byref(state)) == 0 and state.value != 0


def capturing_stream_of_torch(device: int) -> int | None:
    """PyTorch's current stream on that GPU, if it is being captured."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return None
    stream: int = torch.cuda.current_stream(device).cuda_stream
    return stream if is_capturing(stream) else None


@contextlib.contextmanager
def relaxed_mode() -> Iterator[None]:
    """Without it, a query on any thread ruins a capture in the global mode, PyTorch's default."""
    driver, mode = _driver(), c_int(_RELAXED_MODE)
    is_swapped = driver and driver.cuThreadExchangeStreamCaptureMode(byref(mode)) == 0
    try:
        yield
    finally:
        if driver and is_swapped:
            driver.cuThreadExchangeStreamCaptureMode(byref(mode))

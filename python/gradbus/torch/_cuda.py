"""All that the backend asks of torch.cuda. Without a GPU, tests put a simulator behind these.

Of a stream it uses `cuda_stream`, `record_event` and `wait_event`, and of an event `query`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradbus import _capture

Stream = Any
Event = Any
Allocator = Any
Pool = Any


def device_of(tensor: torch.Tensor) -> torch.device | None:
    return tensor.device if tensor.is_cuda else None


def gpu_of(device: torch.device | int) -> torch.device | None:
    """C++ passes only an index, which is -1 for the CPU."""
    if isinstance(device, int):
        return torch.device("cuda", device) if device >= 0 and is_initialized() else None
    if device.type != "cuda":
        return None
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def is_initialized() -> bool:
    return bool(torch.cuda.is_initialized())


def current_stream(device: torch.device | int | None) -> Stream:
    return torch.cuda.current_stream(device)


def is_capturing(device: torch.device | int | None) -> bool:
    """Whether the current stream there is being captured in a graph."""
    return is_initialized() and _capture.is_capturing(current_stream(device).cuda_stream)


def has_passed(event: Event) -> bool:
    """For an event that is in no graph. Any thread may be capturing one meanwhile."""
    with _capture.relaxed_mode():
        return bool(event.query())


def synchronize(device: torch.device) -> None:
    torch.cuda.synchronize(device)


def new_stream(device: torch.device) -> Stream:
    return torch.cuda.Stream(device, priority=-1)


def use_stream(stream: Stream) -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.cuda.stream(stream)
    return context


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Once freed, its memory is not reused before the stream has done the work that it has then."""
    tensor.record_stream(stream)


def completed_future(device: torch.device, results: list[torch.Tensor]) -> Any:
    """The streams that use its value wait for the work that is now on the current stream."""
    future: Any = torch.futures.Future(devices=[device])
    future.set_result(results)
    return future


def new_allocator(allocate: int, free: int) -> Allocator:
    """From the addresses of two functions in C."""
    return torch._C._cuda_customAllocator(allocate, free)


def new_pool(allocator: Allocator, device: torch.device) -> Pool:
    with torch.cuda.device(device):
        return torch.cuda.MemPool(allocator)


def empty(size: int, dtype: torch.dtype, device: torch.device, pool: Pool | None) -> torch.Tensor:
    with nullcontext() if pool is None else torch.cuda.use_mem_pool(pool, device):
        return torch.empty(size, dtype=dtype, device=device)

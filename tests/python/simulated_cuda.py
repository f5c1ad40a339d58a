"""Importing this puts the simulated driver behind gradbus.torch._cuda.

PyTorch does not run on that driver. So a "GPU tensor" is a CPU tensor in its managed memory, and a
dispatch mode queues each operator on such tensors on the current stream, to run there later. Freed
memory is overwritten as soon as PyTorch's caching allocator could hand it out again.

A capture is the driver's own, in the global mode, so what a real one forbids ends the process.
"""

import contextlib
import ctypes
import functools
import itertools
import sys
import weakref
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbus._capture import is_capturing
from gradbus.torch import _cuda
from gradbus.torch._backend import Backend
from gradbus.torch._tensors import PLAIN

GPU = torch.device("cuda", 0)
NOT_READY = 600
# The host faults on a device address. The simulator keeps the bytes this much further on.
CONTENTS_OFFSET = 64 << 30
driver = ctypes.CDLL("libcuda.so.1")
tasks, task_numbers = {}, itertools.count(1)
# By the address of each allocation: the streams that use it, starting with the one that made it.
users = {}
freed = []
# By the address of each allocation from a pool: a weak reference to that, and how to free it.
segments = {}
# The graph that is being captured.
capturing = []


def call(function, *arguments):
    result = getattr(driver, function)(*arguments)
    assert result in (0, NOT_READY), f"{function} gave {result}"
    return result


def create(function, *arguments):
    handle = c_void_p()
    call(function, byref(handle), *arguments)
    return handle


@ctypes.CFUNCTYPE(None, c_void_p)
def run_task(number):
    with torch.inference_mode():
        task, is_replayed = tasks[number]
        if not is_replayed:
            del tasks[number]
        task()


class Event:
    def __init__(self, stream):
        self.handle = create("cuEventCreate", 2)
        call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return call("cuEventQuery", self.handle) == 0


class Stream:
    def __init__(self, _device=None):
        self.handle = create("cuStreamCreate", 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def run(self, task):
        tasks[number := next(task_numbers)] = (task, is_capturing(self.cuda_stream))
        call("cuLaunchHostFunc", self.handle, run_task, c_void_p(number))


def completed_future(_device, results):
    """PyTorch's would make a stream wait only once that uses the value."""
    current[0].wait_event(current[-1].record_event())
    future = torch.futures.Future()
    future.set_result(results)
    return future


call("cuInit", 0)
call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
current, reuse = [Stream()], Stream()


def synchronize(_device=None):
    call("cuCtxSynchronize")


class Graph:
    def __init__(self):
        self.executable, self.memory = None, []

    def replay(self):
        call("cuGraphLaunch", self.executable, current[-1].handle)


@contextlib.contextmanager
def capture(graph):
    """As torch.cuda.graph."""
    synchronize()
    stream, made = Stream(), c_void_p()
    call("cuStreamBeginCapture_v2", stream.handle, 0)
    capturing.append(graph)
    earlier, current[0] = current[0], stream
    as_in_torch = {"is_initialized": lambda: True, "current_stream": lambda _device: current[-1]}
    try:
        with mock.patch.multiple(torch.cuda, **as_in_torch):
            yield
    finally:
        current[0] = earlier
        capturing.pop()
        call("cuStreamEndCapture", stream.handle, byref(made))
        graph.executable = create("cuGraphInstantiateWithFlags", made, c_ulonglong(0))


def for_host(operands):
    """The same tensors, at addresses that the host can use."""

    def moved(tensor):
        storage = tensor.untyped_storage() if device_of(tensor) else None
        if storage is None or storage.data_ptr() not in segments:
            return tensor
        memory = (ctypes.c_char * len(storage)).from_address(storage.data_ptr() + CONTENTS_OFFSET)
        memory.owner = tensor
        return tensor_over(memory, tensor, tensor.storage_offset())

    return tree_map_only(torch.Tensor, moved, operands)


def overwrite_freed():
    while freed and not capturing:
        address, size = freed.pop()
        streams = users.pop(address)
        # With no other user, the stream that made it may have it again at once.
        stream = reuse if len(streams) > 1 else streams[0]
        for user in streams if len(streams) > 1 else ():
            stream.wait_event(user.record_event())
        contents = address + CONTENTS_OFFSET * (address in segments)
        stream.run(functools.partial(ctypes.memset, contents, 0x7B, size))


def empty_cache():
    """As in PyTorch, a pool keeps its segments for as long as it exists."""
    synchronize()
    overwrite_freed()
    for address, (pool, free) in list(segments.items()):
        if address not in users and not pool():
            free(address, 0, 0, None)
            del segments[address]


def segment_of(tensor):
    return tensor.untyped_storage().data_ptr()


class Pool:
    def __init__(self, allocator, _device=None):
        self.allocator = allocator

    def take(self, size):
        allocate, free = self.allocator
        if not (address := allocate(size, 0, None)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        segments[address] = (weakref.ref(self), free)
        return address


def new_allocator(allocate, free):
    place = (c_size_t, c_int, c_void_p)
    return ctypes.CFUNCTYPE(c_void_p, *place)(allocate), ctypes.CFUNCTYPE(None, c_void_p, *place)(
        free
    )


def empty(size, dtype, _device, pool):
    with torch.utils._python_dispatch._disable_current_modes():
        return allocate(torch.empty(size, dtype=dtype, device="meta"), pool)


def tensor_over(memory, like, offset=0):
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, offset, like.shape, like.stride())


def allocate(like, pool=None):
    size = max(like.untyped_storage().nbytes(), 16)
    address = pool.take(size) if pool else create("cuMemAllocManaged", c_size_t(size), 1).value
    memory = (ctypes.c_char * size).from_address(address)
    users[address] = [current[-1]]
    weakref.finalize(memory, freed.append, (address, size))
    if capturing and not pool:
        capturing[-1].memory.append(memory)
    return tensor_over(memory, like)


def device_of(tensor):
    is_dense = type(tensor) in PLAIN and tensor.layout is torch.strided
    return GPU if is_dense and tensor.untyped_storage().data_ptr() in users else None


def put(tensor):
    with torch.utils._python_dispatch._disable_current_modes():
        return allocate(tensor).copy_(tensor)


def goes_to_the_host(operator, arguments, named):
    if operator._schema.is_mutable:
        return not all(map(device_of, tree_leaves(named.get("out", arguments[0]))))
    gives_tensors = any("Tensor" in str(result.type) for result in operator._schema.returns)
    is_sized_by_data = torch.Tag.dynamic_output_shape in operator.tags
    is_moved = operator is torch.ops.aten._to_copy.default and named.get("device")
    return not gives_tensors or is_sized_by_data or is_moved


class InStreamOrder(TorchDispatchMode):
    # For what PyTorch makes "on the parameters' device", which it takes for the CPU.
    puts_empty_floats = False

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        named = named or {}
        if self.puts_empty_floats and operator is torch.ops.aten.empty.memory_format:
            result = operator(*arguments, **named)
            return allocate(result) if result.is_floating_point() and result.numel() else result
        if operator.name() == "fsdp::all_gather_copy_in":
            # It is made of aten's operators, in Python, and gives views of its operand.
            kernels = vars(sys.modules["torch.distributed.fsdp._fully_shard._fsdp_collectives"])
            kernel = kernels.get("all_gather_copy_in_cuda") or kernels["all_gather_copy_in_default"]
            with self:
                return kernel(*arguments, **named)
        is_computation = operator.namespace in ("aten", "fsdp")
        if not is_computation or not any(map(device_of, tree_leaves((arguments, named)))):
            return operator(*arguments, **named)
        with self:
            if (result := operator.decompose(*arguments, **named)) is not NotImplemented:
                return result
        overwrite_freed()
        if operator.is_view:
            return operator(*arguments, **named)
        task = functools.partial(operator, *for_host(arguments), **for_host(named))
        if goes_to_the_host(operator, arguments, named):
            call("cuStreamSynchronize", current[-1].handle)
            return task()
        if operator._schema.is_mutable:
            current[-1].run(task)
            return named.get("out", arguments[0]) if operator._schema.returns else None
        sizes = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (arguments, named))
        result = allocate(operator(*sizes[0], **sizes[1]))
        if "empty" not in operator.name():
            current[-1].run(lambda: result.copy_(task()))
        return result


mode = InStreamOrder()


@contextlib.contextmanager
def use_stream(stream):
    current.append(stream)
    try:
        # A mode is off inside the collective that it has passed on.
        with mode:
            yield
    finally:
        current.pop()


def send_in_stream_order(*arguments, send=Backend.send):
    with mode:
        return send(*arguments)


vars(_cuda).update(
    device_of=device_of,
    gpu_of=lambda _device: GPU,
    is_initialized=lambda: True,
    current_stream=lambda _device: current[-1],
    new_stream=Stream,
    use_stream=use_stream,
    record_stream=lambda tensor, stream: users[tensor.untyped_storage().data_ptr()].append(stream),
    completed_future=completed_future,
    synchronize=synchronize,
    new_allocator=new_allocator,
    new_pool=Pool,
    empty=empty,
)
Backend.send = send_in_stream_order
mode.__enter__()

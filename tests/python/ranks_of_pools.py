"""Tensors that the backend allocates in daemon GPU memory, on two ranks.

On the simulator the models stay on the CPU, and only their buckets and buffers are on the GPU.
"""

import copy
import os
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from daemon_memory import is_daemon_buffer, nothing_staged
from device import DEVICE, Graph, capture, empty_cache, made, same, segment_of
from scenario import RANK, SIZE, main, skip_unless
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch
from gradbus.torch import _cuda

assert SIZE == 2
dist.init_process_group("gradbus")
torch.manual_seed(0)
SAMPLES = torch.randint(4, (2, 3, 8)).float().to(DEVICE)


def _allocated(size, group=None):
    backend = (group or dist.group.WORLD)._get_backend(DEVICE)
    assert backend.supports_tensor_alloc(DEVICE)
    return backend.allocate_tensor(size, dtype=torch.float32, device=DEVICE)


def a_tensor_outlives_its_group_and_is_then_given_back():
    group = dist.new_group()
    tensor = _allocated(60000, group).copy_(made(RANK, (60000,)))
    assert is_daemon_buffer(segment := segment_of(tensor))
    dist.all_reduce(tensor, group=group, async_op=True).wait()
    dist.destroy_process_group(group)
    empty_cache()
    dist.all_reduce(tensor.mul_(2))
    same(tensor, 4 * (made(0, (60000,)) + made(1, (60000,))))
    dist.barrier()
    del tensor
    empty_cache()
    assert not is_daemon_buffer(segment)


def a_programs_own_pool_has_daemon_memory():
    backend = dist.group.WORLD._get_backend(DEVICE)
    gpu = _cuda.gpu_of(DEVICE)
    backend.register_mem_pool(pool := _cuda.new_pool(backend.mem_allocator, gpu))
    assert is_daemon_buffer(segment_of(_cuda.empty(10, torch.float32, gpu, pool)))
    backend.deregister_mem_pool(pool)


def a_graph_and_an_empty_tensor_get_ordinary_memory():
    assert _allocated(0).shape == (0,)
    with capture(Graph()):
        tensor = _allocated(10).zero_()
    assert not is_daemon_buffer(segment_of(tensor))


def what_the_daemon_refuses_is_staged_with_one_warning():
    group = dist.new_group()
    empty = _cuda.empty

    def ask_for_too_much(size, dtype, device, pool):
        return empty(size if pool is None else 1 << 37, dtype, device, pool)

    with (
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(_cuda, "empty", ask_for_too_much),
    ):
        warnings.simplefilter("always")
        tensors = [_allocated(1000, group) for _ in range(2)]
    assert len(said) == 1 and "like it: cannot allocate 512" in str(said[0].message), said[
        0
    ].message
    assert not any(is_daemon_buffer(segment_of(tensor)) for tensor in tensors)
    assert is_daemon_buffer(segment_of(_allocated(999, group)))


def _require_unstaged_and_right(distribute):
    model = torch.nn.Linear(8, 4).to(DEVICE)
    expected = copy.deepcopy(model)
    (expected(SAMPLES).sum() / SIZE).backward()
    model = distribute(model)
    with nothing_staged():
        for _ in range(3):
            model.zero_grad()
            model(SAMPLES[RANK]).sum().backward()
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        if isinstance(found, DTensor):
            same(found.grad.to_local(), wanted.grad.chunk(SIZE)[RANK])
        else:
            same(found.grad, wanted.grad)


def ddps_buckets_are_not_staged():
    skip_unless(gradbus.torch.VERSION >= (2, 16), "DDP can allocate through Python from 2.16 on")
    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        _require_unstaged_and_right(DistributedDataParallel)


def fsdps_buffers_are_not_staged():
    def shard(model):
        fully_shard(model, mesh=init_device_mesh(DEVICE.type, (SIZE,)))
        model.set_allocate_memory_from_process_group_for_comm(True)
        return model

    _require_unstaged_and_right(shard)


main(globals())
dist.destroy_process_group()

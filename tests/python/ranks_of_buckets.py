"""DDP's buckets in daemon memory, which behave as any other tensor. On two ranks."""

import copy
import gc
import io
import os

import torch
import torch.distributed as dist
from scenario import RANK, SIZE, flag, main, mapping_of, raises, wait_for
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gradbus.torch

torch.set_num_threads(1)
dist.init_process_group("gradbus")
CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
MEAN = (SIZE + 1) / 2


def _is_in_daemon(tensor):
    return "gradbus" in mapping_of(tensor.data_ptr())


def _new_model(group=None):
    layer = nn.Linear(301, 300, bias=False)
    return DistributedDataParallel(layer, process_group=group, gradient_as_bucket_view=True)


def _step(model, factor=1):
    model.zero_grad(set_to_none=False)
    model(torch.full((1, 301), factor * (RANK + 1.0))).sum().backward()
    gradient = model.module.weight.grad
    assert (gradient == factor * MEAN).all()
    return gradient


def _trained(group=None):
    """DDP rebuilds its buckets in the second step."""
    model = _new_model(group)
    for factor in (3, 2, 1):
        gradient = _step(model, factor)
    assert _is_in_daemon(gradient) == CAN_MOVE
    return model, gradient


def a_forked_worker_has_a_copy_of_its_own():
    model, gradient = _trained()

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            wait_for(flag(f"stepped-{RANK}").exists)
            seen = gradient.clone()
            gradient.fill_(-1 - index)
            return seen

    for factor in (1, 5):
        flag(f"stepped-{RANK}").unlink(missing_ok=True)
        batches = iter(DataLoader(Data(), num_workers=2, multiprocessing_context="fork"))
        _step(model, 5 * factor)
        flag(f"stepped-{RANK}").touch()
        assert [(seen == factor * MEAN).all().item() for seen in batches] == [True, True]
        assert (gradient == 5 * factor * MEAN).all()


def a_change_between_two_forks_reaches_the_second():
    _model, gradient = _trained()
    for value in (7, 8):
        gradient.fill_(value)
        if not (child := os.fork()):
            os._exit(int(gradient[-1, -1]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == value


def it_is_saved_copied_and_shared():
    model, gradient = _trained()
    torch.save(gradient, file := io.BytesIO())
    file.seek(0)
    for other in (torch.load(file), copy.deepcopy(gradient)):
        assert torch.equal(other, gradient)
        assert not _is_in_daemon(other)
    address = gradient.share_memory_().data_ptr()
    assert _step(model, 2).data_ptr() == address


def it_outlives_its_group_and_is_freed_with_its_last_view():
    group = dist.new_group()
    model, gradient = _trained(group)
    dist.destroy_process_group(group)
    del model, group
    gc.collect()
    assert (gradient.mul_(2) == 2 * MEAN).all()
    del gradient
    gc.collect()
    assert not gradbus.torch._buckets._buckets


def what_the_program_reduces_itself_stays_where_it_is():
    model = _new_model()
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    for _ in range(3):
        assert not _is_in_daemon(_step(model))
    own = torch.ones(1 << 16)
    dist.all_reduce(own, async_op=True).wait()
    assert not _is_in_daemon(own)


def after_a_failure_it_is_out_of_a_late_ranks_reach():
    group = dist.new_group()
    model, gradient = _trained(group)
    if RANK == 1:
        wait_for(flag("failing").exists)
        group.abort()
        return
    loss = model(torch.ones(1, 301)).sum()
    address = gradient.numpy().ctypes.data
    flag("failing").touch()
    with raises(RuntimeError, "rank 1"):
        loss.backward()
    gc.collect()
    assert not _is_in_daemon(gradient)
    assert (address in gradbus.torch._buckets._buckets) == CAN_MOVE


main(globals())

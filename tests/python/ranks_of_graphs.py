"""The backend's and the package's collectives in CUDA graphs, on two ranks.

It needs GRADBUS_GPU_ENGINE=ranks.
"""

import gc
import threading
import time
import weakref
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from device import KIND, Graph, capture, made, put, same, synchronize
from scenario import RANK, SIZE, flag, main, raises, skip_unless, wait_for
from torch._C._distributed_c10d import _dump_fr_trace_json, _make_nccl_premul_sum
from torch.nn.parallel import DistributedDataParallel

import gradbus
import gradbus.torch
from gradbus.torch import _cuda

LARGE = (200, 300)
PEER = 1 - RANK
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

assert SIZE == 2
dist.init_process_group("gradbus")


def _total(turn=0, shape=(6, 5)):
    return made(2 * turn, shape) + made(2 * turn + 1, shape)


def _captured(step, *arguments):
    """Gives the graph, and the step's result."""
    with capture(graph := Graph()):
        result = step(*arguments)
    return graph, result


def _replay_and_check(graph, tensor, doubled):
    for turn in range(3):
        tensor.copy_(made(2 * turn + RANK, tensor.shape))
        graph.replay()
        same(doubled, 2 * _total(turn, tensor.shape))


def _sum_and_double(tensor, group=None):
    dist.all_reduce(tensor, group=group)
    return tensor * 2


def _sum_as_inductor_does(tensor):
    torch.ops._c10d_functional.all_reduce_(tensor, "sum", dist.group.WORLD.group_name)
    torch.ops._c10d_functional.wait_tensor(tensor)


def each_way_to_wait_orders_the_graph():
    """The first capture is the group's first use of a GPU. Each way works outside a graph too."""
    ways = [
        dist.all_reduce,
        lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
        lambda tensor: dist.all_reduce(tensor, async_op=True).get_future().wait(),
        _sum_as_inductor_does,
    ]
    for way in ways:
        tensor = made(RANK, LARGE)
        with capture(graph := Graph()):
            way(tensor)
            doubled = tensor * 2
        same(tensor, made(RANK, LARGE))
        _replay_and_check(graph, tensor, doubled)
        way(tensor := made(RANK, LARGE))
        same(tensor * 2, 2 * _total(shape=LARGE))


def a_wait_leaves_no_hold_on_the_tensor():
    """mode="reduce-overhead" refuses a graph whose memory is still in use."""
    gc.disable()
    with capture(Graph()):
        tensor = spare.new_empty(30)
        storage = weakref.ref(tensor.untyped_storage())
        _sum_as_inductor_does(tensor)
        del tensor
    assert not storage()
    gc.enable()


def every_collective_is_replayed():
    own, strided = made(0), made(0, is_strided=True)
    whole, half, swapped, spread, scattered = (made(9, (n, 5)) for n in (12, 3, 6, 6, 6))
    uneven, gathered = [made(9, (2, 5)), made(9, (3, 5))], [made(9), made(9)]
    split = made(9, (4 + 4 * RANK, 5))

    def step():
        spread.copy_(own)
        strided.copy_(own)
        works = [
            all_gather_single(whole, own, async_op=True),
            reduce_scatter_single(half, own, async_op=True),
            dist.all_reduce(strided, _make_nccl_premul_sum(3.0), async_op=True),
        ]
        dist.broadcast(spread, 1)
        dist.all_to_all_single(swapped, own)
        dist.all_to_all_single(split, own, [2 + 2 * RANK] * 2, [2, 4])
        dist.all_gather(uneven, own[: 2 + RANK])
        dist.gather(own, gathered if RANK == 0 else None, 0)
        dist.scatter(scattered, gathered if RANK == 0 else None, 0)
        for work in works:
            work.wait()

    graph, _ = _captured(step)
    for turn in range(2):
        inputs, rows = [made(2 * turn), made(2 * turn + 1)], slice(3 * RANK, 3 * RANK + 3)
        own.copy_(inputs[RANK])
        graph.replay()
        same(whole, torch.cat(inputs))
        same(half, _total(turn)[rows])
        same(strided, 3 * _total(turn))
        same(spread, inputs[1])
        same(swapped, torch.cat([tensor[rows] for tensor in inputs]))
        same(split, torch.cat([tensor[2:] if RANK else tensor[:2] for tensor in inputs]))
        same(torch.cat(uneven), torch.cat([inputs[0][:2], inputs[1][:3]]))
        same(scattered, own)


def ddps_all_reduce_is_replayed():
    skip_unless(KIND == "simulated", "ranks_of_models.py has DDP on a real GPU")
    from simulated_cuda import mode

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(made(7))

        def forward(self, tensor):
            return (self.weight * tensor).sum()

    tensor = made(RANK)
    with mock.patch.object(mode, "puts_empty_floats", True):
        model = DistributedDataParallel(Scale())
        for _ in range(2):
            model(tensor).backward()
            model.zero_grad()
        graph, _ = _captured(lambda: model(tensor).backward())
    for turn in range(3):
        tensor.copy_(made(2 * turn + RANK))
        graph.replay()
        same(model.module.weight.grad, _total(turn) / 2)


def work_is_waited_for_and_asked_across_a_captures_ends():
    earlier = dist.all_reduce(first := made(RANK), async_op=True)
    tensor, answers = made(RANK), []
    with capture(graph := Graph()):
        earlier.wait()
        work = dist.all_reduce(tensor, async_op=True)
        with raises(gradbus.UnsupportedError, "ends anew in each replay"):
            work.is_completed()
        with raises(gradbus.UnsupportedError, "ends anew in each replay"):
            work.wait(timedelta(seconds=1))
        watcher = threading.Thread(
            target=lambda: answers.extend([earlier.is_completed(), _dump_fr_trace_json()])
        )
        watcher.start()
        watcher.join()
        work.wait()
        doubled = tensor * 2
    assert answers[0] and b"gradbus:all_reduce" in answers[1]
    same(first, _total())
    _replay_and_check(graph, tensor, doubled)
    assert work.wait() and not work.exception()


def what_needs_the_host_is_refused_and_the_capture_goes_on():
    tensor, on_gpu = made(RANK), _make_nccl_premul_sum(put(torch.ones(1)))
    exchange = [dist.P2POp(dist.isend, spare, PEER), dist.P2POp(dist.irecv, tensor, PEER)]
    mistakes = [
        ("a barrier", dist.barrier),
        ("a call on CPU tensors or objects", lambda: dist.all_gather_object([None] * 2, RANK)),
        ("a transfer", lambda: dist.isend(tensor, PEER)),
        ("a transfer", lambda: dist.isend(tensor, PEER, tag=1)),
        ("a transfer", lambda: dist.irecv(tensor, tag=1)),
        ("a transfer", lambda: dist.batch_isend_irecv(exchange)),
        ("a sum whose factor", lambda: dist.all_reduce(strided, on_gpu, async_op=True)),
    ]
    strided = made(0, is_strided=True)
    with capture(graph := Graph()):
        for what, mistake in mistakes:
            with raises(gradbus.Error, f"being captured, and cannot hold {what}"):
                mistake()
        with raises(gradbus.MismatchError, "elements"):
            dist.all_reduce(tensor[: 1 + RANK])
        doubled = _sum_and_double(tensor)
    _replay_and_check(graph, tensor, doubled)
    dist.barrier()


def a_failed_replay_holds_its_stream_until_the_program_is_told():
    ways = {
        "barrier": dist.barrier,
        "call": lambda group: dist.all_reduce(spare, group=group),
        "destroy": dist.destroy_process_group,
    }
    for name, ask in ways.items():
        group, tensor = dist.new_group(), made(RANK)
        graph, doubled = _captured(_sum_and_double, tensor, group)
        _replay_and_check(graph, tensor, doubled)
        if RANK == 0:
            graph.replay()
            has_run = _cuda.current_stream(None).record_event().query
            flag(name).touch()
            wait_for(flag(f"{name} aborted").exists)
            time.sleep(0.1)
            assert not has_run()
            with raises(gradbus.AbortedError, "rank 1 .*aborted"):
                ask(group)
            wait_for(has_run)
        else:
            wait_for(flag(name).exists)
            threads = set(threading.enumerate())
            group.abort()
            flag(f"{name} aborted").touch()
            # The group is left on a thread, which waits for the GPU as no capture allows.
            for thread in set(threading.enumerate()) - threads:
                thread.join()
        dist.barrier()


def destroying_a_group_waits_for_its_queued_replays():
    group, tensor = dist.new_group(), made(RANK)
    graph, doubled = _captured(_sum_and_double, tensor, group)
    for _ in range(10):
        graph.replay()
    dist.destroy_process_group(group)
    same(doubled, 2**10 * _total())


def the_packages_groups_are_captured_too():
    with gradbus.Client() as client, client.join("own") as group:
        tensor, pooled = made(RANK), client.zeros(30, device=0)
        with capture(graph := Graph()):
            # The simulator's tensors pass for the host's, so they have no stream of their own.
            stream = {"stream": _cuda.current_stream(None).cuda_stream}
            options = stream if KIND == "simulated" else {}
            group.allreduce(tensor, **options)
            group.allreduce(tensor, out=pooled, wait=False, **options).wait()
            group.allreduce(pooled)
            group.broadcast(pooled, 0)
            group.allreduce(pooled, "max", out=tensor)
            with raises(gradbus.UnsupportedError, "cannot hold a transfer"):
                (group.recv if RANK else group.send)(pooled, PEER)
        for turn in range(3):
            tensor.copy_(made(2 * turn + RANK))
            graph.replay()
            same(tensor, 4 * _total(turn))
        group.check()
        dist.barrier()


spare = made(0)
main(globals())
synchronize()

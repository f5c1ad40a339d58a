"""What watches, traces, fakes or compiles a program sees its collectives. On two ranks."""

import json
import pickle
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from device import made, same
from scenario import RANK, SIZE, flag, main, wait_for
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

# There is no import of gradbus: PyTorch finds the installed package.
assert "gradbus" not in sys.modules
dist.init_process_group("gradbus")
TOTAL = made(0) + made(1)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def _make_every_call():
    """Gives the names of their operators."""
    tensor, whole, parts = made(RANK), made(9, (12, 5)), [made(9), made(9)]
    dist.all_reduce(tensor)
    dist.all_reduce(tensor, async_op=True).wait()
    dist.broadcast(tensor, 0)
    dist.reduce(tensor, 0)
    dist.all_gather(parts, tensor)
    dist.group.WORLD._allgather_base(whole, tensor).wait()
    dist.group.WORLD._reduce_scatter_base(tensor, whole).wait()
    dist.gather(tensor, None if RANK else parts, 0)
    dist.scatter(tensor, None if RANK else parts, 0)
    dist.all_to_all_single(tensor, made(RANK))
    dist.recv(tensor, 0) if RANK else dist.send(tensor, 1)
    dist.barrier()
    names = """allreduce_ allreduce_ broadcast_ reduce_ allgather_ _allgather_base_
        _reduce_scatter_base_ gather_ scatter_ alltoall_base_"""
    return [f"c10d::{name}" for name in (*names.split(), "recv_" if RANK else "send", "barrier")]


def a_dispatch_mode_sees_each_call_once():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
            seen.append(operator.name())
            return operator(*arguments, **(named or {}))

    with (_watcher := Watcher()):
        expected = _make_every_call()
        same(summed(made(RANK)), TOTAL)
    assert [name for name in seen if "c10d" in name] == [*expected, "c10d::allreduce_"]


def the_profiler_has_the_calls_and_their_shapes():
    with torch.profiler.profile(record_shapes=True) as profile:
        expected = _make_every_call()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    assert [event.name for event in events if event.name.startswith("c10d::")] == expected
    shapes = {event.name: event.input_shapes for event in events}
    assert shapes["gradbus:allreduce"] == [[6, 5]]
    assert shapes["gradbus:reduce_scatter_single"] == [[12, 5]]


def a_traced_graph_has_the_collective_and_runs_it():
    def largest(tensor):
        dist.all_reduce(tensor := tensor * 2, dist.ReduceOp.MAX)
        return tensor + 1

    graph = make_fx(largest)(made(RANK))
    assert "allreduce" in graph.code
    same(graph(10 * made(RANK)), 20 * torch.maximum(made(0), made(1)) + 1)


def an_exported_program_has_the_collective_and_runs_it():
    class AllReduce(nn.Module):
        def forward(self, tensor):
            return summed(tensor * 2) + 1

    for is_strict in (False, True):
        program = torch.export.export(AllReduce(), (made(RANK),), strict=is_strict)
        assert "all_reduce" in program.graph_module.code
        same(program.module()(10 * made(RANK)), 20 * TOTAL + 1)


def fake_and_meta_tensors_move_no_data():
    import torch.distributed._tools.fake_collectives

    # A real call on one rank alone would leave the ranks out of step.
    if RANK == 0:
        with FakeTensorMode():
            assert summed(torch.ones(1 << 20)).shape == (1 << 20,)
        assert summed(torch.ones(7, device="meta")).is_meta
    same(summed(made(RANK)), TOTAL)


def functional_collectives_work():
    world = dist.group.WORLD
    same(functional.all_reduce(made(RANK), "max", world) + 0, torch.maximum(made(0), made(1)))
    same(functional.all_gather_tensor(made(RANK), 0, world) + 0, torch.cat([made(0), made(1)]))
    same(functional.reduce_scatter_tensor(made(RANK), "sum", 0, world) + 0, TOTAL.chunk(SIZE)[RANK])
    swapped = torch.cat([made(rank).chunk(SIZE)[RANK] for rank in range(SIZE)])
    same(functional.all_to_all_single(made(RANK), None, None, world) + 0, swapped)


class Layer(nn.Linear):
    """Dynamo would pass over one of PyTorch's own."""

    def forward(self, tensor):
        return super().forward(tensor)


def _train_compiled(wrap):
    """DDP rebuilds its buckets in the second step."""
    torch._dynamo.reset()
    layer = Layer(5, 1)
    model = wrap(layer)
    for _ in range(3):
        model.zero_grad()
        model(made(RANK)).sum().backward()
        same(layer.weight.grad, TOTAL.sum(0, keepdim=True) / SIZE)


def ddp_works_inside_and_outside_torch_compile():
    graphs = []

    def compile_with(graph, _inputs):
        graphs.append(graph.code)
        return graph

    _train_compiled(
        lambda layer: torch.compile(DistributedDataParallel(layer), backend=compile_with)
    )
    _train_compiled(
        lambda layer: DistributedDataParallel(torch.compile(layer, backend=compile_with))
    )
    assert ["linear" in graph for graph in graphs] == [True, True], graphs


def inductor_compiles_a_collective_and_ddp():
    compiled = torch.compile(lambda tensor: summed(tensor * 2) + 1, fullgraph=True)
    same(compiled(made(RANK)), 2 * TOTAL + 1)
    _train_compiled(lambda layer: torch.compile(DistributedDataParallel(layer)))


def the_short_all_reduce_is_an_operator_in_a_graph():
    from gradbus.torch import all_reduce_

    other = dist.new_group()

    def twice(tensor):
        all_reduce_(tensor)
        return all_reduce_(tensor * (RANK + 1), "max", other) + 1

    graph = make_fx(twice, tracing_mode="fake")(made(RANK))
    assert graph.code.count("gradbus.all_reduce") == 2
    compiled = torch.compile(twice, fullgraph=True)
    for dtype, run in zip(
        (torch.float32, torch.bfloat16, torch.float16), (compiled, compiled, graph), strict=True
    ):
        with torch.inference_mode():
            own = torch.arange(6, dtype=dtype) + RANK
            total = 2 * torch.arange(6, dtype=dtype) + 1
            same(run(own), 2 * total + 1)
            same(own, total)


def the_short_all_reduce_stays_in_the_graph_of_a_rank_that_ignores_it():
    from gradbus.torch import all_reduce_

    @torch.compile(fullgraph=True)
    def only_the_first_needs_it(tensor):
        total = all_reduce_(tensor * 2)
        return tensor + 1 if RANK else total

    same(only_the_first_needs_it(made(RANK)), made(RANK) + 1 if RANK else 2 * TOTAL)
    dist.barrier()


def _recorded(**settings):
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**settings))["entries"]
    return [entry for entry in entries if entry["profiling_name"].startswith("gradbus:")]


def the_flight_recorder_has_the_calls():
    summed(made(RANK))
    dist.broadcast(made(RANK, (3,), torch.int64), 0)
    first, second = _recorded()[-2:]
    assert (first["profiling_name"], first["input_sizes"]) == ("gradbus:all_reduce", [[6, 5]])
    assert (second["profiling_name"], second["input_dtypes"]) == ("gradbus:broadcast", ["Long"])
    assert second["collective_seq_id"] == first["collective_seq_id"] + 1
    assert first["process_group"] == ("0", "default_pg")
    assert "summed" in [frame["name"] for frame in first["frames"]]
    as_json = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())
    assert as_json["entries"][-1]["profiling_name"] == "gradbus:broadcast"


def the_flight_recorder_shows_a_call_that_hangs():
    if RANK == 1:
        wait_for(flag("looked").exists)
    work = dist.all_reduce(made(RANK, (77,)), async_op=True)
    if RANK == 0:
        assert [[77]] in [entry["input_sizes"] for entry in _recorded(onlyActive=True)]
        flag("looked").touch()
    work.wait()
    assert _recorded()[-1]["state"] == "completed"


def an_execution_trace_has_a_small_call():
    observer = torch.profiler.ExecutionTraceObserver()
    observer.register_callback(str(path := flag(f"trace {RANK}.json")))
    observer.start()
    summed(made(RANK))
    observer.stop()
    observer.unregister_callback()
    assert "c10d::allreduce_" in path.read_text()


main(globals())

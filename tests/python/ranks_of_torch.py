"""The backend's collectives, on three ranks. Each rank works out all ranks' inputs."""

import functools
import itertools
import os
import signal
import threading
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from device import DEVICE, made, put, same
from scenario import RANK, SIZE, flag, main, raises, skip_unless, wait_for
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

import gradbus
import gradbus.torch

RANKS = range(SIZE)
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
MOVED_TYPES = [torch.float32, torch.bool, torch.int16, torch.complex128]
FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

dist.init_process_group("gradbus")


def _call_styles():
    for is_strided, is_async in itertools.product((False, True), repeat=2):
        yield is_strided, functools.partial(_call, is_async)


def _call(is_async, function, *arguments, **named):
    work = function(*arguments, **named, async_op=is_async)
    if is_async:
        work.wait()


def the_short_all_reduce_has_the_same_results():
    folds = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
    for dtype, (op, fold) in itertools.product((*FLOATS, torch.int16), folds.items()):
        inputs = [(torch.arange(12).view(3, 4) % 3 + rank).to(dtype) for rank in RANKS]
        # One rank's tensor is not contiguous, and goes the general way.
        own = put(inputs[RANK].T.contiguous()).T if RANK == 1 else put(inputs[RANK].clone())
        assert gradbus.torch.all_reduce_(own, op) is own
        same(own, functools.reduce(fold, inputs))
    chained = put(torch.ones(1 << 18))
    work = dist.all_reduce(chained, async_op=True)
    if DEVICE.type != "cpu":
        work.wait()
    same(gradbus.torch.all_reduce_(chained, "avg"), torch.full((1 << 18,), float(SIZE)))
    with raises(gradbus.InvalidError, "'mean' is not one of"):
        gradbus.torch.all_reduce_(chained, "mean")
    for backend in ("gloo", "gradbus"):
        pair = dist.new_group([0, 2], backend=backend)
        if RANK != 1:
            assert gradbus.torch.all_reduce_(torch.tensor(RANK + 1.0), group=pair) == 4


def reductions():
    cases = [(dtype, FOLDS) for dtype in FLOATS]
    cases += [(dtype, FOLDS | BITWISE) for dtype in (*INTEGERS, torch.bool)]
    cases += [(torch.complex64, {ReduceOp.SUM: torch.add})]
    for (dtype, folds), (is_strided, call) in itertools.product(cases, _call_styles()):
        for op, fold in folds.items():
            own = functools.partial(made, RANK, (6, 5), dtype, is_strided)
            expected = functools.reduce(fold, [made(rank, dtype=dtype) for rank in RANKS])
            call(dist.all_reduce, tensor := own(), op)
            same(tensor, expected)
            call(dist.reduce, tensor := own(), 1, op)
            same(tensor, expected if RANK == 1 else own())
            call(reduce_scatter_single, part := made(9, (2, 5), dtype, is_strided), own(), op)
            same(part, expected.chunk(SIZE)[RANK])
            part = made(9, (RANK + 1, 5), dtype, is_strided)
            call(dist.reduce_scatter, part, list(own().split([1, 2, 3])), op)
            same(part, expected.split([1, 2, 3])[RANK])


def averages_and_weights():
    dist.all_reduce(tensor := 3 * made(RANK), ReduceOp.AVG)
    same(tensor, sum(made(rank) for rank in RANKS))
    for factor in (RANK / 2, put(torch.tensor([RANK / 2]))):
        dist.all_reduce(tensor := made(RANK), dist._make_nccl_premul_sum(factor))
        same(tensor, sum(made(rank) * rank / 2 for rank in RANKS))
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        dist.all_reduce(tensor := made(RANK, dtype=dtype))
        same(tensor.float(), sum(made(rank) for rank in RANKS).to(dtype).float())
    tensors = [made(RANK, (n,)) for n in (3, 0, 70_000)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    for tensor in tensors:
        same(tensor, sum(made(rank, tensor.shape) for rank in RANKS))


def gathers_into_one_tensor():
    skip_unless(hasattr(dist, "gather_single"), "this PyTorch has no gather_single")
    for dtype, (is_strided, call) in itertools.product(MOVED_TYPES, _call_styles()):
        of = functools.partial(made, dtype=dtype, is_strided=is_strided)
        call(dist.gather_single, of(RANK), whole := of(9, (18, 5)) if RANK == 0 else None, 0)
        assert RANK or torch.equal(whole, torch.cat([of(rank) for rank in RANKS]))


def movements():
    for dtype, (is_strided, call) in itertools.product(MOVED_TYPES, _call_styles()):
        of = functools.partial(made, dtype=dtype, is_strided=is_strided)
        call(dist.broadcast, tensor := of(RANK), 2)
        same(tensor, of(2))
        call(all_gather_single, whole := of(9, (18, 5)), of(RANK))
        same(whole, torch.cat([of(rank) for rank in RANKS]))
        for shapes in ([(6, 5)] * SIZE, [(2,), (0,), (4, 4)]):
            call(
                dist.all_gather, parts := [of(9, shape) for shape in shapes], of(RANK, shapes[RANK])
            )
            for rank in RANKS:
                same(parts[rank], of(rank, shapes[rank]))
        call(dist.gather, of(RANK), parts := [of(9) for _ in RANKS] if RANK == 1 else None, 1)
        for rank, part in enumerate(parts or ()):
            same(part, of(rank))
        call(dist.scatter, tensor := of(9), [of(rank) for rank in RANKS] if RANK == 1 else None, 1)
        same(tensor, of(RANK))
        call(dist.all_to_all_single, whole := of(9), of(RANK))
        same(whole, torch.cat([of(rank).chunk(SIZE)[RANK] for rank in RANKS]))
        whole = of(9, (SIZE * [0, 2, 4][RANK], 5))
        call(dist.all_to_all_single, whole, of(RANK), [[0, 2, 4][RANK]] * SIZE, np.array([0, 2, 4]))
        same(whole, torch.cat([of(rank).split([0, 2, 4])[RANK] for rank in RANKS]))
        parts = [of(9, (rank + 1,)) for rank in RANKS]
        call(dist.all_to_all, parts, [of(10 * RANK + rank, (RANK + 1,)) for rank in RANKS])
        for rank in RANKS:
            same(parts[rank], of(10 * rank + RANK, (rank + 1,)))
        call(dist.barrier)
    whole = made(9, (18, 5))
    whole[6 * RANK : 6 * RANK + 6] = made(RANK)
    all_gather_single(whole, whole[6 * RANK : 6 * RANK + 6])
    same(whole, torch.cat([made(rank) for rank in RANKS]))
    # Before 2.14, PyTorch's function refuses every backend but Gloo.
    dist.monitored_barrier() if torch.__version__ >= "2.14" else dist.group.WORLD.monitored_barrier(
        timedelta(seconds=100)
    )


def coalesced_collectives():
    shapes = ((6, 5), (3,))
    wholes = [made(9, (SIZE * shape[0], *shape[1:])) for shape in shapes]
    with dist._coalescing_manager():
        for whole, shape in zip(wholes, shapes, strict=True):
            all_gather_single(whole, made(RANK, shape))
    parts = [made(9, shape) for shape in shapes]
    with dist._coalescing_manager():
        for part, whole in zip(parts, wholes, strict=True):
            reduce_scatter_single(part, whole)
    lists = [[made(9, shape) for shape in shapes] for _ in RANKS]
    dist.group.WORLD.allgather_coalesced(lists, [made(RANK, shape) for shape in shapes]).wait()
    for index, shape in enumerate(shapes):
        expected = torch.cat([made(rank, shape) for rank in RANKS])
        same(wholes[index], expected)
        same(parts[index], SIZE * made(RANK, shape))
        same(torch.cat([of_rank[index] for of_rank in lists]), expected)


def sparse_sums():
    def sparse(rank, shape):
        rows = torch.tensor([[rank, 4, 4, 0][: 2 * rank]], dtype=torch.int64, device=DEVICE)
        values = made(rank, (2 * rank, *shape[1:]))
        return torch.sparse_coo_tensor(rows, values, shape, check_invariants=True)

    for shape, (_, call) in itertools.product([(6,), (6, 2, 3)], _call_styles()):
        call(dist.all_reduce, tensor := sparse(RANK, shape))
        assert tensor.is_coalesced()
        same(tensor.to_dense(), sum(sparse(rank, shape).to_dense() for rank in RANKS))
        tensor.values().mul_(2)
    dist.all_reduce(tensor := SIZE * sparse(RANK, (6,)), ReduceOp.AVG)
    same(tensor.to_dense(), sum(sparse(rank, (6,)).to_dense() for rank in RANKS))
    with raises(gradbus.MismatchError, r"sparse tensor is \[\d\] of torch.float32"):
        dist.all_reduce(sparse(RANK, (6 + (RANK == 1),)))
    with raises(ValueError, "MAX is unsupported for a sparse tensor"):
        dist.all_reduce(sparse(RANK, (6,)), ReduceOp.MAX)


def objects():
    dist.all_gather_object(found := [None] * SIZE, {"rank": RANK, "text": "x" * 1000 * RANK})
    assert found == [{"rank": rank, "text": "x" * 1000 * rank} for rank in RANKS]
    dist.broadcast_object_list(found := [RANK, (RANK,)], 1)
    assert found == [1, (1,)]
    dist.gather_object(RANK, found := [None] * SIZE if RANK == 2 else None, 2)
    assert found in (None, list(RANKS))
    dist.scatter_object_list(found := [None], ["a", "bb", "ccc"], 0)
    assert found == ["abc"[RANK] * (RANK + 1)]
    if RANK == 0:
        dist.send_object_list(["hello"], 2)
    elif RANK == 2:
        assert dist.recv_object_list(found, 0) == 0
        assert found == ["hello"]


def transfers_in_place():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for _ in range(5):
        tensor = torch.full((3_000_000,), float(RANK))
        pairs = [dist.P2POp(dist.isend, tensor, after), dist.P2POp(dist.irecv, tensor, before)]
        for work in dist.batch_isend_irecv(pairs):
            work.wait()
        assert tensor.eq(before).all()
    matrix = torch.full((4, 2), float(RANK))
    works = [dist.irecv(matrix[:, 0], before), dist.isend(matrix[:, 1], after)]
    assert all(work.wait() for work in works)
    assert matrix.tolist() == [[before, RANK]] * 4
    receiving = dist.irecv(matrix, before)
    with raises(RuntimeError, "a receive that has not been waited for"):
        dist.send(matrix[1], after)
    with raises(RuntimeError, "busy tensor"):
        receiving.wait()


def transfers():
    after, before = (RANK + 1) % SIZE, (RANK - 1) % SIZE
    for dtype, is_strided in itertools.product((torch.float32, torch.bool), (False, True)):
        of = functools.partial(made, shape=(300, 500), dtype=dtype, is_strided=is_strided)
        peers = [(dist.isend, of(RANK), after), (dist.irecv, tensor := of(9), before)]
        for work in dist.batch_isend_irecv([dist.P2POp(*peer) for peer in peers]):
            work.wait()
        same(tensor, of(before))
    works = [dist.isend(made(tag, (tag,)), after, tag=tag) for tag in range(4)]
    for tag in reversed(range(4)):
        dist.recv(tensor := made(9, (tag,)), before, tag=tag)
        same(tensor, made(tag, (tag,)))
    assert all(work.wait() for work in works)
    if RANK == 0:
        senders = [(dist.recv(tensor := made(9), tag=7), tensor) for _ in range(SIZE - 1)]
        assert sorted(sender for sender, _ in senders) == [1, 2]
        for sender, tensor in senders:
            same(tensor, made(sender))
    else:
        dist.send(made(RANK), 0, tag=7)


def groups():
    pair, reverse = dist.new_group([0, 2]), dist.new_group(backend="cpu:gradbus,cuda:gloo")
    if RANK != 1:
        dist.all_reduce(tensor := made(RANK), group=pair)
        same(tensor, made(0) + made(2))
        dist.broadcast(tensor := made(RANK), 2, group=pair)
        same(tensor, made(2))
    dist.all_reduce(tensor := made(RANK), group=reverse)
    same(tensor, sum(made(rank) for rank in RANKS))
    wait_for(dist.group.WORLD.allreduce(tensor).is_completed)
    same(tensor, SIZE * sum(made(rank) for rank in RANKS))
    dist.destroy_process_group(pair)
    dist.destroy_process_group(reverse)


def a_group_counts_its_collectives():
    own = dist.new_group()
    before = own._get_sequence_number_for_group()
    dist.all_reduce(made(RANK), group=own)
    dist.broadcast(made(RANK), 0, group=own)
    assert own._get_sequence_number_for_group() == before + 2


def a_shared_group_splits():
    shared = dist.new_group(backend="cpu:gradbus,cuda:gloo")
    skip_unless(hasattr(shared, "split_group"), "this PyTorch's groups have no split_group")
    part = shared.split_group([1] if RANK == 1 else [0, 2])
    part.broadcast(tensor := made(RANK).cpu(), part.size() - 1).wait()
    same(tensor, made(1 if RANK == 1 else 2).cpu())


def a_split_that_leaves_a_rank_out_is_refused():
    skip_unless(torch.__version__ >= "2.14", "the refusal of a split needs PyTorch 2.14")
    shared = dist.new_group(backend="cpu:gradbus,cuda:gloo")
    with raises(RuntimeError, "leave no rank out"):
        shared.split_group([(RANK + 1) % SIZE])


def groups_take_pytorchs_checks():
    for backend in ("gradbus", "cpu:gradbus,cuda:gloo"):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        checked = dist.new_group(backend=backend)
        dist.set_debug_level(dist.DebugLevel.OFF)
        dist.all_reduce(tensor := made(RANK).cpu(), group=checked)
        dist.broadcast(first := made(RANK).cpu(), 0, group=checked)
        same(tensor + first, sum(made(rank) for rank in (0, *RANKS)).cpu())


def other_backends_work_beside_it():
    for backend in ("gloo", "cpu:gloo,cuda:gradbus"):
        other = dist.new_group(backend=backend)
        work = dist.all_reduce(tensor := made(RANK).cpu(), ReduceOp.MAX, other, async_op=True)
        assert work.wait()
        assert other._get_backend(tensor.device).name() == "gloo"
        same(tensor, functools.reduce(torch.maximum, [made(rank).cpu() for rank in RANKS]))
        dist.destroy_process_group(other)


def a_device_mesh_can_be_made_of_a_world_with_a_device():
    """PyTorch is made to think that it has a GPU."""
    with mock.patch.dict(dist.Backend.backend_capability, gradbus=["cpu", "cuda"]):
        bound = dist.new_group(device_id=torch.device("cuda", 0))
    with (
        mock.patch("torch.distributed.device_mesh._get_default_group", return_value=bound),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.accelerator.is_available", return_value=True),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
    ):
        mesh = init_device_mesh("cpu", (SIZE, 1))
    assert [group.size() for group in mesh.get_all_groups()] == [SIZE, 1]


def a_barrier_waits_for_the_gpu_that_is_named():
    with mock.patch.dict(dist.Backend.backend_capability, gradbus=["cpu", "cuda"]):
        bound = dist.new_group(device_id=torch.device("cuda", 1))
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.current_stream") as stream_of,
    ):
        stream_of.return_value.cuda_stream = 0
        options = dist.BarrierOptions()
        options.asyncOp, options.device = False, torch.device("cpu")
        bound.barrier(options)
        options.device_ids = [2]
        bound.barrier(options)
    asked = dict.fromkeys(call.args for call in stream_of.call_args_list)
    assert list(asked) == [(torch.device("cuda", 1),), (2,)]
    assert stream_of.return_value.record_event.call_count == 2


def a_callback_may_wait_for_another_group():
    other, a, b = dist.new_group(), made(RANK), made(RANK)
    queued = threading.Event()

    def go_on(_future):
        queued.wait()
        dist.all_reduce(a, group=other, async_op=True).wait()

    if RANK != 0:
        wait_for(flag("chained").exists)
        queued.set()
    future = dist.all_reduce(a, async_op=True).get_future().then(go_on)
    last = dist.all_reduce(b, async_op=True)
    queued.set()
    flag("chained").touch()
    future.wait()
    last.wait()
    same(a, SIZE * b)
    same(b, sum(made(rank) for rank in RANKS))


def futures_complete_without_a_wait():
    seen = []
    if RANK != 0:
        wait_for(flag("started").exists)
    work = dist.all_reduce(made(RANK), async_op=True)
    assert RANK != 0 or not work.is_completed()
    flag("started").touch()
    again = functools.partial(dist.all_reduce, async_op=True)
    work.get_future().then(lambda done: seen.extend(again(done.value()[0]).get_future().wait()))
    wait_for(lambda: seen)
    assert work.is_completed()
    same(seen[0], SIZE * sum(made(rank) for rank in RANKS))


def callbacks_and_lists_keep_the_programs_order():
    """Rank 0 adds its callback before the first sum has ended, and the others afterwards."""
    if RANK != 0:
        wait_for(flag("added").exists)
    a, b, c = (made(RANK) * 10**power for power in range(3))
    first, second = dist.all_reduce(a, async_op=True), dist.all_reduce(b, async_op=True)
    if RANK != 0:
        first.wait()
    future = first.get_future().then(lambda _: dist.all_reduce(c))
    pieces = list(made(RANK).chunk(SIZE))
    last = dist.reduce_scatter(part := made(9, (2, 5)), pieces, async_op=True)
    pieces.reverse()
    flag("added").touch()
    for work in (second, future, last):
        work.wait()
    total = sum(made(rank) for rank in RANKS)
    same(torch.stack([a, b, c]), torch.stack([total, 10 * total, 100 * total]))
    same(part, total.chunk(SIZE)[RANK])


def bad_input_is_named_on_every_rank():
    for (bad, own, theirs), (_, call) in itertools.product(
        (
            (
                made(0, dtype=torch.float8_e4m3fnuz),
                "e4m3fnuz is unsupported",
                "unsupported or unknown type",
            ),
            (made(0, (7,)), "passed 7 elements", "passed 7 elements"),
            (made(0, dtype=torch.int32), "passed type i32", "passed type i32"),
        ),
        _call_styles(),
    ):
        with raises(gradbus.Error, own if RANK == 1 else f"rank 1 .*{theirs}"):
            call(dist.all_reduce, bad if RANK == 1 else made(RANK))
    with raises(RuntimeError, "passed 7 elements"):
        dist.all_reduce(made(0, (7 + RANK,)), async_op=True).get_future().wait()
    with raises(ValueError, "BAND is unsupported for torch.float32"):
        dist.all_reduce(made(0), ReduceOp.BAND)
    with raises(gradbus.Error, "sizes or types do not fit" if RANK else "31 elements"):
        all_gather_single(made(0, (90 if RANK else 31,)), made(0))
    with raises(gradbus.MismatchError, "rank 2 sends 2 elements to rank 0, which expects 1"):
        dist.all_to_all([made(0, (1,))] * SIZE, [made(0, (1 + (RANK == 2),))] * SIZE)
    with raises(gradbus.MismatchError, "list of sizes"):
        dist.all_gather(
            [made(0, (n,)) for n in (1 + (RANK == 1), 3, 3)], made(0, (3 if RANK else 1,))
        )
    with raises(gradbus.MismatchError, "rank 1 .*allgather"):
        dist.all_reduce(made(0).to_sparse() if RANK == 1 else made(0))
    if RANK < 2:
        with raises(gradbus.Error, "3 elements"):
            dist.recv(made(0), 0) if RANK else dist.send(made(0, (3,)), 1)
    averages_and_weights()


def timeouts_name_the_late_rank():
    short_timeout = dist.new_group(timeout=timedelta(seconds=100))
    if RANK != 2:
        timeout = timedelta(milliseconds=100 if RANK == 0 else 100_000)
        (
            short_timeout
            if hasattr(short_timeout, "set_timeout")
            else short_timeout._get_backend(DEVICE)
        ).set_timeout(timeout)
        if RANK == 0:
            wait_for(flag("called").exists)
        work = dist.all_reduce(made(RANK), group=short_timeout, async_op=True)
        flag("called").touch()
        with raises(
            TimeoutError, r"for ranks? (1 and )?2.*raise the timeout of init_process_group"
        ):
            work.wait()
    dist.barrier()


def a_blocking_call_has_its_own_timeout():
    own, options = dist.new_group(), dist.AllreduceOptions()
    options.asyncOp, options.timeout = False, timedelta(milliseconds=1)
    if RANK == 0:
        with raises(TimeoutError, "for ranks 1 and 2"):
            own.allreduce([made(0)], options)
    dist.barrier()


def a_monitored_barrier_with_no_time_does_not_wait():
    own = dist.new_group()
    if RANK == 0:
        with raises(TimeoutError, "for ranks 1 and 2"):
            own.monitored_barrier(timedelta(0))
    dist.barrier()


def ctrl_c_releases_a_wait_on_a_future():
    own = dist.new_group()
    if RANK == 0:
        future = dist.all_reduce(made(0), group=own, async_op=True).get_future()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises(KeyboardInterrupt, ""):
            try:
                future.wait()
            except RuntimeError:
                threading.Event().wait(100)
    dist.barrier()


def a_ctrl_c_that_was_caught_is_forgotten():
    with raises(KeyboardInterrupt, ""):
        signal.raise_signal(signal.SIGINT)
    time.sleep(RANK)
    dist.all_reduce(made(0), async_op=True).get_future().wait()


def tensors_share_daemon_memory():
    with gradbus.Client() as client, client.join("own") as group:
        shared = client.zeros(
            (4, 5), torch.bfloat16, DEVICE.index or 0 if DEVICE.type == "cuda" else None
        )
        tensor = torch.from_dlpack(shared)
        assert (tensor.data_ptr(), tensor.dtype) == (shared.address, torch.bfloat16)
        tensor += RANK
        group.allreduce([shared, tensor, torch.nn.Parameter(tensor)][RANK])
        for dtype in (torch.bool, torch.int16, torch.complex64):
            group.allreduce(strided := made(RANK, dtype=dtype).cpu().T)
            same(
                strided.T, functools.reduce(torch.add, [made(n, dtype=dtype) for n in RANKS]).cpu()
            )
    del shared, client, group
    assert (tensor == 3).all()


def a_killed_rank_is_named_and_the_rest_exit():
    dist.barrier()
    if RANK == 2:
        wait_for(lambda: flag("waits 0").exists() and flag("waits 1").exists())
        os.kill(os.getpid(), signal.SIGKILL)
    works = [dist.all_reduce(made(RANK), async_op=True), dist.irecv(made(0), 2)]
    dist.irecv(made(0), 1 - RANK)
    flag(f"waits {RANK}").touch()
    for work in works:
        with raises(gradbus.PeerLostError, r"rank 2\b.* died"):
            work.wait()


def the_interpreter_exits_with_calls_under_way():
    if RANK == 0:
        dist.all_reduce(made(0), async_op=True).get_future().then(lambda _: made(0) + 1)
        dist.isend(made(0), 1)
    dist.irecv(made(0), tag=99)


main(globals())

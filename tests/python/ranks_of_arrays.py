"""The package without PyTorch, on three ranks."""

import array
import asyncio
import functools
import gc
import itertools
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
from scenario import RANK, SIZE, main, mapping_of, raises, wait_for

import gradbus

client = gradbus.Client()
group = client.join()
TOTAL = SIZE * (SIZE + 1) // 2


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__ = inner.__dlpack__


def torch_stays_out():
    assert "torch" not in sys.modules
    assert "gradbus.torch" not in sys.modules


def views_share_the_memory_and_keep_it():
    with gradbus.Client() as own:
        shared = own.zeros((1 << 20, 3), np.float64)
        by_buffer, by_dlpack = np.asarray(shared), np.from_dlpack(shared)
        assert by_buffer.ctypes.data == by_dlpack.ctypes.data == shared.address
        assert (by_dlpack.shape, by_dlpack.dtype) == ((1 << 20, 3), np.float64)
        assert not by_buffer.any()
        address = shared.address
    by_dlpack[-1] = [1, 2, 3]
    del shared, own, by_dlpack
    gc.collect()
    assert by_buffer[-1].tolist() == [1, 2, 3]
    assert "gradbus" in mapping_of(address)
    del by_buffer
    assert "gradbus" not in mapping_of(address)


def any_array_will_do():
    shared = client.zeros(5000, "i32")
    np.asarray(shared)[:] = RANK + 1
    plain = np.full(5000, RANK + 1, np.int32)
    given = [shared, plain, OnlyDLPack(plain)][RANK]
    group.allreduce(given)
    assert (np.asarray(shared if RANK == 0 else plain) == TOTAL).all()
    numbers = array.array("d", [RANK, -RANK])
    group.allreduce(numbers, "max")
    assert numbers.tolist() == [SIZE - 1, 0]
    for dtype in ("float16", "float32", "float64", "int8", "uint8", "uint32", "int64", "uint64"):
        out = np.zeros(3, dtype)
        group.allreduce(np.full(3, 2, dtype), out=out, weight=np.array([RANK + 1], dtype))
        assert (out == 2 * TOTAL).all()


def _of(rank, dtype, is_strided):
    values = np.random.default_rng(rank).integers(2 if dtype is bool else 300, size=(3, 8))
    values = (values * (1 + 2j) if dtype is complex else values).astype(dtype)
    return np.asfortranarray(values.repeat(2, 1))[:, ::2] if is_strided else values


def bool_complex_short_and_strided_arrays_work():
    folds = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
    for dtype, is_strided in itertools.product((bool, complex, np.int16, float), (False, True)):
        of = functools.partial(_of, dtype=dtype, is_strided=is_strided)
        for op in ["sum"] if dtype is complex else folds:
            expected = functools.reduce(folds[op], map(of, range(SIZE)))
            group.allreduce(own := of(RANK), op)
            group.reduce_scatter(of(RANK), row := of(9)[1], op, wait=False).wait()
            assert (own == expected).all() and (row == expected[RANK]).all()
        group.broadcast(own := of(RANK), 1)
        assert (own == of(1)).all()
        group.allgather(of(RANK)[0], own)
        assert (own == [of(rank)[0] for rank in range(SIZE)]).all()
        sending = group.send(of(RANK), (RANK + 1) % SIZE, wait=False)
        group.recv(own, (RANK - 1) % SIZE)
        sending.wait()
        assert (own == of((RANK - 1) % SIZE)).all()
    whole = np.ones(8)
    parts = (whole, whole[::-2], whole[::-2], whole)
    for request in [group.allreduce(part, wait=False) for part in parts]:
        request.wait()
    assert whole.tolist() == [SIZE**2, SIZE**4] * 4
    with raises(ValueError, "'max' is unsupported for complex128"):
        group.allreduce(np.ones(3, complex), "max")


def every_collective_works():
    table = np.arange(SIZE * SIZE * 4).reshape(SIZE, SIZE, 4)
    own, cell, cells = table[RANK], np.zeros(4, int), np.zeros((SIZE, 4), int)
    group.reduce_scatter(own, cell)
    assert (cell == table.sum(0)[RANK]).all()
    group.alltoall(own, out=cells)
    assert (cells == table[:, RANK]).all()
    group.allgather(own[0], cells)
    assert (cells == table[:, 0]).all()
    group.gather(own[1], cells if RANK == 1 else None, root=1)
    assert (cells == table[:, int(RANK == 1)]).all()
    group.scatter(own if RANK == 2 else None, cell, root=2)
    assert (cell == table[2, RANK]).all()
    group.reduce(own, "min", 1, out=cells)
    assert RANK != 1 or (cells == table[0]).all()
    group.broadcast(cell, 1)
    assert (cell == table[2, 1]).all()
    sending = group.send(own[2], (RANK + 1) % SIZE, wait=False)
    group.recv(cell, (RANK - 1) % SIZE)
    sending.wait()
    assert (cell == table[RANK - 1, 2]).all()
    part = group.split(None if RANK == 0 else 5, -RANK)
    assert not part if RANK == 0 else (part.rank, part.parent_rank(0)) == (2 - RANK, 2)
    group.barrier()


def requests_need_no_wait_and_hold_their_arrays():
    for _ in range(100):
        group.allreduce(np.ones(100_000), wait=False)
    last = np.ones(3)
    wait_for(group.allreduce(last, wait=False).done)
    assert (last == SIZE).all()


def a_gradient_set_takes_both_kinds():
    tensors = gradbus.GradientSet(group)
    for name in ("w", "b", "unused"):
        tensors.declare(name, (2, 3))
    tensors.commit()
    tensors.assign("w", np.full((2, 3), RANK + 7, np.float32))
    tensors.broadcast(1)
    inside, outside = np.asarray(tensors.gradient("w")), np.full(12, RANK + 1, np.float32)[::2]
    inside[:] = RANK
    tensors.ready("w")
    tensors.ready("b", outside)
    tensors.finish()
    assert (inside == 1).all()
    assert (outside == 2).all()
    tensors.ready("w")
    tensors.skip("unused")
    tensors.ready("b", outside)
    tensors.wait("b")
    outside += 1
    tensors.finish()
    assert (outside == 3).all()
    value, gradient = tensors.fetch("w", "b@GRAD", joined=True)
    assert np.asarray(value).tolist() == [[8] * 3] * 2 * SIZE
    assert np.asarray(gradient).tolist() == [[2] * 3] * 2 * SIZE
    del tensors
    assert (inside == 1).all()


def bad_input_is_named_on_every_rank():
    read_only = np.ones(4)
    read_only.flags.writeable = False
    for bad, own, theirs in (
        (memoryview(np.ones(8))[::2], "not contiguous", "invalid arguments"),
        (read_only, "read-only", "invalid arguments"),
        ([1.0] * 4, "no array", "invalid arguments"),
        (np.ones(4, np.longdouble), "float128 is unsupported", "unsupported or unknown type"),
        (np.ones(4, ">f8"), "unsupported", "unsupported or unknown type"),
    ):
        with raises(
            *((ValueError, own) if RANK == 1 else (gradbus.MismatchError, f"rank 1 .*{theirs}"))
        ):
            group.allreduce(bad if RANK == 1 else np.ones(4))
    with raises(gradbus.MismatchError, r"rank 2 \(pid \d+\) passed 5 elements"):
        group.allreduce(np.ones(4 + (RANK == 2)))
    with raises(gradbus.InvalidError, "do not fit"):
        group.allgather(np.ones(4), np.ones(5))
    with raises(gradbus.InvalidError, "root 4294967296"):
        group.broadcast(np.ones(4), 1 << 32)
    if RANK < 2:
        with raises(gradbus.Error, "rank 0" if RANK else "not contiguous"):
            group.recv(np.ones(4), 0) if RANK else group.send(memoryview(np.ones(8))[::2], 1)
    with raises(gradbus.NoMemoryError, "limit"):
        client.zeros(1 << 39)
    any_array_will_do()


def each_status_has_a_class():
    header = (Path(__file__).parents[2] / "include/gradbus.h").read_text()
    statuses = {int(number) for number in re.findall(r"GRADBUS_E\w+ = (-\d+)", header)}
    assert {getattr(gradbus, name).status for name in dir(gradbus) if name.endswith("Error")} == {
        0,
        *statuses,
    }
    with client.join("late") as late:
        with raises(TimeoutError, "ranks 1 and 2"):
            late.barrier(timeout=0.05) if RANK == 0 else wait_for(late.check)
        group.barrier()
    with raises(gradbus.InvalidError, "closed"):
        late.barrier()


def other_threads_run_and_ctrl_c_is_answered():
    own = client.join("interrupted")
    if RANK == 0:
        # The timer's thread needs the GIL.
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises(KeyboardInterrupt, ""):
            own.barrier()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises(KeyboardInterrupt, ""):
            client.join("incomplete")
    else:
        with raises(gradbus.AbortedError, "rank 0 .* interrupted"):
            wait_for(own.check)
    group.barrier()


def a_forked_child_does_no_harm():
    shared = np.asarray(client.zeros(4))
    if (child := os.fork()) == 0:
        with raises(gradbus.InvalidError, "forked child"):
            group.barrier()
        del shared
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    group.allreduce(shared)


def asyncio_awaits_requests_while_other_tasks_run():
    async def total(index):
        values = np.asarray(client.zeros(1000)) if index % 2 else np.zeros(1000, np.float32)
        values += index * (RANK + 1)
        await group.allreduce(values, wait=False, channel=index % 3)
        return values[-1]

    async def all_of_them():
        if RANK:
            await asyncio.to_thread(group.barrier, channel=4)
        totals = asyncio.gather(*map(total, range(50)))
        if not RANK:
            await asyncio.sleep(0)
            assert not totals.done()
            await group.barrier(channel=4, wait=False)
        assert await totals == [index * TOTAL for index in range(50)]
        with raises(gradbus.MismatchError, "rank 0"):
            await group.allreduce(np.ones(1 + (RANK == 0)), wait=False)

    asyncio.run(all_of_them())


def a_cancelled_await_leaves_the_call_to_go_on():
    async def cancel_and_await_again(request):
        if not RANK:
            with raises(TimeoutError, ""):
                await asyncio.wait_for(request, 0.01)
            group.barrier(channel=4)
        # Another thread frees it, so the descriptor may never be seen to be readable.
        threading.Thread(target=request.wait).start()
        await request

    values = np.ones(3)
    if RANK:
        group.barrier(channel=4)
    asyncio.run(cancel_and_await_again(group.allreduce(values, wait=False)))
    assert values.tolist() == [SIZE] * 3


def the_interpreter_exits_with_calls_under_way():
    if RANK == 0:
        group.allreduce(np.ones(1 << 20), wait=False)
        threading.Thread(target=_wait_quietly, daemon=True).start()
    else:
        with raises(gradbus.Error, "rank 0"):
            wait_for(group.check)


def _wait_quietly():
    with raises(gradbus.Error, ""):
        group.barrier(channel=1)


main(globals())

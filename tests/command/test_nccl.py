"""The NCCL shim, under a program that was built for the real library."""

import re
import shutil
import socket
import struct

import pytest
from tools import BUILD, GRADBUS, GRADBUSD, WRONG_INPUT, finish, read_until, run, wait_for

SHIM = BUILD / "lib/libgradbus-nccl.so"
PROGRAM = BUILD / "tests/nccl/nccl_program"
IS_SANITIZED = SHIM.exists() and "libasan" in run("ldd", SHIM)
PRELOAD = {} if IS_SANITIZED else {"LD_PRELOAD": BUILD / "lib/gradbus/preload/libnccl.so.2"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="NCCL is not installed")


@pytest.fixture(autouse=True)
def _stay_on_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")


@pytest.fixture(params=["host", "gpu"])
def memory(request, monkeypatch):
    """The GPU is the simulator's."""
    if request.param == "gpu":
        monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "tests/cudasim"))
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


def exports(library):
    return set(re.findall(r" [TW] (\w+)", run("nm", "-D", "--defined-only", library)))


@pytest.mark.plain_build
def test_it_exports_all_that_the_real_library_does_and_only_such_names():
    real = re.search(r"libnccl.so.2 => (\S+)", run("ldd", PROGRAM))[1]
    assert "ncclAllReduce" in exports(real)
    assert exports(real) <= exports(SHIM)
    assert all(re.match("p?nccl", name) for name in exports(SHIM))


def test_the_unique_id_is_enough_for_ranks_that_share_a_gpu_or_have_none(memory, start, folder):
    ranks = [start(PROGRAM, memory, "all", folder / "id", rank, 3, **PRELOAD) for rank in range(3)]
    assert [finish(rank) for rank in ranks] == [f"rank {n}: all is right\n" for n in range(3)]


@pytest.mark.parametrize("memory", ["gpu"], indirect=True)
def test_the_results_are_the_same_when_the_ranks_reduce(memory, start, folder):
    command = [PROGRAM, memory, "one-rank-a-process", folder / "id"]
    ranks = [start(*command, n, 3, GRADBUS_GPU_ENGINE="ranks", **PRELOAD) for n in range(3)]
    assert [finish(rank) for rank in ranks] == [f"rank {n}: all is right\n" for n in range(3)]


def test_the_survivors_of_a_death_are_told_and_shrink(memory, start, folder):
    ranks = [start(PROGRAM, memory, "death", folder / "id", n, 3, **PRELOAD) for n in range(3)]
    finish(ranks.pop(), status=-9)
    assert all("all is right" in finish(rank) for rank in ranks)


def test_the_unique_id_is_enough_on_several_machines(network, start, folder):
    variables = PRELOAD | NO_GPU | {"NCCL_SOCKET_IFNAME": "eth"}
    ranks = [
        start(*network[node].inside, PROGRAM, "host", "nodes", folder / "id", rank, 4, **variables)
        for rank, node in enumerate([1, 0, 1, 2])
    ]
    assert all("all is right" in finish(rank) for rank in ranks)
    assert network[2].payload_sent() > 100_000


@pytest.fixture
def start_rank(start, folder):
    def start_one(scenario, rank, size, before=(), **variables):
        command = [*before, PROGRAM, "host", scenario, folder / "id", rank, size]
        return start(*command, **PRELOAD | NO_GPU | variables)

    return start_one


@pytest.mark.plain_build
def test_the_program_notices_a_wrong_sum(start_rank):
    ranks = [start_rank("all", rank, 2, LD_PRELOAD=f"{WRONG_INPUT} {SHIM}") for rank in range(2)]
    assert "is wrong" in "".join(finish(rank, status=1) for rank in ranks)


def test_a_communicator_that_does_not_form_names_the_programs_line(start_rank):
    alone = start_rank("all", 0, 2, GRADBUS_TIMEOUT=2)
    assert "to join; rank 0 waits at program.c:" in finish(alone, status=1)


def test_only_gradbus_timeout_ends_the_wait_for_a_late_rank(start_rank, folder):
    ranks = [start_rank("late", rank, 2, GRADBUS_TIMEOUT="") for rank in range(2)]
    assert all("all is right" in finish(rank) for rank in ranks)
    (folder / "id").unlink()
    ranks = [start_rank("late", rank, 2, GRADBUS_TIMEOUT="10min") for rank in range(2)]
    output = finish(ranks[0], status=1)
    assert "rank 0 waits at program.c:" in output
    assert "raise GRADBUS_TIMEOUT" in output


def test_an_id_is_of_no_use_once_its_communicator_has_formed(start_rank):
    ranks = [start_rank("ids", rank, 2) for rank in range(2)]
    for rank in ranks:
        read_until(rank, "formed")
    for rank, size in ((1, 2), (2, 3)):
        assert "admits no more ranks" in finish(start_rank("ids", rank, size), status=1)
    assert all("all is right" in finish(rank) for rank in ranks)


def test_an_id_admits_each_rank_once_and_nobody_who_lacks_it(start_rank, folder):
    first = start_rank("ids", 0, 3)
    duplicates = [start_rank("ids", 1, 3) for _ in range(2)]
    refused = wait_for(
        lambda: [duplicate for duplicate in duplicates if duplicate.poll() is not None]
    )[0]
    assert "rank 1 has used this unique id already" in finish(refused, status=1)
    duplicates.remove(refused)
    assert "gave a size of 4" in finish(start_rank("ids", 3, 4), status=1)

    (port,) = struct.unpack_from("!H", (folder / "id").read_bytes(), 26)
    for noise in (b"GET / HTTP/1.0\r\n\r\n", bytes(88)):
        with socket.create_connection(("127.0.0.1", port)) as outsider:
            outsider.sendall(noise)
            assert outsider.recv(1024) == b""
    for rank in [start_rank("ids", 2, 3), first, *duplicates]:
        read_until(rank, "formed")


def test_an_id_does_not_hold_its_clusters_key(start_rank, folder):
    wrapper = folder / "gradbusd"
    wrapper.write_text(f'#!/bin/sh\necho "$GRADBUS_KEY" >{folder}/key\nexec {GRADBUSD} "$@"\n')
    wrapper.chmod(0o755)
    for rank in [start_rank("ids", rank, 2, GRADBUS_DAEMON=wrapper) for rank in range(2)]:
        read_until(rank, "formed")
    key = bytes.fromhex((folder / "key").read_text().partition(":")[2])
    assert len(key) == 32
    assert key[:8] not in (folder / "id").read_bytes()


def test_a_rank_that_cannot_meet_the_ids_maker_is_told(start_rank, start_daemon, folder, key, port):
    asks = {"GRADBUS_COORDINATOR": f"127.0.0.1:{port}", "GRADBUS_KEY_FILE": key}
    maker = start_rank("ids", 0, 2)
    assert "maker did not" in finish(start_rank("ids", 1, 2, **asks), status=1)
    maker.kill()
    maker.wait()
    assert "has ended" in finish(start_rank("ids", 1, 2), status=1)

    (folder / "id").unlink()
    on = [
        {"GRADBUS_EMBEDDED": 0, "GRADBUS_SOCKET": start_daemon(socket=folder / name).socket}
        for name in "ab"
    ]
    maker = start_rank("nodes", 0, 2, **on[0])
    assert "does not use that daemon" in finish(start_rank("nodes", 1, 2, **on[1]), status=1)
    assert "all is right" in finish(start_rank("nodes", 1, 2, **on[0]))


@pytest.mark.plain_build
@pytest.mark.parametrize("flags", [[], ["--local-nodes", 2]])
def test_run_preloads_it_but_not_into_the_daemons(memory, flags, folder):
    scenario = "nodes" if flags else "all"
    output = run(
        GRADBUS, "run", "--preload", "-n", 3, *flags, PROGRAM, memory, scenario, folder / "id"
    )
    assert output.count("all is right") == 3
    assert output.count("gradbus: took over NCCL\n") == 1


@pytest.mark.plain_build
def test_preload_reaches_the_ranks_of_another_launcher(memory, folder):
    rank = f'exec {PROGRAM} {memory} all {folder}/id "$PMI_RANK" 3'
    output = run(GRADBUS, "preload", "--", "mpiexec.mpich", "-n", 3, "sh", "-c", rank)
    assert output.count("all is right") == 3
    assert "gradbus: took over NCCL\n" in output


@pytest.mark.plain_build
def test_preload_passes_on_the_exit_status_and_names_what_it_cannot_run():
    run(GRADBUS, "preload", "sh", "-c", "exit 7", status=7)
    assert "cannot run no-launcher" in run(GRADBUS, "preload", "no-launcher", status=127)
    assert "there is no command" in run(GRADBUS, "preload", "--", status=2)


@pytest.mark.plain_build
def test_a_program_that_opens_nccl_by_itself_gets_the_shim():
    code = "import ctypes; print(hasattr(ctypes.CDLL('libnccl.so.2'), 'gradbus_connect'))"
    assert (
        run(GRADBUS, "run", "--preload", "-n", 1, shutil.which("python3"), "-c", code) == "True\n"
    )

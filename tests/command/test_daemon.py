"""gradbusd as an administrator starts and stops it."""

import os
import signal
import socket
import struct
from pathlib import Path

import pytest
from tools import (
    BUILD,
    GRADBUS,
    GRADBUSD,
    PROBE,
    after_mounting,
    finish,
    needs_root,
    read_until,
    run,
    unshare,
    wait_for,
)


def works(daemon):
    output = run(GRADBUS, "run", "-n", 2, PROBE, "who", GRADBUS_SOCKET=daemon.socket)
    return output.count("sum 2") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_cleanly(start_daemon, start, folder, number):
    daemon = start_daemon()
    rank = start(PROBE, "loop", GRADBUS_SOCKET=daemon.socket)
    read_until(rank, "looping")
    daemon.send_signal(number)
    finish(daemon)
    assert "GRADBUS_EDAEMON_LOST" in finish(rank, 1)
    assert not list(folder.iterdir())


def test_a_stale_socket_does_not_stop_a_start(start_daemon):
    for _ in range(5):
        daemon = start_daemon()
        daemon.kill()
        daemon.wait()
        assert daemon.socket.is_socket()
    assert works(start_daemon())


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_second_daemon_on_a_live_socket_is_refused(start_daemon, is_stopped):
    daemon = start_daemon()
    if is_stopped:
        daemon.send_signal(signal.SIGSTOP)
    assert "already listening" in run(GRADBUSD, "--socket", daemon.socket, status=1)
    daemon.send_signal(signal.SIGCONT)
    assert works(daemon)


def test_of_daemons_that_start_at_once_exactly_one_stays(start, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
        stale.bind(str(folder / "socket"))
    daemons = [start(GRADBUSD, "--socket", folder / "socket") for _ in range(6)]
    lines = [read_until(daemon, "listening") for daemon in daemons]
    assert sum("already" not in line for line in lines) == 1


def test_a_file_at_the_sockets_path_is_left_alone(folder):
    (folder / "notes").write_text("precious")
    assert "not a socket" in run(GRADBUSD, "--socket", folder / "notes", status=1)
    assert (folder / "notes").read_text() == "precious"


@pytest.mark.parametrize("denial", ["no-uring", "no-enter"])
def test_it_falls_back_to_epoll_and_says_why(start_daemon, folder, denial):
    daemon = start_daemon(before=[PROBE, denial])
    assert "using epoll, since io_uring is not available: Operation not permitted" in daemon.log
    assert works(daemon)
    only_io_uring = [GRADBUSD, "--loop=io_uring", "--socket", folder / "other"]
    assert "cannot use io_uring" in run(PROBE, denial, *only_io_uring, status=1)


@pytest.mark.parametrize("denial", ["no-uring", "no-enter"])
def test_a_rank_without_io_uring_still_learns_of_its_death(start_daemon, start, denial):
    daemon = start_daemon()
    job = [GRADBUS, "run", "-n", 2, "--keep-going", PROBE, denial, PROBE, "loop"]
    ranks = start(*job, GRADBUS_SOCKET=daemon.socket)
    stopped, sleeper = (int(read_until(ranks, "looping").split()[-1]) for _ in range(2))
    os.kill(stopped, signal.SIGSTOP)
    wait_for(lambda: "(sleeping)" in Path(f"/proc/{sleeper}/status").read_text())
    daemon.kill()
    read_until(ranks, "GRADBUS_EDAEMON_LOST")
    os.kill(stopped, signal.SIGKILL)


@pytest.mark.plain_build
def test_it_answers_others_while_a_channel_gets_its_pages(start_daemon, start, folder):
    slow, reached = folder / "slow", folder / "reached"
    slow.touch()
    settings = [f"SLOW_PAGES={slow}", f"SLOW_PAGES_REACHED={reached}"]
    daemon = start_daemon(before=["env", f"LD_PRELOAD={BUILD}/tests/libslow_pages.so", *settings])
    job = start(PROBE, "who", GRADBUS_SOCKET=daemon.socket, GRADBUS_JOB="first")
    wait_for(reached.exists)
    assert "first" in run(GRADBUS, "status", GRADBUS_SOCKET=daemon.socket)
    slow.unlink()
    assert "sum 1" in finish(job)


@pytest.mark.parametrize(
    "flags", [["--nonsense"], ["--socket"], ["--engines=0"], ["--memory-limit=lots"], ["extra"]]
)
def test_wrong_usage_exits_with_2(flags):
    assert flags[0].split("=")[0] in run(GRADBUSD, *flags, status=2)


def test_a_version_mismatch_names_both_versions_and_the_way_out(start, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as future:
        future.bind(str(folder / "socket"))
        future.listen()
        rank = start(PROBE, GRADBUS_SOCKET=folder / "socket")
        with future.accept()[0] as connection:
            magic, _, newest = struct.unpack_from("III", connection.recv(4096))
            connection.send(struct.pack("IIIIii512s", magic, 99, 99, 0, -8, 1, b""))
            output = finish(rank, 1)
    assert "GRADBUS_EUNSUPPORTED" in output
    assert f"speaks protocol {newest}, and the daemon at {folder}/socket speaks 99" in output
    assert "GRADBUS_EMBEDDED=1" in output


def test_a_client_does_not_wait_for_ever_on_a_stopped_daemon(start_daemon):
    daemon = start_daemon()
    daemon.send_signal(signal.SIGSTOP)
    output = run(PROBE, status=1, GRADBUS_SOCKET=daemon.socket, GRADBUS_TIMEOUT=0.1)
    assert "did not answer" in output


def test_a_clients_text_is_inert_in_the_log(start_daemon, start):
    daemon = start_daemon()
    names = {"GRADBUS_SOCKET": daemon.socket, "GRADBUS_JOB": "a\x1b[2J\nb", "GRADBUS_WORLD_SIZE": 2}
    ranks = [start(PROBE, "loop", GRADBUS_RANK=n, GRADBUS_TIMEOUT=12, **names) for n in range(2)]
    read_until(ranks[1], "looping")
    ranks[1].send_signal(signal.SIGSTOP)
    warning = read_until(daemon, "warning")
    assert 'job "a\\x1b[2J\\x0ab": allreduce #' in warning
    assert f"for rank 1 (pid {ranks[1].pid})" in warning


@pytest.mark.plain_build
def test_running_out_of_descriptors_refuses_clients_and_passes(start_daemon, start):
    daemon = start_daemon(before=["prlimit", "--nofile=32:32"])
    clients = []
    while True:
        clients.append(start(PROBE, "wait", GRADBUS_SOCKET=daemon.socket))
        line = clients[-1].stdout.readline()
        if "waiting" not in line:
            break
    assert "GRADBUS_ELIMIT" in line
    for client in clients[:-1]:
        finish(client)
    assert works(daemon)


def test_a_small_dev_shm_gives_an_error_only_for_the_posix_backing(start_daemon):
    daemon = start_daemon(before=after_mounting("mount -t tmpfs -o size=64m none /dev/shm"))
    steps = [f"alloc={100 << 20}", f"posix={1 << 20}", f"posix={100 << 20}"]
    output = run(PROBE, *steps, status=1, GRADBUS_SOCKET=daemon.socket)
    assert output.count("allocated") == 2
    assert "GRADBUS_ENOMEM: cannot reserve 100 MiB: /dev/shm is full" in output


def test_the_cgroups_limits_are_kept(start_daemon):
    files = {"memory.max": 400 << 20, "memory.current": 300 << 20, "cpu.max": "50000 100000"}
    writes = [f"echo {value} >/sys/fs/cgroup/{name}" for name, value in files.items()]
    daemon = start_daemon(before=after_mounting("mount -t tmpfs none /sys/fs/cgroup", *writes))
    assert "1 engines, at most 300 MiB" in daemon.log
    output = run(PROBE, f"alloc={90 << 20}", status=1, GRADBUS_SOCKET=daemon.socket)
    assert "90 MiB were asked for, but only 75 MiB of the daemon's cgroup memory limit" in output


@pytest.mark.plain_build
def test_ranks_in_separate_containers_need_only_the_socket(start_daemon):
    daemon = start_daemon()
    container = unshare("--pid", "--fork", "--ipc", "--net", "--mount-proc")
    inside = ["sh", "-c", f"mount -t tmpfs -o size=4k none /dev/shm && {PROBE} who"]
    output = run(GRADBUS, "run", "-n", 3, *container, *inside, GRADBUS_SOCKET=daemon.socket)
    assert output.count("sum 3") == 3


@pytest.mark.plain_build
@needs_root
def test_users_are_kept_apart(start_daemon, start, folder, as_user):
    other = as_user(65534, PROBE)
    names = {"GRADBUS_SOCKET": start_daemon("--backing=posix").socket, "GRADBUS_JOB": "same"}
    read_until(start(PROBE, "who", "wait", **names), "waiting")
    output = run(*other, "who", "posix=1", status=1, **names)
    assert "rank 0 of 1 sum 1" in output
    assert "GRADBUS_EDENIED" in output

    for address in (folder / "private", f"@{folder}"):
        start_daemon("--socket-mode=600", socket=address)
        assert "GRADBUS_EDENIED" in run(*other, status=1, GRADBUS_SOCKET=address)

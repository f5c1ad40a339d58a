"""Each allocation and system call that sets something up fails in turn, once.

That must be survived, or reported with its cause, and nothing may leak. The tests take a sample of
the calls, which TEST_SEED shifts; TEST_EVERY_CALL=1 takes them all.
"""

import os
import shlex
import signal
import uuid

import pytest
from scripted import read_status, together
from shortage import (
    ACCUMULATOR,
    CAUSE,
    GROUPS,
    await_released,
    charges,
    held_resources,
    require_clear_cause,
    run_workload,
    stop,
    sweep,
)
from tools import GRADBUSD, admitted, is_gone, own_processes, wait_for

pytestmark = pytest.mark.plain_build
# A node that has no memory even to say so is given up after twice this.
LIMIT = "3s"
LINGERING = (*ACCUMULATOR, "linger")


def read_until_any(process, *texts):
    """Returns what it has printed up to one of the texts, or its end."""
    lines = ""
    while not any(text in lines for text in texts) and (line := process.stdout.readline()):
        lines += line
    return lines


def has_started(daemon, awaited):
    log = read_until_any(daemon, awaited)
    if awaited not in log:
        assert daemon.wait() == 1, log
        assert CAUSE.search(log), log
    return awaited in log


@pytest.mark.parametrize(
    ("steps", "only", "stride"),
    [(GROUPS, "", 19), (GROUPS, "sendmsg", 7), (GROUPS, "recvmsg", 2), (ACCUMULATOR, "", 13)],
    ids=["groups", "messages", "descriptors", "accumulator"],
)
def test_a_shortage_in_the_library(start, start_daemon, steps, only, stride):
    daemon = start_daemon()
    sockets = [daemon.socket] * 2
    held = held_resources(daemon)

    def trial(shortage):
        shortage.begin()
        require_clear_cause(run_workload(start, sockets, steps, shortage.before))
        await_released(daemon, held, {})

    sweep(trial, stride, only)


def test_a_shortage_while_the_library_starts_a_daemon(start):
    def trial(shortage):
        shortage.begin()
        require_clear_cause(
            run_workload(start, [""], ["connect"], shortage.before, job=uuid.uuid4().hex)
        )

    sweep(trial, 2)


@pytest.mark.parametrize(
    ("steps", "flags", "only", "stride"),
    [
        (GROUPS, [], "", 59),
        (GROUPS, ["--loop=epoll", "--backing=posix"], "", 101),
        (GROUPS, [], "sendmsg", 11),
        (LINGERING, [], "", 41),
        (LINGERING, [], "send", 3),
    ],
    ids=["groups", "epoll-posix", "messages", "accumulator", "doorbell"],
)
def test_a_shortage_in_a_daemon_that_serves(
    start, start_daemon, scripted_ranks, steps, flags, only, stride
):
    def trial(shortage):
        daemon = start_daemon(*flags, before=shortage.before)
        (bystander,) = scripted_ranks("bystander", daemon)
        sockets = [daemon.socket] * 2
        held, charged = held_resources(daemon), charges(daemon)
        shortage.begin()
        failures = run_workload(start, sockets, steps)
        shortage.end()
        await_released(daemon, held, charged)
        assert run_workload(start, sockets, steps) == ""
        together([bystander], "join world", "sum 1000")
        with bystander.process:
            bystander.end()
        require_clear_cause(failures, stop(daemon))

    sweep(trial, stride, only)


@pytest.mark.parametrize(
    ("loop", "only", "stride"),
    [("auto", "", 19), ("epoll", "", 23), ("auto", "send", 3), ("auto", "getsockname", 1)],
)
def test_a_shortage_while_a_daemon_starts(start, folder, key, loop, only, stride):
    (folder / "conf").write_text(
        f"[daemon]\nloop = {loop}\nmetrics = 127.0.0.1:0\n[user {os.geteuid()}]\ngroups = 99\n"
        f"[cluster]\nlisten = 127.0.0.1:0\nkey-file = {key}\n"
    )
    socket = folder / "socket"

    def trial(shortage):
        shortage.begin()
        daemon = start(*shortage.before, GRADBUSD, "--socket", socket, "--config", folder / "conf")
        if has_started(daemon, "admitted"):
            shortage.end()
            assert run_workload(start, [socket], ["connect", "join", "alloc"]) == ""
            stop(daemon)
        # Without its inode, a daemon cannot tell its socket from a successor's.
        assert not socket.exists() or shortage.control.failed.startswith(b"stat ")
        socket.unlink(missing_ok=True)

    sweep(trial, stride, only)


def test_a_shortage_while_a_jobs_own_daemon_starts(start, folder, monkeypatch):
    wrapper = folder / "wrapper"
    wrapper.touch(0o755)
    monkeypatch.setenv("GRADBUS_DAEMON", str(wrapper))
    monkeypatch.setenv("GRADBUS_LOG", str(folder / "log"))

    def trial(shortage):
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*shortage.before, str(GRADBUSD)])} "$@"')
        shortage.begin()
        failures = run_workload(start, [""], ["connect"], job=uuid.uuid4().hex)
        shortage.end()
        for pid in own_processes("gradbusd"):
            os.kill(pid, signal.SIGTERM)
            wait_for(lambda pid=pid: is_gone(pid))
        require_clear_cause(failures)

    sweep(trial, 7)


def test_a_shortage_during_a_reload_keeps_the_old_settings(start, start_daemon, folder):
    def write(megabytes, metrics):
        (folder / "conf").write_text(
            f"[daemon]\nmemory-limit = {megabytes}M\n{metrics}\n"
            f"[user {os.geteuid()}]\nhost-memory = {megabytes}M\n"
        )

    def trial(shortage):
        write(50, "")
        daemon = start_daemon("--config", folder / "conf", before=shortage.before)
        write(60, "metrics = 127.0.0.1:0")
        shortage.begin()
        daemon.send_signal(signal.SIGHUP)
        log = read_until_any(daemon, "reloaded", "kept the old settings")
        shortage.end()
        assert "reloaded" in log or CAUSE.search(log), log
        (found,) = read_status(daemon)["daemons"]
        limits = {found["host_memory"]["limit"], found["users"][0]["host_memory"]["limit"]}
        assert limits == {(60 if "reloaded" in log else 50) << 20}
        assert run_workload(start, [daemon.socket], ["connect", "join", "alloc"]) == ""
        stop(daemon)

    sweep(trial, 7)


@pytest.mark.parametrize(
    ("victim", "steps", "only", "stride"),
    [
        ("coordinator", GROUPS, "", 199),
        ("other", GROUPS, "", 211),
        ("coordinator", LINGERING, "", 173),
        ("other", LINGERING, "", 127),
        ("other", GROUPS[:3], "dlopen", 1),
    ],
    ids=[
        "coordinator-groups",
        "other-groups",
        "coordinator-accumulator",
        "other-accumulator",
        "openssl",
    ],
)
def test_a_shortage_while_two_daemons_link(start, start_node, victim, steps, only, stride):
    def trial(shortage):
        before = {victim: shortage.before}
        first = start_node(
            "a", "--listen=127.0.0.1:0", before=before.get("coordinator", ()), limit=LIMIT
        )
        admitted(first)
        shortage.begin()
        second = start_node("b", first.join, before=before.get("other", ()), limit=LIMIT)
        if not has_started(second, "admitted"):
            stop(first)
            return
        sockets = [first.socket, second.socket]
        failures = run_workload(start, sockets, steps)
        shortage.end()
        for node in (first, second):
            wait_for(lambda node=node: not charges(node))
        assert run_workload(start, sockets, steps, job="next") == ""
        require_clear_cause(failures, stop(second) + stop(first))

    sweep(trial, stride, only)


def test_a_daemon_outlives_each_allocation_for_a_group_between_nodes(start, start_node):
    def trial(shortage):
        first = admitted(start_node("a", "--listen=127.0.0.1:0", before=shortage.before))
        second = admitted(start_node("b", first.join))
        shortage.begin()
        failures = run_workload(start, [first.socket, second.socket], ["connect", "join"])
        require_clear_cause(failures, stop(second) + stop(first))

    sweep(trial, 2, "calloc")

"""What the monitor shows to whom, and what it does not trust: users, daemons and readers."""

import contextlib
import json
import re
import socket
import struct

import pytest
from scripted import (
    ESCAPED,
    HOSTILE,
    ScriptedRank,
    await_stall,
    is_inert,
    only_job,
    read_status,
    together,
)
from tools import (
    GRADBUS,
    PROBE,
    ROOT,
    SCRIPTED_RANK,
    enter,
    finish,
    needs_root,
    run,
    unshare,
    wait_for,
)

MAGIC, JOB_BYTES = 0x73756267, 128
VERSION = int(re.findall(r"WIRE_VERSION = (\d+)", (ROOT / "proto/wire.h").read_text())[0])


@pytest.mark.plain_build
@needs_root
def test_a_user_sees_only_their_own_jobs_and_root_sees_all(start_daemon, scripted_ranks, as_user):
    daemon = start_daemon()
    for uid in (1001, 1002):
        for job in ("ended", "live"):
            ranks = together(
                scripted_ranks(f"{job}-of-{uid}", daemon, command=as_user(uid, SCRIPTED_RANK)),
                "join world",
                "sum 1",
            )
            if job == "ended":
                ranks[0].end()
    wait_for(lambda: len(read_status(daemon)["ended"]) == 2)
    for command in (["status", "--all"], ["status", "--json"], ["top", "-n", 1], ["trace"]):
        own = run(*as_user(1001, GRADBUS), *command, GRADBUS_SOCKET=daemon.socket)
        assert "live-of-1001" in own
        assert "of-1002" not in own
        assert "live-of-1002" in run(GRADBUS, *command, GRADBUS_SOCKET=daemon.socket)
    assert [
        user["uid"] for user in read_status(daemon, as_user(1001, GRADBUS))["daemons"][0]["users"]
    ] == [1001]


@pytest.mark.plain_build
@needs_root
def test_root_may_look_at_a_users_own_daemon_but_not_use_it(start, as_user):
    daemon = as_user(1001, GRADBUS.with_name("gradbusd"))[-1]
    rank = ScriptedRank(
        start(
            *unshare("--net"),
            *as_user(1001, SCRIPTED_RANK),
            GRADBUS_JOB="hers",
            GRADBUS_DAEMON=daemon,
        )
    )
    inside = enter(rank, "--net")
    (found,) = [
        each
        for each in json.loads(run(*inside, GRADBUS, "status", "--json"))["daemons"]
        if each["is_private"]
    ]
    assert [(job["name"], job["uid"]) for job in found["jobs"]] == [("hers", 1001)]
    assert "GRADBUS_EDENIED" in run(*inside, PROBE, status=1, GRADBUS_SOCKET=found["socket"])
    assert "hers" not in run(*inside, *as_user(1002, GRADBUS), "status")
    assert "serves only user 1001" in run(
        *inside, *as_user(1002, GRADBUS), "status", "--socket", found["socket"], status=1
    )


def test_users_text_stays_inert(start_daemon, scripted_ranks):
    daemon = start_daemon()
    one_line = HOSTILE.replace("\n", "")
    ranks = together(scripted_ranks(HOSTILE, daemon, daemon), f"join {one_line}")
    assert ranks[0].ask("start 1") == ranks[1].ask(f"enrol {one_line}") == "done"
    assert ESCAPED.replace(r"\x0a", "") in await_stall(daemon)["text"]
    assert only_job(daemon)["name"] == ESCAPED
    assert ranks[1].ask(f"abort {one_line}") == "done"
    wait_for(lambda: only_job(daemon)["failure"])
    for command in (
        ["status", "--job", HOSTILE],
        ["status", "--json"],
        ["top", "-n", 1],
        ["trace"],
    ):
        output = run(GRADBUS, *command, GRADBUS_SOCKET=daemon.socket, LC_ALL="C.UTF-8")
        assert is_inert(output)
        assert "x1b[2J" in output


@contextlib.contextmanager
def fake_daemon(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(path))
        listener.listen()
        yield listener


@pytest.mark.parametrize("command", [["status"], ["trace"], ["doctor"]])
def test_a_fake_daemon_cannot_control_or_crash_the_monitor(start, folder, command):
    groups = [
        {
            "name": 5,
            "ranks": [None, {}],
            "record": {"operations": [{"arrivals_ns": [1, "x"], "ended_ns": 2**63 - 1}]},
        }
    ]
    jobs = [
        7,
        {
            "id": "a",
            "name": "\x1b[2J",
            "stalls": [{"text": "\x07"}],
            "groups": groups,
            "failure": [],
        },
    ]
    status_report = {
        "daemon": {"jobs": jobs, "users": {}, "cluster": 1, "release": "\x9b"},
        "ended": "no",
    }
    with fake_daemon(folder / "socket") as listener:
        monitor = start(GRADBUS, *command, "--socket", folder / "socket")
        with listener.accept()[0] as connection:
            connection.recv(4096)
            connection.send(struct.pack("IIIIii512s", MAGIC, VERSION, VERSION, 0, 0, 1, b""))
            connection.send(json.dumps(status_report).encode())
    assert is_inert(finish(monitor))


@pytest.mark.parametrize("command", [["status"], ["top", "-n1"], ["trace"], ["doctor"]])
@pytest.mark.parametrize("other", [VERSION - 1, VERSION + 1])
def test_a_daemon_of_another_version_is_reported_with_both(start, folder, command, other):
    with fake_daemon(folder / "socket") as listener:
        monitor = start(GRADBUS, *command, "--socket", folder / "socket")
        for _ in range(2 if command[0] == "top" else 1):
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.send(struct.pack("IIIIii512s", MAGIC, other, other, 0, -8, 1, b""))
        assert (
            f"speaks protocol {VERSION}, and the daemon (pid 1) speaks {other}; "
            "upgrade the older one and restart the daemon"
        ) in " ".join(finish(monitor, 1).split())


def test_monitors_that_stop_reading_hold_nothing_up(start_daemon, scripted_ranks):
    daemon = start_daemon()
    # Enough for an answer that no socket's buffer holds.
    (rank,) = scripted_ranks("large", daemon)
    for number in range(40):
        together([rank], f"join {number}", *["sum 1"] * 40)
    assert len(run(GRADBUS, "trace", GRADBUS_SOCKET=daemon.socket)) > 500_000
    with contextlib.ExitStack() as stack:
        statuses = []
        for _ in range(17):
            monitor = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            monitor.connect(str(daemon.socket))
            monitor.send(struct.pack(f"III{JOB_BYTES}sI", MAGIC, VERSION, VERSION, b"", 3))
            statuses.append(struct.unpack_from("IIIIi", monitor.recv(4096))[4])
        assert [status == 0 for status in statuses] == [True] * 16 + [False]
        together(
            scripted_ranks("other", daemon, daemon, GRADBUS_ASSIST=0), "join world", "sum 100000"
        )
    wait_for(
        lambda: "large" in run("sh", "-c", f"{GRADBUS} status; true", GRADBUS_SOCKET=daemon.socket)
    )

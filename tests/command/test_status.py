"""gradbus status: who a stuck job waits for, and how a job ended."""

import contextlib
import json
import re
import signal
import socket
import struct
import time

import pytest
from scripted import (
    ESCAPED,
    HOSTILE,
    ScriptedRank,
    await_end,
    await_stall,
    awaited_ranks,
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
    STAND_IN,
    enter,
    finish,
    is_gone,
    needs_root,
    needs_stand_in,
    own_processes,
    read_until,
    run,
    unshare,
    wait_for,
)

MAGIC, JOB_BYTES = 0x73756267, 128
VERSION = int(re.findall(r"WIRE_VERSION = (\d+)", (ROOT / "proto/wire.h").read_text())[0])


def status(daemon, *flags):
    return run(GRADBUS, "status", *flags, GRADBUS_SOCKET=daemon.socket)


def test_a_sentence_names_the_operation_the_rank_and_its_state(start_daemon, scripted_ranks):
    daemon = start_daemon("--node=here")
    ranks = together(scripted_ranks("train", *[daemon] * 3), "join world", "sum 10", "sum 100000")
    assert not only_job(daemon)["stalls"]
    ranks[0].tell("sum 7")
    assert ranks[1].ask("start 7") == "done"
    stall = await_stall(daemon)
    assert (stall["operation"], stall["number"], stall["group"]) == ("allreduce", 3, "world")
    assert stall["waited_s"] >= 1
    assert awaited_ranks(stall) == [(2, ranks[2].pid, "running")]

    # With every rank stopped, none can have helped.
    for rank in ranks:
        rank.stop()
    sentence = (
        r'allreduce #3 on group "world" has waited [\d.]+ s for '
        rf"rank 2 \(scripted_rank, pid {ranks[2].pid}, on node here\), "
        r"which is stopped, to call it\."
    )
    # The daemon keeps a process's state for a moment.
    wait_for(lambda: re.search(sentence, status(daemon)))

    for rank in ranks:
        rank.process.send_signal(signal.SIGCONT)
    assert ranks[2].ask("sum 7") == "done"
    assert not only_job(daemon)["stalls"]


def test_of_many_absent_ranks_the_stopped_one_comes_first(start_daemon, scripted_ranks):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", *[daemon] * 6), "join world")
    ranks[4].stop()
    ranks[0].tell("sum 1")
    stall = await_stall(daemon)
    assert [rank for rank, _, _ in awaited_ranks(stall)] == [4, 1, 2, 3, 5]
    assert "and 2 more to call it" in stall["text"]


def test_what_the_daemon_has_finished_is_no_stall_though_nobody_has_waited_for_it(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    ranks = together(
        scripted_ranks("train", daemon, daemon), "join world", "start 100000", "start 0"
    )
    assert ranks[0].ask("start 5") == "done"
    assert await_stall(daemon)["number"] == 3
    operations = only_job(daemon)["groups"][0]["last_operations"]
    assert [(each["outcome"], each["missing"]) for each in operations] == [
        ("done", []),
        ("done", []),
        ("unfinished", [1]),
    ]


@pytest.mark.parametrize("count", [63, 64, 100])
def test_a_backlog_that_fills_the_ring_is_a_stall(start_daemon, scripted_ranks, count):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world")
    together(ranks[:1], *["start 9"] * count)
    stall = await_stall(daemon)
    assert (stall["number"], awaited_ranks(stall)) == (1, [(1, ranks[1].pid, "running")])


def test_a_rank_that_finds_no_free_entry_waits_for_the_one_that_holds_them(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world")
    together(ranks[1:], *["start 4096"] * 64)[0].stop()
    together(ranks[:1], *["sum 4096"] * 64)[0].tell("sum 1")
    stall = await_stall(daemon)
    assert (stall["operation"], stall["number"]) == ("allreduce", 65)
    assert awaited_ranks(stall) == [(1, ranks[1].pid, "stopped")]


def test_a_stall_lists_only_so_many_ranks(start_daemon, scripted_ranks):
    daemon = start_daemon()
    scripted_ranks("train", daemon, *[None] * 1023)[0].tell("join world")
    stall = await_stall(daemon)
    assert (stall["waits_for_count"], len(stall["waits_for"])) == (1023, 16)
    assert "and 1020 more" in stall["text"]


@pytest.mark.parametrize("count", [1, 62, 63, 64, 65, 127, 128, 129, 200])
def test_the_recorder_is_right_wherever_the_ring_stands(start_daemon, scripted_ranks, count):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", *["sum 3"] * count)
    assert ranks[1].ask("start 9") == "done"
    (group,) = only_job(daemon)["groups"]
    assert (group["operations"], group["bytes"]) == (count, 12 * count)
    seen = [(each["number"], each["count"], each["missing"]) for each in group["last_operations"]]
    assert seen == [*[(number + 1, 3, []) for number in range(count)][-3:], (count + 1, 9, [0])]


def test_the_late_rank_gets_the_blame_for_the_waiting(start_daemon, scripted_ranks):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", *[daemon] * 3), "join world")
    for rank, lag_ms in zip(ranks, (0, 300, 0), strict=True):
        rank.tell(f"lag {lag_ms}")
    wait_for(lambda: only_job(daemon)["operations"] >= 4)
    (group,) = only_job(daemon)["groups"]
    shares = [rank["blame_share"] for rank in group["ranks"]]
    assert shares[1] == max(shares)
    assert sum(shares) == pytest.approx(1, abs=0.01)
    assert group["latency_s"]["p50"] <= group["latency_s"]["p99"] >= 0.15


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rank_that_is_persistently_last_is_named_on_any_node(
    start_daemon, two_nodes, scripted_ranks, nodes
):
    a, b = two_nodes() if nodes == 2 else (start_daemon(),) * 2
    ranks = together(scripted_ranks("train", a, b, b), "join world")
    for rank, lag_ms in zip(ranks, (0, 0, 50), strict=True):
        rank.tell(f"lag {lag_ms}")
    for node in {a, b}:
        straggler = wait_for(lambda node=node: only_job(node)["groups"][0]["straggler"])
        assert (straggler["rank"], straggler["node"]) == (2, only_job(b)["node"])
        assert 0.05 <= straggler["cost_share"] <= 1
    wait_for(
        lambda: re.search(r"rank 2 .* was last in \d+ of .* costs the job up to \d+%", status(a))
    )


def test_one_long_wait_makes_no_straggler_and_nor_do_ranks_that_take_turns(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world")
    ranks[0].tell("sum 1")
    await_stall(daemon)
    assert ranks[1].ask("sum 1") == ranks[0].answer() == "done"
    for first, second in [ranks, ranks[::-1]] * 20:
        assert first.ask("start 1") == "done"
        time.sleep(0.02)  # the lag
        assert second.ask("sum 1") == "done"
    together(ranks, "sum 1")
    assert only_job(daemon)["groups"][0]["straggler"] is None


def test_joins_splits_transfers_and_rounds_say_who_is_missing(start_daemon, scripted_ranks):
    daemon = start_daemon()
    for rank in scripted_ranks("join", daemon, None, daemon):
        rank.tell("join world")
    split = together(scripted_ranks("split", daemon, daemon), "join world")
    split[1].tell("split")
    transfer = together(scripted_ranks("transfer", *[daemon] * 3), "join world")
    transfer[0].tell("recv 2")
    members = scripted_ranks("round", daemon, daemon)
    for number, member in enumerate(members):
        assert member.ask(f"enrol m{number}") == "done"
    together(members, "submit", "take")
    assert members[0].ask("submit") == "done"

    def stalls():
        found = {job["name"]: job["stalls"] for job in read_status(daemon)["daemons"][0]["jobs"]}
        return all(found.values()) and {name: stall for name, (stall,) in found.items()}

    found = wait_for(stalls)
    assert {name: stall["operation"] for name, stall in found.items()} == {
        name: name for name in found
    }
    assert awaited_ranks(found["join"]) == [(1, None, "absent")]
    assert awaited_ranks(found["split"]) == [(0, split[0].pid, "running")]
    assert awaited_ranks(found["transfer"]) == [(2, transfer[2].pid, "running")]
    assert re.match(
        rf'round 2 of accumulator "model" .* member "m1" \(scripted_rank, pid {members[1].pid},',
        found["round"]["text"],
    )


def test_either_node_names_a_rank_that_is_stopped_on_one(two_nodes, scripted_ranks):
    a, b = two_nodes()
    ranks = together(scripted_ranks("train", a, a, b), "join world", "sum 100000")
    ranks[2].stop()
    for rank in ranks[:2]:
        rank.tell("sum 5")
    for node in (a, b):
        stall = await_stall(node)
        assert awaited_ranks(stall) == [(2, ranks[2].pid, "stopped")]
        assert (
            f"rank 2 (scripted_rank, pid {ranks[2].pid}, on node b), which is stopped"
            in stall["text"]
        )
    links = read_status(b)["daemons"][0]["cluster"]["links"]
    assert [(link["role"], link["node"], link["is_up"]) for link in links] == [
        ("coordinator", None, True),
        ("peer", "a", True),
    ]

    b.send_signal(signal.SIGSTOP)
    wait_for(lambda: "for node b, which does not answer" in await_stall(a)["text"])


def test_a_join_across_nodes_waits_only_for_the_rank_that_is_nowhere(two_nodes, scripted_ranks):
    a, b = two_nodes()
    for rank in scripted_ranks("train", a, b, None, b):
        rank.tell("join world")
    wait_for(lambda: awaited_ranks(await_stall(b)) == [(2, None, "absent")])


@needs_stand_in
def test_gpu_operations_are_counted_and_traced_on_the_simulator(start_daemon, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    daemon = start_daemon()
    run(
        GRADBUS,
        "bench",
        "--device",
        0,
        "-b",
        "4K",
        "-e",
        "4K",
        "-n",
        2,
        "-w",
        1,
        GRADBUS_SOCKET=daemon.socket,
    )
    assert await_end(daemon)["failure"] is None
    events = json.loads(run(GRADBUS, "trace", GRADBUS_SOCKET=daemon.socket))["traceEvents"]
    on_gpu = [event["args"] for event in events if event.get("args", {}).get("is_on_gpu")]
    assert {(call["operation"], call["bytes"], call["outcome"]) for call in on_gpu} == {
        ("allreduce", 1, "done"),
        ("allreduce", 4096, "done"),
    }


def test_a_killed_rank_is_remembered_with_the_last_operations(start_daemon, scripted_ranks):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 10")
    assert ranks[0].ask("start 20") == "done"
    ranks[1].process.kill()
    assert wait_for(lambda: only_job(daemon)["failure"])["status"] == "GRADBUS_EPEER_LOST"
    assert [rank["state"] for rank in only_job(daemon)["groups"][0]["ranks"]] == ["running", "gone"]
    ranks[0].end()
    assert awaited_ranks(await_end(daemon)["failure"]["stall"]) == [(1, ranks[1].pid, "gone")]
    text = status(daemon)
    assert f"GRADBUS_EPEER_LOST: rank 1 (pid {ranks[1].pid}) died" in text
    assert re.search(
        r"allreduce #1, 10 f32: done \(scripted_rank.c:\d+\)\n"
        r" +allreduce #2, 20 f32: unfinished, without rank 1",
        text,
    )


@pytest.mark.parametrize(
    ("lines", "cause", "words"),
    [
        (["sum 4", "sum 4"], None, ""),
        (["sum 4", "sum 5"], "GRADBUS_EMISMATCH", "rank 1 .*passed 5 elements"),
        (["start 4", "alloc 1"], "GRADBUS_EPEER_LOST", "left the group"),
        (["abort my reason", "alloc 1"], "GRADBUS_EABORTED", "my reason"),
    ],
)
def test_only_a_job_that_went_wrong_has_a_failure(
    start_daemon, scripted_ranks, lines, cause, words
):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 4")
    for rank, line in zip(ranks, lines, strict=True):
        rank.tell(line)
    for rank in ranks:
        rank.answer()
    for rank in reversed(ranks):
        rank.end()
    failure = await_end(daemon)["failure"] or {"status": None, "text": ""}
    assert failure["status"] == cause
    assert re.search(words, failure["text"])


def test_a_join_that_timed_out_is_remembered(start_daemon):
    daemon = start_daemon()
    names = {
        "GRADBUS_RANK": 0,
        "GRADBUS_WORLD_SIZE": 2,
        "GRADBUS_JOB": "train",
        "GRADBUS_TIMEOUT": 0.05,
    }
    run(PROBE, "who", status=1, GRADBUS_SOCKET=daemon.socket, **names)
    assert "for rank 1 of 2 to join" in await_end(daemon)["failure"]["text"]


def test_only_the_last_ended_jobs_are_kept_but_good_ones_push_no_failure_out(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    together(scripted_ranks("failed", daemon), "join world", "abort")[0].end()
    for number in range(19):
        run(PROBE, "who", GRADBUS_SOCKET=daemon.socket, GRADBUS_JOB=number)
    kept = {"failed", *map(str, range(3, 19))}
    wait_for(lambda: {job["name"] for job in read_status(daemon)["ended"]} == kept)
    assert status(daemon, "--job", 7).count("  job ") == 1
    assert status(daemon, "--all").count("  job ") == 17
    assert "no job" in run(GRADBUS, "status", "--job", 1, status=1, GRADBUS_SOCKET=daemon.socket)


def test_ended_jobs_outlast_restarts_and_a_damaged_file(start_daemon, scripted_ranks, tmp_path):
    def restart(daemon):
        daemon.terminate()
        daemon.wait()
        return start_daemon()

    def read_ended(daemon):
        jobs = read_status(daemon)["ended"]
        return [
            (job["id"], job["name"], (job["failure"] or {}).get("status"), job["operations"])
            for job in jobs
        ]

    daemon = start_daemon()
    together(scripted_ranks(HOSTILE, daemon), "join world", "sums 100", "abort")[0].end()
    await_end(daemon)
    for number in range(18):
        run(PROBE, "who", GRADBUS_SOCKET=daemon.socket, GRADBUS_JOB=number)
    wait_for(lambda: {job[1] for job in read_ended(daemon)} == {ESCAPED, *map(str, range(2, 18))})
    before = read_ended(daemon)
    daemon = restart(restart(daemon))
    assert read_ended(daemon) == before
    trace = run(GRADBUS, "trace", "--job", ESCAPED, GRADBUS_SOCKET=daemon.socket)
    assert trace.count('"cat":"operation"') == 100
    assert read_ended(start_daemon(socket=daemon.socket.with_name("other"))) == []

    files = sorted((tmp_path / "records").iterdir())
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 17
    files[-1].write_text(files[-1].read_text()[:200])
    together(scripted_ranks("running", daemon), "join world", "sum 1")
    daemon = restart(daemon)
    assert "cannot be read" in daemon.log
    after = read_ended(daemon)
    assert (after[0][1:], after[1:]) == (("running", "GRADBUS_EDAEMON_LOST", 1), before[1:])


@pytest.mark.plain_build
@needs_root
def test_a_restored_job_is_shown_only_to_its_owner(start_daemon, as_user):
    daemon = start_daemon()
    run(*as_user(2001, PROBE), "who", GRADBUS_SOCKET=daemon.socket)
    daemon.terminate()
    daemon.wait()
    daemon = start_daemon()
    seen = [read_status(daemon, as_user(uid, GRADBUS))["ended"] for uid in (2001, 2002)]
    assert [len(jobs) for jobs in seen] == [1, 0]


@pytest.mark.plain_build
def test_a_jobs_own_daemon_is_found_and_leaves_the_record_of_a_failure(start, tmp_path):
    # In a network namespace, other tests' daemons are out of sight.
    ranks = [ScriptedRank(start(*unshare("--net"), SCRIPTED_RANK, GRADBUS_JOB="mine"))]
    inside = [*enter(ranks[0], "--net"), GRADBUS]
    together(ranks, "join world", "sum 3")
    (daemon,) = [
        each
        for each in json.loads(run(*inside, "status", "--json"))["daemons"]
        if each["is_private"]
    ]
    assert [job["name"] for job in daemon["jobs"]] == ["mine"]

    watcher = start(*inside, "top", "-d", "100ms")
    read_until(watcher, "mine")
    ranks[0].process.kill()
    wait_for(lambda: is_gone(daemon["pid"]))
    inside = [*enter(watcher, "--net"), GRADBUS]
    assert re.search(
        r'job "mine" of \w+: FAILED.*\n +GRADBUS_EPEER_LOST: rank 0', run(*inside, "status")
    )
    assert "allreduce #1" in run(*inside, "trace", "--job", "mine")
    assert (tmp_path / "records").stat().st_mode & 0o777 == 0o700


def test_a_job_that_ends_well_leaves_no_record_and_failed_ones_do_not_pile_up(tmp_path):
    run(GRADBUS, "run", "-n", 2, PROBE, "who")
    assert not (tmp_path / "records").exists()
    (tmp_path / "records").mkdir()
    others = [
        tmp_path / "records" / name
        for name in ("notes", *(f"gradbus-job-{n}-0.json" for n in range(20)))
    ]
    for path in others:
        path.touch()
    abort = ["sh", "-c", f"(echo join w; echo abort) | {SCRIPTED_RANK}"]
    run("env", "-C", tmp_path, GRADBUS, "run", "-n", 1, *abort, GRADBUS_RECORDS="records")
    wait_for(lambda: not own_processes())
    assert [path.exists() for path in others] == [True] + [False] * 5 + [True] * 15


@pytest.mark.plain_build
def test_a_record_of_the_first_format_is_still_read(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "records/gradbus-job-1-0.json").write_text(
        (ROOT / "tests/formats/record-1.json").read_text()
    )
    alone = [*unshare("--net"), GRADBUS]
    assert "allreduce #2, 20 f32: unfinished, without rank 1" in run(*alone, "status")
    assert '"allreduce #2"' in run(*alone, "trace", "--job", "train")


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


def test_a_missing_daemon_is_reported(folder):
    answer = json.loads(run(GRADBUS, "status", "--json", "--socket", folder / "none", status=1))
    assert (answer["version"], answer["daemons"][0]["error"]) == (
        1,
        "cannot connect: No such file or directory",
    )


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


@pytest.mark.parametrize(
    "command",
    [
        ["status", "extra"],
        ["top", "-n", 0],
        ["top", "--sort=colour"],
        ["trace", "-o"],
        ["doctor", "--json"],
    ],
)
def test_wrong_usage_exits_with_2(command):
    assert f"gradbus {command[0]} --help" in run(GRADBUS, *command, status=2)

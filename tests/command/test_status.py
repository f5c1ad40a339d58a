"""gradbus status: what a running job has done, and who it waits for."""

import json
import re
import signal
import time

import pytest
from scripted import await_end, await_stall, awaited_ranks, only_job, read_status, status, together
from tools import GRADBUS, STAND_IN, needs_stand_in, run, wait_for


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


def test_a_missing_daemon_is_reported(folder):
    answer = json.loads(run(GRADBUS, "status", "--json", "--socket", folder / "none", status=1))
    assert (answer["version"], answer["daemons"][0]["error"]) == (
        1,
        "cannot connect: No such file or directory",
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

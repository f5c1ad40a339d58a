"""gradbus trace, read as Perfetto reads it: slices on one thread must nest."""

import collections
import json

import pytest
from scripted import await_end, await_stall, together
from test_sites import START, SUM
from tools import GRADBUS, SCRIPTED_RANK, own_processes, run, wait_for

SLACK_US = 0.002


def read_trace(daemon, folder):
    """Gives each thread's operations by their names, each with its phases and their lengths."""
    run(GRADBUS, "trace", "-o", folder / "trace.json", GRADBUS_SOCKET=daemon.socket)
    trace = json.loads((folder / "trace.json").read_text())
    assert trace["otherData"]["gradbus_trace_version"] == 1
    events = trace["traceEvents"]
    names = {
        event["tid"]: event["args"]["name"].split(" (")[0]
        for event in events
        if event["name"] == "thread_name"
    }
    threads = collections.defaultdict(list)
    for event in events:
        if event.get("cat") not in ("operation", "round", "phase", "arrival"):
            continue
        operations = threads[names[event["tid"]]]
        assert event["ts"] >= 0
        if event["cat"] in ("operation", "round"):
            assert not operations or event["ts"] >= operations[-1]["end"] - SLACK_US
            operations.append(event | {"end": event["ts"] + event["dur"], "phases": {}})
        elif event["cat"] == "arrival":
            operations[-1]["arrival"] = event["ts"]
        else:
            phases = operations[-1]["phases"]
            assert event["ts"] == pytest.approx(
                operations[-1]["ts"] + sum(phases.values()), abs=SLACK_US
            )
            phases[event["name"]] = event["dur"]
    for operation in (operation for operations in threads.values() for operation in operations):
        assert sum(operation["phases"].values()) == pytest.approx(operation["dur"], abs=SLACK_US)
    return threads, events


def test_it_shows_each_ranks_arrival_wait_and_reduction(start_daemon, scripted_ranks, folder):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 1")
    assert ranks[0].ask("start 200000") == ranks[0].ask("start 100") == "done"
    together(ranks[1:], "sum 200000", "sum 100")
    threads, _ = read_trace(daemon, folder)
    early, late = threads["world: rank 0"], threads["world: rank 1"]
    assert [operation["name"] for operation in early] == [
        "allreduce #1",
        "allreduce #2",
        "allreduce #3",
    ]
    assert early[1]["args"]["bytes"] == 800000
    assert early[1]["phases"]["wait"] == pytest.approx(
        late[1]["arrival"] - early[1]["arrival"], abs=SLACK_US
    )
    assert list(late[1]["phases"]) == ["local reduction"]
    assert early[2]["arrival"] < late[1]["arrival"] < early[2]["ts"]


def test_between_nodes_it_shows_the_network(two_nodes, scripted_ranks, folder):
    a, b = two_nodes()
    ranks = together(scripted_ranks("train", a, a, b), "join world", "sum 1")
    # A call arrives some time after it has been started.
    assert ranks[0].ask("start 200000") == "done"
    await_stall(a)
    assert ranks[1].ask("start 200000") == "done"
    together(ranks[2:], "sum 200000")
    together(ranks, "sum 1")
    threads, _ = read_trace(a, folder)
    assert set(threads) == {"world: rank 0", "world: rank 1"}
    assert list(threads["world: rank 0"][1]["phases"]) == [
        "wait",
        "wait for other nodes",
        "local reduction",
        "network",
    ]


def test_after_a_crash_it_shows_the_wait_that_never_ended(start_daemon, scripted_ranks, folder):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 1")
    assert ranks[0].ask("start 2") == "done"
    for rank in reversed(ranks):
        rank.process.kill()
    await_end(daemon)
    threads, events = read_trace(daemon, folder)
    last = threads["world: rank 0"][-1]
    assert (last["args"]["outcome"], list(last["phases"]), len(threads["world: rank 1"])) == (
        "unfinished",
        ["wait"],
        1,
    )
    (failure,) = [event for event in events if event.get("cat") == "failure"]
    assert (failure["name"], failure["ts"]) == (
        "GRADBUS_EPEER_LOST",
        pytest.approx(last["end"], abs=5),
    )


@pytest.mark.parametrize("nodes", [1, 2])
def test_it_has_the_last_2000_operations_with_each_ranks_site(
    start_daemon, two_nodes, scripted_ranks, folder, nodes
):
    a, b = two_nodes() if nodes == 2 else (start_daemon(),) * 2
    ranks = together(scripted_ranks("train", a, a, b), "join world", "sums 2200")
    assert ranks[0].ask("start 1") == "done"
    together(ranks[1:], "sum 1")
    together(ranks, "sums 100")
    threads, _ = read_trace(a, folder)
    counts = [*range(1, 2201), 1, *range(1, 101)]
    for rank, other in ((0, START), (1, SUM)):
        calls = [operation["args"] for operation in threads[f"world: rank {rank}"]][-2000:]
        assert [
            (call["number"], call["count"], call["outcome"], call["site"]) for call in calls
        ] == [
            (number, counts[number - 1], "done", other if number == 2201 else SUM)
            for number in range(302, 2302)
        ]
    old = threads["world: rank 0"][:1900]
    assert any("wait for other nodes" in each["phases"] for each in old) == (nodes == 2)


def test_a_failed_jobs_file_has_them_too(tmp_path):
    run(
        GRADBUS,
        "run",
        "-n",
        1,
        "sh",
        "-c",
        f"printf 'join w\\nsums 2500\\nabort\\n' | {SCRIPTED_RANK}",
    )
    wait_for(lambda: not own_processes())
    (file,) = (tmp_path / "records").iterdir()
    operations = json.loads(file.read_text())["ended"][0]["groups"][0]["record"]["operations"]
    calls = [(each["call"]["number"], each["call"]["site"]) for each in operations]
    assert calls[-2000:] == [(number, SUM) for number in range(501, 2501)]


def events_by_thread(events, category):
    names = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    found = collections.defaultdict(list)
    for event in events:
        if event.get("cat") == category:
            found[names[event["tid"]].split()[-1]].append(event)
    return found


@pytest.mark.parametrize("nodes", [1, 2])
def test_it_shows_rounds_answers_and_hand_overs(
    start_daemon, two_nodes, scripted_ranks, folder, nodes
):
    a, b = two_nodes() if nodes == 2 else (start_daemon(),) * 2
    members = scripted_ranks("train", a, a, b)
    for number, member in enumerate(members):
        assert member.ask(f"enrol m{number}") == "done"
    together(members, "submit", "take")
    for member in (members[2], members[1], members[0]):
        assert member.ask("submit") == "done"
    for member in together(members, "take"):
        member.process.kill()
    await_end(a)
    threads, events = read_trace(a, folder)
    rounds = threads["accumulator model: rounds"]
    assert [
        (each["name"], each["args"]["closed_by"], each["args"]["samples"]) for each in rounds
    ] == [(f"round {number}", "all members' answers", 3) for number in (1, 2)]
    answers = events_by_thread(events, "answer")
    assert [(each["name"], each["args"]["round"]) for each in answers["m0"]] == [
        ("gradient", 1),
        ("gradient", 2),
    ]
    closed = rounds[1]["ts"] + rounds[1]["phases"]["open"]
    assert answers["m1"][1]["ts"] < answers["m0"][1]["ts"] < closed < rounds[1]["end"]
    handovers = {
        member: [each["name"] for each in found]
        for member, found in events_by_thread(events, "hand-over").items()
    }
    assert (set(handovers.pop("m0")), handovers["m1"]) == ({"gives its state"}, ["gets the state"])
    stages = [each["name"] for each in events_by_thread(events, "stage")["m1"]]
    assert (stages[0], stages[-2:]) == ("seeking", ["in step", "gone"])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("TEST_QUORUM=0.5", "the quorum"),
        ("TEST_DEADLINE_MS=50", "the deadline"),
        ("TEST_BATCH=3", "the batch size"),
    ],
)
def test_it_says_what_closed_a_round(start_daemon, scripted_ranks, folder, setting, cause):
    daemon = start_daemon()
    members = scripted_ranks("train", daemon, daemon, command=("env", setting, SCRIPTED_RANK))
    for number, member in enumerate(members):
        assert member.ask(f"enrol m{number}") == "done"
    together(members, "await")
    if "BATCH" in setting:
        together(members, "submit")
    together(members[:1], "submit", "take")
    (only,) = read_trace(daemon, folder)[0]["accumulator model: rounds"]
    assert only["args"]["closed_by"] == cause


def test_it_stays_sound_while_the_ranks_overwrite_the_rings(start_daemon, start, folder):
    daemon = start_daemon()
    bench = start(
        GRADBUS, "bench", "-b", 8, "-e", 8, "-n", 10**9, "-c", 0, GRADBUS_SOCKET=daemon.socket
    )
    seen = 0
    while seen < 5:
        assert bench.poll() is None
        output = run("sh", "-c", f"{GRADBUS} trace; true", GRADBUS_SOCKET=daemon.socket)
        events = json.loads(output)["traceEvents"] if output.startswith("{") else []
        calls = [
            event["args"]
            for event in events
            if event.get("cat") == "operation" and event["tid"] == 2
        ]
        numbers = [call["number"] for call in calls]
        assert numbers == [numbers[0] + step for step in range(len(numbers))]
        assert "mismatch" not in [call["outcome"] for call in calls]
        seen += bool(calls)


def test_with_nothing_to_show_it_leaves_the_file_alone(start_daemon, scripted_ranks, folder):
    daemon = start_daemon()
    (folder / "trace.json").write_text("precious")
    assert "no such job" in run(
        GRADBUS, "trace", "-o", folder / "trace.json", status=1, GRADBUS_SOCKET=daemon.socket
    )
    assert (folder / "trace.json").read_text() == "precious"
    together(scripted_ranks("train", daemon), "join world", "sum 1")
    assert "No space left" in run(
        GRADBUS, "trace", "-o", "/dev/full", status=1, GRADBUS_SOCKET=daemon.socket
    )

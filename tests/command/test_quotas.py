"""Each user's quotas."""

import os

import pytest
from scripted import read_status, together
from tools import (
    SCRIPTED_RANK,
    STAND_IN,
    admitted,
    needs_root,
    needs_stand_in,
    own_processes,
    unshare,
    wait_for,
)

MIB = 1 << 20
RESOURCES = ["host_memory", "gpu_memory", "connections", "groups", "descriptors"]


@pytest.fixture
def config(folder):
    def write(text):
        (folder / "conf").write_text(f"[users]\n{text}")
        return f"--config={folder}/conf"

    return write


def await_nothing_used(daemon):
    wait_for(
        lambda: (
            [
                [user[name]["used"] for name in RESOURCES]
                for user in read_status(daemon)["daemons"][0]["users"]
            ]
            == [[0, 0, 0, 0, 0]]
        )
    )
    assert read_status(daemon)["daemons"][0]["host_memory"]["used"] == 0


def test_host_memory_counts_all_of_a_users_jobs(start_daemon, scripted_ranks, config):
    daemon = start_daemon(config("host-memory = 100M"))
    (first,), (second,) = scripted_ranks("one", daemon), scripted_ranks("two", daemon)
    assert first.ask(f"alloc {80 * MIB}") == "done"
    refusal = f"GRADBUS_ENOMEM: 30 MiB were asked for, but user {os.geteuid()}'s quota "
    refusal += "of host memory is 100 MiB, with 80 MiB in use"
    assert second.ask(f"alloc {30 * MIB}").startswith(refusal)
    assert second.ask(f"alloc {20 * MIB}") == "done"
    assert "quota of host memory" in second.ask("join world")
    first.process.kill()
    wait_for(lambda: second.ask(f"alloc {30 * MIB}") == "done")
    second.end()
    await_nothing_used(daemon)


@needs_stand_in
def test_gpu_memory_is_limited_on_the_simulator(start_daemon, scripted_ranks, config, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    daemon = start_daemon(config("gpu-memory = 50M"))
    (rank,) = scripted_ranks("train", daemon)
    assert "quota of GPU memory is 50 MiB, with 0 bytes in use" in rank.ask(f"gpu {60 * MIB}")
    assert own_processes("gradbusd-gpu") == []
    assert rank.ask(f"gpu {40 * MIB}") == "done"
    assert own_processes("gradbusd-gpu")
    assert read_status(daemon)["daemons"][0]["jobs"][0]["gpu_memory_bytes"] == 40 * MIB
    assert "quota of GPU memory is 50 MiB, with 40 MiB in use" in rank.ask(f"gpu {20 * MIB}")
    assert rank.ask("free") == rank.ask(f"gpu {50 * MIB}") == "done"
    rank.process.kill()
    await_nothing_used(daemon)


def test_connections_are_limited_but_the_monitor_still_answers(
    start_daemon, scripted_ranks, config
):
    daemon = start_daemon(config("connections = 2"))
    ranks = scripted_ranks("train", daemon, daemon, daemon)
    assert "GRADBUS_ELIMIT" in ranks[2].greeting
    assert "quota of connections is 2, with 2 in use" in ranks[2].greeting
    assert read_status(daemon)["daemons"][0]["users"][0]["connections"] == {"used": 2, "limit": 2}
    for rank in ranks[:2]:
        rank.end()
    await_nothing_used(daemon)


def test_groups_pairs_and_accumulators_count_as_groups(start_daemon, scripted_ranks, config):
    daemon = start_daemon(config("groups = 2"))
    ranks = together(scripted_ranks("train", daemon, daemon), "join first", "join second")
    assert "quota of groups is 2, with 2 in use" in ranks[1].ask("recv 0")
    for line in ("enrol m", "join third"):
        for rank in ranks:
            rank.tell(line)
        for rank in ranks:
            assert "quota of groups is 2, with 2 in use" in rank.answer()
    for rank in ranks:
        rank.end()
    await_nothing_used(daemon)


@pytest.mark.parametrize("quota", ["groups", "host-memory"])
def test_a_refusal_on_one_node_reaches_the_others(start_node, scripted_ranks, config, quota):
    a = admitted(start_node("a", "--listen=127.0.0.1:0"))
    b = admitted(start_node("b", a.join, config(f"{quota} = 0")))
    ranks = scripted_ranks("train", a, b)
    for rank in ranks:
        rank.tell("join world")
    assert f'see "{quota}"' in ranks[1].answer()
    assert f'see "{quota}"' in ranks[0].answer() + ranks[0].ask("sum 1")


def host_memory_used(daemon):
    return read_status(daemon)["daemons"][0]["host_memory"]["used"]


def test_scratch_between_nodes_is_counted_and_given_back(start_node, scripted_ranks):
    a = admitted(start_node("a", "--listen=127.0.0.1:0"))
    b = admitted(start_node("b", a.join))
    ranks = together(scripted_ranks("train", a, b), "join world", "sum 0")
    before = host_memory_used(b)
    together(ranks, f"sum {MIB // 4}")
    # Two rounds of 512 KiB are in flight, each with this node's part and room for both nodes'.
    assert host_memory_used(b) - before == 3 * MIB
    for rank in ranks:
        rank.end()
    await_nothing_used(b)


@pytest.mark.parametrize("limit", ["memory-limit", "host-memory"])
def test_scratch_beyond_a_limit_fails_the_group_on_every_node(
    start_node, scripted_ranks, config, limit
):
    flag = "--memory-limit=8M" if limit == "memory-limit" else config("host-memory = 8M")
    a = admitted(start_node("a", "--listen=127.0.0.1:0"))
    b = admitted(start_node("b", a.join, flag))
    ranks = together(scripted_ranks("train", a, b), "join world", "sum 1")
    for rank in ranks:
        rank.tell(f"sum {MIB // 4}")
    for rank in ranks:
        answer = rank.answer()
        assert answer.startswith("GRADBUS_ENOMEM")
        assert "scratch" in answer
        assert limit in answer
        rank.end()
    await_nothing_used(b)


def test_descriptors_are_limited_and_all_given_back(start_daemon, scripted_ranks, config):
    daemon = start_daemon(config("descriptors = 40"))
    (rank,) = together(scripted_ranks("train", daemon), "enrol m", "submit", "take")
    answers = [rank.ask(f"join {number}") for number in range(20)]
    assert answers[0] == "done"
    assert "quota of the daemon's descriptors is 40" in answers[-1]
    others = scripted_ranks("more", daemon, daemon, daemon)
    assert "quota of the daemon's descriptors" in others[-1].greeting
    assert read_status(daemon)["daemons"][0]["users"][0]["descriptors"]["used"] >= 39
    for each in (rank, *others):
        each.process.kill()
    await_nothing_used(daemon)


@pytest.mark.plain_build
@needs_root
def test_each_user_has_their_own_even_inside_namespaces(
    start_daemon, scripted_ranks, config, as_user
):
    daemon = start_daemon(config("host-memory = 10M\n[user 1002]\nhost-memory = 20M"))
    (plain,) = scripted_ranks("train", daemon, command=as_user(1001, SCRIPTED_RANK))
    (excepted,) = scripted_ranks("train", daemon, command=as_user(1002, SCRIPTED_RANK))
    assert plain.ask(f"alloc {6 * MIB}") == excepted.ask(f"alloc {20 * MIB}") == "done"

    *become, program = as_user(1001, SCRIPTED_RANK)
    container = [
        *unshare("--pid", "--fork", "--ipc", "--net", "--mount-proc"),
        "--map-root-user",
        "--kill-child",
    ]
    inside = scripted_ranks("boxed", daemon, daemon, command=[*become, *container, program])
    if "unshare" in inside[0].greeting:
        pytest.skip("ordinary users may not create namespaces here")
    together(inside, "join world", "sum 1000")
    assert "user 1001's quota of host memory is 10 MiB" in inside[0].ask(f"alloc {4 * MIB}")
    boxed = next(job for job in read_status(daemon)["daemons"][0]["jobs"] if job["name"] == "boxed")
    assert [rank["name"] for rank in boxed["groups"][0]["ranks"]] == [
        "scripted_rank",
        "scripted_rank",
    ]

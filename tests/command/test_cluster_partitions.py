"""Jobs that span machines, on a network that is cut, misnamed or noisy."""

import re
import sys
import uuid

import pytest
from tools import GRADBUS, PATIENCE, SURVIVOR, admitted, finish, ranks_of, read_until, run

PORT = 7000
COORDINATOR = f"--coordinator=node0:{PORT}"
DATA_PORTS = "20000-20099"
SHORT_LIMIT = "2s"
# Each rank's node: uneven, and not in blocks.
PLACEMENT = [0, 1, 2, 1]
EVERYONE = [0, 1, 2, 3]


@pytest.fixture
def start_cluster(network, start_node):
    def start_daemons(limit=PATIENCE):
        for machine in network:
            listen = [f"--listen=node0:{PORT}"] if machine is network[0] else []
            machine.daemon = start_node(
                machine.name, COORDINATOR, *listen, before=machine.inside, limit=limit
            )
            admitted(machine.daemon)

    return start_daemons


@pytest.fixture
def start_job(network, start):
    def start_ranks(*arguments, placement=PLACEMENT):
        machines = [network[node] for node in placement]
        return [
            start(*on.inside, SURVIVOR, *arguments, GRADBUS_SOCKET=on.daemon.socket, **names)
            for on, names in zip(machines, ranks_of(uuid.uuid4(), len(placement)), strict=True)
        ]

    return start_ranks


def next_group(rank):
    """The failures that a rank meets before it is summing again, and whom it then sums with.

    That is nobody if it is in a minority.
    """
    *failures, last = read_until(rank, "summing with").splitlines()
    return failures, [int(word) for word in last.split()[2:]]


def await_summing(ranks):
    for rank in ranks:
        assert next_group(rank) == ([], EVERYONE)
    return ranks


def stop_without_failure(ranks):
    for rank in ranks:
        assert finish(rank) == ""


def cut(network, drops_from, verdict="drop"):
    for node, sources in drops_from.items():
        matches = [f"ip saddr {network[source].ipv4}" for source in sources]
        network[node].drop(*matches, verdict=verdict)


def heal_and_span_again(network, start_job):
    for machine in network:
        machine.heal()
    stop_without_failure(await_summing(start_job("loop")))


def groups_after_the_cut(ranks):
    groups = []
    for rank in ranks:
        failures, members = next_group(rank)
        assert failures
        for failure in failures:
            assert re.match(r"failed with GRADBUS_EPEER_LOST: .*node node\d", failure)
        groups.append(members)
    stop_without_failure(ranks)
    return groups


@pytest.mark.parametrize(
    ("drops_from", "verdict", "winners"),
    [
        pytest.param({1: [0, 2], 0: [1], 2: [1]}, "drop", [0, 2], id="exactly half"),
        pytest.param({0: [1, 2], 1: [0], 2: [0]}, "drop", [1, 2, 3], id="the coordinator"),
        pytest.param({2: [0, 1]}, "drop", [0, 1, 3], id="a node that can still send"),
        pytest.param({1: [0, 2]}, "reject", [0, 2], id="a firewall that refuses"),
        pytest.param(
            {1: [0, 2], 0: [1], 2: [1]},
            "meta l4proto tcp reject with tcp reset",
            [0, 2],
            id="a firewall that resets",
        ),
    ],
)
def test_one_side_of_a_partition_goes_on(
    network, start_cluster, start_job, drops_from, verdict, winners
):
    start_cluster(SHORT_LIMIT)
    ranks = await_summing(start_job("loop"))
    cut(network, drops_from, verdict)
    assert groups_after_the_cut(ranks) == [winners if rank in winners else [] for rank in EVERYONE]
    heal_and_span_again(network, start_job)


@pytest.mark.parametrize("drops_from", [{1: [2], 2: [1]}, {1: [2]}], ids=["both ways", "one way"])
def test_a_cut_between_two_nodes_ends_in_one_group(network, start_cluster, start_job, drops_from):
    start_cluster(SHORT_LIMIT)
    ranks = await_summing(start_job("loop"))
    cut(network, drops_from)
    groups = groups_after_the_cut(ranks)
    assert groups in ([[0, 1, 3], [0, 1, 3], [], [0, 1, 3]], [[0, 2], [], [0, 2], []])
    heal_and_span_again(network, start_job)


def test_a_cut_of_the_data_ports_alone_is_blamed_on_the_network(
    network, start_cluster, start_job, monkeypatch
):
    monkeypatch.setenv("UCX_TCP_PORT_RANGE", DATA_PORTS)
    start_cluster()
    ranks = await_summing(start_job("loop", 2000))
    network[1].drop(f"tcp sport {DATA_PORTS}", f"tcp dport {DATA_PORTS}")
    for rank in ranks:
        assert re.search("GRADBUS_ETIMEOUT: .* for the network", read_until(rank, "failed"))
    network[1].heal()
    # No rank was at fault, so the shrink leaves none out.
    stop_without_failure(await_summing(ranks))
    heal_and_span_again(network, start_job)


def test_data_that_is_changed_on_the_way_fails_the_sum(network, start_cluster, start_job):
    start_cluster()
    ranks = await_summing(start_job("loop"))
    # Four bytes in each large packet. A veth does not check TCP's checksum.
    network[1].drop("meta l4proto tcp meta length > 9000", verdict="@th,1600,32 set 0x12345678")
    failures = [read_until(rank, "failed") for rank in ranks]
    assert all("GRADBUS_EPEER_LOST" in failure for failure in failures)
    network[1].heal()
    heal_and_span_again(network, start_job)
    network[1].daemon.terminate()
    assert "its data was changed, repeated or reordered" in finish(network[1].daemon)


SEND_JUNK = """
import contextlib, os, socket, sys
for size in 0, 5, 48, 100, 1 << 20:
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(os.urandom(size))
"""


def test_a_wrong_key_and_junk_go_unnoticed(network, start_cluster, start_job, start_node, folder):
    start_cluster()
    ranks = await_summing(start_job("loop"))
    run(GRADBUS, "keygen", folder / "other")
    inside = network[2].inside
    outsider = start_node("node1", COORDINATOR, "--key-file", folder / "other", before=inside)
    read_until(outsider, "has a different key")
    for machine in network:
        run(*inside, sys.executable, "-c", SEND_JUNK, machine.ipv4, machine.daemon.port)
        read_until(machine.daemon, "does not speak gradbus's cluster protocol")
    stop_without_failure(ranks)


def test_nodes_whose_names_mean_loopback_to_them_take_part(network, start_cluster, start_job):
    network.resolve_as_debian_does()
    start_cluster()
    stop_without_failure(await_summing(start_job("loop")))


def test_a_job_spans_nodes_that_have_only_ipv6(network, start_cluster, start_job):
    network.use_only_ipv6()
    start_cluster()
    stop_without_failure(await_summing(start_job("loop")))


@pytest.mark.parametrize("ranks_per_node", [1, 3])
def test_a_node_sends_the_least_that_it_can(network, start_cluster, start_job, ranks_per_node):
    size, nodes = 48 << 20, len(network)
    # TCP would otherwise resend to a node that is merely waiting for a CPU.
    for machine in network:
        machine.arrange("sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_early_retrans")
    start_cluster()
    before = [machine.payload_sent() for machine in network]
    ranks = start_job("once", size, placement=list(range(nodes)) * ranks_per_node)
    for rank in ranks:
        assert finish(rank).split() == ["summed", "with", *map(str, range(len(ranks)))]
    sent = [machine.payload_sent() - early for machine, early in zip(network, before, strict=True)]
    assert sent == pytest.approx([2 * (nodes - 1) / nodes * size] * nodes, rel=0.02)

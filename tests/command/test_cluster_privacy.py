"""What crosses the network between daemons, and what strays at their ports can do."""

import contextlib
import os
import re
import socket
import struct
import sys

import pytest
from scripted import read_status
from test_cluster_links import network_sockets
from tools import GRADBUS, GRADBUSD, PATIENCE, admitted, enter, finish, read_until, run, unshare

MODES = pytest.mark.parametrize("flags", [[], ["--trusted-network"]], ids=["sealed", "trusted"])
LISTENING = "0A"
# More than a data port keeps.
LINGERERS = 12


def start_pair(start_node, flags, before=()):
    first = admitted(start_node("a", "--listen=127.0.0.1:0", *flags, before=before))
    return first, admitted(start_node("b", first.join, *flags, before=before))


def do_all(ranks, *lines):
    for line in lines:
        for rank in ranks:
            rank.tell(line)
        assert [rank.answer() for rank in ranks] == ["done"] * len(ranks)


def ports_of(daemon):
    rows = [row.split() for row in network_sockets(daemon.pid)]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == LISTENING]


def stray_to(port, stack):
    def call():
        return socket.create_connection(("127.0.0.1", port), PATIENCE)

    call().close()
    with call() as reset:
        reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    junk = [os.urandom(size) for size in (1, 79, 80, 81, 1 << 18)]
    for data in (b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", bytes(100), b"\xff" * 100, *junk):
        with call() as connection, contextlib.suppress(ConnectionError):
            connection.sendall(data)
    for index in range(LINGERERS):
        with contextlib.suppress(ConnectionError):
            stack.enter_context(call()).sendall(b"g" * (index % 4))


@MODES
def test_strays_at_every_port_harm_nothing(start_node, scripted_ranks, flags):
    nodes = start_pair(start_node, [*flags, "--metrics=127.0.0.1:0", "--network-threads=2"])
    ranks = scripted_ranks("job", *nodes)
    do_all(ranks, "join world", "sum 10", "enrol model", "submit", "take")
    with contextlib.ExitStack() as stack:
        for node in nodes:
            # For control, metrics, the group and the accumulator.
            assert len(ports_of(node)) == 4
            for port in ports_of(node):
                stray_to(port, stack)
        # The second thread's connection is made only now, behind those that linger.
        do_all(ranks, "sum 262144", "submit", "take")
    do_all(ranks, "sum 262144", "submit", "take", "join another", "sum 10")
    for node in nodes:
        node.terminate()
        assert "built again" not in finish(node)


# Counts the packets with many bytes of zero, as whole numbers in floats have and nothing sealed.
WATCH = """
import socket
with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
    print("watching", flush=True)
    input()
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"the end", ("127.0.0.1", 9))
    tap.settimeout(1)
    count = 0
    try:
        while not (packet := tap.recv(1 << 17)).endswith(b"the end"):
            count += packet.count(0) > 200 + len(packet) // 50
    except TimeoutError:
        pass
    print("readable", count)
"""


@MODES
@pytest.mark.parametrize(
    "lines", [["join world", "sum 256"], ["enrol model", "submit", "take"]], ids=["sum", "round"]
)
def test_data_is_readable_only_on_a_trusted_network(
    start, start_node, scripted_ranks, flags, lines
):
    script = "ip link set dev lo up; echo ready; exec cat"
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    holder = start(*unshare("--net"), "sh", "-ec", script, PATH=path)
    read_until(holder, "ready")
    inside = enter(holder, "--net")
    nodes = start_pair(start_node, flags, inside)
    watcher = start(*inside, sys.executable, "-c", WATCH)
    read_until(watcher, "watching")
    do_all(scripted_ranks("job", *nodes), *lines)
    watcher.stdin.write("\n")
    assert (finish(watcher) != "readable 0\n") == bool(flags)


@pytest.mark.parametrize("trusting", ["a", "b"])
def test_nodes_that_disagree_on_trust_are_refused(start_node, scripted_ranks, trusting):
    before = {trusting: ["env", "GRADBUS_TRUSTED_NETWORK=1"]}
    first = admitted(start_node("a", "--listen=127.0.0.1:0", before=before.get("a", ())))
    second = start_node("b", first.join, before=before.get("b", ()))
    cause = f"node b {'has' if trusting == 'b' else 'lacks'} --trusted-network"
    for node in (first, second):
        read_until(node, cause)
    (rank,) = scripted_ranks("job", None, second, GRADBUS_TIMEOUT="200ms")
    assert cause in rank.ask("join world")


@MODES
def test_status_and_doctor_say_whether_data_is_sealed(start_node, flags):
    node = admitted(start_node("a", "--listen=127.0.0.1:0", *flags))
    assert read_status(node)["daemons"][0]["cluster"]["trusted_network"] == bool(flags)
    status = run(GRADBUS, "status", "--socket", node.socket)
    assert ("data: not sealed" if flags else "data: sealed") in status
    findings = run(GRADBUS, "doctor", "--socket", node.socket, status=None)
    assert re.search("network data node a " + ("trusts" if flags else "seals"), findings)


def test_the_flag_overrides_the_file_and_that_the_variable(folder):
    (folder / "conf").write_text("[cluster]\ntrusted-network = no\n")
    check, config = [GRADBUSD, "--check-config"], f"--config={folder}/conf"
    assert "trusted-network = no" in run(*check)
    assert "trusted-network = yes" in run(*check, GRADBUS_TRUSTED_NETWORK=1)
    assert "trusted-network = no" in run(*check, config, GRADBUS_TRUSTED_NETWORK=1)
    assert "trusted-network = yes" in run(*check, config, "--trusted-network")
    assert "GRADBUS_TRUSTED_NETWORK" in run(*check, status=1, GRADBUS_TRUSTED_NETWORK="maybe")

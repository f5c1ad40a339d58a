"""How daemons find, admit, refuse and lose each other."""

import contextlib
import os
import re
import select
import signal
import socket
import struct
from pathlib import Path

import pytest
from tools import (
    ADMITTED,
    GRADBUS,
    GRADBUSD,
    PATIENCE,
    PROBE,
    ROOT,
    admitted,
    enter,
    finish,
    network_sockets,
    read_until,
    run,
    unshare,
)

VERSION = int(
    re.findall(r"CLUSTER_VERSION = (\d+)", (ROOT / "daemon/cluster/node.h").read_text())[0]
)
GREETING_BYTES = 48
PROOF_BYTES = 48


def greeting(version=VERSION):
    return b"gradbus\n" + struct.pack("<II", version, version) + os.urandom(32)


def proof_header(size=16):
    return struct.pack("<IIQ", size, 1, 0)


def call(node):
    return socket.create_connection(("127.0.0.1", node.port), PATIENCE)


def read_to_end(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


def stop(node):
    node.terminate()
    return finish(node)


@pytest.mark.parametrize("loop", ["auto", "epoll"])
def test_nodes_are_admitted_in_successive_epochs(start_node, loop):
    head = admitted(start_node("head", "--listen=127.0.0.1:0", "--loop", loop))
    node = admitted(start_node("a", head.join, "--loop", loop))
    assert (head.coordinates, node.coordinates) == (True, False)
    assert (node.incarnation, node.count) == (head.incarnation, head.count + 1)
    stop(node)
    read_until(head, "node a left the cluster: it died or closed its connection")
    stop(head)


def test_a_node_may_start_before_its_coordinator_and_outlive_it(start_node, port):
    join = f"--coordinator=127.0.0.1:{port}"
    node = start_node("a", join)
    read_until(node, f"cannot reach the coordinator at 127.0.0.1:{port}")
    incarnations = set()
    for _ in range(3):
        head = admitted(start_node("head", join, f"--listen=127.0.0.1:{port}"))
        assert admitted(node).incarnation == head.incarnation
        incarnations.add(head.incarnation)
        head.kill()
        head.wait()
    assert len(incarnations) == 3
    stop(node)


def test_a_restarted_node_rejoins(start_node, head):
    for _ in range(3):
        node = admitted(start_node("a", head.join))
        node.kill()
        node.wait()


def test_a_silent_node_gives_its_name_up_to_its_successor(start_node):
    head = admitted(start_node("head", "--listen=127.0.0.1:0", limit="1s"))
    first = admitted(start_node("a", head.join))
    first.send_signal(signal.SIGSTOP)
    admitted(start_node("a", head.join))
    assert "silent" in read_until(head, "node a left")


def test_a_node_that_was_silent_rejoins_when_it_wakes(start_node):
    head = admitted(start_node("head", "--listen=127.0.0.1:0", limit="1s"))
    node = admitted(start_node("a", head.join))
    before = node.count
    node.send_signal(signal.SIGSTOP)
    read_until(head, "node a left the cluster: it has been silent for 1 s")
    node.send_signal(signal.SIGCONT)
    assert admitted(node).count > before


def test_a_coordinator_that_was_suspended_blames_nobody(start_node):
    head = admitted(start_node("head", "--listen=127.0.0.1:0", limit="2s"))
    admitted(start_node("patient", head.join))
    clock = admitted(start_node("clock", head.join, limit="3s"))
    head.send_signal(signal.SIGSTOP)
    read_until(clock, "has been silent for 3 s")
    head.send_signal(signal.SIGCONT)
    admitted(clock)
    assert not re.search("node (patient|head) left", stop(head))


def test_ipv6(start_node):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 loopback here")
    head = admitted(start_node("head", "--listen=[::1]:0"))
    assert admitted(start_node("a", head.join)).host == "[::1]"


def test_host_names(start_node):
    head = admitted(start_node("head", "--listen=localhost:0"))
    node = admitted(start_node("a", f"--coordinator=localhost:{head.port}"))
    assert node.host in ("127.0.0.1", "[::1]")
    stop(node)


def test_a_chosen_address_is_advertised(start_node, head):
    assert admitted(start_node("a", head.join, "--listen=127.0.0.7:0")).host == "127.0.0.7"


def test_a_name_that_means_loopback_to_its_owner_is_not_advertised_as_that(
    start, start_node, folder
):
    hosts = folder / "hosts"
    hosts.touch()
    script = (
        f"ip link set lo up && ip address add 10.9.0.1 dev lo && mount --bind {hosts} /etc/hosts"
    )
    machine = start(*unshare("--net", "--mount"), "sh", "-c", f"{script} && echo ready && cat")
    if "ready" not in machine.stdout.readline():
        pytest.skip("the namespace cannot be set up here")
    inside = enter(machine, "--net", "--mount")
    early = start_node("early", "--coordinator=head:7000", before=inside)
    read_until(early, "cannot reach the coordinator at head:7000")
    hosts.write_text("127.0.1.1 head\n")
    head = start_node("head", "--listen=head:7000", "--coordinator=head:7000", before=inside)
    assert admitted(head).coordinates
    admitted(early)
    far = start_node("far", "--coordinator=10.9.0.1:7000", "--listen=0.0.0.0:0", before=inside)
    assert admitted(far).host == "10.9.0.1"
    for node in head, early:
        read_until(node, f"other machines reach this node at 10.9.0.1:{node.port}")


def test_32_daemons_are_all_admitted(start_node, port):
    join = f"--coordinator=127.0.0.1:{port}"
    nodes = [start_node(f"n{number}", join) for number in range(31)]
    nodes.append(start_node("head", join, f"--listen=127.0.0.1:{port}"))
    assert len({admitted(node).count for node in nodes}) == 32


def test_a_wrong_key_is_refused_on_both_sides(start_node, head, folder):
    run(GRADBUS, "keygen", folder / "other")
    node = start_node("a", head.join, "--key-file", folder / "other")
    assert ADMITTED not in read_until(node, "has a different key")
    read_until(head, "refused a connection from 127.0.0.1: it has a different key")


def test_a_duplicate_name_is_refused_until_it_is_free(start_node, head):
    first = admitted(start_node("a", head.join))
    second = start_node("a", head.join)
    reason = f"the name a is taken by the daemon at 127.0.0.1:{first.port}"
    assert ADMITTED not in read_until(second, reason)
    read_until(head, reason)
    stop(first)
    admitted(second)


def test_only_the_coordinator_admits(start_node, head):
    node = admitted(start_node("a", head.join))
    read_until(start_node("b", node.join), "it is not the coordinator")


BAD_STARTS = {
    "does not speak gradbus's cluster protocol": b"GET /\n",
    f"speaks cluster protocol 1, and this daemon {VERSION}; upgrade": greeting(1),
    "oversized frame (4294967295 bytes": greeting() + proof_header(2**32 - 1),
    "oversized frame (17 bytes": greeting() + proof_header(17),
    "truncated frame": greeting() + proof_header() + b"half",
    "has a different key": greeting() + proof_header() + bytes(32),
}


def test_bad_callers_are_refused_and_a_running_job_does_not_notice(start, start_node, head):
    job = start(GRADBUS, "run", "-n", 2, PROBE, "who", "wait", "who", GRADBUS_SOCKET=head.socket)
    read_until(job, "waiting")
    for reason, data in BAD_STARTS.items():
        with call(head) as connection:
            connection.sendall(data)
            if reason == "truncated frame":
                connection.shutdown(socket.SHUT_WR)
            read_to_end(connection)
        read_until(head, reason)
    admitted(start_node("a", head.join))
    assert "rank 0 of 2 sum 2" in finish(job)
    stop(head)


def test_a_local_job_does_not_notice_the_coordinators_death(start, start_node, head):
    node = admitted(start_node("a", head.join))
    job = start(GRADBUS, "run", "-n", 2, PROBE, "wait", "who", GRADBUS_SOCKET=node.socket)
    read_until(job, "waiting")
    head.kill()
    read_until(node, "cannot reach the coordinator")
    assert finish(job).count("sum 2") == 2


def test_a_caller_that_says_nothing_is_refused(start_node):
    head = admitted(start_node("head", "--listen=127.0.0.1:0", limit="1s"))
    with call(head) as connection:
        read_to_end(connection)
    read_until(head, "it did not finish the handshake in 1 s")


def test_a_reflected_greeting_is_refused(head):
    with call(head) as connection:
        connection.sendall(connection.recv(GREETING_BYTES, socket.MSG_WAITALL))
        read_to_end(connection)
    read_until(head, "echoed this daemon's own greeting")


def test_many_idle_callers_are_bounded_and_keep_no_node_out(start_node, head):
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(call(head)).recv(1)
        assert len(list(Path(f"/proc/{head.pid}/fd").iterdir())) < 300
        admitted(start_node("a", head.join))
    assert len(stop(head).splitlines()) < 10


@pytest.fixture
def relayed(start_node, head):
    """A node that joined through a relay: what each side sent, and the relay's far socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        node = start_node("a", f"--coordinator=127.0.0.1:{listener.getsockname()[1]}")
        near = listener.accept()[0]
        with near, call(head) as far:
            said, answered = b"", b""
            while len(answered) <= GREETING_BYTES + PROOF_BYTES:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(4096)
                    assert data
                    (far if source is near else near).sendall(data)
                    said += data if source is near else b""
                    answered += data if source is far else b""
            admitted(node)
            yield said, answered, far


def test_a_recorded_handshake_cannot_be_replayed(head, relayed):
    with call(head) as connection:
        connection.sendall(relayed[0])
        read_to_end(connection)
    assert "left" not in read_until(head, "replayed a handshake")


@pytest.mark.parametrize("kind", ["repeated", "reflected", "forged", "oversized", "truncated"])
def test_an_open_link_ends_at_a_frame_that_its_node_did_not_send(head, relayed, kind):
    said, answered, far = relayed
    after_handshake = slice(GREETING_BYTES + PROOF_BYTES, None)
    frames = {
        "repeated": said[after_handshake],
        "reflected": answered[after_handshake],
        "forged": struct.pack("<IIQ", 0, 2, 0) + bytes(16),
        "oversized": struct.pack("<IIQ", 256 * 1024 + 1, 8, 0),
        "truncated": said[after_handshake][:-1],
    }
    far.sendall(frames[kind])
    far.shutdown(socket.SHUT_WR)
    reason = kind if kind in ("oversized", "truncated") else "forged, repeated or out of order"
    assert reason in read_until(head, "node a left the cluster")


def test_a_daemon_has_no_network_socket_unless_told(start_daemon, head):
    assert network_sockets(head.pid)
    assert not network_sockets(start_daemon("--node=a").pid)


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--listen=127.0.0.1:0", "need --key-file"),
        ("--coordinator=127.0.0.1:1", "need --key-file"),
        ("--key-file=key", "needs --listen or --coordinator"),
        ("--coordinator=head", "HOST:PORT"),
        ("--coordinator=head:0", "from 1 to 65535"),
        ("--listen=::1:7000", "HOST:PORT"),
        ("--listen=:7000", "HOST:PORT"),
        ("--listen=head:65536", "HOST:PORT"),
        ("--node=two words", "without spaces"),
        ("--node=" + "n" * 64, "1 to 63"),
        ("--heartbeat-limit=0", "from 100ms"),
    ],
)
def test_wrong_flags_are_explained(flag, text):
    assert text in run(GRADBUSD, flag, status=2)


def test_a_port_in_use_is_an_error(start_node, head, key):
    taken = f"127.0.0.1:{head.port}"
    assert "in use" in finish(start_node("a", f"--listen={taken}"), status=1)
    variables = {"GRADBUS_COORDINATOR": taken, "GRADBUS_LISTEN": taken, "GRADBUS_KEY_FILE": key}
    assert f"cannot listen on {taken}" in run(PROBE, status=1, **variables)

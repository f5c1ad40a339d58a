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
    admitted,
    enter,
    finish,
    own_processes,
    read_until,
    run,
    unshare,
    wait_for,
)

GREETING_BYTES = 48
PROOF_BYTES = 48


def greeting(version=4):
    return b"gradbus\n" + struct.pack("<II", version, version) + os.urandom(32)


def proof_header(size=16):
    return struct.pack("<IIQ", size, 1, 0)


@pytest.fixture
def head(start_node):
    return admitted(start_node("head", "--listen=127.0.0.1:0"))


def call(node):
    return socket.create_connection(("127.0.0.1", node.port), PATIENCE)


def read_to_end(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


def stop(node):
    node.terminate()
    return finish(node)


def network_sockets(pid):
    names = [Path(f"/proc/{pid}/net/{kind}") for kind in ("tcp", "tcp6", "udp", "udp6")]
    rows = [row for name in names if name.exists() for row in name.read_text().splitlines()[1:]]
    own = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(link.readlink()))
    return [row for row in rows if f"socket:[{row.split()[9]}]" in own]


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
    "speaks cluster protocol 1, and this daemon 4; upgrade": greeting(1),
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


def test_keygen_makes_a_private_key_and_never_overwrites(key, folder):
    text = key.read_text()
    assert re.fullmatch(r"gradbus-key-1:[0-9a-f]{64}\n", text)
    assert key.stat().st_mode & 0o777 == 0o600
    assert "exists already" in run(GRADBUS, "keygen", key, status=1)
    assert key.read_text() == text
    run(GRADBUS, "keygen", folder / "other")
    assert (folder / "other").read_text() != text
    run(GRADBUS, "keygen", status=2)


def test_a_key_survives_an_editor(start_node, head, key):
    key.write_bytes(key.read_bytes().strip() + b" \t\r\n\r\n")
    admitted(start_node("a", head.join))


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620, 0o602])
def test_a_key_that_others_can_use_is_refused(start_node, key, mode):
    key.chmod(mode)
    assert f"chmod 600 {key}" in finish(start_node("a", "--listen=127.0.0.1:0"), status=1)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "no gradbus key"),
        ("gradbus-key-2:" + "a" * 64, "upgrade"),
        ("gradbus-key-1:" + "a" * 62, "damaged"),
        ("gradbus-key-1:" + "a" * 66, "damaged"),
        ("gradbus-key-1:" + "a" * 64 + " x", "damaged"),
    ],
)
def test_a_damaged_key_is_refused_without_being_quoted(start_node, key, content, text):
    key.write_text(content)
    output = finish(start_node("a", "--listen=127.0.0.1:0"), status=1)
    assert text in output
    assert "a" * 16 not in output


def test_embedded_daemons_form_a_cluster(start, key, port, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GRADBUS_JOB", str(folder))
    monkeypatch.setenv("GRADBUS_COORDINATOR", f"127.0.0.1:{port}")
    secret = key.read_text().strip()
    keys = {"a": {"GRADBUS_KEY_FILE": "key"}, "b": {"GRADBUS_KEY": secret}}
    for name, variables in keys.items():
        read_until(start(PROBE, "wait", GRADBUS_NODE=name, **variables), "waiting")
    daemons = own_processes("gradbusd")
    # The coordinator listens, and has both ends of its own link and one of the other's.
    wait_for(lambda: sorted(len(network_sockets(pid)) for pid in daemons) == [2, 4])
    for pid in daemons:
        assert secret.encode() not in Path(f"/proc/{pid}/environ").read_bytes()


def test_embedded_daemons_of_one_machine_need_no_names(start, head, key):
    variables = {"GRADBUS_COORDINATOR": f"127.0.0.1:{head.port}", "GRADBUS_KEY_FILE": key}
    ranks = [start(PROBE, "wait", **variables) for _ in range(2)]
    wait_for(lambda: len(network_sockets(head.pid)) == 5)
    for rank in ranks:
        finish(rank)
    assert "refused" not in read_until(head, "left") + read_until(head, "left")


@pytest.mark.parametrize("launcher", [[], [GRADBUS, "run", "-n", 1]], ids=["library", "run"])
@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"GRADBUS_KEY_FILE": ""}, "needs GRADBUS_KEY_FILE or GRADBUS_KEY"),
        ({"GRADBUS_KEY_FILE": "/absent"}, "cannot open the key file /absent"),
        ({"GRADBUS_KEY_FILE": "", "GRADBUS_KEY": "secret"}, "GRADBUS_KEY holds no gradbus key"),
        ({"GRADBUS_KEY": "secret"}, "not both"),
        ({"GRADBUS_COORDINATOR": "head"}, 'GRADBUS_COORDINATOR is "head"'),
        ({"GRADBUS_NODE": "a b"}, 'GRADBUS_NODE is "a b"'),
        ({"GRADBUS_HEARTBEAT_LIMIT": "soon"}, 'GRADBUS_HEARTBEAT_LIMIT is "soon"'),
    ],
)
def test_a_bad_setting_is_the_error_of_connect(key, port, launcher, variables, text):
    good = {"GRADBUS_COORDINATOR": f"127.0.0.1:{port}", "GRADBUS_KEY_FILE": key}
    output = run(*launcher, PROBE, status=1, **good | variables)
    assert re.search(rf"GRADBUS_E\w+: .*{re.escape(text)}", output)
    assert "secret" not in output


def test_local_nodes_get_blocks_of_ranks():
    names = "RANK GROUP_RANK GROUP_WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GRADBUS_SOCKET"
    script = " ".join(["echo", *(f"${name}" for name in names.split()), "$GRADBUS_KEY"])
    output = run(GRADBUS, "run", "-n", 5, "--local-nodes", 3, "sh", "-c", script)
    rows = sorted(line.split() for line in output.splitlines())
    assert ["".join(row[:5]) for row in rows] == ["00302", "10312", "21302", "31312", "42301"]
    assert len({(row[1], row[5]) for row in rows}) == len({row[5] for row in rows}) == 3
    assert all(len(row) == 6 for row in rows)
    assert not own_processes("gradbusd")


def test_local_nodes_form_a_cluster_and_are_named_when_they_die(start):
    job = start(GRADBUS, "run", "-n", 3, "--local-nodes", 3, PROBE, "wait")
    read_until(job, "waiting")
    wait_for(lambda: len(own_processes("gradbusd")) == 3)
    daemons = {}
    for pid in own_processes("gradbusd"):
        variables = Path(f"/proc/{pid}/environ").read_text()
        daemons[re.search(r"NCCL_HOSTID=(node\d)", variables)[1]] = pid
    wait_for(lambda: [len(network_sockets(daemons[f"node{n}"])) for n in range(3)] == [5, 2, 2])
    os.kill(daemons["node2"], signal.SIGKILL)
    read_until(job, f"the daemon of node2 (pid {daemons['node2']}) was killed")
    job.terminate()
    job.wait(PATIENCE)
    assert not own_processes("gradbusd")


def test_a_restarted_rank_returns_to_its_local_node():
    script = f'echo "$RANK $GRADBUS_SOCKET"; {PROBE} && [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
    output = run(GRADBUS, "run", "-n", 2, "--local-nodes", 2, "--restart", "sh", "-c", script)
    places = re.findall(r"^\d @.*", output, re.MULTILINE)
    assert (len(places), len(set(places))) == (4, 2)


@pytest.mark.parametrize("command", [["run", "-n", 2, "true"], ["bench", "--ranks", 2]])
def test_more_local_nodes_than_ranks_is_wrong_usage(command):
    output = run(GRADBUS, command[0], "--local-nodes", 3, *command[1:], status=2)
    assert "ranks for only 2" in output


def test_bench_takes_local_nodes():
    assert "0 OK" in run(GRADBUS, "bench", "--local-nodes", 1, "-e", 8, "-n", 2)


@pytest.fixture
def job_name(start_daemon, folder, key, port):
    """The job of rank 0 of 2 on a machine with a given boot id, as a join's timeout tells it."""
    daemon = start_daemon(f"--listen=127.0.0.1:{port}", "--key-file", key)

    def name_on(machine, variables):
        variables = variables | {"GRADBUS_COORDINATOR": f"127.0.0.1:{port}"}
        (folder / "boot_id").write_text(machine)
        mount = f"mount --bind {folder}/boot_id /proc/sys/kernel/random/boot_id"
        command = [*unshare("--mount"), "sh", "-c", f"{mount} && {PROBE} who; exit 0"]
        output = run(*command, GRADBUS_SOCKET=daemon.socket, GRADBUS_TIMEOUT="1ms", **variables)
        if "mount:" in output:
            pytest.skip("the boot id cannot be replaced here")
        return re.search(r'job \("([^"]+)"', output)[1]

    return name_on


TORCHRUN = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "head", "MASTER_PORT": 29500}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 7}
MPICH = {"PMI_RANK": 0, "PMI_SIZE": 2}


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        TORCHRUN | {"LOCAL_WORLD_SIZE": 1},
        OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1},
        MPICH | {"MPI_LOCALNRANKS": 1},
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0},
    ],
)
def test_one_launch_has_one_name_on_all_machines(job_name, variables):
    assert job_name("a", variables) == job_name("b", variables)


def test_torchruns_agents_need_not_agree_on_the_restart_count(job_name):
    launch = TORCHRUN | {"LOCAL_WORLD_SIZE": 1}
    assert len({job_name("a", launch | {"TORCHELASTIC_RESTART_COUNT": n}) for n in (0, 1)}) == 1


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN | {"MASTER_ADDR": "127.0.0.1"},
        TORCHRUN | {"LOCAL_WORLD_SIZE": 2},
        OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 2},
    ],
)
def test_alike_launches_on_two_machines_are_two_jobs(job_name, variables):
    assert job_name("a", variables) == job_name("a", variables) != job_name("b", variables)

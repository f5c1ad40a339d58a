"""Clusters of a job's own daemons, as the library and --local-nodes start them."""

import os
import re
import signal
from pathlib import Path

import pytest
from tools import (
    GRADBUS,
    PATIENCE,
    PROBE,
    finish,
    network_sockets,
    own_processes,
    read_until,
    run,
    wait_for,
)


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

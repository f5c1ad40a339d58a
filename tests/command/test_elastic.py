"""Elastic training, as the demo runs it and on a network that is cut."""

import contextlib
import re
import signal
import uuid

import pytest
from scripted import read_status
from tools import BUILD, PATIENCE, ROOT, admitted, finish, read_until, run, wait_for

pytestmark = pytest.mark.plain_build

TRAINER = BUILD / "examples/train_elastic"
CONTROL_PORT = 7000


def test_training_survives_a_kill_and_a_join_with_the_same_weights_everywhere():
    output = run(ROOT / "examples/mlp/kill-and-replace", TRAINER)
    assert re.search(r"gone; going on with a b d\n.*joined; going on with a b d e\n", output, re.S)
    endings = re.findall(r"^(\w): test accuracy ([\d.]+)%, weights (\w+)", output, re.M)
    assert sorted(name for name, _, _ in endings) == ["a", "b", "d", "e"]
    assert len({ending[1:] for ending in endings}) == 1
    assert float(endings[0][1]) >= 85


@pytest.fixture
def start_trainer(network, start_node, start):
    job = uuid.uuid4()
    for number, machine in enumerate(network[:2]):
        flags = [f"--coordinator=node0:{CONTROL_PORT}"]
        flags += [] if number else [f"--listen=node0:{CONTROL_PORT}"]
        machine.daemon = start_node(machine.name, *flags, before=machine.inside, limit="2s")
        admitted(machine.daemon)

    def start_on(number, *flags):
        machine = network[number]
        names = {"GRADBUS_JOB": job, "GRADBUS_SOCKET": machine.daemon.socket}
        command = [*machine.inside, TRAINER, "--name", machine.name, *flags]
        return start(*command, GRADBUS_TIMEOUT=PATIENCE, **names)

    return start_on


@contextlib.contextmanager
def paused(trainer):
    """Or it might run out of steps meanwhile."""
    trainer.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        trainer.send_signal(signal.SIGCONT)


def test_a_node_that_is_cut_off_pauses_and_then_catches_up(network, start_trainer):
    flags = ["--steps", 3000, "--finish-with", 2]
    first = start_trainer(0, *flags)
    read_until(first, "step   200 of")
    with paused(first):
        second = start_trainer(1, *flags)
        wait_for(lambda: read_status(network[1].daemon)["daemons"][0]["jobs"])
    read_until(first, "has joined")
    with paused(first):
        network[0].drop(f"ip saddr {network[1].ipv4}")
        network[1].drop(f"ip saddr {network[0].ipv4}")
    read_until(first, "has gone")
    for machine in network:
        machine.heal()
    outputs = [finish(first), finish(second)]
    assert outputs[1].count("node1 has the model from node0") >= 2
    assert len({re.search(r"weights (\w+)", output)[1] for output in outputs}) == 1
    assert float(re.search(r"test accuracy ([\d.]+)%", outputs[0])[1]) >= 75


@pytest.mark.parametrize(
    ("hook", "rule"),
    [
        ("output", f"tcp dport != {CONTROL_PORT} tcp flags == syn reject with tcp reset"),
        ("input", f"tcp sport != {CONTROL_PORT} drop"),
    ],
    ids=["refused", "unanswered"],
)
def test_a_node_whose_data_does_not_get_through_is_turned_away(network, start_trainer, hook, rule):
    network[1].arrange(
        "nft", f"table inet cut {{ chain own {{ type filter hook {hook} priority 0; {rule}; }}; }}"
    )
    first = start_trainer(0, "--steps", 10**6)
    read_until(first, "step   200 of")
    assert "no data gets through" in finish(start_trainer(1, "--steps", 10**6), status=1)
    read_until(first, "step  1000 of")

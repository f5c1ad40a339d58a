"""The programs of docs/hangs.md: one command, or the error itself, gives the rank and its line."""

import re
import uuid

import pytest
from pythons import MARKS, PYTHONS, SCRIPTS, gradbus_run
from test_confinement import MIB, cgroup  # noqa: F401
from tools import ROOT, run, wait_for

pytestmark = [*MARKS, pytest.mark.parametrize("nodes", [1, 2])]
# It starts soonest.
PYTHON = PYTHONS[0]


def launch(nodes, program):
    return [
        *gradbus_run(PYTHON, 2, *["--local-nodes=2"] * (nodes == 2)),
        SCRIPTS / "hangs" / program,
    ]


def site(program, code):
    """The page must quote it too."""
    lines = (SCRIPTS / "hangs" / program).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if code in line]
    assert f"{program}:{number}" in (ROOT / "docs/hangs.md").read_text()
    return f"{program}:{number}"


def await_status(start, nodes, program, *patterns):
    """Each node's daemon must say it all."""
    job = uuid.uuid4().hex
    launcher = start(*launch(nodes, program), GRADBUS_JOB=job)
    texts = []

    def has_all():
        assert launcher.poll() is None, launcher.stdout.read()
        text = run(PYTHON.with_name("gradbus"), "status", "--stacks", "--job", job, status=None)
        texts[:] = [text]
        return all(len(re.findall(pattern, text)) == nodes for pattern in patterns)

    try:
        wait_for(has_all)
    finally:
        print(*texts)


def test_a_sleeping_data_set(start, nodes):
    name = "sleeping_data.py"
    asleep, backward = site(name, "time.sleep"), site(name, "backward")
    await_status(
        start,
        nodes,
        name,
        rf"for rank 1 \(.*\), which is at {asleep} in __getitem__ \(sleeping\)",
        rf"the call that waits is at {backward}\n",
        rf"the last call of rank 1 was allreduce .* at {backward}\n",
        rf"/{asleep} in __getitem__\n(?:.*/torch/.*\n)+.*/{name}:\d+ in <module>\n",
    )


def test_a_collective_that_one_rank_skips(nodes):
    name = "skipped_call.py"
    sites = f"rank 0 called it at {site(name, 'all_reduce')}, rank 1 at {site(name, 'barrier')}"
    output = run(*launch(nodes, name), status=1)
    assert len(re.findall(rf"called allreduce, rank 1 .* called barrier; {sites}\n", output)) == 2


def test_another_shape_on_one_rank(nodes):
    name = "other_shape.py"
    sites = f"rank 0 called it at {site(name, 'all_reduce')}, rank 1 at {site(name, 'all_reduce')}"
    output = run(*launch(nodes, name), status=1)
    assert len(re.findall(rf"rank 1 .* passed 30 elements; {sites}\n", output)) == 2


def test_a_deadlock_between_two_groups(start, nodes):
    name = "two_groups.py"
    first, second = site(name, "all_reduce(values"), site(name, "src=0")
    inside = r"in <module> \(inside another collective:"
    await_status(
        start,
        nodes,
        name,
        rf"allreduce #1 .* for rank 1 .* is at {second} {inside} broadcast #1 .* at {second}\)",
        rf"broadcast #1 .* for rank 0 .* is at {first} {inside} allreduce #1 .* at {first}\)",
    )


def test_a_rank_that_is_killed_for_memory(cgroup, nodes):  # noqa: F811
    limit = 768 * MIB
    settings = {
        1: {"memory.limit_in_bytes": limit, "memory.swappiness": 0},
        2: {"memory.max": limit, "memory.swap.max": 0},
    }
    name = "out_of_memory.py"
    output = run(*cgroup("memory", settings).inside, *launch(nodes, name), status=1)
    assert re.search(
        r"rank 1 \(pid \d+\) died, (probably )?killed by the kernel for lack of memory; "
        rf"its last call was allreduce #\d+ .* at {site(name, 'all_reduce')}",
        output,
    ), output

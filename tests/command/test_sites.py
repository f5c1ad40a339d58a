"""Call sites, the present line and the state of a late rank, in errors and in the monitor."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from scripted import ESCAPED, HOSTILE, await_stall, is_inert, only_job, together
from tools import BUILD, GRADBUS, PATIENCE, ROOT, finish, ranks_of, read_until, run, wait_for

PACKAGE = BUILD / "lib/gradbus/python"
LATE_RANK = ROOT / "tests/python/late_rank.py"
SCRIPTED = ROOT / "tests/command/scripted_rank.c"
PY_SPY = shutil.which("py-spy", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def site(path, code):
    lines = path.read_text().splitlines()
    return f"{path.name}:{next(n for n, line in enumerate(lines, 1) if code in line)}"


SUM, START = site(SCRIPTED, "(group, floats, floats"), site(SCRIPTED, "(group, input, input")
JOIN = site(SCRIPTED, "gradbus_join(")
FIRST, SECOND = site(LATE_RANK, "# the first"), site(LATE_RANK, "# the second")
ASLEEP = site(LATE_RANK, "    time.sleep") + " in sleep"


def status(daemon, *flags, path=""):
    return run(GRADBUS, "status", *flags, GRADBUS_SOCKET=daemon.socket, PATH=path)


@pytest.fixture(params=[1, 2], ids=["one-node", "two-nodes"])
def nodes(request, start_daemon, two_nodes):
    return two_nodes() if request.param == 2 else (start_daemon(),) * 2


@pytest.fixture
def late_ranks(start):
    """Starts a rank on each daemon, and has rank 0 wait."""
    if not PACKAGE.exists():
        pytest.skip("this build has no Python package")

    def start_ranks(daemons, action, seconds=PATIENCE, then=lambda _ranks: None, **variables):
        command = [os.environ.get("TEST_PYTHON", sys.executable), LATE_RANK, action, seconds]
        ranks = [
            start(*command, GRADBUS_SOCKET=daemon.socket, PYTHONPATH=PACKAGE, **names, **variables)
            for daemon, names in zip(daemons, ranks_of(action, len(daemons)), strict=True)
        ]
        for rank in ranks:
            read_until(rank, "ready")
        then(ranks)
        ranks[0].stdin.write("\n")
        ranks[0].stdin.flush()
        return ranks

    return start_ranks


def await_sleep(ranks):
    wait_for(lambda: "nanosleep" in Path(f"/proc/{ranks[1].pid}/wchan").read_text())


def test_a_mismatch_gives_both_lines_of_c(nodes, scripted_ranks):
    ranks = together(scripted_ranks("train", nodes[0], *nodes), "join world")
    assert ranks[2].ask("start 5") == "done"
    for rank in ranks[:2]:
        rank.tell("sum 4")
    for rank in ranks[:2]:
        assert rank.answer().endswith(f"4 elements; rank 2 called it at {START}, rank 0 at {SUM}")


@pytest.mark.plain_build
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-gdwarf-3"], "odd.c:4"),
        (["-gdwarf-5", "-O2", "-no-pie", "-ffunction-sections", "-Wl,--gc-sections"], "odd.c:4"),
        ([], r"step\+0x[0-9a-f]+"),
        (["-s"], r"odd\+0x[0-9a-f]+"),
    ],
)
def test_c_has_a_line_or_a_symbol_or_an_offset(folder, flags, expected):
    (folder / "odd.c").write_text(
        "#include <gradbus.h>\n#include <stdio.h>\nstatic void step(gradbus_group *g) {\n"
        "gradbus_broadcast(g, 0, 0, 0, GRADBUS_F32, gradbus_rank(g), 0);\n"
        "puts(gradbus_last_error()); }\nvoid unused(void) { puts(0); }\n"
        "int main(void) { gradbus_client *c; gradbus_group *g;\n"
        "gradbus_connect(0, &c); gradbus_join(c, 0, &g); step(g); gradbus_disconnect(c); }"
    )
    library = [f"-I{ROOT}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lgradbus"]
    run("cc", "-w", *flags, folder / "odd.c", "-o", folder / "odd", *library)
    output = run(GRADBUS, "run", "-n", 2, folder / "odd")
    assert re.search(rf"rank 0 called it at {expected}, rank 1 at {expected}\n", output), output


def test_a_timeout_says_that_a_line_of_c_cannot_be_had(nodes, scripted_ranks):
    ranks = together(scripted_ranks("train", *nodes), "join world")
    assert ranks[1].ask("start 1") == ranks[0].ask("sum 1") == "done"
    # Until its node has finished that one, rank 1 is not late for the next.
    wait_for(lambda: only_job(nodes[1])["groups"][0]["last_operations"][-1]["outcome"] == "done")
    ranks[1].stop()
    assert (
        f"to call it; rank 0 waits at {site(SCRIPTED, '.timeout_ms')}; rank 1 is stopped, at a "
        f'line that cannot be had, and its last call was allreduce #1 on group "world" at {START};'
    ) in ranks[0].ask("barrier 50")


def test_a_timeout_gives_the_last_call_even_if_the_daemon_is_stopped(start_daemon, scripted_ranks):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 1")
    daemon.send_signal(signal.SIGSTOP)
    assert re.search(f"does not say at which line rank 1 is, .* {SUM}", ranks[0].ask("barrier 50"))


def test_a_death_gives_the_last_call(nodes, scripted_ranks):
    ranks = together(scripted_ranks("train", *nodes), "join world", "sum 1")
    ranks[1].process.terminate()
    last = f'its last call was allreduce #1 on group "world" at {SUM}'
    assert f"died, killed by SIGTERM; {last}" in ranks[0].ask("sum 1")


def test_a_join_says_where_its_ranks_wait(nodes, scripted_ranks):
    ranks = scripted_ranks("train", *nodes, None)
    for rank in ranks:
        rank.tell("join world")
    assert await_stall(nodes[1])["site"] == JOIN


def test_a_joins_timeout_gives_the_line(nodes, scripted_ranks):
    (rank,) = scripted_ranks("train", nodes[1], None, GRADBUS_TIMEOUT=0.2)
    assert f"to join; rank 0 waits at {JOIN}; check" in rank.ask("join world")


def test_a_joins_mismatch_gives_both_lines(nodes, scripted_ranks):
    ranks = [
        *scripted_ranks("train", nodes[0], None),
        *scripted_ranks("train", None, nodes[1], None),
    ]
    for rank in ranks:
        rank.tell("join world")
    for rank in ranks:
        assert re.search(rf"; rank (.) called it at {JOIN}, rank (?!\1). at {JOIN}", rank.answer())


def test_a_round_says_where_its_members_wait_and_the_late_ones_last_call(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    members = scripted_ranks("train", daemon, daemon)
    for number, member in enumerate(members):
        assert member.ask(f"enrol m{number}") == "done"
    together(members, "submit", "take")
    assert members[0].ask("submit") == "done"
    stall = await_stall(daemon)
    assert stall["site"] == site(SCRIPTED, "gradbus_accumulator_submit(")
    release = site(SCRIPTED, "gradbus_accumulator_release(")
    assert f'the last call of member "m1" was release at {release}' in status(daemon)


@pytest.mark.plain_build
def test_a_splits_timeout_gives_the_present_line(start_daemon, late_ranks):
    ranks = late_ranks([start_daemon()] * 2, "sleep", 1, await_sleep, TEST_SPLIT=1)
    assert (
        f"to call split; rank 0 waits at {site(LATE_RANK, '.split(')}; rank 1 is at {ASLEEP} "
        f'(sleeping), and its last call was allreduce #1 on group "world" at {FIRST}'
    ) in finish(ranks[0], 1)


@pytest.mark.plain_build
def test_a_timeout_and_its_warning_give_the_present_line(nodes, late_ranks):
    ranks = late_ranks(nodes, "sleep", 1, await_sleep)
    words = (
        f"to call it; rank 0 waits at {SECOND}; rank 1 is at {ASLEEP} (sleeping), and its last "
        f'call was allreduce #1 on group "world" at {FIRST}'
    )
    assert f"{words}; if that is only slow" in finish(ranks[0], 1)
    assert words in read_until(nodes[0], "has waited")


@pytest.mark.plain_build
def test_each_state_and_line_is_had_without_ptrace(start_daemon, late_ranks):
    daemon = start_daemon()
    expected = {
        "compute": (site(LATE_RANK, "while sum"), "computing"),
        "hold_the_gil": (site(LATE_RANK, "PyDLL"), "sleeping"),
        "wait_for_the_disk": (site(LATE_RANK, "libc.clone"), "waiting for the disk"),
        "synchronise": (site(LATE_RANK, "torch/cuda"), "waiting for its GPU"),
        "wait_on_a_lock": (site(LATE_RANK, "Event"), "sleeping"),
    }
    for action in expected:
        in_thread = {"TEST_IN_THREAD": 1} if action == "compute" else {}
        late_ranks([daemon] * 2, action, **in_thread)

    def find():
        jobs = json.loads(status(daemon, "--json"))["daemons"][0]["jobs"]
        return {
            job["name"]: (str(late["line"]).split(" in ")[0], late["activity"])
            for job in jobs
            for stall in job["stalls"]
            for late in stall["waits_for"]
        }

    wait_for(lambda: find() == expected)


@pytest.mark.plain_build
def test_equal_stacks_are_folded_on_any_node_and_in_top(two_nodes, late_ranks):
    a, b = two_nodes()
    late_ranks([a, a, b, b], "recurse")
    folded = rf"ranks 1(, 2 and |-)3, sleeping, the innermost call first:\n +/.*/{ASLEEP}\n"
    for node in (a, b):
        text = wait_for(lambda n=node: re.search(folded, status(n, "--stacks"))).string
        assert text.count("innermost") == 1
        assert re.search(
            r"in recurse\n +500 more calls like the last\n.* in work\n.* in <module>\n", text
        )
        assert "innermost" not in status(node)
    assert "innermost" in run(GRADBUS, "top", "-n", 1, "--stacks", "--socket", a.socket, PATH="")


@pytest.mark.plain_build
@pytest.mark.skipif(not PY_SPY, reason="py-spy is not installed")
def test_py_spy_gives_the_stack_of_a_stopped_rank(start_daemon, late_ranks):
    daemon = start_daemon()
    ranks = late_ranks([daemon] * 2, "sleep", then=await_sleep)
    if ASLEEP.split()[0] not in (refusal := run(PY_SPY, "dump", "-p", ranks[1].pid, status=None)):
        pytest.skip(f"py-spy cannot read a rank here: {refusal}")
    ranks[1].send_signal(signal.SIGSTOP)
    wait_for(lambda: "rank 1, stopped: no stack can be had" in status(daemon, "--stacks"))
    text = status(daemon, "--stacks", path=Path(PY_SPY).parent)
    assert re.search(rf"rank 1, stopped, from py-spy, .*\n.*/{ASLEEP}\n", text), text


@pytest.mark.plain_build
def test_a_files_name_is_only_text(start_daemon, late_ranks):
    daemon = start_daemon()
    late_ranks([daemon] * 2, "call_from_a_hostile_file", TEST_NAME=f"/{HOSTILE}")
    (late,) = wait_for(lambda: [r for r in await_stall(daemon)["waits_for"] if r["line"]])
    assert (late["line"], late["stack"][0]) == tuple(
        f"{start}{ESCAPED}:2 in <module>" for start in ("", "/")
    )
    assert late["last_call"].endswith(f"{ESCAPED[-40:]}:1")
    assert is_inert(status(daemon, "--stacks"))


@pytest.mark.plain_build
def test_new_code_at_an_old_address_has_its_own_site(start_daemon, late_ranks):
    ranks = late_ranks([start_daemon()] * 2, "call_from_fresh_code")
    assert "all were named" in ranks[1].stdout.readline()


@pytest.mark.plain_build
def test_a_rank_that_leaves_early_is_placed(start_daemon, late_ranks):
    daemon = start_daemon()
    ranks = late_ranks([daemon] * 2, "leave", then=lambda ranks: ranks[1].wait())
    assert re.search(f"left the group; its last call was .* at {FIRST}", finish(ranks[0], 1))

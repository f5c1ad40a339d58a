"""Jobs under the kernel's own limits on memory, CPU time and descriptors."""

import contextlib
import os
import resource
import signal
import uuid
from pathlib import Path

import pytest
from scripted import read_status, together
from shortage import (
    ACCUMULATOR,
    GROUPS,
    await_released,
    held_resources,
    require_clear_cause,
    run_workload,
    stop,
)
from tools import GRADBUS, SCRIPTED_RANK, WORKLOAD, run, wait_for

pytestmark = pytest.mark.plain_build
MIB = 1 << 20


def own_cgroup(controller):
    """Returns its folder, and the version of cgroups that has the controller."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in lines:
        if controller in controllers.split(","):
            return Path(f"/sys/fs/cgroup/{controller}{path}"), 1
    return Path(f"/sys/fs/cgroup{lines[-1][2]}"), 2


class Cgroup:
    """A new one below the test's own. `inside` starts a command that runs in it."""

    def __init__(self, stack, controller, settings):
        parent, self.version = own_cgroup(controller)
        self.folder = parent / f"gradbus-test-{uuid.uuid4().hex}"
        try:
            self.folder.mkdir()
            stack.callback(self.remove)
            for name, value in settings[self.version].items():
                (self.folder / name).write_text(str(value))
        except OSError as error:
            pytest.skip(f"no cgroup with the {controller} controller can be made here: {error}")
        self.inside = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.folder / "cgroup.procs"]

    def count(self, file, key):
        lines = (self.folder / file).read_text().splitlines()
        return int(dict(line.split() for line in lines)[key])

    def remove(self):
        def is_removed():
            for pid in (self.folder / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            with contextlib.suppress(OSError):
                self.folder.rmdir()
            return not self.folder.exists()

        wait_for(is_removed)


@pytest.fixture
def cgroup():
    with contextlib.ExitStack() as stack:
        yield lambda controller, settings: Cgroup(stack, controller, settings)


def test_a_job_that_fills_its_cgroup_is_refused_and_not_killed(
    start_daemon, scripted_ranks, cgroup
):
    limit = 128 * MIB
    box = cgroup("memory", {1: {"memory.limit_in_bytes": limit}, 2: {"memory.max": limit}})
    # The daemon's own limit would otherwise come first.
    daemon = start_daemon("--memory-limit=1G", before=box.inside)
    ranks = scripted_ranks("train", daemon, daemon, command=[*box.inside, SCRIPTED_RANK])
    together(ranks, "join world", "sum 200000")
    granted = 0
    for size in (32 * MIB, 4 * MIB, MIB // 4):
        while (answer := ranks[0].ask(f"alloc {size}")) == "done":
            granted += size
        assert "GRADBUS_ENOMEM" in answer
        assert "the daemon's cgroup memory limit of 128 MiB" in answer
    assert limit / 2 < granted < limit
    together(ranks, "sum 200000")
    assert box.count("memory.oom_control" if box.version == 1 else "memory.events", "oom_kill") == 0
    for rank in ranks:
        rank.end()
    (successor,) = scripted_ranks("next", daemon)
    wait_for(lambda: successor.ask(f"alloc {limit // 2}") == "done")


def test_more_ranks_than_a_cpu_quota_allows_get_right_sums(start_daemon, cgroup):
    quota = {
        1: {"cpu.cfs_period_us": 10000, "cpu.cfs_quota_us": 2500},
        2: {"cpu.max": "2500 10000"},
    }
    box = cgroup("cpu", quota)
    daemon = start_daemon(before=box.inside)
    (found,) = read_status(daemon)["daemons"]
    assert (found["engines"], found["limits"]["cpu_quota"]) == (1, 1)
    for assists in (0, 1):
        output = run(
            *box.inside,
            *(GRADBUS, "run", "-n", 4, WORKLOAD, *GROUPS, *ACCUMULATOR),
            GRADBUS_SOCKET=daemon.socket,
            GRADBUS_ASSIST=assists,
        )
        assert output.count("done") == 4, output
    assert box.count("cpu.stat", "nr_throttled") > 0


@pytest.mark.parametrize("steps", [GROUPS, ACCUMULATOR], ids=["groups", "accumulator"])
def test_a_rank_with_too_few_descriptors_says_so(start, start_daemon, steps):
    daemon = start_daemon()
    held = held_resources(daemon)
    # With fewer, the loader cannot open the libraries.
    limit = 4
    while failures := run_workload(
        start, [daemon.socket] * 2, steps, ["prlimit", f"--nofile={limit}"]
    ):
        require_clear_cause(failures)
        await_released(daemon, held, {})
        limit += 1
    assert 4 < limit < 32


@pytest.mark.parametrize("steps", [GROUPS, ACCUMULATOR], ids=["groups", "accumulator"])
def test_a_daemon_with_too_few_descriptors_says_so_and_recovers(start, start_daemon, steps):
    daemon = start_daemon()
    held = held_resources(daemon)
    plenty = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    for spare in range(64):
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (held[0] + spare, plenty[1]))
        failures = run_workload(start, [daemon.socket] * 2, steps)
        require_clear_cause(failures)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, plenty)
        await_released(daemon, held, {})
        if not failures:
            break
    assert spare > 0
    assert not failures
    stop(daemon)


def test_a_join_that_lacks_a_descriptor_leaves_no_rank_behind(start_daemon, scripted_ranks):
    daemon = start_daemon()
    (rank,) = scripted_ranks("train", daemon)
    plenty = resource.prlimit(rank.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(rank.pid, resource.RLIMIT_NOFILE, (held_resources(rank)[0], plenty[1]))
    assert "GRADBUS_ELIMIT" in rank.ask("join world")
    wait_for(lambda: read_status(daemon)["daemons"][0]["users"][0]["groups"]["used"] == 0)
    resource.prlimit(rank.pid, resource.RLIMIT_NOFILE, plenty)
    together([rank], "join world", "sum 10")

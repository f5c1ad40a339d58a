"""How a process finds its daemon, its job and its rank."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from tools import PROBE, finish, own_processes, ranks_of, read_until, run, wait_for


def test_a_lone_process_is_rank_0_of_1():
    assert run(PROBE, "who") == "rank 0 of 1 sum 1\n"


def test_racing_ranks_get_one_daemon_which_exits_after_them(start, folder):
    ranks = [start(PROBE, "who", "wait", **names) for names in ranks_of(folder, 12)]
    for rank in ranks:
        assert "sum 12" in read_until(rank, "waiting")
    assert len(own_processes("gradbusd")) == 1
    for rank in ranks:
        finish(rank)
    wait_for(lambda: not own_processes())


@pytest.mark.plain_build
def test_the_embedded_daemon_keeps_nothing_of_its_starter(start, folder):
    cpu = min(os.sched_getaffinity(0))
    with (folder / "inherited").open("w") as file:
        pinned = ["taskset", "-c", cpu, PROBE, "wait"]
        rank = start(*pinned, pass_fds=[file.fileno()], LD_PRELOAD="libm.so.6")
    read_until(rank, "waiting")
    (daemon,) = own_processes("gradbusd")
    targets = " ".join(str(link.readlink()) for link in Path(f"/proc/{daemon}/fd").iterdir())
    assert "inherited" not in targets
    assert str(Path(f"/proc/{rank.pid}/fd/0").readlink()) not in targets
    assert str(Path(f"/proc/{rank.pid}/fd/1").readlink()) not in targets
    # Those that are left are the two ends of its own.
    pipes = [target for target in targets.split() if target.startswith("pipe:")]
    assert pipes == pipes[:1] * 2
    assert os.sched_getaffinity(daemon) >= os.sched_getaffinity(0)
    assert b"LD_PRELOAD" not in Path(f"/proc/{daemon}/environ").read_bytes()
    assert f"PPid:\t{rank.pid}\n" not in Path(f"/proc/{daemon}/status").read_text()


@pytest.mark.parametrize("kills_daemon", [False, True])
def test_nothing_is_left_after_sigkill(start, folder, kills_daemon):
    ranks = [start(PROBE, "posix=4096", "loop", **names) for names in ranks_of(folder, 3)]
    for rank in ranks:
        read_until(rank, "looping")
    (daemon,) = own_processes("gradbusd")
    sockets = [link.readlink().name for link in Path(f"/proc/{daemon}/fd").iterdir()]
    table = Path("/proc/net/unix")
    address = next(
        name
        for inode, name in re.findall(r"(\d+) (@gradbus/\S+)", table.read_text())
        if f"socket:[{inode}]" in sockets
    )
    # Another test's daemon may be between creating a name and removing it.
    wait_for(lambda: not list(Path("/dev/shm").glob("gradbus*")))
    for pid in own_processes(None if kills_daemon else "probe"):
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not own_processes() and address not in table.read_text())


def test_a_named_socket_that_does_not_answer_is_an_error(folder):
    output = run(PROBE, status=1, GRADBUS_SOCKET=folder / "absent")
    assert f"GRADBUS_EDAEMON_LOST: no daemon answers at {folder}/absent" in output
    assert not own_processes()


def test_the_users_service_is_found_unless_an_own_daemon_is_asked_for(start_daemon, folder):
    start_daemon("--memory-limit=1M", socket=folder / "gradbus/gradbus.sock")
    step = f"alloc={2 << 20}"
    assert "limit is 1 MiB" in run(
        PROBE, step, status=1, XDG_RUNTIME_DIR=folder, GRADBUS_EMBEDDED=0
    )
    assert "allocated" in run(PROBE, step, XDG_RUNTIME_DIR=folder, GRADBUS_EMBEDDED=1)


@pytest.mark.parametrize(("program", "text"), [("/absent", "cannot start"), ("false", "not start")])
def test_a_daemon_that_cannot_start_is_an_error(program, text):
    assert text in run(PROBE, status=1, GRADBUS_DAEMON=program)


def torchrun(rank, port=1, attempt=0):
    return {
        "RANK": rank,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": attempt,
    }


def open_mpi(rank, launch=1):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": launch}


def slurm(rank, step=1):
    return {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": step}


LAUNCHES = {
    "torchrun": lambda rank, launch: torchrun(rank, port=launch),
    "a restarted torchrun": lambda rank, launch: torchrun(rank, attempt=launch),
    "Open MPI": open_mpi,
    "PMI": lambda rank, launch: {"PMI_RANK": rank, "PMI_SIZE": 2, "PMI_JOBID": launch},
    "Slurm": slurm,
    "Open MPI in Slurm": lambda rank, launch: slurm(0) | open_mpi(rank, launch),
    "torchrun in both": lambda rank, launch: slurm(0) | open_mpi(0) | torchrun(rank, launch),
}


@pytest.mark.parametrize("launcher", LAUNCHES)
def test_two_launches_at_once_never_share_a_job(start_daemon, start, launcher):
    socket = start_daemon().socket
    ranks = {
        (rank, launch): start(
            PROBE,
            "who",
            GRADBUS_SOCKET=socket,
            PROBE_VALUE=launch,
            **LAUNCHES[launcher](rank, launch),
        )
        for rank in range(2)
        for launch in (1, 10)
    }
    for (rank, launch), process in ranks.items():
        assert finish(process) == f"rank {rank} of 2 sum {2 * launch}\n"


@pytest.mark.plain_build
@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="MPICH is not installed")
def test_mpichs_own_launcher_names_the_ranks(start_daemon, start):
    socket = start_daemon().socket
    command = ["mpiexec.mpich", "-hosts", "127.0.0.1", "-n", 3, "sh", "-c", f"{PROBE} who; true"]
    launches = {
        value: start(*command, GRADBUS_SOCKET=socket, PROBE_VALUE=value) for value in (1, 10)
    }
    for value, launch in launches.items():
        assert launch.stdout.read().count(f"of 3 sum {3 * value}\n") == 3


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"GRADBUS_RANK": 0}, "set both"),
        ({"GRADBUS_RANK": 0, "GRADBUS_WORLD_SIZE": 2}, "GRADBUS_JOB"),
        ({"GRADBUS_RANK": 2, "GRADBUS_WORLD_SIZE": 2, "GRADBUS_JOB": "j"}, 'GRADBUS_RANK is "2"'),
        ({"GRADBUS_JOB": "j" * 200}, "longer than"),
        ({"GRADBUS_TIMEOUT": "soon"}, 'GRADBUS_TIMEOUT is "soon"'),
        ({"GRADBUS_TIMEOUT": 0}, "more than 0"),
        ({"GRADBUS_TIMEOUT": 600000}, "give its unit, as in 600000ms or 600000s"),
        ({"GRADBUS_FAILURE_GRACE": 3000}, 'GRADBUS_FAILURE_GRACE is "3000", which is implausible'),
        ({"GRADBUS_RECORDS": "~/records"}, "~ is not expanded"),
        ({"GRADBUS_LOG": "$HOME/log"}, "$HOME is not expanded"),
        ({"GRADBUS_COORDINATOR": "127.0.0.1:1", "GRADBUS_KEY_FILE": "~/key"}, "~ is not expanded"),
        ({"GRADBUS_ASSIST": "maybe"}, 'GRADBUS_ASSIST is "maybe"'),
        ({"GRADBUS_KERNEL": "abacus"}, "portable"),
    ],
)
def test_a_bad_variable_is_named(variables, text):
    output = run(PROBE, "who", status=1, **variables)
    assert output.startswith("GRADBUS_EINVAL")
    assert text in output

"""gradbus run --mps, with a shell script in place of NVIDIA's program."""

import os
import re
import signal
from pathlib import Path

import pytest
from tools import GRADBUS, PROBE, finish, own_processes, read_until, run, wait_for

# Its daemon detaches and has a child, as the real one has its server.
CONTROL = """#!/bin/sh
command=${1:-$(cat)}
echo "$command $CUDA_MPS_PIPE_DIRECTORY $CUDA_VISIBLE_DEVICES" >>"$TEST_CALLS"
if [ "$command" = -d ]; then
    echo started >"$CUDA_MPS_LOG_DIRECTORY/control.log"
    setsid sh -c 'echo $$ >"$CUDA_MPS_PIPE_DIRECTORY/pid"; sleep 1000; :' &
    until [ -s "$CUDA_MPS_PIPE_DIRECTORY/pid" ]; do sleep 0.01; done
fi
[ "$command" != "$TEST_FAILS" ] || { echo "no luck" >&2; exit 3; }
[ "$command" != quit ] || kill -TERM "-$(cat "$CUDA_MPS_PIPE_DIRECTORY/pid")"
"""


@pytest.fixture(autouse=True)
def control(folder, monkeypatch):
    program = folder / "nvidia-cuda-mps-control"
    program.write_text(CONTROL)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("TEST_CALLS", str(folder / "calls"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return program


def shell(script: str, *flags: object) -> list[object]:
    return [GRADBUS, "run", "--mps", "-n", 2, *flags, "--", "/bin/sh", "-c", script]


def calls(folder: Path) -> list[list[str]]:
    return [line.split() for line in (folder / "calls").read_text().splitlines()]


def leftovers(folder: Path) -> list[Path]:
    return list(folder.glob("gradbus-mps-*"))


@pytest.mark.parametrize(("flags", "daemons"), [([], 1), (["--local-nodes", 2], 2)])
def test_the_ranks_and_their_own_daemon_are_its_clients(start, folder, flags, daemons):
    script = f'{PROBE} who; [ $RANK = 1 ] || {{ echo "at $CUDA_MPS_PIPE_DIRECTORY"; cat; }}'
    launch = start(*shell(script, *flags), CUDA_MPS_PIPE_DIRECTORY=folder / "another")
    pipes = read_until(launch, "at /").partition("at ")[2].split()[0]
    assert Path(pipes).parent == folder
    assert Path(pipes).stat().st_mode & 0o777 == 0o700
    setting = f"CUDA_MPS_PIPE_DIRECTORY={pipes}\0".encode()
    environments = [Path(f"/proc/{pid}/environ").read_bytes() for pid in own_processes("gradbusd")]
    assert [setting in environment for environment in environments] == [True] * daemons
    assert "MPS" not in finish(launch)
    assert calls(folder) == [[command, pipes] for command in ("-d", "get_server_list", "quit")]
    assert not leftovers(folder)
    assert not own_processes("sleep")


def test_a_service_is_passed_over_and_a_named_daemon_refused(start_daemon, folder, monkeypatch):
    monkeypatch.delenv("GRADBUS_EMBEDDED")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    (folder / "gradbus").mkdir()
    service = start_daemon(socket=folder / "gradbus/gradbus.sock")
    show = "echo $GRADBUS_SOCKET"
    assert run(GRADBUS, "run", "-n", 1, "sh", "-c", show) == f"{service.socket}\n"
    assert run(*shell(show)).startswith("@gradbus/")
    output = run(*shell(show), status=1, GRADBUS_SOCKET=service.socket)
    assert "--mps needs a daemon of the launch's own, but GRADBUS_SOCKET" in output


def test_a_job_that_has_a_daemon_already_is_refused(start, monkeypatch):
    monkeypatch.setenv("GRADBUS_JOB", os.environ["TEST_MARK"])
    first = start(GRADBUS, "run", "-n", 1, "sh", "-c", "echo ready; cat")
    read_until(first, "ready")
    assert "has one already" in run(*shell("true"), status=1)
    finish(first)


@pytest.mark.parametrize(("given", "seen"), [("5,3", "0,1"), ("GPU-8e,7,-1", "GPU-8e,1,-1")])
def test_the_server_gets_the_visible_gpus_and_the_ranks_count_them_anew(folder, given, seen):
    output = run(*shell("echo $CUDA_VISIBLE_DEVICES"), CUDA_VISIBLE_DEVICES=given)
    assert output.split() == [seen, seen]
    assert calls(folder)[0][2] == given


def test_a_failed_launch_stops_it_and_keeps_its_logs(folder):
    logs = Path(re.search(r"MPS's logs are in (\S+)", run(*shell("exit 4"), status=1))[1])
    assert (logs / "control.log").read_text() == "started\n"
    assert leftovers(folder) == [logs]
    assert calls(folder)[-1][0] == "quit"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_launch_stops_it(start, folder, number):
    launch = start(*shell("echo ready; exec sleep 1000"))
    read_until(launch, "ready")
    # A scheduler signals every process of the job.
    os.kill(*own_processes("gradbus-mps"), signal.SIGTERM)
    launch.send_signal(number)
    wait_for(lambda: not own_processes())
    assert calls(folder)[-1][0] == "quit"
    assert not list(folder.glob("gradbus-mps-pipes-*"))


@pytest.mark.parametrize("command", ["-d", "get_server_list"])
def test_no_rank_starts_if_it_does_not(command):
    output = run(*shell("echo running"), status=1, TEST_FAILS=command)
    assert "cannot start MPS: nvidia-cuda-mps-control exited with status 3: no luck\n" in output
    assert "running" not in output
    assert not own_processes()


def test_one_that_does_not_quit_is_killed(folder):
    assert "MPS did not quit, and is killed" in run(*shell("true"), TEST_FAILS="quit")
    assert not own_processes("sleep")
    assert not leftovers(folder)


def test_a_missing_program_or_folder_is_named(control, folder):
    absent = folder / "absent"
    assert f"folder for MPS in {absent}" in run(*shell("true"), status=1, TMPDIR=absent)
    control.unlink()
    assert "--mps needs nvidia-cuda-mps-control" in run(*shell("true"), status=1, PATH=folder)
    assert not leftovers(folder)

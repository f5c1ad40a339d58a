import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest
from machines import Network
from scripted import ScriptedRank
from tools import (
    BUILD,
    GRADBUS,
    GRADBUSD,
    PATIENCE,
    SCRIPTED_RANK,
    admitted,
    environment,
    own_processes,
    read_until,
    run,
)

LAUNCHER_PREFIXES = ("GRADBUS_", "OMPI_", "PMI", "SLURM_", "TORCHELASTIC_", "MASTER_")


@pytest.fixture(autouse=True)
def _isolate(monkeypatch, tmp_path):
    """Keeps each test away from the machine's own daemons, and ends what it leaves running."""
    for name in list(os.environ):
        if name.startswith(LAUNCHER_PREFIXES) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GRADBUS_EMBEDDED", "1")
    monkeypatch.setenv("GRADBUS_RECORDS", str(tmp_path / "records"))
    monkeypatch.setenv("CONFIGURATION_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("GRADBUS_TIMEOUT", str(PATIENCE))
    monkeypatch.setenv("GRADBUS_FAILURE_GRACE", f"{PATIENCE}s")
    monkeypatch.setenv("TEST_MARK", uuid.uuid4().hex)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(3 * PATIENCE)
    yield
    signal.alarm(0)
    for pid in own_processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def folder():
    """Short enough for a socket's path, and open to other users."""
    with tempfile.TemporaryDirectory(prefix="gradbus-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def python_settings(monkeypatch, folder):
    monkeypatch.setenv("TEST_FOLDER", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(folder)


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start_process(*command, pass_fds=(), **variables):
            process = subprocess.Popen(
                [str(word) for word in command],
                env=environment(variables),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="surrogateescape",
                pass_fds=pass_fds,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def start_daemon(start, folder):
    def start_and_wait(*flags, before=(), socket=None):
        socket = socket or folder / "socket"
        daemon = start(*before, GRADBUSD, "--socket", socket, *flags)
        daemon.log = read_until(daemon, "listening")
        daemon.socket = socket
        return daemon

    return start_and_wait


@pytest.fixture
def key(folder):
    run(GRADBUS, "keygen", folder / "key")
    return folder / "key"


@pytest.fixture
def port():
    """Bound but not listening, so that only a daemon that is told this number can have it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@pytest.fixture
def start_node(start, folder, key):
    numbers = itertools.count()

    def start_named(name, *flags, before=(), limit=PATIENCE, socket=None):
        path = socket or folder / f"socket{next(numbers)}"
        limit = limit if isinstance(limit, str) else f"{limit}s"
        common = ["--socket", path, "--engines=1", "--key-file", key, "--heartbeat-limit", limit]
        node = start(*before, GRADBUSD, *common, "--node", name, *flags)
        node.socket = path
        return node

    return start_named


@pytest.fixture
def head(start_node):
    return admitted(start_node("head", "--listen=127.0.0.1:0"))


@pytest.fixture
def network(start, folder, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"] + ":/usr/sbin:/sbin")
    return Network(start, folder, count=3)


@pytest.fixture
def as_user(folder):
    """Gives the start of a command that runs a built program as that user."""

    def command(uid, program):
        for file in (program, BUILD / "lib/libgradbus.so.0"):
            if not (folder / file.name).exists():
                shutil.copy(file, folder)
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return [*become, "env", f"LD_LIBRARY_PATH={folder}", folder / program.name]

    return command


@pytest.fixture
def scripted_ranks(start):
    """Starts a job's ranks, one on each of the daemons given, where None leaves one out."""

    def start_ranks(job, *daemons, command=(SCRIPTED_RANK,), **variables):
        ranks = []
        for rank, daemon in enumerate(daemons):
            names = {"GRADBUS_JOB": job, "GRADBUS_RANK": rank, "GRADBUS_WORLD_SIZE": len(daemons)}
            if daemon:
                ranks.append(
                    ScriptedRank(
                        start(*command, GRADBUS_SOCKET=daemon.socket, **names, **variables)
                    )
                )
        return ranks

    return start_ranks


@pytest.fixture
def two_nodes(start_node):
    def start_both(*flags):
        first = admitted(start_node("a", "--listen=127.0.0.1:0", *flags))
        return first, admitted(start_node("b", first.join))

    return start_both

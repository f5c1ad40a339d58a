"""gradbus doctor: each check finds its fault, and gives a remedy."""

import itertools
import re
import signal

import pytest
from scripted import together
from tools import GRADBUS, PROBE, STAND_IN, after_mounting, needs_stand_in, read_until, run, unshare

TOPICS = [
    "daemon",
    "io_uring",
    "huge pages",
    "limits",
    "CPU quota",
    "driver",
    "peer access",
    "MPS",
    "NCCL",
    "GPU engine",
    "network data",
    "UCX",
    "coordinator",
]


def examine(daemon=None, before=(), status=0, **variables):
    """Gives each topic's last finding, having checked that every problem comes with a remedy."""
    # With no daemon named, a network namespace keeps other tests' daemons out of sight.
    where = (
        [GRADBUS, "doctor", "--socket", daemon.socket]
        if daemon
        else [*unshare("--net"), GRADBUS, "doctor"]
    )
    lines = [*run(*before, *where, status=status, **variables).splitlines(), ""]
    findings = {}
    for line, following in itertools.pairwise(lines):
        if found := re.match(r"(ok|skip|warn|FAIL) +(.{12}) (.*)", line):
            assert (found[1] in ("warn", "FAIL")) == ("remedy: " in following), line
            findings[found[2].strip()] = f"{found[1]} {found[3]}"
    assert list(findings) == TOPICS
    return findings


def test_a_sound_daemon_passes(start_daemon):
    daemon = start_daemon()
    findings = examine(daemon)
    assert findings["daemon"].startswith("ok gradbusd")
    assert re.match(r"ok 1\.\d+", findings["UCX"])


def test_a_missing_daemon_fails_whether_named_or_to_be_started(start_daemon):
    assert examine()["daemon"].startswith("ok ")
    daemon = start_daemon()
    daemon.send_signal(signal.SIGTERM)
    daemon.wait()
    assert "FAIL at" in examine(daemon, status=1)["daemon"]
    if "none is running" not in examine()["daemon"]:
        pytest.skip("this machine runs the service")
    assert (
        "FAIL none is running, and there is no /none"
        in examine(status=1, GRADBUS_DAEMON="/none")["daemon"]
    )


@pytest.mark.plain_build
def test_it_sees_what_the_daemon_is_short_of(start_daemon, scripted_ranks):
    quota = after_mounting(
        "mount -t tmpfs none /sys/fs/cgroup", "echo 50000 100000 >/sys/fs/cgroup/cpu.max"
    )
    daemon = start_daemon(
        "--memory-limit=10M", before=[*quota, "prlimit", "--nofile=100", PROBE, "no-uring"]
    )
    findings = examine(daemon)
    assert findings["io_uring"].startswith("warn")
    assert findings["limits"] == "warn the daemon may open only 100 descriptors"
    assert findings["CPU quota"].startswith(
        "warn the daemon may use only 1 of" if int(run("nproc", OMP_NUM_THREADS="")) > 1 else "ok"
    )
    together(scripted_ranks("train", daemon), f"alloc {10 << 20}")
    assert examine(daemon)["limits"] == "warn the daemon has host_memory at 10.0M of 10.0M"


def test_it_sees_that_huge_pages_are_denied(start_daemon):
    disable_huge_pages = "ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)"
    deny = f"import ctypes, os, sys; {disable_huge_pages}; os.execv(sys.argv[1], sys.argv[1:])"
    assert examine(start_daemon(), before=["python3", "-c", deny])["huge pages"].startswith("warn")


def test_it_sees_an_unreachable_coordinator_and_a_broken_ucx(start_node, port, folder):
    node = start_node("b", f"--coordinator=127.0.0.1:{port}")
    read_until(node, "is not listening")
    (folder / "libucp.so.0").touch()
    findings = examine(node, status=1, LD_LIBRARY_PATH=folder)
    assert (
        findings["coordinator"]
        == f"FAIL node b cannot reach the coordinator at 127.0.0.1:{port}: it is not listening"
    )
    assert findings["UCX"].startswith("skip jobs cannot use RDMA")
    assert findings["network data"].startswith("ok node b seals its data")
    read_until(start_node("a", f"--listen=127.0.0.1:{port}"), "admitted")
    read_until(node, "admitted")
    assert examine(node)["coordinator"].startswith("ok")


def test_it_tries_the_coordinator_that_the_environment_names(start_daemon, start_node, port):
    daemon = start_daemon()
    named = {"GRADBUS_COORDINATOR": f"127.0.0.1:{port}"}
    assert examine(daemon, status=1, **named)["coordinator"] == "FAIL there is no key for it"
    assert "refused" in examine(daemon, GRADBUS_KEY="k", **named)["coordinator"]
    read_until(start_node("a", f"--listen=127.0.0.1:{port}"), "admitted")
    assert examine(daemon, GRADBUS_KEY="k", **named)["coordinator"].startswith("ok")


@needs_stand_in
def test_it_checks_the_gpus_of_the_simulator(start_daemon, folder, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}:{STAND_IN}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def marks(**variables):
        return [
            examine(daemon, **variables)[topic].split()[0]
            for topic in ("driver", "peer access", "MPS")
        ]

    assert marks(CUDASIM_PEERS="oneway") == ["ok", "warn", "warn"]
    (folder / "control").touch()
    assert marks() == ["ok", "ok", "ok"]
    assert "too old" in examine(daemon, status=1, CUDASIM_DRIVER_VERSION=11000)["driver"]
    (folder / "nccl.c").write_text("int ncclGetVersion(int *v) { *v = VERSION; return 0; }")
    for version, verdict in ((22105, "warn .* 2.21.5, .* needs 2.22"), (22203, "ok 2.22.3, at /")):
        library = folder / "libnccl.so.2"
        run("gcc", "-shared", f"-DVERSION={version}", folder / "nccl.c", "-o", library)
        assert re.match(verdict, examine(daemon)["NCCL"])


@needs_stand_in
def test_it_says_which_engine_jobs_get_and_why(start_daemon, folder, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}:{STAND_IN}")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def engine(wish, status=0, **variables):
        return examine(daemon, status=status, GRADBUS_GPU_ENGINE=wish, **variables)["GPU engine"]

    assert engine("").startswith('ok "worker", because no other engine has been tested')
    assert engine("ranks") == 'ok "ranks", because GRADBUS_GPU_ENGINE asks for it'
    assert "ranks" in engine("rank", status=1)
    assert engine("ranks", CUDASIM_PEERS="none").startswith('warn "ranks" cannot work')
    assert engine("any") == 'ok "worker" if ranks share a GPU without MPS'
    assert engine("any", GRADBUS_ASSIST=0) == 'ok "worker", because a rank has GRADBUS_ASSIST=0'
    (folder / "control").touch()
    assert engine("any") == 'ok "ranks" if the ranks share GPUs under MPS'

    (folder / "nccl.c").write_text("int ncclGetVersion(int *v) { *v = VERSION; return 0; }")
    build_nccl = ["gcc", "-shared", folder / "nccl.c", "-o", folder / "libnccl.so.2"]
    run(*build_nccl, "-DVERSION=22803")
    doctor = [GRADBUS, "doctor", "--socket", daemon.socket]
    assert '"ranks" if each rank has its own GPU' in run(*doctor, GRADBUS_GPU_ENGINE="any")
    apart = {"GRADBUS_GPU_ENGINE": "any", "CUDASIM_PEERS": "none"}
    assert '"nccl" if the ranks cannot map' in run(*doctor, **apart)
    run(*build_nccl, "-DVERSION=22707")
    assert '"worker" if the ranks cannot map' in run(*doctor, **apart)
    (folder / "libnccl.so.2").write_text("")
    assert '"worker" if the ranks cannot map' in run(*doctor, **apart)
    assert engine("nccl", status=1).startswith('FAIL "nccl" cannot work')

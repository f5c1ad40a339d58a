"""The Debian package under a real systemd. The tests share one system, and run in order."""

import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from container import USER_ID, Container
from scripted import HOSTILE, ScriptedRank, is_inert, together
from tools import BUILD, GRADBUSD, SCRIPTED_RANK, STAND_IN, finish, needs_stand_in, run, wait_for

pytestmark = pytest.mark.service

PACKAGE = os.environ.get("TEST_PACKAGE")
SOCKET = "/run/gradbus/gradbus.sock"
CONFIG = "/etc/gradbus/gradbus.conf"
BENCH = "gradbus bench -b 8M -e 8M -n 2 -w 1"


@pytest.fixture(scope="module")
def system():
    with tempfile.TemporaryDirectory(prefix="gradbus-") as name:
        root = Path(name) / "root"
        run("cp", "-a", os.environ["TEST_SYSTEM"], root)
        container = Container(root)
        try:
            container.await_boot()
            container.run(f"useradd --uid {USER_ID} --user-group --create-home trainer")
            container.run(f"dpkg -i {container.put(PACKAGE)}")
            container.put(SCRIPTED_RANK)
            yield container
        finally:
            container.halt()


@pytest.fixture(autouse=True)
def _show_journal(system):
    """For a test that fails."""
    yield
    print(system.run("journalctl --lines=25 --output=cat"))


@pytest.fixture
def ranks(system, start):
    def start_job(name="train"):
        script = "GRADBUS_JOB={} GRADBUS_RANK={} GRADBUS_WORLD_SIZE=2 exec /opt/scripted_rank"
        commands = [
            system.command(script.format(shlex.quote(name), rank), USER_ID) for rank in range(2)
        ]
        return together(
            [ScriptedRank(start(*command)) for command in commands], "join world", "sum 1000"
        )

    return start_job


@pytest.fixture
def override(system):
    """Restarts the service with more lines in its unit."""
    folder = system.root / "etc/systemd/system/gradbus.service.d"
    restart = "systemctl daemon-reload; systemctl reset-failed gradbus; systemctl restart gradbus"

    def add(lines):
        folder.mkdir()
        (folder / "test.conf").write_text(f"[Service]\n{lines}\n")
        system.run(restart)

    yield add
    shutil.rmtree(folder)
    system.run(restart)


def daemon_of(system, uid=0, before=""):
    (daemon,) = json.loads(system.run(f"{before} gradbus status --json", uid))["daemons"]
    return daemon


def journal(system, match="-u gradbus"):
    return [
        json.loads(line)
        for line in system.run(f"journalctl --sync; journalctl -o json {match}").splitlines()
    ]


def test_lintian_finds_no_error_and_the_versions_agree():
    run("lintian", "--allow-root", "--fail-on", "error", PACKAGE)
    assert (
        run("dpkg-deb", "--field", PACKAGE, "Version").strip()
        == run(GRADBUSD, "--version").split()[1]
    )


def test_it_runs_once_installed_as_its_own_user_and_hardened(system):
    assert (
        system.run("systemctl is-active gradbus.socket gradbus.service").split() == ["active"] * 2
    )
    assert system.run("systemd-analyze verify --man=no gradbus.socket gradbus.service") == ""
    assert system.run(f"stat -c %U /proc/{system.show('MainPID')}") == "gradbus\n"
    exposure = re.search(
        r"Overall exposure level.*: ([\d.]+)", system.run("systemd-analyze security gradbus")
    )
    assert float(exposure[1]) <= 2.5


def test_an_ordinary_user_runs_a_job_with_io_uring_and_affinity_at_hand(system, override):
    # Any call that the filter denies is now fatal.
    override(
        "SystemCallErrorNumber=kill\nExecStart=\n"
        "ExecStart=gradbusd --engines=2 --metrics=127.0.0.1:9477"
    )
    pid = system.show("MainPID")
    assert "0 OK" in system.run(f"GRADBUS_ASSIST=0 {BENCH}", USER_ID)
    read_status = json.loads(system.run("gradbus status --json", USER_ID))
    (daemon,) = read_status["daemons"]
    assert (str(daemon["pid"]), daemon["socket"]) == (pid, SOCKET)
    assert [job["user"] for job in daemon["jobs"] + read_status["ended"]] == ["trainer"]
    assert "Seccomp:\t2" in system.run(f"cat /proc/{pid}/status")
    # It has io_uring if the container does.
    unconfined = system.run("timeout -s TERM 0.5 gradbusd --socket=@plain || true")
    assert f"({daemon['loop']}," in unconfined
    system.run("gradbus doctor", USER_ID)


def test_a_cluster_works_in_the_sandbox(system, override, start):
    key = "/etc/gradbus/cluster.key"
    check = (
        f"gradbus keygen {key}; gradbusd --check-config --listen=127.0.0.1:7000 --key-file={key}"
    )
    system.run(re.search("run: (chown .*)", system.run(check))[1])
    override(f"ExecStart=\nExecStart=gradbusd --listen=127.0.0.1:7000 --key-file={key}")
    # UCX crosses loopback only under one boot id, and the sandbox does not see the container's.
    beside = f"nsenter --mount --target {system.show('MainPID')}"
    node = f"{beside} gradbusd --socket=@b --node=b --coordinator=127.0.0.1:7000 --key-file={key}"
    other = start(*system.command(f"{node} & read -r _ || kill $!; wait"))
    wait_for(lambda: daemon_of(system)["cluster"]["links"])
    script = "GRADBUS_SOCKET={} GRADBUS_JOB=j GRADBUS_RANK={} GRADBUS_WORLD_SIZE=2"
    script += " exec /opt/scripted_rank"
    both = [
        ScriptedRank(start(*system.command(script.format(socket, rank), USER_ID)))
        for rank, socket in enumerate([SOCKET, "@b"])
    ]
    together(both, "join world", "sum 200000")
    for rank in both:
        rank.end()
    finish(other)
    system.run(f"rm {key}")


@needs_stand_in
def test_a_gpu_worker_runs_in_the_sandbox_on_the_simulator(system, override):
    for folder in ("bin", "lib"):
        shutil.copytree(BUILD / folder, system.root / "opt" / folder, symlinks=True)
    system.put(STAND_IN / "libcuda.so.1", "/opt/lib")
    override("ExecStart=\nExecStart=/opt/bin/gradbusd\nEnvironment=LD_LIBRARY_PATH=/opt/lib")
    bench = "LD_LIBRARY_PATH=/opt/lib /opt/bin/gradbus bench --device -b 4K -e 4K -n 1 -w 1"
    assert "0 OK" in system.run(bench, USER_ID)


def test_a_connection_starts_it_and_the_sockets_folder_outlives_restarts(system):
    folder = system.run("stat -c %i /run/gradbus")
    system.run("systemctl stop gradbus.service; systemctl restart gradbus.socket")
    assert system.show("ActiveState") == "inactive"
    assert "0 OK" in system.run(BENCH, USER_ID)
    assert system.show("ActiveState") == "active"
    assert system.run("stat -c %i /run/gradbus") == folder


def test_a_killed_daemon_fails_its_jobs_and_comes_back(system, ranks):
    job, pid = ranks(), system.show("MainPID")
    system.run(f"kill -KILL {pid}")
    assert "GRADBUS_EDAEMON_LOST" in job[0].ask("sum 1")
    system.await_daemon_after(pid)
    ranks("next")
    system.run("systemctl restart gradbus")
    assert "GRADBUS_EDAEMON_LOST" in system.run("gradbus status --job next")


def test_the_watchdog_is_fed_until_the_daemon_is_frozen(system, override):
    override("WatchdogSec=3s")
    pid = system.show("MainPID")
    # systemctl shows this property in microseconds.
    first = int(system.show("WatchdogTimestampMonotonic"))
    wait_for(lambda: int(system.show("WatchdogTimestampMonotonic")) > first + 3e6)
    assert system.show("MainPID") == pid
    system.run(f"kill -STOP {pid}")
    system.await_daemon_after(pid)
    assert any("Watchdog timeout" in entry["MESSAGE"] for entry in journal(system))


def test_a_reload_changes_a_quota_under_a_running_job_and_a_bad_one_fails(system, ranks):
    job, pid = ranks(), system.show("MainPID")
    system.run(
        f"printf '[user trainer]\\nhost-memory = 20M\\n' >>{CONFIG}; systemctl reload gradbus"
    )
    wait_for(lambda: daemon_of(system, USER_ID)["users"][0]["host_memory"]["limit"] == 20 << 20)
    assert "quota of host memory is 20 MiB" in job[0].ask(f"alloc {20 << 20}")
    system.run(f"echo 'memry = 1G' >>{CONFIG}; ! systemctl reload gradbus")
    # A sync of the journal does not wait for a process's output.
    cause = re.compile(rf"{CONFIG}:\d+: unknown key")
    wait_for(lambda: any(cause.match(entry["MESSAGE"]) for entry in journal(system)))
    system.run(f"sed -i '/memry/d; s/20M/1G/' {CONFIG}; systemctl reload gradbus")
    together(job, "sum 1")
    assert system.show("MainPID") == pid


def test_the_journal_has_fields_and_stays_inert(system, ranks):
    job = ranks(HOSTILE + "\nPRIORITY=0")
    assert job[0].ask("abort") == "done"
    for rank in job:
        rank.end()

    def entries():
        return [
            entry
            for entry in journal(system, f"GRADBUS_UID={USER_ID}")
            if "EABORTED" in entry["MESSAGE"]
        ]

    (entry,) = wait_for(entries)
    assert entry["GRADBUS_JOB"].startswith(r'a"\b\x0a\x1b[2J')
    assert entry["GRADBUS_JOB"].endswith(r"\x0aPRIORITY=0")
    assert is_inert(entry["MESSAGE"])
    assert (entry["PRIORITY"], entry["SYSLOG_IDENTIFIER"]) == ("6", "gradbusd")


def test_a_users_own_service_takes_precedence_once_they_enable_it(system):
    runtime = f"/run/user/{USER_ID}"
    # These stand in for logind.
    for unit, lines in (
        ("user", "Environment=XDG_RUNTIME_DIR=/run/user/%i"),
        ("user-runtime-dir", "ExecStart=\nExecStart=install -d -o %i -m 700 /run/user/%i"),
    ):
        folder = system.root / f"etc/systemd/system/{unit}@.service.d"
        folder.mkdir()
        (folder / "test.conf").write_text(f"[Service]\n{lines}\n")
    system.run(f"systemctl daemon-reload; systemctl start user@{USER_ID}")
    own = f"export XDG_RUNTIME_DIR={runtime} HOME=/home/trainer;"
    assert (
        system.run(f"{own} systemctl --user is-enabled gradbus.socket", USER_ID, status=1)
        == "disabled\n"
    )
    assert "0 OK" in system.run(
        f"{own} systemctl --user enable --now gradbus.socket; GRADBUS_JOB=private {BENCH}", USER_ID
    )
    system.run(f"{own} systemctl --user reload gradbus", USER_ID)
    seen = system.run(f"gradbus status --socket {runtime}/gradbus/gradbus.sock")
    assert "of trainer" in seen
    assert f"{runtime}/gradbus" in system.run("gradbus status")
    system.run(f"systemctl stop user@{USER_ID}")


def test_an_upgrade_spares_running_jobs_and_keeps_the_configuration(system, ranks):
    job, pid = ranks(), system.show("MainPID")
    system.run(f"echo '# mine' >>{CONFIG}")
    bump = "sed -i 's/^Version: .*/&+next/' next/DEBIAN/control"
    system.run(
        f"cd /opt; dpkg-deb -R {Path(PACKAGE).name} next; {bump}; "
        "dpkg-deb -Znone -b next; dpkg -i next.deb"
    )
    wait_for(
        lambda: "will exit once there is no job" in [entry["MESSAGE"] for entry in journal(system)]
    )
    together(job, "sum 200000", "join another")
    assert system.run(f"readlink /proc/{pid}/exe").endswith("(deleted)\n")
    for rank in job:
        rank.end()
    assert (
        system.run(f"readlink /proc/{system.await_daemon_after(pid)}/exe") == "/usr/bin/gradbusd\n"
    )
    assert "# mine" in system.run(f"cat {CONFIG}")


def test_the_manuals_and_the_completion_are_installed(system):
    for page in ("man1/gradbus.1", "man5/gradbus.conf.5", "man8/gradbusd.8"):
        assert (system.root / f"usr/share/man/{page}.gz").exists()

    def complete(*words):
        script = f"""
            . /usr/share/bash-completion/completions/{words[0]}
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            _{words[0]} {words[0]}; echo "${{COMPREPLY[@]}}"
        """
        return system.run(f"bash -c {shlex.quote(script)}").split()

    assert complete("gradbus", "t") == ["top", "trace"]
    assert complete("gradbus", "status", "--j") == ["--job", "--json"]
    assert complete("gradbus", "top", "--sort", "w") == ["wait"]
    assert set(complete("gradbus", "run", "-n", "2", "--", "gradbusd")) == {"gradbusd"}
    assert complete("gradbusd", "--che") == ["--check-config"]


def test_a_purge_leaves_nothing(system):
    system.run("dpkg --purge gradbus")
    # A process may end between the listing and the reading.
    programs = system.run("cat /proc/[0-9]*/comm 2>/dev/null || true")
    assert "systemd" in programs
    assert "gradbusd" not in programs
    system.run("test ! -e /var/lib/gradbus")
    assert system.run("test ! -e /run/gradbus; find /etc /usr /var/cache -name '*gradbus*'") == ""

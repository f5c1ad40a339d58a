"""The built programs, and ways to run and watch them."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRADBUS_BUILD", ROOT / "build-test/plain"))
GRADBUS = BUILD / "bin/gradbus"
GRADBUSD = BUILD / "bin/gradbusd"
SCRIPTED_RANK = BUILD / "tests/scripted_rank"
PROBE = BUILD / "tests/probe"
SURVIVOR = BUILD / "tests/survivor"
WORKLOAD = BUILD / "tests/workload"
WRONG_INPUT = BUILD / "tests/libwrong_input.so"
TRAINER = BUILD / "examples/train_mlp"
STAND_IN = BUILD / "tests/cudasim"
ADMITTED = "admitted to the cluster"
# Only there to turn a hang into a failure. A shorter one saves time while a test is failing.
PATIENCE = int(os.environ.get("TEST_PATIENCE", "120"))


needs_stand_in = pytest.mark.skipif(
    not (STAND_IN / "libcuda.so.1").exists(),
    reason="this build has no stand-in GPU driver, which needs the CUDA toolkit",
)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


def run(*command, status=0, **variables):
    """Returns standard output and standard error together. A `status` of None takes any."""
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    assert status in (done.returncode, None), done.stdout
    return done.stdout


def environment(variables):
    return os.environ | {name: str(value) for name, value in variables.items()}


def finish(process, status=0):
    process.stdin.close()
    output = process.stdout.read()
    assert process.wait(PATIENCE) == status, output
    return output


def read_until(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"no {text!r} in {''.join(lines)!r}")


def admitted(node):
    """Waits for the next admission, and notes the address and the epoch that it gives."""
    line = read_until(node, ADMITTED).splitlines()[-1]
    found = re.search(r" at (\S+):(\d+) admitted.*epoch (\w+)\.(\d+)", line)
    node.host, node.port = found[1], int(found[2])
    node.incarnation, node.count = found[3], int(found[4])
    node.coordinates = "as its coordinator" in line
    node.join = f"--coordinator={node.host}:{node.port}"
    return node


def assert_trained_as_one_process(output, steps):
    """Ranks that agree may all be wrong. One process takes the same batches, and sums them itself.

    It adds in another order, so the last digits may differ.
    """
    found, expected = (
        re.search(r"loss ([\d.]+)\n(?:.*\n)*?test accuracy ([\d.]+)%", text)
        for text in (output, run(TRAINER, "--steps", steps))
    )
    assert float(found[1]) == pytest.approx(float(expected[1]), abs=0.0005)
    assert float(found[2]) == pytest.approx(float(expected[2]), abs=0.1)


def ranks_of(job, size):
    return [
        {"GRADBUS_JOB": job, "GRADBUS_RANK": n, "GRADBUS_WORLD_SIZE": size} for n in range(size)
    ]


def wait_for(condition):
    """Returns what the condition gave."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def own_processes(name=None):
    """Live processes that this test started, at any remove, found by a variable they inherit."""
    mark = f"TEST_MARK={os.environ['TEST_MARK']}".encode()
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_own = mark in (path / "environ").read_bytes().split(b"\0")
            if is_own and name in (None, (path / "comm").read_text().strip()):
                found.append(int(path.name))
    return found


def network_sockets(pid):
    names = [Path(f"/proc/{pid}/net/{kind}") for kind in ("tcp", "tcp6", "udp", "udp6")]
    rows = [row for name in names if name.exists() for row in name.read_text().splitlines()[1:]]
    own = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(link.readlink()))
    return [row for row in rows if f"socket:[{row.split()[9]}]" in own]


def is_gone(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def unshare(*flags):
    """The start of a command in new namespaces. Skips the test where they cannot be had."""
    command = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), *flags]
    if subprocess.run([*command, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not create namespaces here")
    return command


def enter(process, *flags):
    """The start of a command in the namespaces of a process that unshare() started."""
    user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return ["nsenter", "--target", process.pid, *user, *flags]


def after_mounting(*mounts):
    return [*unshare("--mount"), "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "-"]

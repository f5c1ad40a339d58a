"""TEST_FAULTS says how many faults to inject, and TEST_SEED which. With etcd it is a third."""

import os
import random
import shutil
import signal

import pytest
from chaos import HEAP_SLACK_BYTES, Chaos, ChaosWithEtcd, Job, Node
from etcd import needs_etcd, start_on_new_machine
from tools import BUILD, PATIENCE, STAND_IN, needs_root

FAULTS = int(os.environ.get("TEST_FAULTS", "60"))
SEED = int(os.environ.get("TEST_SEED", "1"))
FAULTS_BETWEEN_AUDITS = 500
HAS_GPUS = (STAND_IN / "libnccl.so.2").exists()
NOTHING = {"segments": 0, "workers": 0, "threads": 0, "charges": 0}
# The user, the job's name, its kind of memory and of process, and each job rank's node.
JOBS = [
    (61001, "train", "host", "rank", [0, 1, 2, 1]),
    (61002, "train", "host", "rank", [2, 2, 2]),
    (61002, "tune", "gpu", "rank", [0, 1, 2]),
    (61003, "tune", "gpu", "rank", [1, 1]),
    (61001, "elastic", "host", "member", [0, 1, 2, 2]),
    (61002, "elastic", "host", "member", [1, 2, 1]),
    (61004, "elastic", "gpu", "member", [0, 1, 2]),
]


needs_gpus = pytest.mark.skipif(not HAS_GPUS, reason="this build has no stand-in driver and NCCL")
# Where the GPU jobs are skipped, the others still run.
VARIANTS = [pytest.param("with GPU jobs", marks=needs_gpus), *([] if HAS_GPUS else ["host only"])]


@pytest.fixture(params=["fixed", pytest.param("elected", marks=needs_etcd)])
def etcd(request, network, folder):
    return start_on_new_machine(network, folder) if request.param == "elected" else None


@pytest.fixture(params=VARIANTS)
def chaos(request, network, etcd, folder, key, as_user, tmp_path):
    has_gpus = request.param == "with GPU jobs"
    if has_gpus:
        shutil.copy(STAND_IN / "libcuda.so.1", folder)
    violations = folder / "violations"
    violations.touch()
    violations.chmod(0o666)
    gpus = {"CUDASIM_VIOLATIONS": violations, "CUDASIM_DELAY_US": 50}
    nodes = [
        Node(on, folder, tmp_path, key, etcd, LD_LIBRARY_PATH=STAND_IN, **gpus) for on in network
    ]
    jobs = [
        Job(
            folder / f"{name}-{uid}",
            tmp_path,
            name,
            [*as_user(uid, BUILD / f"tests/{memory}_victim"), role],
            [nodes[place] for place in places],
            **gpus,
        )
        for uid, name, memory, role, places in JOBS
        if has_gpus or memory == "host"
    ]
    hog = [*as_user(61005, BUILD / "tests/host_victim"), "hog"]
    arguments = random.Random(SEED), nodes, jobs, Job(folder / "hog", tmp_path, "hog", hog, nodes)
    yield ChaosWithEtcd(etcd, *arguments) if etcd else Chaos(*arguments)
    assert violations.read_text() == ""


def audit(chaos, levels):
    """Ends the jobs, and waits until no daemon holds more than its level."""
    chaos.end_jobs()

    def leak():
        for node, level in zip(chaos.nodes, levels, strict=True):
            now = node.held_resources()
            if any(now[kind] > level[kind] for kind in level):
                return f"{node.machine.name} holds {now}, and began with {level}"
        return None

    chaos.await_none(leak)
    return chaos.spared.heap_bytes()


@needs_root
@pytest.mark.chaos
def test_jobs_outlast_bursts_of_faults_and_leave_nothing_behind(chaos, etcd):
    faults = FAULTS // 3 if etcd else FAULTS
    for node in chaos.nodes:
        node.start()
    # Links, libraries and threads come on first need, so a run with no faults sets the level.
    chaos.start_jobs()
    first_heap = audit(chaos, [NOTHING] * len(chaos.nodes))
    levels = [node.held_resources() for node in chaos.nodes]
    injected = 0
    while injected < faults:
        chaos.start_jobs()
        chaos.inject_long_faults()
        next_audit = min(faults, injected + FAULTS_BETWEEN_AUDITS)
        while injected < next_audit:
            signal.alarm(3 * PATIENCE)
            injected += chaos.burst()
        heap = audit(chaos, levels)
        print(f"After {injected} faults, the heap has gone from {first_heap} to {heap} bytes.")
        assert heap < first_heap + HEAP_SLACK_BYTES
    for node in chaos.nodes:
        node.end(signal.SIGTERM)
    print(dict(chaos.counters), {job.shared_file.name: sum(job.counts()[0]) for job in chaos.jobs})

"""What the GPU bundle's script does on real hardware, with shell scripts for all that it runs."""

import fnmatch
import itertools
import os
import re

import pytest
from tools import ROOT, run

pytestmark = pytest.mark.plain_build


def table(*shares):
    rows = (
        f"{mib << 20} 1 f32 sum -1 1 1 1 0 1 1 1 0 1 1 99.9 1 {share}"
        for mib, share in zip((32, 64, 128), shares, strict=True)
    )
    return "\n".join(f"echo ' {row}'" for row in rows)


SUITES = ["collectives", "failure", "graphs", "hold", "streams"]
OTHERS = ["engines", "kernels", "nccl_engine", "training"]
KILLED = 'if [ -n "$TEST_KILL" ]; then echo "rank 1 (pid 5) died"; exit 1; fi\n'


@pytest.fixture
def check(folder):
    def run_bundle(changes, status=0, test_seconds=220):
        script = (ROOT / "tests/bundle/run-bundle").read_text()
        programs = {
            "bin/gpu_list": "echo 'GPU 0: made up'; echo 'GPU 1: too'",
            "programs/nccl_program": "",
            "path/nvidia-cuda-mps-control": f'{{ echo "$@"; cat; }} >>{folder}/mps',
            "bin/gradbus": KILLED + table("1.0", "85.0", "101.5"),
            **{f"tests/test_gpu_{name}": "" for name in [*SUITES, *OTHERS]},
            "path/python3": "",
            "path/nvidia-smi": "echo 1.2.3",
            "path/compute-sanitizer": 'while [ "${1#--}" != "$1" ]; do shift 2; done; exec "$@"',
        }
        for name, body in (programs | changes).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)
        (folder / "origin").write_text("Commit: none\n")
        (folder / "run-bundle").write_text(script.replace("launch 220", f"launch {test_seconds}"))
        path = f"{folder}/path:{os.environ['PATH']}"
        run("bash", folder / "run-bundle", folder / "out", status=status, PATH=path)
        return (folder / "out/report.txt").read_text()

    return run_bundle


def test_a_good_run_reports_the_machine_the_steps_and_the_speed(check, folder):
    report = check({})
    assert report.startswith("gradbus GPU check: passed\n")
    assert "met. The lowest share is 85.0%, at 64 MiB." in report
    assert "GPU 1: too\nDriver: 1.2.3" in report
    assert "passed  the example" in report
    steps = re.findall(r"^passed  (.*) \(", report, re.M)
    for model, way, mps in itertools.product(
        ("DDP and FSDP2", "an accumulator", "Elastic", "the Trainer", "a killed rank"),
        ("on the backend", "through the shim"),
        ("", ", under MPS"),
    ):
        assert steps.index(f"{model} {way}{mps}") < steps.index("test_gpu_kernels")
    assert (folder / "mps").read_text().split() == ["-d"] * 8 + ["quit"] * 8 + ["-d", "quit"] * 3
    assert "passed  the collectives under compute-sanitizer" in report
    assert "==== the trainers' GPU busy" in report


def test_the_engines_come_first_and_suites_that_kill_have_servers_of_their_own(check, folder):
    settings = "$GRADBUS_GPU_ENGINE $CUDA_MPS_PIPE_DIRECTORY"
    note = f'[ -z "$GRADBUS_GPU_ENGINE" ] || echo "${{0##*_}} {settings}" >>{folder}/suites'
    report = check({f"tests/test_gpu_{name}": note for name in SUITES})
    steps = re.findall(r"^passed  (.*) \(", report, re.M)
    assert steps[1] == "test_gpu_engines by ranks, under MPS"
    runs = [line.split() for line in (folder / "suites").read_text().splitlines()]
    engines = ("ranks", "nccl")
    assert sorted(run[:2] for run in runs) == sorted([n, e] for n in SUITES for e in engines)
    servers = [run[2] for run in runs]
    for name, *_, server in runs:
        assert (servers.count(server) == 1) == (name in ("failure", "graphs", "hold"))


def test_each_speed_target_gets_a_verdict(check):
    answers = """case "$*" in
        *ddp_step*) case "$*" in *=ranks*) echo ratio: 1.10 ;; *) echo ratio: 1.11 ;; esac ;;
        *--engines*) echo ' 16 4 f32 sum 1.00 1.00 30.00 31.00 1.00 1.00 35.09 30.00' ;;
        *) echo ' 128 1 f32 sum -1 8.01 1 1 0 12.00 1 1 0 1 1 1.0 1 1.0' ;;
    esac"""
    report = check({"bin/gradbus": KILLED + answers})
    assert re.findall(r"^Speed target, (.*)", report, re.M) == [
        "ranks, daemon buffers, 12 us: met. The longest call takes 12.00 us, at 128 bytes.",
        "ranks, ordinary pointers, 15 us: met. The longest call takes 12.00 us, at 128 bytes.",
        "ranks, in a graph, 8 us: MISSED. The longest call takes 12.00 us, at 128 bytes.",
        "nccl, 5 us over plain NCCL: MISSED. It takes up to 5.09 us more, at 16 bytes.",
        *(
            f"{engine}, a DDP step in 1.1 times that with no communication: {outcome}"
            for engine, outcome in [
                ("ranks", "met. It takes 1.10 times as long."),
                ("worker", "MISSED. It takes 1.11 times as long."),
                ("nccl", "MISSED. It takes 1.11 times as long."),
            ]
        ),
    ]


def test_an_engine_that_cannot_run_is_no_pass(check):
    report = check({"bin/gradbus": KILLED + "echo '# nccl cannot run: why'"}, status=77)
    assert "every engine on one GPU: nccl cannot run: why" in report


def test_failures_are_tried_under_mps_even_without_pytorch(check, folder):
    note = f'[ -z "$CUDA_MPS_PIPE_DIRECTORY" ] || echo $1 >>{folder}/filters'
    report = check({"tests/test_gpu_failure": note, "path/python3": "exit 1"}, status=77)
    assert "passed  a killed worker, under MPS" in report
    assert "passed  gradbus run --mps" in report
    # A filter that matched no test would pass.
    names = re.findall(r"GPU_TEST\((\w+)\)", (ROOT / "tests/gpu/test_failure.c").read_text())
    filters = (folder / "filters").read_text().split()
    assert [len(fnmatch.filter(names, pattern)) for pattern in filters] == [1] * 4


def test_steps_whose_clients_would_run_without_mps_are_no_pass(check):
    report = check({"bin/gpu_list": "echo 'GPU 0: MPS off'; echo 'GPU 1: MPS off'"}, status=77)
    for title in ("the engines' tests", "the speed targets", "PyTorch", "failures"):
        assert f"skipped {title} under MPS: it does not start here (its client ran" in report
    assert ", under MPS" not in report
    assert "passed  test_gpu_graphs by ranks (" in report


def test_a_missed_target_is_reported_and_is_no_failure(check):
    report = check({"bin/gradbus": KILLED + table("90.0", "90.0", "84.9")})
    assert "MISSED. The lowest share is 84.9%, at 128 MiB." in report


@pytest.mark.parametrize("program", ["tests/test_gpu_kernels", "bin/gradbus", "bin/gpu_list"])
def test_a_failure_fails_the_run_and_shows_its_last_lines(check, program):
    report = check({program: "echo the reason; exit 1"}, status=1)
    assert report.startswith("gradbus GPU check: FAILED")
    assert "the reason" in report


@pytest.mark.parametrize(
    "survivor", ["exit 0", "exit 1", "echo 'rank 1 (pid 5) died; 1 still running'; exit 1"]
)
def test_the_survivor_of_a_kill_must_name_the_rank_and_end_by_itself(check, survivor):
    report = check({"bin/gradbus": f'[ -z "$TEST_KILL" ] || {{ {survivor}; }}'}, status=1)
    assert "FAILED  a killed rank on the backend" in report


def test_a_hang_is_a_failure_and_the_run_goes_on(check):
    report = check({"tests/test_gpu_a": "trap '' TERM; sleep 1000"}, status=1, test_seconds=1)
    assert "FAILED  test_gpu_a: stopped at its limit" in report
    assert "passed  benchmark: small calls" in report


def test_what_is_skipped_is_listed_with_its_reason(check):
    report = check(
        {
            "tests/test_gpu_all": "echo skipped: all of it; exit 77",
            "tests/test_gpu_some": "echo skipped: a case; echo skipped: a case",
            "path/compute-sanitizer": "exit 99",
            "path/python3": "exit 1",
        },
        status=77,
    )
    assert report.startswith("gradbus GPU check: NOT COMPLETE. None of its steps failed, but 4 ")
    assert "skipped PyTorch, with and without MPS" in report
    assert "skipped test_gpu_all: all of it" in report
    assert "2 skipped: a case" in report
    assert "skipped compute-sanitizer: it cannot run here" in report


def test_nccl_is_found_inside_a_wheel(check, folder):
    wheel = folder / "nvidia/nccl/lib"
    wheel.mkdir(parents=True)
    (wheel / "libnccl.so.2").touch()
    report = check(
        {
            "bin/gpu_list": "echo 'GPU 0: one'; echo 'GPU 1: two'; [ $# = 0 ]",
            "bin/gradbus": KILLED + 'echo "$LD_LIBRARY_PATH"',
            "path/python3": f"echo {folder}",
        }
    )
    assert str(wheel) in report.partition("==== every engine on several GPUs")[2]

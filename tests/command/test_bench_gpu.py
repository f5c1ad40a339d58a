"""gradbus bench --device, on the stand-in driver, whose times mean nothing."""

import json

import pytest
from tools import GRADBUS, ROOT, STAND_IN, needs_stand_in, run

BRIEF = ["-n", 2, "-w", 1]
ONE_SIZE = ["-b", "6K", "-e", "6K", *BRIEF]
# Blocks of `count` elements that three ranks read and write: out of place, and in place.
TRAFFIC = {
    "allreduce": (3 + 3, 3 + 3),
    "reduce": (3 + 1, 3 + 1),
    "broadcast": (1 + 3, 1 + 2),
    "allgather": (3 + 9, 3 + 6),
    "reduce_scatter": (9 + 3, 9 + 3),
    "alltoall": (9 + 9, 6 + 6),
    "gather": (3 + 3, 2 + 2),
    "scatter": (3 + 3, 2 + 2),
}

pytestmark = needs_stand_in


@pytest.fixture(autouse=True)
def _use_stand_in(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(STAND_IN))
    monkeypatch.setenv("CUDASIM_DELAY_US", "20")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def bench(*flags, **variables):
    return json.loads(run(GRADBUS, "bench", "--json", *flags, **variables))


def wrong_counts(report):
    return {row[key]["wrong"] for row in report["results"] for key in ("out_of_place", "in_place")}


@pytest.mark.parametrize("memory", ["daemon", "ordinary"])
@pytest.mark.parametrize("operation", TRAFFIC)
def test_results_are_right_and_traffic_is_set_against_the_copy(operation, memory):
    flags = ["--ranks=3", "-d", "all", "-o", "all", "-r", 1, "--memory", memory]
    report = bench(operation, "--device", "all", *flags, *ONE_SIZE)
    assert (report["memory"], report["kernel"], report["gpu"]["count"]) == (memory, "cuda", 2)
    assert len(report["results"]) == 10 * (5 if "reduce" in operation else 1)
    assert wrong_counts(report) == {0}
    for row in report["results"]:
        copy_rate = 2 * 2 * row["size"] / row["copy"]["time_us"] / 1000
        assert row["copy"]["traffic_gb_s"] == pytest.approx(copy_rate, rel=1e-4)
        block_bytes = row["count"] * int(row["type"].lstrip("bfiu")) // 8
        for key, blocks in zip(("out_of_place", "in_place"), TRAFFIC[operation], strict=True):
            rate = blocks * block_bytes / row[key]["time_us"] / 1000
            assert row[key]["traffic_bytes"] == blocks * block_bytes
            assert row[key]["traffic_gb_s"] == pytest.approx(rate, rel=1e-4)
            assert row[key]["share_of_copy"] == pytest.approx(rate / copy_rate, rel=1e-4)


@pytest.mark.parametrize("flags", [["barrier"], ["-b", 0, "-e", 0]])
def test_without_data_there_is_no_copy_to_compare_with(flags):
    [row] = bench("--device", *flags, *BRIEF)["results"]
    assert row["copy"] is row["in_place"]["share_of_copy"] is None


@pytest.mark.parametrize(
    ("flags", "name", "count"),
    [
        (["--device", 1, "gather"], "simulated GPU 1", 1),
        (["gather", "--device=1"], "simulated GPU 1", 1),
        (["--device", "gather"], "simulated GPU 0", 2),
        (["gather", "--device"], "simulated GPU 0", 2),
    ],
)
def test_the_device_is_an_ordinal_or_all_of_them(flags, name, count):
    report = bench(*ONE_SIZE, *flags)
    assert report["operation"] == "gather"
    assert (report["gpu"]["name"], report["gpu"]["count"]) == (name, count)
    assert report["gpu"]["simulated"]


def test_the_table_names_the_gpu_and_adds_its_columns_last():
    output = run(GRADBUS, "bench", "--device", 0, *ONE_SIZE)
    assert "1 idle GPU (simulated GPU 0)" in output
    assert "the times mean nothing" in output
    assert "busbw #wrong copy traffic share traffic share" in " ".join(output.split())
    assert [len(line.split()) for line in output.splitlines() if line[0] != "#"] == [18]


def test_a_run_on_the_host_says_nothing_of_gpus():
    report = bench(*ONE_SIZE)
    assert not {"gpu", "nccl_version"} & set(report)
    assert "copy" not in report["results"][0]


def test_busy_ranks_launch_kernels_of_their_own(folder):
    def launches(*flags):
        calls = folder / f"calls{len(flags)}"
        report = bench("--device", 0, *flags, *ONE_SIZE, CUDASIM_CALLS=calls)
        assert (report["gpu"]["busy"], wrong_counts(report)) == (bool(flags), {0})
        return calls.read_text().count("cuLaunchKernel")

    assert launches("--busy") > launches()


@pytest.mark.parametrize("memory", ["daemon", "ordinary"])
def test_kernels_that_do_nothing_give_wrong_results(memory):
    flags = ["--device", 0, "--memory", memory, *ONE_SIZE]
    output = run(GRADBUS, "bench", *flags, status=1, CUDASIM_SKIP="cuLaunchKernel")
    [row] = [line.split() for line in output.splitlines() if line.startswith(" ")]
    assert int(row[8]) > 0
    assert int(row[12]) > 0
    assert "FAILED" in output


@pytest.mark.parametrize(("wish", "engine"), [("", "worker"), ("ranks", "ranks"), ("any", "ranks")])
def test_the_engine_is_named(wish, engine):
    report = bench("--device", *ONE_SIZE, GRADBUS_GPU_ENGINE=wish)
    assert (report["engine"], report["graph"], wrong_counts(report)) == (engine, False, {0})


@pytest.mark.parametrize("operation", ["allreduce", "alltoall"])
def test_a_graph_is_replayed_and_its_results_are_checked(operation):
    flags = [operation, "--device", "--graph", "-b", "1K", "-e", "256K", "-f", 256, *BRIEF]
    report = bench(*flags, GRADBUS_GPU_ENGINE="ranks")
    assert (report["graph"], wrong_counts(report)) == (True, {0})
    output = run(
        GRADBUS, "bench", *flags, status=1, GRADBUS_GPU_ENGINE="ranks", CUDASIM_SKIP="cuGraphLaunch"
    )
    assert 'engine "ranks", replayed in a graph' in output
    rows = [line.split() for line in output.splitlines() if line.startswith(" ")]
    assert [(int(row[8]) > 0, int(row[12]) > 0) for row in rows] == [(True, True)] * 2


def test_a_graph_is_refused_under_the_worker():
    assert "cannot be replayed" in run(GRADBUS, "bench", "--device", "--graph", status=1)


def test_engines_are_compared_and_one_that_cannot_run_says_why():
    flags = ["--device", 0, "--engines", "--graph", *ONE_SIZE]
    engines = bench(*flags)["engines"]
    assert list(engines) == ["worker", "ranks", "nccl", "plain_nccl"]
    assert "cannot be replayed" in engines["worker"]["error"]
    assert (engines["ranks"]["engine"], wrong_counts(engines["ranks"])) == ("ranks", {0})
    output = run(GRADBUS, "bench", *flags)
    assert "# plain_nccl cannot run: NCCL needs a GPU for each rank" in output
    [row] = [line.split() for line in output.splitlines() if line.startswith(" ")]
    assert (len(row), row[0], row[4], row[7]) == (12, "6144", "N/A", "N/A")
    assert float(row[5]) > 0
    assert " WRONG " in run(GRADBUS, "bench", *flags, status=1, CUDASIM_SKIP="cuGraphLaunch")


def test_a_failed_operation_is_not_taken_for_a_fast_one():
    flags = ["--device", 0, "-c", 0, *ONE_SIZE]
    output = run(GRADBUS, "bench", *flags, status=1, CUDASIM_FAIL="cuLaunchKernel:3:700")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in output
    assert "Avg bus bandwidth" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--device", "first"], "it must be all, or a GPU"),
        (["--device", -1], "it must be all, or a GPU"),
        (["--device="], "it must be all, or a GPU"),
        (["--busy"], "--busy needs --device"),
        (["--nccl"], "--nccl needs --device"),
        (["--graph"], "--graph needs --device"),
        (["--engines"], "--engines needs --device"),
        (["--device", "--engines", "--nccl"], "leave --nccl out"),
        (["--device", "--engines", "barrier"], "needs an operation with data"),
        (["--device", "--nccl", "barrier"], "NCCL has no barrier"),
        (["--device", "--nccl", "--memory", "daemon"], "--nccl uses ordinary memory"),
    ],
)
def test_wrong_usage_exits_with_2(flags, message):
    assert message in run(GRADBUS, "bench", *flags, status=2)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--device", 2], {}, "there is no GPU 2"),
        (["--device"], {"CUDASIM_GPUS": 0}, "CUDA_ERROR_NO_DEVICE"),
        (["--device", 0, "--nccl"], {}, "NCCL needs a GPU for each rank"),
    ],
)
def test_too_few_gpus_are_explained(flags, variables, message):
    assert message in run(GRADBUS, "bench", *flags, *ONE_SIZE, status=1, **variables)


@pytest.fixture
def nccl(folder, monkeypatch):
    """The path at which the benchmark will look for NCCL first."""
    if b"libnccl.so.2" not in GRADBUS.read_bytes():
        pytest.skip("this build was made without nccl.h")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{folder}:{STAND_IN}")
    return folder / "libnccl.so.2"


def test_an_nccl_that_does_not_load_is_explained(nccl):
    nccl.touch()
    assert "there is no NCCL" in run(GRADBUS, "bench", "--device", "--nccl", status=1)


@pytest.mark.plain_build
def test_nccl_gets_the_same_calls(nccl):
    flags = ["-shared", "-fPIC", f"-I{ROOT}/include"]
    run("cc", *flags, "-o", nccl, ROOT / "tests/command/mock_nccl.c")
    flags = ["--device", "--nccl", "-d", "all", "-o", "all", "-r", 1, *ONE_SIZE]
    for operation in ("allreduce", "reduce", "broadcast", "allgather"):
        report = bench(operation, *flags)
        assert (report["kernel"], report["memory"]) == ("nccl", "ordinary")
        assert (report["nccl_version"], wrong_counts(report)) == (22703, {0})
    # A machine of its own for each rank, as far as NCCL can tell.
    apart = ["sh", "-c", 'NCCL_HOSTID=$GRADBUS_RANK exec "$@"', "-"]
    output = run(GRADBUS, "run", "-n", 2, *apart, GRADBUS, "bench", *flags, "--device=0")
    assert "plain NCCL 2.27.3, 1 idle GPU" in output
    assert "this NCCL has no ncclGather" in run(GRADBUS, "bench", "gather", *flags, status=1)

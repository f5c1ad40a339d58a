"""gradbus bench, and the comparison in bench/. Nothing here depends on how fast they run."""

import json
import sys

import pytest
from tools import BUILD, GRADBUS, ROOT, run

BUS_FACTORS = {
    "allreduce": 4 / 3,
    "reduce": 1,
    "broadcast": 1,
    "allgather": 2 / 3,
    "reduce_scatter": 2 / 3,
    "alltoall": 2 / 3,
    "gather": 2 / 3,
    "scatter": 2 / 3,
}
BRIEF = ["-n", 1, "-w", 1]


@pytest.mark.parametrize("memory", ["daemon", "ordinary"])
@pytest.mark.parametrize("operation", BUS_FACTORS)
def test_results_are_right_and_bandwidths_follow_nccl_tests(operation, memory):
    flags = ["--ranks=3", "-b", 96, "-e", "96K", "-f", 32, "-d", "all", "-o", "all", "-r", 1]
    report = json.loads(
        run(GRADBUS, "bench", operation, *flags, *BRIEF, "--memory", memory, "--json")
    )
    assert (report["operation"], report["ranks"], report["memory"]) == (operation, 3, memory)
    assert len(report["results"]) == 3 * 10 * (5 if "reduce" in operation else 1)
    for row in report["results"]:
        assert row["size"] in (96, 3072, 98304)
        for result in (row["in_place"], row["out_of_place"]):
            assert result["wrong"] == 0
            algbw = row["size"] / result["time_us"] / 1000
            assert result["algbw_gb_s"] == pytest.approx(algbw, rel=1e-4)
            assert result["busbw_gb_s"] == pytest.approx(algbw * BUS_FACTORS[operation], rel=1e-4)


def test_the_table_has_nccl_tests_columns():
    flags = ["all_gather", "-b", "1K", "-e", "3K", "-i", "1K", "-d", "half", "-c", 0]
    output = run(GRADBUS, "bench", *flags, *BRIEF)
    words = " ".join(output.split())
    assert "size count type redop root time algbw busbw #wrong time algbw busbw #wrong" in words
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 4), "f16", "none", "-1"] for size in (1024, 2048, 3072)
    ]
    assert all(row[8] == row[12] == "N/A" for row in rows)


def test_it_can_be_the_command_of_gradbus_run():
    output = run(GRADBUS, "run", "-n", 3, GRADBUS, "bench", "barrier", *BRIEF, "--json")
    assert json.loads(output)["ranks"] == 3


@pytest.mark.plain_build
def test_a_wrong_sum_is_counted_and_fails_the_run(folder):
    (folder / "spoil.c").write_text("""
        #include <dlfcn.h>
        #include <gradbus.h>
        int gradbus_allreduce(gradbus_group *g, const void *send, void *recv, size_t count,
                              gradbus_dtype type, gradbus_op op, const gradbus_call *call) {
            __typeof__(&gradbus_allreduce) real = dlsym(RTLD_NEXT, "gradbus_allreduce");
            int status = real(g, send, recv, count, type, op, call);
            if (type == GRADBUS_F32 && gradbus_rank(g) == 1)
                ((float *)recv)[count - 1] += 1;
            return status;
        }
    """)
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-D_GNU_SOURCE",
        f"-I{ROOT}/include",
        "-o",
        folder / "spoil.so",
        folder / "spoil.c",
    )
    output = run(
        GRADBUS, "bench", "-b", "4K", "-e", "4K", *BRIEF, status=1, LD_PRELOAD=folder / "spoil.so"
    )
    assert "Out of bounds values : 4 FAILED" in output


@pytest.mark.parametrize(
    "flags", [["juggle"], ["-b", "2K", "-e", "1K"], ["-d", "f8"], ["-f", 1], ["-r", 2], ["-n", 0]]
)
def test_wrong_usage_exits_with_2(flags):
    assert "gradbus bench: " in run(GRADBUS, "bench", *flags, status=2)


@pytest.mark.plain_build
def test_the_comparison_runs():
    script = ROOT / "bench/compare.py"
    output = run(sys.executable, script, "--prefix", BUILD, "--rounds=1", "--json", 1 << 20)
    times = json.loads(output[output.index("{") :])
    assert "gradbus, ordinary pointers" in times
    assert all(list(values) == ["1048576"] for values in times.values())

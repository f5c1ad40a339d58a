"""The Python package, as installed from a wheel, in ranks that run the scripts of ../python."""

import ast
import os
import re
import shutil
from pathlib import Path

import pytest
from tools import ROOT, finish, run

# scripts/test installs the wheel beside PyTorch there.
PYTHON = Path(os.environ.get("TEST_PYTHON", "/nonexistent"))
SCRIPTS, EXAMPLES = ROOT / "tests/python", ROOT / "examples/torch"
GRADBUS = PYTHON.with_name("gradbus")
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
ENDINGS = ("the_interpreter_exits_with_calls_under_way", "a_killed_rank_is_named_and_the_rest_exit")

pytestmark = [
    pytest.mark.python,
    pytest.mark.skipif(not PYTHON.exists(), reason="TEST_PYTHON is not set"),
]


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, folder):
    monkeypatch.setenv("TEST_FOLDER", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(folder)


def scenarios(script):
    """The functions that take no arguments, or are decorated so that they take none."""
    functions = [
        node
        for node in ast.parse((SCRIPTS / script).read_text()).body
        if isinstance(node, ast.FunctionDef)
    ]
    names = [node.name for node in functions if node.decorator_list or not node.args.args]
    return [name for name in names if name[0] != "_" and name not in ENDINGS]


def require_all(output, names, ranks):
    assert names
    assert [output.count(f"{name} is right\n") for name in names] == [ranks] * len(names), output


def standalone(ranks):
    return [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def test_arrays_collectives_and_sets_work_without_torch():
    names = [*scenarios("ranks_of_arrays.py"), ENDINGS[0]]
    require_all(
        run(GRADBUS, "run", "-n", 3, PYTHON, SCRIPTS / "ranks_of_arrays.py", *names), names, 3
    )


def test_the_backend_has_every_collective_under_torchrun():
    names = [*scenarios("ranks_of_torch.py"), ENDINGS[0]]
    require_all(run(*standalone(3), SCRIPTS / "ranks_of_torch.py", *names), names, 3)


def test_a_killed_rank_is_named_on_the_others_which_then_exit():
    command = [PYTHON, SCRIPTS / "ranks_of_torch.py", ENDINGS[1]]
    output = run(GRADBUS, "run", "-n", 3, "--keep-going", *command, status=1)
    require_all(output, ENDINGS[1:], 2)
    assert "Traceback" not in output
    assert "terminate" not in output


def test_ranks_on_several_machines_need_nothing_but_the_store(network, start):
    network.resolve_as_debian_does()
    names = ["averages_and_weights", "objects", "transfers"]
    meeting = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "WORLD_SIZE": 3}
    command = [PYTHON, SCRIPTS / "ranks_of_torch.py", *names]
    ranks = [
        start(*network[node].inside, *command, RANK=rank, **meeting)
        for rank, node in enumerate([0, 1, 1])
    ]
    require_all("".join(finish(rank) for rank in ranks), names, 3)


def test_ddp_zero_and_fsdp2_train_to_gloos_losses():
    names = scenarios("ranks_of_training.py")
    require_all(run(*standalone(2), SCRIPTS / "ranks_of_training.py", *names), names, 2)


def test_the_accumulator_follows_moolib():
    names = scenarios("members.py")
    require_all(run(PYTHON, SCRIPTS / "members.py", *names), names, 1)


def endings(output, ranks):
    found = re.findall(r"test accuracy ([\d.]+)%, (checksum \S+)", output)
    assert found == found[:1] * ranks, output
    assert float(found[0][0]) > 78
    return found[0]


def test_the_ddp_example_trains_alike_by_name_and_taken_over(folder):
    example = [EXAMPLES / "ddp.py", "--steps", 200]
    (folder / "sitecustomize.py").write_text("print('its own', end='', flush=True)")
    by_name = run(*standalone(2), *example)
    command = [GRADBUS, "run", "--preload", "-n", 2, PYTHON, *example, "--backend", "gloo"]
    taken_over = run(*command, PYTHONPATH=folder, GLOO_SOCKET_IFNAME="there-is-none")
    assert endings(by_name, 2) == endings(taken_over, 2)
    assert re.findall("gradbus: .*", taken_over) == ['gradbus: took over PyTorch\'s "gloo" backend']
    assert taken_over.count("its own") == 3


def test_the_elastic_example_survives_a_kill():
    example = [EXAMPLES / "elastic.py", "--steps", 300, "--kill-at", 100]
    output = run(GRADBUS, "run", "-n", 2, "--restart", PYTHON, *example)
    assert re.search("rank 0 is killed.*rank 0 has the model from rank 1", output, re.S)
    endings(output, 2)


def test_the_wheel_is_all_that_a_clean_environment_needs(folder):
    run(shutil.which("python3"), "-m", "venv", "--without-pip", folder / "clean")
    python, wheel = folder / "clean/bin/python", os.environ["TEST_WHEEL"]
    run(PYTHON, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    code = """if 1:
        import array, gradbus, importlib.resources
        assert (importlib.resources.files(gradbus) / "py.typed").is_file()
        gradbus.Client().join().allreduce(numbers := array.array("i", [21]))
        print(gradbus.__version__, *numbers)
    """
    version = run(python.with_name("gradbusd"), "--version").split()[-1]
    output = run(python.with_name("gradbus"), "run", "-n", 2, python, "-c", code)
    assert output.count(f"{version} 42") == 2
    assert run(python, "-c", code) == f"{version} 21\n"

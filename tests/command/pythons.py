"""The environments in which scripts/test has installed the wheel, each beside another PyTorch."""

import ast
import os
from pathlib import Path

import pytest
from tools import ROOT

# The oldest PyTorch first. The last environment has the frameworks too.
PYTHONS = [Path(path) for path in os.environ.get("TEST_PYTHONS", "/nonexistent").split(":")]
NEWEST = PYTHONS[-1]
SCRIPTS, EXAMPLES = ROOT / "tests/python", ROOT / "examples/torch"
# Scenarios that end their rank, or another.
ENDINGS = (
    "the_interpreter_exits_with_calls_under_way",
    "a_killed_rank_is_named_and_the_rest_exit",
    "a_killed_rank_is_named_in_ddps_backward",
    "a_rank_that_is_blocked_on_the_gpu_is_ended",
)
# Scenarios of ranks_of_torch.py that an older PyTorch skips, so each is a test of its own.
NEEDING_NEWER_PYTORCH = (
    "gathers_into_one_tensor",
    "a_shared_group_splits",
    "a_split_that_leaves_a_rank_out_is_refused",
)
# Scenarios of ranks_of_models.py that only the GPU bundle runs.
NEEDING_A_GPU = ("ddp_in_a_graph", "reduce_overhead", "unstaged_ddp", "unstaged_fsdp2")

MARKS = [
    pytest.mark.python,
    pytest.mark.skipif(not NEWEST.exists(), reason="TEST_PYTHONS is not set"),
    pytest.mark.usefixtures("python_settings"),
]


def _on(pythons):
    return pytest.mark.parametrize("python", pythons, ids=lambda path: path.parts[-3:][0])


on_each_pytorch = _on(PYTHONS)
# For long tests of what has no code of its own for the versions between.
on_oldest_and_newest = _on(list(dict.fromkeys([PYTHONS[0], NEWEST])))


def scenarios(script):
    """The functions that take no arguments, or are decorated so that they take none."""
    functions = [
        node
        for node in ast.parse((SCRIPTS / script).read_text()).body
        if isinstance(node, ast.FunctionDef)
    ]
    names = [node.name for node in functions if node.decorator_list or not node.args.args]
    run_apart = ENDINGS + NEEDING_NEWER_PYTORCH + NEEDING_A_GPU
    return [name for name in names if name[0] != "_" and name not in run_apart]


def require_all(output, names, ranks):
    assert names
    assert [output.count(f"{name} is right\n") for name in names] == [ranks] * len(names), output


def torchrun(python, ranks):
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    return [python, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


def gradbus_run(python, ranks, *flags):
    return [python.with_name("gradbus"), "run", "-n", ranks, *flags, python]

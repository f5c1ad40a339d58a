"""The commands of docs/tutorial.md, run in one shell, print what the page shows."""

import os
import re
from pathlib import Path

from pythons import MARKS, NEWEST
from tools import ROOT, run

pytestmark = MARKS

# A block of commands, and the block of output that may follow it.
STEP = re.compile(r"^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S)


def make_clone(folder):
    """Has the examples, and a scripts/wheel that names the wheel which is already built."""
    (folder / "examples").symlink_to(ROOT / "examples")
    script = folder / "scripts/wheel"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\necho "${TEST_WHEEL:?}"\n')
    script.chmod(0o755)


def link_packages(folder):
    """Lends the page's environment PyTorch, so that pip has only gradbus to install."""
    site = run(NEWEST, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    folder.mkdir()
    for path in Path(site).iterdir():
        if not re.match(r"_?gradbus|pip\b", path.name):
            (folder / path.name).symlink_to(path)
    return folder


def pattern_of(line):
    """A number stands for any number, and an ellipsis for any text."""
    parts = [re.split(r"-?\d[\d.]*", part.strip()) for part in line.split("…")]
    return ".*".join(r"-?\d[\d.]*".join(map(re.escape, texts)) for texts in parts)


def assert_one_trained_model(output, ranks):
    endings = re.findall(r"rank (\d): test accuracy ([\d.]+)%, checksum (\S+)", output)
    assert sorted(int(rank) for rank, _, _ in endings) == ranks, output
    assert len({checksum for _, _, checksum in endings}) == 1, output
    # Guessing gives 10%.
    assert float(endings[0][1]) > 60, output


def test_the_tutorial_leads_from_pip_to_a_job_that_survives_a_kill(folder):
    steps = STEP.findall((ROOT / "docs/tutorial.md").read_text())
    make_clone(folder)
    transcript = run(
        "bash",
        "-c",
        "".join(f'{commands}echo "== status $?"\n' for commands, _ in steps),
        PATH=f"{NEWEST.parent}:{os.environ['PATH']}",
        PYTHONPATH=link_packages(folder / "packages"),
        PIP_NO_INDEX=1,
        PIP_DISABLE_PIP_VERSION_CHECK=1,
    )
    outputs, statuses = zip(*re.findall(r"(.*?)== status (\d+)\n", transcript, re.S), strict=True)
    assert statuses == ("0", "0", "1", "0"), transcript
    for (_, shown), output in zip(steps, outputs, strict=True):
        for line in shown.splitlines():
            assert re.search(pattern_of(line), output), f"no {line!r} in {output}"

    installed, trained, crashed, survived = outputs
    assert "Successfully installed gradbus-" in installed
    assert_one_trained_model(trained, ranks=[0, 1])
    assert re.search(r"PeerLostError: .*rank 1 \(pid \d+\) died", crashed)
    is_too_late = "the others have finished" in survived
    assert_one_trained_model(survived, ranks=[1, 2] if is_too_late else [0, 1, 2])

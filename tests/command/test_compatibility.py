"""What has been released keeps working. The files in tests/formats may only grow."""

import json
import re
import socket
import struct

import pytest
from scripted import await_end, read_status, together
from test_metrics import ANY_PORT, address_in, fetch
from tools import BUILD, GRADBUS, GRADBUSD, ROOT, admitted, read_until, run, wait_for

pytestmark = pytest.mark.plain_build

FORMATS = ROOT / "tests/formats"
CHECKS = {
    "value": '_Static_assert((long long)({0}) == {1}, "{0}");',
    "size": '_Static_assert(sizeof({0}) == {1}, "{0}");',
    "field": '_Static_assert(offsetof({0}, {1}) == {2} && sizeof(({0} *)0)->{1} == {3}, "{1}");',
}
COMMANDS = ["run", "preload", "bench", "status", "top", "trace", "doctor", "keygen"]


def assert_pinned(name, today):
    pinned = set((FORMATS / name).read_text().splitlines())
    assert not pinned - today, f"these have been released: {sorted(pinned - today)}"
    assert not today - pinned, f"add these to {name}: {sorted(today - pinned)}"


def test_constants_layouts_and_functions_are_as_released(folder):
    lines = ["#include <gradbus.h>", "#include <stddef.h>"]
    pinned = (FORMATS / "abi.txt").read_text()
    for kind, rest in (line.split(" ", 1) for line in pinned.splitlines()):
        if kind == "function":
            name = re.search(r"(\w+)\(", rest)[1]
            lines += [rest, f"void *use_{name} = {name};"]
        else:
            lines.append(CHECKS[kind].format(*rest.split()))
    (folder / "abi.c").write_text("\n".join([*lines, "int main(void) { return 0; }"]))
    library = [f"-L{BUILD}/lib", "-lgradbus"]
    run("cc", f"-I{ROOT}/include", folder / "abi.c", "-o", folder / "abi", *library)

    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include/gradbus.h").read_text(), flags=re.S)
    names = set(re.findall(r"\bgradbus_\w+(?=\()|\bGRADBUS_(?!VERSION|H\b)\w+", header))
    assert not names - set(re.findall(r"\w+", pinned)), "add these to abi.txt"


def test_the_released_library_can_read_why_it_is_refused(start_daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        daemon = start_daemon()
        client.connect(str(daemon.socket))
        client.send(struct.pack("<4sII128s", b"gbus", 1, 7, b"job"))
        magic, _, newest, agreed, _, pid, why = struct.unpack("<4sIIIii512s", client.recv(4096))
    assert (magic, agreed, pid) == (b"gbus", 0, daemon.pid)
    assert re.search(rf"protocol 7, and gradbusd \S+ speaks {newest}", why.decode())


def test_the_commands_keep_their_flags():
    helps = {name: run(GRADBUS, name, "--help") for name in COMMANDS}
    helps["gradbusd"] = run(GRADBUSD, "--help")
    flags = r"(?<![\w-])--?[a-z][\w-]*"
    assert_pinned(
        "flags.txt", {f"{name} {flag}" for name in helps for flag in re.findall(flags, helps[name])}
    )


def fields_of(value, path=""):
    """Each field's path and type. Jobs and stalls have one shape wherever they stand."""
    if isinstance(value, list):
        return {field for element in value for field in fields_of(element, path)}
    if isinstance(value, dict):
        path = {"jobs": "job", "ended": "job", "stalls": "stall"}.get(
            key := path.split(".")[-1], key
        )
        return {field for key in value for field in fields_of(value[key], f"{path}.{key}")}
    return {path if value is None else f"{path} {type(value).__name__}"}


def test_the_monitor_keeps_its_fields_and_metrics(start_node, scripted_ranks, folder):
    keys = [
        "host-memory = 1G",
        "gpu-memory = 1G",
        "connections = 9",
        "groups = 9",
        "descriptors = 99",
    ]
    (folder / "conf").write_text("\n".join(["[users]", *keys]))
    a = start_node("a", "--listen=127.0.0.1:0", ANY_PORT, "--config", folder / "conf")
    log = read_until(a, "listening")
    b = admitted(start_node("b", admitted(a).join))
    ranks = together(scripted_ranks("failed", a, a), "join world", "sum 1")
    assert ranks[0].ask("start 1") == "done"
    ranks[1].process.kill()
    wait_for(lambda: read_status(a)["daemons"][0]["jobs"][0]["failure"])
    ranks[0].end()
    await_end(a)
    together(scripted_ranks("stuck", a, a, b), "join world", "sum 1")[0].tell("recv 1")
    members = together(scripted_ranks("elastic", a, a), "enrol m")
    together(members, "submit", "take")[0].tell("submit")
    wait_for(lambda: all(job["stalls"] for job in read_status(a)["daemons"][0]["jobs"]))

    for rank, lag_ms in zip(
        together(scripted_ranks("slow", a, a), "join world"), (0, 20), strict=True
    ):
        rank.tell(f"lag {lag_ms}")

    def report_with_straggler():
        report = read_status(a)
        return report["daemons"][0]["jobs"][0]["groups"][0]["straggler"] and report

    # A field that is null here, or depends on the machine, is pinned by its name alone.
    found = fields_of(wait_for(report_with_straggler))
    typed = {field for field in found if " " in field and not field.startswith("limits.")}
    names = {field.split()[0] for field in found} - {field.split()[0] for field in typed}
    assert_pinned("status.txt", typed | names)
    documented = (ROOT / "docs/monitor.md").read_text()
    keys = {field.split()[0].split(".")[-1] for field in found}
    assert [key for key in keys if not re.search(rf"[`{{ ]{key}[`}},]", documented)] == []

    page = fetch(address_in(log))
    samples = re.findall(r"^(\w+)(?:{(.*)})? ", page, re.M)
    assert_pinned(
        "metrics.txt",
        {" ".join([name, *re.findall(r"(\w+)=", labels)]) for name, labels in samples},
    )


def test_the_benchmark_keeps_its_fields():
    report = json.loads(run(GRADBUS, "bench", "--json", "-b", 8, "-e", 8, "-n", 1))
    assert_pinned("bench.txt", {field.split()[0] for field in fields_of(report)})
